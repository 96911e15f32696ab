"""Questions on lab 24."""

import random

import torch

from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import function, listed


@question(minutes=3)
def eager_and_fused(rng: random.Random) -> Question | None:
    x, y, z = rng.choice(range(51, 120, 2)), rng.choice((5, 7, 9)), rng.choice((3, 5, 7, 9))
    w = x * y // 40 * 40
    lines = ["a = x * y", f"b = a {rng.choice('+-')} z", "c = b - w", "return a, b, c"]
    program = function("x, y, z, w", lines)
    inputs = torch.tensor([x, y, z, w], dtype=torch.bfloat16)
    eager = [int(value) for value in run(program)["f"](*inputs)]
    # Inside a kernel the values are float32, and only the store rounds.
    wide = run(program)["f"](*inputs.float())
    fused = int(wide[-1].bfloat16())
    if eager[-1] == fused or x * y < 270:
        return None
    return Question(
        f"The inputs are bfloat16 tensors that hold exactly x = {x}, y = {y}, z = {z} and w = {w}. "
        "bfloat16 has 7 bits of fraction, and a tie rounds to the number whose last bit is 0. "
        "What is `c` in eager mode, and what is it when Inductor, with its default settings, makes "
        "one kernel of the three lines? Give the two numbers in that order.",
        program,
        answer=f"{eager[-1]}, {fused}",
        why=f"Eager rounds each line, in steps of 2 from 256, 4 from 512 and 8 from 1,024, and "
        f"gets {listed(eager)}. The kernel computes {listed(map(int, wide))} in float32, and "
        "rounds only what it stores.",
    )
