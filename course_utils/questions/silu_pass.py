"""Questions on lab 02."""

import random
from types import ModuleType

import torch

from course_utils.graphs import calls, capture, memory_of, written_by
from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import (
    Obstacle,
    function,
    listed,
    may_it_fire,
    numbered,
    quoted,
)

_VIEWS = "{}[1:]", "{}[:, 1:]", "{}.T"  # any two views of one tensor overlap
_COPIES = "{} + 1", "{}.clone()", "{}.sin()"


@question(minutes=3)
def may_silu_be_fused(rng: random.Random, references: ModuleType) -> Question | None:
    template = """
        def f(x):
            y = {source}
            y[1].mul_(2)
            s = {sigmoid}
            {between}
            {product}
            return r + 1

        inputs = [torch.randn(4, 4)]
    """
    switch = "torch.set_grad_enabled(False)"
    harmless = {
        "source": ("x.long().float()", "x.double() + 1", "x.int().half()", "x.bfloat16() * 2"),
        "sigmoid": ("torch.sigmoid(y)", "y.sigmoid()", "torch.sigmoid(input=y)"),
        "between": (
            "x[0].add_(1)",
            "s.clone().mul_(2)",
            "y[0].add(1)",
            "(y + 1).T.mul_(2)",
        ),
        "product": (f"r = y * s; {switch}", f"r = s.mul(y); {switch}"),
    }
    writes = "y[0].add_(1)", "s.T.mul_(2)", "y.view(-1).fill_(1)", "torch.neg(y, out=y)"
    obstacles = [
        Obstacle("The pattern does not match.", "sigmoid", ("x.sigmoid()", "torch.sigmoid(y.T)")),
        Obstacle("The dtype of `y` rules it out.", "source", ("x.long() * 2", "x.int() + 1")),
        Obstacle("A write could change the result.", "between", writes),
        Obstacle(
            "A switch of mode is in the way.",
            "product",
            (f"{switch}; r = y * s", f"{switch}; r = s.mul(y)"),
        ),
    ]
    text = "Lab 02's pass turns `y * sigmoid(y)` into `F.silu(y)` where that is safe."
    return may_it_fire(rng, references.rewrite_silu, text, template, harmless, obstacles)


@question(minutes=2)
def what_a_write_may_change(rng: random.Random) -> Question | None:
    names, lines = ["x", "z"], []
    for name in "abcde":
        form = rng.choice(rng.choice((_VIEWS, _VIEWS, _COPIES)))
        lines.append(f"{name} = {form.format(rng.choice(names[-3:]))}")
        names.append(name)
    target = rng.choice("cde")
    program = function("x, z", [*lines, f"{target}.zero_()", f"return {listed(names)}"])
    gm, _ = capture(run(program)["f"], torch.randn(8, 8), torch.randn(8, 8))
    *made, write = calls(gm)
    memory = memory_of(written_by(write)[0])
    changed = ["x", "z"] if memory == "inputs" else []
    changed += [name for name, node in zip("abcde", made, strict=True) if memory_of(node) == memory]
    if not 2 <= len(changed) <= 5:
        return None
    owner = "an input, and two inputs may overlap" if memory == "inputs" else f"`{changed[0]}`"
    return Question(
        "Dynamo captures `f` for two separate 8 by 8 tensors. A pass on that graph must be right "
        "for every later call that passes the guards. Which of the seven named tensors must it "
        "assume that `zero_` may change? List their names.",
        program,
        answer=listed(sorted(changed)),
        why=f"The write is to the memory of {owner}. So it may reach {quoted(changed)}.",
    )


@question(minutes=4)
def which_lines_are_dead(rng: random.Random, references: ModuleType) -> Question | None:
    names, lines = ["x"], []
    for name in "abcde":
        form = rng.choice(("{}.view(-1)", "{}.unsqueeze(0)", *_COPIES, "torch.rand_like({})"))
        lines.append(f"{name} = {form.format(rng.choice(names))}")
        names.append(name)
    for name in rng.sample("abcde", 2):
        lines.append(f"{name}.{rng.choice(('add_(1)', 'mul_(2)'))}")
    program = function("x", [*numbered(lines), f"return {rng.choice('cde')}"])
    gm, _ = capture(run(program)["f"], torch.randn(8, 8))
    nodes = calls(gm)
    references.remove_dead_code(gm)
    is_live = [node in calls(gm) for node in nodes]
    dead = [number for number, live in enumerate(is_live, 1) if not live]
    if not 2 <= len(dead) <= 4 or is_live[-2] == is_live[-1]:
        return None
    kept = [line for line, live in zip(lines, is_live, strict=True) if live]
    return Question(
        "Each numbered line is one node of Dynamo's graph. Lab 02's dead-code elimination keeps "
        "the input, the result and every random draw. For each node that it keeps, it also keeps "
        "the arguments, and every write to that node's memory. It erases the rest. Which lines are "
        "erased? List their numbers.",
        program,
        answer=listed(dead),
        why=f"The result, the input and any draws need only {quoted(kept)}.",
    )
