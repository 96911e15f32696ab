"""Tensor parallelism: the part of a decoder that one rank holds."""

import copy

from torch import Tensor, nn

from course_utils.serving.collectives import all_reduce
from course_utils.serving.decoder import Decoder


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
