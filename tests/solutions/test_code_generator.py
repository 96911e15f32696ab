"""The reference code generator, past what its lab's cases ask."""

import math
import shutil

import pytest
import torch
import torch.nn.functional as F

from course_utils.graphs import calls, compare
from course_utils.graphs.behaviour import zeros_differ
from course_utils.labs.loop_codegen import WORKLOADS, inputs_for
from course_utils.loops.launching import kernel_launched_by
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.loops.operators import MAX_ROW, decomposed
from solutions.loop_codegen import generate_kernels

pytestmark = pytest.mark.slow

ODD = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, 1e30, -1e30])


@pytest.fixture(autouse=True)
def no_kernel_is_kept():
    torch.manual_seed(0)
    with empty_kernel_folder():
        yield


def generated(program, *args):
    gm = decomposed(program, *args)
    return gm, generate_kernels(gm)


@pytest.mark.parametrize("function", [torch.exp, torch.erf, torch.sigmoid, torch.tanh, torch.log])
def test_a_function_is_within_a_few_roundings_everywhere(function):
    x = torch.cat([torch.linspace(-110, 95, 200_001), torch.linspace(-5, 5, 200_001), ODD])
    found = generated(lambda x: function(x), x)[0](x)
    exact = function(x.double()).float()
    torch.testing.assert_close(found, exact, rtol=5e-7, atol=1e-38, equal_nan=True)
    assert not zeros_differ(exact, found)


@pytest.mark.parametrize("program", WORKLOADS)
def test_a_workload_keeps_nan_and_zeros_on_threads(program):
    args = inputs_for(program, 64, 1003)
    for row, value in enumerate([0.0, -0.0, -math.inf, math.nan]):
        args[0][row], args[0][row + 10, 7], args[0][row + 20, -1] = value, value, value
    gm, _ = generated(program, *args)
    assert any(kernel_launched_by(node).is_worth_threads for node in calls(gm))
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert compare(program, gm, args) is None
        # On some processors oneDNN's GELU gives +0 where ATen's own gives -0.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            assert not zeros_differ(program(*args), gm(*args))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.skipif(not shutil.which("clang++"), reason="there is no clang")
def test_clang_builds_a_kernel_that_is_worth_threads(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    test_a_workload_keeps_nan_and_zeros_on_threads(next(iter(WORKLOADS)))


def test_a_kernel_holds_its_inputs_to_their_layout():
    x = torch.randn(3, 5)
    gm, _ = generated(lambda x: -x, x)
    for other in (x, torch.randn(5, 3).T, x[:1].expand(3, 5), x):
        assert torch.equal(gm(other), -other)
    for other in (x[:2], x.double(), x.to("meta")):
        with pytest.raises(ValueError, match=r"is for torch\.float32 of shape \(3, 5\)"):
            gm(other)
    with torch.no_grad():
        gm(x.requires_grad_())
    with pytest.raises(ValueError, match="no gradient"):
        gm(x)


@pytest.mark.parametrize(
    "x",
    [
        torch.ones(3).bfloat16(),
        torch.arange(3),
        torch.ones(0, 3),
        torch.ones(2, dtype=torch.cfloat),
    ],
    ids=lambda x: f"{x.dtype}{tuple(x.shape)}",
)
def test_other_tensors_are_left_to_the_library(x):
    assert generated(lambda x: x * x + x, x)[1] == 0


def test_a_long_sum_is_left_to_the_library():
    assert generated(lambda x: x.sum(-1), torch.ones(MAX_ROW + 1))[1] == 0


def test_a_long_chain_that_doubles_its_paths():
    def chain(x):
        for _ in range(200):
            x = x * x.tanh() + 0.5
        return x

    gm, count = generated(chain, x := torch.rand(5))
    assert 1 < count < 20 and compare(chain, gm, [x]) is None


def test_nothing_is_inlined_past_a_write():
    def program(x):
        y = x.exp()
        x.add_(1)
        return F.relu(y + x)

    gm = torch.fx.experimental.proxy_tensor.make_fx(program, tracing_mode="fake")(torch.ones(3))
    assert generate_kernels(gm) == 2 and compare(program, gm, [torch.ones(3)]) is None


def test_another_librarys_op_is_not_taken_for_its_namesake():
    @torch.library.custom_op("tests::exp", mutates_args=())
    def exp(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    exp.register_fake(torch.empty_like)
    gm, count = generated(lambda x: -exp(x), x := torch.zeros(3) + 2)
    assert count == 1 and gm(x).tolist() == [-3] * 3
