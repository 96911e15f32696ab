"""grades.csv, from entries alone."""

import csv
import re

from autograder.export.entries import FLAGS, Entry
from autograder.export.tables import COLUMNS, as_csv
from autograder.results import Result
from autograder.store.credits import Credit
from autograder.store.history import Attempt, History
from autograder.store.marks import Mark, Marks
from course_utils.harness.points import Points, Worth
from tests.environments import CLONE


def test_a_row_has_the_marks_of_its_entry():
    exercises, questions = {"a": Mark(17.5, 20, False, "")}, {"q": Mark(1, 2, True, "")}
    marks = Marks(exercises, questions, 3, 1, points=Points({"a": Worth(20)}, {"q": Worth(2)}))
    attempt = Attempt(
        1, None, [], [], [], True, verdicts=Result("=s", "02_silu_pass", "graded", [])
    )
    entry = Entry(Credit("=s", History("=s", "02_silu_pass", [attempt])), marks)
    (row,) = csv.DictReader(as_csv([entry]).splitlines())
    expected = {"student": "'=s", "score": "17.5", "max_score": "20", "written_score": "1"}
    expected |= {"written_max_score": "2", "late_penalty": "3", "late": "yes", "total": "15.5"}
    assert {column: row[column] for column in expected} == expected


def test_the_docs_describe_each_column_and_flag():
    text = (CLONE / "docs/formats.md").read_text("utf-8").partition("## `grades.csv`")[2]
    text = text.partition("## `term.csv`")[0]
    flags = [kind.name.lower() for kind in FLAGS]
    assert re.findall(r"^\| `(\w+)`", text, re.MULTILINE) == [*COLUMNS, *flags]
