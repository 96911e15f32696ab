"""The parts of the references and of their helpers that no exercise grades."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.fx import symbolic_trace

from course_utils.graphs import capture, compare
from course_utils.graphs.capture import partitioning_backend
from course_utils.labs.pre_grad_passes import philox_bits, seeded_dropout, seeded_rand_like
from course_utils.models import as_if_trained
from solutions.custom_ops import fused_bias_gelu
from solutions.partitioner import min_cut_partition, within_budget
from solutions.pre_grad_passes import PIPELINE, run_steps
from solutions.tiled_attention import tiled_attention

sizes = st.integers(1, 24)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(queries=sizes, keys=sizes, height=sizes, causal=st.booleans())
def test_the_forward_of_06_tiled_attention_equals_sdpa(queries, keys, height, causal):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, queries, 5), torch.randn(2, 3, keys, 5), torch.randn(2, 3, keys, 4)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    torch.testing.assert_close(tiled_attention(q, k, v, height, causal)[0], expected)


def test_the_op_of_05_custom_ops_is_fully_registered():
    x = torch.randn(4, 3, dtype=torch.bfloat16).T.requires_grad_()
    report = torch.library.opcheck(fused_bias_gelu, (x, torch.randn(4, requires_grad=True)))
    assert set(report.values()) == {"SUCCESS"}


def test_the_philox_of_07_pre_grad_passes_gives_the_published_answers():
    # From the known-answer tests of Random123, by the generator's authors.
    assert philox_bits(0, torch.tensor(0)) == 0xFF1DAE59
    assert philox_bits(0x13198A2E, torch.tensor(0x85A308D3_243F6A88 - 2**64)) == 0xDD7CE038


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_seeded_draws_of_07_pre_grad_passes(dtype):
    torch.manual_seed(0)
    x = torch.ones(100, 200, dtype=dtype, requires_grad=True)
    uniform, dropped = seeded_rand_like(x), seeded_dropout(x, 0.75)
    assert (uniform.dtype, dropped.dtype) == (dtype, dtype)
    assert uniform.min() >= 0 and uniform.max() < 1
    assert uniform.double().mean() == pytest.approx(0.5, abs=0.01)
    assert dropped.unique().tolist() == [0, 4]
    assert (dropped == 0).double().mean() == pytest.approx(0.75, abs=0.01)
    assert torch.equal(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    assert not torch.equal(dropped, seeded_dropout(x, 0.75))


def test_the_pipeline_of_07_pre_grad_passes():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.Identity(), as_if_trained(nn.BatchNorm2d(4)), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 5), nn.ReLU()).eval()
    x, settings = torch.randn(2, 3, 6, 6), {"freezing": True, "permute_fusion": True}
    with torch.no_grad():
        gm = symbolic_trace(model)
        report = run_steps(gm, [x], PIPELINE, settings)
        assert compare(model, gm, [x]) is None
    fused = 2 * torch.backends.mkldnn.is_available()
    assert report == {"sink cat": 0, "permutes": 0, "identity": 1, "conv-BN": 1, "oneDNN": fused}

    gm, inputs = capture(lambda x: F.dropout(torch.cat([x, x]).relu().mT @ x[:1]), x)
    report = run_steps(gm, inputs, PIPELINE, settings | {"seeded_random": True})
    assert report == {"sink cat": 1, "permutes": 1, "seeded random": 1}
    assert gm(*inputs)[0].shape == (4, 3, 6, 6)


@pytest.mark.slow
@pytest.mark.parametrize("partitioner", [min_cut_partition, within_budget(10**6)])
@pytest.mark.parametrize(
    "program",
    [
        lambda norm, x: norm(x).sin(),
        lambda norm, x: x.sin().sum(0),
        lambda norm, x: (x @ norm.weight.diag()).sin().flatten() / len(x),
        lambda norm, x: (x * norm.running_var[None].exp()).sin() + norm.running_var.add_(1),
    ],
)
def test_the_partitioners_of_08_partitioner_take_writes_and_new_sizes(program, partitioner):
    torch.compiler.reset()
    compiled = torch.compile(program, backend=partitioning_backend(partitioner, found := []))
    for rows in (3, 5, 7):
        inputs = [torch.nn.BatchNorm1d(4), torch.randn(rows, 4, requires_grad=True)]
        assert compare(program, compiled, inputs) is None
    assert len(found) == 2
