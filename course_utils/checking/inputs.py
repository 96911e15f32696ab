"""Makers of random inputs. The runner seeds the generators before it calls them."""

import random

import torch
from torch import Tensor


def matrix() -> Tensor:
    """A square matrix. Its size is even, and the same for every matrix of one case."""
    size = 4 + 2 * (torch.initial_seed() % 3)
    return torch.randn(size, size)


def learnable() -> Tensor:
    return matrix().requires_grad_()


def integers() -> Tensor:
    return (3 * matrix()).long()


def images() -> Tensor:
    """A small batch of three-channel images."""
    return torch.randn(random.randint(2, 4), 3, random.randint(6, 9), random.randint(6, 9))
