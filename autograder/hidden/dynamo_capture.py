"""Hidden cases of lab 01."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from course_utils.checks import dynamo_capture as visible
from course_utils.checks.dynamo_capture import counts, expect_predicted, expect_repaired
from course_utils.harness.expect import expect_equal
from course_utils.judges.passes import with_symbolic_trace

LAB = visible.LAB.copy()
op_histogram = LAB.exercises["op_histogram"]
recording_backend = LAB.exercises["RecordingBackend"]
annotate_shapes = LAB.exercises["annotate_shapes"]
clip_in_one_graph = LAB.exercises["clip_in_one_graph"]
predict_compiles = LAB.exercises["predict_compiles"]

for exercise in (recording_backend, annotate_shapes, clip_in_one_graph, predict_compiles):
    exercise.again()


@op_histogram.like(visible.functions_and_operators, counts(matmul=2, getitem=1, truediv=1))
def indexing_and_matrix_products(x):
    return torch.matmul(x @ x, x)[0] / 3


@op_histogram.like(visible.one_name_in_three_spellings, counts(softmax=3, mul=2, mul_=1))
def functions_and_methods_share_names(x):
    y = F.softmax(x, 0).softmax(1).mul_(2)
    return torch.softmax(y * x, 0).mul(3)


@op_histogram.like(
    visible.the_running_model,
    counts(linear=2, gelu=1, layer_norm=1),
    model=lambda: nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6), nn.Linear(6, 2)),
    batch=lambda: torch.randn(3, 4),
)
def another_model(model, batch):
    return model(batch)


@op_histogram.like(
    visible.modules_in_a_symbolic_trace,
    counts(with_symbolic_trace, PReLU=2, ELU=1, add=1),
    layers=lambda: nn.ModuleDict({"first": nn.PReLU(), "second": nn.ELU()}),
)
def a_module_called_twice_and_an_attribute(x, layers):
    return layers.first(layers.second(layers.first(x))) + layers.first.weight


@recording_backend.like(visible.graphs_that_take_turns)
def recompilations_that_take_turns(RecordingBackend, x):
    backend = RecordingBackend()
    compiled = torch.compile(lambda x: x * x, backend=backend)
    dtypes = [torch.float32, torch.float64, torch.int64]
    turns = dtypes + random.choices(dtypes, k=5) + dtypes[:1]
    for dtype in turns:
        compiled(x.to(dtype))
    expect_equal(backend.runs, [turns.count(dtype) for dtype in dtypes], "runs")


@annotate_shapes.like(visible.writes_and_random_draws)
def a_write_through_a_view_and_fresh_noise(x):
    x[0].zero_()
    return x + torch.rand(len(x))


@clip_in_one_graph.like(visible.a_short_tensor_of_float64)
def a_vector_with_zeros(clip_in_one_graph, x):
    vector = torch.cat([x[0].abs(), torch.zeros(2), -x[1].abs()])
    expect_repaired(clip_in_one_graph, vector, random.uniform(20, 30))


@clip_in_one_graph.like(visible.a_long_tensor_is_clipped)
def three_dimensions_and_another_limit(clip_in_one_graph, x):
    expect_repaired(clip_in_one_graph, torch.stack([x, 5 - x]), random.uniform(0.2, 3))


@predict_compiles.like(visible.one_dimension_and_then_another)
def three_dimensions_in_turn(predict_compiles, sizes):
    a, b, c, d, e = sizes
    expect_predicted(
        predict_compiles,
        [(a, b, c), (a, b, d), (a, b, e), (e, b, c), (d, b, a), (a, c, c), (b, a, e)],
    )


@predict_compiles.like(visible.an_old_graph_still_fits)
def small_sizes_at_random(predict_compiles, sizes):
    drawn = [(random.randint(0, 3), random.randint(1, 3)) for _ in range(4)]
    a, b, c, d, e = sizes
    expect_predicted(predict_compiles, [*drawn, (a, b), (c, d), drawn[0], (d, e)])


# Which sentence of the lesson each case tests

op_histogram.rule(
    "for a function, its `__name__`", visible.functions_and_operators, visible.the_running_model
)
op_histogram.rule("for a method, its name", visible.one_name_in_three_spellings)
op_histogram.rule("the name of its class", visible.modules_in_a_symbolic_trace)

recording_backend.rule("Nor are they always tensors", visible.a_size_as_an_input)
recording_backend.rule(
    "the number of times", visible.one_graph_run_three_times, visible.graphs_that_take_turns
)
recording_backend.rule(
    "exactly as the original does", visible.two_backends, visible.a_model_in_training_mode
)

annotate_shapes.rule("whose value is a tensor", visible.shapes_and_dtypes)
annotate_shapes.rule(
    "may be tensors or numbers", visible.inputs_of_another_size, visible.an_input_that_is_a_number
)
annotate_shapes.rule("real weights of its own", visible.a_graph_that_owns_its_layers)
annotate_shapes.rule(
    "Nothing else may change",
    visible.writes_and_random_draws,
    visible.a_graph_that_turns_gradients_off,
    visible.a_call_under_no_grad,
)
annotate_shapes.rule("No real result may be computed", visible.a_result_too_large_to_allocate)

clip_in_one_graph.rule(
    "the original's values, dtypes",
    visible.a_long_tensor_is_clipped,
    visible.a_short_tensor_of_float64,
    visible.no_entry_is_positive,
    visible.gradients_of_a_clipped_tensor,
    visible.gradients_at_zero,
    visible.a_tiny_tensor_and_limit,
)

predict_compiles.rule("no graph so far accepts it", visible.an_old_graph_still_fits)
predict_compiles.rule(
    "becomes dynamic for good",
    visible.a_batch_size_that_keeps_changing,
    visible.one_dimension_and_then_another,
    visible.a_size_of_one_is_remembered,
)
predict_compiles.rule("is 0 or 1", visible.sizes_zero_and_one, small_sizes_at_random)
