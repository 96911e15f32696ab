"""The kernels around tile.c: a product with its epilogue, and attention."""

from collections.abc import Callable
from pathlib import Path

import torch

from course_utils.loops.bodies import Value
from course_utils.loops.c_code import c_float
from solutions.compiler.codegen.indexing import (
    Index,
    Size,
    count,
    estimate,
    parts,
    plain,
    step,
    variable,
)
from solutions.compiler.codegen.loop_code import numbered, over_tasks
from solutions.compiler.codegen.products import Attention, Product
from solutions.compiler.codegen.terms import Lowering, Term
from solutions.compiler.codegen.tiles import Tile, choose_task
from solutions.compiler.codegen.values import Fetch, Place
from solutions.compiler.codegen.writer import Lanes, Named, Scope, Step, Writer, loop, over_lanes

ATTENTION = Path(__file__).with_name("attention.c").read_text("utf-8")

CHUNK = 384  # the most that tile.c takes in several runs
MAX_QUERIES = 48  # as in attention.c
MIN_WORK_TO_SHARE = 100_000  # multiply-adds


def product_index(product: Term) -> Index:
    """The variables of its kernel: those of the batch, the row `m` and the column `n`."""
    names = [*(f"b{dim}" for dim in range(len(product.shape) - 2)), "m", "n"]
    pairs = zip(names, product.shape, strict=True)
    return tuple(0 if size == 1 else variable(name, size) for name, size in pairs)


def sum_in_the_tile(product: Product) -> Value:
    """What an epilogue reads in place of the product's element."""
    return Named("sums[r][lane]", frozenset({"m", "n"}))


def write_product(
    writer: Writer, product: Product, operands: Lowering, target: Fetch, epilogue: Value
) -> Step:
    """A task multiplies some rows by some panels, and stores the epilogue of each sum."""
    (left, right), tile = product.sources, product.tile
    *batch, row, _ = product_index(product)
    *batches, rows, columns = product.shape
    depth = count(left.shape[len(batch) + 1 :])
    sizes = map(estimate, (count(batches), rows, depth, columns))
    height, width = choose_task(*sizes, tile, torch.get_num_threads())
    counts = _batch_sizes(product) | {"down": parts(rows, height), "across": parts(columns, width)}
    tasks = count(counts.values())

    top, task = Scope(), Scope(frozenset(_batch_sizes(product)), estimate(tasks))
    is_whole = isinstance(columns, int) and columns % width == 0
    rest = f"LESSER({width}, {writer.index(columns)} - across * {width})"
    task.lines += [
        *numbered(writer, counts),
        f"const long height = LESSER({height}, {writer.index(rows)} - down * {height});",
        f"const long width = {width if is_whole else rest};",
        f"const float *rows[{height}];",
        f"ALIGNED float sums[{height}][{width}];",
    ]
    this_row = f"const long m = down * {height} + r;"
    start = _start_of(writer, operands, left, [*batch, row])
    task.lines += loop("r", "height", [this_row, f"rows[r] = {start};"])

    outer, (runs, jump), length = _depth_loops(left, [*batch, row], operands)
    if product.is_packed:
        first = f"{_start_of(writer, operands, right, batch)} + across * {width} * {writer.index(depth)}"
        layout = f"{tile.width}, 1, {writer.index(plain(depth * tile.width))}"
        matrix = f"(Matrix){{{first} + k * {tile.width}, {layout}, width}}"
    else:
        matrix = _matrix(writer, operands, right, batch, tile, f"across * {width}", "width")
    names = [f"d{number}" for number in range(len(outer))]
    offset = " + ".join(f"{n} * {writer.index(s)}" for n, (_, s) in zip(names, outer, strict=True))
    call = [
        f"{writer.argument(tile)}(rows, height, {offset or 0}, {runs}, {writer.index(jump)}, "
        f"{writer.index(length)}, {matrix}, sums[0], {width}, k > 0);",
        f"k += {writer.index(plain(runs * length))};",
    ]
    for name, (size, _) in reversed(list(zip(names, outer, strict=True))):
        call = loop(name, writer.index(size), call)
    task.lines += ["long k = 0;", *call]

    lanes = Lanes(variable("n", columns), f"across * {width}", "width", width)
    each_row = Scope(frozenset("m"), estimate(tasks) * min(height, estimate(rows)))
    inner = Scope(frozenset("n"), estimate(count(product.shape)), lanes)
    writer.store(target, epilogue, [top, task, each_row, inner])
    task.lines += loop("r", "height", [this_row, *each_row.lines, *over_lanes(lanes, inner.lines)])
    return _finish(writer, top.lines, tasks, task.lines, target, count([*product.shape, depth]))


def write_attention(writer: Writer, term: Attention, operands: Lowering, place: Place) -> Step:
    """A task takes some queries of one head."""
    (q, keys, values, *masks), tile = term.sources, term.tile
    *batch, row, _ = product_index(term)
    queries, length = term.shape[2], values.shape[2]
    blocks = parts(queries, MAX_QUERIES)
    # Evenly, and in whole tiles.
    height = MAX_QUERIES
    if isinstance(queries, int):
        height = parts(parts(queries, blocks), tile.rows) * tile.rows
    # With a causal mask later queries take longer, so each thread should get some of those.
    counts = _batch_sizes(term) | {"down": parts(queries, height)}
    target = operands.fetch(place, (*batch, row, 0))
    each_row = [
        f"const long m = down * {height} + r;",
        f"queries[r] = {_start_of(writer, operands, q, [*batch, row])};",
        f"results[r] = &{writer.address(target)};",
        *(f"masks[r] = {_start_of(writer, operands, mask, [*batch, row])};" for mask in masks),
    ]
    head = [
        *(writer.argument(tile), str(tile.width)),
        *(_matrix(writer, operands, m, batch, tile, "0", writer.index(m.shape[3])) for m in (keys, values)),
        writer.index(q.shape[3]),
        c_float(term.scale),
        f"down * {height}" if term.is_causal else writer.index(length),
    ]
    lines = [
        *numbered(writer, counts),
        f"const long height = LESSER({height}, {writer.index(queries)} - down * {height});",
        f"const float *queries[{height}], *masks[{height}];",
        f"float *results[{height}];",
        *loop("r", "height", each_row),
        f"attend((Head){{{', '.join(head)}}}, height, queries, {'masks' if masks else 0}, results);",
    ]
    return _finish(writer, [], count(counts.values()), lines, target, count([*term.shape, length, 4]))


def _finish(
    writer: Writer, before: list[str], tasks: Size, lines: list[str], target: Fetch, work: Size
) -> Step:
    is_shared = not isinstance(work, int) or work >= MIN_WORK_TO_SHARE
    lines = [*before, *over_tasks(writer, tasks, lines, is_shared)]
    return writer.step(lines, target.buffer, is_shared, parts(work, 4))


def _batch_sizes(term: Term) -> dict[str, Size]:
    return {f"b{dim}": size for dim, size in enumerate(term.shape[:-2])}


def _first(operands: Lowering, term: Term, index: list[Size], rest: Callable[[int], Size]) -> Fetch:
    found = operands.at(term, [*index, *map(rest, range(len(index), len(term.shape)))])
    assert isinstance(found, Fetch)
    return found


def _start_of(writer: Writer, operands: Lowering, term: Term, index: list[Size]) -> str:
    """The address of the first element whose index begins like this."""
    return f"&{writer.address(_first(operands, term, index, lambda dim: 0))}"


def _matrix(writer: Writer, operands: Lowering, term: Term, batch: list[Size], tile: Tile, column: str, columns: str) -> str:
    """One that is read where it lies, from this column on."""
    names = {dim: variable(f"k{dim}", term.shape[dim]) for dim in (len(batch), len(batch) + 1)}
    position = _first(operands, term, batch, names.__getitem__).position.index
    down, across = (writer.index(step(position, name)) for name in names.values())
    first = f"{_start_of(writer, operands, term, batch)} + {column} * {across}"
    return f"(Matrix){{{first}, {down}, {across}, {tile.width} * {across}, {columns}}}"


def _depth_loops(
    left: Term, index: list[Size], operands: Lowering
) -> tuple[list[tuple[Size, Size]], tuple[int, Size], Size]:
    """How a row lies in memory: outer loops, the loop over runs, and the length of a run.

    Each loop is its size and its stride.
    """
    depth = {dim: variable(f"k{dim}", left.shape[dim]) for dim in range(len(index), len(left.shape))}
    position = _first(operands, left, index, depth.__getitem__).position.index
    loops: list[tuple[Size, Size]] = [(1, 1)]  # from the innermost out
    for name in (name for name in reversed(depth.values()) if name.size != 1):
        size, stride = loops[-1]
        if step(position, name) == plain(size * stride):
            loops[-1] = count([size, name.size]), stride
        else:
            loops.append((name.size, step(position, name)))
    (length, _), *outer = loops
    fits = bool(outer) and outer[0][0] * length <= CHUNK
    runs = outer.pop(0) if fits else (1, 0)
    return outer[::-1], runs, length
