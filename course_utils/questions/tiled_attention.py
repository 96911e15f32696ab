"""Questions on lab 06."""

import math
import random
from functools import partial, reduce
from types import ModuleType

import torch
import torch.nn.functional as F

from course_utils.graphs.meters import measure
from course_utils.harness.questions import Question, question, run
from course_utils.labs.tiled_attention import whole_mask
from course_utils.questions._programs import listed

_BLOCK = 10


@question(minutes=4)
def how_many_tiles_run(rng: random.Random) -> Question:
    size, few = rng.choice((5, 8, 12, 15, 18, 25)), rng.choice((2, 4, 13))
    masks = (
        f"(columns <= rows) & (rows - columns < {size})",
        f"(columns <= rows) & (rows // {size} == columns // {size})",
        f"(columns <= rows + {size}) & (columns >= {few})",
        f"(rows // {size} == columns // {size}) | (columns < {few})",
        f"(columns <= rows) | (columns < {size})",
        f"((rows - columns).abs() < {size}) & (rows >= {few})",
    )
    queries, keys = rng.choice((36, 40)), rng.choice((40, 45, 50))
    program = f"def allowed(rows, columns):\n    return {rng.choice(masks)}"
    mask = whole_mask(run(program)["allowed"], queries, keys)
    tiles = F.max_pool2d(mask[None].float(), _BLOCK, ceil_mode=True)[0].int()
    return Question(
        f"There are {queries} queries (`rows`) and {keys} keys (`columns`), both numbered from 0. "
        f"They are cut into blocks of {_BLOCK}, of which the last may be shorter. A tile is "
        "skipped if this mask is false throughout it. How many tiles are computed? Give a number.",
        program,
        answer=str(int(tiles.sum())),
        why="For each block of queries in turn, the blocks of keys that it meets, counted from 0: "
        + "; ".join(listed(row.nonzero().flatten().tolist()) for row in tiles)
        + ".",
    )


@question(minutes=3)
def merge_three_summaries(rng: random.Random, references: ModuleType) -> Question:
    lowest = rng.randrange(1, 200)
    tops = rng.sample(range(lowest, lowest + 4), 3)
    lines = [
        f"{name} = ({top} * LN2, {8 * rng.randint(1, 4)}, {8 * rng.choice((-2, -1, 1, 2, 3, 5))})"
        for name, top in zip("abc", tops, strict=True)
    ]
    program = "\n".join(["LN2 = math.log(2)", *lines])
    names = run(program, math=math)
    summaries = [torch.tensor(names[name], dtype=torch.float64).unbind() for name in "abc"]
    top, total, weighted = map(float, reduce(references.merge_softmax, summaries))
    divisors = [round(math.exp(top - names[name][0])) for name in "abc"]
    return Question(
        "For one query, `a`, `b` and `c` are the summaries (m, ℓ, u) of three separate sets of "
        "keys, as online softmax keeps them: the largest score, the sum of weights, and the "
        "weighted sum of values. What are ℓ and u in the summary of all the keys together? Give "
        "the two numbers in that order.",
        program,
        answer=f"{round(total)}, {round(weighted)}",
        why=f"The new m is the largest, {round(top / math.log(2))} * LN2. To bring them to it, the "
        f"sums of `a`, `b` and `c` are divided by {listed(divisors)}, and then they are added.",
    )


@question(minutes=4)
def the_memory_and_work_of_blocks(rng: random.Random) -> Question:
    block = rng.choice((2, 5, 10))
    length, head, width = block * rng.choice((3, 4)), *rng.choice(((2, 8), (4, 6), (7, 3), (16, 4)))
    seen = rng.choice((f"0, i + {block}", f"max(0, i - {block}), i + {block}", f"i, {length}"))
    program = f"""
        pieces = []
        for i in range(0, {length}, {block}):
            start, stop = {seen}
            scores = q[i : i + {block}] @ k[start:stop].T
            pieces.append(scores.softmax(-1) @ v[start:stop])
        out = torch.cat(pieces)
    """
    q, k, v = (torch.randn(length, size) for size in (head, head, width))
    names, usage = measure(partial(run, program, q=q, k=k, v=v))
    is_result = usage.largest == names["out"].numel()
    largest = "`out`" if is_result else "the widest `scores`"
    return Question(
        f"`q` and `k` are {length} by {head}, and `v` is {length} by {width}. How many elements "
        "has the largest tensor that this code allocates, and how many multiply-adds do its "
        "matrix products take in all? Give the two numbers in that order.",
        program,
        answer=f"{usage.largest}, {usage.multiply_adds}",
        why=f"Slices allocate nothing, and the largest is {largest}. There are "
        f"{usage.multiply_adds // (head + width)} scores in all. Each takes {head} multiply-adds "
        f"to make, and {width} to use.",
    )
