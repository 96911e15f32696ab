"""ResNet-50 and SmolLM2 from transformers, and small models of the same architectures."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from course_utils.graphs.behaviour import mismatch
from course_utils.headless import is_headless

RESNET, SMOLLM = "microsoft/resnet-50", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
TOKENS = 32


class Logits(nn.Module):
    """A model from transformers that returns its logits alone."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval().requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


@dataclass(frozen=True)
class Example:
    """A model with an input for it. `describe` puts class numbers or tokens into words."""

    name: str
    model: nn.Module
    input: Tensor
    describe: Callable[[list[int]], str] = str
    prompt_length: int = 5


def small_resnet(depths: tuple[int, ...] = (1, 2), layer_type: str = "bottleneck") -> Logits:
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = [16 * 2**stage for stage in range(len(depths))]
    shape = {"embedding_size": 8, "hidden_sizes": sizes, "depths": list(depths)}
    model = ResNetForImageClassification(ResNetConfig(**shape, layer_type=layer_type, num_labels=9))
    for norm in (part for part in model.modules() if isinstance(part, nn.BatchNorm2d)):
        for values in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
            assert values is not None
            nn.init.uniform_(values, 0.5, 1.5)  # a new batch norm does next to nothing
    return Logits(model)


def small_llama(layers: int = 2, dtype: torch.dtype = torch.float32) -> Logits:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    settings = {"num_hidden_layers": layers, "initializer_range": 0.1, "use_cache": False}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **heads, **settings))
    for weight in (weight for weight in model.parameters() if weight.dim() == 1):
        nn.init.uniform_(weight, 0.5, 1.5)
    return Logits(model.to(dtype))


def load_resnet() -> Example:
    """ResNet-50 (100 MB, fetched once), or the small one if that cannot be had."""
    from transformers import ResNetForImageClassification

    def pretrained() -> Example:
        model = ResNetForImageClassification.from_pretrained(RESNET)
        label = model.config.id2label
        # Smooth blotches, since a network is less sure of anything in white noise.
        image = F.interpolate(_seeded(), size=224, mode="bicubic")
        return Example("ResNet-50", Logits(model), image, lambda ids: _listed(label, ids))

    small = Example("a small ResNet", small_resnet(), _seeded())
    return _or_else(pretrained, small, RESNET)


def load_llama() -> Example:
    """SmolLM2-135M in float32 (270 MB, fetched once), or the small one if that cannot be had."""
    from transformers import AutoTokenizer, LlamaForCausalLM

    def pretrained() -> Example:
        tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
        model = LlamaForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, use_cache=False)
        prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
        tokens = F.pad(prompt, (0, TOKENS - prompt.shape[1]))
        return Example("SmolLM2-135M", Logits(model), tokens, tokenizer.decode, prompt.shape[1])

    small = Example("a small Llama", small_llama(), torch.arange(TOKENS)[None])
    return _or_else(pretrained, small, SMOLLM)


def disagreement(expected: Tensor, result: Tensor) -> str | None:
    """How two models' results differ, or None. A deep network magnifies rounding, so they may be
    apart by a thousandth of the largest value.
    """
    return mismatch(expected, result, tolerance=1e-3)


@torch.no_grad()
def top_classes(run: Callable[[Tensor], Tensor], example: Example) -> list[int]:
    """The five likeliest, best first."""
    return run(example.input)[0].topk(5).indices.tolist()


@torch.no_grad()
def greedy_tokens(run: Callable[[Tensor], Tensor], example: Example, count: int = 12) -> list[int]:
    """The prompt and the likeliest tokens after it. No token sees the padding to its right, so
    every step can use the same shape, and the same graph.
    """
    tokens, end = example.input.clone(), example.prompt_length + count
    for position in range(example.prompt_length, end):
        tokens[0, position] = run(tokens)[0, position - 1].argmax()
    return tokens[0, :end].tolist()


def _or_else(pretrained: Callable[[], Example], small: Example, name: str) -> Example:
    from transformers.utils import logging

    if is_headless():
        return small
    logging.disable_progress_bar()
    try:
        return pretrained()
    except Exception as error:  # each layer of the download has errors of its own
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:120]
        print(f"{name} could not be loaded ({reason}).\nUsing {small.name} with random weights.")
        return small


def _seeded() -> Tensor:
    return torch.randn(1, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def _listed(label: dict[int, Any], ids: list[int]) -> str:
    return ", ".join(label[index].partition(",")[0] for index in ids)
