"""A term that release fda59f2 stored keeps every mark, comment, date and choice."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from autograder.store.course import open_course
from tests.stored import STORED
from tests.support.commands import disk_that_fills, run
from tests.support.courses import column, page
from tests.support.downloads import table
from tests.support.hard_submissions import LAB
from tests.support.stub_engine import mark_by_hand

pytestmark = pytest.mark.slow

# a has a picked attempt. b has an extension and marks on an exercise, c an extension in the
# gradebook, and d a time in course.json. e is withdrawn, and f changed an answer after it was
# marked. g was marked again after the last export, and h has an override. All were rescaled.
UPLOADED = {"1": "23", "2": "20.1", "3": "23", "4": "20.6", "7": "24", "8": "7"}


@pytest.fixture
def root(tmp_path):
    shutil.unpack_archive(STORED / "course-format-2-a-term.zip", tmp_path)
    return tmp_path


def export(root, **options):
    return run("compile-grader", "export", "--course", root, **options)


def uploaded(root, lab=LAB.name):
    return {row[1]: row[-1] for row in table(root / "upload" / lab / "canvas.csv")[2:]}


def test_it_says_which_marks_differ_from_those_that_it_had_written(root):
    changed = export(root).stdout.partition("Changed since")[2].splitlines()[1:3]
    assert changed == [
        f"  f  {LAB.name}  was 23, and is held",
        f"  g  {LAB.name}  was 23, and is 24",
    ]
    assert (uploaded(root), uploaded(root, "03_conv_bn")) == (UPLOADED, {"1": "20", "2": "20"})
    course = open_course(root)
    assert column(course, "held")["f"] == "changed_after_marking"
    assert all(f"For {who}." in page(course, who) for who in ("a", "b", "c", "f", "studentd_4"))
    assert "Given after the last export." in page(course, "g")
    assert not list(root.glob("attempts/**/decisions.json"))
    journal = (root / "journal.jsonl").read_bytes()
    assert export(root).stderr == "" and (root / "journal.jsonl").read_bytes() == journal


@pytest.mark.parametrize("writes", range(0, 12, 2))
def test_an_upgrade_that_is_cut_short_can_be_run_again(root, writes):
    with disk_that_fills(writes):
        export(root, status=2)
    export(root)
    assert uploaded(root) == UPLOADED


def test_it_needs_no_gradebook(root):
    (root / "gradebook.db").unlink()
    export(root)
    assert uploaded(root) == UPLOADED | {"7": "23"}


def test_a_gradebook_from_before_the_upgrade_can_be_put_back(root):
    old = (root / "gradebook.db").read_bytes()
    export(root)
    (root / "gradebook.db").write_bytes(old)
    export(root)
    assert uploaded(root) == UPLOADED


def test_what_is_changed_in_the_gradebook_after_the_upgrade_is_taken_in(root):
    course = open_course(root)
    mark_by_hand(course, "g", 0.5)
    mark_by_hand(course, "a", None)
    export(root)
    assert (uploaded(root).get("1"), uploaded(root)["7"]) == (None, "20.5")
    assert column(course, "held")["a"] == "unmarked" and "For a." not in page(course, "a")


def test_a_comment_that_was_deleted_before_the_upgrade_stays_deleted(root):
    with contextlib.closing(sqlite3.connect(root / "gradebook.db")) as database, database:
        database.execute("update comment set manual_comment = null where manual_comment = 'For a.'")
    export(root)
    assert uploaded(root) == UPLOADED and "For a." not in page(open_course(root), "a")


def test_what_came_from_course_json_goes_when_it_is_taken_out(root):
    settings = json.loads((path := root / "course.json").read_text())
    del settings["labs"]["02"]["extensions"], settings["labs"]["02"]["handed_in"]
    path.write_text(json.dumps(settings))
    export(root)
    assert [uploaded(root).get(user) for user in "234"] == ["17.7", "23", None]


def test_a_stamp_that_was_taken_for_utc_is_read_in_its_own_zone(root):
    (root / "submitted" / "a" / LAB.name / "timestamp.txt").write_text(
        "2026-01-01 09:00:00.123456 -1200"
    )
    attempt = root / "attempts" / "a" / LAB.name / "1" / "attempt.json"
    stored = json.loads(attempt.read_text())
    stored["files"][0]["origin"] |= {"time": "2026-01-01T09:20:00.123456", "receipt": ""}
    attempt.write_text(json.dumps(stored))
    explained = run("compile-grader", "explain", "a", "--course", root, "--lab", 2).stdout
    assert "Handed in: 2026-01-01 16:00 EST" in explained
