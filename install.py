"""Install the course into .venv, beside this file. `make start` runs this.

    python3 install.py --start    # and then open JupyterLab

It needs only the standard library, and does nothing if all is in place already.
"""

from __future__ import annotations  # so that an old Python gets as far as saying that it is one

import argparse
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
TORCH = "torch==2.13.0"
CPU_INDEX = os.getenv("TORCH_CPU_INDEX", "https://download.pytorch.org/whl/cpu")
BUILT_FOR_COLABS_TORCH = ["torchao", "torchaudio", "torchvision"]
COLAB_RUNS_ON = [
    "ipykernel",
    "ipython",
    "jupyter_client",
    "psutil",
    "pyzmq",
    "tornado",
    "traitlets",
]

HERE = Path(__file__).resolve().parent
VENV = HERE / ".venv"
BIN = VENV / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = BIN / ("python.exe" if sys.platform == "win32" else "python")
MAX_PATH, DEEPEST_FILE = (
    259,
    200,
)  # Windows's limit, and what torch's licences add to a clone's path
STAMP = VENV / "installed"  # written last, with what was installed


def main() -> None:
    parser = argparse.ArgumentParser(description="Install Inside torch.compile into .venv.")
    parser.add_argument("--start", action="store_true", help="then open JupyterLab")
    parser.add_argument("--python", help="use this Python, even if .venv was made with another")
    parser.add_argument("--torch", choices=["cpu", "cuda"], help="which build; at first, cpu")
    parser.add_argument("--extra", action="append", default=[], help="such as kernels, or dev")
    parser.add_argument("--colab", action="store_true", help="install into Colab's own Python")
    options = parser.parse_args()
    if options.colab:
        return install_on_colab()
    if sys.platform == "win32" and len(str(HERE)) + DEEPEST_FILE > MAX_PATH and not STAMP.exists():
        link_to_a_short_path()
    make_environment(options.python)
    install(options.torch, options.extra)
    if options.start:
        hand_over([str(BIN / "compile-course"), "start"])


def link_to_a_short_path() -> None:
    """Keep the environment in the home folder, and make .venv a junction that leads there."""
    short = Path.home() / ".compile-course" / hashlib.sha256(bytes(HERE)).hexdigest()[:6]
    short.mkdir(parents=True, exist_ok=True)
    if VENV.resolve() != short.resolve():
        shutil.rmtree(VENV, ignore_errors=True)  # what a failed install left
        importlib.import_module("_winapi").CreateJunction(str(short), str(VENV))
        print(f"This folder's path is too long for torch, so .venv is kept in {short}.", flush=True)


def make_environment(chosen: str | None) -> None:
    """Keep the one that is there, unless it is broken or another Python is asked for."""
    present, wanted = describe(str(PYTHON), needing="pip"), describe(chosen or sys.executable)
    if wanted is None:
        sys.exit(f"{chosen} is not a Python that can be run here.")
    if present and is_supported(present[0]) and (chosen is None or present == wanted):
        return
    if not is_supported(wanted[0]):
        sys.exit(
            f"The course needs Python {dotted(OLDEST_PYTHON)} to {dotted(NEWEST_PYTHON)}, and this "
            f"is {dotted(wanted[0])}. Name another, as in: python3 install.py --python python3.12"
        )
    print(f"Making .venv with Python {dotted(wanted[0])}.", flush=True)
    if subprocess.call([chosen or sys.executable, "-m", "venv", "--clear", str(VENV.resolve())]):
        sys.exit("Python could not make .venv. On Debian or Ubuntu: apt-get install python3-venv")


def install(build: str | None, extras: list[str]) -> None:
    """An extra or a build that was chosen once stays chosen."""
    before = json.loads(STAMP.read_text() or "{}") if STAMP.exists() else {}
    lists = [path for path in (HERE / "pyproject.toml", HERE / "constraints.txt") if path.exists()]
    wanted = {
        "torch": build or before.get("torch", "cpu"),
        "extras": sorted({"models", *before.get("extras", []), *extras}),
        "lists": hashlib.sha256(b"".join(path.read_bytes() for path in lists)).hexdigest(),
    }
    if wanted == before:
        return
    python = str(PYTHON.parent.resolve() / PYTHON.name)  # pip writes by the path that it is run by
    if build and build != before.get("torch"):
        pip(python, "uninstall", "--yes", "--quiet", "torch")
    if wanted["torch"] == "cpu":
        install_cpu_torch(python)
    pins = [f"--constraint={path.name}" for path in lists[1:]]
    if not pip(python, "install", *pins, TORCH, "--editable", f".[{','.join(wanted['extras'])}]"):
        sys.exit("The install failed, for the reason above. Run the same command to go on.")
    STAMP.write_text(json.dumps(wanted))


def install_on_colab() -> None:
    """Our pins are not used. The packages that its kernel has loaded must stay as they are."""
    kept = [f"{name}=={importlib.metadata.version(name)}" for name in COLAB_RUNS_ON]
    # transformers would import these, and fail, since they fit no other torch.
    pip(sys.executable, "uninstall", "--yes", *BUILT_FOR_COLABS_TORCH)
    if not shutil.which("nvidia-smi"):
        install_cpu_torch(sys.executable)
    if not pip(sys.executable, "install", TORCH, *kept, ".[kernels,models]"):
        sys.exit("The install failed, for the reason above.")


def install_cpu_torch(python: str) -> None:
    """If it cannot be had, the main install takes PyPI's, which on Linux brings CUDA."""
    if sys.platform != "linux":  # PyPI's is the CPU build
        return
    cpu_build = "install", "--no-deps", f"{TORCH}+cpu"
    # pip's own index is asked first, since it may be a mirror that has this build.
    if pip(python, *cpu_build, silent=True):
        return
    if not pip(python, *cpu_build, "--retries=1", f"--index-url={CPU_INDEX}"):
        print("torch's CPU build is out of reach. PyPI's will do, but is 3 GB.", flush=True)


def pip(python: str, *args: str, silent: bool = False) -> bool:
    command = [python, "-m", "pip", "--disable-pip-version-check", *args]
    return subprocess.run(command, cwd=HERE, capture_output=silent).returncode == 0


def describe(python: str, needing: str = "sys") -> tuple[tuple[int, ...], str] | None:
    """Its version, and where it is installed. None if it does not run."""
    ask = f"import json, sys, {needing}; print(json.dumps([sys.version_info[:3], sys.base_prefix]))"
    try:
        version, home = json.loads(subprocess.run([python, "-c", ask], capture_output=True).stdout)
    except (OSError, ValueError):
        return None
    return tuple(version), home


def is_supported(version: tuple[int, ...]) -> bool:
    return OLDEST_PYTHON <= version[:2] <= NEWEST_PYTHON


def dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def hand_over(command: list[str]) -> None:
    if sys.platform == "win32":
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    main()
