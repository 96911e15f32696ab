"""The models that the labs compile."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Norm = TypeVar("Norm", nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def as_if_trained(norm: Norm) -> Norm:
    """Give a batch norm random statistics and affine terms.

    A new batch norm is nearly the identity, and would hide most mistakes made with it.
    """
    with torch.no_grad():
        if norm.running_mean is not None and norm.running_var is not None:
            norm.running_mean.normal_(std=0.5)
            norm.running_var.uniform_(0.5, 2.0)
        if norm.affine:
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(std=0.5)
    return norm


class SmallCNN(nn.Module):
    """Twice convolution, batch norm and SiLU; then pooling and a linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, padding=1)
        self.bn1 = as_if_trained(nn.BatchNorm2d(8))
        self.conv2 = nn.Conv2d(8, 8, 3, padding=1)
        self.bn2 = as_if_trained(nn.BatchNorm2d(8))
        self.head = nn.Linear(8, 10)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1(x))
        y = y * torch.sigmoid(y)
        y = self.bn2(self.conv2(y))
        y = y * torch.sigmoid(y)
        return self.head(F.adaptive_avg_pool2d(y, 1).flatten(1))


class GatedBlock(nn.Module):
    """The feed-forward half of a Llama-style layer: RMSNorm, a SwiGLU network and a residual."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.gate = nn.Linear(width, 4 * width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * self.scale
        return x + self.down(F.silu(self.gate(h)) * self.up(h))
