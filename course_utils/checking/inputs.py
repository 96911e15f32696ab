"""Makers of random inputs. The runner seeds the generators before it calls them."""

import random

import torch
from torch import Tensor

from course_utils.checking.labs import Maker


def matrix() -> Tensor:
    """A square matrix. Its size is even, and the same for every matrix of one case."""
    size = 4 + 2 * (torch.initial_seed() % 3)
    return torch.randn(size, size)


def learnable() -> Tensor:
    return matrix().requires_grad_()


def integers() -> Tensor:
    return (3 * matrix()).long()


def wide(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    """A maker of values that are spread widely enough to reach an activation's tails."""
    return lambda: (2 * torch.randn(shape)).to(dtype)


def images() -> Tensor:
    """A small batch of three-channel images."""
    return torch.randn(random.randint(2, 4), 3, random.randint(6, 9), random.randint(6, 9))
