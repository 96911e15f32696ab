"""The backend of an assembled compiler: the course's driver, with a student's answers."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from course_utils.compiler.driver import Compiler
from course_utils.compiler.packing import pack_weights
from course_utils.compiler.replay import replayer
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
        *([named(again_if_damaged(code_generator), Phase.FINAL)] if code_generator else []),
    ]
    return Compiler(passes, replayer, decompositions, partitioner, freezing)(gm, example_inputs)
