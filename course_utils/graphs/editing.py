"""Change a graph: a symbolic trace, Dynamo's graph or a lowered one.

These wrap FX's own calls, which each docstring names. They add what FX leaves to the pass: example
values for new nodes, and knowledge of the effects that `Node.is_impure` misses.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from course_utils.graphs.calls import aten, calls
from course_utils.graphs.effects import has_effect, mode_switches
from course_utils.graphs.example_values import attribute_of, constant_of, example_value
from course_utils.torch_private import FakeTensorMode, fake_mode_of, quietly_fake, tree_leaves


def add_call(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Insert a call just before a node (`Graph.call_function`), and work out its example value."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    node.stack_trace = before.stack_trace
    _give_example_value(node)
    return node


def add_constant(before: Node, tensor: Tensor) -> Node:
    """Store a tensor in the graph's module, and insert a node for it (`Graph.get_attr`)."""
    gm, name = _free_attribute(before, f"{before.name}_value")
    gm.register_buffer(name, tensor.detach())
    with before.graph.inserting_before(before):
        node = before.graph.get_attr(name)
    _give_example_value(node)
    return node


def replace_with(node: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Put a new call in a node's place (`Node.replace_all_uses_with`), and erase the node.

    The new call takes over the old one's example value.
    """
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, args, kwargs)
    new.meta.update(node.meta)
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
    return new


def replace_module(node: Node, module: nn.Module) -> None:
    """Make this one node call `module` (`GraphModule.add_submodule`). Others keep the old one."""
    gm, name = _free_attribute(node, node.name)
    gm.add_submodule(name, module)
    node.target = name


def tidy(gm: GraphModule) -> None:
    """End a pass: move each node above its users, erase dead code, and recompile.

    Dead code has neither a user nor an effect (`Graph.eliminate_dead_code`). On a graph with
    writes, it is for the pass to see that a node which it leaves too low can be moved.
    """
    placed: set[Node] = set()
    for node in list(gm.graph.nodes):
        _place_after_inputs(node, placed)
    gm.graph.eliminate_dead_code(lambda node: bool(node.users) or has_effect(node))
    used = {node.target for node in gm.graph.find_nodes(op="get_attr")}
    for name, _ in [*gm.named_buffers(recurse=False), *gm.named_parameters(recurse=False)]:
        if name not in used:
            delattr(gm, name)
    gm.recompile()


def propagate(gm: GraphModule) -> None:
    """Work out every example value again, as `FakeTensorProp` does, from those of the inputs."""
    nodes = list(gm.graph.nodes)
    if all(example_value(node) is None for node in nodes):
        raise ValueError("This graph has no example values. Dynamo's and lowered graphs have them.")
    _evaluate(gm.graph, [node for node in nodes if node.op not in ("placeholder", "output")])


propagate_shapes = propagate  # as labs 03 and 07 call it


@contextmanager
def updating_layouts(gm: GraphModule) -> Iterator[None]:
    """After the block, `propagate` from each call that it edited, as far as any layout changes.

    Inductor has `FakeTensorUpdater` for this. Which values share memory may be left out of date.
    """
    before = {node: (node.target, node.args, node.kwargs) for node in calls(gm)}
    yield

    def stale_calls() -> Iterator[Node]:
        changed: set[Node] = set()
        for node in calls(gm):
            is_edited = before.get(node) != (node.target, node.args, node.kwargs)
            if is_edited or not changed.isdisjoint(node.all_input_nodes):
                old = _layouts(node)
                yield node  # it has been evaluated when we go on
                if _layouts(node) != old:
                    changed.add(node)

    _evaluate(gm.graph, stale_calls())


def _layouts(node: Node) -> list[str]:
    """As text, since comparing symbolic sizes would add guards."""
    return [
        str((v.shape, v.stride(), v.storage_offset(), v.dtype) if isinstance(v, Tensor) else v)
        for v in tree_leaves(example_value(node))
    ]


def _free_attribute(node: Node, name: str) -> tuple[GraphModule, str]:
    gm = node.graph.owning_module
    assert gm is not None
    while hasattr(gm, name):
        name += "_new"
    return gm, name


def _place_after_inputs(node: Node, placed: set[Node]) -> None:
    placed.add(node)
    for source in node.all_input_nodes:
        if source not in placed:
            node.prepend(source)
            _place_after_inputs(source, placed)


def _give_example_value(node: Node) -> None:
    # Grad mode and autocast decide the value too, so every switch is run again around the node.
    switches = mode_switches(node.graph) if _is_from_dynamo(node.graph) else []
    _evaluate(node.graph, sorted({node, *switches}))


def _is_from_dynamo(graph: Graph) -> bool:
    known = (node for node in graph.nodes if example_value(node) is not None)
    return any("example_value" in node.meta for node in islice(known, 1))


def _evaluate(graph: Graph, nodes: Iterable[Node]) -> None:
    """Run the nodes on fake tensors. A symbolic trace has none, and nor has a graph of sizes."""
    if (mode := fake_mode_of(map(example_value, graph.nodes))) is None:
        return
    from_dynamo = _is_from_dynamo(graph)
    evaluator = _Evaluator(mode, key="example_value" if from_dynamo else "val")
    with torch.set_grad_enabled(from_dynamo and torch.is_grad_enabled()):
        for node in nodes:
            evaluator.update(node)


@dataclass(frozen=True)
class _Evaluator:
    mode: FakeTensorMode
    key: str  # where this kind of graph keeps example values in `Node.meta`

    def update(self, node: Node) -> None:
        if node.op == "get_attr":
            if (tensor := constant_of(node)) is not None:
                node.meta[self.key] = self.mode.from_tensor(tensor, static_shapes=True)
            return
        # A size that depends on the data has a symbol, and a second run would invent another.
        if node.meta.get("unbacked_bindings") or node.target is aten._assert_scalar.default:
            return
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        function: Any = attribute_of(node) if node.op == "call_module" else node.target
        if node.op == "call_method":
            function, args = getattr(args[0], function), args[1:]
        with quietly_fake(self.mode):
            node.meta[self.key] = function(*args, **kwargs)

    def _value(self, node: Node) -> Any:
        if self.key not in node.meta and node.op != "placeholder":  # a pass made it by hand
            self.update(node)
        if self.key not in node.meta and node.op == "get_attr":  # a higher-order op's subgraph
            return attribute_of(node)
        return node.meta.get(self.key)
