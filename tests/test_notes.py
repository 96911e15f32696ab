"""Code goes by a note's kind and fields, so its wording can change."""

from unittest.mock import Mock

from autograder.export.entries import Entry
from autograder.export.report import class_report
from autograder.results import Result
from autograder.store.credits import Credit
from autograder.store.history import Attempt, History
from autograder.store.marks import Mark, Marks
from course_utils.notes import Note, NoteKind


def test_beside_full_marks_the_report_leaves_out_a_broken_cell_and_no_other_note(monkeypatch):
    monkeypatch.setattr(Note, "__str__", lambda note: f"Reworded {note.kind.name}.")
    notes = [Note(NoteKind.CELL_ERROR, cell=3), Note(NoteKind.FORBIDDEN_IMPORT, cell=4)]
    attempt = Attempt(1, None, [], [], [], True, verdicts=Result("s", None, "graded", notes))
    marks = Marks(exercises={"answer": Mark(4, 4, by_hand=False, comment="")})
    page = class_report([Entry(Credit("s", History("s", None, [attempt])), marks)], [], Mock())
    assert "FORBIDDEN_IMPORT" in page and "CELL_ERROR" not in page
