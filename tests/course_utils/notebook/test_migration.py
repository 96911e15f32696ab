"""Notebooks and labs that were saved under an earlier release, whose import paths have gone."""

import json
import shutil

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nbformat.v4 import new_code_cell

from autograder.store.course import open_course
from course_utils import graphs
from course_utils.capstone.passes import match_unit
from course_utils.harness.catalogue import HIDDEN, all_labs
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.migration import dropped_imports, with_todays_imports
from course_utils.notebook.reading import read_notebook
from course_utils.notebook.releases import setup_cell
from course_utils.notebook.work_folder import has_changed
from tests.labs import with_the_cases_of
from tests.stored import STORED
from tests.support.commands import run
from tests.support.courses import new_course
from tests.support.notebooks import save
from tests.support.programs import seeded

LAB_10 = "10_backend_pipeline"


def names_from(source):
    exec(with_todays_imports(source), names := {})
    return {name: value for name, value in names.items() if name != "__builtins__"}


def test_each_import_that_an_earlier_release_showed_binds_its_names():
    shown = json.loads((STORED / "interface.json").read_text())["migrated"]
    for module, names in shown.items():
        assert names_from(f"from {module} import {', '.join(names)}").keys() == set(names)
        with pytest.raises(ModuleNotFoundError):
            exec(f"import {module}")


@seeded
@given(
    names=st.permutations(["sweep", "match_unit as unit", "CASTS"]),
    layout=st.sampled_from(["{}", "({})", "(  # (mine)\n  {},\n)", "\\\n  {}", "{}  # sweep"]),
    separator=st.sampled_from([",", " , "]),
    above=st.sampled_from(["", "if True:\n    ", "import os; "]),
)
def test_an_import_is_migrated_however_it_is_laid_out(names, layout, separator, above):
    listed = layout.format(separator.join(names))
    found = names_from(f"{above}from course_utils.capstone.editing import {listed}\nafter = 1")
    found.pop("os", None)
    assert found == {"sweep": graphs.tidy, "unit": match_unit, "CASTS": graphs.CASTS, "after": 1}


def test_todays_code_stays_as_it_is():
    for source in (setup_cell(lab).source for lab in all_labs()):
        assert with_todays_imports(source) == source


def test_no_old_set_up_is_run_and_each_of_its_names_is_given(released):
    for notebook in map(read_notebook, released.glob("*/blank/*.ipynb")):
        lab = notebook.lab.name
        old = next(cell for cell in notebook.cells if cell.is_code and "check" in cell.names)
        ran = {cell.number: cell.source for cell in cells_to_run(notebook)}
        assert ran[old.number] == setup_cell(lab).source
        gone = old.names - setup_cell(lab).names
        assert names_from(dropped_imports(lab, gone)).keys() == gone, notebook.path


@pytest.mark.parametrize("release", ["acd82bd", "0.2.0", "0.3.0"])
def test_a_stored_work_folder_is_updated_with_its_answers(release, released, tmp_path):
    work = shutil.copytree(released / release / "solved", tmp_path / "work")
    old = {path: read_notebook(path) for path in work.glob("*.ipynb")}
    stored = {path.read_bytes() for path in old}
    run("compile-course", "start", work, "--no-launch", "--update")
    assert {path.read_bytes() for path in work.glob("previous/*")} <= stored
    for path, before in old.items():
        after = read_notebook(path)
        own = [cell.source for cell in before.own_cells()]
        code = [cell.source for cell in before.own_cells() if cell.is_code]
        added = dropped_imports(before.lab.name, code)
        expected = [added] * bool(added) + list(map(with_todays_imports, own))
        assert [cell.source for cell in after.own_cells()] == expected
        assert not has_changed(path)


@pytest.mark.slow
@with_the_cases_of(LAB_10)
@pytest.mark.parametrize("setup", ["edited", "deleted"])
def test_an_old_notebook_earns_full_marks_whatever_became_of_its_set_up(
    setup, released, grader, tmp_path
):
    notebook = nbformat.read(released / "acd82bd" / "solved" / f"{LAB_10}.ipynb", 4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = f"import math\n{first.source}" if setup == "edited" else ""
    notebook.cells.append(new_code_cell("import mine"))
    (tmp_path / "mine.py").write_text("from course_utils.serving.editing import tidy")
    result = grader.grade("s", read_notebook(save(notebook, tmp_path / "old.ipynb")))
    assert (result.score, result.notes) == (20, [])


def test_a_courses_labs_are_migrated_and_the_old_file_is_kept(tmp_path):
    course = new_course(tmp_path / "course")
    old = b"""# Caf\xc3\xa9\r
from course_utils.checking.passes import must_behave\r
from course_utils.checks import silu_pass as visible\r
LAB = visible.LAB.copy()\r
@LAB.exercises["rewrite_silu"].like(visible.either_order, must_behave())\r
def a_case_of_mine(y):\r
    return y.sin()\r
"""
    (path := course.root / "labs" / "hidden" / "silu_pass.py").parent.mkdir(parents=True)
    path.write_bytes(old)
    open_course(course.root)
    assert path.read_bytes() == old.replace(b"checking.passes", b"judges.passes")
    assert (course.root / "labs" / "_previous" / "hidden" / "silu_pass.py").read_bytes() == old
    cases = all_labs(HIDDEN)["02_silu_pass"].exercises["rewrite_silu"].cases
    assert "a case of mine" in [case.name for case in cases]
