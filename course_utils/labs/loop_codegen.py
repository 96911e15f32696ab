"""Lab 21: five programs that are worth fusing, and the pictures of what fusion does to them."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule

from course_utils.graphs import calls, op_name
from course_utils.loops.bodies import bytes_moved, traffic
from course_utils.loops.launching import kernel_launched_by
from course_utils.loops.operators import decomposed
from course_utils.timing import best_times, product_speed
from course_utils.views import chart
from course_utils.views.charts import BLUE, ORANGE


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * weight, total


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


WORKLOADS: list[Callable[..., Any]] = [bias_gelu, add_rms_norm, softmax, swiglu, layer_norm]


def inputs_for(program: Callable[..., Any], rows: int, columns: int) -> list[Tensor]:
    """A vector for a weight or a bias, and otherwise a matrix."""
    names = inspect.signature(program).parameters
    return [torch.randn(columns if n in ("weight", "bias") else (rows, columns)) for n in names]


def show_traffic(generate: Callable[[GraphModule], int], rows: int, columns: int) -> None:
    """For each workload, the bytes that each of its calls moves, before and after."""
    title = f"Bytes moved on {rows}×{columns} floats. Each block is one call"
    with chart(title, x="megabytes read and written", height=3.8) as axes:
        for row, program in enumerate(WORKLOADS):
            gm = decomposed(program, *inputs_for(program, rows, columns))
            for label, shift, colour in (("op by op", -0.2, ORANGE), ("your kernels", 0.2, BLUE)):
                if colour == BLUE:
                    generate(gm)
                left = 0.0
                for node in calls(gm):
                    width, name = bytes_moved(node) / 1e6, label if not row and not left else None
                    axes.barh(row + shift, width, 0.38, left, color=colour, ec="white", label=name)
                    if colour == ORANGE and width > rows * columns * 2e-6:
                        is_narrow = width < rows * columns * 6e-6
                        place: dict[str, Any] = {
                            "ha": "center",
                            "va": "center",
                            "size": 7.5 if is_narrow else 9,
                        }
                        axes.text(left + width / 2, row + shift, op_name(node), **place)
                    left += width
        axes.set_yticks(range(len(WORKLOADS)), [program.__name__ for program in WORKLOADS])
        axes.invert_yaxis()


def show_roofline(generate: Callable[[GraphModule], int], rows: int, columns: int) -> None:
    """Time each workload op by op and as kernels. The roofs are those of a copy and a product."""
    x = torch.randn(rows, columns)
    bandwidth, peak = 2 * x.nbytes / best_times(x.clone, rounds=10)[0] / 1e9, product_speed() / 1e9
    title = "A roofline of this machine"
    with chart(
        title, x="operations for each byte moved", y="operations per ns", height=4.2
    ) as axes:
        corners = [0.03, peak / bandwidth, 4 * peak / bandwidth]
        axes.loglog(corners, [min(peak, bandwidth * at) for at in corners], color="#666666")
        axes.annotate(
            "a large product", (corners[2], peak), (0, -14), textcoords="offset points", ha="right"
        )
        axes.annotate("the speed of a copy", (1.2 * corners[0], bandwidth * corners[0]))
        for program, marker in zip(WORKLOADS, "os^Dv", strict=True):
            args = inputs_for(program, rows, columns)
            before, after = decomposed(program, *args), decomposed(program, *args)
            generate(after)
            work = sum(
                kernel.operations for kernel in map(kernel_launched_by, calls(after)) if kernel
            )
            times = best_times(partial(before, *args), partial(after, *args), rounds=10)
            points = (
                [work / traffic(before), work / traffic(after)],
                [work / t / 1e9 for t in times],
            )
            axes.scatter(
                *points, s=70, fc="none", ec=[ORANGE, BLUE], lw=1.8, marker=marker, zorder=2
            )
            axes.scatter([], [], fc="none", ec="#666666", marker=marker, label=program.__name__)
        axes.plot([], [], color=ORANGE, linewidth=6, label="op by op")
        axes.plot([], [], color=BLUE, linewidth=6, label="your kernels")
