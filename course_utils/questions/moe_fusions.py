"""Questions on lab 12."""

import random
from types import ModuleType

import torch

from course_utils.graphs import calls, until_quiet
from course_utils.harness.questions import Question, question
from course_utils.questions._programs import AS_A_LIST, assignments, function, graph_of, listed

STEPS = [
    "{}.relu()",
    "{} * 2",
    "{} + shift",
    "{} @ weight",
    "{} * piece",
    "{} + bias",
    "{} * scale",
]
LAST_STEPS = ["{}[:, :4]", "{}[:2]", "{}[:, 1:]", "{}[1:]"]  # nothing reads their other shape


@question(minutes=3)
def how_far_the_split_sinks(rng: random.Random, references: ModuleType) -> Question | None:
    values = dict[str, str]()
    for name, step in zip("abcde", rng.sample(STEPS, 5), strict=True):
        values[name] = step.format(rng.choice(["piece", *values][-3:]))
    values["g"] = rng.choice(LAST_STEPS).format(rng.choice(list(values)))
    lines = [
        "sums, pieces = [], x.split([3, 5])",
        "for piece, weight, bias, scale in zip(pieces, weights, biases, (2, 3)):",
        *(f"    {line}" for line in assignments(values)),
        f"    sums += [value.sum() for value in ({listed(values)})]",
        "return sums",
    ]
    program = function("x, shift, weights, biases", lines)
    x, *weights = (torch.ones(8, 8) for _ in range(3))
    shift, *biases = (torch.ones(8) for _ in range(3))
    gm = graph_of(program, x, shift, weights, biases)
    nodes = dict(zip(values, calls(gm)[3:], strict=False))  # after the split and its two pieces
    until_quiet(gm, references.group_products, references.sink_splits)
    moved = [name for name, node in nodes.items() if node not in gm.graph.nodes]
    stuck = "; ".join(f"`{name} = {values[name]}`" for name in values if name not in moved)
    if not moved or not stuck:
        return None
    return Question(
        "`x` and each weight are 8 by 8. `shift` and each bias are vectors of 8. Each piece has "
        "its own weight, bias and scale. Two passes run "
        "until nothing changes. One sinks a split below an op that treats each row on its own, "
        "and all rows alike. The other sinks it below products, with `grouped_mm`. Both act only "
        "on calls that read the pieces of a split. Which of the six values are then computed by "
        f"one call for all the rows? {AS_A_LIST}",
        program,
        answer=listed(moved),
        why=f"These stay in the loop: {stuck}. A bias, a scale or a slice of rows differs from "
        "piece to piece, and the split never reaches what reads such a value.",
    )
