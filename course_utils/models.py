"""The models that the labs compile."""

import math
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


class TinyTransformer(nn.Module):
    """A small GPT-2, with its attention and its GELU written out as the original has them."""

    def __init__(self, width: int = 64, layers: int = 2, vocabulary: int = 256) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(256, width)
        self.blocks = nn.Sequential()
        for _ in range(layers):
            self.blocks.extend([CausalAttention(width), GeluBlock(width)])
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.norm(self.blocks(x)))


class GeluBlock(nn.Module):
    """The feed-forward half of a layer: LayerNorm, a GELU network, and a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        h = self.up(self.norm(x))
        h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        return x + self.down(h)


class CausalAttention(nn.Module):
    """The attention half of a layer: LayerNorm, heads of 32 channels, and a residual."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        q, k, v = (
            self.qkv(self.norm(x)).view(batch, length, 3, -1, 32).permute(2, 0, 3, 1, 4).unbind()
        )
        positions = torch.arange(length, device=x.device)
        scores = (q @ k.mT / 32**0.5).masked_fill(positions > positions[:, None], -torch.inf)
        mixed = scores.softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).reshape(x.shape))
