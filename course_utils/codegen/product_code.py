"""The kernels around tile.c: a product with its epilogue, and attention."""

from collections.abc import Sequence
from pathlib import Path

import torch

from course_utils.codegen.indexing import Index, Size, count, estimate, parts, plain, step, variable
from course_utils.codegen.loop_code import numbered, over_tasks
from course_utils.codegen.products import Attention, Product
from course_utils.codegen.terms import Lowering, Term
from course_utils.codegen.tiles import MAX_CHUNK, choose_queries
from course_utils.codegen.values import Fetch, Place
from course_utils.codegen.writer import Lanes, Named, Scope, Step, Writer, loop, over_lanes
from course_utils.loops.bodies import Value
from course_utils.loops.c_code import c_float

ATTENTION = Path(__file__).with_name("attention.c").read_text("utf-8")
SUM_IN_THE_TILE = Named("sums[r][lane]", frozenset({"m", "n"}))  # what an epilogue starts from

MIN_WORK_TO_SHARE = 100_000  # multiply-adds

Loop = tuple[Size, Size]  # its size and its stride


def product_index(product: Term) -> Index:
    """The variables of its kernel: those of the batch, the row `m` and the column `n`."""
    names = [*(f"b{dim}" for dim in range(len(product.shape) - 2)), "m", "n"]
    pairs = zip(names, product.shape, strict=True)
    return tuple(0 if size == 1 else variable(name, size) for name, size in pairs)


class TileKernel:
    """Each of its tasks takes some rows. `operands` has the places of the term's sources."""

    def __init__(self, term: Product | Attention, writer: Writer, operands: Lowering) -> None:
        self._term, self._writer, self._operands = term, writer, operands
        *self._batch, self._row, _ = product_index(term)
        self._batches = {f"b{dim}": size for dim, size in enumerate(term.shape[:-2])}

    def product(self, target: Fetch, epilogue: Value) -> Step:
        """A task multiplies its rows by some panels, and stores the epilogue of each sum."""
        term, writer, left = self._term, self._writer, self._term.sources[0]
        assert isinstance(term, Product)
        (*batches, rows, columns), (height, width) = term.shape, term.task
        depth = count(left.shape[len(batches) + 1 :])
        counts = self._batches | {"down": parts(rows, height), "across": parts(columns, width)}
        tasks = estimate(count(counts.values()))

        top, task = Scope(), Scope(frozenset(self._batches), tasks)
        is_whole = isinstance(columns, int) and columns % width == 0
        rest = f"LESSER({width}, {writer.index(columns)} - first_column)"
        task.lines += [
            *self._start_of_a_task(counts, height),
            f"const long first_column = across * {width}, width = {width if is_whole else rest};",
            f"const float *rows[{height}];",
            f"ALIGNED float sums[{height}][{width}];",
            *_for_each_row([f"rows[r] = {self._row_of(left)};"]),
            *self._multiplying(depth, width),
        ]
        lanes = Lanes(variable("n", columns), "first_column", width)
        row = Scope(frozenset("m"), tasks * min(height, estimate(rows)))
        inner = Scope(frozenset("n"), estimate(count(term.shape)), lanes)
        writer.store(target, epilogue, [top, task, row, inner])
        task.lines += _for_each_row([*row.lines, *over_lanes(lanes, inner.lines)])
        return self._step(top.lines, counts, task.lines, target, depth)

    def attention(self, place: Place) -> Step:
        """A task takes some queries of one head."""
        term, writer, tile = self._term, self._writer, self._term.tile
        assert isinstance(term, Attention)
        q, keys, values, *masks = term.sources
        queries, length = term.shape[2], keys.shape[3]
        heads = estimate(count(term.shape[:2]))
        height = choose_queries(heads, estimate(queries), tile, torch.get_num_threads())
        counts = self._batches | {"down": parts(queries, height)}
        target = self._operands.fetch(place, (*self._batch, self._row, 0))
        head = [
            f"{writer.argument(tile)}, {tile.width}",
            *(self._matrix(each, "0", writer.index(each.shape[3])) for each in (keys, values)),
            f"{writer.index(q.shape[3])}, {c_float(term.scale)}",
            "first_row" if term.is_causal else writer.index(length),
        ]
        pointers = [f"queries[r] = {self._row_of(q)};", f"results[r] = &{writer.address(target)};"]
        lines = [
            *self._start_of_a_task(counts, height),
            f"const float *queries[{height}], *masks[{height}];",
            f"float *results[{height}];",
            *_for_each_row([*pointers, *(f"masks[r] = {self._row_of(mask)};" for mask in masks)]),
            f"Head head = {{{', '.join(head)}}};",
            f"attend(head, height, queries, {'masks' if masks else 0}, results);",
        ]
        return self._step([], counts, lines, target, 2 * length)

    def _start_of_a_task(self, counts: dict[str, Size], height: int) -> list[str]:
        rows = self._writer.index(self._term.shape[-2])
        return [
            *numbered(self._writer, counts),
            f"const long first_row = down * {height};",
            f"const long height = LESSER({height}, {rows} - first_row);",
        ]

    def _multiplying(self, depth: Size, width: int) -> list[str]:
        """The calls of tile.c. A convolution's window takes several, and k is the depth so far."""
        term, text = self._term, self._writer.index
        (left, right), panel = term.sources, term.tile.width
        if isinstance(term, Product) and term.is_packed:
            first = f"{self._start_of(right, self._batch)} + first_column * {text(depth)}"
            layout = f"{panel}, 1, {text(plain(depth * panel))}, width, .is_packed = 1"
            matrix = f"(Matrix){{{first} + k * {panel}, {layout}}}"
        else:
            matrix = self._matrix(right, "first_column", "width")
        outer, (runs, jump), length = self._runs_of(left)
        start = " + ".join(f"d{n} * {text(stride)}" for n, (_, stride) in enumerate(outer)) or "0"
        row = f"(Runs){{{start}, {runs}, {text(jump)}, {text(length)}}}"
        multiply = self._writer.argument(term.tile)
        lines = [
            f"{multiply}(rows, height, {row}, {matrix}, sums[0], {width}, k > 0);",
            f"k += {text(plain(runs * length))};",
        ]
        for number, (size, _) in reversed(list(enumerate(outer))):
            lines = loop(f"d{number}", text(size), lines)
        return ["long k = 0;", *lines]

    def _runs_of(self, left: Term) -> tuple[list[Loop], Loop, Size]:
        """How a row lies in memory: outer loops, the loop over its runs, and a run's length."""
        loops: list[Loop] = [(1, 1)]  # from the innermost out
        for size, stride in reversed(self._loops_of(left, [*self._batch, self._row])):
            if stride == count(loops[-1]):
                loops[-1] = count([loops[-1][0], size]), loops[-1][1]
            elif size != 1:
                loops.append((size, stride))
        (length, _), *outer = loops
        runs = outer.pop(0) if outer and outer[0][0] * length <= MAX_CHUNK else (1, 0)
        return outer[::-1], runs, length

    def _matrix(self, term: Term, column: str, columns: str) -> str:
        """One that is read where it lies, from this column on."""
        down, across = (self._writer.index(s) for _, s in self._loops_of(term, self._batch))
        first = f"{self._start_of(term, self._batch)} + {column} * {across}"
        panels = f"{self._term.tile.width} * {across}"
        return f"(Matrix){{{first}, {down}, {across}, {panels}, {columns}}}"

    def _loops_of(self, term: Term, index: Sequence[Size]) -> list[Loop]:
        """Those over the dimensions that follow the index."""
        rest = [variable(f"k{dim}", size) for dim, size in enumerate(term.shape[len(index) :])]
        position = self._fetch(term, [*index, *rest]).position.index
        return [(name.size, step(position, name)) for name in rest]

    def _row_of(self, term: Term) -> str:
        return self._start_of(term, [*self._batch, self._row])

    def _start_of(self, term: Term, index: Sequence[Size]) -> str:
        """The address of the first element whose index begins like this."""
        zeros = [0] * (len(term.shape) - len(index))
        return f"&{self._writer.address(self._fetch(term, [*index, *zeros]))}"

    def _fetch(self, term: Term, index: Sequence[Size]) -> Fetch:
        found = self._operands.at(term, index)
        assert isinstance(found, Fetch)
        return found

    def _step(
        self, top: list[str], counts: dict[str, Size], task: list[str], target: Fetch, depth: Size
    ) -> Step:
        work = count([*self._term.shape, depth])
        is_shared = not isinstance(work, int) or work >= MIN_WORK_TO_SHARE
        lines = [*top, *over_tasks(self._writer, count(counts.values()), task, is_shared)]
        return self._writer.step(lines, target.buffer, is_shared, parts(work, 4))


def _for_each_row(lines: list[str]) -> list[str]:
    return loop("r", "height", ["const long m = first_row + r;", *lines])
