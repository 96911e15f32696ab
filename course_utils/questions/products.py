"""Questions on lab 22."""

import random
from itertools import product

from course_utils.harness.questions import Question, question
from course_utils.labs.products import simulator
from course_utils.questions._programs import listed

TILES = [(r, v) for r, v in product(range(1, 9), range(1, 7)) if 2 <= r * v <= 18]


@question(minutes=4)
def how_long_is_a_step(rng: random.Random) -> Question | None:
    registers, tiles = rng.choice((16, 18, 20)), rng.sample(TILES, 3)
    found = []
    for tile in tiles:
        cycles = simulator.cycles_of_a_step(*tile, registers)
        spills = cycles > simulator.cycles_of_a_step(*tile, registers=100)
        found.append("spills" if spills else f"{cycles:g}")
    if len(set(found)) < 3 or not any("." in each for each in found):  # which takes every limit
        return None
    counts = (
        f"{r} by {v} has {r * v} totals and {r + v} loads, and needs {r * v + v + 1} registers"
        for r, v in tiles
    )
    return Question(
        f"A core has {registers} vector registers. A tile needs one for each total, one for each "
        "vector of `right`, and one for a float of `left`. In a cycle the core can begin "
        f"{simulator.INSTRUCTIONS} instructions, of which at most {simulator.MULTIPLY_ADDS} are "
        f"multiply-adds and at most {simulator.LOADS} are loads. A multiply-add's latency is "
        f"{simulator.LATENCY} cycles. A step loads each operand once, and its loop takes 4 more "
        "instructions. For each tile in turn, give the cycles of a step in a long loop, which may "
        'be a fraction. If the tile does not fit in the registers, write "spills".',
        "\n".join(f"write_tile(rows={rows}, vectors={vectors})" for rows, vectors in tiles),
        answer=listed(found),
        why=f"{'; '.join(counts)}. A step has a multiply-add for each total. It takes the longest "
        "of the latency, the multiply-adds, the loads, and all its instructions together.",
    )
