"""A kernel of plain loops. Threads share its rows, and vectors run along each."""

from collections.abc import Sequence

from course_utils.loops.bodies import Value
from solutions.compiler.codegen.indexing import Size, Variable, count, estimate, parts, plain, step
from solutions.compiler.codegen.terms import Lowering
from solutions.compiler.codegen.values import Fetch
from solutions.compiler.codegen.writer import Lanes, Scope, Step, Writer, loop, over_lanes

MIN_WORK_TO_SHARE = 20_000  # operations. The team is awake, so this is far less than lab 21's
MIN_ROWS = 32  # with fewer, threads also share each row
LONG_ROW = 1024


def write_loops(
    writer: Writer, loops: Sequence[Variable], target: Fetch, value: Value, lowering: Lowering
) -> Step:
    """Store the value for each turn of the loops, which are given from the outermost in."""
    rows, merged, length = _merge_inner_loops(list(loops), lowering)
    reduces = bool(merged) and any(merged[-1].name in r.variables for r in lowering.reductions)
    if reduces and not _lies_across(merged[-1], lowering):
        rows, merged, length = list(loops), [], 1
    sizes = {row.name: row.size for row in rows}
    width = _lanes_in_a_task(length, count(sizes.values()), reduces, bool(lowering.reductions))
    blocks = 1 if width == length else parts(length, width)
    tasks = count([*sizes.values(), blocks])

    top, task = Scope(), Scope(frozenset(sizes), estimate(tasks))
    task.lines += numbered(writer, sizes | {"block": blocks})
    if merged:
        top.lines += [f"const long {each.name} = 0;" for each in merged[:-1]]
        first, most = f"block * {writer.index(width)}", writer.index(width)
        if width != length and not (isinstance(length, int) and length % width == 0):
            most = f"LESSER({width}, {writer.index(length)} - {first})"
        task.lines.append(f"const long width = {most};")
        lanes = Lanes(merged[-1], first, "width", estimate(width))
        inner = Scope(frozenset(each.name for each in merged), estimate(tasks * width), lanes)
        writer.store(target, value, [top, task, inner])
        task.lines += over_lanes(lanes, inner.lines)
    else:
        writer.store(target, value, [top, task])

    elements = count(each.size for each in loops)
    operations = int(sum(writer.turns.values()))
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


def _lanes_in_a_task(length: Size, rows: Size, has_totals: bool, has_reductions: bool) -> Size:
    is_fixed = isinstance(length, int)
    if has_totals:  # which should stay in registers
        fitting = (n for n in (64, 48, 32) if is_fixed and length % n == 0)
        return length if is_fixed and length <= 64 else next(fitting, 64)
    is_long = length > LONG_ROW if is_fixed else True
    return LONG_ROW if is_long and estimate(rows) < MIN_ROWS and not has_reductions else length
