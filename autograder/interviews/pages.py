"""Lay an interview out on one sheet: code and questions on the front, and the key on the back."""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from jinja2 import ChoiceLoader, PackageLoader

from autograder.engine.definitions import Definition, definitions_of
from autograder.export.feedback import PAGES
from autograder.interviews.questions import Question, WhatIf, WhyItFails
from autograder.store.marks import Mark
from course_utils.harness.report import shown_program
from course_utils.notebook.reading import Notebook

# What fits on a side of Letter paper, which is shorter than A4.
CODE_LINES, PROGRAM_LINES, LINE_CHARS = 54, 12, 105
LEAST_LINES = 9  # of code, around a change


class Line(NamedTuple):
    definition: Definition
    number: int
    text: str
    is_asked_about: bool

    @property
    def height(self) -> int:
        return 1 if len(self.text) <= LINE_CHARS else 2


class Section(NamedTuple):
    exercise: str
    lines: list[Line | None]  # None stands for some that are left out
    questions: list[Question]


def clipped(text: str, most: int = PROGRAM_LINES) -> str:
    """At most so many lines, as they are printed."""
    kept: list[str] = []
    for line in filter(str.strip, text.split("\n")):
        if len(line) > most * LINE_CHARS:
            return "\n".join([*kept, f"{line[: most * LINE_CHARS]}…"])
        kept.append(line)
        most -= math.ceil(len(line) / LINE_CHARS)
    return "\n".join(kept)


_LOADERS = [PackageLoader("autograder.interviews"), PackageLoader("autograder", "exams/templates")]
_PAGES = PAGES.overlay(loader=ChoiceLoader(_LOADERS))


def interview_page(mark: Mark, notebook: Notebook | None, questions: Sequence[Question]) -> str:
    return _PAGES.get_template("interview.html").render(
        mark=mark,
        has_notebook=notebook is not None,
        sections=_sections(notebook, questions) if notebook else [],
        questions=questions,
        clipped=clipped,
        shown_program=shown_program,
    )


def _sections(notebook: Notebook, questions: Sequence[Question]) -> list[Section]:
    """Short answers leave room to long ones. A failure's cause may be anywhere, so it is first."""
    asked = {name: list(own) for name, own in groupby(questions, lambda each: each.exercise)}
    code = {name: _lines_of(name, notebook, own) for name, own in asked.items()}
    failing = {
        q.exercise: clipped(q.failure.program) for q in questions if isinstance(q, WhyItFails)
    }
    room = CODE_LINES - sum(program.count("\n") + 2 for program in failing.values())
    shown = {}
    waiting = sorted(code, key=lambda name: (name not in failing, len(code[name])))
    while waiting:
        name = waiting.pop(0)
        share = room // (len(waiting) + 1)
        if name in failing:
            share = max(share, room - LEAST_LINES * len(waiting))
        shown[name] = _excerpt(code[name], share)
        room -= sum(line.height if line else 1 for line in shown[name])
    return [Section(name, shown[name], own) for name, own in asked.items()]


def _lines_of(exercise: str, notebook: Notebook, questions: list[Question]) -> list[Line]:
    asked = {(q.definition.place, q.mutant.line) for q in questions if isinstance(q, WhatIf)}
    return [
        Line(definition, number, text, (definition.place, number) in asked)
        for definition in definitions_of(exercise, notebook)
        for number, text in definition.lines.items()
    ]


def _excerpt(lines: list[Line], room: int) -> list[Line | None]:
    """The lines nearest to those that are asked about, and the first of their definitions."""
    asked = [index for index, line in enumerate(lines) if line.is_asked_about] or [0]
    owners = [line.definition for line in lines]
    heads = {owners.index(owners[index]) for index in asked if lines}

    def distance(index: int) -> tuple[bool, int]:
        is_elsewhere = all(owners[index] is not owners[each] for each in asked)
        return is_elsewhere, 0 if index in heads else min(abs(index - each) for each in asked)

    nearest = sorted(range(len(lines)), key=distance)
    heights = accumulate(lines[index].height for index in nearest)
    kept = set(nearest[: max(sum(height <= room for height in heights), 2 * len(asked))])
    shown: list[Line | None] = []
    for is_kept, indices in groupby(range(len(lines)), kept.__contains__):
        stretch = [lines[index] for index in indices]
        shown += stretch if is_kept or len(stretch) == 1 else [None]
    return shown
