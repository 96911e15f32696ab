"""On a machine without Triton, transformers, Graphviz, a C++ compiler, fork or oneDNN."""

import os
import subprocess
import sys

import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell

from autograder.build.forms import solved_notebook
from course_utils.harness.catalogue import lab_named
from tests.support.commands import run
from tests.support.courses import entries, grade, new_course
from tests.support.notebooks import answers_only, save
from tests.support.warm_processes import COLD

pytestmark = pytest.mark.slow


@pytest.fixture
def bare(tmp_path):
    """The variables under which a new process finds none of them."""
    hiding = "import sys\nsys.modules.update(triton=None, transformers=None, pygraphviz=None)"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    paths = filter(None, [str(tmp_path), os.getenv("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths), "CXX": "no-such-compiler", COLD: "1"}


@pytest.mark.parametrize(
    ("name", "missing"),
    [("15_kernels", ["Triton", "a C++ compiler"]), ("16_capstone", ["the transformers package"])],
)
def test_the_lab_says_what_is_missing_and_runs_through(name, missing, bare, tmp_path, monkeypatch):
    for variable, value in bare.items():
        monkeypatch.setenv(variable, value)
    notebook = solved_notebook(lab_named(name))
    NotebookClient(notebook, timeout=300, shutdown_kernel="immediate").execute(cwd=tmp_path)
    said = "".join(o.get("text", "") for cell in notebook.cells for o in cell.get("outputs", []))
    for who in ("This cell", "The check of"):
        lines = [line for line in said.splitlines() if line.startswith(who)]
        assert all(any(f"needs {what}, which" in line for line in lines) for what in missing)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("07_pre_grad_passes", "The oneDNN step needs a torch with oneDNN"),
        ("09_higher_order_ops", "Try it on Linux, or in WSL"),
        ("13_collectives", "two threads will play the ranks"),
        ("14_multistream", "Running this schedule needs fork"),
    ],
)
def test_the_lab_says_what_it_skips_without_fork_or_onednn(name, words, tmp_path):
    notebook = solved_notebook(lab_named(name))
    hiding = "import os, torch; del os.fork; torch.backends.mkldnn.is_available = lambda: False"
    lesson = [cell for cell in notebook.cells if not cell.id.startswith("check_")]
    notebook.cells = [new_code_cell(hiding), *lesson]
    NotebookClient(notebook, timeout=300, shutdown_kernel="immediate").execute(cwd=tmp_path)
    assert any(words in o.get("text", "") for c in notebook.cells for o in c.get("outputs", []))


def test_without_graphviz_only_the_pictures_are_lost(bare, tmp_path):
    drawing = "import torch, course_utils.views as v; v.show_graph(torch.fx.symbolic_trace(abs_))"
    line = [sys.executable, "-c", f"abs_ = lambda x: x.abs(); {drawing}"]
    assert "apt-get install" in subprocess.check_output(line, env=os.environ | bare, text=True)
    assert "optional graph pictures" in run("compile-course", "doctor", env=bare).stdout


def test_15_kernels_without_a_compiler_the_triton_half_is_checked(tmp_path):
    pytest.importorskip("triton")
    save(answers_only(lab_named("15")), tmp_path / "in" / "s" / "lab.ipynb")
    env = {"CXX": "no-such-compiler"}
    shown = run("compile-course", "check", tmp_path / "in", env=env).stdout
    assert "4 of 6 exercises pass" in shown and "needs a C++ compiler" in shown


def test_15_kernels_and_16_capstone_are_not_graded_but_a_lab_with_pictures_is(bare, tmp_path):
    for number in ("02", "15", "16"):
        save(answers_only(lab_named(number)), tmp_path / "in" / "s" / f"{number}.ipynb")
    grade(tmp_path / "in", course := new_course(tmp_path / "course"), env=bare, status=2)
    assert entries(course)["s", "02_silu_pass"]["score"] == 20
    for lab, cause in (("15_kernels", "Triton"), ("16_capstone", "the transformers package")):
        entry = entries(course)["s", lab]
        assert (entry["status"], entry["score"]) == ("not_graded", None)
        assert f"needs {cause}" in entry["notes"][0]
