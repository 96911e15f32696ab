"""An engine that runs nothing, for tests of what a course does with its verdicts."""

import json
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from autograder.engine.grader import Grader
from autograder.results import ExerciseResult, Result
from autograder.store.course import Course
from course_utils.harness.outcomes import Status
from course_utils.notebook.reading import answer_marker
from course_utils.sandbox.workers import Workers
from tests.support.hard_submissions import LAB
from tests.support.notebooks import cell_of, handed_in

TRUNCATED = '{"cells": [{"source": "def match_silu('


def worth(points, written="", lab=LAB):
    """The text of a notebook to which the stub gives these points. With None it is untouched."""
    first, question = next(iter(lab.exercises)), next(iter(lab.questions))
    sources = [
        ("code", f"{first} = {points}"),
        ("markdown", f"{answer_marker(question)} {written}"),
    ]
    if points is None:
        blank = handed_in(lab, solved=False)
        sources = [
            (cell_of(blank, n).cell_type, cell_of(blank, n).source) for n in (first, question)
        ]
    return json.dumps({"cells": [{"cell_type": kind, "source": text} for kind, text in sources]})


@contextmanager
def stub_engine():
    """For a course from `new_course`. With an even seed its cases are stricter, and pay half."""
    with ExitStack() as stack:
        workers = stack.enter_context(Workers(fork=False))
        stack.enter_context(patch("tests.support.commands.shared_workers", lambda: workers))
        stack.enter_context(patch.object(Grader, "_grade", _grade))
        stack.enter_context(patch.object(Grader, "get_ready"))
        stack.enter_context(patch.object(Course, "add_lab", _add_only_new_labs(Course.add_lab)))
        yield


def mark_by_hand(course, student, score, comment=None, lab=LAB):
    """As formgrader does it."""
    place = next(iter(lab.questions)), lab.name, lab.name, student
    with course.gradebook() as gradebook:
        grade = gradebook.find_grade(*place)
        grade.manual_score, grade.needs_manual_grade = score, False
        gradebook.find_comment(*place).manual_comment = comment
        gradebook.db.commit()


def _add_only_new_labs(add_lab):
    def add_if_new(course, lab):
        return None if course.notebook("release", lab.name).exists() else add_lab(course, lab)

    return add_if_new


def _grade(grader, student, notebook):
    lab, tried = notebook.lab, notebook.exercises_attempted()
    code = notebook.answer_cell(next(iter(lab.exercises))).source
    points = float(code.splitlines()[0].partition("=")[2].partition("#")[0]) if tried else 0
    share = points / lab.points / (1 if grader.trial.seed % 2 else 2)
    status = Status.PARTIAL if tried else Status.NOT_ATTEMPTED
    exercises = {
        name: ExerciseResult(round(share * each.points, 2), each.points, status, "", code, [])
        for name, each in lab.exercises.items()
    }
    written = {name: notebook.written_answer(name) for name in lab.questions}
    return Result(student, lab.name, "graded", [], exercises, written)
