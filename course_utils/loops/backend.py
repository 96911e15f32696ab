"""The backend of an assembled compiler: the course's driver, with a student's answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.compiler.driver import Compiler, Runner
from course_utils.compiler.lowering import Decompositions
from course_utils.compiler.notices import say_once
from course_utils.compiler.packing import pack_weights
from course_utils.compiler.replay import replayer
from course_utils.graphs import calls, example_value, is_pointwise
from course_utils.graphs.capture import Partitioner
from course_utils.graphs.passes import NamedPass, Pass, Phase, named
from course_utils.loops.libraries import again_if_damaged
from course_utils.loops.operators import decompositions
from course_utils.torch_private import default_partition


@dataclass(frozen=True)
class Target:
    """The last stages of a compiler, and how they want their graph."""

    passes: Sequence[NamedPass]
    runner: Runner
    decompositions: Decompositions
    takes_symbolic_sizes: Callable[[GraphModule], bool] = lambda captured: False


def through_autograd(
    gm: GraphModule,
    example_inputs: list[Any],
    partitioner: Partitioner = default_partition,
    inference_passes: Sequence[Pass] = (),
    code_generator: Pass | Target | None = None,
    graph_passes: Sequence[Pass] = (),
    freezing: bool = False,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo or from lab 20's tracer.

    The code generator is lab 21's pass, or lab 22's `full_generator`. With `freezing`, the
    parameters become constants, and large ones are packed.
    """
    target = code_generator if isinstance(code_generator, Target) else _around(code_generator)
    passes = [
        *(named(run, Phase.CAPTURED) for run in graph_passes),
        *(named(run, Phase.LOWERED, changes_shapes=True) for run in inference_passes),
        *target.passes,
    ]
    settings = target.decompositions, partitioner, freezing, target.takes_symbolic_sizes
    return Compiler(passes, target.runner, *settings)(gm, example_inputs)


def _around(generate: Pass | None) -> Target:
    """Lab 21's kernels have fixed sizes, and stand between the library's products."""
    passes = [named(pack_weights, Phase.FROZEN)]
    if generate:

        @wraps(generate)
        def generate_and_tell(gm: GraphModule) -> int:
            count = again_if_damaged(generate)(gm)
            _say_what_is_left(gm)
            return count

        passes.append(named(generate_and_tell, Phase.FINAL))
    return Target(passes, replayer, decompositions)


def _say_what_is_left(gm: GraphModule) -> None:
    values = (example_value(node) for node in calls(gm) if is_pointwise(node))
    kinds = {(value.dtype, value.device.type) for value in values if value.is_floating_point()}
    for dtype, device in kinds - {(torch.float32, "cpu")}:
        say_once(
            f"Lab 21's kernels are for float32 on the CPU, so {dtype} on {device} is left to ATen."
        )
