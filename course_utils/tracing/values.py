"""The values on a tracer's stack.

A tensor is an FX node. A constant or a function is itself, and a tuple or a list holds such values.
Anything else is a `Source`, and so is whatever the tracer has not yet looked at.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from inspect import isbuiltin, isclass, isfunction, ismodule
from typing import Any

import torch
from torch import Tensor, nn

from course_utils.torch_private import schemas
from course_utils.tracing.frames import Frame, load_global

_CONSTANTS = (
    *(type(None), type(...), bool, int, float, complex, str, range),
    *(torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout),
)
_EMPTY: tuple[Any, ...] = [], (), range(0), reversed([])
ITERATORS: tuple[type, ...] = enumerate, zip, reversed, *(type(iter(each)) for each in _EMPTY)


class Kind(Enum):
    TENSOR = auto()
    CONSTANT = auto()  # it cannot change, and its `repr` says all about it
    FUNCTION = auto()  # or a class
    SEQUENCE = auto()  # a list or a tuple
    OBJECT = auto()


def kind_of(value: Any) -> Kind:
    """Of a real value. A subclass may do anything, so it is only an `OBJECT`."""
    if type(value) in (Tensor, nn.Parameter):
        is_plain = value.layout == torch.strided and not (value.is_nested or value.is_quantized)
        return Kind.TENSOR if is_plain else Kind.OBJECT
    if type(value) in _CONSTANTS:
        return Kind.CONSTANT
    if type(value) in (list, tuple):
        return Kind.SEQUENCE
    if isbuiltin(value):  # `math.sin` is a function, and `text.upper` a method of an object
        is_free = value.__self__ is None or ismodule(value.__self__)
        return Kind.FUNCTION if is_free or value.__module__ else Kind.OBJECT
    return Kind.FUNCTION if isfunction(value) or isclass(value) or schemas(value) else Kind.OBJECT


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Where a value from outside comes from: `reader(*args)`. An argument may be a `Source` too."""

    reader: Callable[..., Any]
    args: tuple[Any, ...]

    def __repr__(self) -> str:
        if self.reader is slot:
            key = self.args[-1]
            return key if isinstance(key, str) else f"stack[{key}]"
        if self.reader is argument:
            return f"argument {self.args[-1]}" if self.args[-1] else "callee"
        if self.reader is load_global:
            return self.args[1]
        if self.reader is getattr:
            return f"{_brief(self.args[0])}.{self.args[1]}"
        if self.reader is operator.getitem:
            return f"{self.args[0]!r}[{self.args[1]!r}]"
        return f"{self.reader.__name__}({', '.join(map(_brief, self.args))})"


def slot(frame: Frame, depth: int, key: str | int) -> Any:
    """A variable, or a place on the stack, of the frame or of one of its callers."""
    owner = list(frame.and_callers())[depth]
    return owner.variables[key] if isinstance(key, str) else owner.stack[key]


def argument(frame: Frame, depth: int, index: int) -> Any:
    """A slot of a `first_frame`: the function that is called, and then each argument."""
    return slot(frame, depth, index)


FRAME = Source(lambda: None, ())  # stands for the real frame, from which all the others start


class Values(dict[Source, Any]):
    """`values[source]` is the real value of a source, for one real frame. Each is read once."""

    def __init__(self, frame: Frame) -> None:
        super().__init__({FRAME: frame})

    def __missing__(self, source: Source) -> Any:
        args = [self[arg] if type(arg) is Source else arg for arg in source.args]
        self[source] = value = source.reader(*args)
        return value


class OutsideList(list[Any]):
    """The items of a list that the caller can see too. Only the real one may be changed."""

    def __init__(self, source: Source, items: list[Any]) -> None:
        super().__init__(items)
        self.source = source


@dataclass(frozen=True)
class Method:
    """`Method("sin")(x)` is `x.sin()`."""

    name: str

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, self.name)(*args, **kwargs)


@dataclass(eq=False)
class Bound:
    """`x.sin`, before it is called."""

    owner: Any
    name: str

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.owner, self.name)(*args, **kwargs)


def name_of(function: Any) -> str:
    if isinstance(function, Method | Bound):
        return function.name
    return getattr(function, "__name__", type(function).__name__)


def _brief(value: Any) -> str:
    return name_of(value) if callable(value) else repr(value)
