"""Get graphs in hand, outside a backend: Dynamo's, and aot_autograd's of a training step."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.torch_private import (
    aot_autograd,
    default_partition,
    fresh_compiler,
    make_boxed_func,
)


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


class Tracker:
    """A backend that runs graphs as they are. `served` has the number of the graph at each run."""

    def __init__(self) -> None:
        self.graphs: list[GraphModule] = []
        self.served: list[int] = []

    def __call__(self, gm: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        gm.register_forward_pre_hook(lambda *_: self.served.append(self.graphs.index(gm)))
        self.graphs.append(gm)
        return gm


@dataclass(frozen=True)
class Partition:
    """One joint graph and its two halves."""

    joint: GraphModule
    forward: GraphModule
    backward: GraphModule
    results: int  # the forward graph's outputs after this many are saved for backward
    state: list[int]  # the positions of the forward graph's inputs that are parameters or buffers


Partitioner = Callable[..., tuple[GraphModule, GraphModule]]


def partitions(
    program: Callable[..., Any],
    *args: Any,
    partitioner: Partitioner = default_partition,
    dynamic: bool = False,
) -> list[Partition]:
    """Run a copy of `program(*args)` forwards, and return a partition for each of its graphs."""
    found: list[Partition] = []
    program, args = copy.deepcopy((program, args))
    with fresh_compiler(), torch.random.fork_rng(devices=[]):
        torch.compile(program, backend=partitioning_backend(partitioner, found), dynamic=dynamic)(
            *args
        )
    return found


def partitioning_backend(partitioner: Partitioner, found: list[Partition]) -> Callable[..., Any]:
    """A backend that runs both halves as they are, and adds each partition to `found`."""

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
        # Copying a joint graph trips a deprecation inside torch, which no user can act on.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            whole = GraphModule(joint, copy.deepcopy(joint.graph))  # constants stay real
        forward, backward = partitioner(joint, inputs, **options)
        results, state = options["num_fwd_outputs"], options["static_lifetime_input_indices"]
        found.append(Partition(whole, forward, backward, results, list(state or [])))
        return forward, backward

    return aot_autograd(fw_compiler=lambda gm, _: make_boxed_func(gm), partition_fn=partition)
