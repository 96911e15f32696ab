"""Lab 07: seeded random numbers, fused products, a driver's steps and a pass for oneDNN."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from course_utils.graphs import Pass, called_module, calls, has_hooks, op_name, replace_module
from course_utils.requirements import Requirement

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


def linear_then_swap(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The values of `F.linear(x, weight, bias).mT`, written in that order to begin with."""
    result = torch.matmul(weight.expand(*x.shape[:-2], -1, -1), x.mT)
    return result if bias is None else result + torch.atleast_2d(bias).mT.to(result.dtype)


def swap_then_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.mT, weight, bias)


def swap_then_matmul(a: Tensor, b: Tensor, swap_a: bool, swap_b: bool) -> Tensor:
    return torch.matmul(a.mT if swap_a else a, b.mT if swap_b else b)


@dataclass(frozen=True)
class Step:
    name: str
    run: Pass
    after: tuple[str, ...] = ()  # the steps that must come earlier
    setting: str | None = None  # the setting that switches it on
    device: str | None = None  # the type of device that it is written for
    inference_only: bool = False
    static_only: bool = False


class WithRelu(nn.Module):
    def __init__(self, layer: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, input: Tensor) -> Tensor:
        layer, onednn = self.layer, torch.ops.mkldnn
        relu: tuple[str, list[float], str] = "relu", [], ""  # the op, its parameters, its variant
        if isinstance(layer, nn.Linear):
            return onednn._linear_pointwise(input, layer.weight, layer.bias, *relu)
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        result = onednn._convolution_pointwise(input, layer.weight, layer.bias, *geometry, *relu)
        return result.contiguous()  # oneDNN puts the channels last, and a later view would mind


def fuse_relu_into_onednn(gm: GraphModule) -> int:
    """For a symbolic trace with batched inputs, at inference. Without oneDNN it does nothing."""
    count = 0
    for node in calls(gm) if Requirement.ONEDNN.is_met else []:
        if _has_a_kernel(layer := called_module(node)) and len(node.users) == 1:
            (user,) = node.users
            if _is_relu(user):
                replace_module(node, WithRelu(layer))
                user.replace_all_uses_with(node)
                gm.graph.erase_node(user)
                count += 1
    gm.recompile()
    return count


def _has_a_kernel(layer: nn.Conv2d | nn.Linear) -> bool:
    if type(layer) not in (nn.Conv2d, nn.Linear) or has_hooks(layer):
        return False
    plain = isinstance(layer, nn.Linear) or (
        layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    )
    return plain and layer.weight.dtype == torch.float32


def _is_relu(node: Node) -> bool:
    module = called_module(node)
    return op_name(node) == "relu" or (type(module) is nn.ReLU and not has_hooks(module))
