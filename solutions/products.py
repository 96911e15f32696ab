"""Lab 22: a product at the machine's peak."""

from itertools import product

from course_utils.codegen import terms
from course_utils.codegen.indexing import Index, Size, count, parts
from course_utils.codegen.terms import Term
from course_utils.codegen.tiles import CHUNK, MAX_ROWS, MAX_SUMS, Blocking, Processor, Sizes


def write_tile(rows: int, vectors: int) -> str:
    """C statements that compute a tile of sums, `rows` high and `vectors` wide."""
    places = list(product(range(rows), range(vectors)))
    lines = [f"Vector total_{r}_{v} = {{0}};" for r, v in places]
    lines.append("FOR_EACH_STEP {")
    lines += [f"    Vector right_{v} = RIGHT({v});" for v in range(vectors)]
    for r in range(rows):
        lines.append(f"    float left_{r} = LEFT({r});")
        lines += [f"    total_{r}_{v} += left_{r} * right_{v};" for v in range(vectors)]
    lines.append("}")
    for r, v in places:
        lines.append(f"SUMS({r}, {v}) = ADDS ? SUMS({r}, {v}) + total_{r}_{v} : total_{r}_{v};")
    return "\n".join(lines)


def pack_panels(right: Term, width: int) -> Term:
    """`[*batch, depth, columns]` as `[*batch, panels, depth, width]`."""
    *batch, depth, columns = right.shape
    panels, last = parts(columns, width), len(right.shape) - 1
    padded = terms.pad(right, {last: (0, panels * width - columns)})

    def index_of(*index: Size) -> list[Size]:
        *outer, panel, k, column = index
        return [*outer, k, panel * width + column]

    return terms.view(padded, [*batch, panels, depth, width], index_of)


def choose_blocking(sizes: Sizes, processor: Processor) -> Blocking:
    """The tile and the task with which this product should finish soonest."""
    rows, depth, columns, batches = sizes

    def most_rows(vectors: int) -> int:
        """Beside the totals, a step holds a row of the panel and one float of the left."""
        return min((processor.registers - vectors - 1) // vectors, MAX_ROWS)

    def time_across(vectors: int) -> float:
        """Padding is computed like any column, and each panel reads the rows again."""
        return parts(columns, vectors * processor.lanes) * (vectors + 0.4)

    vectors = min((n for n in (4, 3, 2) if most_rows(n) >= 6), key=time_across)
    tile_rows, panel = most_rows(vectors), vectors * processor.lanes

    def time(task: tuple[int, int]) -> int:
        height, width = task
        tasks = batches * parts(rows, height) * parts(columns, width)
        height = min(height, rows)
        # A task fetches its weights and its rows once, and starts and ends each row.
        overhead = depth * (3 * width + height) + 400 * height
        return parts(tasks, processor.threads) * (height * width * depth + overhead)

    # A chunk of the rows gets half of the cache. Larger tasks than these gain next to nothing.
    tallest, widest = min(processor.cache // 2 // (4 * CHUNK), 144), 256
    tasks = product(range(tile_rows, tallest + 1, tile_rows), range(panel, widest + 1, panel))
    height, width = min(((h, w) for h, w in tasks if h * w <= MAX_SUMS), key=time)
    return Blocking(tile_rows, vectors, height, width // panel)


def end_of_epilogue(start: Term, users: dict[Term, list[Term]]) -> Term:
    """The last term that the kernel of the product `start` can store in the product's place."""
    end, waiting = start, set(users[start])
    while waiting:
        term = min(waiting, key=lambda each: each.number)
        if not term.is_one_to_one or count(term.shape) != count(start.shape):
            break
        waiting.remove(term)
        if not waiting and not term.is_view:  # every path has arrived here
            end = term
        waiting.update(users[term])
    return end


def window_rows(
    image: Term, pixels: Index, window: Index, stride: Index, dilation: Index, groups: Size
) -> Term:
    """`[batch, *space, channels]` as `[groups, batch, *pixels, *window]`."""
    rank = len(pixels)

    def index_of(group: Size, item: Size, *rest: Size) -> list[Size]:
        pixel, taps, channel = rest[:rank], rest[rank:-1], rest[-1]
        at = (p * s + t * d for p, s, t, d in zip(pixel, stride, taps, dilation, strict=True))
        return [item, *at, group * window[-1] + channel]

    return terms.view(image, [groups, image.shape[0], *pixels, *window], index_of)


why_one_row_is_slow = """
With one row, each weight is loaded for a single multiply-add, so the product does half an operation
for each byte, and waits for memory however good its tile is. With 256 rows, a weight that has been
fetched once serves all the rows of a tile from a register, and all the tiles of a task from the
cache, so arithmetic is the limit. No blocking helps the single row, since blocking only arranges
reuse, and there is none to arrange. Fewer bytes would help, as with weights in bfloat16 or int8.
So would more rows for the same bytes, as when a server decodes many users' tokens in one batch.
"""
why_one_row_is_slow_rubric = [
    "Says that with one row each weight is used once, so that memory's bandwidth is the limit.",
    "Says where a weight is reused when there are many rows: in a register, and in the cache.",
    "Says that another blocking cannot help, because there is no reuse to be had.",
    "Proposes fewer bytes for each weight, or more rows for each pass over the weights.",
]
