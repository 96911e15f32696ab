"""How a product is cut up: into tiles for a processor's registers, and tasks for its threads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from course_utils.codegen.indexing import parts
from course_utils.errors import CourseError

CHUNK, MAX_CHUNK = 256, 384  # as in tile.c
MAX_ROWS, MAX_VECTORS = 8, 6  # of a tile
MAX_SUMS = 12_288  # floats in a task, which live on its thread's stack
MAX_QUERIES = 144  # in a task of attention, whose scores live there too


@dataclass(frozen=True)
class Processor:
    registers: int  # for vectors. There are 16 or more
    lanes: int  # floats in a vector
    cache: int  # bytes that each core has to itself
    threads: int


class Sizes(NamedTuple):
    """Of `[batches, rows, depth]` times `[batches, depth, columns]`."""

    rows: int
    depth: int
    columns: int
    batches: int = 1


class Blocking(NamedTuple):
    """A tile has `tile_rows` rows of `vectors` vectors. A task has `task_rows` rows of `panels`."""

    tile_rows: int
    vectors: int
    task_rows: int
    panels: int


@dataclass(frozen=True)
class Tile:
    """Sums that stay in registers: some rows, each of some vectors. See tile.c."""

    rows: int
    vectors: int
    lanes: int
    weights: torch.dtype  # as they are packed

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


ChooseBlocking = Callable[[Sizes, Processor], Blocking]


@cache
def registers() -> tuple[int, int]:
    """How many vector registers there are, and the floats in each."""
    has = torch.cpu.get_capabilities()
    if has.get("avx512_f"):
        return 32, 16
    return (16, 8 if has.get("avx") else 4) if has["architecture"] == "x86_64" else (32, 4)


def this_processor() -> Processor:
    """Not every system tells the size of its cache, and few are below this one."""
    size = max(torch.cpu.get_capabilities().get("l2_cache_size", 0), 256 * 1024)
    return Processor(*registers(), size, torch.get_num_threads())


def fault_in(blocking: object, processor: Processor) -> str:
    """Why no kernel can be written for it. Empty if one can."""
    if not isinstance(blocking, Blocking) or not all(type(n) is int and n > 0 for n in blocking):
        return f"Expected a Blocking of whole numbers above 0, got {blocking!r}."
    if blocking.tile_rows > MAX_ROWS or blocking.vectors > MAX_VECTORS:
        return f"The tile of {blocking} is over {MAX_ROWS} rows or {MAX_VECTORS} vectors."
    sums = blocking.task_rows * blocking.panels * blocking.vectors * processor.lanes
    return f"A task of {blocking} has {sums} sums, over {MAX_SUMS}." if sums > MAX_SUMS else ""


@lru_cache(1024)
def blocking_by(choose: ChooseBlocking, sizes: Sizes, processor: Processor) -> Blocking:
    """A model's layers repeat their sizes, so most of them need no search."""
    blocking = choose(sizes, processor)
    if fault := fault_in(blocking, processor):
        raise CourseError(f"For {sizes}: {fault}")
    return blocking


def choose_queries(heads: int, queries: int, tile: Tile, threads: int) -> int:
    """For one task of attention. Packing the keys and values takes as long as six queries do."""

    def time(height: int) -> int:
        return parts(heads * parts(queries, height), threads) * (min(height, queries) + 6)

    return min(range(tile.rows, MAX_QUERIES + 1, tile.rows), key=time)
