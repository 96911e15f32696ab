"""The memory of one call, cut down to what a picture can show."""

from dataclasses import dataclass
from itertools import accumulate

from course_utils.codegen.memory import live_bytes
from course_utils.explainer.facts import Block, Facts, Launch

MAX_LAUNCHES = 60  # with more, a repeated block shows once


@dataclass(frozen=True)
class MemoryUse:
    most_live: int  # bytes, in the arena or not
    arena: int
    without_reuse: int
    launches: list[Launch]  # those that are shown
    boxes: list[Block]  # in the arena. Their lives count along those launches
    live: list[int]  # at each of them: in the arena if there is one, or else in all


def memory_use(facts: Facts) -> MemoryUse:
    launches = [launch for launch, _ in facts.timeline]
    firsts = {launch: moment for moment, launch in reversed(list(enumerate(launches)))}
    is_shown = [len(launches) <= MAX_LAUNCHES or firsts[k] == n for n, k in enumerate(launches)]
    places = [0, *accumulate(is_shown)]
    placed = [block for block in facts.blocks if block.offset is not None]
    moved = (
        b._replace(life=range(places[b.life.start], places[b.life.stop]))
        for b in placed or facts.blocks
    )
    shown = [block for block in moved if block.life]
    live = live_bytes((block.life, block.bytes) for block in shown)
    return MemoryUse(
        most_live=max(live_bytes((b.life, b.bytes) for b in facts.blocks).values(), default=0),
        arena=max(((block.offset or 0) + block.bytes for block in placed), default=0),
        without_reuse=sum(block.bytes for block in placed),
        launches=[launch for launch, shows in zip(launches, is_shown, strict=True) if shows],
        boxes=shown if placed else [],
        live=[live[place] for place in range(places[-1])],
    )
