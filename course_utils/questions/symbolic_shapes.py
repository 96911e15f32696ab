"""Questions on lab 18."""

import random

from course_utils.harness.questions import Question, question, run
from course_utils.labs.symbolic_shapes import graphs_serving
from course_utils.questions._programs import function, listed


@question(minutes=4)
def which_graph_serves(rng: random.Random) -> Question:
    limit, step = rng.randint(7, 10), rng.randint(3, 5)
    condition = rng.choice((f"n < {limit}", f"n > {limit}", "n % 2 == 0", "n % 3 == 0"))
    formula = rng.choice(("2 * n + 1", f"n // {step}", f"n % {step}"))
    results = rng.sample([formula, f"[8, 4, 2, 6, 3, 5][n // {step}]"], 2)
    lines = [f"if {condition}:", f"    return {results[0]}", f"return {results[1]}"]
    program, sizes = function("n", lines), rng.sample(range(1, 14), 6)
    served = graphs_serving(run(program)["f"], sizes)
    groups = (
        f"graph {graph}: {listed(n for n, by in zip(sizes, served, strict=True) if by == graph)}"
        for graph in range(max(served) + 1)
    )
    return Question(
        "`lambda x: x + f(x.shape[0])` is compiled with `dynamic=True`, and called on vectors of "
        f"the lengths {listed(sizes)}, in that order. Number the graphs from 0, as they are made. "
        "Which graph serves each call? Give six numbers.",
        program,
        answer=listed(served),
        why=f"The lengths of {'; '.join(groups)}. The `if` guards on `{condition}`, the index "
        f"fixes `n // {step}`, and arithmetic adds no guard. A length of 1 is never a symbol.",
    )
