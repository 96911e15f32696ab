"""Lab 15's reference kernels on an NVIDIA GPU: `python -m benchmarks.gpu_kernels`."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.kernels.attention import attention_from, padded_attention
from course_utils.kernels.launching import triton
from solutions.kernels import flash_attention_kernel, triton_bias_gelu

SEQUENCES, LENGTH, WIDTH = 64, 4096, 64
MATRIX = 16384, 4096

# The work, what it is compared with, our function, that other one, and the result in float64.
Race = tuple[str, str, Callable[[], Tensor], Callable[[], Tensor], Tensor]


def attention_races() -> Iterator[Race]:
    attend = attention_from("benchmarks::attend", flash_attention_kernel, queries=64, keys=64)
    q, k, v = torch.randn(3, SEQUENCES, LENGTH, WIDTH, device="cuda").half()
    whole = torch.full((SEQUENCES,), LENGTH, device="cuda")
    ragged = torch.randint(1, LENGTH + 1, (SEQUENCES,), device="cuda")
    real = (torch.arange(LENGTH, device="cuda") < ragged[:, None])[None, :, None]
    sdpa = partial(F.scaled_dot_product_attention, q[None], k[None], v[None])
    for name, other, lengths, causal, theirs in (
        ("Attention", "SDPA", whole, False, sdpa),
        ("Causal attention", "SDPA", whole, True, partial(sdpa, is_causal=True)),
        ("Ragged attention", "SDPA with a mask", ragged, False, partial(sdpa, attn_mask=real)),
    ):
        exact = padded_attention(q.double(), k.double(), v.double(), lengths, causal)
        yield name, other, partial(attend, q, k, v, lengths, causal), theirs, exact


def gelu_races() -> Iterator[Race]:
    def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(x + bias)

    x, bias = (torch.randn(shape, device="cuda").half() for shape in (MATRIX, MATRIX[1:]))
    ours, exact = partial(triton_bias_gelu, x, bias), bias_gelu(x.double(), bias)
    yield "Bias and GELU", "Eager", ours, partial(bias_gelu, x, bias), exact
    yield "Bias and GELU", "Inductor", ours, partial(torch.compile(bias_gelu), x, bias), exact


def main() -> None:
    if not torch.cuda.is_available():
        print("There is no NVIDIA GPU here, so lab 15's kernels are not timed.")
        return
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print("| Kernel | Error | Ours, ms | Against | Its time, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    milliseconds = partial(triton.testing.do_bench, rep=500, return_mode="median")
    for name, other, ours, theirs, exact in (*attention_races(), *gelu_races()):
        error = (ours() - exact).norm() / exact.norm()
        a, b = milliseconds(ours), milliseconds(theirs)
        print(f"| {name} | {error:.0e} | {a:.3f} | {other} | {b:.3f} | {a / b:.2f} |")


if __name__ == "__main__":
    main()
