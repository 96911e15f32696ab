"""Hugging Face's architectures with random weights, each with an input, for the benchmarks."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn

SMOLLM2 = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
}


class FirstResult(nn.Module):
    """The logits, or else the last hidden state."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def _text(model: Any, length: int) -> tuple[nn.Module, Tensor]:
    return FirstResult(model), torch.randint(1000, (1, length))


def _vision(config: Any, batch: int = 1) -> tuple[nn.Module, Tensor]:
    model = hf.AutoModelForImageClassification.from_config(config)
    return FirstResult(model), torch.randn(batch, 3, 224, 224)


def _encoder(width: int, heads: int, layers: int = 6) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"num_attention_heads": heads, "num_hidden_layers": layers}


Make = Callable[[], tuple[nn.Module, Tensor]]

MODELS: dict[str, Make] = {
    "BERT": lambda: _text(hf.BertModel(hf.BertConfig(**_encoder(384, 12)), False), 32),
    "GPT-2": lambda: _text(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6, use_cache=False)), 128),
    "ViT": lambda: _vision(hf.ViTConfig(**_encoder(192, 3))),
    "ResNet-18": lambda: _vision(
        hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    ),
    "ConvNeXt": lambda: _vision(hf.ConvNextConfig(hidden_sizes=[48, 96, 192, 384], depths=[2] * 4)),
    "SmolLM2": lambda: _text(
        hf.LlamaForCausalLM(
            hf.LlamaConfig(**SMOLLM2, num_hidden_layers=6, use_cache=False)
        ).bfloat16(),
        32,
    ),
}
OTHERS: dict[str, Make] = {
    "MobileNetV2": lambda: _vision(hf.MobileNetV2Config()),
    "ResNet-50": lambda: _vision(hf.ResNetConfig()),
    "Swin": lambda: _vision(hf.SwinConfig(embed_dim=48, depths=[2] * 4)),
    "T5": lambda: _text(hf.T5EncoderModel(hf.T5Config(num_layers=4)), 64),
    "BERT-512": lambda: _text(hf.BertModel(hf.BertConfig(**_encoder(768, 12, 2)), False), 512),
}
