"""Given to lab 23: a Llama that takes tokens as rows, and a stand-in for a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from course_utils.timing import reading_speed
from course_utils.torch_private import TorchDispatchMode, storage_id, tree_leaves

Attend = Callable[..., Tensor]  # the exercise `cached_attention`


@dataclass(frozen=True)
class Sizes:
    layers: int = 4
    width: int = 32
    hidden: int = 48
    heads: int = 4
    key_heads: int = 2
    vocabulary: int = 64
    sequences: int = 1  # that the cache has room for
    capacity: int = 64  # in tokens, for each
    eps: float = 1e-5
    rotary_base: float = 10_000


class Cache(nn.Module):
    """One layer's `keys` and `values`, each of shape (sequences, capacity, heads, head size)."""

    keys: Tensor
    values: Tensor

    def __init__(self, *shape: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(shape, dtype=dtype))
        self.register_buffer("values", torch.zeros(shape, dtype=dtype))


class Llama(nn.Module):
    """`llama(tokens, sequences, positions)` takes three vectors, and gives logits for each row."""

    speeds: Tensor

    def __init__(self, attend: Attend, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(_Layer(attend, sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, sizes.eps)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)
        shares = torch.arange(0, 1, 2 * sizes.heads / sizes.width)
        self.register_buffer("speeds", (sizes.rotary_base**-shares).repeat(2))
        self.requires_grad_(False)

    def forward(self, tokens: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
        x, angles = self.embedding(tokens), positions.view(-1, 1, 1) * self.speeds
        cos, sin = angles.cos(), angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin, sequences, positions)
        return self.head(self.norm(x))


class _Layer(nn.Module):
    def __init__(self, attend: Attend, sizes: Sizes) -> None:
        super().__init__()
        width, linear = sizes.width, partial(nn.Linear, bias=False)
        self.attend, self.head_size = attend, width // sizes.heads
        self.cache = Cache(sizes.sequences, sizes.capacity, sizes.key_heads, self.head_size)
        # In the order in which transformers has them.
        self.q = linear(width, width)
        self.k, self.v = (linear(width, sizes.key_heads * self.head_size) for _ in range(2))
        self.out = linear(width, width)
        self.gate, self.up = (linear(width, sizes.hidden) for _ in range(2))
        self.down = linear(sizes.hidden, width)
        self.first_norm, self.second_norm = (nn.RMSNorm(width, sizes.eps) for _ in range(2))

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, sequences: Tensor, positions: Tensor
    ) -> Tensor:
        normed, heads = self.first_norm(x), (x.shape[0], -1, self.head_size)
        q = _rotate(self.q(normed).view(heads), cos, sin)
        k = _rotate(self.k(normed).view(heads), cos, sin)
        mixed = self.attend(q, k, self.v(normed).view(heads), self.cache, sequences, positions)
        x = x + self.out(mixed.flatten(1))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def with_weights_of(theirs: Any, attend: Attend) -> Llama:
    """Our Llama, on the very parameters of a `LlamaForCausalLM` from transformers."""
    config = theirs.config
    sizes = Sizes(
        *(config.num_hidden_layers, config.hidden_size, config.intermediate_size),
        *(config.num_attention_heads, config.num_key_value_heads, config.vocab_size),
        eps=config.rms_norm_eps,
        rotary_base=config.rope_parameters["rope_theta"],
    )
    ours = Llama(attend, sizes)
    weights = (weight for _, weight in theirs.named_parameters(remove_duplicate=False))
    state = dict(zip(dict(ours.named_parameters()), weights, strict=True))
    ours.load_state_dict(state, strict=False, assign=True)
    return ours


@torch.no_grad()
def generate(step: Callable[..., Tensor], prompt: Sequence[int], length: int) -> list[int]:
    """The prompt and the likeliest tokens after it, in `length - 1` steps of one row each."""
    tokens = list(prompt)
    for position in range(length - 1):
        logits = step(*(torch.tensor([number]) for number in (tokens[position], 0, position)))
        if position + 1 == len(tokens):
            tokens.append(int(logits.argmax()))
    return tokens


def time_to_read(model: nn.Module) -> float:
    """The seconds that it takes to read a copy of all the weights."""
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    return weights.nbytes / reading_speed(weights)


class Recording:
    """The operators that one call of `function(*inputs)` ran, and the memory that each used.

    Making it runs the function once. `replay()` takes no arguments and runs none of its Python: it
    reads whatever is in `inputs` by then, repeats any writes, and overwrites `result`.
    """

    def __init__(self, function: Callable[..., Tensor], *inputs: Tensor) -> None:
        self.inputs = inputs
        with torch.no_grad(), _Recorder() as recorder:
            self.result = function(*inputs)
        self.launches = recorder.launches

    @torch.no_grad()
    def replay(self) -> None:
        for launch, place in self.launches:
            result = launch()
            if isinstance(place, Tensor):
                place.copy_(result)
            elif place:
                for old, new in zip(place, result, strict=True):
                    if old is not None:
                        old.copy_(new)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches: list[tuple[Callable[[], Any], Any]] = []  # each with its new results

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError("Python may not read a tensor here, since a replay runs no Python.")
        launch = partial(func, *args, **(kwargs or {}))
        results = launch()
        if not func.is_view:  # a view is only an address, and that will not change
            is_new = _storages(results).isdisjoint(_storages((args, kwargs)))
            self.launches.append((launch, results if is_new else None))
        return results


def _storages(nest: Any) -> set[int]:
    return {storage_id(value) for value in tree_leaves(nest) if isinstance(value, Tensor)}
