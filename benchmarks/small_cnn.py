"""What the reference passes do to `SmallCNN`: `python -m benchmarks.small_cnn [PICTURE.svg]`."""

import copy
import statistics
import sys
from pathlib import Path

import torch

from course_utils.graphs import capture, largest_difference, propagate_shapes
from course_utils.models import SmallCNN
from course_utils.views.graph import rewrite_svg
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


def draw(path: Path) -> None:
    """The picture of lab 03's fold that the README shows."""
    gm, _ = capture(*seeded(0))
    before = copy.deepcopy(gm)
    rewrite_conv_bn(gm)
    propagate_shapes(gm)
    path.write_text(rewrite_svg(before, gm), encoding="utf-8")


if __name__ == "__main__":
    measure()
    if len(sys.argv) > 1:
        draw(Path(sys.argv[1]))
