"""A small Llama-style decoder for inference, dense or with experts, whole or sharded by rank."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from course_utils.serving import kernels
from course_utils.serving.collectives import all_reduce
from course_utils.serving.experts import combine, dispatch


@dataclass(frozen=True)
class Design:
    """The sizes and variants of a `Decoder`."""

    width: int = 32
    hidden: int = 48  # the width inside a feed-forward network
    heads: int = 4
    layers: int = 2
    vocabulary: int = 60
    batch: int = 1  # the sequences that the cache holds
    capacity: int = 16  # the positions that it holds for each
    experts: int = 0
    quantized: bool = False  # Q, K and V come from int8 weights and activations
    # Lab 10's passes bring about these two. Later labs start from them.
    flat: bool = False  # no views of the tokens as sequences, except inside attention
    fused: bool = False  # the norms and SwiGLU are single ops


class Decoder(nn.Module):
    """`decoder(tokens, positions)` gives one row of logits for each token, and fills the cache."""

    def __init__(self, design: Design | None = None) -> None:
        super().__init__()
        self.design = design = design or Design()
        self.embedding: nn.Module = nn.Embedding(design.vocabulary, design.width)
        self.layers = nn.ModuleList(Layer(design) for _ in range(design.layers))
        self.norm = Norm(design)
        self.head = nn.Linear(design.width, design.vocabulary, bias=False)
        self.requires_grad_(False)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        # Between blocks, the tokens of all the sequences are the rows of one matrix.
        x, residual = self.embedding(tokens.flatten()), None
        for layer in self.layers:
            x, residual = layer(x, residual, positions)
        return self.head(self.norm(x, residual, x.shape)[0])

    def extra_repr(self) -> str:
        usual = asdict(Design())
        return ", ".join(f"{k}={v}" for k, v in asdict(self.design).items() if v != usual[k])

    def prompt(self, length: int = 6, start: int = 0) -> tuple[Tensor, Tensor]:
        """Random tokens and their positions."""
        tokens = torch.randint(self.design.vocabulary, (self.design.batch, length))
        return tokens, torch.arange(start, start + length)


class Layer(nn.Module):
    """Each block's result is added to the residual by the norm that follows it."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, self.sharded = design, False
        self.attention_norm, self.attention = Norm(design), Attention(design)
        self.ffn_norm = Norm(design)
        self.ffn = Mixture(design) if design.experts else FeedForward(design)

    def forward(self, x: Tensor, residual: Tensor | None, positions: Tensor) -> tuple[Tensor, ...]:
        rows = x.shape
        sequences = rows if self.design.flat else (self.design.batch, len(positions), rows[1])
        x, residual = self.attention_norm(x, residual, sequences)
        x = self._join(self.attention(x, positions))
        x, residual = self.ffn_norm(x, residual, rows if self.design.experts else sequences)
        return self.ffn(x) if self.design.experts else self._join(self.ffn(x)), residual

    def _join(self, x: Tensor) -> Tensor:
        return all_reduce(x.flatten(0, -2)) if self.sharded else x.flatten(0, -2)


class Norm(nn.Module):
    """RMSNorm of `x + residual`. It also returns that sum, which is the next residual."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.fused, self.eps = design.fused, 1e-5
        self.weight = nn.Parameter(torch.rand(design.width) + 0.5)

    def forward(
        self, x: Tensor, residual: Tensor | None, shape: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        if self.fused and residual is None:
            return _view(kernels.rms_norm(x, self.weight, self.eps), shape), x
        if self.fused:
            normed, x = kernels.add_rms_norm(x, residual, self.weight, self.eps)
            return _view(normed, shape), x
        x = x if residual is None else x + residual
        unit = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
        return _view(unit, shape) * self.weight, x


class Attention(nn.Module):
    """Causal attention with rotary positions, over a cache of keys and values."""

    keys: Tensor
    values: Tensor

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design, self.size = design, design.width // design.heads
        self.q, self.k, self.v, self.out = (_linear(design.width, design.width) for _ in range(4))
        if design.quantized:
            self.q, self.v = Int8Linear(self.q), Int8Linear(self.v)
            self.k = Int8Linear(self.k, by_columns=True)
        cache = torch.zeros(design.batch, design.heads, design.capacity, self.size)
        self.register_buffer("keys", cache)
        self.register_buffer("values", cache.clone())

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        heads = self.design.batch, len(positions), -1, self.size
        q, k, v = (layer(x).reshape(heads).transpose(1, 2) for layer in (self.q, self.k, self.v))
        slots = torch.arange(self.design.capacity)
        speeds = 10_000 ** -torch.arange(0, 1, 2 / self.size, dtype=x.dtype)
        angles = (slots[:, None] * speeds).repeat(1, 2)
        cos, sin = angles.cos()[positions], angles.sin()[positions]
        kernels.write_cache(self.keys, _rotate(k, cos, sin), positions)
        kernels.write_cache(self.values, v, positions)
        seen = slots <= positions[:, None]
        mixed = F.scaled_dot_product_attention(_rotate(q, cos, sin), self.keys, self.values, seen)
        return self.out(mixed.transpose(1, 2).reshape(*x.shape[:-1], -1))


class FeedForward(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        self.fused = design.fused
        self.gate, self.up = (_linear(design.width, design.hidden) for _ in range(2))
        self.down = _linear(design.hidden, design.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(_swiglu(self.gate(x), self.up(x), self.fused))


class Mixture(nn.Module):
    """A router sends each token to two of the experts, which are small feed-forward networks."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        self.design = design
        self.router = _linear(design.width, design.experts)
        self.gate_up = _matrices(design.experts, design.width, 2 * design.hidden)
        self.down = _matrices(design.experts, design.hidden, design.width)

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(2)
        rows, order, counts = dispatch(x, chosen, self.design.experts)
        return combine(self.run_experts(rows, counts), order, scores.softmax(-1))

    def run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        results, half = [], self.design.hidden
        for expert, piece in enumerate(rows.split(counts.tolist())):
            both = piece @ self.gate_up[expert]
            gated = _swiglu(both[:, :half], both[:, half:], self.design.fused)
            results.append(gated @ self.down[expert])
        return torch.cat(results)


class Int8Linear(nn.Module):
    """A linear layer as quantisation tools leave it: in floating point, between conversions.

    With `by_columns` it computes the transpose of its result, with one column for each token.
    """

    def __init__(self, linear: nn.Module, by_columns: bool = False) -> None:
        super().__init__()
        self.by_columns, self.scale, self.weight_scale = by_columns, 1 / 24, 1 / 512
        weight = linear.get_parameter("weight").detach()
        self.weight = nn.Parameter(kernels.quantize(weight, self.weight_scale, 0), False)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        q = kernels.quantize(rows.t() if self.by_columns else rows, self.scale, 0)
        rounded = kernels.dequantize(q, self.scale, 0, x.dtype)
        stored = self.weight if self.by_columns else self.weight.t()
        weight = kernels.dequantize(stored, self.weight_scale, 0, x.dtype)
        return (weight @ rounded).t() if self.by_columns else rounded @ weight


def shard(decoder: Decoder, rank: int, ranks: int) -> Decoder:
    """A copy with this rank's heads, hidden units and embeddings. The rest is on every rank."""
    design = decoder.design
    if design.quantized or any(n % ranks for n in (design.heads, design.hidden, design.vocabulary)):
        raise ValueError(f"{design} cannot be shared among {ranks} ranks.")

    def keep_part(module: nn.Module, name: str, dim: int) -> None:
        whole = getattr(module, name)
        whole.data = whole.chunk(ranks, dim)[rank].clone()

    part = copy.deepcopy(decoder)
    keep_part(part.embedding, "weight", dim=0)
    part.embedding = PartOfEmbedding(part.embedding.get_parameter("weight"), rank)
    for layer in part.layers:
        layer.sharded = True  # type: ignore[assignment]
        for name, module in layer.named_modules():
            if name in ("attention.q", "attention.k", "attention.v", "ffn.gate", "ffn.up"):
                keep_part(module, "weight", dim=0)
            elif name in ("attention.out", "ffn.down") and isinstance(module, nn.Linear):
                keep_part(module, "weight", dim=1)
            elif name == "attention":
                keep_part(module, "keys", dim=1)
                keep_part(module, "values", dim=1)
    return part


class PartOfEmbedding(nn.Module):
    """One rank's run of the vocabulary. For any other token it contributes zeros."""

    def __init__(self, weight: nn.Parameter, rank: int) -> None:
        super().__init__()
        self.weight, self.first = weight, rank * len(weight)

    def forward(self, tokens: Tensor) -> Tensor:
        wanted = tokens - self.first
        held = wanted.clamp(0, len(self.weight) - 1)
        return all_reduce(self.weight[held] * (held == wanted)[:, None])


def _linear(inputs: int, outputs: int) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False)


def _matrices(count: int, rows: int, columns: int) -> nn.ParameterList:
    return nn.ParameterList(torch.randn(rows, columns) / rows**0.5 for _ in range(count))


def _view(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape == shape else x.view(shape)


def _swiglu(gate: Tensor, up: Tensor, fused: bool) -> Tensor:
    return kernels.swiglu(gate, up) if fused else F.silu(gate) * up


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin
