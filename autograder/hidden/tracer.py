"""Hidden cases of lab 20."""

import math
import operator

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from course_utils.checks import tracer as visible
from course_utils.checks.tracer import affine, compiles, enters, gives, looks, records, traces
from course_utils.tracing.values import Method, Source

LAB = visible.LAB.copy()
step = LAB.exercises["step"]
guard_for = LAB.exercises["guard_for"]
look = LAB.exercises["look"]
record_op = LAB.exercises["record_op"]
trace_call = LAB.exercises["trace_call"]
trace_segment = LAB.exercises["trace_segment"]
tiny_compile = LAB.exercises["tiny_compile"]


@step.like(visible.a_call_with_keywords)
def only_keywords_and_no_arguments(x):
    return torch.clamp(input=x.t(), max=0.5, min=-0.1)[1:, 0]


@step.like(visible.unpacking)
def nested_unpacking(x):
    first, (second, third) = x[0], x[1:]
    return first - second * third


@step.like(visible.branches)
def a_while_loop_on_data(x):
    while x.abs().max() > 0.2 and x is not None:
        x = x / 2
    return x


@step.like(visible.nested_loops)
def an_empty_loop_and_an_item_of_none(x):
    for _ in ():
        x = x + 100
    for index in (None, 0):
        x = x[index] + 1
    return x


@step.like(visible.a_call_that_gives_a_frame)
def frames_inside_a_loop(x):
    for scale in range(3):
        x = x - affine(x, scale=scale)
    return x


@guard_for.like(visible.a_tensor)
def a_transposed_tensor_that_learns(x, y):
    learning = [each.requires_grad_().T for each in (x, y)]
    return learning[0], learning[1:], [y.T.detach(), y.T.contiguous(), y.T.half(), (4, 3)]


@guard_for.like(visible.numbers_that_are_equal)
def false_is_not_zero():
    return False, [1 > 2], [0, 0.0, None, True]


@guard_for.like(visible.the_two_zeros)
def negative_zero():
    return -0.0, [-float("0")], [0.0, "-0.0"]


@guard_for.like(visible.a_list)
def an_empty_tuple():
    return (), [tuple([])], [[], (None,), None]  # noqa: C409


@guard_for.like(visible.a_function)
def a_function_written_in_c():
    return math.sin, [], [math.cos, torch.sin]


@look.like(visible.a_nest_of_sequences, looks(guards=6))
def a_tuple_of_lists(x):
    return [], [x, nn.ReLU()], 0.5


@look.like(visible.none_is_a_constant)
def a_dtype_is_a_constant():
    return torch.float16


@look.like(visible.an_object_stays_a_source)
def a_dictionary_is_an_object(x):
    return {"x": x}


@record_op.like(visible.nodes_inside_a_list_and_a_keyword)
def a_method_with_a_tensor_for_a_keyword(x, y):
    return Method("clamp"), (x,), {"max": y}


@record_op.like(visible.several_results, records(nodes=4))
def a_plain_tuple_of_results(x):
    return torch.unbind, (x,), {}


@record_op.like(visible.a_write_with_no_result)
def a_tensor_is_written_to_a_slice(x, y):
    return operator.setitem, (x, slice(None), y), {}


@record_op.like(visible.a_shape_that_depends_on_data)
def shapes_that_do_not_fit(x, y):
    return operator.matmul, (x, y), {}


@record_op.like(visible.a_result_that_is_no_tensor)
def a_number_of_elements(x):
    return torch.numel, (x,), {}


@trace_call.like(visible.a_call_is_folded, gives(int))
def the_length_of_a_tensor(x):
    return len, (x,), {}


@trace_call.like(visible.a_call_is_recorded, gives(Node))
def an_operator_on_a_number_and_a_tensor(x):
    return operator.pow, (2, x), {}


@trace_call.like(visible.an_attribute_is_read, gives(Source))
def an_entry_of_a_dictionary(x):
    return operator.getitem, ({"bias": x}, "bias"), {}


@trace_call.like(visible.defaults_come_from_outside, enters(a=1, b=None, c=7))
def one_default_of_two_is_used():
    return (lambda a, b=None, c=6: a), (1,), {"c": 7}


@trace_call.like(visible.a_call_is_inlined, enters(self=..., input=...))
def a_layer_is_inlined(x):
    return nn.Linear(4, 2), (x,), {}


@trace_call.like(visible.a_fold_that_raises)
def an_index_past_the_end():
    return operator.getitem, ((1, 2), 2), {}


@trace_call.like(visible.a_function_with_a_try)
def a_function_with_a_comprehension():
    return (lambda n: [i * i for i in range(n)]), (3,), {}


@trace_segment.like(visible.a_loop_is_unrolled, traces(ops=2))
def a_branch_on_a_shape_is_folded(x):
    return F.relu(x) + 1 if x.shape[0] < x.shape[1] else x


@trace_segment.like(visible.a_branch_on_data, traces(3, "POP_JUMP_IF", lambda x: (x + 1).min() < 9))
def a_branch_inside_a_loop(x):
    for shift in (1, 2):
        if (x + shift).min() < 9:
            x = x * 2
    return x


@trace_segment.like(visible.a_break_inside_a_call, traces(1, "UNPACK_SEQUENCE", torch.tanh))
def a_tensor_is_unpacked(x):
    first, _, _ = x.tanh()
    return first


@tiny_compile.like(visible.two_shapes_take_turns, compiles(graphs=3, segments=3, runs=5))
def a_captured_variable_changes(watch, x):
    f = watch(lambda x: x.long() * scale)
    for scale in (1, 1.0, 1, 2, 1.0):  # noqa: B007
        f(x)


@tiny_compile.like(visible.a_layer_is_changed, compiles(graphs=3, segments=3, runs=3))
def a_list_and_a_function_change(watch, x):
    steps = [torch.sin]

    def chain(x):
        for each in steps:
            x = each(x)
        return x

    f = watch(chain)
    f(x)
    steps[0] = torch.cos
    f(x)
    steps.append(affine)
    f(x)


@tiny_compile.like(visible.both_sides_of_a_branch, compiles(graphs=3, segments=3, runs=12))
def a_loop_that_ends_on_data(watch):
    def halved(x):
        while x.max() > 1:
            x = x / 2
        return x + 1

    f = watch(halved)
    for start in (8.0, 32.0):
        f(torch.full((2,), start))


@tiny_compile.like(visible.both_sides_of_a_branch, compiles(graphs=2, segments=2, runs=4))
def a_helper_falls_back_in_the_middle(watch, x, y):
    f = watch(lambda x: F.dropout(visible.careful(F.dropout(x))))
    f(x)
    f(y)


@tiny_compile.like(visible.past_the_limit, compiles(graphs=1, segments=1, runs=2, limit=1))
def a_limit_of_one(watch, x):
    f = watch(lambda x: x.exp() - 1)
    for dtype in (torch.float32, torch.float64, torch.float32):
        f(x.to(dtype))


@tiny_compile.like(visible.the_limit_is_reached_after_a_break, compiles(2, 2, runs=4, limit=1))
def draws_before_the_limit(watch, x):
    f = watch(lambda x, n: x.mul_(2)[: (n + torch.rand(())).long().item()].sin())
    for rows in (1, 2, 3):
        f(x, torch.tensor(rows))


step.rule("Your `step` must never use a value itself")
step.rule("If the call gives a `Frame`", visible.a_call_that_gives_a_frame)
guard_for.rule("exactly the same type")
look.rule("Each source gets one guard")
record_op.rule("has the form of the real one")
record_op.rule(
    "leave the graph as it was",
    visible.a_shape_that_depends_on_data,
    visible.a_result_that_is_no_tensor,
)
trace_call.rule("in the way that the plan says")
trace_call.rule(
    "a variable for each parameter", visible.a_call_is_inlined, visible.defaults_come_from_outside
)
trace_call.rule(
    "must become a `GraphBreak`", visible.a_fold_that_raises, visible.a_function_with_a_try
)
trace_segment.rule("as it was before that instruction")
tiny_compile.rule("no segment that was ever made")
tiny_compile.rule(
    "runs eagerly from there to its end",
    visible.past_the_limit,
    visible.the_limit_is_reached_after_a_break,
)
