"""A stretch of kernels as one Python function, which makes one call of C."""

import math
import weakref
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.printers import PythonPrinter

from course_utils.codegen.building import Built
from course_utils.codegen.indexing import Quotient, parts, plain
from course_utils.codegen.memory import (
    ALIGNMENT,
    Arena,
    MemoryPlanner,
    allocate,
    live_bytes,
    lives_of,
)
from course_utils.codegen.terms import Given, Result
from course_utils.codegen.tiles import Tile
from course_utils.codegen.values import Buffer
from course_utils.codegen.writer import FAULT, Step
from course_utils.compiler.freezing import fingerprint
from course_utils.loops.bodies import MIN_WORK_FOR_THREADS
from course_utils.loops.launching import laid_out
from course_utils.torch_private import is_profiling, named_in_the_profile

_NOWHERE, _ARENA = 0, 1  # the first two bases, which the tensors and the sizes follow

Around = Callable[[Step], AbstractContextManager[Any]]

_prepared: "weakref.WeakValueDictionary[Any, Tensor]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Signature:
    """A program takes the value of each symbol, and then a tensor for each input."""

    symbols: Sequence[sympy.Symbol]
    inputs: Sequence[Given]
    unguarded: Sequence[int]  # the inputs whose strides nothing has checked
    constants: dict[Buffer, Tensor]
    results: Sequence[Result]

    @property
    def passed(self) -> list[Buffer]:
        """The buffers whose addresses differ from call to call."""
        return [each.place.buffer for each in self.inputs] + [r.place.buffer for r in self.results]


class _Facts(NamedTuple):
    """All that depends on the symbols: as expressions, or for one call as numbers."""

    sizes: Sequence[Any]  # that the kernels take
    unguarded: Sequence[Any]  # the shape and the strides of each such input
    results: Sequence[Any]  # and of each result
    needs: Sequence[Any]  # the distinct numbers of bytes among the arena's buffers
    work: Any


class _Plan(NamedTuple):
    table: bytes  # for team.c
    tables: list[bytes]  # the same, a step at a time
    size: int  # of the arena
    spans: dict[Buffer, range]


class Program:
    """Kernels that read only constants run once, now. Their results are shared between graphs."""

    def __init__(
        self, steps: list[Step], signature: Signature, built: Built, plan_memory: MemoryPlanner
    ) -> None:
        self._signature, self._built, self._plan_memory = signature, built, plan_memory
        self._constants = dict(signature.constants)
        self.steps = self._run_those_on_constants(steps)
        elsewhere = {*signature.passed, *self._constants, FAULT}
        self._lives = lives_of([[b for b in s.buffers if b not in elsewhere] for s in self.steps])
        arguments = dict.fromkeys(each for step in self.steps for each in step.arguments)
        unguarded = (signature.inputs[number] for number in signature.unguarded)
        self._facts = _Facts(
            sizes=[each for each in arguments if isinstance(each, sympy.Expr)],
            unguarded=[(each.shape, each.place.strides) for each in unguarded],
            results=[(each.shape, each.place.strides) for each in signature.results],
            needs=list(dict.fromkeys(map(_bytes_of, self._lives))),
            work=plain(sum(step.work for step in self.steps)),
        )
        evaluate = _as_a_function(signature.symbols, self._facts)
        self._facts_for = lru_cache(64)(lambda *values: _Facts(*evaluate(*values)))
        self._plan_for = lru_cache(16)(self._plan)

    def __call__(self, *arguments: Any, around: Around | None = None) -> list[Tensor]:
        """With `around`, as under the profiler, each kernel is a call of its own."""
        signature, count = self._signature, len(self._signature.symbols)
        facts, tensors = self._facts_for(*arguments[:count]), list(arguments[count:])
        for n, (shape, strides) in zip(signature.unguarded, facts.unguarded, strict=True):
            tensors[n] = laid_out(tensors[n], shape, strides, signature.inputs[n].dtype)
        pairs = zip(signature.results, facts.results, strict=True)
        results = [allocate(shape, strides, each.dtype) for each, (shape, strides) in pairs]
        plan = self._plan_with(facts)
        arena = Arena.take(plan.size)
        bases = array(
            "q", [0, arena.address, *map(Tensor.data_ptr, tensors + results), *facts.sizes]
        )
        threads = torch.get_num_threads() if facts.work >= MIN_WORK_FOR_THREADS else 1
        if around or is_profiling():
            for step, table in zip(self.steps, plan.tables, strict=True):
                with around(step) if around else named_in_the_profile(step.label):
                    self._run(table, bases.tobytes(), threads)
        else:
            self._run(plan.table, bases.tobytes(), threads)
        arena.give_back()
        return results

    def as_a_function(self) -> Callable[..., list[Tensor]]:
        """FX can call only what has a name."""

        def run_kernels(*arguments: Any) -> list[Tensor]:
            return self(*arguments)

        vars(run_kernels).update(program=self)
        return run_kernels

    def arena_bytes(self) -> int:
        """For a program of fixed sizes, as is the next."""
        return self._plan_with(self._facts_for()).size

    def most_live_bytes(self) -> int:
        """No plan could do with a smaller arena."""
        live = live_bytes((life, _bytes_of(buffer)) for buffer, life in self._lives.items())
        return max(live.values(), default=0)

    def symbols_in(self, arguments: Sequence[Any]) -> dict[sympy.Symbol, int]:
        return dict(zip(self._signature.symbols, arguments, strict=False))

    def arena_for(self, arguments: Sequence[Any]) -> list[tuple[range, range]]:
        """For each buffer, the steps in which it is live, and its bytes in the arena."""
        plan = self._plan_with(self._facts_for(*self.symbols_in(arguments).values()))
        return [(self._lives[buffer], span) for buffer, span in plan.spans.items()]

    def _run(self, table: bytes, bases: bytes, threads: int) -> None:
        self._built.run(table, len(table) // 8, bases, threads)

    def _plan_with(self, facts: _Facts) -> _Plan:
        """A cache that grows should not be planned anew for each token."""
        are_fixed = not self._signature.symbols
        return self._plan_for(facts.needs if are_fixed else tuple(map(_rounded_up, facts.needs)))

    def _plan(self, needs: tuple[int, ...]) -> _Plan:
        known = dict(zip(self._facts.needs, needs, strict=True))
        sizes = {b: parts(known[_bytes_of(b)], ALIGNMENT) * ALIGNMENT for b in self._lives}
        offsets = self._plan_memory(dict(sizes), dict(self._lives))
        spans = {b: range(offsets[b], offsets[b] + size) for b, size in sizes.items()}
        places = {buffer: (_ARENA, ALIGNMENT + start) for buffer, start in offsets.items()}
        bases = enumerate([*self._signature.passed, *self._facts.sizes], _ARENA + 1)
        places |= {each: (base, 0) for base, each in bases}
        tables = self._tables(self.steps, places)
        size = ALIGNMENT + max((span.stop for span in spans.values()), default=0)
        return _Plan(b"".join(tables), tables, size, spans)

    def _tables(self, steps: Sequence[Step], places: dict[Any, tuple[int, int]]) -> list[bytes]:
        addresses, tables = self._built.addresses, []
        fixed = addresses | {buffer: each.data_ptr() for buffer, each in self._constants.items()}
        places = {key: (_NOWHERE, at) for key, at in fixed.items()} | places | {FAULT: (_ARENA, 0)}
        for step in steps:
            words = array("q", [addresses[step.name], step.is_shared, len(step.arguments)])
            words.extend(word for argument in step.arguments for word in places[argument])
            tables.append(words.tobytes())
        return tables

    def _run_those_on_constants(self, steps: list[Step]) -> list[Step]:
        """Return the others."""
        constants, left = self._constants, []
        passed = set(self._signature.passed)
        for step in steps:
            read = [each for each in step.arguments if each is not step.written]
            is_known = all(each in constants or isinstance(each, Tile) for each in read)
            if step.written in passed or not is_known:
                left.append(step)
                continue
            sources = [constants[each] for each in read if isinstance(each, Buffer)]
            key = step.name, *map(fingerprint, sources)
            result = _prepared.get(key)
            if result is None:
                result = allocate((step.written.elements,), (1,), step.written.dtype)
                vars(result)["sources"] = sources  # so that no other tensor can get their addresses
                (table,) = self._tables([step], {step.written: (_NOWHERE, result.data_ptr())})
                self._run(table, bytes(8), torch.get_num_threads())
            constants[step.written] = _prepared[key] = result
        return left


def _rounded_up(size: int) -> int:
    """By an eighth at most."""
    unit = 1 << max(size.bit_length() - 4, 0)
    return -(-size // unit) * unit


def _bytes_of(buffer: Buffer) -> Any:
    return plain(buffer.elements * buffer.dtype.itemsize)


def _as_a_function(symbols: Sequence[sympy.Symbol], nest: Any) -> Callable[..., Any]:
    """Of the symbols' values. It gives the nest of sizes as tuples of numbers."""

    def text(part: Any) -> str:
        if isinstance(part, list | tuple):
            return f"({''.join(f'{text(each)}, ' for each in part)})"
        return str(part) if isinstance(part, int) else _Printer().doprint(part)

    source = f"lambda {', '.join(map(str, symbols))}: {text(nest)}"
    return eval(source, {"math": math, "torch": torch})


class _Printer(PythonPrinter):
    def _print_Quotient(self, quotient: Quotient) -> str:
        return "(({}) // ({}))".format(*map(self._print, quotient.args))
