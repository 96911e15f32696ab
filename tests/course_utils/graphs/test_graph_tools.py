"""The graph helpers against what the same programs really do in eager PyTorch."""

import copy
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import Interpreter, symbolic_trace
from torch.utils.checkpoint import checkpoint

from course_utils.graphs import (
    arguments,
    batch_norm_arguments,
    calls,
    capture,
    compare,
    count_ops,
    draws_random,
    example_value,
    memory_of,
    propagate_shapes,
    switches_mode,
    written_by,
)
from course_utils.graphs.meters import measure
from course_utils.models import SmallCNN

STATEMENTS = [
    "a.add_(1)",
    "a += b",
    "a /= b",
    "a **= 2",
    "a[0] = 3",
    "a.__iadd__(1)",
    "a.copy_(b)",
    "torch.add(b, 1, out=a)",
    "torch.relu_(a)",
    "torch.clamp_(min=0.5, input=a)",
    "F.relu(a, inplace=True)",
    "F.relu(a, True)",
    "F.hardtanh(input=a, inplace=True, max_val=0.1)",
    "F.dropout(a, 0.5, True, True)",
    "torch._foreach_add_([a, b], 1)",
    "torch.ops.aten.add_.Tensor(a, b)",
    "torch.ops.aten.add.out(b, b, out=a)",
    "F.batch_norm(b, a[0], a[1], training=True)",
    "F.instance_norm(b[None], a[0], a[1])",
    "F.embedding(torch.arange(2), a, max_norm=0.1)",
    "a.normal_()",
    "a.bernoulli_(0.5)",
    "torch.rand_like(a)",
    "F.dropout(a)",
    "F.gumbel_softmax(a)",
    "F.rrelu(a, training=True)",
    "a.abs().multinomial(1)",
    "a + b",
    "F.relu(a)",
    "(a > 0) & (b > 0) | (a < b)",
    "F.batch_norm(b, a[0], a[1])",
    "a.T.contiguous().sum(axis=0)",
]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_effects_are_those_of_a_real_run(statement):
    namespace = {"torch": torch, "F": F, "nn": nn}
    exec(f"def program(a, b):\n    {statement}\n    return a + b", namespace)
    torch.manual_seed(0)
    gm, inputs = capture(namespace["program"], torch.randn(4, 4), torch.randn(4, 4))
    originals, state = copy.deepcopy(inputs), torch.get_rng_state()
    Interpreter(gm).run(*inputs)
    wrote = not all(map(torch.equal, inputs, originals))
    drew = not torch.equal(state, torch.get_rng_state())
    targets = {memory_of(target) for node in calls(gm) for target in written_by(node)}
    assert targets == ({"inputs"} if wrote else set())
    assert any(map(draws_random, calls(gm))) == drew
    assert not any(map(switches_mode, calls(gm)))


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_both_ends_of_a_mode_are_switches(mode):
    def program(x):
        with mode():
            y = x.sin()
        return y + x

    gm, _ = capture(program, torch.ones(2))
    assert [switches_mode(node) for node in calls(gm)] == [True, False, True, False]


def test_a_subgraph_is_assumed_to_have_effects():
    x = torch.ones(2, requires_grad=True)
    gm, _ = capture(lambda x: checkpoint(F.dropout, x, use_reentrant=False), x)
    assert written_by(calls(gm)[0])
    assert draws_random(calls(gm)[0])


def test_a_custom_op_declares_its_writes():
    @torch.library.custom_op("course_tests::fill", mutates_args=["target"])
    def fill(source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(source)

    gm, _ = capture(lambda a, b: fill(a, b), torch.ones(2), torch.zeros(2))
    assert [node.name for node in written_by(calls(gm)[0])] == ["l_b_"]


@pytest.mark.parametrize(
    "program",
    [
        operator.mul,
        lambda a, b: a.mul(other=b),
        lambda a, b: torch.mul(other=b, input=a),
        lambda a, b: torch.multiply(x1=a, x2=b),
        lambda a, b: torch.mul(a, b, out=None),
        lambda a, b: torch.ops.aten.mul.Tensor(a, b),
    ],
)
def test_arguments_do_not_depend_on_the_spelling(program):
    gm, _ = capture(lambda a, b: program(a, b), torch.ones(2), torch.ones(2))
    named = {key: node.name for key, node in arguments(calls(gm)[0]).items()}
    assert named == {"input": "l_a_", "other": "l_b_"}


def test_arguments_of_an_unknown_call_is_a_clear_error():
    gm, _ = capture(lambda a: a[0], torch.ones(2))
    with pytest.raises(TypeError, match=r"signature.*getitem"):
        arguments(calls(gm)[0])


def test_capturing_and_propagating_leave_no_trace():
    model, x = SmallCNN(), torch.randn(2, 3, 4, 4)
    state = torch.get_rng_state()
    gm, _ = capture(lambda x: F.dropout(model(x)), x)
    for node in calls(gm):
        node.meta.clear()
    propagate_shapes(gm)
    assert example_value(calls(gm)[-1]).shape == (2, 10)
    assert count_ops(gm)["F.batch_norm"] == 2
    assert model.bn1.num_batches_tracked == 0
    assert torch.equal(state, torch.get_rng_state())


def test_statistics_that_another_call_trains_are_not_constants():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)

        def forward(self, x):
            return F.batch_norm(self.norm(x), self.norm.running_mean, self.norm.running_var)

    assert batch_norm_arguments(calls(symbolic_trace(Model()))[-1]) is None
    assert batch_norm_arguments(calls(symbolic_trace(Model().eval()))[-1]) is not None


@pytest.mark.parametrize(
    ("rewritten", "phrase"),
    [
        (lambda x, w: x * w + 0.01, "returns other values"),
        (lambda x, w: x * w * torch.nan, "NaN"),
        (lambda x, w: (x * w)[None], "shape"),
        (lambda x, w: (x * w).double(), "dtype"),
        (lambda x, w: (x * w, x), "2 value(s) instead of 1"),
        (lambda x, w: None, "None instead of a tensor"),
        (lambda x, w: x * w.detach(), "gradients"),
        (lambda x, w: (x.clone() * w, x.add_(1))[0], "leaves an input"),
        (lambda x, w: (x * w, torch.rand(1))[0], "random"),
        (lambda x, w: (x * w, torch.set_grad_enabled(False))[0], "grad mode"),
    ],
)
def test_compare_names_each_kind_of_difference(rewritten, phrase):
    inputs = [torch.tensor([1.0, -2.0]), torch.tensor([3.0, 4.0], requires_grad=True)]
    assert phrase in compare(lambda x, w: x * w, rewritten, inputs)
    assert inputs[0].tolist() == [1, -2]
    assert torch.is_grad_enabled()


def test_compare_sees_an_output_that_became_an_alias():
    assert "share memory" in compare(lambda x: x + 0, lambda x: x, [torch.ones(2)])


def test_compare_allows_rounding_and_equal_nans():
    x = torch.tensor([0.1, 3.0, torch.nan, torch.inf])
    assert compare(lambda x: x / 3 * 3, lambda x: x * 1, [x]) is None


def test_the_meter_follows_memory_and_products():
    def work(a, b):
        for _ in range(3):
            product = a @ b
        return product.view(-1).add_(1), torch.zeros(1, 2, 5).baddbmm_(a[None], b[None]).sum()

    _, usage = measure(work, torch.ones(2, 3), torch.ones(3, 5))
    assert (usage.largest, usage.multiply_adds) == (10, 4 * 30)
    assert (usage.peak_bytes, usage.held_bytes) == (84, 44)
