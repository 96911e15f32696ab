"""What `compile-grader interview` does. It reads the store, and changes nothing in it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import typer

from autograder.interviews.pages import interview_page
from autograder.interviews.questions import Question, questions_on
from autograder.interviews.witnesses import Sandboxed
from autograder.store.course import Course
from autograder.store.deciding import mark_of
from autograder.store.gate import marks_of
from autograder.store.history_files import graded_copy
from autograder.store.marks import Mark
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Lab
from course_utils.requirements import shortfall
from course_utils.sandbox.confinement import expect_confinement, foreseen_gaps
from course_utils.sandbox.workers import Workers, cores

FOLDER = "interviews"


def write_interviews(
    course: Course,
    lab: Lab,
    students: Sequence[str],
    sample: int | None,
    jobs: int | None,
    workers: Workers,
) -> None:
    """With no students and no sample, for everyone who has handed the lab in."""
    marks = _chosen(course, lab, students, sample)
    _expect_to_run(course, lab)
    folder, failed = course.root / FOLDER / lab.name, 0
    pool = ThreadPoolExecutor(jobs or cores())
    try:
        writing = [pool.submit(_write_page, course, lab, mark, folder, workers) for mark in marks]
        for mark, page in zip(marks, writing, strict=True):
            try:
                typer.echo(f"{mark.student}: {page.result()} question(s)")
            except CourseError as error:
                course.warn(f"{mark.student}: {error}")
                failed += 1
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if written := len(marks) - failed:
        typer.echo(f"\n{written} page(s) in {folder}. Print on both sides: the key is on the back.")
    if failed:
        raise CourseError(f"{failed} page(s) could not be made.")


def _chosen(course: Course, lab: Lab, students: Sequence[str], sample: int | None) -> list[Mark]:
    with course.writing:
        marks = [mark for mark in marks_of(course.record()) if mark.lab == lab.name]
    if students:
        named = list(dict.fromkeys(mark_of(student, lab.name, marks) for student in students))
        if absent := [mark.student for mark in named if not mark.counted]:
            raise CourseError(f"{absent[0]} has no attempt at {lab.name}.")
        return named
    if not (marks := [mark for mark in marks if mark.counted]):
        raise CourseError(f"Nobody has handed in {lab.name}. Grade it first.")
    # Each draws a lot of their own, so a larger sample holds the smaller one.
    drawn = sorted(marks, key=lambda mark: _random(course, mark, "sample").random())[:sample]
    return [mark for mark in marks if mark in drawn]


def _expect_to_run(course: Course, lab: Lab) -> None:
    if missing := shortfall(lab.name, lab.requires):
        raise CourseError(missing)
    gaps = foreseen_gaps()
    if course.trial.must_confine:
        expect_confinement(gaps)
    if gaps:
        course.warn(f"On this system, student code can {', and '.join(gaps)}.")


def _write_page(course: Course, lab: Lab, mark: Mark, folder: Path, workers: Workers) -> int:
    """Return its number of questions."""
    notebook = graded_copy(course.root, mark.tally.attempt) if mark.tally else None
    questions: list[Question] = []
    if notebook:
        worth_points = [name for name, each in mark.exercises.items() if each.max_score]
        every = all_labs(course.trial.cases)[lab.name].exercises
        exercises = [each for name, each in every.items() if name in worth_points]
        work = Sandboxed(notebook, mark.result, course.trial, workers)
        questions = questions_on(work, exercises, _random(course, mark, "questions"))
    page = interview_page(mark, notebook, questions)
    write_atomically(folder / f"{mark.student}.html", page, flush=False)
    return len(questions)


def _random(course: Course, mark: Mark, purpose: str) -> Random:
    return Random(f"{course.settings.seed} {mark.lab} {mark.student} {purpose}")
