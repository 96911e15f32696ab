"""What users wrote against, and what they stored, keeps working. Only ever add to `stored/`."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
from typer.main import get_command

from autograder.cli import app as grader_app
from autograder.course import open_course
from course_utils.checking.labs import all_labs
from course_utils.commands.cli import app as course_app
from tests.commands import run
from tests.courses import entries, grade, page, rows
from tests.downloads import table

STORED = Path(__file__).with_name("stored")
INTERFACE = json.loads((STORED / "interface.json").read_text())


def test_released_labs_keep_their_exercises_and_points():
    """An existing course's gradebook has a row for each of them."""
    for name, points in INTERFACE["points"].items():
        lab = all_labs()[name]
        assert {name: e.points for name, e in lab.exercises.items()} | lab.questions == points


def test_what_released_notebooks_import_is_still_there():
    for module, names in INTERFACE["imports"].items():
        assert [n for n in names if not hasattr(importlib.import_module(module), n)] == [], module


def test_commands_keep_their_options():
    apps = {"compile-course": course_app, "compile-grader": grader_app}
    for line, options in INTERFACE["commands"].items():
        program, command = line.split()
        params = get_command(apps[program]).commands[command].params
        assert set(options) <= {name for p in params for name in (*p.opts, *p.secondary_opts)}, line


@pytest.mark.parametrize("stored", sorted(STORED.glob("course-*.zip")), ids=lambda path: path.stem)
def test_a_stored_course_exports_as_it_did_and_can_be_graded_again(stored, tmp_path):
    shutil.unpack_archive(stored, tmp_path)
    course = open_course(tmp_path)

    def exports():
        return entries(course), rows(course), table(tmp_path / "upload/02_silu_pass/canvas.csv")

    before = exports()
    (tmp_path / "grades.json").unlink()
    run("compile-grader", "export", "--course", tmp_path)
    assert exports() == before
    assert "2 graded" in grade(tmp_path / "submitted", course, "--force").stdout
    assert ["Student, No. 1", "1", "", "", "", "21.5"] in exports()[2]
    assert "Say why, too." in page(course, "right_1")
