"""The parts of a kernel's C that are the same in all of them, and those that are only tuning."""

import ctypes
import math
import platform
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path

import torch

from course_utils.compiler.watching import WATCHER
from course_utils.errors import CourseError
from course_utils.loops.bodies import Kernel, Reduce, Value
from course_utils.requirements import Requirement, find_compiler, shortfall

HEADER = Path(__file__).with_name("header.c").read_text("utf-8")
REQUIRES = Requirement.COMPILER, Requirement.UNIX

# What a reduction starts from. A sum of negative zeros is +0.0 in PyTorch too.
STARTS = {"add": 0.0, "maximum": -math.inf}

_TYPES = {torch.float32: "float", torch.bool: "unsigned char"}  # GCC has no vectors of _Bool


@dataclass
class Loop:
    """A loop that is being written. One with no variable is the kernel's own body."""

    variable: str = ""
    size: int = 1
    lines: list[str] = field(default_factory=list)
    names: dict[Value, str] = field(default_factory=dict)  # of what its lines have computed
    _numbers: Iterator[int] = field(default_factory=count)

    def new_name(self) -> str:
        """One that no other loop gives."""
        return f"{self.variable or 'v'}_{next(self._numbers)}"

    def as_c(self, threads: bool = False, total: tuple[Reduce, str] | None = None) -> list[str]:
        """The whole `for` statement. `total` is the reduction that it computes, and its variable.

        An innermost loop runs on vectors. For a reduction, that means a total in each lane.
        """
        clauses = ["parallel for"] * threads
        if not any(line.startswith("for (") for line in self.lines):
            clauses.append(f"simd reduction({total[0].op} : {total[1]})" if total else "simd")
        pragma = [f"#pragma omp {' '.join(clauses)}"] if clauses else []
        name = self.variable
        start = f"for (long {name} = 0; {name} < {self.size}; {name}++) {{"
        return [*pragma, start, *(f"    {line}" for line in self.lines), "}"]


def c_float(number: float) -> str:
    """The nearest float32, in C. A bare `0.1` would be a double, and C has no `inf`."""
    rounded = ctypes.c_float(number).value
    if math.isfinite(rounded):
        return f"{rounded:#.9g}f"
    return '__builtin_nanf("")' if math.isnan(rounded) else f"{'-' * (rounded < 0)}__builtin_inff()"


def c_function(kernel: Kernel, lines: list[str]) -> str:
    """A function with the kernel's name and buffers. `restrict` promises that `out` is new."""
    inputs = [f"const {_TYPES[t.dtype]} *{name}" for name, t in kernel.buffers.items()]
    parameters = ", ".join([*inputs, f"{_TYPES[kernel.result.dtype]} *restrict out"])
    code = "\n    ".join([f"void {kernel.name}({parameters}) {{", *lines]) + "\n}\n"
    WATCHER.get().wrote(kernel.name, code)
    return code


def compiler_command() -> list[str]:
    """Reads C from its standard input. Add "-o" and a path, and it writes a shared library."""
    if missing := shortfall("Compiling a kernel", REQUIRES):
        raise CourseError(missing)
    # No -ffast-math: it assumes that there is no NaN, no infinity and no negative zero.
    exact = ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
    vectors = ["-march=native", *["-mprefer-vector-width=512"] * (platform.machine() == "x86_64")]
    openmp = ["-fopenmp", "-nostdlib", "-lgomp"] if has_threads() else ["-fopenmp-simd"]
    source = ["-x", "c", "-", "-pipe", "-shared", "-fPIC", "-O2"]
    return [str(find_compiler()), *source, *exact, *vectors, *openmp, "-lm"]


def has_threads() -> bool:
    """torch's threads are those of GCC's OpenMP. Clang could only add others beside them."""
    return sys.platform == "linux" and not _is_clang(str(find_compiler()))


@cache
def _is_clang(compiler: str) -> bool:
    """Under whatever name, such as `c++`."""
    return b"clang" in subprocess.run([compiler, "--version"], capture_output=True).stdout
