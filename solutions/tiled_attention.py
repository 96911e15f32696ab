"""Lab 06: attention that never holds the whole matrix of scores."""

from typing import Any

import torch
from torch import Tensor

from course_utils.graphs import storage_id
from course_utils.labs.tiled_attention import Allowed
from course_utils.torch_private import TorchDispatchMode, tree_leaves

# The largest score, the sum of weights and the weighted sum of values, for each query.
Summary = tuple[Tensor, Tensor, Tensor]


def merge_softmax(a: Summary, b: Summary) -> Summary:
    """The summary of two sets of keys together, from the summary of each."""
    (top_a, total_a, weighted_a), (top_b, total_b, weighted_b) = a, b
    top = torch.maximum(top_a, top_b)
    # Where both sets are empty, -inf minus -inf would be NaN. Any finite shift will do there.
    shift = top.nan_to_num(neginf=0)
    keep_a, keep_b = torch.exp(top_a - shift), torch.exp(top_b - shift)
    return top, keep_a * total_a + keep_b * total_b, keep_a * weighted_a + keep_b * weighted_b


class NumelRecorder(TorchDispatchMode):
    """Keeps in `max_numel` the size of the largest tensor that an op has made."""

    def __init__(self) -> None:
        """Start at 0."""
        super().__init__()
        self.max_numel = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run the op, and look at its results."""
        results = func(*args, **(kwargs or {}))
        old = {storage_id(t) for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)}
        for t in tree_leaves(results):
            if isinstance(t, Tensor) and storage_id(t) not in old:
                self.max_numel = max(self.max_numel, t.numel())
        return results


def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, block: int, causal: bool = False
) -> tuple[Tensor, int]:
    """Attention, one block-by-block tile of scores at a time. Also the number of tiles."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(wide) * q.shape[-1] ** -0.5, k.to(wide), v.to(wide)
    out, tiles = q.new_zeros(*q.shape[:-1], v.shape[-1]), 0
    for i in range(0, q.shape[-2], block):
        rows, summary = slice(i, i + block), None
        for j in range(0, min(k.shape[-2], i + 1) if causal else k.shape[-2], block):
            scores = q[..., rows, :] @ k[..., j : j + block, :].mT
            if causal and j == i:
                future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
                scores = scores.masked_fill(future, -torch.inf)
            top = scores.amax(dim=-1, keepdim=True)
            weights = torch.exp(scores - top)
            tile = top, weights.sum(dim=-1, keepdim=True), weights @ v[..., j : j + block, :]
            summary = tile if summary is None else merge_softmax(summary, tile)
            tiles += 1
        if summary is not None:
            out[..., rows, :] = summary[2] / summary[1]
    return out.to(dtype), tiles


def decoding_mask(queries: int, lengths: Tensor, window: int | None = None) -> Allowed:
    """The mask for the last `queries` tokens of sequences that have these lengths."""
    first_query = lengths.view(-1, 1, 1, 1) - queries

    def allowed(rows: Tensor, columns: Tensor) -> Tensor:
        # Padding lies after the last query, so the causal rule excludes it too.
        age = first_query + rows - columns
        return age >= 0 if window is None else (age >= 0) & (age < window)

    return allowed


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, block: int, allowed: Allowed
) -> tuple[Tensor, Tensor, int]:
    """Tiled attention under any mask: the result, each row's log-sum-exp, and the tiles."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    q, k, v = q.to(wide) * q.shape[-1] ** -0.5, k.to(wide), v.to(wide)
    top = q.new_full((*q.shape[:-1], 1), -torch.inf)
    total, weighted = torch.zeros_like(top), q.new_zeros(*q.shape[:-1], v.shape[-1])
    tiles = 0
    for rows in torch.arange(q.shape[-2], device=q.device).split(block):
        summary = top[..., rows, :], total[..., rows, :], weighted[..., rows, :]
        for columns in torch.arange(k.shape[-2], device=q.device).split(block):
            mask = allowed(rows[:, None], columns[None, :])
            if not mask.any():
                continue
            scores = (q[..., rows, :] @ k[..., columns, :].mT).masked_fill(~mask, -torch.inf)
            peak = scores.amax(dim=-1, keepdim=True)
            weights = torch.exp(scores - peak.nan_to_num(neginf=0))
            tile = peak, weights.sum(dim=-1, keepdim=True), weights @ v[..., columns, :]
            summary = merge_softmax(summary, tile)
            tiles += 1
        top[..., rows, :], total[..., rows, :], weighted[..., rows, :] = summary
    # A row with any key has a total of at least 1, the weight of its largest score.
    return (weighted / total.clamp(min=1)).to(dtype), (top + total.log()).squeeze(-1), tiles


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    block: int,
    allowed: Allowed,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, with each tile of probabilities made again from `lse`."""
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    grad, q, k, v, out = (t.to(lse.dtype) for t in (grad, q, k, v, out))
    dq, dk, dv = (torch.zeros_like(t) for t in (q, k, v))
    average = (grad * out).sum(dim=-1, keepdim=True)
    for rows in torch.arange(q.shape[-2], device=q.device).split(block):
        for columns in torch.arange(k.shape[-2], device=q.device).split(block):
            mask = allowed(rows[:, None], columns[None, :])
            if not mask.any():
                continue
            qi, gi, kj = q[..., rows, :], grad[..., rows, :], k[..., columns, :]
            # Masking last also clears the infinities of a row whose lse is -inf.
            p = torch.exp(scale * qi @ kj.mT - lse[..., rows, None]).masked_fill(~mask, 0)
            ds = scale * p * (gi @ v[..., columns, :].mT - average[..., rows, :])
            dv[..., columns, :] += p.mT @ gi
            dq[..., rows, :] += ds @ kj
            dk[..., columns, :] += ds.mT @ qi
    return dq.to(dtype), dk.to(dtype), dv.to(dtype)


what_tiling_buys = """
Tiling does the same multiply-adds as dense attention in the forward pass, and a few more
exponentials, and in the backward pass it does more, since it makes the scores again. What it
removes is the T by T matrix: memory grows with T and not with its square, and each tile is used up
while it is still in fast memory. On a GPU attention is limited by traffic to main memory, so a
single kernel that keeps its tiles on the chip is faster despite the extra arithmetic. Our version
pays for a Python loop and a dozen separate kernels for each tile, which dominates small tiles.
"""

what_tiling_buys_rubric = [
    "Says that the arithmetic is about the same forwards, and more backwards.",
    "Says that memory grows with T, and not with its square.",
    "Explains the gain on a GPU by less traffic to main memory.",
    "Explains small blocks by the cost of Python and of separate kernels for each tile.",
]
