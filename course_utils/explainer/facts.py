"""What `explain` finds out, whichever compiler it watched."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

from torch.fx import Node

from course_utils.codegen.writer import PRODUCT
from course_utils.graphs import spelling


class Site(NamedTuple):
    """A line of source."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"line {self.line} of {name_of(self.file)}"


def name_of(file: str) -> str:
    """A notebook's kernel makes up a file for each cell."""
    return "a cell" if re.search(r"ipykernel_\d+|<ipython-input", file) else Path(file).name


class Op(NamedTuple):
    name: str
    stack: tuple[Site, ...]  # the lines that led to it, from the outermost in

    @property
    def site(self) -> Site | None:
        return self.stack[-1] if self.stack else None


def op_of(node: Node) -> Op:
    return Op(re.sub(r"^(\w+\.\w+)\.\w+$", r"\1", spelling(node)), _stack(node.stack_trace or ""))


@cache
def _stack(trace: str) -> tuple[Site, ...]:
    frames = re.findall(r'^\s*File "(.+)", line (\d+), in (.+)$', trace, re.MULTILINE)
    return tuple(Site(file, int(line), function) for file, line, function in frames)


@dataclass(frozen=True)
class Launch:
    """A call of a generated kernel, or of a library. Those of a repeated block are equal."""

    name: str = field(compare=False)
    ops: tuple[Op, ...]
    bytes: int  # read and written, if each element is touched once
    operations: int  # of arithmetic
    is_a_product: bool
    code: str = field(default="", compare=False)
    why_left: str = ""  # to ATen. A generated kernel has no reason


class Block(NamedTuple):
    """Memory that is live during some launches."""

    life: range
    bytes: int
    offset: int | None = None  # in the arena, if it lies there


@dataclass(frozen=True, eq=False)
class Listing:
    """What one compiled graph does when it is called."""

    launches: list[Launch]
    blocks: list[Block]


@dataclass
class Change:
    """What the passes of one name did, over all graphs."""

    erased: Counter[Op] = field(default_factory=Counter)
    created: Counter[Op] = field(default_factory=Counter)


class Setback(NamedTuple):
    """A graph break, or a recompilation."""

    site: Site
    reason: str
    inputs: int  # the number of the set that met it, from 1


@dataclass
class Facts:
    title: str
    backend: str
    inputs: list[str]  # each set, in words
    eager: float = 0  # seconds for a call
    compiled: float = 0
    difference: float | None = None  # the largest from eager's results, over their largest value
    stages: dict[str, float] = field(default_factory=dict)  # seconds, in the first call
    changes: dict[str, Change] = field(default_factory=dict)
    captured: Counter[Op] = field(default_factory=Counter)
    graphs: int = 0
    breaks: list[Setback] = field(default_factory=list)
    recompilations: list[Setback] = field(default_factory=list)
    given_up: list[Setback] = field(default_factory=list)  # at Dynamo's limit of recompilations
    notices: list[str] = field(default_factory=list)
    could_freeze: bool = False
    timeline: list[tuple[Launch, float]] = field(default_factory=list)  # of one call, with seconds
    blocks: list[Block] = field(default_factory=list)  # their lives count along the timeline
    bandwidth: float = 0  # bytes a second
    peak: float = 0  # operations a second


@dataclass(frozen=True)
class Kernel:
    """All the equal launches in one call."""

    launch: Launch
    calls: int
    seconds: float  # of them all

    @property
    def intensity(self) -> float:
        return self.launch.operations / max(self.launch.bytes, 1)

    @property
    def speed(self) -> float:
        return self.calls * self.launch.operations / self.seconds

    @property
    def site(self) -> Site | None:
        """Of its product, or else of its first op."""
        ops = sorted(self.launch.ops, key=lambda op: not PRODUCT.search(op.name))
        return next((op.site for op in ops if op.site), None)

    def is_bound_by_memory(self, facts: Facts) -> bool:
        return self.intensity * facts.bandwidth < facts.peak

    def share_of_the_roof(self, facts: Facts) -> float:
        least = max(self.launch.bytes / facts.bandwidth, self.launch.operations / facts.peak)
        return self.calls * least / self.seconds


def kernels_of(facts: Facts) -> list[Kernel]:
    """The one that takes longest comes first."""
    times: dict[Launch, list[float]] = {}
    for launch, seconds in facts.timeline:
        times.setdefault(launch, []).append(seconds)
    kernels = (Kernel(launch, len(own), sum(own)) for launch, own in times.items())
    return sorted(kernels, key=lambda kernel: -kernel.seconds)
