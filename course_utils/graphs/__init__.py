"""Tools for capturing, reading and comparing FX graphs."""

from course_utils.graphs.behaviour import compare, largest_difference
from course_utils.graphs.calls import arguments, calls, count_ops, op_name, spelling
from course_utils.graphs.capture import capture
from course_utils.graphs.effects import (
    communicates,
    draws_random,
    has_effect,
    nodes_between,
    switches_mode,
    written_by,
)
from course_utils.graphs.modules import batch_norm_arguments, called_module, replace_module
from course_utils.graphs.training import Partition, partitions
from course_utils.graphs.values import example_value, memory_of, propagate_shapes
from course_utils.torch_private import has_hooks, storage_id

__all__ = [
    "Partition",
    "arguments",
    "batch_norm_arguments",
    "called_module",
    "calls",
    "capture",
    "communicates",
    "compare",
    "count_ops",
    "draws_random",
    "example_value",
    "has_effect",
    "has_hooks",
    "largest_difference",
    "memory_of",
    "nodes_between",
    "op_name",
    "partitions",
    "propagate_shapes",
    "replace_module",
    "spelling",
    "storage_id",
    "switches_mode",
    "written_by",
]
