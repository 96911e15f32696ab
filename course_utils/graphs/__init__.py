"""The one toolkit for capturing, reading, editing and comparing FX graphs."""

from course_utils.graphs.behaviour import compare, largest_difference
from course_utils.graphs.calls import (
    CAST,
    CASTS,
    RESHAPE,
    WHOLE_VIEWS,
    arguments,
    aten,
    calls,
    chain_from,
    count_ops,
    find_calls,
    is_call,
    op_name,
    other_factor,
    result_of,
    source_of,
    spelling,
)
from course_utils.graphs.capture import Partition, Tracker, capture, partitions
from course_utils.graphs.editing import (
    add_call,
    add_constant,
    propagate,
    propagate_shapes,
    replace_module,
    replace_with,
    tidy,
)
from course_utils.graphs.effects import (
    communicates,
    draws_random,
    escapes,
    has_effect,
    is_given,
    is_pointwise,
    is_undisturbed,
    is_view,
    nodes_between,
    switches_mode,
    writes_to_inputs,
    written_by,
)
from course_utils.graphs.example_values import (
    attribute_of,
    bytes_of,
    constant_of,
    dtype_of,
    elements,
    example_value,
    memory_of,
    plain_size,
    same_kind,
    shape_of,
)
from course_utils.graphs.passes import NamedPass, Pass, Stage, until_quiet
from course_utils.graphs.traced import batch_norm_arguments, called_module
from course_utils.torch_private import has_hooks, storage_id
