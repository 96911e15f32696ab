"""A module of the student's own, handed in beside the notebook, is part of their work."""

import html
import shutil

import pytest

from course_utils.notebook.helpers import find_helpers
from course_utils.notebook.notes import NoteKind
from course_utils.notebook.reading import read_notebook
from tests.support.commands import run
from tests.support.courses import entries, grade, new_course, text_of
from tests.support.downloads import zipped
from tests.support.hard_submissions import FILE, LAB, around, reference
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, cell_of, handed_in, save
from tests.support.stub_engine import worth
from tests.support.terms import DUE, LATE

USING = "from mine import checked\n" + around("rewrite_silu", "checked()")
NOTEBOOK = answers_only(LAB, rewrite_silu=USING)
HELPER = "def checked():\n    return '<b>é'\n"
together = pytest.mark.xdist_group("habits")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def test_only_what_is_imported_is_found_under_the_name_that_python_wants(tmp_path):
    files = {"a-1.py": "old", "a-2.py": "import b as c, d", "b.py": "import a", "unused.py": ""}
    write(tmp_path / "work", files | {"d/e.py": "", "run (1).py": "", "../secret.py": ""})
    (tmp_path / "work" / "link.py").symlink_to(tmp_path / "secret.py")
    found = find_helpers(
        tmp_path / "work", ["import torch, link; from a import *", "%run ./run.py"]
    )
    assert found == {"a.py": "import b as c, d", "b.py": "import a", "d/e.py": "", "run.py": ""}


@pytest.mark.slow
@together
def test_it_is_graded_kept_and_shown_to_staff(tmp_path):
    files = {f"a_1_11_{FILE}": NOTEBOOK, "a_1_12_mine-1.py": HELPER}
    grade(download := zipped(tmp_path / "in.zip", files), course := new_course(tmp_path / "c"))
    assert "1 unchanged" in grade(download, course).stdout
    download.unlink()
    run("compile-grader", "regrade", "--course", course.root)
    assert (
        "1 unchanged"
        in grade(shutil.copytree(course.root / "submitted", tmp_path / "s"), course).stdout
    )
    assert entries(course)["a_1", LAB.name]["score"] == 20
    pages = map(text_of, course.root.glob("report/a_1/*.html"))
    assert any("return '<b>é'" in html.unescape(text) for text in pages)
    assert "def checked" in course.notebook("autograded", LAB.name, "a_1").read_text()


@pytest.mark.slow
@together
def test_the_answers_may_be_wholly_in_helpers(tmp_path):
    notebook = handed_in(
        LAB, solved=False, match_silu="from one import *", break_squares="%run two.py"
    )
    save(notebook, (folder := tmp_path / "in" / "s") / FILE)
    top = cell_of(notebook, "setup").source
    sources = {"one.py": "match_silu", "two.py": "break_squares"}
    write(folder, {file: f"{top}\n{reference(name)}" for file, name in sources.items()})
    grade(folder.parent, course := new_course(tmp_path / "c"))
    assert entries(course)["s", LAB.name]["total"] == 6
    assert "def match_silu" in text_of(
        course.notebook("feedback", LAB.name, "s").with_suffix(".html")
    )


@pytest.mark.slow
def test_the_same_notebook_with_a_later_helper_is_later_work(term):
    term.set(DUE, **LATE)
    for day, helper in ((1, "one"), (3, "two")):
        folder = f"jdoe/{LAB.name}"
        stamp = {f"{folder}/timestamp.txt": f"2026-01-0{day} 09:00:00 UTC"}
        files = {f"{folder}/{FILE}": worth("20\nimport mine"), f"{folder}/mine.py": helper}
        term.grade(files | stamp)
    assert term.outcome == 17.8


@pytest.mark.slow
@together
def test_check_names_its_line_and_says_to_hand_it_in(tmp_path):
    write(tmp_path, {"mine.py": "def checked():\n    return 1 / 0"})
    said = run("compile-course", "check", save(NOTEBOOK, tmp_path / FILE), "--details").stdout
    assert mentions(said, "line 2", "mine.py") and "return 1 / 0" in said
    assert mentions(said, "Hand in", "mine.py")


@pytest.mark.slow
@together
def test_it_is_watched_as_a_cell_is(tmp_path, grader):
    write(tmp_path, {"mine.py": "import sys\ndef checked():\n    sys.settrace(None)"})
    result = grader.grade("s", read_notebook(save(NOTEBOOK, tmp_path / FILE)))
    assert NoteKind.TAMPERING in [note.kind for note in result.notes]
