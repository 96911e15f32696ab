"""`compile-grader grade`, from a folder of files to the gradebook, tables and feedback."""

import shutil

import nbformat
import pytest

from autograder.export.course_export import export_course
from autograder.intake.downloads import Context, stage, submissions_of
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import Note, NoteKind
from course_utils.notebook.reading import answer_marker
from tests.support.commands import refusal, run
from tests.support.courses import contents, entries, grade, new_course, page, rows
from tests.support.downloads import zipped
from tests.support.hard_submissions import CARELESS, FILE, LAB, QUESTION, hand_in
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, handed_in, save

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("class")]


def partly_right():
    return answers_only(LAB, rewrite_silu=CARELESS, **{QUESTION: answer_marker(QUESTION) + "So."})


def take_in(folder):
    staged = stage(folder, folder / "scratch", Context(folder / "course"))
    return submissions_of(staged, []), staged.warnings


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    root = tmp_path_factory.mktemp("class")
    save(answers_only(LAB), root / "in" / "Doe, Zoë" / "lab (1).ipynb")
    save(handed_in(LAB, solved=False), root / "in" / "Doe, Zoë" / FILE)
    save(partly_right(), root / "in" / "=1+1" / FILE)
    save(handed_in(LAB, solved=False), root / "in" / "empty" / FILE)
    save(answers_only(LAB), root / "in" / "truncated" / FILE).write_text('{"cells": [')
    save(nbformat.v4.new_notebook(), root / "in" / "truncated" / "other.ipynb")
    grade(root / "in", course := new_course(root / "course"), "--jobs", 2)
    return course


def test_marks_reach_the_gradebook_and_grades_json(graded):
    found = entries(graded)
    assert found["Doe, Zoë", LAB.name]["score"] == found["Doe, Zoë", LAB.name]["max_score"] == 20
    assert found["Doe, Zoë", LAB.name]["notes"] == [
        str(Note(NoteKind.COPIES_PASSED_OVER, files=FILE))
    ]
    assert found["empty", LAB.name]["score"] == 0
    partial = found["=1+1", LAB.name]
    assert 14 < partial["score"] < 20
    assert partial["exercises"]["rewrite_silu"]["status"] == "partial"
    assert partial["exercises"]["match_silu"] == {"score": 4, "max_score": 4, "status": "passed"}
    with graded.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "=1+1").score == pytest.approx(partial["score"])
        assert gradebook.find_submission(LAB.name, "=1+1").needs_manual_grade
        assert not gradebook.find_submission(LAB.name, "empty").needs_manual_grade


def test_an_unreadable_file_is_not_graded_rather_than_zero(graded):
    for lab, cause in [(LAB.name, "not whole JSON"), (None, "belongs to no lab")]:
        entry = entries(graded)["truncated", lab]
        assert (entry["status"], entry["score"]) == ("not_graded", None)
        assert cause in entry["notes"][0]
    assert rows(graded)["truncated", LAB.name]["score"] == ""
    assert "not graded" in page(graded, "truncated")


def test_regrading_keeps_manual_marks_and_the_earlier_file(graded, tmp_path):
    path = save(partly_right(), tmp_path / "again" / FILE)
    first = path.read_bytes()
    run("compile-grader", "grade", tmp_path, "--course", graded.root)
    with graded.gradebook() as gradebook:
        gradebook.find_grade(QUESTION, LAB.name, LAB.name, "again").manual_score = 1.5
        gradebook.find_comment(QUESTION, LAB.name, LAB.name, "again").manual_comment = "Why?"
        gradebook.db.commit()
    export_course(graded)
    assert rows(graded)["again", LAB.name]["written_score"] == "1.5"

    save(answers_only(LAB), path)
    run("compile-grader", "grade", tmp_path, "--course", graded.root)
    row = rows(graded)["again", LAB.name]
    assert (row["score"], row["held"]) == ("20", "changed_after_marking unsure_order")
    assert "Why?" in page(graded, "again")
    assert (graded.root / "attempts/again" / LAB.name / "1/files" / FILE).read_bytes() == first
    assert ("empty", LAB.name) in entries(graded)

    path.write_text("no longer a notebook")
    run("compile-grader", "grade", tmp_path, "--course", graded.root)
    assert entries(graded)["again", LAB.name]["score"] == 20
    with graded.gradebook() as gradebook:
        assert gradebook.find_submission(LAB.name, "again").score == 21.5


def test_intake_reports_strays_and_empty_folders(tmp_path):
    save(answers_only(LAB), tmp_path / "s01" / FILE)
    stray = save(answers_only(LAB), tmp_path / FILE)
    (tmp_path / "s02").mkdir()
    save(answers_only(LAB), tmp_path / "course" / "source" / FILE)
    found, warnings = take_in(tmp_path)
    assert [(s.student, s.lab, len(s.copies)) for s in found] == [
        ("s01", LAB.name, 1),
        ("s02", None, 0),
    ]
    assert len(warnings) == 1 and mentions(warnings[0], stray.name, "left out")
    (tmp_path / "s02" / f"{LAB.name}.zip").touch()
    assert take_in(tmp_path)[0][1].lab == LAB.name


def test_bad_paths_are_refused_before_anything_is_made(tmp_path):
    course = tmp_path / "course"
    assert "does not exist" in refusal(
        "compile-grader", "grade", tmp_path / "no", "--course", course
    )
    assert "not a course" in refusal("compile-grader", "export", "--course", course)
    assert not course.exists()
    (tmp_path / "nbgrader_config.py").write_text("# mine")
    assert "another nbgrader course" in refusal("compile-grader", "init", tmp_path)


def test_intake_joins_spellings_of_a_name_and_follows_no_link_out(tmp_path):
    save(handed_in(LAB, solved=False), tmp_path / "Zoe\u0308" / FILE)
    work = save(answers_only(LAB), tmp_path / "Zo\u00eb" / f"{FILE}.json")
    save(answers_only(LAB), tmp_path / "Zo\u00eb" / "lab-checkpoint.ipynb")
    (tmp_path / "copier").mkdir()
    (tmp_path / "copier" / FILE).symlink_to(work)
    (own, copier), _ = take_in(tmp_path)
    assert (own.student, [copy.path for copy in own.copies]) == ("Zo\u00eb", [work])
    assert copier.notes[0].kind is NoteKind.LINK_OUTSIDE
    assert (copier.copies, copier.files[0].digest) == ([], "")


@pytest.mark.parametrize("kept", [0, 5000])
def test_a_damaged_file_of_any_name_keeps_an_untouched_copy_from_earning_zero(tmp_path, kept):
    whole = save(handed_in(LAB, solved=False), tmp_path / "s" / FILE)
    whole.with_name("final.ipynb").write_bytes(whole.read_bytes()[:kept])
    found, _ = take_in(tmp_path)
    assert not any(submission.copies for submission in found)
    assert {submission.lab for submission in found} == ({LAB.name} if kept else {LAB.name, None})


def test_a_class_one_folder_down_is_not_taken_for_a_student(tmp_path):
    for student in ("s01", "s02", "s03"):
        save(answers_only(LAB), tmp_path / "download" / student / FILE)
    with pytest.raises(CourseError, match=r"download .* class"):
        take_in(tmp_path)


def test_a_later_batch_spoils_nothing(tmp_path):
    course, folder = new_course(tmp_path / "course"), tmp_path / "in"
    save(answers_only(LAB), folder / "王芳" / FILE)
    save(answers_only(LAB), folder / "left" / FILE)
    save(answers_only(all_labs()["03_conv_bn"]), folder / "left" / "next week.ipynb")
    assert "2 graded." in grade(folder, course, "--lab", 2).stdout
    shutil.rmtree(folder / "left")
    with course.gradebook() as gradebook:
        gradebook.remove_student("left")
    save(handed_in(LAB, solved=False), folder / "王芳" / FILE)
    done = grade(folder, course)
    assert mentions(done.stdout, "Attempt 2", NoteKind.NO_EXERCISE_TRIED.value[:-1])
    assert mentions(done.stderr, "gradebook.db", "lost 1", "left")
    assert [entry["score"] for entry in entries(course).values()] == [20, 20]


def test_an_id_cannot_become_markup_in_formgrader(tmp_path):
    save(answers_only(LAB), tmp_path / """<b>"O'Neil\"""" / FILE)
    [found], _ = take_in(tmp_path)
    assert found.student == "%3Cb%3E%22O'Neil%22"


def test_grading_what_nbgrader_collected_changes_none_of_it_and_applies_late_penalties(tmp_path):
    course = new_course(tmp_path / "course")
    with (course.root / "nbgrader_config.py").open("a") as config:
        config.write("c.LateSubmissionPlugin.penalty_method = 'zero'\n")
    with course.gradebook() as gradebook:
        gradebook.update_or_create_assignment(LAB.name, duedate="2026-01-01 00:00:00 UTC")
    folder = hand_in(course.root / "submitted", ["beside an untouched copy"])
    next(folder.glob("*/*")).joinpath("timestamp.txt").write_text("2026-01-02 00:00:00 UTC")
    before = contents(folder)
    grade(folder, course)
    assert contents(folder) == before
    (row,) = rows(course).values()
    assert (row["score"], row["late_penalty"]) == ("20", "20")


def test_a_course_whose_exercises_differ_from_the_cases_is_not_graded(tmp_path):
    course = new_course(tmp_path / "course")
    released = course.notebook("release", LAB.name)
    released.write_text(released.read_text().replace('"grade": true', '"grade": false', 1))
    assert "other exercises" in grade(hand_in(tmp_path / "in", ["clean"]), course, status=2).stdout
    assert entries(course)["clean", LAB.name]["score"] is None


def test_references_that_fail_give_no_rows_and_an_error(tmp_path):
    course = new_course(tmp_path / "course", case_seconds=1e-6)
    files = {f"a_1_11_{FILE}": answers_only(LAB)}
    done = grade(zipped(tmp_path / "in.zip", files), course, status=2)
    assert "limits in course.json" in done.stderr and done.stdout.count("0 final, 1 held") == 1
    assert list(course.root.glob("upload/*/*")) == []
