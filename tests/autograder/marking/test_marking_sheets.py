"""Written answers go out in sheets, and their marks come back."""

import csv
import io

import nbformat
import openpyxl
import pytest

from course_utils.harness.catalogue import all_labs
from course_utils.notebook.references import rubric
from tests.support.commands import refusal, run
from tests.support.courses import column, export, grade, new_course, page
from tests.support.downloads import folders
from tests.support.hard_submissions import LAB, QUESTION
from tests.support.messages import mentions
from tests.support.notebooks import cell_of
from tests.support.stub_engine import mark_by_hand, worth

pytestmark = pytest.mark.slow

ANSWERS = {"anna": "=1+1", "bela": 'Two lines;\n"quoted", and é', "cleo": "Third.", "dana": ""}
KEY, STUDENT, ANSWER, MARK, OUT_OF, COMMENT = range(6)


@pytest.fixture
def course(tmp_path, stubbed):
    course = new_course(tmp_path / "course")
    grade(folders(tmp_path / "in", **{s: worth(20, a) for s, a in ANSWERS.items()}), course)
    return course


def sheets(course, *options):
    run("compile-grader", "sheets", "--course", course.root, "--lab", 2, *options)
    return sorted((course.root / "marking").glob("*.*"))


def filled(path, **given):
    """The rows of a CSV sheet, with each of these students' mark and comment."""
    rows = list(csv.reader(io.StringIO(path.read_text("utf-8-sig"), newline="")))
    for row in (row for row in rows if row and row[STUDENT] in given):
        row[MARK], row[COMMENT] = given[row[STUDENT]]
    return rows


def saved(path, rows, separator=",", encoding="utf-8"):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    return path


def read_back(course, *paths, status=0):
    return run("compile-grader", "read-sheets", *paths, "--course", course.root, status=status)


def written(course):
    return list(column(course, "written_score").values())


@pytest.mark.parametrize("lab", all_labs().values(), ids=lambda lab: lab.name)
def test_each_question_has_a_rubric(lab):
    assert all(2 <= len(set(rubric(lab.module, name))) <= 4 for name in lab.questions)


def test_formgrader_shows_the_rubric_and_the_model_answer_and_feedback_does_not(course):
    shown = cell_of(nbformat.read(course.notebook("autograded", LAB.name, "cleo"), 4), QUESTION)
    for words in ("0.5 points for each", "declining costs only speed", "A declined rewrite costs"):
        assert words in shown.source and words not in page(course, "cleo")


def test_workbooks_are_shared_out_without_names_and_come_back(course):
    paths, seen = sheets(course, "--marker", "one", "--marker", "two", "--anonymous"), []
    for path in paths:
        book = openpyxl.load_workbook(path)
        assert not any(name in str(list(book.active.values)) for name in ANSWERS)
        for row in (row for row in book.active.iter_rows() if row[OUT_OF].value == 2):
            assert row[ANSWER].data_type == "s"
            seen.append((path, row[ANSWER].value))
            row[MARK].value = list(ANSWERS.values()).index(row[ANSWER].value) / 2
        book.save(path)
    assert [path for path, _ in seen] == [paths[0], paths[0], paths[1]]
    assert "3 entered" in read_back(course, *paths).stdout
    assert written(course) == ["0", "0.5", "1", "0"]
    assert "0 entered, 3 already there" in read_back(course, *paths).stdout
    assert "awaits marking" in refusal(
        "compile-grader", "sheets", "--course", course.root, "--lab", 2
    )
    assert len(sheets(course, "--marker", "one", "--all")) == 3


@pytest.mark.parametrize(
    ("separator", "encoding", "mark"),
    [(",", "utf-8-sig", "1.50"), (";", "cp1252", "1,5"), ("\t", "utf-16", " 1.5")],
)
def test_a_sheet_reads_the_same_as_excel_saves_it(course, tmp_path, separator, encoding, mark):
    rows = filled(*sheets(course, "--csv"), bela=(mark, "Très bien;\nmais à côté"))
    assert [row[ANSWER] for row in rows if row and row[STUDENT] == "anna"] == ["'=1+1"]
    rows = [[*row[::-1], ""] for row in rows] + [[""] * 7]
    read_back(course, saved(tmp_path / "s.csv", rows, separator, encoding))
    assert written(course) == ["", "1.5", "", "0"]
    assert "Très bien;<br>\nmais à côté" in page(course, "bela")


def test_what_is_in_doubt_is_reported_and_the_rest_is_entered(course, tmp_path):
    (sheet,) = sheets(course, "--csv")
    one = saved(tmp_path / "one.csv", filled(sheet, anna=(1, "A"), bela=(3, ""), cleo=(1, "C")))
    two = saved(
        tmp_path / "two.csv", filled(sheet, anna=(1, "B"), bela=("1 May", ""), cleo=(2, ""))
    )
    said = read_back(course, one, two, status=2).stderr
    for words in (
        "3 is not from 0 to 2",
        "'1 May' is not a number",
        "different marks: one.csv, row",
    ):
        assert words in said
    assert written(course) == ["1", "", "", "0"] and "A<br>\nB" in page(course, "anna")
    assert len(list((course.root / "marking" / "returned").iterdir())) == 2


def test_a_mark_from_formgrader_is_replaced_only_if_asked(course, tmp_path):
    path = saved(tmp_path / "s.csv", filled(*sheets(course, "--csv"), anna=(1, "")))
    mark_by_hand(course, "anna", 2)
    assert mentions(read_back(course, path, status=2).stderr, "gives 1", "has 2")
    assert written(course)[0] == "2"
    read_back(course, path, "--replace")
    assert written(course)[0] == "1"


def test_a_mark_is_for_the_answer_and_the_points_that_its_sheet_showed(course, tmp_path):
    rows = filled(*sheets(course, "--csv"), anna=(1, ""), bela=(1, ""), cleo=(1, ""))
    grade(folders(tmp_path / "new", anna=worth(20, "Anew."), cleo=worth(10, "Third.")), course)
    export(course, labs={"02": {"points": {QUESTION: 6}}})
    said = read_back(course, saved(tmp_path / "s.csv", rows), status=2).stderr
    assert said.count("no longer counts") == 1 and written(course) == ["", "3", "3", "0"]


def test_an_answer_that_changed_after_marking_is_marked_again(course, tmp_path):
    mark_by_hand(course, "anna", 2, "Of the old answer.")
    grade(folders(tmp_path / "new", anna=worth(20, "Anew.")), course)
    assert "changed_after_marking" in column(course, "flags")["anna"]
    read_back(course, saved(tmp_path / "s.csv", filled(*sheets(course, "--csv"), anna=(2, ""))))
    assert "changed_after_marking" not in column(course, "flags")["anna"]
    assert comment_for(course, "anna") is None


def test_another_table_is_refused(course):
    line = refusal(
        "compile-grader", "read-sheets", course.root / "grades.csv", "--course", course.root
    )
    assert mentions(line, "marking sheet", "column")


def test_a_renamed_column_is_not_passed_over(course, tmp_path):
    rows = filled(*sheets(course, "--csv"), anna=(1, "Good."))
    rows = [["Remarks" if cell == "comment" else cell for cell in row] for row in rows]
    said = read_back(course, saved(tmp_path / "s.csv", rows), status=2).stderr
    assert mentions(said, "column", "comment", "Remarks")


def test_a_formula_with_no_value_is_no_blank_and_a_lock_file_is_no_sheet(course):
    (path,) = sheets(course)
    book = openpyxl.load_workbook(path)
    book.active.cell(book.active.max_row, MARK + 1, "=1+1")
    book.save(path)
    (lock := path.with_name(f"~${path.name}")).write_bytes(b"\x05owner")
    assert mentions(read_back(course, lock, path, status=2).stderr, "=1+1", "number")


def test_rows_on_another_tab_are_read_or_named_and_a_percentage_is_no_mark(course):
    (path,) = sheets(course)
    book = openpyxl.load_workbook(path)
    rows = {row[STUDENT]: list(row) for row in book.active.values}
    for tab, student in (("Mine", "anna"), ("Bare", "bela"), ("Shares", "cleo")):
        sheet = book.create_sheet(tab)
        for row in [rows["student"]] * (tab != "Bare") + [rows[student]]:
            sheet.append(row)
        sheet.cell(sheet.max_row, MARK + 1, 1).number_format = "0%" if tab == "Shares" else "0"
    book.save(path)
    said = read_back(course, path, status=2).stderr
    assert "tab Bare, row 1" in said and mentions(said, "Shares", "row 2", "100%")
    assert written(course) == ["1", "", "", "0"]


def comment_for(course, student):
    with course.gradebook() as gradebook:
        return gradebook.find_comment(QUESTION, LAB.name, LAB.name, student).manual_comment


def test_each_comment_is_there_once_however_often_its_sheet_is_changed_and_read(course, tmp_path):
    (sheet,) = sheets(course, "--csv")
    mark_by_hand(course, "anna", 2, "From formgrader.")
    for name, comment, kept in [
        ("one", "Good.", "Good."),
        ("one", "Good. Say why.", "Good. Say why."),
        ("one, final", "Good. Say why. And how.", "Good. Say why. And how."),
        ("one, old", "Good.", "Good. Say why. And how."),
        ("one, final", "Fair.", "Fair."),
        ("two", "Agreed.", "Fair.\nAgreed."),
        ("one, final", "Fair.", "Fair.\nAgreed."),
    ]:
        path = saved(tmp_path / f"{name}.csv", filled(sheet, anna=(1, comment)))
        read_back(course, path, "--replace")
        assert comment_for(course, "anna") == f"From formgrader.\n{kept}"


def test_two_markers_comments_are_both_kept_though_their_files_have_one_name(course, tmp_path):
    (sheet,) = sheets(course, "--csv")
    for marker, comment in (("ana", "No"), ("ben", "Not bad")):
        (tmp_path / marker).mkdir()
        read_back(course, saved(tmp_path / marker / "all.csv", filled(sheet, anna=(1, comment))))
    assert comment_for(course, "anna") == "No\nNot bad"
