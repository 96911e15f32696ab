"""Hidden cases of lab 09."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.checks import higher_order_ops as visible
from course_utils.checks.higher_order_ops import (
    SCALE,
    SHIFT,
    compiles,
    defers,
    expect_deferred,
    expect_functional,
    expect_traced,
    nodes_of,
    swapped,
    with_compile,
)
from course_utils.harness.expect import expect_close, expect_equal
from course_utils.harness.labs import DIRECT
from course_utils.labs.higher_order_ops import Halves, Placements, defer_inlining, subgraph_of

LAB = visible.LAB.copy()
run_eagerly = LAB.exercises["run_eagerly"]
run_fake = LAB.exercises["run_fake"]
run_functional = LAB.exercises["run_functional"]
run_traced = LAB.exercises["run_traced"]
deferred = LAB.exercises["Deferred"]
run_autograd = LAB.exercises["run_autograd"]
build_local_map = LAB.exercises["build_local_map"]

run_fake.again(visible.an_integer_operand_and_a_new_tensor)
run_traced.again(visible.a_symbolic_size_as_an_operand)
deferred.again(visible.autograd_knows_what_is_saved)
build_local_map.again(visible.saved_runs_once_and_recomputed_twice)


@run_eagerly.like(visible.an_operand_and_a_view_of_one)
@run_fake.like(visible.an_operand_and_a_view_of_one)
def the_last_row_and_a_detached_operand(n, x, w):
    return x[-1], w.detach(), x * n


@run_eagerly.like(visible.one_result_is_a_view_of_another)
@run_fake.like(visible.one_result_is_a_view_of_another)
def two_views_of_a_tensor_that_is_not_returned(x):
    y = x.cos()
    return y[:2], x + 1, y[2:]


@run_functional.like(visible.writes_before_and_after)
def a_view_of_a_tensor_that_is_written_later(run_functional, data):
    def program(op, a):
        base = a * 2
        row = base[1]
        base.mul_(3)
        return op(SHIFT, row)[0].neg_()

    expect_functional(run_functional, program, data)


@run_traced.like(visible.two_subgraphs_and_one_of_them_twice)
def both_results_feed_a_second_call(run_traced, data):
    def program(op, a):
        return op(SHIFT, torch.add(*op(SCALE, a, a)))

    expect_traced(run_traced, program, data, [SCALE, SHIFT], others=["add"], mode="fake")


@deferred.like(visible.the_first_result_needs_no_gradient)
def the_middle_result_and_the_middle_operand_are_left_out(Deferred, x, n, w):
    def function(x, n, w):
        return x.exp(), (w.detach() + n), x * w

    forward = subgraph_of(lambda x, n, w: (x.exp(), w + n, x * w, x.exp()))
    backward = subgraph_of(lambda x, n, w, e, a, b: (a * e + b * w, b * x))
    expect_deferred(Deferred, Halves(forward, backward, 3, [0, 2], [0, 2]), function, x, n, w)


@deferred.like(visible.a_tangent_that_arrives_transposed)
def the_second_tangent_is_a_column_slice(Deferred, x):
    forward = subgraph_of(lambda x: (x + 1, x * 3))
    backward = subgraph_of(lambda x, a, b: (a + 3 * b.view(-1).view(x.shape),))
    halves = Halves(forward, backward, 2, [0, 1], [0])
    expect_deferred(Deferred, halves, forward, x, then=lambda results: torch.cat(results, 1))


@run_autograd.like(visible.only_the_last_result_is_tracked, defers([0, 2], [0, 2]))
def a_layer_norm_an_index_and_a_softmax(x, data, w):
    return F.linear(x, w).softmax(-1), data.argmax(0), F.layer_norm(x * data, x.shape[-1:])


@run_autograd.like(visible.a_result_with_transposed_strides, defers([0], [1]))
def a_permuted_result(n, x):
    return (x.view(n, 2, -1).permute(2, 0, 1).sin(),)


@build_local_map.like(
    visible.compiled_with_an_integer_and_an_alias,
    compiles(partial(with_compile, dynamic=True), swapped([0], [0, 2]), ""),
)
def dynamic_shapes_through_views(x, data, w):
    return ((x @ w.t() + data).tanh().flatten() * 2,)


@build_local_map.like(visible.one_node_in_each_graph, DIRECT)
def a_whole_step_under_make_fx(build_local_map, x, w):
    op = build_local_map()

    def step(op, x, w):
        return torch.autograd.grad(op(SCALE, x, w)[0].sin().sum(), [x, w])

    with defer_inlining():
        gm = make_fx(lambda x, w: step(op, x, w))(x, w)
    found = [node.meta.get("placements") for node in nodes_of(op, gm)]
    backward = Placements(("product", "sum"), ("a", "b"))
    expect_equal(found, [SCALE.meta["placements"], backward], "the placements")
    with torch.no_grad():
        gradients = gm(w, x)
    expect_close(gradients, step(visible.inlined, w, x), "The gradients")


# Which sentence of the lesson each case tests

run_eagerly.rule(
    "Clone any result that shares",
    visible.an_operand_and_a_view_of_one,
    visible.one_result_is_a_view_of_another,
)

run_fake.rule(
    "and sharing of memory",
    visible.an_operand_and_a_view_of_one,
    visible.one_result_is_a_view_of_another,
)
run_fake.rule("make tensors from nothing", visible.an_integer_operand_and_a_new_tensor)

run_functional.rule("with unwrapped operands", visible.writes_before_and_after)

run_traced.rule(
    "A trace may contain several calls",
    visible.two_subgraphs_and_one_of_them_twice,
    visible.a_symbolic_size_as_an_operand,
)

deferred.rule("where autograd can see them", visible.autograd_knows_what_is_saved)
deferred.rule("each gradient to the right operand", visible.the_first_result_needs_no_gradient)
deferred.rule("specialised to the strides", visible.a_tangent_that_arrives_transposed)

run_autograd.rule("the placements of the tracked results", visible.only_the_last_result_is_tracked)
run_autograd.rule("specialised to the strides", visible.a_result_with_transposed_strides)

build_local_map.rule("with your five rules", visible.compiled_with_an_integer_and_an_alias)
build_local_map.rule("compiled with dynamic shapes", dynamic_shapes_through_views)
build_local_map.rule("run the forward half once", visible.saved_runs_once_and_recomputed_twice)
build_local_map.rule("stay whole in both passes", visible.one_node_in_each_graph)
