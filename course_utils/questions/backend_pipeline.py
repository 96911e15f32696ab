"""Questions on lab 10."""

import random
from types import ModuleType

import torch

from course_utils.fuzzer.program_writer import Writer
from course_utils.fuzzer.programs import repeats
from course_utils.graphs import calls, storage_id
from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import AS_A_LIST, assignments, function, graph_of, listed

# Two calls that are the same, or only look it.
FIRST_STEPS = [
    *[(step, step) for step in ("x + 1", "x * 2.0", "x * y", "y.abs()", "torch.rand_like(y)")],
    ("x + 1", "x + 1.0"),
    ("x * 2.0", "x * 2"),
    ("y * 0.0", "y * -0.0"),
    ("x - y", "y - x"),
]
NEXT_STEPS = ["{}.sin()", "{}.exp()", "{} * y", "{} + 3"]


@question(minutes=3)
def which_repeats_go(rng: random.Random, references: ModuleType) -> Question | None:
    chains = []
    for pair, step in zip(rng.sample(FIRST_STEPS, 2), rng.sample(NEXT_STEPS, 2), strict=True):
        chains += [[first, step] for first in pair]
    values, ends = dict[str, str](), dict[int, str]()
    for name, chain in zip("abcdeghk", rng.sample([0, 1, 2, 3] * 2, 8), strict=True):
        values[name] = chains[chain].pop(0).format(ends.get(chain))
        ends[chain] = name
    returned, *summed = rng.sample(list(ends.values()), 4)
    result = f"return {returned}{rng.choice(('', '.t()', '.cos()'))}, {' + '.join(sorted(summed))}"
    program = function("x, y", [*assignments(values), result])
    gm = graph_of(program, torch.ones(3, 3, dtype=torch.int64), torch.ones(3, 3))
    nodes = dict(zip(values, calls(gm), strict=False))
    references.remove_redundant(gm)
    gone = [name for name, node in nodes.items() if node not in gm.graph.nodes]
    if not gone:
        return None
    return Question(
        "`x` is a matrix of int64, and `y` one of float32. Each assignment is one call of the "
        "lowered graph. Common subexpression elimination replaces a call with an earlier one of "
        "the same op on the same arguments, wherever that is safe. The caller may write to the "
        "results, so it never replaces a call whose memory is returned. Which calls go? "
        + AS_A_LIST,
        program,
        answer=listed(gone),
        why=f"{'; '.join(f'`{name} = {values[name]}`' for name in gone)}: each repeats an earlier "
        "call, once the repeats above it are replaced. A random draw, a number of another type or "
        "sign, and a call that is returned, itself or as a view, all stay.",
    )


@question(minutes=2)
def what_a_wrong_merge_changes(rng: random.Random) -> Question | None:
    source = repeats(Writer(rng.choice))
    lines = [line for line in source.body if line != "pass"]
    if not source.inputs or any(word in source.text for word in ("True", "gt(", "alpha", "max")):
        return None
    program = f"{function('x', lines)}\n\nresults = f({source.inputs[0][1]})"
    (second,) = (line for line in lines if line.startswith("b = "))
    outcomes = []
    for text in (program, program.replace(second, "b = a")):
        torch.manual_seed(0)
        outcomes.append(run(text)["results"])
    (_, old), (first, new) = outcomes
    differences = {
        "The dtype of the second result.": old.dtype != new.dtype,
        "The values of the second result.": not torch.equal(old.nan_to_num(), new.nan_to_num()),
        "Whether the two results share memory.": storage_id(first) == storage_id(new),
        "Nothing.": True,
    }
    answer = next(what for what, differs in differences.items() if differs)
    before, after = (
        f"{each.dtype} {[round(n, 2) for n in each.flatten()[:2].tolist()]}" for each in (old, new)
    )
    return Question(
        "A careless pass turns the line that makes `b` into `b = a`. What can the caller see "
        "change? Give the first that applies.",
        program,
        answer,
        f"{answer} The second result began as {before}, and now begins as {after}.",
        tuple(differences),
    )
