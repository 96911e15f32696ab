"""What users wrote against, and what they stored, keeps working. Only ever add to `stored/`."""

import importlib
import json
import shutil

import pytest
from typer.main import get_command

from autograder.store.course import open_course
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.reading import read_notebook
from tests.stored import STORED
from tests.support.commands import APPS, run
from tests.support.courses import as_far_as, entries, grade, page, rows
from tests.support.downloads import table

INTERFACE = json.loads((STORED / "interface.json").read_text())


def test_released_labs_keep_their_exercises_and_points():
    """An existing course's gradebook has a row for each of them."""
    for name, points in INTERFACE["points"].items():
        lab = all_labs()[name]
        assert {name: e.points for name, e in lab.exercises.items()} | lab.questions == points


def test_what_released_notebooks_import_is_still_there():
    for module, names in INTERFACE["imports"].items():
        assert [n for n in names if not hasattr(importlib.import_module(module), n)] == [], module


def test_visible_cases_keep_their_names():
    """An instructor's private cases are declared like them."""
    for module, names in INTERFACE["cases"].items():
        cases = importlib.import_module(f"course_utils.checks.{module}")
        assert [name for name in names.split() if not hasattr(cases, name)] == [], module


def test_released_notebooks_have_no_cell_that_passes_for_a_students_own(released):
    paths = list(released.glob("*/blank/*.ipynb"))
    assert len(paths) >= 16
    assert [path for path in paths if read_notebook(path).own_cells()] == []


def test_commands_keep_their_options():
    for line, options in INTERFACE["commands"].items():
        program, command = line.split()
        params = get_command(APPS[program]).commands[command].params
        assert set(options) <= {name for p in params for name in (*p.opts, *p.secondary_opts)}, line


@pytest.mark.slow
@pytest.mark.parametrize(
    "stored", sorted(STORED.glob("course-format-?.zip")), ids=lambda path: path.stem
)
def test_a_stored_course_exports_as_it_did_and_can_be_graded_again(stored, tmp_path):
    shutil.unpack_archive(stored, tmp_path)
    course = open_course(tmp_path)

    def exports():
        return entries(course), rows(course), table(tmp_path / "upload/02_silu_pass/canvas.csv")

    before = exports()
    (tmp_path / "grades.json").unlink()
    run("compile-grader", "export", "--course", tmp_path)
    grades, table_rows, upload = exports()
    assert table_rows.keys() == grades.keys() == before[1].keys()
    assert (as_far_as(before[0], grades), as_far_as(before[1], table_rows)) == before[:2]
    held = [entry["held"] for entry in grades.values()]
    assert held == [["unmarked"], ["not_graded"], []] and upload == [*before[2][:2], before[2][-1]]
    assert list(table_rows[next(iter(grades))])[:11] == list(before[1][next(iter(grades))])[:11]
    assert "2 graded" in grade(tmp_path / "submitted", course, "--force").stdout
    assert ["Student, No. 1", "1", "", "", "", "21.5"] in exports()[2]
    assert "Say why, too." in page(course, "right_1")
