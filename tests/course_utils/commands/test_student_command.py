import os
import runpy
import shutil
import sys
from functools import partial
from types import SimpleNamespace

import pytest

import install
from course_utils import requirements
from course_utils.commands import doctor, progress
from course_utils.commands.cli import JUPYTER_SETTINGS
from course_utils.files import NOTEBOOKS, START_NOTEBOOK
from course_utils.harness.catalogue import all_labs
from course_utils.requirements import Requirement, find_compiler
from course_utils.sandbox.protocol import Ending, Limits, Trial
from tests.answers import answers_of
from tests.support.commands import refusal, run
from tests.support.messages import count_of, mentions
from tests.support.notebooks import handed_in, save

LAB = all_labs()["02_silu_pass"]


def test_start_copies_what_is_missing_and_never_overwrites(tmp_path):
    mine = tmp_path / "work" / f"{LAB.name}.ipynb"
    mine.parent.mkdir()
    mine.write_text("my work")
    done = run("compile-course", "start", "--no-launch", cwd=tmp_path)
    assert sorted(path.stem for path in mine.parent.glob("*.ipynb")) == ["00_start", *all_labs()]
    assert mine.read_text() == "my work"
    assert "1 of yours kept" in done.stdout
    assert "is a file" in refusal("compile-course", "start", mine, "--no-launch")


@pytest.mark.slow
def test_check_shows_progress(tmp_path):
    sources = {answer.name: answer.source for answer in answers_of(LAB)}
    answers = {
        "match_silu": sources["one order"],
        "break_squares": sources["a write between two copies"],
    }
    save(handed_in(LAB, solved=False, **answers), tmp_path / "renamed.ipynb")
    for untouched in (START_NOTEBOOK, "03_conv_bn.ipynb"):
        shutil.copy(NOTEBOOKS / untouched, tmp_path)
    shown = " ".join(run("compile-course", "check", tmp_path, "--details").stdout.split())
    assert "02_silu_pass: 1 of 5 exercises pass" in shown
    assert "FAILED either order" in shown and mentions(shown.splitlines()[-1], "Not begun", "03")
    assert "safe_to_fuse not attempted" in shown
    assert "why_passes_decline not written" in shown


@pytest.mark.slow
def test_check_says_what_it_waits_for_and_reports_a_hang_once(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(progress, "Trial", partial(Trial, limits=Limits(case_seconds=3)))
    looping = "def match_silu(node):\n    while True: pass"
    path = save(handed_in(LAB, solved=False, match_silu=looping), tmp_path / "work.ipynb")
    done = run("compile-course", "check", path, "--details")
    assert done.stderr.count("waiting for match_silu") == 1
    assert "it hangs" in done.stdout and count_of(Ending.TIMED_OUT, done.stdout, seconds=3) == 1


def test_check_names_each_bad_path(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "other.ipynb").write_text('{"cells": []}')
    names = ["missing.ipynb", "empty", "notes.txt", "other.ipynb"]
    lines = run("compile-course", "check", *names, cwd=tmp_path, status=2).stderr.splitlines()
    causes = ["does not exist", "holds no notebook", "is not a notebook", "belongs to no lab"]
    for line, name, cause in zip(lines, names, causes, strict=True):
        assert f"{name} {cause}" in line


@pytest.mark.slow
def test_doctor_compiles_here_and_quotes_a_compiler_that_fails(tmp_path):
    said = run("compile-course", "doctor").stdout
    assert "Inductor compiles with" in said and "can run" in said
    fails = 'case "$1" in --version|-v) exec g++ "$1";; esac; echo "error: no Python.h"; exit 1'
    (broken := tmp_path / "g++").write_text(f"#!/bin/sh\n{fails}")
    broken.chmod(0o755)
    said = run("compile-course", "doctor", env={"CXX": str(broken)}).stdout
    assert mentions(said, "Inductor fails", "no Python.h")


@pytest.mark.parametrize(
    ("system", "compiler", "remedy"),
    [("linux", "g++", "g++"), ("darwin", "clang++", "xcode-select"), ("win32", "cl", "winget")],
)
def test_the_compiler_is_the_one_that_inductor_calls(system, compiler, remedy, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr("course_utils.requirements.sys", SimpleNamespace(platform=system))
    monkeypatch.setattr("shutil.which", lambda name: name)
    assert find_compiler().name == compiler and remedy in Requirement.COMPILER.remedy


@pytest.mark.parametrize("is_ours", [True, False])
def test_triton_is_advised_for_the_environment_that_is_running(is_ours, tmp_path, monkeypatch):
    (tmp_path / (install.STAMP.name if is_ours else "conda-meta")).touch()
    monkeypatch.setattr("sys.prefix", str(tmp_path))
    advice = runpy.run_path(requirements.__file__)["Requirement"].TRITON.remedy
    assert ("install.py" in advice, sys.executable in advice) == (is_ours, not is_ours)


def test_jupyterlab_opens_the_start_notebook_the_first_time(tmp_path, monkeypatch):
    launched = []
    monkeypatch.setattr("os.execv", lambda program, line: launched.append(" ".join(line)))
    monkeypatch.setenv("PYTHONSTARTUP", "")  # so that it is put back
    monkeypatch.delenv("PYTHONSTARTUP")
    monkeypatch.setenv("JUPYTER_CONFIG_PATH", "mine")
    for _ in range(2):
        run("compile-course", "start", tmp_path)
    assert ["/lab/tree/00_start.ipynb" in line for line in launched] == [True, False]
    assert os.environ["PYTHONSTARTUP"].endswith("kernel_start.py")
    assert os.environ["JUPYTER_CONFIG_PATH"].startswith(f"mine{os.pathsep}{JUPYTER_SETTINGS}")


def test_doctor_says_how_to_mend_an_unsupported_torch(monkeypatch, capsys):
    monkeypatch.setattr(doctor, "NEEDS", doctor.NEEDS[:2])
    monkeypatch.setattr("torch.__version__", "2.4.0")
    assert not doctor.examine()
    shown = capsys.readouterr().out
    assert "missing  torch: 2.4.0 is not 2.13 or 2.14" in shown
    assert "pip install" in shown
