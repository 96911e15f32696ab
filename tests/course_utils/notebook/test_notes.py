"""Code goes by a note's kind and fields, so its wording can change."""

from dataclasses import replace

import pytest

from autograder.engine.grader import Grader
from course_utils.notebook.notes import Note, NoteKind
from tests.support.stub_engine import worth


def test_beside_full_marks_the_report_leaves_out_a_broken_cell_and_no_other_note(term):
    notes = [Note(NoteKind.CELL_ERROR, cell=3), Note(NoteKind.FORBIDDEN_IMPORT, cell=4)]
    with pytest.MonkeyPatch.context() as patch:
        grade = Grader._grade
        patch.setattr(Grader, "_grade", lambda *args: replace(grade(*args), notes=notes))
        patch.setattr(Note, "__str__", lambda note: f"Reworded {note.kind.name}.")
        term.download(500, worth(20))
    assert "FORBIDDEN_IMPORT" in term.report and "CELL_ERROR" not in term.report
