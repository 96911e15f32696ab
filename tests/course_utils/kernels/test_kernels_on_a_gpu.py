"""What earns full marks in the interpreter is right on a real GPU too. Skipped without one."""

import pytest
import torch
import torch.nn.functional as F

from course_utils.checks.kernels import LAB
from course_utils.kernels.attention import attention_from, padded_attention
from tests.answers import answers_of, namespace_with

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no NVIDIA GPU.")
dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)


def right_answers(*exercises):
    others = {
        a.name: [a.source] for a in answers_of(LAB) if a.exercise in exercises and not a.fails
    }
    sources = {"the references": [], **others}
    return pytest.mark.parametrize("sources", sources.values(), ids=list(sources))


@dtypes
@right_answers("bias_gelu_kernel", "triton_bias_gelu")
def test_15_kernels_bias_gelu_on_a_gpu(sources, dtype):
    op = namespace_with(LAB, *sources)["triton_bias_gelu"]
    torch.manual_seed(0)
    x = torch.randn(3, 131, 203, device="cuda", dtype=dtype)
    for view in (x, x[0].T, x[..., ::2], x[0, :1, :1], x[:0]):
        bias = torch.randn(view.shape[-1], device="cuda", dtype=dtype)
        torch.testing.assert_close(op(view, bias), F.gelu(view.double() + bias).to(dtype))


@dtypes
@right_answers("absorb_tile", "flash_attention_kernel")
def test_15_kernels_attention_on_a_gpu(sources, dtype):
    kernel = namespace_with(LAB, *sources)["flash_attention_kernel"]
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 5, 301, 64, device="cuda", dtype=dtype)
    lengths = torch.tensor([301, 0, 1, 64, 177], device="cuda")
    for queries, keys, causal in ((64, 64, False), (64, 16, True), (16, 32, True)):
        found = attention_from("tests::on_a_gpu", kernel, queries, keys)(q, k, v, lengths, causal)
        exact = padded_attention(q.double(), k.double(), v.double(), lengths, causal)
        # With either dtype, the matrix units keep 10 bits of each operand's mantissa.
        torch.testing.assert_close(found.double(), exact, atol=5e-3, rtol=5e-3)
