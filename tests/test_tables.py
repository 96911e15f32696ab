"""grades.csv, from entries alone."""

import csv
import re

from autograder.export.marks import Entry, Match
from autograder.export.tables import COLUMNS, as_csv
from autograder.results import Result
from autograder.store.gradebook import Mark, Marks
from tests.environments import CLONE


def test_a_row_has_the_marks_of_its_entry():
    marks = Marks({"a": Mark(17.5, 20, False, "")}, {"q": Mark(1, 2, True, "")}, 3, is_late=True)
    entry = Entry(Result("=s", "02_silu_pass", "graded", []), marks, Match())
    (row,) = csv.DictReader(as_csv([entry]).splitlines())
    expected = {"student": "'=s", "score": "17.5", "max_score": "20", "written_score": "1"}
    expected |= {"written_max_score": "2", "late_penalty": "3", "late": "yes"}
    assert {column: row[column] for column in expected} == expected
    assert entry.total == 15.5


def test_the_docs_describe_each_column():
    section = (CLONE / "docs/formats.md").read_text("utf-8").partition("## `grades.csv`")[2]
    assert re.findall(r"^\| `(\w+)`", section, re.MULTILINE) == list(COLUMNS)
