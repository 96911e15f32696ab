"""Questions on lab 13."""

import random

import torch

from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import function, listed
from course_utils.serving.collectives import all_gather, all_reduce, own_rows, reduce_scatter
from course_utils.serving.simulation import simulate_ranks

HALVING = ["reduce_scatter({}, 2)", "own_rows({}, 2)"]
LOCAL = ["{0} - {0}.min()", "{0}.flip(0)", "{0}.cumsum(0)", "{0} + rank"]


@question(minutes=3)
def what_a_rank_holds(rng: random.Random) -> Question:
    halve, gather, reduce = rng.choice(HALVING), "all_gather({}, 2)", "all_reduce({})"
    local = rng.choice(LOCAL)
    steps = rng.choice(
        [
            (halve, local, gather, reduce),
            (halve, local, gather, rng.choice(HALVING)),
            (reduce, halve, local, gather),
            (halve, local, reduce, gather),
            (local, halve, gather, reduce),
        ]
    )
    data = [[rng.randrange(6) for _ in range(4)] for _ in range(2)]
    lines = [f"x = torch.tensor({data[0]} if rank == 0 else {data[1]})"]
    lines += [f"{b} = {step.format(a)}" for a, b, step in zip("xabc", "abcd", steps, strict=True)]
    program = function("rank", [*lines, "return a, b, c, d"])
    given = {op.__name__: op for op in (all_gather, all_reduce, reduce_scatter)}
    results, _ = simulate_ranks(run(program, own_rows=own_rows, **given)["f"])
    rank = rng.randrange(2)
    held = zip("abcd", *(map(torch.Tensor.tolist, each) for each in results), strict=True)
    return Question(
        "Ranks 0 and 1 both run `f`. Reductions are sums, and the rows of a vector are its "
        "elements. `own_rows(t, 2)` is `t.chunk(2)[rank]`. "
        f"What is `d` on rank {rank}? Give its elements in order.",
        program,
        answer=listed(results[rank][-1].tolist()),
        why="On ranks 0 and 1: " + "; ".join(f"{name} is {a} and {b}" for name, a, b in held) + ".",
    )
