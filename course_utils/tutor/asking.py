"""Find a lab's kinds of question, and draw questions of a kind."""

import random
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import torch

from course_utils.errors import CourseError
from course_utils.harness import own_labs
from course_utils.harness.known_state import known_state
from course_utils.harness.labs import Lab
from course_utils.harness.questions import Kind, Question
from course_utils.notebook.references import run_references

PACKAGE = "course_utils.questions"
MAX_TRIES = 60  # in a row that give no new question


@own_labs.cached
def kinds_of(module: str) -> list[Kind]:
    """Ours for the lab with this module, and then those of the course that is in use."""
    ours = f"{PACKAGE}.{module}"
    found = [import_module(ours)] if find_spec(ours) else []
    if path := own_labs.modules(own_labs.Part.QUESTIONS).get(module):
        found.append(own_labs.load(path, f"_questions_of_{module}"))
    return [each for one in found for each in vars(one).values() if isinstance(each, Kind)]


def questions_of(lab: Lab, kind: Kind, rng: random.Random) -> Iterator[Question]:
    """Distinct ones, for as long as the kind has new ones."""
    references = [run_references(lab.module)] if kind.needs_references else []
    seen, tries = set[tuple[str, str]](), 0
    while (tries := tries + 1) <= MAX_TRIES:
        with known_state():
            torch.manual_seed(rng.getrandbits(63))
            try:
                question = kind.write(rng, *references)
            except Exception as error:
                what = f"The question {kind.name!r} of {lab.name}"
                raise CourseError(f"{what} raised {type(error).__name__}: {error}") from error
        if question and question.choices and question.answer not in question.choices:
            raise CourseError(f"The answer to {kind.name!r} of {lab.name} is none of its choices.")
        if question and (question.text, question.program) not in seen:
            seen.add((question.text, question.program))
            tries = 0
            yield replace(question, program=textwrap.dedent(question.program).strip("\n"))
