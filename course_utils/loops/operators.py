"""Which ATen calls can become loops, and how bigger ones are taken apart into those."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.graphs import CAST, arguments, aten, example_value, op_name, source_of
from course_utils.torch_private import get_decompositions, tree_leaves

# Each pointwise operation in C. Every value is a float, and a truth value is 0 or 1.
FORMULAS = {
    "abs": "__builtin_fabsf({0})",
    "add": "{0} + {1}",
    "clone": "{0}",
    "cos": "cosf({0})",
    "cube": "{0} * {0} * {0}",
    "div": "{0} / {1}",
    "eq": "{0} == {1}",
    "erf": "error_function({0})",
    "exp": "exponential({0})",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "le": "{0} <= {1}",
    "log": "logf({0})",
    "logical_not": "!{0}",
    "lt": "{0} < {1}",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "mul": "{0} * {1}",
    "ne": "{0} != {1}",
    "neg": "-{0}",
    "reciprocal": "1 / {0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "rsqrt": "1 / __builtin_sqrtf({0})",
    "sigmoid": "1 / (1 + exponential(-{0}))",
    "sin": "sinf({0})",
    "sqrt": "__builtin_sqrtf({0})",
    "square": "{0} * {0}",
    "sub": "{0} - {1}",
    "tanh": "hyperbolic_tangent({0})",
    "where": "{0} ? {1} : {2}",
}
_POWERS: dict[Any, str] = {1: "clone", 2: "square", 3: "cube"}
_GIVE_TRUTH = "clone", "eq", "ge", "gt", "le", "logical_not", "lt", "ne", "where"
_REDUCTIONS = aten.sum.dim_IntList, aten.mean.dim, aten.amax.default

# One float32 total drifts over a longer row. ATen adds in a tree, and on several threads.
MAX_ROW = 16_384

_TAKEN_APART = (
    *(aten.gelu, aten.gelu_backward, aten.silu, aten.silu_backward, aten.leaky_relu, aten.rsub),
    *(aten._softmax, aten._softmax_backward_data, aten._log_softmax, aten.masked_fill),
    *(
        aten.native_layer_norm,
        aten._native_batch_norm_legit_no_training,
        aten._native_batch_norm_legit,
    ),
    *(aten.threshold_backward, aten.tanh_backward, aten.sigmoid_backward),
)


def can_generate(node: Node) -> bool:
    """Whether the node is a pointwise operation, or a reduction of rows, that we can write in C.

    Its tensors must be float32 or bool, on the CPU, of fixed sizes, and not empty.
    """
    # Another library's op may be called `exp` too.
    if getattr(node.target, "namespace", None) not in ("aten", "prims") or not node.users:
        return False
    if not all(_is_plain(example_value(each)) for each in (node, *node.all_input_nodes)):
        return False
    return is_reduction(node) or _pointwise_form(node) is not None


def is_reduction(node: Node) -> bool:
    """Whether it is a `sum`, `mean` or `amax` of floats, over their last dimension."""
    if node.target not in _REDUCTIONS:
        return False
    x, dims = example_value(source_of(node)), list(arguments(node)["dim"] or [])
    is_over_rows = x.dim() > 0 and dims in ([-1], [x.dim() - 1]) and x.shape[-1] <= MAX_ROW
    return is_over_rows and x.dtype == example_value(node).dtype == torch.float32


def pointwise_form(node: Node) -> tuple[str, list[Any]]:
    """The operation's name in `FORMULAS`, and its operands. Each is a node or a Python number."""
    if (form := _pointwise_form(node)) is None:
        raise ValueError(f"{node.name} is not a pointwise operation that can be generated.")
    return form


def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own formulas for activations, softmax and norms, where we can fuse the parts."""

    def if_plain(formula: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        return formula(*args, **kwargs) if all(map(_is_plain, tensors)) else NotImplemented

    formulas = {**get_decompositions(_TAKEN_APART), aten.var_mean.correction: _var_mean}
    return {op: partial(if_plain, formula) for op, formula in formulas.items()}


def decomposed(program: Callable[..., Any], *args: Any) -> GraphModule:
    """The program as a graph of small ATen operators, with fake tensors. Nothing is run."""
    functional = torch.func.functionalize(program)
    trace = make_fx(functional, decompositions(), "fake", _allow_non_fake_inputs=True)
    with torch.no_grad():
        gm = trace(*args)
    gm.graph.eliminate_dead_code()
    gm.recompile()
    return gm


def _var_mean(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """The mean of the squares less the square of the mean would lose its digits."""
    if correction != 0 or not keepdim:
        return NotImplemented
    rough = x.mean(dim, keepdim=True)
    mean = rough + (x - rough).mean(dim, keepdim=True)  # far from 0, the first sum drifts
    return (x - mean).square().mean(dim, keepdim=True), mean


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.device.type != "cpu" or value.layout != torch.strided:
        return False
    is_fixed = all(type(n) is int for n in (*value.shape, *value.stride()))
    return is_fixed and value.numel() > 0 and value.dtype in (torch.float32, torch.bool)


def _pointwise_form(node: Node) -> tuple[str, list[Any]] | None:
    name, operands, options = op_name(node), list(node.args), dict(node.kwargs)
    dtype = example_value(node).dtype
    if name == "pow" and isinstance(operands[0], Node) and operands[1] in _POWERS:
        name, operands = _POWERS[operands[1]], operands[:1]
    elif node.target in (CAST, aten._to_copy.default) and dtype == torch.float32:
        name, operands, options = "clone", operands[:1], {}
    elif name == "bitwise_not":  # of truth values, since no other tensor here has bits
        name = "logical_not"
    options.pop("memory_format", None)  # the result's example value has its strides
    if name not in FORMULAS or options or (dtype == torch.bool and name not in _GIVE_TRUTH):
        return None
    # `add.Scalar` has `alpha` as a third argument.
    is_whole = f"{{{len(operands) - 1}}}" in FORMULAS[name]
    if not is_whole or not all(isinstance(each, Node | int | float) for each in operands):
        return None
    return name, list(map(_as_a_number, operands))


def _as_a_number(operand: Any) -> Any:
    """`torch.where(mask, x, 0)` makes a tensor of its 0."""
    is_a_scalar = isinstance(operand, Node) and operand.target is aten.scalar_tensor.default
    if is_a_scalar and example_value(operand).dtype == torch.float32:
        return operand.args[0] if isinstance(operand.args[0], int | float) else operand
    return operand
