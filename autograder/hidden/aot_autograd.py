"""Hidden cases of lab 04."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from course_utils.checks import aot_autograd as visible
from course_utils.checks.aot_autograd import expect_predicted, has, saves, then_break
from course_utils.harness.inputs import matrix
from course_utils.torch_private import min_cut_rematerialization_partition

LAB = visible.LAB.copy()
aot_recorder = LAB.exercises["AotRecorder"]
graph_statistics = LAB.exercises["graph_statistics"]
step_statistics = LAB.exercises["step_statistics"]
list_saved = LAB.exercises["list_saved"]
predict_saved = LAB.exercises["predict_saved"]

aot_recorder.again()
predict_saved.again(visible.every_op_in_some_order)


@graph_statistics.like(visible.an_op_with_two_results, has(5, 0, True))
def a_split_and_a_view(data):
    top, bottom = data.chunk(2)
    return (top + bottom).view(-1)


@graph_statistics.like(visible.two_kinds_of_write, has(4, 3, True))
def three_writes_and_a_private_name(data):
    result = torch._softmax(data, 0, False).mul_(2).copy_(data)
    return torch.add(data, data, out=result)


@graph_statistics.like(visible.an_op_of_another_namespace, has(2, 1, False))
def a_write_beside_another_namespace(data):
    return torch.ops.prims.neg(data).relu_()


@step_statistics.like(visible.two_graphs)
def three_graphs(data, layer):
    return layer(then_break(layer(then_break(layer(data))).tanh())).square().cos()


@step_statistics.like(visible.dropout)
def dropout_on_both_sides_of_a_break(data, layer):
    return F.dropout(layer(then_break(F.dropout(layer(data), 0.3))), 0.6)


@step_statistics.like(visible.an_unused_parameter, spare=lambda: nn.LayerNorm(3))
def an_unused_layer(data, layer, spare):
    return layer(data).sigmoid()


@step_statistics.like(visible.only_the_outputs_differ)
def one_output_differs(data, layer):
    return layer(data) - torch.eye(len(data)) * torch.compiler.is_compiling()


@step_statistics.like(visible.only_the_gradients_differ)
def the_first_gradient_differs(data, layer):
    return layer(data) + (layer.weight - layer.weight.detach()) * torch.compiler.is_compiling()


@list_saved.like(
    visible.two_activations, saves([1, 1], [1], partitioner=min_cut_rematerialization_partition)
)
def several_results_under_min_cut(x, w):
    y = x @ w
    return y.sin(), y.cos() + 1


@list_saved.like(visible.one_storage_saved_twice)
def two_halves_of_one_tensor(x):
    top, bottom = (x + 1).chunk(2)
    return top * bottom


@list_saved.like(visible.a_slice_keeps_its_whole_storage, saves([1], []))
def an_expanded_tensor(x):
    return (x + 1).expand(5, -1, -1).sin()


@list_saved.like(visible.a_transposed_weight, saves([1, 2], [2]))
def a_value_computed_from_a_weight(x, w):
    return w.sin() @ x


@list_saved.like(
    visible.a_mask_of_booleans, saves([1, 0.25], []), x=lambda: matrix().double().requires_grad_()
)
def two_widths_of_float(x):
    return x.sin().half().sin()


@list_saved.like(visible.a_saved_size, saves([1, 1], [], dynamic=True))
def two_saved_sizes(x):
    return x.exp().flatten().cos().sum() + (x * 2).sin().mean()


@list_saved.like(visible.two_graphs_that_both_save, saves([1, 1, 1], []))
def three_graphs_that_save(x):
    return then_break(then_break(x.cos()).cos()).cos()


@predict_saved.like(visible.every_op_in_some_order)
def every_op_on_its_own(predict_saved):
    ops = random.sample(visible.CHAIN_OPS, len(visible.CHAIN_OPS))
    expect_predicted(predict_saved, [name for op in ops for name in (op, "neg")])


# Which sentence of the lesson each case tests

aot_recorder.rule("its inputs as one list", visible.both_functions_are_boxed)
aot_recorder.rule(
    "appends the graph to its list", visible.a_forward_and_a_backward_graph, visible.a_graph_break
)

graph_statistics.rule("writes to an argument", visible.two_kinds_of_write)
graph_statistics.rule(
    "whether each of them calls", visible.an_op_with_two_results, visible.an_op_of_another_namespace
)

step_statistics.rule("in the order of recording", visible.two_graphs)
step_statistics.rule(
    "whether the two steps agree",
    visible.only_the_outputs_differ,
    visible.only_the_gradients_differ,
)
step_statistics.rule("dropout, and unused or frozen", visible.an_unused_parameter)
step_statistics.rule("draw the same random numbers", visible.dropout)

list_saved.rule("outputs are real results", visible.two_activations)
list_saved.rule("for each storage that", visible.one_storage_saved_twice)
list_saved.rule(
    "the whole storage's size", visible.a_slice_keeps_its_whole_storage, visible.a_mask_of_booleans
)
list_saved.rule("the graph's `state` inputs", visible.a_transposed_weight)
list_saved.rule("sizes are saved too", visible.a_saved_size)
list_saved.rule("each partition on its own", visible.two_graphs_that_both_save)

predict_saved.rule("can be written with $y$ alone", visible.every_op_in_some_order)
