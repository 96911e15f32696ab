"""What the reference passes do to `SmallCNN`: `python -m benchmarks.small_cnn`."""

import statistics

import torch

from course_utils.graphs import largest_difference
from course_utils.models import SmallCNN
from solutions.conv_bn import FusionBackend, rewrite_conv_bn
from solutions.silu_pass import rewrite_silu

SEEDS = 21


def seeded(seed: int) -> tuple[SmallCNN, torch.Tensor]:
    torch.manual_seed(seed)
    return SmallCNN().eval(), torch.randn(4, 3, 8, 8)


def measure() -> None:
    errors = []
    for seed in range(SEEDS):
        model, images = seeded(seed)
        torch.compiler.reset()
        backend = FusionBackend([rewrite_silu, rewrite_conv_bn])
        result = torch.compile(model, backend=backend)(images)
        errors.append(largest_difference(result, model(images)))
    print("SiLU and conv-BN rewrites in each graph:", [r["rewrites"] for r in backend.reports])
    low, middle, high = min(errors), statistics.median(errors), max(errors)
    print(f"difference from eager, {SEEDS} seeds: median {middle:.0e}, {low:.0e} to {high:.0e}")


if __name__ == "__main__":
    measure()
