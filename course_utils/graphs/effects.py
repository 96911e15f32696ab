"""What a node does besides returning a value, and whose memory that value is.

Code that these functions cannot see into (a submodule, a subgraph, a function from outside
torch) is taken to write to all of its arguments and to draw random numbers.
"""

import inspect
import operator
import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from course_utils.graphs.calls import CAST, CASTS, arguments, calls, op_name, overloads_of
from course_utils.graphs.example_values import example_value, memory_of, shape_of
from course_utils.torch_private import (
    OpOverload,
    calls_by_function,
    schemas,
    storage_id,
    tree_leaves,
)

_TRANSPARENT_MODULES = ("torch", "_operator", "builtins", "math")
_RUNS_A_SUBGRAPH = ("torch.ops.higher_order", "torch._higher_order_ops", "torch._functorch")
_MODE_SWITCH = re.compile(r"^_?(set|enter|exit)_|_nesting$")
_WRITES_FIRST_ARGUMENT = ("setitem", "delitem", "setattr")
# These update running statistics, and neither their names nor their schemas say so.
_UPDATES_STATISTICS = ("batch_norm", "native_batch_norm", "instance_norm")
# Random functions that are written in Python, and so have no tagged schema.
_RANDOM_IN_PYTHON = ("dropout", "gumbel_softmax", "fractional_max_pool", "multi_head_attention")


def written_by(node: Node) -> list[Node]:
    """The nodes whose tensors this call changes in place."""
    if not node.op.startswith("call_") or switches_mode(node):
        return []
    if _is_opaque(node):
        return node.all_input_nodes
    name = op_name(node)
    written = [node.kwargs.get("out")]
    if name.endswith("_") or name in _WRITES_FIRST_ARGUMENT:
        written.append(node.args[0] if node.args else node.all_input_nodes[:1])
    elif name in _UPDATES_STATISTICS:
        given = arguments(node)
        if given.get("training") or given.get("use_input_stats"):
            written += [given["running_mean"], given["running_var"]]
    elif inspect.isfunction(node.target):
        given = arguments(node)
        if given.get("inplace"):
            written.append(given["input"])
        if given.get("max_norm") is not None:
            written.append(given.get("weight"))
    elif overloads := schemas(node.target):
        written += _declared_writes(node, overloads[0][0])
    found: list[Node] = []
    map_arg(written, found.append)
    return found


def writes_to_inputs(gm: GraphModule) -> bool:
    """Whether the graph writes to an input or a constant, or to what might be one."""
    written = (target for node in calls(gm) for target in written_by(node))
    return any(memory_of(target) == "inputs" for target in written)


def draws_random(node: Node) -> bool:
    """Whether this call may advance a random generator."""
    if not node.op.startswith("call_"):
        return False
    name = op_name(node)
    if _is_opaque(node) or any(part in name for part in _RANDOM_IN_PYTHON):
        return True
    if name.startswith("_scaled_dot_product"):  # tagged as random, for the sake of its dropout
        return arguments(node).get("dropout_p") != 0
    return any(torch.Tag.nondeterministic_seeded in tags for _, tags in overloads_of(node))


def switches_mode(node: Node) -> bool:
    """Whether this call changes how later calls run, as grad mode, autocast and vmap do."""
    if not _calls_torch_outside_aten(node):
        return False
    if _MODE_SWITCH.search(op_name(node)):
        return True
    # A function that neither takes nor gives a tensor can only be there for its effect.
    gives_nothing = not isinstance(example_value(node), torch.Tensor) and not _is_opaque(node)
    return gives_nothing and all(map(switches_mode, node.all_input_nodes))


def mode_switches(graph: Graph) -> list[Node]:
    """The calls that set a mode, in no order. Of the calls of any op, only one is looked at."""
    found: list[Node] = []
    for nodes in calls_by_function(graph):
        first = next(iter(nodes))
        if _calls_torch_outside_aten(first) and not schemas(first.target):
            found += filter(switches_mode, nodes)
    return found


def communicates(node: Node) -> bool:
    """Whether this call starts a collective or waits for one. Other ranks depend on it."""
    names = {parameter.name for schema, _ in schemas(node.target) for parameter in schema.arguments}
    return "group_name" in names or op_name(node) == "wait_tensor"


def has_effect(node: Node) -> bool:
    """Whether the node may matter even when nothing uses its result."""
    tests = written_by, draws_random, switches_mode, communicates
    return node.is_impure(impure_random=False) or any(test(node) for test in tests)


def nodes_between(first: Node, last: Node) -> list[Node]:
    """The nodes that run after `first` and before `last`."""
    between, node = [], first.next
    while first < node < last:
        between.append(node)
        node = node.next
    return between


def is_undisturbed(first: Node, last: Node) -> bool:
    """Whether nothing between the two nodes writes to a tensor or switches a mode."""
    return not any(written_by(node) or switches_mode(node) for node in nodes_between(first, last))


def is_view(node: Node) -> bool:
    """Whether the result is the memory of the node's first argument, or a part of a result."""
    if node.target is operator.getitem or isinstance(node.target, OpOverload):
        return getattr(node.target, "is_view", True)
    if not op_name(node) or not node.all_input_nodes or written_by(node):
        return False
    # `reshape`, `contiguous` and casts copy only when they must, which the example values show.
    if example_value(node) is not None:
        return not _storages(node).isdisjoint(_storages(node.all_input_nodes[0]))
    sources = (schema.arguments[0] for schema, _ in overloads_of(node) if schema.arguments)
    return op_name(node) in (*CASTS, "T") or any(source.alias_info for source in sources)


def is_pointwise(node: Node) -> bool:
    """Whether each element of the one result comes from the same element of each operand.

    That takes example values, so it holds for no node of a symbolic trace.
    """
    if not op_name(node) or not isinstance(example_value(node), Tensor) or has_effect(node):
        return False
    if op_name(node) == "clone":  # its memory format may suit one shape only
        return False
    if node.target is CAST or op_name(node) in CASTS:
        return len(node.all_input_nodes) == 1  # a second tensor would only lend its dtype
    # One name may stand for a pointwise op and for a reduction, as `max` does.
    loses_dimensions = any(len(shape_of(n)) > len(shape_of(node)) for n in node.all_input_nodes)
    tagged = any(torch.Tag.pointwise in tags for _, tags in overloads_of(node))
    return tagged and not loses_dimensions


def is_given(node: Any) -> bool:
    """Whether the node is an input or a constant, or a view of one."""
    is_source = node.op in ("placeholder", "get_attr")
    return is_source or (is_view(node) and all(map(is_given, node.all_input_nodes)))


def escapes(node: Node) -> bool:
    """Whether the node's memory leaves the graph: it or a view of it is returned, or is copied
    into an input at the end. A pass must not put memory that is used elsewhere in its place.
    """
    for user in node.users:
        if user.op == "output" or op_name(user) == "copy_":
            return True
        returns_it = op_name(user).endswith("_") and node in written_by(user)
        if (returns_it or is_view(user)) and escapes(user):
            return True
    return False


def _calls_torch_outside_aten(node: Node) -> bool:
    module = getattr(node.target, "__module__", None) or ""
    is_torchs = node.op == "call_function" and module.split(".")[0] == "torch"
    return is_torchs and not hasattr(torch.ops.aten, op_name(node))


def _is_opaque(node: Node) -> bool:
    if node.op != "call_function" or schemas(node.target):
        return node.op == "call_module"
    module = getattr(node.target, "__module__", None) or "torch"
    return module.startswith(_RUNS_A_SUBGRAPH) or module.split(".")[0] not in _TRANSPARENT_MODULES


def _declared_writes(node: Node, schema: Any) -> list[Any]:
    return [
        node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
        for index, parameter in enumerate(schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


def _storages(node: Node) -> set[int]:
    return {storage_id(v) for v in tree_leaves(example_value(node)) if isinstance(v, Tensor)}
