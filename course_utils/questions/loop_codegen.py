"""Questions on lab 21."""

import random
from itertools import product
from types import ModuleType

import torch

from course_utils.graphs import calls
from course_utils.harness.questions import Question, question, run
from course_utils.loops.bodies import make_kernels
from course_utils.loops.operators import decomposed
from course_utils.questions._programs import AS_A_LIST, assignments, function, graph_of, listed

POINTWISE = ["{}.exp()", "{}.tanh()", "{}.relu()", "{} * 2"]


@question(minutes=4)
def which_loops_fuse(rng: random.Random, references: ModuleType) -> Question:
    """A chain of parts, each of which reads the last matrix, and perhaps an earlier one."""
    parts = [
        [rng.choice(POINTWISE).format("{last}")],
        ["{last} @ w"],
        ["{last} * {earlier}"],
        [rng.choice(POINTWISE).format(rng.choice(("v", "v", "x"))), "{last} + {previous}"],
        [f"{{last}}.{rng.choice(('sum', 'amax'))}(-1, keepdim=True)", "{last} - {previous}"],
    ]
    values, names, matrices, previous = dict[str, str](), iter("abcdegh"), ["x"], "x"
    for part in rng.sample(parts, len(parts)):
        for step in part:
            earlier = rng.choice(matrices[:-1] or matrices)
            text = step.format(last=matrices[-1], earlier=earlier, previous=previous)
            values[previous := next(names)] = text
        matrices.append(previous)
    program = function("x, v, w", [*assignments(values), "return h"])
    gm = graph_of(program, torch.ones(4, 8), torch.ones(8), torch.ones(8, 8))
    name_of = dict(zip(calls(gm), values, strict=True))
    kernels = make_kernels(gm, references.choose_stored(gm), references.lower_node)
    reads = (
        f"{name_of[node]} loads {listed(name_of.get(n, n.name[0]) for n in kernel.inputs)}"
        for node, kernel in kernels.items()
    )
    return Question(
        "`x` is 4 by 8, `v` is a vector of 8, and `w` is 8 by 8. The product is a call of the "
        "library, and all the rest can be generated. As in lab 21, a kernel stores one value, and "
        "inlines others. We want the fewest kernels with which no value is computed in two "
        "kernels, or computed again for each row of a user that has more rows. Which values get a "
        f"generated kernel? {AS_A_LIST}",
        program,
        answer=listed(name_of[node] for node in kernels),
        why=f"The kernel of {'; that of '.join(reads)}. The library and the caller read only from "
        "memory. A row's sum or maximum has as many rows as its user, and a vector has one.",
    )


@question(minutes=3)
def what_the_kernel_computes(rng: random.Random, references: ModuleType) -> Question | None:
    size, op = rng.randint(3, 8), rng.choice("+-*")
    pointwise = rng.choice((".relu()", ".square()", ".abs()"))
    reduction = rng.choice((".sum(-1)", ".mean(-1)"))
    endings = pointwise + reduction, reduction + pointwise
    spellings = product(("x", "x.T"), ("v[None, :]", "v[:, None]"), endings)
    choices = tuple(f"({x} {op} {v}){ending}" for x, v, ending in spellings)
    source = rng.choice(choices)
    gm = decomposed(
        run(f"f = lambda x, v: {source}")["f"], torch.ones(size, size), torch.ones(size)
    )
    (kernel,) = make_kernels(gm, references.choose_stored(gm), references.lower_node).values()
    code = references.emit_kernel(kernel).replace(kernel.name, "kernel").splitlines()

    # The key is the only choice that computes what the kernel's source does.
    x, v = torch.randn(20, size, size).double(), torch.randn(20, size).double()
    results = {c: torch.vmap(run(f"f = lambda x, v: {c}")["f"])(x, v) for c in choices}
    same = [choice for choice in choices if torch.allclose(results[choice], results[source])]
    if len(same) > 1:
        return None
    loads = " and ".join(f"`{line.split('= ')[1][:-1]}`" for line in code if "= in" in line)
    place = "inside" if source.endswith(reduction) else "after"
    return Question(
        f"`in0` points to a contiguous {size} by {size} matrix `x`, and `in1` to a vector `v` of "
        f"{size}. What does this kernel write to `out`?",
        "\n".join(line for line in code if "#pragma" not in line),
        answer=f"`{same[0]}`",
        why=f"It loads {loads}, where `i0` is the result's index and `r0` runs along the reduced "
        f"row. The `{pointwise[1:-2]}` is {place} the inner loop.",
        choices=tuple(f"`{choice}`" for choice in choices),
    )
