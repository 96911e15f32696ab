"""What a node does besides returning a value.

Code that these functions cannot see into (a submodule, a subgraph, a function from outside
torch) is taken to write to all of its arguments and to draw random numbers.
"""

import inspect
import re
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from course_utils.graphs.calls import arguments, op_name
from course_utils.graphs.values import example_value
from course_utils.torch_private import schemas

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


def draws_random(node: Node) -> bool:
    """Whether this call may advance a random generator."""
    if not node.op.startswith("call_"):
        return False
    name = op_name(node)
    if _is_opaque(node) or any(part in name for part in _RANDOM_IN_PYTHON):
        return True
    if name.startswith("_scaled_dot_product"):  # tagged as random, for the sake of its dropout
        return arguments(node).get("dropout_p") != 0
    overloads = schemas(node.target) or schemas(getattr(torch.ops.aten, name, None))
    return any(torch.Tag.nondeterministic_seeded in tags for _, tags in overloads)


def switches_mode(node: Node) -> bool:
    """Whether this call changes how later calls run, as grad mode, autocast and vmap do."""
    name, module = op_name(node), getattr(node.target, "__module__", None) or ""
    if node.op != "call_function" or module.split(".")[0] != "torch":
        return False
    if hasattr(torch.ops.aten, name):
        return False
    if _MODE_SWITCH.search(name):
        return True
    # A function that neither takes nor gives a tensor can only be there for its effect.
    gives_nothing = not isinstance(example_value(node), torch.Tensor) and not _is_opaque(node)
    return gives_nothing and all(map(switches_mode, node.all_input_nodes))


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
    nodes = list(first.graph.nodes)
    return nodes[nodes.index(first) + 1 : nodes.index(last)]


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
