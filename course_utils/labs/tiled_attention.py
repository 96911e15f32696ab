"""Lab 06: dense attention to compare with, and the wiring that makes two functions one op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# From a column of query positions and a row of key positions to a mask: True where it may attend.
Allowed = Callable[[Tensor, Tensor], Tensor]


def everything(rows: Tensor, columns: Tensor) -> Tensor:
    return (rows >= 0) & (columns >= 0)


def whole_mask(allowed: Allowed, queries: int, keys: int) -> Tensor:
    return allowed(torch.arange(queries)[:, None], torch.arange(keys)[None, :])


def dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention as it is written on paper."""
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return scores.softmax(dim=-1) @ v


def attention_op(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], *settings: Any
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Register a forward and a backward function, each called with `settings` last."""

    @torch.library.custom_op(name, mutates_args=())
    def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse, _ = forward(q, k, v, *settings)
        return out.contiguous(), lse.contiguous()

    @attend.register_fake
    def _(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(q.dtype, torch.float32)
        return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(q.shape[:-1], dtype=wide)

    # An op too, or aot_autograd would trace into its loops and branches.
    @torch.library.custom_op(f"{name}_backward", mutates_args=())
    def gradients(grad: Tensor, saved: list[Tensor]) -> list[Tensor]:
        return [t.contiguous() for t in backward(grad, *saved, *settings)]

    @gradients.register_fake
    def _(grad: Tensor, saved: list[Tensor]) -> list[Tensor]:
        return [t.new_empty(t.shape) for t in saved[:3]]

    attend.register_autograd(
        lambda ctx, grad, _: tuple(gradients(grad, list(ctx.saved_tensors))),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
    )
    return lambda q, k, v: attend(q, k, v)[0]
