"""Get a Dynamo graph in hand, outside a backend."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.torch_private import fresh_compiler


class _Captured(Exception):
    """Carries the graph and its inputs out of the compiled function before anything runs."""


def stop_at(gm: GraphModule) -> Callable[..., Any]:
    """For a backend under `first_graph` to return in place of compiled code."""

    def stop(*inputs: Any) -> None:
        raise _Captured(gm, list(inputs))

    return stop


def capture(
    program: Callable[..., Any], *args: Any, dynamic: bool = False
) -> tuple[GraphModule, list[Any]]:
    """Return the one graph that Dynamo makes of `program(*args)`, and the graph's inputs.

    The graph is not run, so nothing is written or drawn. A graph break is an error.
    """
    return first_graph(program, args, lambda gm, _: stop_at(gm), dynamic)


def first_graph(
    program: Callable[..., Any], args: Sequence[Any], backend: Any, dynamic: bool = False
) -> tuple[GraphModule, list[Any]]:
    """Compile and call the program up to a `stop_at`. Return that graph and its inputs."""
    try:
        with fresh_compiler():
            torch.compile(program, backend=backend, fullgraph=True, dynamic=dynamic)(*args)
    except _Captured as captured:
        gm, inputs = captured.args
        # Dynamo's own module class recompiles on demand, which would hide a missing recompile().
        return GraphModule(gm, gm.graph), inputs
    raise ValueError("Dynamo made no graph: the program runs no tensor operation.")
