"""How a lab declares the questions that can be asked about it on paper."""

import linecache
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F

from course_utils.requirements import Requirement

LETTERS = "ABCDEFGH"

_numbers = count()


@dataclass(frozen=True)
class Question:
    """In `text`, `why` and the choices, code stands between backticks."""

    text: str
    program: str  # shown as a listing, below the text
    answer: str  # in the one form that the text asks for. With choices, it is one of them
    why: str  # a line about this very program, from which a marker can judge a near miss
    choices: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """What a student writes down, which is a letter if there are choices."""
        return LETTERS[self.choices.index(self.answer)] if self.choices else self.answer


@dataclass(frozen=True)
class Kind:
    """Its function takes a `random.Random`, and gives a question, or None to be asked again.

    With a second parameter it also gets the lab's references, as a module.
    """

    write: Callable[..., Question | None]
    minutes: int
    requires: tuple[Requirement, ...]

    @property
    def name(self) -> str:
        return self.write.__name__.replace("_", " ")

    @property
    def needs_references(self) -> bool:
        return self.write.__code__.co_argcount == 2


def question(
    minutes: int, requires: tuple[Requirement, ...] = ()
) -> Callable[[Callable[..., Question | None]], Kind]:
    """Declare a kind of question, which a student can answer in about so many minutes."""
    return lambda write: Kind(write, minutes, requires)


def run(program: str, **given: Any) -> dict[str, Any]:
    """Run the text that a question shows, and return its names. It has `torch`, `F` and `nn`."""
    program, file = textwrap.dedent(program), f"<question {next(_numbers)}>"
    linecache.cache[file] = len(program), None, program.splitlines(True), file  # for Dynamo
    names = {"__name__": "question", "torch": torch, "F": F, "nn": torch.nn, **given}
    exec(compile(program, file, "exec"), names)
    return names
