"""Matrix products that have taken in a swap of the last two dimensions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear_then_swap(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The values of `F.linear(x, weight, bias).mT`, written in that order to begin with."""
    result = torch.matmul(weight.expand(*x.shape[:-2], -1, -1), x.mT)
    return result if bias is None else result + torch.atleast_2d(bias).mT.to(result.dtype)


def swap_then_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x.mT, weight, bias)


def swap_then_matmul(a: Tensor, b: Tensor, swap_a: bool, swap_b: bool) -> Tensor:
    return torch.matmul(a.mT if swap_a else a, b.mT if swap_b else b)
