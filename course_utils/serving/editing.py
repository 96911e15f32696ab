"""Read and edit a lowered graph."""

import math
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from course_utils.graphs import communicates, example_value
from course_utils.graphs.modules import attribute_of
from course_utils.torch_private import fake_mode_of, quietly_fake, tree_leaves

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPE, CAST = aten.reshape.default, prims.convert_element_type.default
# The views that hold every element of their source.
WHOLE_VIEWS = (
    *(RESHAPE, aten.permute.default, aten.expand.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)


def find_calls(gm: GraphModule, *ops: Any) -> list[Node]:
    """The calls of these ops, in order. The list stays valid while you edit the graph."""
    return [node for node in gm.graph.nodes if is_call(node, *ops)]


def is_call(node: Any, *ops: Any) -> bool:
    """Whether this is a node that calls one of the ops. It may be any argument of a node."""
    return isinstance(node, Node) and node.op == "call_function" and node.target in ops


def is_view(node: Node) -> bool:
    """Whether the result is the memory of the node's first argument, or a part of a result."""
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def is_pointwise(node: Node) -> bool:
    """Whether each element of the one result comes from the same element of each operand."""
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_plain = isinstance(example_value(node), Tensor) and not node.is_impure()
    if node.target is aten.clone.default:  # its memory format may suit one shape only
        return False
    return is_plain and (tagged or node.target is CAST)


def is_given(node: Any) -> bool:
    """Whether the node is an input or a constant, or a view of one."""
    is_source = node.op in ("placeholder", "get_attr")
    return is_source or (is_view(node) and all(map(is_given, node.all_input_nodes)))


def source_of(node: Any) -> Node:
    """The call's first argument: the tensor that a view, a cast or a collective works on."""
    return node.args[0]


def shape_of(node: Any) -> tuple[Any, ...]:
    """The shape of the node's tensor; `()` for a number. A size that only the data decide is a
    name, such as "u0", so that shapes can always be compared.
    """
    return tuple(map(plain_size, getattr(_value(node), "shape", ())))


def plain_size(size: Any) -> int | str:
    """An integer, or the name of a symbolic one."""
    return int(text) if (text := str(size)).isdigit() else text


def dtype_of(node: Any) -> Any:
    """The dtype of the node's tensor; None for a number."""
    return getattr(_value(node), "dtype", None)


def same_kind(a: Any, b: Any) -> bool:
    """Whether both are nodes, with tensors of one shape and one dtype."""
    return dtype_of(a) is not None and (shape_of(a), dtype_of(a)) == (shape_of(b), dtype_of(b))


def elements(node: Node) -> float:
    """How many elements the result has. Infinity, unless it is tensors of sizes that are known."""
    values = tree_leaves(example_value(node))
    sizes = [value.numel() if isinstance(value, Tensor) else None for value in values]
    return sum(size if type(size) is int else math.inf for size in sizes)


def bytes_of(node: Node) -> int:
    """The size of the node's result, or of all its results. An unknown size counts as 0."""
    tensors = [value for value in tree_leaves(example_value(node)) if isinstance(value, Tensor)]
    return sum(t.numel() * t.element_size() for t in tensors if type(t.numel()) is int)


def escapes(node: Node) -> bool:
    """Whether the node's memory leaves the graph: it or a view of it is returned, or is copied
    into an input at the end. A pass must not put memory that is used elsewhere in its place.
    """
    return any(
        user.op == "output"
        or user.target is aten.copy_.default
        or (is_view(user) and escapes(user))
        for user in node.users
    )


def result_of(node: Node, index: int) -> Node | None:
    """The `getitem` that picks one result of a call that has several. None if it is not used."""
    picks = (user for user in node.users if user.target is operator.getitem and user.users)
    return next((pick for pick in picks if pick.args[1] == index), None)


def constant_of(node: Any) -> Tensor | None:
    """The real tensor that a `get_attr` node stands for. None for anything else."""
    if not isinstance(node, Node) or node.op != "get_attr":
        return None
    value = attribute_of(node)
    return value if isinstance(value, Tensor) else None


def add_call(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Insert a call just before a node, and work out its example value."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    _update(node)
    return node


def add_constant(before: Node, tensor: Tensor) -> Node:
    """Store a tensor in the graph's module, and insert a node for it just before another."""
    gm = before.graph.owning_module
    assert gm is not None
    name = f"{before.name}_value"
    while hasattr(gm, name):
        name += "_"
    gm.register_buffer(name, tensor.detach())
    with before.graph.inserting_before(before):
        node = before.graph.get_attr(name)
    _update(node)
    return node


def propagate(gm: GraphModule) -> None:
    """Work out every node's example value again."""
    for node in gm.graph.nodes:
        if node.op in ("call_function", "get_attr"):
            _update(node)


def tidy(gm: GraphModule) -> None:
    """End a pass: put each node after its inputs, drop what nothing uses, and recompile."""
    placed: set[Node] = set()
    for node in list(gm.graph.nodes):
        _place(node, placed)
    gm.graph.eliminate_dead_code(lambda node: node.is_impure() or communicates(node))
    used = {node.target for node in gm.graph.find_nodes(op="get_attr")}
    for name, _ in [*gm.named_buffers(recurse=False), *gm.named_parameters(recurse=False)]:
        if name not in used:
            delattr(gm, name)
    gm.recompile()


def _value(argument: Any) -> Any:
    return example_value(argument) if isinstance(argument, Node) else argument


def _place(node: Node, placed: set[Node]) -> None:
    placed.add(node)
    for source in node.all_input_nodes:
        if source not in placed:
            node.prepend(source)
            _place(source, placed)


def _update(node: Node) -> None:
    if (mode := fake_mode_of(other.meta.get("val") for other in node.graph.nodes)) is None:
        if "val" in node.meta:  # a graph of sizes alone
            return
        raise ValueError("This needs a lowered graph, whose nodes have example values.")
    if node.op == "get_attr":
        if (tensor := constant_of(node)) is not None:
            node.meta["val"] = mode.from_tensor(tensor, static_shapes=True)
    # A size that depends on the data has a symbol, and a second run would invent another.
    elif not node.meta.get("unbacked_bindings") and node.target is not aten._assert_scalar.default:
        args, kwargs = map_arg((node.args, node.kwargs), _known)
        with quietly_fake(mode), torch.no_grad():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def _known(node: Node) -> Any:
    if "val" not in node.meta and node.op != "placeholder":
        _update(node)
    if "val" not in node.meta and node.op == "get_attr":  # the subgraph of a higher-order op
        return attribute_of(node)
    return node.meta.get("val")
