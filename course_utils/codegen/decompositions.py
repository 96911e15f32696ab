"""Which ops are taken apart while a graph is lowered for this code generator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.graphs import aten
from course_utils.torch_private import inductor


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's, but for two norms that the code generator knows and that take long to trace.

    In eval mode `nn.TransformerEncoderLayer` is one op, which is taken apart too.
    """
    whole = aten.native_layer_norm.default, aten._native_batch_norm_legit_no_training.default
    table = {op: formula for op, formula in inductor.decompositions().items() if op not in whole}
    table[aten._transformer_encoder_layer_fwd.default] = _encoder_layer
    table[torch.ops.prims.fma.default] = lambda a, b, c: a * b + c  # Inductor's formulas use it
    return table


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, is_norm_first, eps), norms = rest[:4], rest[4:7], rest[7:11]
    up, down, mask = rest[11:13], rest[13:15], rest[15:]

    def attend(h: Tensor) -> Tensor:
        return _attend(h, heads, projections, *mask)

    def feed_forward(h: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(h, *up)), *down)

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if is_norm_first:
            x = x + block(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), [width], weight, bias, eps)
    return x.contiguous()


def _attend(
    x: Tensor,
    heads: int,
    projections: Any,
    mask: Tensor | None = None,
    mask_kind: int | None = None,
) -> Tensor:
    """A mask hides wherever it is not 0. One of kind 1 has a row for each sequence."""
    q, k, v = F.linear(x, *projections[:2]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    if mask is None:
        mixed = F.scaled_dot_product_attention(q, k, v)
    else:  # spelled out, since the op gives NaN for a row that is wholly hidden
        hidden = (mask[:, None, None] if mask_kind == 1 else mask) != 0
        mixed = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v
    return F.linear(mixed.transpose(1, 2).flatten(2), *projections[2:])
