"""Run a lowered graph with as little Python as possible, much as a CUDA graph is replayed.

On small tensors, the time goes in allocating results, making views and checking arguments. With
fixed shapes that can be done once. A small result gets *fixed* memory, so its views can be made in
advance too, and a kernel whose tensors are all fixed is a bare call of C.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from inspect import isfunction
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from course_utils.compiler.layouts import reads_raw_memory
from course_utils.compiler.ops import without_dispatch
from course_utils.graphs import (
    RESHAPE,
    aten,
    attribute_of,
    calls,
    example_value,
    is_given,
    is_view,
    op_name,
    storage_id,
    written_by,
)

MAX_FIXED_BYTES = 2**20  # past this, allocating is cheap beside the work, and memory is not

# The library's ops that can write to memory of ours.
_WITH_OUT: dict[Any, Callable[..., Any]] = {
    aten.addmm.default: torch.addmm,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
    aten.mm.default: torch.mm,
}


def replayer(gm: GraphModule) -> Callable[..., Any]:
    """A function that does what the graph does. Calls that overlap in time share no memory."""
    if any(map(reads_raw_memory, calls(gm))):
        return gm.forward
    idle: list[Callable[..., Any]] = []

    def replayed(*inputs: Any) -> Any:
        try:
            replay = idle.pop()
        except IndexError:
            with torch.inference_mode(False), torch.no_grad():  # its memory serves in either mode
                replay = _Recording(gm).as_function()
        results = replay(*inputs)
        idle.append(replay)
        return results

    return replayed


class _Recording:
    """A new graph of the calls that are left. It finds fixed things as attributes of `_held`."""

    def __init__(self, gm: GraphModule) -> None:
        self._graph, self._held = Graph(), SimpleNamespace()
        self._fixed: dict[Node, Any] = {}
        self._copies: dict[Node, Node] = {}
        self._spare: dict[int, list[Tensor]] = defaultdict(list)  # by their size in bytes
        self._freed_by: dict[Node, list[Tensor]] = defaultdict(list)
        for node in gm.graph.nodes:
            self._add(node)
            for memory in self._freed_by.pop(node, ()):
                self._spare[len(memory)].append(memory)

    def as_function(self) -> Callable[..., Any]:
        """A `GraphModule` would make buffers of the tensors, which are slow to look up."""
        code = self._graph.python_code("self")
        exec(code.src, code.globals)
        return partial(code.globals["forward"], self._held)

    def _add(self, node: Node) -> None:
        if node.op == "get_attr":
            self._fixed[node] = attribute_of(node)
        elif node.op != "call_function":
            self._copies[node] = self._graph.node_copy(node, self._operand)
        elif (view := self._view_made_now(node)) is not None:
            self._fixed[node] = view
        elif (out := self._memory_for(node)) is None:
            self._copies[node] = self._call(without_dispatch(node.target), node.args, node.kwargs)
        elif node.target in _WITH_OUT:
            self._call(partial(_WITH_OUT[node.target], out=out), node.args, node.kwargs)
        else:
            self._launch(node, out)

    def _launch(self, node: Node, out: Tensor) -> None:
        launch: Any = node.target
        tensors = [self._at_a_fixed_address(operand) for operand in node.args]
        if all(t is not None for t in tensors) and (bound := launch.bound_to(tensors, out)):
            self._call(bound, (), {})
        else:
            self._call(partial(launch, out=out), node.args, {})

    def _at_a_fixed_address(self, node: Any) -> Tensor | None:
        """The model may move a weight, as `share_memory` does. So C gets a copy of a small one."""
        tensor = self._fixed.get(node)
        if tensor is None or not is_given(node):
            return tensor
        return tensor.clone() if tensor.nbytes <= MAX_FIXED_BYTES else None

    def _view_made_now(self, node: Node) -> Any:
        inputs = node.all_input_nodes
        if not is_view(node) or not inputs or not all(each in self._fixed for each in inputs):
            return None
        args, kwargs = self._values((node.args, node.kwargs))
        view = node.target(*args, **kwargs)  # type: ignore[operator]
        is_a_copy = node.target is RESHAPE and storage_id(view) != storage_id(args[0])
        return None if is_a_copy else view

    def _values(self, nest: Any) -> Any:
        return map_arg(nest, self._fixed.get)

    def _memory_for(self, node: Node) -> Tensor | None:
        """Fixed memory for the result, if it may have some. It is free after the last read."""
        if node.target not in _WITH_OUT and not _launches_a_kernel(node):
            return None
        fake, readers = example_value(node), _readers(node)
        size = fake.untyped_storage().nbytes()
        if type(size) is not int or size > MAX_FIXED_BYTES or not fake.is_cpu:
            return None
        if not readers or not all(map(_only_reads, readers)):
            return None
        spare = self._spare[size]
        memory = spare.pop() if spare else torch.empty(size, dtype=torch.uint8, device="cpu")
        self._freed_by[max(readers)].append(memory)
        self._fixed[node] = memory.view(fake.dtype).as_strided(fake.shape, fake.stride())
        return self._fixed[node]

    def _call(self, function: Any, args: Any, kwargs: Any) -> Node:
        args, kwargs = map_arg((args, kwargs), self._operand)
        return self._graph.call_module(self._hold(function), args, kwargs)

    def _operand(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._graph.get_attr(self._hold(self._fixed[node]))
        return self._copies[node]

    def _hold(self, thing: Any) -> str:
        name = f"held_{len(vars(self._held))}"
        setattr(self._held, name, thing)
        return name


def _launches_a_kernel(node: Node) -> bool:
    """Whether it calls one of lab 21's launchers."""
    return isfunction(node.target) and hasattr(node.target, "bound_to")


def _readers(node: Node) -> list[Node]:
    """The users of the node's memory, through any views."""
    return [each for user in node.users for each in (_readers(user) if is_view(user) else [user])]


def _only_reads(reader: Node) -> bool:
    """Whether the call writes to no result of another, and is done with them when it returns."""
    if _launches_a_kernel(reader):
        return True
    # The graph's caller, a collective, or another library's op might hold on to it.
    is_known = getattr(reader.target, "namespace", None) in ("aten", "prims", "serving")
    is_a_hidden_view = op_name(reader).startswith(("_unsafe", "unsafe"))
    writes_elsewhere = all(map(is_given, written_by(reader)))
    return is_known and writes_elsewhere and not is_a_hidden_view
