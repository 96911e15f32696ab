"""A kernel of plain loops. Threads share its rows, and vectors run along each."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from course_utils.codegen.indexing import Size, Variable, count, estimate, parts, plain, step
from course_utils.codegen.terms import Lowering
from course_utils.codegen.values import Fetch
from course_utils.codegen.writer import Lanes, Scope, Step, Writer, loop, over_lanes
from course_utils.loops.bodies import Value

MIN_WORK_TO_SHARE = 20_000  # operations. The team is awake, so this is far less than lab 21's
MIN_ROWS = 32  # with fewer, threads also share each row
LONG_ROW = 1024
LINE = 16  # floats in a line of the cache
MAX_TOTALS_IN_REGISTERS = 64


def write_loops(
    writer: Writer, loops: Sequence[Variable], target: Fetch, value: Value, lowering: Lowering
) -> Step:
    """Store the value for each turn of the loops, which are given from the outermost in."""
    rows, merged, length = _merge_inner_loops(list(loops), lowering)
    has_totals = bool(merged) and any(merged[-1].name in r.variables for r in lowering.reductions)
    if has_totals and not _lies_across(merged[-1], lowering):
        rows, merged, length, has_totals = list(loops), [], 1, False
    # A transposed read uses the rest of each line in the next rows, so those should come next.
    across = _transposed(rows, merged, lowering) if estimate(length) > MIN_ROWS else []
    outer = {row.name: row.size for row in rows if row not in across}
    width = LINE if across else _lanes(length, count(outer.values()), has_totals, lowering)
    blocks = 1 if width == length else parts(length, width)
    counts = outer | {"block": blocks} | {row.name: row.size for row in across}
    tasks = count(counts.values())

    top, task = Scope(), Scope(frozenset(row.name for row in rows), estimate(tasks))
    task.lines += numbered(writer, counts)
    if merged:
        top.lines += [f"const long {each.name} = 0;" for each in merged[:-1]]
        first, most = f"block * {writer.index(width)}", writer.index(width)
        if width != length and not (isinstance(length, int) and length % width == 0):
            most = f"LESSER({width}, {writer.index(length)} - {first})"
        task.lines.append(f"const long width = {most};")
        lanes = Lanes(merged[-1], first, estimate(width))
        inner = Scope(frozenset(each.name for each in merged), estimate(tasks * width), lanes)
        writer.store(target, value, [top, task, inner])
        # With a loop for each part of a `cat`, the C compiler sees that none needs a branch.
        seams = sorted(lowering.seams[merged[-1]]) if blocks == len(merged) == 1 else []
        for start, end in pairwise([0, *seams, "width"]):
            task.lines += over_lanes(lanes, inner.lines, str(start), str(end))
    else:
        writer.store(target, value, [top, task])

    elements = count(each.size for each in loops)
    operations = sum(writer.turns.values())
    is_large = operations >= MIN_WORK_TO_SHARE or not isinstance(elements, int)
    # Two rows of a scatter may have one target, and then the last must win.
    is_shared = is_large and tasks != 1 and not target.position.gathered
    lines = [*top.lines, *over_tasks(writer, tasks, task.lines, is_shared)]
    work = plain(elements * max(operations // estimate(elements), 1))
    return writer.step(lines, target.buffer, is_shared, work)


def over_tasks(writer: Writer, tasks: Size, lines: list[str], is_shared: bool) -> list[str]:
    return [*["#pragma omp for nowait"] * is_shared, *loop("task", writer.index(tasks), lines)]


def numbered(writer: Writer, sizes: dict[str, Size]) -> list[str]:
    """Lines that take the variables of some nested loops from the number of the task."""
    lines, names = [], list(sizes)
    for place, name in enumerate(names):
        inside = count(sizes[other] for other in names[place + 1 :])
        text = f"(unsigned long)task / {writer.index(inside)} % {writer.index(sizes[name])}"
        lines.append(f"const long {name} = {text};")
    return lines


def _merge_inner_loops(
    rows: list[Variable], lowering: Lowering
) -> tuple[list[Variable], list[Variable], Size]:
    """The outer loops, the inner ones that walk all memory as one loop would, and its length."""
    merged = rows[-1:]
    rows, length = rows[:-1], count(each.size for each in merged)

    def continues(index: Size) -> bool:
        inner = step(index, merged[-1])
        return inner is not None and step(index, rows[-1]) == plain(inner * length)

    while rows and all(continues(position.index) for position in lowering.positions):
        length = count([length, rows[-1].size])
        merged.insert(0, rows.pop())
    return rows, merged, length


def _lies_across(inner: Variable, lowering: Lowering) -> bool:
    """Whether neighbouring results are reduced from neighbouring elements."""
    reduced = {each.variable for each in lowering.reductions}
    items = [f for f in lowering.fetches if inner.name in f.variables and reduced & f.variables]
    return bool(items) and all(step(item.position.index, inner) == 1 for item in items)


def _transposed(rows: list[Variable], merged: list[Variable], lowering: Lowering) -> list[Variable]:
    """The loop, if there is one, along which an operand lies that the innermost jumps through."""
    indices = (fetch.position.index for fetch in lowering.fetches if not lowering.reductions)
    jumping = [each for each in indices if estimate(step(each, merged[-1]) or 0) >= LINE]
    return [row for row in rows if any(step(each, row) == 1 for each in jumping)][:1]


def _lanes(length: Size, rows: Size, has_totals: bool, lowering: Lowering) -> Size:
    """How much of the innermost loop one task takes."""
    is_fixed, has_few_rows = isinstance(length, int), estimate(rows) < MIN_ROWS
    if not has_totals:
        is_long = not is_fixed or length > LONG_ROW
        return LONG_ROW if is_long and has_few_rows and not lowering.reductions else length
    if is_fixed and length <= MAX_TOTALS_IN_REGISTERS:
        return length
    if is_fixed and has_few_rows:  # as for the sum of a matrix's rows, which memory wants whole
        shares = parts(torch.get_num_threads(), estimate(rows))
        return min(parts(length, shares * LINE) * LINE, LONG_ROW)
    fitting = (n for n in (MAX_TOTALS_IN_REGISTERS, 48, 32) if is_fixed and length % n == 0)
    return next(fitting, MAX_TOTALS_IN_REGISTERS)
