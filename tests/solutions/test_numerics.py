"""Lab 24's test for a miscompile, on real models and a real compiler."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from course_utils.labs.numerics import exact_outputs_of, outputs_of
from course_utils.models import SmallCNN, TinyTransformer
from course_utils.torch_private import fresh_compiler
from solutions import CompilerBackend
from solutions.numerics import is_miscompiled


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with fresh_compiler():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_reference_compiler_is_acquitted_and_a_lost_bias_is_not(dtype):
    model, tokens = TinyTransformer(layers=1).to(dtype).eval(), torch.randint(256, (2, 16))
    model.head.bias.data[7] = 1
    compiled = torch.compile(model, backend=CompilerBackend(), fullgraph=True)
    assert not is_miscompiled(model, compiled, [tokens])
    faulty = copy.deepcopy(model)
    faulty.head.bias.data[7] = 0
    assert is_miscompiled(model, faulty, [tokens])


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (SmallCNN, (4, 3, 8, 8)),
        (lambda: nn.LSTM(8, 8), (5, 2, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), (2, 5, 8)),
        (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), (2, 5, 8)),
    ],
    ids=["batch norm", "LSTM", "attention", "fused encoder"],
)
def test_the_exact_outputs_are_those_of_the_model_in_float64(make, shape):
    model, x = make(), torch.randn(shape)
    expected = outputs_of(copy.deepcopy(model).double(), [x.double()])
    torch.testing.assert_close(exact_outputs_of(model, [x]), expected, rtol=1e-12, atol=1e-12)


def test_casts_round_nothing_through_views_writes_and_complex_numbers():
    def rotate(x):
        pairs = torch.view_as_complex((x / 3).float().view(-1, 2)) * 1j
        out = torch.empty(0, dtype=torch.bfloat16)
        torch.neg(torch.view_as_real(pairs).bfloat16(), out=out)
        x[:2] = out[0]
        return out.sum().item()

    total, x = exact_outputs_of(rotate, [torch.tensor([1.0, 2, 4, 8]).bfloat16()])
    assert total.item() == pytest.approx(5 / 3, rel=1e-6)
    assert x.tolist() == [2 / 3, -1 / 3, 4, 8]


def test_the_exact_run_has_eagers_random_numbers_and_eagers_eps():
    def function(x):
        return F.dropout(F.rms_norm(x, [64])) + torch.rand_like(x) + torch.finfo(x.dtype).eps * 1e6

    inputs, state = [torch.randn(4, 64) / 1e4], torch.get_rng_state()
    exact = exact_outputs_of(function, inputs)[0]
    torch.testing.assert_close(exact.float(), outputs_of(function, inputs)[0])
    assert torch.equal(torch.get_rng_state(), state)


class Counter(nn.Module):
    """It has state of three kinds: a buffer that is written, one that is replaced, and a number."""

    def __init__(self):
        super().__init__()
        self.total, self.last, self.calls = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.ones(3)), 0

    def forward(self, x):
        self.last, self.calls = self.last * x, self.calls + 1
        return self.total.add_(x.mul_(2)) * self.calls


@pytest.mark.parametrize(
    "reach",
    [lambda model: model, lambda model: model.forward, lambda model: lambda x: model(x)],
    ids=["a module", "a method", "a closure"],
)
def test_the_callers_model_and_inputs_are_left_alone(reach):
    model, x = Counter(), torch.full([3], 3.0)
    function = reach(model)
    assert not is_miscompiled(function, torch.compile(function, backend="aot_eager"), [x])
    assert (model.total.tolist(), model.last.tolist(), model.calls) == ([0] * 3, [1] * 3, 0)
    assert x.tolist() == [3] * 3
