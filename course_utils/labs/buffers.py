"""Given to lab 23: the buffers of some real architectures, and what a plan for them costs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from matplotlib.patches import Rectangle

from course_utils.codegen.memory import ALIGNMENT, live_bytes, lives_of
from course_utils.views.charts import SKY, VERMILION, chart


@dataclass(frozen=True)
class Buffer:
    """Like the compiler's own, these have no order."""

    number: int


Buffers = tuple[dict[Buffer, int], dict[Buffer, range]]  # the bytes of each, and its life


def arena_bytes(sizes: Mapping[Any, int], offsets: Mapping[Any, int]) -> int:
    """The cost of a plan."""
    return max((offsets[buffer] + sizes[buffer] for buffer in sizes), default=0)


def most_live_bytes(sizes: Mapping[Any, int], lives: Mapping[Any, range]) -> int:
    """No plan costs less."""
    return max(live_bytes((lives[each], sizes[each]) for each in lives).values(), default=0)


def flaw_in(sizes: Mapping[Any, int], lives: Mapping[Any, range], offsets: Any) -> str:
    """Why the plan is not valid. Empty if it is."""
    if not isinstance(offsets, Mapping) or set(offsets) != set(sizes):
        return "The plan must be a dictionary with an offset for each buffer, and no others."
    for buffer, offset in offsets.items():
        if type(offset) is not int or offset < 0 or offset % ALIGNMENT:
            return f"{buffer} is at {offset!r}, which is not one of 0, {ALIGNMENT}, and so on."
    for step, live in _by_step(lives).items():
        for a, b in combinations(live, 2):
            if max(offsets[a], offsets[b]) < min(offsets[a] + sizes[a], offsets[b] + sizes[b]):
                return f"{a} and {b} overlap, and both are live in step {step}."
    return ""


def pooled_by_size(sizes: Mapping[Any, int], lives: Mapping[Any, range]) -> dict[Any, int]:
    """The naive plan: a buffer takes the place of a dead one of just its size, or new bytes."""
    offsets: dict[Any, int] = {}
    holders, end = defaultdict[int, list[Any]](list), 0
    for buffer in sorted(sizes, key=lambda buffer: lives[buffer].start):
        alike = holders[sizes[buffer]]
        if dead := [other for other in alike if lives[other].stop <= lives[buffer].start]:
            alike.remove(dead[0])
            offsets[buffer] = offsets[dead[0]]
        else:
            offsets[buffer], end = end, end + sizes[buffer]
        alike.append(buffer)
    return offsets


def show_plan(title: str, buffers: Buffers, offsets: Mapping[Buffer, int]) -> None:
    """Draw each buffer as a rectangle: its life across, and its bytes upwards."""
    sizes, lives = buffers
    cost = arena_bytes(sizes, offsets) / 1e6
    with chart(f"{title}: {cost:.1f} MB", x="step", y="offset (MB)", height=2.8) as axes:
        for buffer, life in lives.items():
            corner, height = (life.start, offsets[buffer] / 1e6), sizes[buffer] / 1e6
            axes.add_patch(Rectangle(corner, len(life), height, fc=SKY, ec="#333333", lw=0.5))
        bound = most_live_bytes(sizes, lives) / 1e6
        axes.axhline(bound, color=VERMILION, linestyle="--", label="most live at once")
        axes.set(xlim=(0, max(life.stop for life in lives.values())), ylim=(0, 1.2 * cost))
        axes.legend(loc="upper right", frameon=False, borderaxespad=0)


def _by_step(lives: Mapping[Any, range]) -> dict[int, list[Any]]:
    live = defaultdict(list)
    for buffer, life in lives.items():
        for step in life:
            live[step].append(buffer)
    return live


class Kernels:
    """A model as a planner sees it. Each step reads some buffers, and writes a new one."""

    def __init__(self) -> None:
        self._sizes: dict[Buffer, int] = {}
        self._steps: list[list[Buffer]] = []

    def step(self, floats: int, *read: Buffer) -> Buffer:
        new = Buffer(len(self._steps))
        self._sizes[new] = -(-4 * floats // ALIGNMENT) * ALIGNMENT
        self._steps.append([*read, new])
        return new

    def for_inference(self) -> Buffers:
        return self._sizes, lives_of(self._steps)

    def for_training(self) -> Buffers:
        """Going back, each step makes its operands' gradients from them and from its own."""
        forward = self._steps.copy()
        gradients = {forward[-1][-1]: forward[-1][-1]}
        for *read, written in reversed(forward):
            for operand in read:
                so_far = [gradients[operand]] if operand in gradients else []
                floats = self._sizes[operand] // 4
                gradients[operand] = self.step(floats, gradients[written], operand, *so_far)
        return self.for_inference()


def transformer(layers: int, tokens: int, width: int, hidden: int, key_width: int) -> Kernels:
    """A Llama that reads a prompt, up to its last norm."""
    model = Kernels()
    x, angles = model.step(tokens * width), model.step(tokens * 128)
    for _ in range(layers):
        normed = model.step(tokens * width, x)
        q, k, v = (model.step(tokens * each, normed) for each in (width, key_width, key_width))
        q, k = model.step(tokens * width, q, angles), model.step(tokens * key_width, k, angles)
        x = model.step(tokens * width, model.step(tokens * width, q, k, v), x)
        normed = model.step(tokens * width, x)
        gated = model.step(tokens * hidden, model.step(tokens * hidden, normed), normed)
        x = model.step(tokens * width, gated, x)
    model.step(tokens * width, x)
    return model


def unet(side: int, channels: Sequence[int]) -> Kernels:
    """Each level's result waits for the way back up."""
    model = Kernels()
    x, skips = model.step(3 * side**2), []
    for level, count in enumerate(channels):
        floats = count * (side >> level) ** 2
        skips.append((skip := model.step(floats, model.step(floats, x)), floats))
        x = model.step(floats // 4, skip)
    for skip, floats in reversed(skips):
        joined = model.step(2 * floats, model.step(floats, x), skip)
        x = model.step(floats, model.step(floats, joined))
    return model


def densenet(side: int, growth: int, blocks: Sequence[int]) -> Kernels:
    """Each layer reads the results of all the earlier ones in its block."""
    model, channels = Kernels(), 2 * growth
    x = model.step(channels * side**2)
    for level, layers in enumerate(blocks):
        pixels, features = (side >> level) ** 2, [x]
        for _ in range(layers):
            narrowed = model.step(4 * growth * pixels, model.step(channels * pixels, *features))
            features.append(model.step(growth * pixels, narrowed))
            channels += growth
        joined, channels = model.step(channels * pixels, *features), channels // 2
        x = model.step(channels * pixels // 4, model.step(channels * pixels, joined))
    return model


def mobilenet(side: int, stages: Sequence[tuple[int, int]]) -> Kernels:
    """Each stage has its channels and its blocks. A block widens six times, and narrows again."""
    model, before = Kernels(), 16
    x = model.step(before * side**2)
    for channels, blocks in stages:
        for block in range(blocks):
            wide = model.step(6 * before * side**2, x)
            side = side if block else side // 2
            filtered = model.step(6 * before * side**2, wide)
            x, before = model.step(channels * side**2, filtered, *[x] * (block > 0)), channels
    return model
