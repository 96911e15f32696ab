"""This code generator as the last stages of a student's compiler."""

from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule

from course_utils.codegen.decompositions import decompositions
from course_utils.codegen.parts import Parts
from course_utils.codegen.stretches import generate_kernels
from course_utils.codegen.writes import write_in_place
from course_utils.graphs import example_value
from course_utils.graphs.passes import Phase, named
from course_utils.loops.backend import Target


def full_generator(parts: Parts) -> Target:
    passes = write_in_place, partial(generate_kernels, parts=parts)
    final = [named(run, Phase.FINAL) for run in passes]
    return Target(final, lambda gm: gm.forward, decompositions, suits_kernels)


def suits_kernels(gm: GraphModule) -> bool:
    """By what it is given. On the way, a table of angles may be worked out in float64."""
    given = (example_value(n) for n in gm.graph.nodes if n.op in ("placeholder", "get_attr"))
    # Dynamo passes a float that has changed as a tensor with no dimensions.
    tensors = (value for value in given if isinstance(value, Tensor) and value.dim())
    return all(tensor.is_cpu and tensor.dtype != torch.float64 for tensor in tensors)
