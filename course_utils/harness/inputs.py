"""Makers of a case's random inputs, and their description for a student.

The runner seeds the generators before it calls a maker.
"""

import random
from typing import Any

import torch
from torch import Tensor, nn

from course_utils.harness.labs import Maker, Program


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


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    return lambda: torch.randn(shape).to(dtype)


def weight(*shape: int) -> Maker:
    return lambda: nn.Parameter(torch.randn(shape) / 2, requires_grad=False)


def describe_inputs(program: Program) -> str:
    """One line for each input."""
    return "\n".join(f"{name}: {_describe(value)}" for name, value in program.inputs.items())


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        tracked = ", requires grad" if value.requires_grad else ""
        kind = "parameter" if isinstance(value, nn.Parameter) else "tensor"
        return f"{dtype} {kind} of shape {tuple(value.shape)}{tracked}"
    if isinstance(value, nn.Module):
        inside = value.extra_repr() or ", ".join(name for name, _ in value.named_children())
        mode = f" in {'training' if value.training else 'eval'} mode"
        return f"{type(value).__name__}({inside}){mode if list(value.buffers()) else ''}"
    return repr(value)
