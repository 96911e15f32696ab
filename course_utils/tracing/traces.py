"""What a tracer collects, and the segment that it becomes: guards, a graph, and a way to resume."""

import io
import pickle
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from course_utils.torch_private import FakeTensorMode, function_modes, quietly_fake
from course_utils.tracing.frames import Frame
from course_utils.tracing.values import (
    FRAME,
    ITERATORS,
    Bound,
    Method,
    OutsideList,
    Source,
    Values,
    argument,
    slot,
)

Guard = Callable[[Any], bool]
Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

_CONTAINERS = Frame, Bound, dict, list, tuple, *ITERATORS


class GraphBreak(Exception):
    """This instruction cannot be traced, and must be run on real values."""


def torch_modes() -> str:
    """The settings that change what a tensor operation gives."""
    autocast = [
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
    ]
    return f"{torch.is_grad_enabled()} {autocast} {torch.get_default_dtype()} {function_modes()}"


class Trace:
    """One stretch of tracing, which starts where a real frame stands."""

    def __init__(self, frame: Frame) -> None:
        self.graph = Graph()
        self._fake_mode = FakeTensorMode(allow_fallback_kernels=False)
        self.values = Values(frame)
        self.guards: dict[Source, Guard] = {}
        self.seen: dict[Source, Any] = {}
        self.inputs: list[Source] = []
        self.calls_inlined = 0
        self._place = frame.place
        self._sources: dict[tuple[Any, ...], Source] = {}
        self.frame = self._symbolic(frame, depth=0)

    def read(self, reader: Callable[..., Any], *args: Any) -> Source:
        """The source `reader(*args)`. The same question always gives the same object."""
        key = reader, *args, *map(type, args)
        source = self._sources.get(key) or Source(reader, args)
        try:
            self.values[source]
        except Exception as error:
            raise GraphBreak(f"reading {source} raises {type(error).__name__}") from None
        return self._sources.setdefault(key, source)

    def add_input(self, source: Source) -> Node:
        """A new placeholder for a tensor from outside, with a fake tensor as its example value."""
        last = self.graph.find_nodes(op="placeholder")[-1:]
        with self.graph.inserting_after(*last) if last else self.graph.inserting_before():
            node = self.graph.placeholder(f"input_{len(self.inputs)}")
        node.meta["example_value"] = self._fake_mode.from_tensor(self.values[source])
        self.inputs.append(source)
        return node

    def add_call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        """A new node at the end: a `call_method` for a `Method`, and else a `call_function`."""
        if isinstance(function, Method):
            return self.graph.call_method(function.name, tuple(args), kwargs)
        return self.graph.call_function(function, tuple(args), kwargs)

    def faking(self) -> AbstractContextManager[None]:
        """In this block, tensor operations take and give fake tensors."""
        return quietly_fake(self._fake_mode)

    def finish(self, frame: Frame, backend: Backend, reason: str = "") -> "Segment":
        """End the graph with the tensors that the symbolic frame holds, and compile it."""
        saver = _Saver(
            saved := io.BytesIO(), dict(zip(self.graph.nodes, self.inputs, strict=False))
        )
        saver.dump(frame)
        self.graph.output(tuple(part for part in saver.parts if isinstance(part, Node)))
        reads, guards = list(self._sources.values()), dict(self.guards)
        segment = Segment(reason, reads, guards, self.inputs, saved.getvalue(), saver.parts)
        segment.place = self._place
        if any(node.op.startswith("call_") for node in self.graph.nodes):
            segment.graph = GraphModule(torch.nn.Module(), self.graph)
            segment.compiled = backend(segment.graph, [self.values[s] for s in self.inputs])
        return segment

    def _symbolic(self, real: Frame, depth: int) -> Frame:
        """A copy in which every value is a source, of which nothing is known yet."""
        variables = {name: self.read(slot, FRAME, depth, name) for name in real.variables}
        reader = argument if real.caller is None else slot
        stack = [self.read(reader, FRAME, depth, index) for index in range(len(real.stack))]
        caller = real.caller and self._symbolic(real.caller, depth + 1)
        return Frame(real.function, real.code, variables, stack, real.position, caller)


@dataclass(repr=False)
class Segment:
    """Does what a stretch of instructions did, for any frame at the same place that it accepts."""

    reason: str  # why it ends in a graph break. Empty if it ends with the call
    reads: list[Source]
    guards: dict[Source, Guard]
    inputs: list[Source]
    _frame: bytes  # the symbolic frame at its end, pickled without its parts
    _parts: list[Any]
    graph: GraphModule | None = None  # None if it has no tensor operation
    compiled: Callable[..., Any] = field(default=lambda *_: ())
    place: Hashable = None  # that of the frames that it starts from
    at_the_break: Callable[[Frame], None] | None = None  # it may change what the frame does next

    def accepts(self, values: Values) -> bool:
        """Whether all that was read can be read again, and passes its guard."""
        # In this order, an object's guard comes before the reading of its attributes.
        try:
            for source in self.reads:
                value, guard = values[source], self.guards.get(source)
                if guard and not guard(value):
                    return False
        except Exception:  # an attribute has gone, say
            return False
        return True

    def run(self, values: Values) -> Frame:
        """Run the graph, and return the real frame as it is at the segment's end."""
        results = iter(self.compiled(*[values[source] for source in self.inputs]))
        real = [
            values[part] if type(part) is Source else next(results) if type(part) is Node else part
            for part in self._parts
        ]
        frame = _Loader(self._frame, real).load()
        if self.at_the_break:
            self.at_the_break(frame)
        return frame


class _Saver(pickle.Pickler):
    """Pickle already copies nests of containers, shared ones and iterators included.

    It is left to do only that. Each other value is set aside, as a part.
    """

    def __init__(self, file: io.BytesIO, sources: dict[Node, Source]) -> None:
        super().__init__(file)
        self.parts: list[Any] = []
        self._sources = sources
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, OutsideList):
            value = value.source
        elif isinstance(value, Node):
            value = self._sources.get(value, value)  # an input need not pass through the graph
        elif (isinstance(value, _CONTAINERS) and type(value) is not torch.Size) or type(value) in (
            int,
            str,
        ):
            return None
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.parts)
            self.parts.append(value)
        return str(self._numbers[id(value)])


class _Loader(pickle.Unpickler):
    def __init__(self, saved: bytes, parts: list[Any]) -> None:
        super().__init__(io.BytesIO(saved))
        self._parts = parts

    def persistent_load(self, number: str) -> Any:
        return self._parts[int(number)]
