"""Questions on lab 15."""

import random
from types import ModuleType

import torch

from course_utils.harness.questions import Question, question
from course_utils.questions._programs import function, graph_of, listed

LIBRARY_STEPS = ["x @ w", "x @ w", "w @ x", "x.cumsum(0)"]
BETWEEN = [[], ["x.T"], ["x + b"], ["x + b"], ["x + 1"], ["x - b"], ["x.T", "x + b"]]
BETWEEN += [["x + b", "x.T"], ["x + b", "x.relu()"], ["x.exp()", "x.softmax(1)"]]


@question(minutes=3)
def how_many_kernels(rng: random.Random, references: ModuleType) -> Question | None:
    steps = list(rng.choice(BETWEEN))
    for _ in range(4):
        steps += [rng.choice(LIBRARY_STEPS), *rng.choice(BETWEEN)]
    if not 8 <= len(steps) <= 11:
        return None

    def program_of(steps: list[str]) -> str:
        return function("x, w, b", [*(f"x = {step}" for step in steps), "return x"])

    def count(steps: list[str]) -> tuple[int, int]:
        inputs = torch.ones(16, 16), torch.ones(16, 16), torch.ones(16)
        return references.count_kernels(graph_of(program_of(steps), *inputs))

    so_far = [count(steps[:end])[0] for end in range(1, len(steps) + 1)]
    places = [so_far.index(kernel + 1) for kernel in range(so_far[-1])]
    starts = [f"`{steps[at]}` (step {at + 1})" for at in places]
    if not starts:
        return None
    return Question(
        "`x` and `w` are 16 by 16, and `b` is a vector of 16. Inductor compiles `f` for inference, "
        "with its default settings. It leaves products and `cumsum` to the library, which also has "
        "`addmm`. How many kernels does it generate itself? One kernel may hold several loops.",
        program_of(steps),
        answer=str(len(starts)),
        why=f"A kernel begins at {listed(starts)}, and runs to the next library call. A transpose "
        "is free, and so is `+ b` straight after a product.",
    )
