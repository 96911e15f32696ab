"""The parts of the code generator that are exercises: a student's answers, or the references."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from course_utils.codegen.memory import MemoryPlanner, side_by_side
from course_utils.codegen.terms import Term
from course_utils.loops.libraries import compile_afresh


@dataclass(frozen=True)
class Products:
    """Lab 22's answers. Each field has the name of its exercise."""

    pack_panels: Callable[[Term, int], Term]


@dataclass(frozen=True)
class Parts:
    products: Products
    plan_memory: MemoryPlanner = side_by_side  # lab 23's
    compile_c: Callable[[str, list[str], Path], Path] = compile_afresh  # lab 21's


PARTS: ContextVar[Parts] = ContextVar("parts")  # while `generate_kernels` runs
