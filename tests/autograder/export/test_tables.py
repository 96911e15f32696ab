"""grades.csv."""

import re

from autograder.export.entries import FLAGS
from autograder.export.tables import COLUMNS
from autograder.store.marks import HoldKind
from tests.support.courses import rows
from tests.support.environments import CLONE
from tests.support.stub_engine import mark_by_hand, worth
from tests.support.terms import DUE, LATE


def test_a_row_has_the_parts_of_its_mark(term):
    term.set(DUE, **LATE)
    term.collect(worth(15, "So."), 3, "=s")
    mark_by_hand(term.course, "=s", 1)
    term.export()
    (row,) = rows(term.course).values()
    expected = {
        "student": "'=s",
        "score": "15",
        "max_score": "20",
        "written_score": "1",
        "held": "",
    }
    expected |= {"written_max_score": "2", "late_penalty": "2.2", "late": "yes", "total": "13.8"}
    assert {column: row[column] for column in expected} == expected


def test_the_docs_describe_each_column_hold_and_flag():
    formats, manual = (
        (CLONE / "docs" / name).read_text("utf-8") for name in ("formats.md", "instructors.md")
    )
    table = formats.partition("## `grades.csv`")[2].partition("## `term.csv`")[0]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == list(COLUMNS)
    assert [kind for kind in FLAGS if f"`{kind.name.lower()}`" not in table] == []
    assert [kind for kind in HoldKind if f"`{kind}`" not in manual] == []
