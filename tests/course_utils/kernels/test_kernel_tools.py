"""Triton's interpreter as lab 15 drives it."""

import pytest
import torch

from course_utils.kernels.attention import attention_from, padded_attention
from course_utils.kernels.generated_code import compile_for_sm90, objection_to
from course_utils.kernels.launching import OutOfBounds, launch, recording, tl, triton
from solutions.kernels import flash_attention_kernel

pytest.importorskip("triton")


@triton.jit
def summing(x_ptr, out_ptr, first, count, place):
    offsets = tl.arange(0, 4)
    block = tl.load(x_ptr + first + offsets, mask=offsets < count)
    tl.store(out_ptr + place, block.sum(0))


def test_15_kernels_loads_are_counted_where_they_fall():
    x, out = torch.arange(12.0), torch.zeros(2)
    with recording() as outer, recording() as inner:
        launch(summing, (3,), x[2::2], out, 1, 4, 1)
    assert outer == inner and out.tolist() == [0, 3 + 4 + 5 + 6]
    assert inner[0].loads["x_ptr"].tolist() == [0, 3, 3, 0, 0]
    assert inner[0].stores["out_ptr"].tolist() == [0, 3]


@pytest.mark.parametrize(
    ("first", "place", "message"),
    [(-1, 0, r"load reaches x_ptr \+ -1"), (5, 0, r"x_ptr \+ 8, of 8"), (0, 1, "store reaches")],
)
def test_15_kernels_no_access_leaves_its_tensor(first, place, message):
    memory = torch.ones(100)
    with pytest.raises(OutOfBounds, match=message):
        launch(summing, (1,), memory[10:18], memory[50:51], first, 4, place)
    assert (memory == 1).all()


def test_15_kernels_a_masked_load_without_a_default_shows():
    launch(summing, (1,), torch.ones(3), out := torch.zeros(1), 0, 3, 0)
    assert out.isnan()


def test_15_kernels_the_compiler_still_works_after_the_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with pytest.raises(OutOfBounds):
        launch(summing, (1,), torch.ones(1), torch.ones(1), 0, 4, 0)
    with recording() as launches:
        launch(summing, (1,), torch.ones(4), torch.ones(1), 0, 4, 0)
    assert objection_to(launches[0]) is None
    assert ".target sm_90" in compile_for_sm90(launches[0])["ptx"]


def test_15_kernels_attention_is_a_well_formed_op():
    attend = attention_from("tests::attend", flash_attention_kernel)
    q, k, v = torch.randn(3, 20, 2, 16).transpose(1, 2)
    args = q, k, v, torch.tensor([20, 7]), True
    torch.testing.assert_close(attend(*args), padded_attention(*args))
    torch.library.opcheck(attend, args, test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(ValueError, match="B lengths"):
        attend(q, k, v, torch.tensor([20]), True)
