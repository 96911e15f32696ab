"""A stretch of kernels as one Python function, which makes one call of C."""

import math
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.utils._sympy.printers import PythonPrinter

from course_utils.compiler.freezing import fingerprint
from course_utils.loops.bodies import MIN_WORK_FOR_THREADS
from course_utils.loops.launching import laid_out
from solutions.compiler.codegen.building import Built
from solutions.compiler.codegen.indexing import Quotient, plain
from solutions.compiler.codegen.memory import ALIGNMENT, Arena, allocate, plan_memory
from solutions.compiler.codegen.terms import Given, Result
from solutions.compiler.codegen.tiles import Tile
from solutions.compiler.codegen.values import Buffer
from solutions.compiler.codegen.writer import FAULT, Step

_NOWHERE, _ARENA = 0, 1  # the first two bases, which the tensors and the sizes follow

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


class Program:
    """Kernels that read only constants run once, now. Their results are shared between graphs."""

    def __init__(self, steps: list[Step], signature: Signature, built: Built) -> None:
        self._signature, self._built = signature, built
        self._constants = dict(signature.constants)
        self.steps = self._run_those_on_constants(steps)
        passed = signature.passed
        self.lives = _lives(self.steps, {*passed, *self._constants, FAULT})
        sizes = dict.fromkeys(
            a for s in self.steps for a in s.arguments if isinstance(a, sympy.Expr)
        )
        self._bases = {each: number for number, each in enumerate([*passed, *sizes], _ARENA + 1)}
        self._bytes = list(dict.fromkeys(map(_bytes_of, self.lives)))
        facts = (
            list(sizes),
            [(each.shape, each.place.strides) for each in signature.results],
            [
                (signature.inputs[n].shape, signature.inputs[n].place.strides)
                for n in signature.unguarded
            ],
            self._bytes,
            plain(sum(step.work for step in self.steps)),
        )
        self._facts_for = _as_a_function(signature.symbols, facts)
        self._pack = struct.Struct(f"{len(self._bases) + _ARENA + 1}q").pack
        self._plan_for = lru_cache(16)(self._plan)
        self._layout_for = lru_cache(64)(self._layout)

    def __call__(self, *arguments: Any) -> list[Tensor]:
        signature = self._signature
        values, tensors = (
            arguments[: len(signature.symbols)],
            [*arguments[len(signature.symbols) :]],
        )
        sizes, results, expected, (table, needed), is_worth_threads = self._layout_for(*values)
        for number, layout in expected:
            tensors[number] = laid_out(tensors[number], *layout)
        results = [allocate(*layout) for layout in results]
        arena = Arena.take(needed)
        bases = self._pack(0, arena.address, *map(Tensor.data_ptr, tensors + results), *sizes)
        threads = torch.get_num_threads() if is_worth_threads else 1
        self._built.run(table, len(table) // 8, bases, threads)
        arena.give_back()
        return results

    def as_a_function(self) -> Callable[..., list[Tensor]]:
        """FX can call only what has a name."""

        def run_kernels(*arguments: Any) -> list[Tensor]:
            return self(*arguments)

        return run_kernels

    def arena_bytes(self, *values: int) -> int:
        return self._layout_for(*values)[3][1]

    def most_live_bytes(self, *values: int) -> int:
        """No plan could do with a smaller arena."""
        needs = dict(zip(self._bytes, self._facts_for(*values)[3], strict=True))
        live = ([b for b in self.lives if now in self.lives[b]] for now in range(len(self.steps)))
        return max(sum(needs[_bytes_of(buffer)] for buffer in buffers) for buffers in live)

    def _layout(self, *values: int) -> tuple[Any, ...]:
        """All that depends on the sizes."""
        signature = self._signature
        sizes, results, inputs, needs, work = self._facts_for(*values)
        if values:  # rounded up, so that a cache that grows is not planned anew for each token
            needs = tuple(-(-n >> (cut := max(n.bit_length() - 4, 0))) << cut for n in needs)
        results = [
            (*pair, each.dtype) for pair, each in zip(results, signature.results, strict=True)
        ]
        expected = [
            (number, (*pair, signature.inputs[number].dtype))
            for number, pair in zip(signature.unguarded, inputs, strict=True)
        ]
        return sizes, results, expected, self._plan_for(needs), work >= MIN_WORK_FOR_THREADS

    def _plan(self, needs: tuple[int, ...]) -> tuple[bytes, int]:
        """The table of team.c, and the size of its arena."""
        known = dict(zip(self._bytes, needs, strict=True))
        offsets, size = plan_memory({b: known[_bytes_of(b)] for b in self.lives}, self.lives)
        places = {buffer: (_ARENA, ALIGNMENT + start) for buffer, start in offsets.items()}
        places |= {each: (base, 0) for each, base in self._bases.items()}
        return self._table(self.steps, places), ALIGNMENT + size

    def _table(self, steps: Sequence[Step], places: dict[Any, tuple[int, int]]) -> bytes:
        places = places | {
            b: (_NOWHERE, tensor.data_ptr()) for b, tensor in self._constants.items()
        }
        places[FAULT], addresses, words = (_ARENA, 0), self._built.addresses, list[int]()
        for step in steps:
            words += addresses[step.name], step.is_shared, len(step.arguments)
            for each in step.arguments:
                words += (_NOWHERE, addresses[each]) if isinstance(each, Tile) else places[each]
        return struct.pack(f"{len(words)}q", *words)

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
                table = self._table([step], {step.written: (_NOWHERE, result.data_ptr())})
                self._built.run(table, len(table) // 8, bytes(8), torch.get_num_threads())
            constants[step.written] = _prepared[key] = result
        return left


def _bytes_of(buffer: Buffer) -> Any:
    return plain(buffer.elements * buffer.dtype.itemsize)


def _lives(steps: list[Step], elsewhere: set[Buffer]) -> dict[Buffer, range]:
    """For each buffer of the arena, the steps from the one that writes it to its last reader."""
    lives: dict[Buffer, range] = {}
    for moment, step in enumerate(steps):
        for buffer in (each for each in step.buffers if each not in elsewhere):
            lives[buffer] = range(lives[buffer].start if buffer in lives else moment, moment + 1)
    return lives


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
