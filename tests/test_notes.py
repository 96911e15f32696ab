"""Code goes by a note's kind and fields, so its wording can change."""

import pytest

from autograder.export.marks import Entry, Match
from autograder.export.pages import class_report
from autograder.intake.submissions import take_student
from autograder.results import Result
from autograder.store.gradebook import Mark, Marks
from autograder.store.recording import record_refusal, was_refused_before
from course_utils.notes import Note, NoteKind
from tests.courses import new_course
from tests.hard_submissions import FILE, LAB


@pytest.fixture
def reword(monkeypatch):
    return lambda: monkeypatch.setattr(Note, "__str__", lambda note: f"Reworded {note.kind.name}.")


def test_beside_full_marks_the_report_leaves_out_a_broken_cell_and_no_other_note(reword):
    reword()
    notes = [Note(NoteKind.CELL_ERROR, cell=3), Note(NoteKind.FORBIDDEN_IMPORT, cell=4)]
    marks = Marks(exercises={"answer": Mark(4, 4, by_hand=False, comment="")})
    page = class_report([Entry(Result("s", None, "graded", notes), marks, Match())], [])
    assert "FORBIDDEN_IMPORT" in page and "CELL_ERROR" not in page


@pytest.mark.parametrize("name", [FILE, f"{LAB.name}.pdf"])
def test_a_refused_upload_is_known_again_by_its_bytes(name, reword, tmp_path):
    def refusal(content):
        (tmp_path / "s" / name).write_text(content)
        return take_student("s", [tmp_path / "s"]).refused[0]

    (tmp_path / "s").mkdir()
    course = new_course(tmp_path / "course")
    with course.gradebook() as gradebook:
        record_refusal(course, gradebook, first := refusal("%PDF one"))
    other = refusal("%PDF two")
    assert list(map(str, other.notes)) == list(map(str, first.notes))
    assert not was_refused_before(course, other)
    reword()
    assert was_refused_before(course, refusal("%PDF one"))


def test_a_refusal_of_format_1_still_protects_a_mark(tmp_path):
    course = new_course(tmp_path / "course")
    (folder := course.root / "superseded" / "s").mkdir(parents=True)
    (folder / f"{LAB.name}-0123456789ab.txt").write_text("It is not whole JSON.")
    assert was_refused_before(course, Result("s", LAB.name, "not_graded", []))
    assert not was_refused_before(course, Result("s", "03_conv_bn", "not_graded", []))
