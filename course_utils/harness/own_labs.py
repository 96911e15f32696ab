"""A course's `labs/` folder: the instructor's own labs, and their private cases for any lab.

A process works for one course at a time. After `use`, that course's labs are found beside ours.
"""

import hashlib
import linecache
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from course_utils.errors import CourseError

FOLDER = "labs"

Function = TypeVar("Function", bound=Callable[..., Any])


class Part(StrEnum):
    """The folders in `labs/`. Each has a file for a lab, named after the lab or its module."""

    CHECKS = auto()
    HIDDEN = auto()
    SOLUTIONS = auto()
    LESSONS = auto()
    QUESTIONS = auto()  # for papers
    BUILT = auto()  # the students' notebooks, which the grader makes from the rest


@dataclass(frozen=True)
class OwnLabs:
    folder: Path
    digest: str  # of its files, so that an edited folder is another value

    @classmethod
    def at(cls, folder: Path) -> "OwnLabs | None":
        files = files_in(folder)
        return cls(folder.resolve(), digest_of(files)) if files else None


_in_use: OwnLabs | None = None
_caches: list[Any] = []
_loaded: list[str] = []


def use(own: OwnLabs | None) -> None:
    global _in_use
    if own != _in_use:
        _in_use = own
        for function in _caches:
            function.cache_clear()
        while _loaded:
            sys.modules.pop(_loaded.pop(), None)


def in_use() -> OwnLabs | None:
    return _in_use


def cached(function: Function) -> Function:
    """Like `functools.cache`, for as long as the same labs are in use."""
    _caches.append(cache(function))
    return _caches[-1]


@cached
def modules(part: Part) -> dict[str, Path]:
    """The Python files of one part, by their stems. One whose name starts with _ is set aside."""
    paths = sorted((_in_use.folder / part).glob("[!_.]*.py")) if _in_use else []
    return {path.stem: path for path in paths}


def files_in(folder: Path, lab: str | None = None) -> dict[str, bytes]:
    """By their paths in the folder: of all its labs, or of one."""
    paths = sorted(path for part in Part for path in (folder / part).rglob("[!_.]*"))
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in paths
        if path.suffix in (".py", ".ipynb", ".txt") and path.parent.name[0] not in "_."
        if lab is None or path.stem in (lab, lab.partition("_")[2])
    }


def digest_of(files: dict[str, bytes]) -> str:
    return hashlib.sha256(ascii(files).encode()).hexdigest()[:16] if files else ""


def load(path: Path, name: str) -> ModuleType:
    """Run one of the files as the module `name`. An error in it names its line."""
    module = sys.modules[name] = ModuleType(name)
    _loaded.append(name)
    module.__file__ = str(path)
    try:
        source = path.read_text("utf-8-sig")
        # Dynamo reads a function's source, and in the sandbox the file is out of its reach.
        linecache.cache[str(path)] = len(source), None, source.splitlines(True), str(path)
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        line = f", line {lines[-1]}" if lines else ""
        raise CourseError(f"{path}{line}: {type(error).__name__}: {error}") from None
    return module
