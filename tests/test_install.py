"""install.py, with a stand-in for pip. And the pins, and the cell for Colab."""

import importlib.metadata
import json
import os
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import nbformat
import pytest
from packaging.specifiers import SpecifierSet

import install
from autograder.shipping.packages import write_bundle
from course_utils.notebook.reading import read_notebook
from tests.support.environments import CLONE
from tests.support.hard_submissions import FILE, LAB
from tests.support.notebooks import cell_of, handed_in, save

PINS = dict(line.split("==") for line in (CLONE / "constraints.txt").read_text().splitlines()[1:])


class Pip:
    """Notes each command, and fails those that have any of the `failing` words."""

    def __init__(self):
        self.commands, self.failing = [], []

    def __call__(self, python, *args, silent=False):
        self.commands.append(line := " ".join(args))
        return not any(words in line for words in self.failing)


@pytest.fixture
def pip(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("")
    (venv := tmp_path / ".venv").mkdir()
    places = {"HERE": tmp_path, "VENV": venv, "STAMP": venv / "installed"}
    for name, value in (places | {"PYTHON": venv / "bin" / "python", "pip": Pip()}).items():
        monkeypatch.setattr(install, name, value)
    return install.pip


def test_a_student_gets_the_cpu_build_once(pip):
    install.install(None, [])
    install.install(None, [])
    assert pip.commands == [
        "install --no-deps torch==2.13.0+cpu",
        "install torch==2.13.0 --editable .[models]",
    ]


@pytest.mark.parametrize("is_long", [True, False])
def test_on_windows_no_file_gets_too_long_a_path(is_long, pip, tmp_path, monkeypatch):
    clone = Path("/" + "c" * (80 if is_long else 20))
    made, pythons = tmp_path / "home", []
    monkeypatch.setattr(install, "HERE", clone)
    monkeypatch.setattr(install, "sys", types.SimpleNamespace(platform="win32"))
    monkeypatch.setattr(install, "make_environment", lambda chosen: None)
    monkeypatch.setattr(install, "pip", lambda python, *args: not pythons.append(Path(python)))
    monkeypatch.setattr("sys.argv", ["install.py"])
    monkeypatch.setenv("HOME", str(made))
    monkeypatch.setitem(sys.modules, "_winapi", types.SimpleNamespace(CreateJunction=os.symlink))
    install.main()
    assert [python.is_relative_to(made) for python in pythons] == [is_long]
    assert install.STAMP.exists()


def test_the_installer_knows_how_deep_torchs_files_go():
    deepest = max(len(str(file)) for file in importlib.metadata.files("torch"))
    assert deepest + len("/.venv/Lib/site-packages/") <= install.DEEPEST_FILE


def test_without_the_cpu_build_it_says_so_and_goes_on(pip, capsys):
    pip.failing = ["+cpu"]
    install.install(None, [])
    assert install.CPU_INDEX in pip.commands[1] and "--editable" in pip.commands[2]
    assert "out of reach" in capsys.readouterr().out


def test_a_failed_install_is_taken_up_again_and_choices_stay(pip):
    pip.failing = ["--editable"]
    with pytest.raises(SystemExit, match="same command"):
        install.install(None, [])
    pip.failing, pip.commands = [], []
    install.install("cuda", ["kernels"])
    install.install(None, [])
    assert [line.split()[0] for line in pip.commands] == ["uninstall", "install"]
    assert pip.commands[1].endswith(".[kernels,models]")
    (install.HERE / "constraints.txt").write_text("six==1.17.0")
    install.install(None, [])
    assert len(pip.commands) == 3 and "--constraint" in pip.commands[2]


def test_on_colab_what_the_kernel_runs_on_is_kept(pip):
    install.install_on_colab()
    assert "torchvision" in pip.commands[0]
    assert f"ipython=={importlib.metadata.version('ipython')} " in pip.commands[-1]


@pytest.mark.slow
def test_a_half_made_environment_is_made_again_and_a_whole_one_is_kept(pip, monkeypatch):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", install.VENV], check=True)
    install.STAMP.write_text("{}")
    install.make_environment(None)
    assert install.describe(str(install.PYTHON), needing="pip") and not install.STAMP.exists()
    install.STAMP.write_text("{}")
    for chosen in (None, sys.executable):
        install.make_environment(chosen)
    assert install.STAMP.exists()


def test_another_python_replaces_the_environment_and_an_old_one_is_refused(pip, monkeypatch):
    versions = {"new": (3, 13, 0), "old": (3, 9, 2), str(install.PYTHON): (3, 11, 2)}
    monkeypatch.setattr(install, "describe", lambda python, needing="": (versions[python], python))
    monkeypatch.setattr(subprocess, "call", pip.commands.append)
    with pytest.raises(SystemExit, match=r"3\.11.*3\.14.*3\.9\.2"):
        install.make_environment("old")
    install.make_environment("new")
    assert pip.commands == [["new", "-m", "venv", "--clear", str(install.VENV)]]


def test_each_pin_takes_the_oldest_and_the_newest_python():
    """`make pins` also looks for their wheels, and needs the network."""
    assert f"torch=={PINS['torch']}" == install.TORCH
    found = [d for d in importlib.metadata.distributions() if PINS.get(d.name) == d.version]
    if len(found) < len(PINS) / 2:
        pytest.skip("This environment was not made from the pins.")
    for each in found:
        takes = SpecifierSet(each.metadata.get("Requires-Python", ""))
        assert "3.11.0" in takes and "3.14.2" in takes, each.name


def test_the_cell_for_colab_does_nothing_elsewhere(capsys):
    exec(cell_of(handed_in(LAB), "colab").source, names := {})
    assert set(names) == {"__builtins__", "set_up_colab"} and capsys.readouterr().out == ""


@pytest.mark.parametrize("by_url", [True, False])
def test_on_colab_it_runs_the_installer_of_the_bundle(by_url, tmp_path, monkeypatch):
    packed, ran = tmp_path / "colab" / "course.zip", []
    write_bundle(tmp_path, [LAB], course_url=packed.as_uri() * by_url)
    assert not any("solutions" in name for name in zipfile.ZipFile(packed).namelist())
    files = types.SimpleNamespace(upload=lambda: {} if by_url else {"a": packed.read_bytes()})
    monkeypatch.setitem(sys.modules, "google.colab", types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, "google.colab.files", files)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    done = subprocess.CompletedProcess([], 0)
    monkeypatch.setattr(subprocess, "run", lambda line, **_: ran.append(line) or done)
    exec(cell_of(nbformat.read(packed.with_name(FILE), 4), "colab").source, {})
    ((_, installer, option),) = ran
    assert (installer.read_bytes(), option) == ((CLONE / "install.py").read_bytes(), "--colab")
    assert read_notebook(packed.with_name(FILE)).own_cells() == []


@pytest.mark.slow
def test_a_notebook_as_colab_saves_it_earns_full_marks(grader, tmp_path):
    """Colab writes format 4.0, with ids and metadata of its own."""
    saved = json.loads(save(handed_in(LAB), path := tmp_path / f"Copy of {FILE}").read_text())
    for cell in saved["cells"]:
        cell["metadata"] = {"id": cell.pop("id")[::-1], "colab": {"base_uri": "/"}}
    saved["cells"][1]["source"].append("\n# my note")
    path.write_text(json.dumps(saved | {"nbformat_minor": 0, "metadata": {"colab": {}}}))
    result = grader.grade("s", read_notebook(path))
    assert (result.score, result.notes) == (20, [])
