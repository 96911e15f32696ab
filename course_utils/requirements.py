"""What a lab may need of the machine, beyond Python and torch."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path

from course_utils.errors import CourseError

SUPPORTED_TORCH = ("2.13", "2.14")
GET_TORCH = "Run: pip install torch==2.13.0"
GET_GRAPHVIZ = (
    "Pictures of graphs need pygraphviz, and on Linux some system libraries. "
    "On Debian or Ubuntu: apt-get install libglib2.0-0 libexpat1 libxext6 libxrender1"
)


class Requirement(StrEnum):
    COMPILER = "a C++ compiler"
    FORK = "fork and gloo, to run real ranks"
    LOOPBACK = "connections between its own processes"
    ONEDNN = "a torch with oneDNN"
    TRITON = "Triton"
    TRANSFORMERS = "the transformers package"
    UNIX = "Linux or macOS"

    @property
    def is_met(self) -> bool:
        if self is Requirement.ONEDNN:
            torch = importlib.import_module("torch")
            return torch.backends.mkldnn.is_available() and hasattr(
                torch.ops.mkldnn, "_linear_pointwise"
            )
        if self is Requirement.FORK:
            dist = importlib.import_module("torch.distributed")
            return hasattr(os, "fork") and dist.is_available() and dist.is_gloo_available()
        if self in (Requirement.TRITON, Requirement.TRANSFORMERS):
            return importlib.util.find_spec(self.name.lower()) is not None
        if self is Requirement.UNIX:
            return os.name == "posix"
        return self is not Requirement.COMPILER or find_compiler() is not None

    @property
    def remedy(self) -> str:
        return _get_a_compiler() if self is Requirement.COMPILER else _REMEDIES[self]


def _get_the_extra(extra: str) -> str:
    """install.py knows only its own .venv. Under conda, or anywhere else, it would make another."""
    if Path(sys.prefix, "installed").exists():
        return f"In the course's folder: python3 install.py --extra {extra}"
    return f'Run: "{sys.executable}" -m pip install "torch-compile-course[{extra}]"'


_REMEDIES = {
    Requirement.FORK: "Windows has none, but WSL does.",
    Requirement.UNIX: "On Windows, use WSL.",
    Requirement.ONEDNN: "The builds for x86 processors have it.",
    Requirement.TRITON: f"It is for Linux only. {_get_the_extra('kernels')}",
    Requirement.TRANSFORMERS: _get_the_extra("models"),
}
_ON_LINUX = {
    "apt-get": "apt-get install g++ python3-dev",
    "dnf": "dnf install gcc-c++ python3-devel",
    "pacman": "pacman -S gcc",
}


def shortfall(who: str, requires: Iterable[Requirement]) -> str:
    """Say what `who` lacks on this machine and how to get it. Empty if nothing is missing."""
    return " ".join(
        f"{who} needs {need}, which this machine lacks. {need.remedy}"
        for need in dict.fromkeys(requires)
        if not need.is_met
    )


def is_supported_torch(version: str) -> bool:
    return ".".join(version.split(".")[:2]) in SUPPORTED_TORCH


def expect_supported_torch(version: str) -> None:
    """The course uses private names of torch, which another version would fail on obscurely."""
    if not is_supported_torch(version):
        supported = " or ".join(SUPPORTED_TORCH)
        raise CourseError(f"The course needs torch {supported}, and this is {version}. {GET_TORCH}")


def find_compiler() -> Path | None:
    """The one that Inductor would call. It tries no other, even if there is one."""
    usual = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    found = shutil.which(os.getenv("CXX", usual))
    return Path(found) if found else None


def _get_a_compiler() -> str:
    if "CXX" in os.environ:
        return f"CXX names {os.environ['CXX']}. Name one that works there, or unset it."
    if sys.platform == "darwin":
        return "Run: xcode-select --install"
    if sys.platform == "win32":
        return (
            "Run: winget install Microsoft.VisualStudio.2022.BuildTools --override "
            '"--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended". '
            "Then start the course from the x64 Native Tools Command Prompt."
        )
    commands = (command for tool, command in _ON_LINUX.items() if shutil.which(tool))
    return next((f"Run: sudo {command}" for command in commands), "Install g++.")
