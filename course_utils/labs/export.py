"""Lab 19: the models that it exports, and a small cache of compiled graphs."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

Key = Callable[[GraphModule, list[Any]], str]


class Scorer(nn.Module):
    """It has each kind of state that a module can have."""

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout()
        self.seen = nn.Buffer(torch.zeros(()))
        self.scale = nn.Buffer(torch.full((4,), 2.0), persistent=False)
        self.offset = torch.arange(4.0)

    def forward(self, x: Tensor) -> Tensor:
        self.seen.add_(1)
        return self.dropout(nn.functional.gelu(self.linear(x)) * self.scale + self.offset)


class PairedTokens(nn.Module):
    """Adds each token's position, applies a mask, and joins neighbouring tokens in pairs."""

    def __init__(self, positions: int) -> None:
        super().__init__()
        self.positions = nn.Parameter(torch.randn(positions, 4))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        batch, length, width = tokens.shape
        tokens = (tokens + self.positions[:length]) * mask[..., None]
        return tokens.reshape(batch, -1, 2, width).sum(2)


@contextmanager
def quiet_export() -> Iterator[None]:
    """Before it raises an error, export may print the whole graph so far, and log the error too."""
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


class CachingBackend:
    """It compiles a graph by tracing it down to ATen's operators, unless it has seen its key."""

    def __init__(self, key: Key) -> None:
        self.key, self.hits = key, 0
        self.cache: dict[str, GraphModule] = {}

    def __call__(self, gm: GraphModule, inputs: list[Any]) -> GraphModule:
        key = self.key(gm, inputs)
        if key in self.cache:
            self.hits += 1
        else:
            self.cache[key] = make_fx(gm)(*inputs)
        return self.cache[key]


def code_as_key(gm: GraphModule, inputs: list[Any]) -> str:
    return gm.code


def after_a_restart(backend: CachingBackend, program: Callable[..., Any], *args: Any) -> Any:
    """Run the program as a new process would: Dynamo has forgotten all, and the cache has not."""
    torch.compiler.reset()
    return torch.compile(program, backend=backend, fullgraph=True, dynamic=False)(*args)
