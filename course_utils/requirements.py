"""What a lab may need of the machine, beyond Python and torch."""

import os
import shutil
from enum import StrEnum
from pathlib import Path


class Requirement(StrEnum):
    COMPILER = "a C++ compiler"
    LOOPBACK = "connections between its own processes"


def find_compiler() -> Path | None:
    candidates = [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"]
    return next((Path(found) for found in map(shutil.which, candidates) if found), None)
