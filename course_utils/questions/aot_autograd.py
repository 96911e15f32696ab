"""Questions on lab 04."""

import random
from itertools import pairwise

import torch
from torch import nn

from course_utils.graphs import partitions
from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import (
    POINTWISE,
    function,
    listed,
    quoted,
    saved_by,
    total_bytes,
)


@question(minutes=3)
def which_tensors_are_saved(rng: random.Random) -> Question:
    steps = zip(pairwise("abcdef"), rng.sample(POINTWISE, 5), strict=True)
    lines = ["a = torch.rand(8, requires_grad=True)"]
    lines += [f"{result} = {operand}.{op}()" for (operand, result), op in steps]
    saved, account = saved_by(lines)
    return Question(
        "Each of these functions follows lab 04's rule of thumb for what its derivative needs. "
        "Which of the six tensors are saved for the backward pass? List their names.",
        "\n".join(lines),
        answer=listed(sorted(saved)),
        why=f"{account}.",
    )


@question(minutes=4)
def how_many_bytes_are_saved(rng: random.Random) -> Question:
    inner, width = rng.sample((2, 3, 4, 5), 2)
    first, second = rng.sample(POINTWISE, 2)
    lines = [
        f"x = torch.randn(10, {inner})",
        f"w = nn.Parameter(torch.randn({inner}, {width}))",
        f"v = nn.Parameter(torch.randn({width}, 1))",
        "a = x @ w",
        f"b = a.{first}()",
        f"c = b[:{rng.choice((1, 2, 5))}]",
        f"d = c.{second}()",
        f"e = {rng.choice(('d @ v', 'd + v.T', 'd * v.T'))}",
    ]
    saved, account = saved_by(lines)
    activations = {name: t for name, t in saved.items() if not isinstance(t, nn.Parameter)}
    total, working = total_bytes(activations)
    return Question(
        "How many bytes of activations are saved for the backward pass? Count as lab 04 does, by "
        "what is kept alive: the batch `x` counts if it is saved, and parameters never do. The "
        "element-wise functions follow the lab's rule of thumb. Give a number.",
        "\n".join(lines),
        answer=str(total),
        why=f"{account}. Each storage counts once and whole: {working}.",
    )


@question(minutes=3)
def what_the_forward_graph_returns(rng: random.Random) -> Question:
    in_place = "{0}.add_(1)", "{0}[0].mul_(2)", "{0} += 1", "{0}.view(-1).zero_()"
    on_a_copy = "{0} = {0} + 1", "{0} = {0}.clone().mul_(2)", "{0} = ({0} * 2).add_(1)"
    lines = [rng.choice(rng.choice((in_place, on_a_copy))).format(name) for name in "abc"]
    ops = rng.choices(("neg", "neg", "neg", "sin", "exp", "tanh"), k=3)
    terms = [f"(x + {shift}).{op}()" for shift, op in enumerate(ops, 1)]
    program = function("x, a, b, c", [*lines, f"y = {' + '.join(terms)}", "return y + a + b + c"])
    f, x = run(program)["f"], torch.ones(2, 3, requires_grad=True)
    [part] = partitions(f, x, *(torch.ones(2, 3) for _ in "abc"))
    outputs = part.forward.graph.output_node().all_input_nodes
    others = {name: torch.ones(2, 3) for name in "abc"}
    f(x, **others)
    written = [name for name, tensor in others.items() if not tensor.eq(1).all()]
    saving = [op for op in ops if saved_by([f"y = x.{op}()"], x=x)[0]]
    return Question(
        "`f` goes through `aot_autograd` with its default settings and partitioner. The inputs "
        "are separate 2 by 3 tensors, and only `x` requires a gradient. The forward graph returns "
        "its real results, as a `Partition` counts them, and after them the values that are saved "
        "for the backward graph. How many of each? Give the two numbers in that order.",
        program,
        answer=f"{part.results}, {len(outputs) - part.results}",
        why=f"The result, and the new value of each input that is written to: {quoted(written)}. "
        f"Then one value for each function whose derivative is not constant: {quoted(saving)}.",
    )
