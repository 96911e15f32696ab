"""Forward attention, as time over SDPA's in the same run: `python -m benchmarks.attention`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.timing import best_times
from solutions import CompilerBackend
from solutions.tiled_attention import tiled_attention

SHAPE = 1, 4, 2048, 64


def dense(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores if mask is None else scores.add_(mask)).softmax(dim=-1) @ v


def main() -> None:
    torch.manual_seed(0)
    q, k, v = torch.randn(3, *SHAPE)
    future = torch.full((SHAPE[2], SHAPE[2]), -torch.inf).triu(1)
    generated = torch.compile(F.scaled_dot_product_attention, backend=CompilerBackend())
    print("threads  mask    dense  tiled  generated")
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for causal in (False, True):
            sdpa, *others = best_times(
                partial(F.scaled_dot_product_attention, q, k, v, is_causal=causal),
                partial(dense, q, k, v, future if causal else None),
                partial(tiled_attention, q, k, v, 128, causal),
                partial(generated, q, k, v, is_causal=causal),
                rounds=15,
            )
            ratios = "  ".join(f"{seconds / sdpa:5.2f}" for seconds in others)
            print(f"{threads:7}  {'causal' if causal else 'full':6}  {ratios}")


if __name__ == "__main__":
    main()
