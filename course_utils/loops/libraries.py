"""Where compiled kernels are kept, and how a library of them is loaded."""

import ctypes
import hashlib
import os
import platform
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

import platformdirs
import torch

from course_utils.errors import CourseError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_temporary_folders: list[Path] = []


class DamagedLibrary(OSError):
    """It has been removed, so that the next attempt compiles it again."""


def kernel_folder() -> Path:
    """The code is for this very processor, so machines that share a home folder stay apart."""
    if _temporary_folders:
        return _temporary_folders[-1]
    processor = hashlib.sha256(repr(sorted(torch.cpu.get_capabilities().items())).encode())
    name = f"{platform.node()}-{processor.hexdigest()[:8]}"
    folder = platformdirs.user_cache_path("compile-course") / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return Path(_for_this_process().name)
    return folder


@contextmanager
def empty_kernel_folder() -> Iterator[Path]:
    """In this block, `kernel_folder` is a new one, which is then removed."""
    with tempfile.TemporaryDirectory() as folder:
        _temporary_folders.append(Path(folder))
        try:
            yield Path(folder)
        finally:
            _temporary_folders.pop()


def compile_afresh(source: str, command: list[str], folder: Path) -> Path:
    """For whoever lacks lab 21's cache. It uses no `folder`, and keeps nothing for another day."""
    library = Path(tempfile.mkdtemp(dir=_for_this_process().name)) / "kernels.so"
    done = subprocess.run([*command, "-o", library], input=source.encode(), capture_output=True)
    if done.returncode:
        raise CourseError(f"The C compiler says:\n{done.stderr.decode(errors='replace')}")
    return library


def open_library(path: Path) -> ctypes.CDLL:
    try:
        _expect_whole(path)
        library = ctypes.CDLL(str(path))
    except OSError as error:
        path.unlink(missing_ok=True)
        raise DamagedLibrary(f"A compiled library cannot be loaded ({error}). Try again.") from None
    if sys.platform == "linux":
        _end_threads_before_a_fork()
    return library


def again_if_damaged(build: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that compiles a library, unless it is cached, and opens it."""

    @wraps(build)
    def twice(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return build(*args, **kwargs)
        except DamagedLibrary:
            return build(*args, **kwargs)

    return twice


def _expect_whole(path: Path) -> None:
    """Linux would map one that is cut short, and end the process when it got to the gap."""
    with path.open("rb") as file:
        header = file.read(64)
    if len(header) == 64 and header.startswith(b"\x7fELF"):
        sections_at, size, count = struct.unpack("40xQ10xHH2x", header)
        if path.stat().st_size < sections_at + size * count:
            raise OSError(f"{path} is cut short")


@cache
def _for_this_process() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@cache
def _end_threads_before_a_fork() -> None:
    """A child would wait for OpenMP's threads, which it lacks. This way each side starts anew."""
    softly = 1
    with suppress(OSError):  # then no kernel has threads
        pause = ctypes.CDLL("libgomp.so.1").omp_pause_resource_all
        os.register_at_fork(before=partial(pause, softly))
