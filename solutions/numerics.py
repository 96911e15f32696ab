"""Lab 24: rounding, and how to tell it from a miscompile."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from course_utils.graphs import aten, dtype_of, find_calls
from course_utils.labs.numerics import ErrorOf, bytes_moved, exact_outputs_of, outputs_of, values_of


def round_fraction(x: Tensor, bits: int) -> Tensor:
    """The nearest float32 numbers that use only the first `bits` bits of the fraction."""
    pattern, dropped = x.view(torch.int32), 23 - bits
    is_odd = (pattern >> dropped) & 1
    # Just under half a step carries past a tie only with the help of an odd last bit.
    carried = pattern + ((1 << (dropped - 1)) - 1) + is_odd
    rounded = (carried >> dropped << dropped).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)


def run_as_fused(gm: GraphModule, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The graph's results, with a value rounded only where it has to go through memory."""
    in_registers: dict[Node, Tensor] = {}

    def in_memory(node: Node) -> Tensor:
        return in_registers[node].to(dtype_of(node))

    given = iter(inputs)
    for node in values_of(gm):
        op: Any = node.target
        if node.op == "placeholder":
            value = next(given)
        elif op is aten.mm.default:
            value = op(*map_arg(node.args, in_memory))
        elif op is aten._to_copy.default:
            value = in_registers[node.all_input_nodes[0]]
        else:
            value = op(*map_arg(node.args, in_registers.__getitem__), **node.kwargs)
        in_registers[node] = value.float()
    results: Any = gm.graph.output_node().args[0]
    return [in_memory(node) for node in results]


def invariant_sum(x: Tensor) -> Tensor:
    """The sum of each row, in bits that depend on neither the other rows nor the padding."""
    while x.shape[-1] > 1:
        # Neighbours are paired from the left, so the length has no say in who meets whom.
        x = F.pad(x, (0, x.shape[-1] % 2))
        x = x[..., 0::2] + x[..., 1::2]
    return x[..., 0]


def is_miscompiled(
    function: Callable[..., Any], compiled: Callable[..., Any], inputs: Sequence[Any]
) -> bool:
    """Whether `compiled` differs from `function` on these inputs by more than rounding explains."""
    slack = 8

    def same(a: Tensor, b: Tensor) -> Tensor:
        return (a == b) | (a.isnan() & b.isnan())

    def is_wrong(actual: Tensor, eager: Tensor, exact: Tensor) -> bool:
        if (actual.shape, actual.dtype) != (eager.shape, eager.dtype):
            return True
        excused = same(actual, eager) | same(actual, exact.to(eager.dtype))
        if eager.is_floating_point() and not excused.all():
            # Where eager has overflowed, it says nothing about the size of rounding errors.
            eagers_error = (eager - exact).abs().nan_to_num(nan=0, posinf=0).max()
            limits = torch.finfo(eager.dtype)
            last_place = limits.eps * exact.abs().clamp(min=limits.tiny)
            is_near = (actual - exact).abs() <= slack * last_place.maximum(eagers_error)
            excused |= is_near & exact.isfinite()
        return not excused.all()

    eager, actual = outputs_of(function, inputs), outputs_of(function, inputs, compiled)
    exact = exact_outputs_of(function, inputs)
    return len(actual) != len(eager) or any(map(is_wrong, actual, eager, exact))


def choose_narrow(gm: GraphModule, error_of: ErrorOf, budget: float) -> set[Node]:
    """The values to store in bfloat16, for few bytes moved and an error within the budget."""
    # Narrowing one operand of a product costs bytes, so its operands are chosen together.
    group_of = {node: frozenset([node]) for node in values_of(gm)}
    for product in find_calls(gm, aten.mm.default):
        joined = frozenset[Node]().union(*(group_of[node] for node in product.all_input_nodes))
        group_of |= dict.fromkeys(joined, joined)
    groups = list(dict.fromkeys(group_of.values()))
    all_wide = bytes_moved(gm, set())

    def harm_per_byte(group: frozenset[Node]) -> float:
        # Independent errors add in their squares, so the square is what a group spends.
        return error_of(group) ** 2 / (all_wide - bytes_moved(gm, group))

    narrow: set[Node] = set()
    for group in sorted(groups, key=harm_per_byte):
        if error_of(narrow | group) <= budget:
            narrow |= group
    return narrow


what_an_acquittal_proves = """
Only that on these inputs the compiled program is not much further from float64 than eager's worst
element is. A fault that is smaller than that goes free, as the tanh form of GELU does in bfloat16,
and so does one on a path that these inputs never take. Running the same model in float32 shrinks
the rounding and leaves the fault, so I would test there too, on several inputs. The test can also
convict an honest compiler when the program makes a discrete choice, such as an argmax or a top-k
between two nearly equal scores, since one rounding then changes the result by any amount. There I
would compare the scores from before the choice.
"""
what_an_acquittal_proves_rubric = [
    "Gives a fault that goes free: below eager's own error, or not reached by these inputs.",
    "Gives a way to expose it, such as running in float32 or on other inputs.",
    "Gives an honest program that is convicted: a discrete choice, random draws or a lucky eager.",
    "Says what to compare or change in that case.",
]
