"""Count the cycles of a product, by walking through the loops of tile.c on a simple processor."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from functools import cache
from itertools import islice, product

from course_utils.codegen.indexing import parts
from course_utils.codegen.tiles import CHUNK, MAX_CHUNK, Blocking, Processor, Sizes

LAPTOP = Processor(registers=16, lanes=8, cache=512 * 1024, threads=4)
SERVER = Processor(registers=32, lanes=16, cache=1024 * 1024, threads=16)
PHONE = Processor(registers=32, lanes=4, cache=128 * 1024, threads=4)

ONE_SIZE = Blocking(tile_rows=4, vectors=2, task_rows=64, panels=4)  # the naive answer

# What a core can begin in one cycle.
MULTIPLY_ADDS, LOADS, INSTRUCTIONS = 2, 2, 4
LATENCY = 4  # cycles, until the result of a multiply-add can be added to
SPILLED_LATENCY = 10  # the same, if it goes through memory
BYTES_IN_A_CYCLE = 16  # from beyond the core's own cache

KINDS = "useful work", "padding", "a tile's stalls", "starting and ending", "cache misses"


def cycles(sizes: Sizes, blocking: Blocking, processor: Processor) -> int:
    """Until the last thread has finished."""
    return round(max(sum(spent.values()) for spent in simulate(sizes, blocking, processor)))


def simulate(sizes: Sizes, blocking: Blocking, processor: Processor) -> list[dict[str, float]]:
    """For each thread, its cycles of each kind. Each takes an equal run of consecutive tasks."""
    width = blocking.panels * blocking.vectors * processor.lanes
    starts = (
        range(sizes.batches),
        range(0, sizes.rows, blocking.task_rows),
        range(0, sizes.columns, width),
    )
    tasks = list(product(*starts))
    waiting, threads = iter(tasks), []
    for share in _evenly(len(tasks), processor.threads):
        core = _Core(processor)
        for batch, row, column in islice(waiting, share):
            rows = range(row, min(row + blocking.task_rows, sizes.rows))
            columns = range(column, min(column + width, sizes.columns))
            core.run_task(batch, rows, columns, sizes.depth, blocking)
        threads.append(core.spent)
    return threads


@cache
def cycles_of_a_step(rows: int, vectors: int, registers: int) -> float:
    """Of a tile. A total that finds no register is loaded and stored in every step."""
    totals = rows * vectors
    spilled = max(totals + vectors + 1 - registers, 0)
    loads = rows + vectors + spilled
    instructions = totals + loads + spilled + 4  # the loop itself takes four
    latency = SPILLED_LATENCY if spilled else LATENCY
    return max(totals / MULTIPLY_ADDS, loads / LOADS, instructions / INSTRUCTIONS, latency)


class _Core:
    def __init__(self, processor: Processor) -> None:
        self.spent = dict.fromkeys(KINDS, 0.0)
        self._processor = processor
        self._cached, self._cached_bytes = OrderedDict[Hashable, int](), 0

    def run_task(
        self, batch: int, rows: range, columns: range, depth: int, blocking: Blocking
    ) -> None:
        width = blocking.vectors * self._processor.lanes
        heights = Counter(_evenly(len(rows), parts(len(rows), blocking.tile_rows)))
        self.spent["starting and ending"] += 100 + 25 * len(rows)
        done = 0
        while done < depth:
            steps = CHUNK if depth - done > MAX_CHUNK else depth - done
            for panel, first in enumerate(columns[::width]):
                self._use(("left", batch, rows, done), len(rows) * steps)
                self._use(("right", batch, first, done), steps * width)
                self._use(("sums", panel), blocking.task_rows * width)
                filled = min(columns.stop - first, width) / self._processor.lanes
                for height, tiles in heights.items():
                    self._run_tiles(tiles, height, blocking.vectors, filled, steps)
            done += steps

    def _run_tiles(self, tiles: int, rows: int, vectors: int, filled: float, steps: int) -> None:
        """Of their vectors, only `filled` hold columns of the matrix."""
        step, turns = cycles_of_a_step(rows, vectors, self._processor.registers), tiles * steps
        self.spent["useful work"] += turns * rows * filled / MULTIPLY_ADDS
        self.spent["padding"] += turns * rows * (vectors - filled) / MULTIPLY_ADDS
        self.spent["a tile's stalls"] += turns * (step - rows * vectors / MULTIPLY_ADDS)
        self.spent["starting and ending"] += tiles * (20 + rows * vectors)

    def _use(self, block: Hashable, floats: int) -> None:
        """When the cache is full, the block that was used least recently leaves it."""
        if block in self._cached:
            self._cached.move_to_end(block)
            return
        self.spent["cache misses"] += 4 * floats / BYTES_IN_A_CYCLE
        self._cached[block] = 4 * floats
        self._cached_bytes += 4 * floats
        while self._cached_bytes > self._processor.cache:
            self._cached_bytes -= self._cached.popitem(last=False)[1]


def _evenly(total: int, shares: int) -> list[int]:
    return [total // shares + (share < total % shares) for share in range(shares)]
