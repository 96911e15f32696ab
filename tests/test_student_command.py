import pytest

from course_utils.commands import doctor
from course_utils.harness.catalogue import all_labs
from tests.answers import answers_of
from tests.commands import refusal, run
from tests.notebooks import handed_in, save

LAB = all_labs()["02_silu_pass"]


def test_start_copies_what_is_missing_and_never_overwrites(tmp_path):
    mine = tmp_path / "work" / f"{LAB.name}.ipynb"
    mine.parent.mkdir()
    mine.write_text("my work")
    done = run("compile-course", "start", "--no-launch", cwd=tmp_path)
    assert sorted(path.stem for path in mine.parent.glob("*.ipynb")) == list(all_labs())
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
    shown = " ".join(run("compile-course", "check", tmp_path, "--details").stdout.split())
    assert "02_silu_pass: 1 of 5 exercises pass" in shown
    assert "FAILED either order" in shown
    assert "safe_to_fuse not attempted" in shown
    assert "why_passes_decline not written" in shown


def test_check_names_each_bad_path(tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "other.ipynb").write_text('{"cells": []}')
    names = ["missing.ipynb", "empty", "notes.txt", "other.ipynb"]
    lines = run("compile-course", "check", *names, cwd=tmp_path, status=2).stderr.splitlines()
    causes = ["does not exist", "holds no notebook", "is not a notebook", "belongs to no lab"]
    for line, name, cause in zip(lines, names, causes, strict=True):
        assert f"{name} {cause}" in line


def test_doctor_passes_here():
    assert "This machine can run the labs." in run("compile-course", "doctor").stdout


def test_doctor_says_how_to_mend_an_unsupported_torch(monkeypatch, capsys):
    monkeypatch.setattr("torch.__version__", "2.4.0")
    assert not doctor.examine()
    shown = capsys.readouterr().out
    assert "missing  torch: 2.4.0 is not 2.13 or 2.14" in shown
    assert "pip install" in shown
