"""The parts of the code generator that are exercises: a student's answers, or the references."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from course_utils.codegen.indexing import Index, Size
from course_utils.codegen.memory import MemoryPlanner, side_by_side
from course_utils.codegen.terms import Term
from course_utils.codegen.tiles import ChooseBlocking
from course_utils.loops.libraries import compile_afresh

CompileC = Callable[[str, list[str], Path], Path]


@dataclass(frozen=True)
class Products:
    """Lab 22's answers. Each field has the name of its exercise."""

    write_tile: Callable[[int, int], str]
    pack_panels: Callable[[Term, int], Term]
    choose_blocking: ChooseBlocking
    end_of_epilogue: Callable[[Term, dict[Term, list[Term]]], Term]
    window_rows: Callable[[Term, Index, Index, Index, Index, Size], Term]


@dataclass(frozen=True)
class Parts:
    products: Products
    plan_memory: MemoryPlanner = side_by_side  # lab 23's
    compile_c: CompileC = compile_afresh  # lab 21's


PARTS: ContextVar[Parts] = ContextVar("parts")  # while `generate_kernels` runs
