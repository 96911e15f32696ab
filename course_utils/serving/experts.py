"""The ops of a mixture of experts, with their CPU kernels.

`rows` are sorted by expert, and `counts` says how many of them each expert has.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from course_utils.compiler.ops import custom_op, kernel_of
from course_utils.serving.kernels import swiglu


def _dispatch_fake(x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    slots = chosen.numel()
    return x.new_empty(slots, x.shape[1]), chosen.new_empty(slots), chosen.new_empty(experts)


@custom_op(_dispatch_fake)
def dispatch(x: Tensor, chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Copy each token once for each expert that it chose. Return rows, order and counts."""
    order = chosen.flatten().argsort(stable=True)
    counts = chosen.flatten().bincount(minlength=experts)
    return x.index_select(0, order // chosen.shape[1]), order, counts


@custom_op(lambda rows, order, shares: rows.new_empty(shares.shape[0], rows.shape[1]))
def combine(rows: Tensor, order: Tensor, shares: Tensor) -> Tensor:
    """Undo `dispatch`: each token gets the sum of its rows, weighted by their shares."""
    weighted = (rows * shares.flatten()[order, None]).to(rows.dtype)
    result = rows.new_zeros(shares.shape[0], rows.shape[1])
    return result.index_add_(0, order // shares.shape[1], weighted)


@custom_op(lambda rows, weights, counts: rows.new_empty(rows.shape[0], weights[0].shape[1]))
def grouped_mm(rows: Tensor, weights: Sequence[Tensor], counts: Tensor) -> Tensor:
    """Multiply each expert's rows by that expert's matrix."""
    result = rows.new_empty(len(rows), weights[0].shape[1])
    for expert, span in _spans(counts, len(rows), len(weights)):
        torch.mm(rows[span], weights[expert], out=result[span])
    return result


@custom_op(lambda rows, weights, counts: rows.new_empty(rows.shape[0], weights[0].shape[1] // 2))
def grouped_swiglu(rows: Tensor, weights: Sequence[Tensor], counts: Tensor) -> Tensor:
    """`grouped_mm`, then `swiglu` with the left half of the columns as its gate."""
    result = rows.new_empty(len(rows), weights[0].shape[1] // 2)
    for expert, span in _spans(counts, len(rows), len(weights)):
        result[span] = _gated(rows[span], weights[expert])
    return result


@custom_op(lambda x, chosen, shares, gate_up, down: x.new_empty(x.shape[0], down[0].shape[1]))
def fused_experts(
    x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Sequence[Tensor], down: Sequence[Tensor]
) -> Tensor:
    """`dispatch`, `grouped_swiglu`, `grouped_mm` and `combine`, holding one expert's rows only."""
    result = x.new_zeros(
        len(x), down[0].shape[1], dtype=torch.promote_types(x.dtype, torch.float32)
    )
    for expert in sorted(set(chosen.flatten().tolist()).intersection(range(len(down)))):
        tokens, slots = (chosen == expert).nonzero(as_tuple=True)
        rows = (_gated(x[tokens], gate_up[expert]) @ down[expert]).to(result.dtype)
        result.index_add_(0, tokens, rows.mul_(shares[tokens, slots, None]))
    return result.to(x.dtype)


def _gated(rows: Tensor, weight: Tensor) -> Tensor:
    return kernel_of(swiglu)(*(rows @ weight).chunk(2, dim=1))


def _spans(counts: Tensor, rows: int, experts: int) -> Iterator[tuple[int, slice]]:
    """The experts that have any rows, each with the slice that holds them."""
    sizes, start = counts.tolist(), 0
    if len(sizes) != experts or sum(sizes) != rows or min(sizes) < 0:
        raise ValueError(f"The counts {sizes} do not fit {rows} rows and {experts} matrices.")
    for expert, size in enumerate(sizes):
        if size:
            yield expert, slice(start, start + size)
        start += size
