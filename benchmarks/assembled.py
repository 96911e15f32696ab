"""The assembled compiler on `TinyTransformer`: `python -m benchmarks.assembled [WORK]`.

With no folder, it is assembled from the solved notebooks.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from autograder.build.forms import solved_work_folder
from course_utils.assembly.compiler import assemble_and_import
from course_utils.models import TinyTransformer
from course_utils.timing import best_times


def compare(work: Path) -> None:
    mine, model = assemble_and_import(work), TinyTransformer()
    assert mine is not None
    ways = [model, mine.compile(model), torch.compile(model, dynamic=False)]

    def infer(function: Callable[..., Any], tokens: torch.Tensor) -> Any:
        with torch.no_grad():
            return function(tokens)

    def train(function: Callable[..., Any], tokens: torch.Tensor) -> Any:
        return torch.autograd.grad(function(tokens).square().mean(), list(model.parameters()))

    print("| Work | Tokens | Eager, ms | Assembled | Inductor |")
    for run, shape in ((infer, (4, 256)), (train, (4, 256)), (infer, (1, 32))):
        runs = [
            partial(run, way, torch.randint(256, shape, generator=torch.manual_seed(0)))
            for way in ways
        ]
        for each in runs[1:]:
            torch.testing.assert_close(each(), runs[0](), rtol=1e-4, atol=1e-5)
        eager, *times = best_times(*runs)
        ratios = " | ".join(f"{seconds / eager:.2f}" for seconds in times)
        print(f"| {run.__name__} | {shape} | {1e3 * eager:.1f} | {ratios} |")


if __name__ == "__main__":
    with solved_work_folder() as folder:
        compare(Path(sys.argv[1]) if sys.argv[1:] else folder)
