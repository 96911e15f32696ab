"""`CompilerBackend` beside its peers: `python -m benchmarks.backend [MODEL...]`.

ONNX Runtime takes part if the extra `peers` is installed.
"""

import copy
import gc
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.models import MODELS, OTHERS
from course_utils.codegen.program import Program
from course_utils.labs.products.running import peak_flops
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.timing import best_times
from course_utils.torch_private.inductor import config as inductor_config
from course_utils.torch_private.inductor import empty_cache
from solutions import CompilerBackend

Run = Callable[[], Any]

COLUMNS = (
    *("Model", "Ours, ms", "Over eager", "Over Inductor", "Over ONNX Runtime", "First call"),
    *("Share of the peak", "Error", "Memory", "Not frozen, over eager"),
)


def first_call(model: nn.Module, x: Tensor, backend: Any) -> tuple[Run, float]:
    """On a copy, from empty caches. Dynamo reads Inductor's setting too."""
    compiled = torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True, dynamic=False)
    gc.collect()  # or this call would pay for the garbage of the last
    freezing = inductor_config.patch(freezing=backend == "inductor")
    with empty_cache(), empty_kernel_folder(), freezing:
        start = time.perf_counter()
        compiled(x)
        return partial(compiled, x), time.perf_counter() - start


def onnx_runtime(model: nn.Module, x: Tensor) -> Run | None:
    """It has no products of bfloat16 on a CPU."""
    if not find_spec("onnxruntime") or next(model.parameters()).dtype != torch.float32:
        return None
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(
            model, (x,), path := Path(folder, "model.onnx"), dynamo=True, verbose=False
        )
        session = onnxruntime.InferenceSession(path, options)
    return partial(session.run, None, {session.get_inputs()[0].name: x.numpy()})


def typical_times(runs: list[Run], blocks: int = 4, seconds: float = 0.25) -> list[float]:
    """Idle threads spin, so each peer runs in blocks of its own. Take the best block's median."""
    medians: list[list[float]] = [[] for _ in runs]
    for _ in range(blocks):
        for run, own in zip(runs, medians, strict=True):
            time.sleep(0.1)
            times: list[float] = []
            while len(times) < 3 or sum(times) < seconds:
                times += best_times(run, rounds=1)
            own.append(statistics.median(times))
    return list(map(min, medians))


def flops_of(model: nn.Module, x: Tensor) -> int:
    """Of its products and convolutions, with attention spelled out so that it counts."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def measure(model: nn.Module, x: Tensor, peak: float) -> list[float | None]:
    """The figures of one row."""
    torch.compiler.reset()
    with patch.object(
        Program, "as_a_function", autospec=True, side_effect=Program.as_a_function
    ) as spy:
        ours, our_start = first_call(model, x, CompilerBackend(freezing=True))
    programs = [call.args[0] for call in spy.call_args_list]
    inductor, their_start = first_call(model, x, "inductor")
    unfrozen, onnx = first_call(model, x, CompilerBackend())[0], onnx_runtime(model, x)
    runs: list[Run] = [ours, unfrozen, partial(model, x), inductor, *filter(None, [onnx])]
    own, own_unfrozen, eager, theirs, *onnx_time = typical_times(runs)
    exact = copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)
    return [
        1e3 * own,
        own / eager,
        own / theirs,
        own / onnx_time[0] if onnx else None,
        our_start / their_start,
        flops_of(model, x) / own / peak,
        float((ours() - exact).norm() / (model(x) - exact).norm()),
        max(each.arena_bytes() for each in programs) / max(p.most_live_bytes() for p in programs),
        own_unfrozen / eager,
    ]


def show(name: str, figures: list[float | None]) -> None:
    print(
        "|",
        " | ".join([name, *("" if n is None else f"{n:.2f}" for n in figures)]),
        "|",
        flush=True,
    )


@torch.no_grad()
def main(names: list[str]) -> None:
    for backend in (CompilerBackend(freezing=True), "inductor"):  # what is done once in a process
        first_call(nn.Sequential(nn.Linear(64, 64), nn.GELU()), torch.randn(8, 64), backend)
    peak = peak_flops(torch.get_num_threads())
    print(f"The peak is {peak / 1e9:.0f} GFLOPS, on {torch.get_num_threads()} threads.")
    print("|", " | ".join(COLUMNS), "|")
    for group in (MODELS, OTHERS):
        rows = []
        for name in (name for name in group if name in names or not names):
            torch.manual_seed(0)
            rows.append(measure(*group[name](), peak))
            show(name, rows[-1])
        columns = ([n for n in column if n] for column in list(zip(*rows, strict=True))[1:])
        if len(rows) > 1:
            show(
                "Geometric mean",
                [None, *(statistics.geometric_mean(c) if c else None for c in columns)],
            )


if __name__ == "__main__":
    main(sys.argv[1:])
