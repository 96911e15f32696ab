"""The plumbing between a captured graph and a code generator: aot_autograd, without Dynamo."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from course_utils.graphs import Pass, calls, propagate, storage_id, writes_to_inputs
from course_utils.graphs.capture import Partitioner
from course_utils.loops.operators import decompositions
from course_utils.serving.layouts import (
    note_layouts,
    output_layouts,
    reads_raw_memory,
    restore_layouts,
    restoring_outputs,
)
from course_utils.serving.lowering import fix_sizes, normalise
from course_utils.torch_private import aot_module_simplified, default_partition, make_boxed_func
from course_utils.torch_private.inductor import with_real_tensors


def through_autograd(
    gm: GraphModule,
    example_inputs: list[Any],
    partitioner: Partitioner = default_partition,
    inference_passes: Sequence[Pass] = (),
    code_generator: Pass | None = None,
) -> Callable[..., Any]:
    """Compile a graph from Dynamo or from lab 20's tracer, for these sizes only.

    If gradients are needed, the partitioner cuts the work in two, and each half is given to the
    code generator. If not, the one graph goes through the passes first.
    """
    fix_sizes(example_inputs)
    # Removing the writes assumes that no inputs share memory, which lab 20 does not guard.
    writes = writes_to_inputs(gm)
    if writes and _share_memory(example_inputs):
        return gm

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
        if options.get("static_lifetime_input_indices") is None:  # Dynamo would have named them
            places = [
                i for i, value in enumerate(example_inputs) if isinstance(value, nn.Parameter)
            ]
            options["static_lifetime_input_indices"] = places
        return partitioner(joint, inputs, **options)

    options: dict[str, Any] = {
        "fw_compiler": partial(_compile, (), code_generator),
        "inference_compiler": partial(_compile, inference_passes, code_generator),
        "partition_fn": partition,
        "decompositions": decompositions(),
    }
    compiled = aot_module_simplified(gm, example_inputs, **options)
    if not writes:
        return compiled
    return lambda *inputs: gm(*inputs) if _share_memory(inputs) else compiled(*inputs)


def _compile(passes: Sequence[Pass], generator: Pass | None, gm: GraphModule, _: Any) -> Any:
    with with_real_tensors():
        layouts = []
        if passes and not any(map(reads_raw_memory, calls(gm))):
            normalise(gm)
            layouts = output_layouts(gm)
            note_layouts(gm)
            for a_pass in passes:
                a_pass(gm)
                propagate(gm)
            restore_layouts(gm)
        if generator:
            generator(gm)
        gm.recompile()
        return restoring_outputs(layouts, make_boxed_func(gm.forward), gm)


def _share_memory(inputs: Sequence[Any]) -> bool:
    storages = [storage_id(value) for value in inputs if isinstance(value, Tensor)]
    return len(set(storages)) < len(storages)
