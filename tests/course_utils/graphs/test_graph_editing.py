"""One toolkit edits a symbolic trace, Dynamo's graph and a lowered one."""

import cProfile
import pstats

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx import symbolic_trace

from course_utils.graphs import (
    add_call,
    add_constant,
    aten,
    calls,
    capture,
    compare,
    dtype_of,
    escapes,
    example_value,
    is_pointwise,
    is_view,
    nodes_between,
    op_name,
    propagate,
    shape_of,
    source_of,
    tidy,
)
from course_utils.graphs.editing import updating_layouts
from course_utils.serving.lowering import lower
from tests.support.programs import function_of, seeded

KINDS = {
    "traced": lambda program, x: (symbolic_trace(program), [x]),
    "dynamo": capture,
    "lowered": lower,
}
each_kind = pytest.mark.parametrize("kind", KINDS)
EFFECTS = [
    "y[0].add_(1)",
    "x.mul_(2)",
    "F.relu(y, inplace=True)",
    "torch.neg(x, out=y)",
    "y.t().clamp_(max=0.5)",
    "torch.rand_like(y)",
    "F.batch_norm(x, y[0], y[1], training=True)",
]


def graph_of(kind, *lines):
    torch.manual_seed(0)
    return KINDS[kind](function_of("x", lines), torch.randn(4, 4))


def named(gm, name):
    return next(node for node in calls(gm) if op_name(node) == name)


def check_tidy(kind, effects):
    lines = ["y = x.exp()", *effects, "x.tanh().cos()", "return y + torch.rand_like(x)"]
    (before, inputs), (gm, _) = graph_of(kind, *lines), graph_of(kind, *lines)
    tidy(gm)
    assert compare(before, gm, inputs) is None
    assert not {"tanh", "cos"} & set(map(op_name, calls(gm)))


@each_kind
@pytest.mark.parametrize("effect", EFFECTS)
def test_tidy_keeps_each_effect_and_erases_what_has_none(kind, effect):
    check_tidy(kind, [effect])


@settings(seeded, max_examples=15)
@given(st.sampled_from(["traced", "dynamo"]), st.lists(st.sampled_from(EFFECTS), max_size=4))
def test_tidy_keeps_the_behaviour_of_generated_programs(kind, effects):
    check_tidy(kind, effects)


@each_kind
def test_a_new_call_and_a_new_constant_run_and_have_the_graphs_kind_of_example(kind):
    gm, inputs = graph_of(kind, "return x.sin()")
    sin = named(gm, "sin")
    scale = add_constant(sin, torch.full((3, 1, 1), 2.0))
    sin.replace_all_uses_with(product := add_call(sin, aten.mul.Tensor, source_of(sin), scale))
    tidy(gm)
    assert compare(lambda x: 2 * x.expand(3, 4, 4), gm, inputs) is None
    assert shape_of(product) == (() if kind == "traced" else (3, 4, 4))
    keys = {"traced": set(), "dynamo": {"example_value"}, "lowered": {"val"}}
    assert product.meta.keys() & {"example_value", "val"} == keys[kind]


def test_a_new_call_feels_the_modes_around_it_and_leaves_none_on():
    gm, _ = graph_of("dynamo", "with torch.autocast('cpu'): y = x.sin()", "return y.cos()")
    x = source_of(named(gm, "sin"))
    inside, outside = (add_call(named(gm, name), torch.mm, x, x) for name in ("sin", "cos"))
    assert (dtype_of(inside), dtype_of(outside)) == (torch.bfloat16, torch.float32)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("kind", ["dynamo", "lowered"])
def test_propagate_renews_the_values_below_a_change(kind):
    gm, _ = graph_of(kind, "return x.sum(0).cos()")
    named(gm, "sum").args += (True,)
    propagate(gm)
    assert example_value(named(gm, "cos")).shape == (1, 4)


def test_updating_layouts_follows_a_change_as_far_as_it_reaches():
    gm, _ = graph_of("lowered", "return x.t().sin().cos().sum(0).exp()")
    beyond = example_value(named(gm, "exp"))
    with updating_layouts(gm):
        named(gm, "sin").args = named(gm, "permute").args[:1]
    assert example_value(named(gm, "cos")).stride() == (4, 1)
    assert example_value(named(gm, "exp")) is beyond


def test_propagate_says_that_a_symbolic_trace_has_nothing_to_start_from():
    with pytest.raises(ValueError, match="no example values"):
        propagate(graph_of("traced", "return x.sin()")[0])


@each_kind
@pytest.mark.parametrize(
    ("result", "leaves"),
    [("y.t()", True), ("y.view(-1)[1:]", True), ("y.reshape(2, 8)", True), ("y.t() + 1", False)],
)
def test_memory_escapes_through_views_in_any_spelling(kind, result, leaves):
    gm, _ = graph_of(kind, "y = x.sin()", f"return {result}")
    assert escapes(named(gm, "sin")) == leaves
    assert not is_view(named(gm, "sin"))


@pytest.mark.parametrize("kind", ["traced", "dynamo"])
def test_memory_escapes_through_a_write_in_place(kind):
    assert escapes(named(graph_of(kind, "return x.sin().add_(1)")[0], "sin"))


@pytest.mark.parametrize("kind", ["dynamo", "lowered"])
def test_pointwise_ops_are_known_in_any_spelling(kind):
    gm, _ = graph_of(kind, "return (x * 2).half(), torch.tanh(x).max(), x.cumsum(0).clone()")
    pointwise = [op_name(node) for node in calls(gm) if is_pointwise(node)]
    assert pointwise == ["mul", "half" if kind == "dynamo" else "convert_element_type", "tanh"]


@pytest.mark.parametrize("kind", ["dynamo", "lowered"])
def test_adding_a_call_is_no_more_work_in_a_larger_graph(kind):
    def python_calls(size):
        lines = ["with torch.no_grad(): y = x.exp()", *["y = y.sin()"] * size, "return y"]
        last = calls(graph_of(kind, *lines)[0])[-1]
        add_call(last, aten.cos.default, source_of(last))  # which fills torch's caches
        with cProfile.Profile() as profile:
            new = add_call(last, aten.cos.default, source_of(last))
            nodes_between(new, last)
        return pstats.Stats(profile).total_calls

    assert python_calls(100) == python_calls(10)
