"""The pictures of lab 22."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import torch

from course_utils.codegen.tiles import MAX_ROWS, Blocking, Processor, Sizes, registers
from course_utils.labs.products.running import peak_flops, tile_flops
from course_utils.labs.products.simulator import KINDS, simulate
from course_utils.views import chart
from course_utils.views.charts import BLUE, GREEN, ORANGE, PURPLE, SKY, SMALL_TEXT_POINTS


def show_tile_speeds(write_tile: Callable[[int, int], str]) -> None:
    """Time a tile of each shape."""
    heights, widths = range(1, MAX_ROWS + 1), range(1, 6)
    shapes = list(product(heights, widths))
    shares = 100 * torch.tensor(tile_flops(write_tile, shapes)) / peak_flops(1)
    title = f"Your tiles, in % of one core's peak. It has {registers()[0]} vector registers"
    with chart(title, x="rows of the tile", y="vectors in a row") as axes:
        extent = 0.5, len(heights) + 0.5, 0.5, len(widths) + 0.5
        grid = shares.view(len(heights), len(widths)).T
        axes.imshow(grid, "Blues", vmin=0, vmax=100, origin="lower", extent=extent, aspect="auto")
        for (rows, vectors), share in zip(shapes, shares.tolist(), strict=True):
            colour = "white" if share > 60 else "black"
            axes.text(rows, vectors, f"{share:.0f}", color=colour, ha="center", va="center")


def show_threads(sizes: Sizes, processor: Processor, **blockings: Blocking) -> None:
    """What each thread of the simulator spends its cycles on, for each keyword."""
    names, threads = [], []
    for name, blocking in blockings.items():
        threads += simulate(sizes, blocking, processor)
        names += [f"{name}: thread {number}" for number in range(processor.threads)]
    title = f"{sizes.rows}×{sizes.depth} times {sizes.depth}×{sizes.columns}, simulated"
    with chart(title, x="thousands of cycles", height=1.6 + 0.22 * len(names)) as axes:
        ends = torch.zeros(len(names))
        for kind, colour in zip(KINDS, (BLUE, SKY, ORANGE, GREEN, PURPLE), strict=True):
            lengths = torch.tensor([spent[kind] / 1000 for spent in threads])
            axes.barh(names, lengths, left=ends, color=colour, label=kind)
            ends = ends + lengths
        axes.set_xlim(0, 1.5 * float(ends.max()))  # room for the legend
        axes.invert_yaxis()


def show_shares(seconds: Mapping[str, Sequence[float]], operations: Sequence[int]) -> None:
    """For each program, the library's speed and yours. `seconds` has their times, in that order."""
    peak = peak_flops(torch.get_num_threads())
    title = f"Speed on this machine, whose peak is {peak / 1e9:.0f} GFLOPS"
    with chart(title, x="% of the peak", height=1.3 + 0.55 * len(seconds)) as axes:
        for side, label in enumerate(("the library", "yours")):
            pairs = zip(operations, seconds.values(), strict=True)
            shares = [100 * work / times[side] / peak for work, times in pairs]
            rows = [row - 0.2 + 0.4 * side for row in range(len(seconds))]
            bars = axes.barh(rows, shares, 0.38, label=label)
            texts = [f"{1000 * times[side]:.2f} ms" for times in seconds.values()]
            axes.bar_label(bars, texts, padding=3, fontsize=SMALL_TEXT_POINTS)
        axes.set_yticks(range(len(seconds)), list(seconds))
        axes.set_xlim(0, max(110, 1.2 * axes.get_xlim()[1]))  # room for the times
        axes.invert_yaxis()
