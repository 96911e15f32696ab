"""The fused ops of a dense decoder, with their CPU kernels. Every result is contiguous."""

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.compiler.ops import custom_op, kernel_of
from course_utils.torch_private import check_symbolic


def _expect_alike(a: Tensor, b: Tensor, what: str) -> None:
    check_symbolic(a.dtype == b.dtype, lambda: f"{what} must have one dtype: {a.dtype}, {b.dtype}.")
    for same in (a.dim() == b.dim(), *(m == n for m, n in zip(a.shape, b.shape, strict=False))):
        check_symbolic(same, lambda: f"{what} must have one shape: {a.shape}, {b.shape}.")


@custom_op()
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Scale each row to a root mean square of 1, and each column by its weight."""
    _expect_alike(x.new_empty(x.shape[-1:]), weight, "A row of x and the weight")
    return F.rms_norm(x, weight.shape, weight, eps).contiguous()


@custom_op()
def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and then that sum itself."""
    _expect_alike(x, residual, "x and the residual")
    total = (x + residual).contiguous()
    return kernel_of(rms_norm)(total, weight, eps), total


@custom_op()
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, in one buffer."""
    _expect_alike(gate, up, "The gate and up")
    return F.silu(gate).mul_(up).contiguous()


@custom_op(fake=lambda cache, rows, positions: None, writes=["cache"])
def write_cache(cache: Tensor, rows: Tensor, positions: Tensor) -> None:
    """Overwrite the rows of `cache` at these positions, which count along dimension -2."""
    cache.index_copy_(-2, positions, rows)


@custom_op()
def quantize(x: Tensor, scale: float, zero: int) -> Tensor:
    """The nearest int8 values `q` for which `(q - zero) * scale` is about x."""
    return ((x.double() / scale).round() + zero).clamp(-128, 127).to(torch.int8).contiguous()


@custom_op()
def dequantize(q: Tensor, scale: float, zero: int, dtype: torch.dtype) -> Tensor:
    """The real numbers that int8 values stand for."""
    return ((q.to(dtype) - zero) * scale).contiguous()


@custom_op()
def int8_matmul(a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """The exact product of two int8 matrices, times `scale`."""
    return ((a.int() @ b.int()).double() * scale).to(dtype)
