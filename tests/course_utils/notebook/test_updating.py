"""`compile-course start`, once a lab has changed."""

import nbformat
import pytest
from nbformat.v4 import new_code_cell

from course_utils.errors import CourseError
from course_utils.notebook.reading import answer_marker, read_notebook
from course_utils.notebook.releases import lab_cells
from course_utils.notebook.work_folder import (
    ORIGINALS,
    copy_notebooks,
    has_changed,
    update_notebook,
)
from tests.support.commands import run
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.notebooks import cell_of, handed_in, save

BOTH = "def match_silu(node): return helper(node)\ndef safe_to_fuse(*nodes): return True"

IMAGES = {"image.png": {"image/png": "iVBORw0KGgo="}}


@pytest.fixture
def work(tmp_path):
    """A notebook that was begun when the lab had another title, stub and cell."""
    copy_notebooks(tmp_path)
    old = handed_in(LAB, solved=False, rewrite_silu="def rewrite_silu(graph): ...")
    old.cells[0].source = "# An older title"
    old.cells.insert(3, new_code_cell("print('a cell that has since gone')"))
    save(old, tmp_path / ORIGINALS / FILE)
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
    save(handed_in(LAB, solved=False), work.parent / ORIGINALS / FILE)
    update_notebook(save(notebook, work))
    assert [cell.source for cell in read_notebook(work).own_cells()][1:] == last


def test_a_damaged_notebook_is_left_as_it_is(work):
    work.write_text('{"cells": [')
    with pytest.raises(CourseError, match="not whole JSON"):
        update_notebook(work)
    assert work.read_text() == '{"cells": ['
