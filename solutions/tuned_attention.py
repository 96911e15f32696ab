"""Lab 06's forward pass, arranged for speed on a CPU.

Two things make the difference. The products go to oneDNN, one head at a time, so that a tile stays
in the cache. And it bets that no score is so far from 0 as to need the running maximum, which saves
two of the four passes over a tile. Rows that lose the bet are done again.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from course_utils.requirements import Requirement

MIN_SCORES_FOR_ONEDNN = 2**18  # in one head. Below that, one product for all the heads is quicker

Product = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def tuned_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = False, height: int = 256, width: int = 2048
) -> Tensor:
    """`tiled_attention`'s result, in tiles of `height` by `width`. It is not differentiable."""
    dtype, wide, shape = q.dtype, torch.promote_types(q.dtype, torch.float32), q.shape[:-1]
    q, k, v = (t.to(wide).flatten(0, -3) for t in (q, k, v))
    (heads, queries, depth), keys = q.shape, k.shape[1]
    # Scores in base 2 let the weights use exp2, which torch computes faster than exp on a CPU.
    q = q * (depth**-0.5 / math.log(2))
    out = q.new_zeros(heads, queries, v.shape[-1])
    if causal and keys and not v.sum().isfinite():
        # A weight of 0 would not hide such a value. It is added apart, to the rows that see it.
        last_seen = torch.arange(queries, device=q.device).clamp(max=keys - 1)
        out += v.where(~v.isfinite(), 0).cumsum(1)[:, last_seen]
        v = v.nan_to_num(0, 0, 0)
    is_large = queries * keys >= MIN_SCORES_FOR_ONEDNN and q.is_cpu and wide == torch.float32
    by_head = is_large and Requirement.ONEDNN.is_met
    product = _with_onednn if by_head else torch.matmul
    for head in (range(heads) if by_head else [slice(None)]) if keys and out.numel() else []:
        has_lost = False
        for i in range(0, queries, height):
            rows, end = q[head][..., i : i + height, :], i + height if causal else keys
            work = rows, k[head][..., :end, :], v[head][..., :end, :], i if causal else keys
            if not has_lost:
                result, total = _attend(*work, width, product, with_maximum=False)
                is_in_range = total.min() > 2.0**-40 and total.max() < 2.0**100
                has_lost = not (is_in_range and result.sum().isfinite())
            if has_lost:
                result, _ = _attend(*work, width, product, with_maximum=True)
            out[head][..., i : i + height, :] += result
    return out.view(*shape, v.shape[-1]).to(dtype)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, last: int, width: int, product: Product, with_maximum: bool
) -> tuple[Tensor, Tensor]:
    """The result, and each row's total weight. The first row sees the keys up to `last`."""
    top = q.new_full((*q.shape[:-1], 1), -torch.inf)
    total, weighted = torch.zeros_like(top), q.new_zeros(*q.shape[:-1], v.shape[-1])
    for j in range(0, k.shape[-2], width):
        scores = product(q, k[..., j : j + width, :].mT)
        first_hidden = max(last + 1 - j, 0)
        edge = scores[..., first_hidden:]  # the columns that some row may not see
        diagonal = last - j - first_hidden
        if with_maximum:
            future = edge.new_ones(edge.shape[-2:], dtype=torch.bool).triu_(diagonal + 1)
            edge.masked_fill_(future, -torch.inf)
            new_top = torch.maximum(top, scores.amax(dim=-1, keepdim=True))
            keep, top = top.sub_(new_top).exp2_(), new_top
            scores.sub_(top)
            total.mul_(keep)
            weighted.mul_(keep)
        weights = scores.exp2_()
        edge.tril_(diagonal)
        total.add_(weights.sum(dim=-1, keepdim=True))
        weighted.add_(product(weights, v[..., j : j + width, :]))
    return weighted.div_(total), total


def _with_onednn(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. oneDNN is slow on a matrix with gaps in it."""
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a.contiguous(), weight, None, "none", [], "")
