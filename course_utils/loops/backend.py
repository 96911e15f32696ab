"""The backend of an assembled compiler: the course's driver, with a student's answers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.compiler.driver import Compiler
from course_utils.compiler.notices import say_once
from course_utils.compiler.packing import pack_weights
from course_utils.compiler.replay import replayer
from course_utils.graphs import calls, example_value, is_pointwise
from course_utils.graphs.capture import Partitioner
from course_utils.graphs.passes import Pass, Phase, named
from course_utils.loops.libraries import again_if_damaged
from course_utils.loops.operators import decompositions
from course_utils.torch_private import default_partition


def through_autograd(
    gm: GraphModule,
    example_inputs: list[Any],
    partitioner: Partitioner = default_partition,
    inference_passes: Sequence[Pass] = (),
    code_generator: Pass | None = None,
    graph_passes: Sequence[Pass] = (),
    freezing: bool = False,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo or from lab 20's tracer, once for each size that it meets.

    With `freezing`, the parameters become constants, and large ones are packed.
    """
    passes = [
        *(named(run, Phase.CAPTURED) for run in graph_passes),
        *(named(run, Phase.LOWERED, changes_shapes=True) for run in inference_passes),
        named(pack_weights, Phase.FROZEN),
    ]
    if code_generator:
        passes += [
            named(run, Phase.FINAL) for run in (again_if_damaged(code_generator), _say_what_is_left)
        ]
    return Compiler(passes, replayer, decompositions, partitioner, freezing)(gm, example_inputs)


def _say_what_is_left(gm: GraphModule) -> int:
    values = (example_value(node) for node in calls(gm) if is_pointwise(node))
    kinds = {(value.dtype, value.device.type) for value in values if value.is_floating_point()}
    for dtype, device in kinds - {(torch.float32, "cpu")}:
        say_once(
            f"Lab 21's kernels are for float32 on the CPU, so {dtype} on {device} is left to ATen."
        )
    return 0
