"""From an LMS's download to the files that it takes back."""

import html
import json
import re
from urllib.parse import unquote

import nbformat
import pytest

from autograder.engine.failures import IN_GENERAL_WORDS
from autograder.store.course import open_course
from course_utils.harness.catalogue import all_labs
from course_utils.harness.outcomes import Fault
from course_utils.notebook.notes import Note, NoteKind
from course_utils.notebook.reading import answer_marker
from tests.support.commands import run
from tests.support.courses import configure, entries, export, grade, new_course, rows, text_of
from tests.support.downloads import canvas_gradebook, table, unzipped, zipped
from tests.support.hard_submissions import CARELESS, FILE, LAB, QUESTION
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, handed_in, save, without_lesson
from tests.support.stub_engine import mark_by_hand

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("lms")]

KINDS = {
    "right": lambda: answers_only(LAB),
    "careless": lambda: answers_only(LAB, rewrite_silu=CARELESS),
    "empty": lambda: without_lesson(handed_in(LAB, solved=False)),
}
NO_WRITTEN_POINTS = {"labs": {"02": {"points": {QUESTION: 0}}}}
ORDINARY = {100 + n: list(KINDS)[n % 3] for n in range(24)}
UNUSUAL = {
    f"studentlate_LATE_201_9201_{FILE}": KINDS["right"](),
    "studentagain_202_9202_02_silu_pass-2.ipynb": KINDS["right"](),
    "studentézoë_203_9203_my lab (1).ipynb": KINDS["right"](),
    "studentézoë_203_9303_notes.pdf": b"%PDF",
    f"studentcut_204_9204_{FILE}": '{"cells": [',
    "studenttext_205_text.html": "<p>See my email.</p>",
    f"studentnew_206_9206_{FILE}": answers_only(LAB, match_silu="match_silu = '<script>'"),
}


@pytest.fixture(scope="module")
def canvas(tmp_path_factory):
    """Thirty students. One of them is not on the roster, and one more on it handed in nothing."""
    root = tmp_path_factory.mktemp("canvas")
    files = {f"student{n}_{n}_9{n}_{FILE}": KINDS[kind]() for n, kind in ORDINARY.items()}
    names = [(f"Student, No. {n}", n) for n in (*ORDINARY, 201, 202, 203, 204)]
    names += [("=HYPERLINK(1), <i>Text</i>", 205), ("Student, Absent", 300)]
    (root / "roster.csv").write_text(canvas_gradebook(names), encoding="utf-8-sig")
    course = new_course(root / "course")
    done = grade(
        zipped(root / "submissions.zip", files | UNUSUAL), course, "--roster", root / "roster.csv"
    )
    assert "28 graded, 2 not graded." in done.stdout
    assert mentions(done.stdout, "8 final", "22 held", "1 with no")
    for (student, _), entry in entries(course).items():
        if "unmarked" in entry["held"]:
            mark_by_hand(course, student, 0)
    configure(course.root, labs={"02": {"overrides": {"205": 0}}})
    export(course)
    return course


def uploads(course, name):
    return course.root / "upload" / LAB.name / name


def test_canvas_gets_a_table_that_it_can_import(canvas):
    header, possible, *marks = table(uploads(canvas, "canvas.csv"))
    assert header == ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", LAB.name]
    assert (possible[0].strip(), possible[-1]) == ("Points Possible", "22")
    by_id = {int(row[1]): row[-1] for row in marks}
    assert sorted(by_id) == [*ORDINARY, 201, 202, 203, 205, 206]
    careless = entries(canvas)["student101_101", LAB.name]["score"]
    expected = {"right": "20", "careless": str(careless), "empty": "0"}
    assert 10 < careless < 20
    assert {n: by_id[n] for n in ORDINARY} == {n: expected[kind] for n, kind in ORDINARY.items()}
    assert [by_id[n] for n in (201, 202, 203, 205)] == ["20", "20", "20", "0"]
    assert [row[0] for row in marks if "HYPER" in row[0]] == ["'=HYPERLINK(1), <i>Text</i>"]
    assert [who for (who, _), row in rows(canvas).items() if row["late"]] == ["studentlate_201"]


def test_canvas_can_tell_whose_each_feedback_file_is(canvas):
    found = {}
    for name, text in unzipped(uploads(canvas, "canvas-feedback.zip")).items():
        user, upload = [part for part in name.split("_") if part.isdigit()][:2]
        assert upload == f"9{user}"
        nbformat.validate(notebook := nbformat.reads(text, as_version=4))
        found[int(user)] = notebook.cells[0].outputs[0].data["text/html"]
    assert len(found) == 28 and 204 not in found  # and a text entry has no file to answer
    assert "20 of 22" in found[100] and "a write between the two halves" in found[101]
    assert "<script>" not in found[206] and "&lt;script&gt;" in found[206]


def test_the_report_shows_marks_stumbles_and_what_needs_a_person(canvas):
    page = (canvas.root / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"<script|<i>Text|\bsrc=|href=\"\w*:", page)
    text = text_of(canvas.root / "report.html")
    attention, lab = text.split("Needs a person")[1].split("Students by")
    assert mentions(text, LAB.name, "29 final", "1 held", "1 with no")
    for reason in ("studentcut_204", "not whole JSON", "Not on the roster"):
        assert reason in attention
    assert mentions(attention, "similar", "Student, No. 100 (student100_100)", "the reference")
    assert attention.count("Not on the roster") == 1 and "raised" not in attention
    assert mentions(lab, "9 of 20 rewrite_silu a write between the two halves", "value of y")
    assert f"u300 Student, Absent : {NoteKind.NOTHING_HANDED_IN.value[:-1]}" in attention


def test_each_link_of_the_report_leads_to_a_file(canvas):
    found = set()
    for page in [canvas.root / "report.html", *canvas.root.glob("report/*/*.html")]:
        for link in re.findall(r'href="([^"#]+)', page.read_text(encoding="utf-8")):
            found.add((page.parent / unquote(html.unescape(link))).resolve())
    assert all(path.is_file() for path in found)
    own = {
        path.relative_to(canvas.root).parts[0] for path in found if "studentézoë_203" in str(path)
    }
    assert own == {"attempts", "feedback", "report"}
    assert "def rewrite_silu" in text_of(next(canvas.root.glob("report/student101_101/02*")))


def test_explain_shows_staff_a_hidden_case_that_feedback_only_describes(canvas):
    line = "compile-grader", "explain", "101", "--course", canvas.root, "--lab", 2
    staff = run(*line).stdout.partition("FAILED  a write to the base of y (hidden)")[2]
    assert "base.T[1:]" in staff and "largest difference" in staff
    student = text_of(canvas.root / "feedback/student101_101" / LAB.name / f"{LAB.name}.html")
    assert "base.T[1:]" not in student
    case = student.partition("a write to the base of y (hidden case)")[2].partition("About that")[0]
    assert case.startswith(f" {IN_GENERAL_WORDS[Fault.GRAPH_VALUES]}") and "Return False" in case
    assert mentions(case, "similar", "a write through a view") and "row.add_(1)" in case


def test_a_later_download_and_a_persons_mark_reach_the_same_row(canvas, tmp_path):
    course = open_course(canvas.root)
    written = {QUESTION: f"{answer_marker(QUESTION)} So."}
    save(answers_only(LAB, **written), tmp_path / "in" / f"newname_204_9404_{FILE}")
    grade(tmp_path / "in", course)
    mark_by_hand(course, "studentcut_204", 1.5)
    run("compile-grader", "export", "--course", course.root)
    assert [r[-1] for r in table(uploads(course, "canvas.csv")) if r[1] == "204"] == ["21.5"]
    assert "newname_204_9404_feedback.ipynb" in unzipped(uploads(course, "canvas-feedback.zip"))
    assert len(entries(course)) == 30


def test_neither_another_lab_nor_an_old_download_changes_a_mark(tmp_path):
    course, later = new_course(tmp_path / "course"), all_labs()["05_custom_ops"]
    first = zipped(
        tmp_path / "first.zip",
        {f"a_1_11_{FILE}": answers_only(LAB, rewrite_silu=CARELESS, **{QUESTION: "No."})},
    )
    grade(first, course)
    mark_by_hand(course, "a_1", 0)
    grade(zipped(tmp_path / "again.zip", {f"a_1_12_{FILE}": KINDS["right"]()}), course)
    assert "1 unchanged" in grade(first, course).stdout
    assert entries(course)["a_1", LAB.name]["held"] == ["changed_after_marking"]
    mark_by_hand(course, "a_1", 0)
    untouched = handed_in(later, solved=False)
    files = {
        "a_1_13_x.ipynb": KINDS["careless"](),
        "b_2_14_x.ipynb": untouched,
        "c_3_15_x.ipynb": untouched,
    }
    grade(zipped(tmp_path / "next.zip", files), course)
    ours, other = entries(course)["a_1", LAB.name], entries(course)["a_1", later.name]
    assert (ours["score"], other["score"]) == (20, None)
    assert other["notes"] == [str(Note(NoteKind.OTHER_LAB, lab=LAB.name))]
    assert list(unzipped(uploads(course, "canvas-feedback.zip"))) == ["a_1_12_feedback.ipynb"]

    # A mistaken --lab grades the one notebook of that lab, and says nothing of the other students.
    done = grade(tmp_path / "next.zip", course, "--lab", "02")
    assert mentions(done.stderr, "download", later.name)
    assert [who for who, lab in entries(course) if lab == LAB.name] == ["a_1"]

    run("compile-grader", "forget", "a_1", "--course", course.root, "--lab", "02")
    assert [lab for _, lab in entries(course)] == [later.name] * 3
    assert not uploads(course, "canvas.csv").exists()


def test_an_unusable_upload_does_not_erase_the_mark_for_an_emailed_notebook(tmp_path):
    course = new_course(tmp_path / "course", **NO_WRITTEN_POINTS)
    download = zipped(tmp_path / "lab.zip", {f"a_1_11_{FILE}": '{"cells": ['})
    grade(download, course)
    grade(zipped(tmp_path / "second.zip", {f"a_1_12_{FILE}": ""}), course)
    grade(save(KINDS["right"](), tmp_path / "emailed.ipynb"), course, "--student", "a_1")
    assert "1 not graded." in grade(download, course).stdout
    assert table(uploads(course, "canvas.csv"))[2:] == [["a", "1", "", "", "", "20"]]
    newer = zipped(tmp_path / "lab.zip", {f"a_1_13_{FILE}": '{"cells": [{'})
    assert mentions(grade(newer, course).stdout, "Attempt 4", "cannot")
    assert entries(course)["a_1", LAB.name]["score"] == 20


def test_moodle_gets_a_worksheet_and_feedback(tmp_path):
    files = {
        f"course-lab/Zoë Student_11_assignsubmission_file/{FILE}": KINDS["right"](),
        f"course-lab/Same Name_12_assignsubmission_file_/work/{FILE}": KINDS["empty"](),
        f"course-lab/Same Name_13_assignsubmission_file_{FILE}": KINDS["right"](),
        "course-lab/Only Text_14_assignsubmission_onlinetext/onlinetext.html": "<p>Sorry</p>",
    }
    grade(
        zipped(tmp_path / "lab.zip", files),
        course := new_course(tmp_path / "course", **NO_WRITTEN_POINTS),
    )
    header, *marks = table(uploads(course, "moodle.csv"))
    assert header == ["Identifier", "Full name", "Grade", "Last modified (grade)"]
    grades = {row[0].removeprefix("Participant "): row[2] for row in marks}
    assert grades == {"11": "20", "12": "0.000001", "13": "20"}
    pages = unzipped(uploads(course, "moodle-feedback.zip"))
    assert "20 of 20" in pages[f"Zoë Student_11_assignsubmission_file_/{LAB.name}.html"]
    assert sorted(name.split("_", 4)[1] for name in pages) == ["11", "12", "13"]
    assert not uploads(course, "canvas.csv").exists()


def test_collected_work_goes_to_canvas_by_the_roster_unless_it_is_ambiguous(tmp_path):
    course = new_course(tmp_path / "course", **NO_WRITTEN_POINTS)
    with course.gradebook() as gradebook:
        gradebook.update_or_create_assignment(LAB.name, duedate="2026-01-01 00:00:00 UTC")
    files = {f"submitted/{who}/{LAB.name}/{FILE}": KINDS["right"]() for who in ("u1", "same_name")}
    files[f"submitted/u1/{LAB.name}/timestamp.txt"] = "2026-01-02 00:00:00 UTC"
    roster = tmp_path / "roster.csv"
    roster.write_text(canvas_gradebook([("One, Student", 1), ("Name, Same", 2), ("Name, Same", 3)]))
    done = grade(zipped(tmp_path / "collected.zip", files), course, "--roster", roster)
    assert mentions(done.stdout, "same_name", "(u2)", "(u3)")
    assert table(uploads(course, "canvas.csv"))[2:] == [["One, Student", "1", "", "", "", "20"]]
    assert [row["late"] for row in rows(course).values()] == ["", "yes"]
    grades = json.loads((course.root / "grades.json").read_text())
    assert [entry["score"] for entry in grades["submissions"]] == [20, 20]
