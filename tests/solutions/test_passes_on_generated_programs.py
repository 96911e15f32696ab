"""The reference passes keep the behaviour of programs that nobody wrote by hand."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from course_utils.checks.dynamo_capture import observed_compiles
from course_utils.checks.partitioner import compiled_with
from course_utils.graphs import calls, capture, partitions, switches_mode
from course_utils.harness.labs import Program
from course_utils.judges.passes import apply_pass
from course_utils.labs.partitioner import costs
from course_utils.models import as_if_trained
from solutions.conv_bn import rewrite_conv_bn
from solutions.dynamo_capture import predict_compiles
from solutions.partitioner import min_cut_partition
from solutions.pre_grad_passes import fuse_permutes, sink_cat_after_pointwise
from solutions.silu_pass import remove_dead_code, rewrite_silu
from tests.support.programs import function_of, seeded

pytestmark = pytest.mark.slow

STEPS = [
    "pass",
    "y.add_(1)",
    "view.mul_(2)",
    "s.clamp_(max=0.5)",
    "x[0] = 1",
    "other += y",
    "other = y.T",
    "F.relu(other, inplace=True)",
    "F.dropout(y)",
    "y.exp().sum()",
    "other = other * s",
    "torch.set_grad_enabled(False)",
]
steps = st.lists(st.sampled_from(STEPS), max_size=2)


@seeded
@given(
    y=st.sampled_from(["x", "x + 1", "x.T", "x * w"]),
    between=steps,
    after=steps,
    product=st.sampled_from(["y * s", "s.mul(y)", "torch.mul(other=s, input=y)"]),
    result=st.sampled_from(["r", "r, other", "other"]),
    a_pass=st.sampled_from([rewrite_silu, remove_dead_code]),
)
def test_the_passes_of_02_silu_pass(y, between, after, product, result, a_pass):
    start = [f"y = {y}", "view, other = y[1], x.clone()", "s = y.sigmoid()"]
    lines = [*start, *between, f"r = {product}", *after, f"return {result}"]
    torch.manual_seed(0)
    inputs = torch.randn(3, 3), torch.randn(3, 3, requires_grad=True)
    with torch.enable_grad():
        gm, inputs = capture(function_of("x, w", lines), *inputs)
    count = apply_pass(a_pass, gm, inputs)
    if a_pass is rewrite_silu and not between:
        assert count >= 1


def attention_on_one_kernel(x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch.vmap(lambda y: y * y.sigmoid())(x),
        lambda x: torch.func.grad(lambda y: (y * y.sigmoid()).sum())(x),
        attention_on_one_kernel,
    ],
    ids=["vmap", "grad", "sdpa_kernel"],
)
def test_02_silu_pass_keeps_modes_that_fx_does_not_know(program):
    gm, inputs = capture(program, torch.randn(2, 3, 3))
    switches = [node for node in calls(gm) if switches_mode(node)]
    apply_pass(remove_dead_code, gm, inputs)
    apply_pass(rewrite_silu, gm, inputs)
    assert len(switches) >= 2
    assert set(switches) <= set(calls(gm))


@seeded
@given(
    dims=st.integers(1, 3),
    groups=st.sampled_from([1, 2]),
    options=st.fixed_dictionaries({"bias": st.booleans(), "stride": st.integers(1, 2)}),
    affine=st.booleans(),
    training=st.booleans(),
    between=st.sampled_from(["pass", "x.exp()", "y.relu_()", "norm.running_mean.add_(1)"]),
)
def test_the_pass_of_03_conv_bn(dims, groups, options, affine, training, between):
    torch.manual_seed(0)
    conv = getattr(nn, f"Conv{dims}d")(2, 4, 2, groups=groups, **options)
    norm = as_if_trained(getattr(nn, f"BatchNorm{dims}d")(4, eps=0.1, affine=affine))
    program = function_of("x, conv, norm", ["y = conv(x)", between, "return norm(y)"])
    gm, inputs = capture(program, torch.randn(2, 2, *[4] * dims), conv, norm.train(training))
    foldable = not training and between in ("pass", "x.exp()")
    assert apply_pass(rewrite_conv_bn, gm, inputs) == foldable


@settings(seeded, max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=7))
def test_the_prediction_of_01_dynamo_capture(shapes):
    assert predict_compiles(shapes) == observed_compiles(shapes)


@seeded
@given(
    piece=st.sampled_from(["y", "y.t()", "y.double()", "y.long()", "y[:1].expand(4, 4)"]),
    views=st.lists(
        st.sampled_from([".view(2, -1)", ".flatten()", ".view(torch.int32)", ".t()"]), max_size=2
    ),
    between=st.sampled_from(["pass", "y.add_(1)", "c.mul_(2)", "torch.set_grad_enabled(False)"]),
    op=st.sampled_from(["v.relu()", "torch.tanh(v)", "F.relu(v, inplace=True)", "v.sigmoid() + v"]),
)
def test_the_sinking_of_07_pre_grad_passes(piece, views, between, op):
    lines = ["y = x * 2", f"c = torch.cat([x, {piece}], 1)", f"v = c{''.join(views)}", between]
    program, x = function_of("x", [*lines, f"return {op}"]), torch.randn(4, 4, requires_grad=True)
    with torch.enable_grad():
        try:
            program(x)
        except RuntimeError:
            assume(False)
    with torch.enable_grad():
        gm, inputs = capture(program, x)
    count = apply_pass(sink_cat_after_pointwise, gm, inputs)
    if (piece, between, op) == ("y", "pass", "v.relu()") and not views:
        assert count == 1


SWAPS = st.sampled_from(["", ".mT", ".transpose(0, 1)", ".permute(0, 2, 1)", ".mT.contiguous()"])


@seeded
@given(
    swaps=st.tuples(SWAPS, SWAPS, SWAPS),
    product=st.sampled_from(["a @ b", "torch.bmm(b, a)", "F.linear(a, b[0], w[0, 0])", "a @ a"]),
    between=st.sampled_from(["pass", "y.add_(1)", "a.transpose_(1, 2)"]),
    result=st.sampled_from(["r", "r, a", "r.sin().reshape(-1), p"]),
)
def test_the_fusions_of_07_pre_grad_passes(swaps, product, between, result):
    start = ["y = x * 2", f"a, b = y{swaps[0]}, w{swaps[1]}", between]
    program = function_of(
        "x, w", [*start, f"p = {product}", f"r = p{swaps[2]}", f"return {result}"]
    )
    torch.manual_seed(0)
    gm, inputs = capture(program, *(torch.randn(3, 3, 3, requires_grad=True) for _ in "xw"))
    assert apply_pass(fuse_permutes, gm, inputs) >= (swaps[0] == ".mT" and between == "pass")


@settings(seeded, max_examples=12)
@given(
    st.lists(
        st.sampled_from(["y.sin()", "y @ w", "F.dropout(y)", "y * x", "y.softmax(0)", "y.t()"]),
        min_size=2,
        max_size=5,
    )
)
def test_the_cut_of_08_partitioner_is_right_and_no_dearer_than_the_default(steps):
    torch.manual_seed(0)
    function = function_of("x, w", ["y = x + 1", *(f"y = {step}" for step in steps), "return y"])
    program = Program(function, {name: torch.randn(4, 4, requires_grad=True) for name in "xw"})
    kept, repeated = costs(compiled_with(min_cut_partition, program))
    assert kept <= costs(partitions(function, *program.args)[0])[0]
    assert repeated == 0
