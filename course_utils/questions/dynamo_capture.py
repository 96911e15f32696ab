"""Questions on lab 01."""

import logging
import random
from typing import Any
from unittest.mock import patch

import torch

from course_utils.graphs import Tracker, calls, capture, op_name
from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import function, quoted


@question(minutes=3)
def how_many_compilations(rng: random.Random) -> Question:
    sizes = [1, *rng.sample(range(2, 10), 3)]
    widths = rng.choice(((4, 4, 4, 7), (4, 4, 7, 1), (4, 4, 1)))
    shapes = [(rng.choice(sizes), rng.choice(widths)) for _ in range(6)]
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
        "Dynamo has its default settings and an empty cache, and `backend` returns each graph as "
        "it is. How many times is `backend` called? Give a number.",
        program,
        answer=str(len(seen)),
        why=f"Once for each of {graphs}. A size that has changed becomes any size above 1, "
        "but is exact in a graph for a call where it is 1.",
    )


# Each step begins with a tensor operation, so no piece between two breaks is empty.
_NEED_A_VALUE = (
    "if x.sum() > 0:\n    x = x + 1",
    "x = x * 2 if x.mean() < 1 else x / 2",
    "x = x - x.sum().item()",
    "x = x + x.norm().item()",
    "x = x[x < 100]",
    "x = x + x[x > 0].sum()",
)
_NEED_NONE = (
    "if x.shape[0] > 2:\n    x = x + 1",
    "x = x * 2 if x.dim() < 2 else x / 2",
    "for k in range(3):\n    x = x + k",
    "x = torch.where(x.sum() > 0, x, -x)",
    "x = x * (x < 100)",
    "x = x - x.sum() / len(x)",
    "x = x + x[1:].sum()",
)


@question(minutes=2)
def how_many_graphs(rng: random.Random) -> Question:
    awkward = rng.randint(1, 4)  # with none, a guess of one graph would pay
    steps = rng.sample(_NEED_A_VALUE, awkward) + rng.sample(_NEED_NONE, 5 - awkward)
    rng.shuffle(steps)
    program = function("x", ["x = x.sin()", *steps, "return x.cos()"])
    program += "\n\ntorch.compile(f, backend=backend)(torch.rand(6))"
    # Dynamo's warning about `.item()` would give the answer away.
    with patch.object(logging.getLogger("torch._dynamo.variables.tensor"), "disabled", True):
        run(program, backend=(tracker := Tracker()))
    reasons: list[Any] = [gm.compile_subgraph_reason for gm in tracker.graphs]
    breaks = [reason.user_stack[-1].line for reason in reasons if reason.graph_break]
    return Question(
        "Dynamo has its default settings and an empty cache, and `backend` returns each graph as "
        "it is. How many graphs is `backend` given? Give a number.",
        program,
        answer=str(len(tracker.graphs)),
        why=f"One, and one more for each line at which Python needs a tensor's values: "
        f"{quoted(breaks)}.",
    )


@question(minutes=3)
def what_the_graph_holds(rng: random.Random) -> Question:
    layers = [f"nn.Linear(4, 4, bias={rng.choice((True, False))})" for _ in range(3)]
    order = tuple(rng.choices(range(3), k=rng.choice((3, 4))))
    program = f"""
        layers = [
            {layers[0]},
            {layers[1]},
            {layers[2]},
        ]

        def f(x):
            for i in {order}:
                x = layers[i](x)
                if {rng.choice(("i > 0", "i == 1", "i < 2", "x.shape[0] > i + 1"))}:
                    x = {rng.choice(("x.relu()", "x * (i + 2)", "x * x.sigmoid()"))}
            return {rng.choice(("x", "x.sum()", "x / len(layers)"))}
    """
    gm, inputs = capture(run(program)["f"], torch.randn(2, 4))
    return Question(
        "Dynamo captures `f(torch.randn(2, 4))`. The `forward` of `nn.Linear` is one call of "
        "`F.linear`, and a tensor that is read twice is one input. How many placeholders does "
        "the graph have, and how many call nodes? Give the two numbers in that order.",
        program,
        answer=f"{len(inputs)}, {len(calls(gm))}",
        why=f"The inputs are `x` and each parameter that is used, once: {len(inputs) - 1} of them. "
        f"Plain Python leaves no node, so the calls are {quoted(map(op_name, calls(gm)))}.",
    )
