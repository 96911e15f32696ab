"""Write the small programs of questions, and see what becomes of them."""

import random
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.graphs import Pass, capture, storage_id
from course_utils.harness.questions import Question, run

# What autograd saves for each of these follows from its derivative.
POINTWISE = "neg", "square", "exp", "sin", "cos", "sigmoid", "tanh", "relu"

AS_A_LIST = "Give the names in alphabetical order."
REWRITTEN = "Nothing does, and the pass rewrites it."


def function(parameters: str, lines: Iterable[str]) -> str:
    """The text of a function named `f`."""
    return f"def f({parameters}):\n" + textwrap.indent("\n".join(lines), "    ")


def assignments(values: Mapping[str, str]) -> list[str]:
    return [f"{name} = {value}" for name, value in values.items()]


def graph_of(program: str, *inputs: Any) -> GraphModule:
    """The ATen ops that the program's `f` calls. Nothing is decomposed, so a line can be a node."""
    return make_fx(run(program)["f"], tracing_mode="fake")(*inputs)


def numbered(lines: Sequence[str], label: str = "line") -> list[str]:
    width = max(map(len, lines))
    return [f"{line:{width}}  # {label} {number}" for number, line in enumerate(lines, 1)]


def listed(items: Iterable[object]) -> str:
    """For an answer."""
    return ", ".join(map(str, items)) or "none"


def quoted(items: Iterable[object]) -> str:
    """For prose."""
    return ", ".join(f"`{item}`" for item in items) or "none"


class Obstacle(NamedTuple):
    reason: str  # as a choice gives it
    blank: str  # the place in the template that it takes
    forms: tuple[str, ...]


def may_it_fire(
    rng: random.Random,
    a_pass: Pass,
    text: str,
    template: str,
    harmless: Mapping[str, Sequence[str]],
    obstacles: Sequence[Obstacle],
) -> Question | None:
    """Fill the template's blanks with harmless look-alikes, and with one obstacle at most.

    The template defines `f` and `inputs`. In what fills a blank, "; " starts a new line of `f`.
    An obstacle is the answer only if the pass refuses the program, and takes it without that one.
    """

    def written(blanks: Mapping[str, str]) -> str:
        return textwrap.dedent(template).format(**blanks).replace("; ", "\n    ")

    def fires(blanks: Mapping[str, str]) -> bool:
        names = run(written(blanks))
        return a_pass(capture(names["f"], *names["inputs"])[0]) > 0

    clear = {blank: rng.choice(forms) for blank, forms in harmless.items()}
    obstacle = rng.choice([None, *obstacles])
    shown = clear | ({obstacle.blank: rng.choice(obstacle.forms)} if obstacle else {})
    if fires(shown):
        answer, why = (
            REWRITTEN,
            f"The pass fires. All of these are harmless: {quoted(shown.values())}.",
        )
    elif obstacle and fires(clear):
        answer, blank = obstacle.reason, obstacle.blank
        why = f"{answer} With `{clear[blank]}` in place of `{shown[blank]}`, the pass fires."
    else:
        return None
    text += (
        " It gets Dynamo's graph of `f(*inputs)`, called with grad mode on."
        " By the lab's rules, what stops it, if anything?"
    )
    return Question(text, written(shown), answer, why, (*(o.reason for o in obstacles), REWRITTEN))


def saved_by(statements: Sequence[str], **given: Any) -> tuple[dict[str, Tensor], str]:
    """Run the statements in eager mode. Give the saved tensors by name, and who saved which.

    A view goes by the name of its base, so each tensor that is saved must have a named base.
    """
    names, saved, account = given, dict[str, Tensor](), []
    for statement in statements:
        packed: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: torch.empty(0)):
            names = run(statement, **names)
        tensors = [(name, value) for name, value in names.items() if isinstance(value, Tensor)]
        bases = {storage_id(tensor): name for name, tensor in reversed(tensors)}
        if own := sorted(bases[storage_id(tensor)] for tensor in packed):
            account.append(f"`{statement.partition(' = ')[2]}` keeps {quoted(own)}")
            saved |= {name: names[name] for name in own}
    return saved, "; ".join(account) or "Nothing is kept"


def total_bytes(tensors: Mapping[str, Tensor]) -> tuple[int, str]:
    """The sum, and its working."""
    terms = [f"{tensor.nbytes} for `{name}`" for name, tensor in tensors.items()]
    return sum(tensor.nbytes for tensor in tensors.values()), " + ".join(terms)
