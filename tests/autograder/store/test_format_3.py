"""A term that release 0.3.0 stored, with a decision of every kind, keeps its marks."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from autograder.store.course import open_course
from tests.stored import STORED
from tests.support.courses import column, export, new_course, page, text_of
from tests.support.downloads import table

pytestmark = pytest.mark.slow

# In lab 02, a has a picked attempt, and b an extension and a time. c's later attempt was accepted
# as unusable, d's work is under a linked id, e is excused, and h has an override. f and g wrote
# alike, which was dealt with, and g is not marked. Some misfiled work is withdrawn.
# In lab 03, a and b are a team on Moodle.
UPLOADED = {"1": "11.5", "2": "17.8", "3": "20", "4": "15", "5": "EX", "6": "14", "8": "7"}


@pytest.mark.parametrize("lost", [[], ["gradebook.db", "roster.csv"]], ids=["whole", "journal"])
def test_it_exports_as_it_did(lost, tmp_path):
    shutil.unpack_archive(STORED / "course-format-3-a-term.zip", tmp_path)
    shutil.rmtree(upload := tmp_path / "upload")
    for name in lost:
        (tmp_path / name).unlink()
    assert "Changed since" not in export(course := open_course(tmp_path)).stdout
    assert {row[1]: row[-1] for row in table(upload / "02_silu_pass/canvas.csv")[2:]} == UPLOADED
    assert [row[2] for row in table(upload / "03_conv_bn/moodle.csv")[1:]] == ["18", "18"]
    assert column(course, "held")["g_7"] == "unmarked" and "For a." in page(course, "a_1")
    similar = text_of(tmp_path / "report" / "02_silu_pass-similar.html")
    assert "Student F" in similar and "--kind similar" not in similar


def test_a_new_gradebook_has_the_version_that_nbgraders_own_command_gave(tmp_path):
    shutil.unpack_archive(STORED / "course-format-3.zip", tmp_path / "stored")
    new_course(tmp_path / "new")
    versions = []
    for name in ("stored", "new"):
        with closing(sqlite3.connect(tmp_path / name / "gradebook.db")) as database:
            versions += database.execute("select version_num from alembic_version")
    assert versions == 2 * versions[:1] != []
