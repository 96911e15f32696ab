"""What the loop IR needs beyond lab 21's values: any index, any dtype, and a branch."""

from dataclasses import dataclass
from functools import cached_property

import torch

from course_utils.codegen.indexing import Index, Size, Variable, variables_in
from course_utils.loops.bodies import Apply, Value


@dataclass(eq=False)
class Buffer:
    """A piece of memory. Who provides it is decided once all the kernels are known."""

    dtype: torch.dtype
    elements: Size


@dataclass(frozen=True)
class Place:
    """Where a tensor is stored."""

    buffer: Buffer
    strides: Index


@dataclass(frozen=True, eq=False)
class Position(Value):
    """An index as a value. Some of its variables may stand for numbers that a tensor holds."""

    index: Size
    gathered: tuple[tuple[Variable, Value], ...] = ()
    dtype = torch.int64

    @cached_property
    def variables(self) -> frozenset[str]:
        own = variables_in(self.index).difference(dict(self.gathered))
        return frozenset(each.name for each in own).union(*(v.variables for _, v in self.gathered))


@dataclass(frozen=True, eq=False)
class Fetch(Value):
    """A load from any position in a buffer."""

    buffer: Buffer
    position: Position
    dtype: torch.dtype

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.position.variables


@dataclass(frozen=True, eq=False)
class Choice(Value):
    """Unlike `where`, it computes one side only, so the other may be outside its tensor."""

    condition: Value
    then: Value
    otherwise: Value
    dtype: torch.dtype

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.condition.variables | self.then.variables | self.otherwise.variables


def converted(value: Value, dtype: torch.dtype) -> Value:
    """Rounded or wrapped as eager's cast would. So fusing a value never changes it."""
    return value if value.dtype == dtype else Apply("convert", (value,), dtype)
