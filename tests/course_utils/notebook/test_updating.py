"""`compile-course start`, once a lab has changed."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from autograder.build.forms import student_notebook, with_syllabus
from course_utils.errors import CourseError
from course_utils.files import START_NOTEBOOK
from course_utils.harness.catalogue import start_lab
from course_utils.notebook import releases
from course_utils.notebook.cells import read_cells
from course_utils.notebook.reading import answer_marker, read_notebook
from course_utils.notebook.releases import lab_cells
from course_utils.notebook.work_folder import copy_notebooks, has_changed, update_notebook
from tests.support.commands import run
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.notebooks import cell_of, handed_in, save

BOTH = "def match_silu(node): return helper(node)\ndef safe_to_fuse(*nodes): return True"

IMAGES = {"image.png": {"image/png": "iVBORw0KGgo="}}


@pytest.fixture
def work(tmp_path, monkeypatch):
    """A notebook that was begun when the lab had another title, stub and cell."""
    copy_notebooks(tmp_path)
    old = handed_in(LAB, solved=False, rewrite_silu="def rewrite_silu(graph): ...")
    old.cells[0].source = "# An older title"
    old.cells.insert(3, new_code_cell("print('a cell that has since gone')"))
    earlier = {releases.record_line(releases.Role.CELL, cell.source): -1 for cell in old.cells}
    record = releases._record
    monkeypatch.setattr(releases, "_record", lambda lab: earlier | record(lab))
    old.cells.insert(old.cells.index(cell_of(old, "match_silu")), new_code_cell("helper = id"))
    cell_of(old, "match_silu").source = BOTH
    cell_of(old, "break_squares").source = "def break_squares(x): return x"
    cell_of(old, QUESTION).source = f"{answer_marker(QUESTION)}\n\nBecause."
    cell_of(old, QUESTION)["attachments"] = IMAGES
    old.cells.append(new_code_cell("def break_squares(x): return -x"))
    for cell in old.cells:
        cell.metadata = {}
    return save(old, tmp_path / FILE)


def test_the_work_is_carried_over_and_the_old_file_is_kept(work):
    before = work.read_bytes()
    assert "--update" in run("compile-course", "start", work.parent, "--no-launch").stdout
    assert work.read_bytes() == before
    run("compile-course", "start", work.parent, "--no-launch", "--update")
    assert [old.read_bytes() for old in work.parent.glob("previous/*")] == [before]
    assert not has_changed(work)

    nbformat.validate(nbformat.read(work, as_version=4))
    new = read_notebook(work)
    own = [cell.source for cell in new.own_cells() if cell.is_code]
    assert own == ["helper = id", BOTH, *(f"def break_squares(x): return {r}" for r in ("x", "-x"))]
    assert new.written_answer(QUESTION) == "Because."
    assert cell_of(nbformat.read(work, as_version=4), QUESTION).attachments == IMAGES
    missing = [c for c in lab_cells(LAB.name) if c.source not in [n.source for n in new.cells]]
    assert [sorted(c.names) for c in missing if c.is_code] == [
        ["match_silu"],
        ["safe_to_fuse"],
        ["break_squares"],
    ]
    assert "safe_to_fuse" not in [cell.id for cell in nbformat.read(work, as_version=4).cells]


def test_the_students_cells_keep_their_order(work):
    notebook = handed_in(LAB, solved=False, rewrite_silu="def rewrite_silu(gm): return 'draft'")
    last = ["N = 1", "def match_silu(node, n=N): ...", "def rewrite_silu(gm): return 'final'"]
    notebook.cells += map(new_code_cell, last)
    update_notebook(save(notebook, work))
    assert [cell.source for cell in read_notebook(work).own_cells()][1:] == last


def test_a_damaged_notebook_is_left_as_it_is(work):
    work.write_text('{"cells": [')
    with pytest.raises(CourseError, match="JSON"):
        update_notebook(work)
    assert work.read_text() == '{"cells": ['


def test_work_and_experiments_are_no_new_version_and_a_new_passage_is(tmp_path):
    copied, _ = copy_notebooks(tmp_path)
    assert len(copied) > 20 and not any(map(has_changed, copied))
    notebook = handed_in(LAB)
    notebook.cells = [cell for cell in notebook.cells if cell.id != "colab"]
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.source += "\nprint('mine')"
    assert not has_changed(save(notebook, tmp_path / FILE))
    prose = [cell.source for cell in notebook.cells if cell.cell_type == "markdown"]
    newest = releases.newest_of(LAB.name, prose)
    notebook.cells = [cell for cell in notebook.cells if cell.source != newest]
    assert has_changed(save(notebook, tmp_path / FILE))


def test_the_start_notebook_of_another_bundle_gets_this_ones_table_of_labs(tmp_path):
    copy_notebooks(tmp_path)
    path = save(with_syllabus(student_notebook(start_lab()), [LAB]), tmp_path / START_NOTEBOOK)
    assert has_changed(path)
    update_notebook(path)
    assert read_cells(path) == lab_cells(path.stem)
