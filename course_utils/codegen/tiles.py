"""How a product is cut up: into tiles for this processor's registers, and tasks for threads."""

from dataclasses import dataclass
from functools import cache
from itertools import product

import torch

from course_utils.codegen.indexing import Size, estimate, parts

MAX_HEIGHT = 144  # of a task
MAX_SUMS = 12_288  # floats in a task, which live on its thread's stack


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


@cache
def registers() -> tuple[int, int]:
    """How many vector registers there are, and the floats in each."""
    has = torch.cpu.get_capabilities()
    if has.get("avx512_f"):
        return 32, 16
    return (16, 8 if has.get("avx") else 4) if has["architecture"] == "x86_64" else (32, 4)


def choose_tile(columns: Size, weights: torch.dtype) -> Tile:
    """The widest that wastes little on padding. Each shape about fills the registers."""
    number, lanes = registers()
    shapes = [(6, 4), (8, 3), (8, 2)] if number == 32 else [(6, 2)]
    tiles = [Tile(rows, vectors, lanes, weights) for rows, vectors in shapes]
    return min(tiles, key=lambda t: parts(estimate(columns), t.width) * (t.vectors + 0.4))


@cache
def choose_task(
    batches: int, rows: int, depth: int, columns: int, tile: Tile, threads: int
) -> tuple[int, int]:
    """The rows and the columns of one task, so that the threads finish together and soon."""

    def time(task: tuple[int, int]) -> float:
        height, width = task
        tasks = batches * parts(rows, height) * parts(columns, width)
        sums = min(height, rows) * width
        # A task fetches its weights and its rows once, and starts and ends each row.
        overhead = depth * (3 * width + height) + 400 * min(height, rows)
        return parts(tasks, threads) * (sums * depth + overhead)

    heights = range(tile.rows, MAX_HEIGHT + 1, tile.rows)
    widths = range(tile.width, 256 + 1, tile.width)
    return min(((h, w) for h, w in product(heights, widths) if h * w <= MAX_SUMS), key=time)


def choose_queries(heads: int, queries: int, tile: Tile, threads: int) -> int:
    """For one task of attention. Packing the keys and values takes as long as six queries do."""

    def time(height: int) -> int:
        return parts(heads * parts(queries, height), threads) * (min(height, queries) + 6)

    return min(range(tile.rows, MAX_HEIGHT + 1, tile.rows), key=time)
