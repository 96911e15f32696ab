"""What a lab may need of the machine, beyond Python and torch."""

import importlib.util
import os
import shutil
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
    LOOPBACK = "connections between its own processes"
    ONEDNN = "a torch with oneDNN"
    TRITON = "Triton"
    TRANSFORMERS = "the transformers package"

    @property
    def is_met(self) -> bool:
        if self is Requirement.ONEDNN:
            torch = importlib.import_module("torch")
            return torch.backends.mkldnn.is_available() and hasattr(
                torch.ops.mkldnn, "_linear_pointwise"
            )
        if self in (Requirement.TRITON, Requirement.TRANSFORMERS):
            return importlib.util.find_spec(self.name.lower()) is not None
        return self is not Requirement.COMPILER or find_compiler() is not None

    @property
    def remedy(self) -> str:
        return _REMEDIES[self]


_REMEDIES = {
    Requirement.COMPILER: "Install g++ or clang++, or name one in CXX.",
    Requirement.ONEDNN: "The builds for x86 processors have it.",
    Requirement.TRITON: "It needs Linux. In the course's folder: pip install -e '.[kernels]'",
    Requirement.TRANSFORMERS: "In the course's folder: pip install -e '.[models]'",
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
    candidates = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return next((Path(found) for found in map(shutil.which, candidates) if found), None)
