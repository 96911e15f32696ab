"""What a node calls and with which arguments, however the program spelled it."""

import inspect
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from course_utils.torch_private import schemas

_AUGMENTED = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_AUGMENTED_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_OP_SYNONYMS = {f"i{name}": f"{name}_" for name in _AUGMENTED}
_OP_SYNONYMS |= {f"i{name}": f"bitwise_{name}_" for name in _AUGMENTED_BITWISE}
# Python's `operator` module adds these underscores to avoid keywords. They do not mean in-place.
_OP_SYNONYMS |= {"and_": "bitwise_and", "or_": "bitwise_or", "not_": "not", "is_": "is"}
_OP_SYNONYMS |= {"numpy_T": "T"}

# torch's argument parser also takes NumPy's names.
_KEYWORD_SYNONYMS = {"self": "input", "x": "input", "a": "input", "x1": "input", "x2": "other"}
_KEYWORD_SYNONYMS |= {"axis": "dim", "keepdims": "keepdim"}

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPE, CAST = aten.reshape.default, prims.convert_element_type.default
# The views that hold every element of their source.
WHOLE_VIEWS = (
    *(RESHAPE, aten.permute.default, aten.expand.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims),
)

CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "double")


def calls(gm: GraphModule) -> list[Node]:
    """The nodes that call something, in order. The list stays valid while you edit the graph."""
    return [node for node in gm.graph.nodes if node.op.startswith("call_")]


def op_name(node: Node) -> str:
    """One name for the operator, function and method forms of an op; "" for other nodes.

    `a * b`, `torch.mul(a, b)` and `a.mul(b)` are "mul"; `a *= b` and `a.mul_(b)` are "mul_".
    """
    if node.op not in ("call_function", "call_method"):
        return ""
    if node.target is getattr and node.args[1] in ("T", "mT"):  # torch 2.14 makes ops of these
        return str(node.args[1])
    name = _target_name(node).partition(".")[0]
    if name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
    return _OP_SYNONYMS.get(name, name)


def spelling(node: Node) -> str:
    """The call as a reader would write it: `F.silu`, `Tensor.mean`, `operator.mul`."""
    name = _target_name(node)
    if node.op == "call_method":
        return f"Tensor.{name}"
    if node.op != "call_function":
        return name
    if schemas(node.target):
        return str(node.target)
    if getattr(node.target, "__module__", None) == "_operator":
        return f"operator.{name}"
    for prefix, namespace in (("F", F), ("torch", torch)):
        if getattr(namespace, name, None) is node.target:
            return f"{prefix}.{name}"
    return name


def count_ops(gm: GraphModule) -> Counter[str]:
    """How often each spelling is called in the graph."""
    return Counter(spelling(node) for node in calls(gm))


def overloads_of(node: Node) -> list[tuple[Any, list[Any]]]:
    """The schema and the tags of each overload that the call may reach."""
    return schemas(node.target) or schemas(getattr(aten, op_name(node), None))


def arguments(node: Node) -> dict[str, Any]:
    """The call's arguments by name, defaults filled in. A method's tensor is named "input"."""
    if inspect.isfunction(node.target):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)
    for schema, _ in overloads_of(node):
        if (named := _bind(schema, node)) is not None:
            return named
    raise TypeError(f"No signature is known for the node {node.name} ({spelling(node)}).")


def find_calls(gm: GraphModule, *ops: Any) -> list[Node]:
    """The calls of these ops, in order. The list stays valid while you edit the graph."""
    return [node for node in gm.graph.nodes if is_call(node, *ops)]


def is_call(node: Any, *ops: Any) -> bool:
    """Whether this is a node that calls one of the ops. It may be any argument of a node.

    An op is a function, such as `aten.mm.default`, or the name of a method.
    """
    is_a_call = isinstance(node, Node) and node.op in ("call_function", "call_method")
    return is_a_call and node.target in ops


def source_of(node: Any) -> Node:
    """The call's first argument: the tensor that a view, a cast or a collective works on."""
    return node.args[0] if node.args else next(iter(arguments(node).values()))


def result_of(node: Node, index: int) -> Node | None:
    """The `getitem` that picks one result of a call that has several. None if it is not used."""
    picks = (user for user in node.users if user.target is operator.getitem and user.users)
    return next((pick for pick in picks if pick.args[1] == index), None)


def chain_from(node: Node, names: Sequence[str]) -> list[Node] | None:
    """The node, its only user, that one's only user and so on, if their ops have these names."""
    if op_name(node) != names[0]:
        return None
    if len(names) == 1:
        return [node]
    rest = chain_from(next(iter(node.users)), names[1:]) if len(node.users) == 1 else None
    return [node, *rest] if rest else None


def other_factor(product: Node, factor: Node) -> Any:
    """What `product` multiplies `factor` by. None unless it is a plain product with that factor."""
    if op_name(product) != "mul" or "out" in (given := arguments(product)):
        return None
    left, right = given["input"], given["other"]
    return right if left is factor else left if right is factor else None


def _bind(schema: Any, node: Node) -> dict[str, Any] | None:
    """Name the node's arguments after one overload's schema, if they fit it."""
    parameters = {_keyword(parameter.name): parameter for parameter in schema.arguments}
    positional = [name for name, parameter in parameters.items() if not parameter.kwarg_only]
    named = {name: p.default_value for name, p in parameters.items() if p.has_default_value()}
    args = node.args
    # A method whose only parameter is a list of integers also takes them one by one.
    takes_a_list = len(positional) == 2 and str(parameters[positional[1]].type) == "List[int]"
    if node.op == "call_method" and takes_a_list and (len(args) > 2 or type(args[-1]) is int):
        args = (args[0], args[1:])
    named |= dict(zip(positional, args, strict=False))
    named |= {_keyword(name): value for name, value in node.kwargs.items()}
    if named.get("out") is None:
        named.pop("out", None)
    if len(args) > len(positional) or named.keys() != parameters.keys():
        return None
    return {name: named[name] for name in parameters}


def _keyword(name: str) -> str:
    return _KEYWORD_SYNONYMS.get(name, name)


def _target_name(node: Node) -> str:
    return getattr(node.target, "__name__", None) or str(node.target)
