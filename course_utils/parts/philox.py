"""Random numbers that are a function of a seed and a position, and so can be drawn again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_LOW = 2**32 - 1


def philox_bits(seed: Tensor | int, counter: Tensor) -> Tensor:
    """32 random bits for each counter: Philox-2x32-10, by Salmon, Moraes, Dror and Shaw (2011)."""
    left, right = counter & _LOW, (counter >> 32) & _LOW
    for _ in range(10):
        product = left * 0xD256D193  # may wrap around in int64, which keeps all 64 bits
        left, right = ((product >> 32) & _LOW) ^ seed ^ right, product & _LOW
        seed = (seed + 0x9E3779B9) & _LOW
    return left


def philox_rand(
    seed: Tensor | int, offset: int, shape: Sequence[int], dtype: torch.dtype = torch.float32
) -> Tensor:
    """Numbers in [0, 1), from position `offset` onwards in the seed's stream."""
    digits = min(32, round(1 - math.log2(torch.finfo(dtype).eps)))  # more could round up to 1
    bits = philox_bits(seed, offset + torch.arange(math.prod(shape)))
    return ((bits >> (32 - digits)).double() / 2**digits).to(dtype).view(tuple(shape))


def seeded_rand_like(input: Tensor) -> Tensor:
    return philox_rand(_new_seed(), 0, input.shape, input.dtype).to(input.device)


class SeededDropout(torch.autograd.Function):
    """Saves the seed, and draws the mask again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, seed: Tensor) -> Tensor:
        ctx.p = p
        ctx.save_for_backward(seed)
        kept = (philox_rand(seed, 0, x.shape) >= p).to(x.device)
        return x * kept * (1 / (1 - p) if p < 1 else 0)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return SeededDropout.apply(grads[0], ctx.p, *ctx.saved_tensors), None, None


def seeded_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    if not training or p == 0:
        return input
    result = SeededDropout.apply(input, p, _new_seed())
    return input.copy_(result) if inplace else result


def _new_seed() -> Tensor:
    """One number from torch's own generator, so that `torch.manual_seed` still governs all."""
    return torch.randint(_LOW + 1, ())


SEEDED: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.rand_like: seeded_rand_like,
    F.dropout: seeded_dropout,
}
