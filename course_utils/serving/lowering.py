"""Lowered graphs in hand, and a backend around a student's function, for labs 10 to 15."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.compiler.guards import Backend, unless_aliased
from course_utils.compiler.lowering import InferenceCompiler, lower_with
from course_utils.graphs.capture import first_graph, stop_at
from course_utils.torch_private import make_boxed_func


def inference_backend(
    compiler: InferenceCompiler, freezing: bool = False, buffers: bool = True
) -> Backend:
    """A `torch.compile` backend around `compiler`. Graphs that need gradients run as they are.

    With `freezing`, the parameters can be frozen, and unless `buffers` is false, the buffers too.
    """
    backend = partial(lower_with, compiler, freezing=freezing, buffers=buffers)
    return partial(unless_aliased, backend)


def lower(
    program: Callable[..., Any], *args: Any, frozen: bool = False
) -> tuple[GraphModule, list[Any]]:
    """The lowered graph of `program(*args)`, and the graph's inputs. Nothing is run."""

    def compiler(gm: GraphModule, freeze_weights: Callable[[], list[int]]) -> Any:
        kept = freeze_weights()
        return make_boxed_func(lambda *inputs: stop_at(gm)(*(inputs[index] for index in kept)))

    backend = partial(lower_with, compiler, freezing=frozen, buffers=True)
    with torch.no_grad():
        return first_graph(program, args, backend)


def lower_and_watch_freezing(
    program: Callable[..., Any], *args: Any
) -> tuple[GraphModule, list[int]]:
    """The lowered graph just before it is frozen, and the inputs that freezing then keeps.

    The parameters and buffers are its first inputs.
    """
    kept: list[int] = []

    def compiler(gm: GraphModule, freeze_weights: Callable[[], list[int]]) -> Any:
        before = GraphModule(gm, copy.deepcopy(gm.graph))
        kept.extend(freeze_weights())
        return make_boxed_func(stop_at(before))

    backend = partial(lower_with, compiler, freezing=True, buffers=True)
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        return first_graph(program, args, backend)[0], kept
