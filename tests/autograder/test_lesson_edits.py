"""Editing a lesson changes no mark, for the notebooks and the course of any release."""

import json
import re
import shutil
import subprocess
import sys
import zipfile

import nbformat
import pytest

from autograder.store.course import open_course
from course_utils.notebook.cells import Cell
from tests.stored import STORED
from tests.support.commands import run
from tests.support.courses import as_far_as, entries, new_course, page, rows
from tests.support.environments import CLONE
from tests.support.hard_submissions import FILE, LAB, QUESTION
from tests.support.messages import mentions
from tests.support.notebooks import cell_of, save

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("edits")]

# All that the grader takes from each notebook under a folder, before it runs any of it.
READING = """
import json, pathlib, sys
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.reading import read_notebook

def reading(notebook):
    chosen = notebook.own_cells(), cells_to_run(notebook)
    numbers = [[cell.number for cell in cells] for cells in chosen]
    written = list(map(notebook.written_answer, notebook.lab.questions))
    return [*numbers, written, notebook.exercises_attempted(), list(map(str, notebook.notes))]

paths = sorted(pathlib.Path(sys.argv[1]).rglob("*.ipynb"))
print(json.dumps({str(path): reading(read_notebook(path)) for path in paths}))
"""


class EditedProject:
    """A copy of the project in which every cell of every lesson is changed, and every stub."""

    def __init__(self, root):
        self.root, self.env = root, {"PYTHONPATH": str(root)}
        for name in ("autograder", "course_utils", "notebooks", "solutions"):
            shutil.copytree(CLONE / name, root / name)
        for path in root.glob("notebooks/src/*.py"):
            cells = re.split(r"^(?=# %%)", path.read_text("utf-8"), flags=re.MULTILINE)
            edited = [
                c if "from solutions" in c else f"{c.rstrip()}\n# Edited.\n\n" for c in cells[1:]
            ]
            path.write_text("".join(edited), "utf-8")
        for path in root.glob("solutions/*.py"):
            reworded = re.sub(r'(:\n +""")', r"\1Edited. ", path.read_text("utf-8"))
            path.write_text(reworded, "utf-8")

    def grader(self, *args, **options):
        return run("compile-grader", *args, env=self.env, **options)


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    project = EditedProject(tmp_path_factory.mktemp("edited"))
    unbuilt = project.grader("release", project.root / "bundle", status=2)
    assert mentions(unbuilt.stderr, "changed", "compile-grader build")
    project.grader("build")
    return project


def test_the_build_only_adds_to_the_record(edited):
    for path in CLONE.glob("notebooks/released/*.txt"):
        before, after = path.read_text(), (edited.root / path.relative_to(CLONE)).read_text()
        assert after.startswith(before) and after != before


def test_every_released_notebook_reads_as_it_did(edited, released, capsys, monkeypatch):
    line = [sys.executable, "-c", READING, released]
    after = json.loads(subprocess.check_output(line, cwd=edited.root))
    monkeypatch.setattr("sys.argv", ["reading", str(released)])
    exec(READING, {})
    assert after == json.loads(capsys.readouterr().out)
    blank = [reading for path, reading in after.items() if "blank" in path]
    assert len(blank) >= 16
    assert all((own, written, tried) == ([], [""], 0) for own, _, written, tried, _ in blank)


def test_a_stored_course_takes_up_the_edits_and_keeps_every_mark(edited, released, tmp_path):
    with zipfile.ZipFile(STORED / "course-format-1.zip") as archive:
        archive.extractall(tmp_path)
    course = open_course(tmp_path)
    with course.gradebook() as gradebook:
        due = gradebook.update_or_create_assignment(
            LAB.name, duedate="2030-01-01 00:00:00 UTC"
        ).duedate
    grades, table = entries(course), rows(course)
    handout = course.notebook("release", LAB.name).with_name("handout.pdf")
    handout.write_text("mine")
    for kind in ("blank", "solved"):
        shutil.copytree(released / "acd82bd" / kind, tmp_path / "submitted" / kind)
    edited.grader("grade", tmp_path / "submitted", "--course", tmp_path, "--lab", "02")

    assert as_far_as(grades, entries(course)) == grades
    assert as_far_as(table, rows(course)) == table
    assert "Say why, too." in page(course, "right_1")
    marks = [rows(course)[kind, LAB.name] for kind in ("blank", "solved")]
    found = [(row["score"], row["written_score"], row["notes"]) for row in marks]
    assert found == [("0", "0", ""), ("20", "", "")]

    source, release = (
        nbformat.read(course.notebook(s, LAB.name), 4) for s in ("source", "release")
    )
    assert release == nbformat.read(edited.root / "notebooks" / FILE, 4)
    assert (
        "Edited." in source.cells[-1].source and "Edited." in cell_of(source, "match_silu").source
    )
    assert handout.read_text() == "mine"
    with course.gradebook() as gradebook:
        assert gradebook.find_assignment(LAB.name).duedate == due


@pytest.mark.parametrize("step", ["source", "release"])
def test_an_instructors_own_edit_is_never_overwritten(step, tmp_path, monkeypatch):
    course = new_course(tmp_path / "course")
    notebook = nbformat.read(path := course.notebook(step, LAB.name), 4)
    cell_of(notebook, QUESTION).source += " My own words."
    mine = save(notebook, path).read_bytes()
    newer = [Cell(1, "a newer lesson", is_code=False)]
    monkeypatch.setattr("autograder.store.course.lab_cells", lambda lab: newer)
    assert mentions(course.add_lab(LAB), "edits")
    assert path.read_bytes() == mine
