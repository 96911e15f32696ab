"""Attention over a padded batch: what it should give, and the wiring around a kernel for it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.kernels.launching import launch, triton


def padded_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, causal: bool) -> Tensor:
    """SDPA on the real positions of each sequence, and zeros in the padding."""
    out = q.new_zeros(q.shape)
    for index, length in enumerate(lengths.tolist()):
        real = [t[None, index, :length] for t in (q, k, v)]
        attended = F.scaled_dot_product_attention(real[0], real[1], real[2], is_causal=causal)
        out[index, :length] = attended[0]
    return out


def attention_from(name: str, kernel: Any, queries: int = 16, keys: int = 16) -> Callable[..., Any]:
    """Register a custom op that launches the kernel with blocks of these sizes."""

    @torch.library.custom_op(name, mutates_args=())
    def attend(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, causal: bool) -> Tensor:
        if q.dim() != 3 or not q.shape == k.shape == v.shape or lengths.shape != q.shape[:1]:
            raise ValueError("q, k and v must be B x T x D, with B lengths.")
        (B, T, D), out = q.shape, q.new_empty(q.shape)
        tensors = (t.contiguous() for t in (q, k, v, lengths.clamp(0, T).int(), out))
        blocks = {"D": D, "QUERIES": queries, "KEYS": keys, "CAUSAL": causal}
        launch(kernel, (B, triton.cdiv(T, queries)), *tensors, D**-0.5, T, **blocks)
        return out

    attend.register_fake(lambda q, k, v, lengths, causal: q.new_empty(q.shape))
    return attend
