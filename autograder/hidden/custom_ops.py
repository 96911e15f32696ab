"""Hidden cases of lab 05."""

import torch

from course_utils.checks import custom_ops as visible
from course_utils.checks.custom_ops import WIDTH, holds
from course_utils.harness.inputs import wide

LAB = visible.LAB.copy()
saved_bytes = LAB.exercises["saved_bytes"]
kernel = LAB.exercises["fused_bias_gelu"]
fake = LAB.exercises["bias_gelu_fake"]
gradient = LAB.exercises["BiasGeluGradient"]

LAB.exercises["expose_fake"].again()
saved_bytes.again(visible.storages_that_are_freed_at_once)
kernel.again(visible.a_matrix, visible.three_dimensions_in_float64)
kernel.again(visible.neither_has_a_dimension)
fake.again(visible.symbolic_sizes, visible.neither_has_a_dimension)
gradient.again(visible.only_the_inputs_are_saved, visible.a_single_row)


@saved_bytes.like(visible.an_input_and_an_intermediate, holds(3), power=lambda: 3)
def a_number_among_the_inputs(a, power):
    return (a @ a).pow(power).cos()


@saved_bytes.like(visible.one_storage_saved_three_times, holds(5))
def the_two_halves_of_a_tensor(a):
    top, bottom = a.repeat(5, 1).chunk(2)
    return top * bottom


@saved_bytes.like(visible.a_slice_keeps_its_whole_storage, holds(4))
def an_expanded_tensor(a):
    return a.repeat(2, 2).expand(7, -1, -1).cos()


@saved_bytes.like(visible.two_dtypes, holds(2.25))
def float64_and_a_mask(a):
    return torch.where(a > 0, a.double().exp(), 0)


@kernel.like(visible.mixed_dtypes)
@fake.like(visible.mixed_dtypes)
@gradient.like(visible.mixed_dtypes)
def two_kinds_of_half_make_float32(x, bias):
    return x.half(), bias.bfloat16()


@kernel.like(visible.mixed_dtypes)
@fake.like(visible.mixed_dtypes)
def the_input_is_the_wider(x, bias):
    return x.double(), bias.half()


@kernel.like(visible.half_precision)
@gradient.like(visible.half_precision)
def the_other_half_precision(x, bias):
    return x.half(), bias.half()


@kernel.like(visible.a_transposed_input, x=wide(WIDTH, 3, 2, 5))
@fake.like(visible.a_transposed_input, x=wide(WIDTH, 3, 2, 5))
@gradient.like(visible.a_transposed_input, x=wide(WIDTH, 3, 2, 5))
def four_permuted_dimensions(x, bias):
    return x.permute(2, 3, 1, 0), bias


@kernel.like(visible.no_columns)
@gradient.like(visible.no_columns)
def no_rows(x, bias):
    return x[:0], bias


@kernel.like(visible.a_bias_that_would_broadcast)
@fake.like(visible.a_bias_that_would_broadcast)
def an_input_that_would_broadcast(x, bias):
    return x[:, :1], bias


@kernel.like(visible.a_bias_with_two_dimensions)
@fake.like(visible.a_bias_with_two_dimensions)
def a_bias_that_is_a_column(x, bias):
    return x[:WIDTH], bias[:, None]


# Which sentence of the lesson each case tests

saved_bytes.rule("Call `fn(*inputs)` once", visible.an_input_and_an_intermediate)
saved_bytes.rule(
    "once, at its whole size",
    visible.one_storage_saved_three_times,
    visible.a_slice_keeps_its_whole_storage,
    visible.two_dtypes,
)
saved_bytes.rule("even if it is freed", visible.storages_that_are_freed_at_once)

kernel.rule("as a new, contiguous tensor", visible.a_matrix, visible.a_transposed_input)
kernel.rule("may be empty or not contiguous", visible.no_columns)
for exercise in (kernel, fake):
    exercise.rule(
        "For any other shapes raise",
        visible.a_bias_that_would_broadcast,
        visible.a_bias_with_two_dimensions,
        visible.neither_has_a_dimension,
    )
    exercise.rule("`torch.promote_types` of the two", visible.mixed_dtypes)
kernel.rule(
    "whichever is wider, and round once",
    visible.three_dimensions_in_float64,
    visible.half_precision,
)

fake.rule("the shape, dtype and layout", visible.a_transposed_input)
fake.rule("Sizes may be symbols", visible.symbolic_sizes)

gradient.rule("keep no other tensor", visible.only_the_inputs_are_saved)
gradient.rule(
    "The kernel's rules apply",
    visible.a_single_row,
    visible.a_transposed_input,
    visible.no_columns,
    visible.mixed_dtypes,
    visible.half_precision,
)

LAB.exercises["expose_fake"].rule("differs from eager mode's", visible.the_lie_changes_the_result)
