"""Questions on lab 01."""

import random

import torch

from course_utils.harness.questions import Question, question, run


@question(minutes=3)
def how_many_compilations(rng: random.Random) -> Question:
    sizes = [1, *rng.sample(range(2, 10), 3)]
    shapes = [(rng.choice(sizes), rng.choice((4, 4, 4, 7))) for _ in range(6)]
    program = f"""
        fast = torch.compile(lambda x: x.sin() * 2, backend=backend)
        for shape in {shapes}:
            fast(torch.randn(shape))
    """
    seen = []

    def backend(gm: torch.fx.GraphModule, inputs: list[object]) -> object:
        (x,) = (each for each in gm.graph.nodes if each.target == "sin")
        seen.append([n if isinstance(n, int) else "any" for n in x.meta["example_value"].shape])
        return gm.forward

    run(program, backend=backend)
    graphs = "; ".join(f"({rows}, {columns})" for rows, columns in seen)
    return Question(
        "With Dynamo's default settings, how many times is `backend` called?",
        program,
        answer=str(len(seen)),
        why=f"Once for each of {graphs}. A size that has changed becomes any size above 1.",
    )
