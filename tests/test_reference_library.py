"""The parts of `solutions.tiled_attention` and `custom_ops` that no exercise grades."""

import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from solutions.custom_ops import fused_bias_gelu
from solutions.tiled_attention import tiled_attention, tuned_attention

sizes = st.integers(1, 24)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(queries=sizes, keys=sizes, height=sizes, width=sizes, causal=st.booleans())
def test_both_forwards_of_06_tiled_attention_equal_sdpa(queries, keys, height, width, causal):
    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, queries, 5), torch.randn(2, 3, keys, 5), torch.randn(2, 3, keys, 4)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
    torch.testing.assert_close(tuned_attention(q, k, v, causal, height, width), expected)
    torch.testing.assert_close(tiled_attention(q, k, v, height, causal)[0], expected)


def test_the_op_of_05_custom_ops_is_fully_registered():
    x = torch.randn(4, 3, dtype=torch.bfloat16).T.requires_grad_()
    report = torch.library.opcheck(fused_bias_gelu, (x, torch.randn(4, requires_grad=True)))
    assert set(report.values()) == {"SUCCESS"}
