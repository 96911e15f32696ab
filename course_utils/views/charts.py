"""Charts in the course's style."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, cast

from IPython.display import Image
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor
from torch.fx import Node

from course_utils.graphs import communicates
from course_utils.headless import is_headless
from course_utils.views.pictures import show_picture

WIDTH_INCHES = 6.8
PIXELS_PER_INCH = 90
SMALL_TEXT_POINTS = 9  # 11 pixels on the page

ORANGE = "#E69F00"
BLUE = "#0072B2"
GREEN = "#009E73"
VERMILION = "#D55E00"
PURPLE = "#CC79A7"
SKY = "#56B4E9"

# Before is orange and after is blue, in graphs and charts alike.
SERIES = [ORANGE, BLUE, GREEN, PURPLE, VERMILION, SKY]


@contextmanager
def chart(title: str, x: str, y: str = "", height: float = 3.4) -> Iterator[Axes]:
    """Give matplotlib axes to draw on, and show them when the block ends."""
    figure = Figure(figsize=(WIDTH_INCHES, height), layout="constrained", facecolor="white")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_prop_cycle(color=SERIES)
    axes.spines[["top", "right"]].set_visible(False)
    yield axes
    if is_headless():
        return
    if len(axes.get_legend_handles_labels()[1]) > 1:
        axes.legend(edgecolor="#CCCCCC")  # with no frame, its markers pass for data
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=2 * PIXELS_PER_INCH)
    # Colab's IPython has no `alt=`.
    width = round(WIDTH_INCHES * PIXELS_PER_INCH)
    show_picture(Image(png.getvalue(), width=width, metadata={"alt": title}))


def show_histogram(title: str = "Calls in the graph", **histograms: Mapping[str, int]) -> None:
    """Draw op counts as bars, one series for each keyword: `before=..., after=...`."""
    names = list(dict.fromkeys(name for counts in histograms.values() for name in counts))
    thickness = 0.8 / max(len(histograms), 1)
    height = 1.1 + len(names) * (0.12 + 0.15 * len(histograms))
    with chart(title, x="calls (nodes)", height=height) as axes:
        for index, (label, counts) in enumerate(histograms.items()):
            rows = [row - 0.4 + (index + 0.5) * thickness for row in range(len(names))]
            bars = axes.barh(rows, [counts.get(name, 0) for name in names], thickness, label=label)
            axes.bar_label(bars, padding=3, fontsize=SMALL_TEXT_POINTS)
        axes.set_yticks(range(len(names)), names)
        axes.invert_yaxis()
        axes.margins(x=0.25)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def show_tiles(allowed: Tensor, block: int, title: str) -> None:
    """Draw a query-by-key mask under its grid of tiles, hatching those that allow nothing."""
    queries, keys = allowed.shape
    height = min(1 + 4 * queries / keys, 4.4)
    with chart(title, x="key position", y="query position", height=height) as axes:
        shades = ListedColormap(["white", SKY])
        axes.imshow(allowed, cmap=shades, vmin=0, vmax=1, extent=(0, keys, queries, 0))
        for row, column in product(range(0, queries, block), range(0, keys, block)):
            tile = allowed[row : row + block, column : column + block]
            hatch = None if tile.any() else "////"
            size = tile.shape[1], tile.shape[0]
            axes.add_patch(Rectangle((column, row), *size, fill=False, hatch=hatch, ec="#777777"))
        axes.set(xticks=range(0, keys, block), yticks=range(0, queries, block))
        legend = [
            Patch(color=SKY, label="allowed"),
            Patch(fill=False, label="computed, masked"),
            Patch(fill=False, hatch="////", label="skipped"),
        ]
        axes.legend(handles=legend, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def show_timeline(title: str, lanes: Sequence[str], **schedules: Sequence[Any]) -> None:
    """Draw the slots of schedules as bars on their lanes, named where there is room.

    A bar's colour says whether its task computes or communicates, whichever lane it is on.
    """
    rows = list(product(schedules, range(len(lanes))))
    longest = max((slot.end for slots in schedules.values() for slot in slots), default=0)
    with chart(title, x="time (ms)", height=1.3 + 0.5 * len(rows)) as axes:
        named_bars = []
        for row, (label, lane) in enumerate(rows):
            for slot in (slot for slot in schedules[label] if slot.lane == lane):
                start, width = 1e3 * slot.start, 1e3 * (slot.end - slot.start)
                colour = ORANGE if _is_communication(slot.task, lanes[lane]) else SKY
                [bar] = axes.barh(row, width, 0.86, start, color=colour, ec="white", linewidth=0.4)
                named_bars.append((bar, slot.task))
        names = [f"{label.replace('_', ' ')}:\n{lanes[lane]} lane" for label, lane in rows]
        axes.set_yticks(range(len(rows)), names)
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlim=(0, 1e3 * longest or 1))
        for boundary in range(len(lanes), len(rows), len(lanes)):
            axes.axhline(boundary - 0.5, color="#BBBBBB", linewidth=0.6)
        legend = [Patch(color=SKY, label="computation"), Patch(color=ORANGE, label="communication")]
        figure = cast(Figure, axes.figure)
        figure.legend(handles=legend, frameon=False, loc="outside lower right", ncols=2)
        if not is_headless():
            figure.draw_without_rendering()  # the bars have no size in pixels until then
            for bar, task in named_bars:
                _name_bar(axes, bar, task)


def _is_communication(task: object, lane: str) -> bool:
    """A node says what it does. For any other task there is only the name of its lane to go by."""
    return communicates(task) if isinstance(task, Node) else lane == "link"


def _name_bar(axes: Axes, bar: Rectangle, task: object) -> None:
    """Write the task's name in its bar, across or upright. Failing that, try it on more lines."""
    names = [str(task), str(task).replace("_", "\n")]
    x, y = bar.get_center()
    room = bar.get_window_extent()
    for name, angle in product(names, (0, 90)):
        text = axes.text(x, y, name, rotation=angle, size=SMALL_TEXT_POINTS)
        text.set(ha="center", va="center", linespacing=1, in_layout=False)
        extent = text.get_window_extent()
        if extent.width < room.width and extent.height < room.height:
            return
        text.remove()
