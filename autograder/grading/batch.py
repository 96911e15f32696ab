"""Grade a class: many notebooks at a time, and one writer of the gradebook."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from itertools import groupby

from autograder.course import Course
from autograder.grading.engine import Grader
from autograder.grading.intake import Intake
from autograder.grading.recording import record, record_refusal, standing_result
from autograder.grading.results import Result, result_path
from course_utils.loading.reading import Notebook


def grade_batch(
    intake: Intake,
    course: Course,
    grader: Grader,
    done: Callable[[Result, bool], None],
    *,
    jobs: int,
    force: bool = False,
) -> None:
    """Call `done` with each result once it is recorded, and with whether it stood unchanged."""
    for lab in {notebook.lab.name: notebook.lab for _, notebook in intake.accepted}.values():
        course.add_lab(lab)
    # The threads only wait: each notebook runs in a process of its own.
    pool = ThreadPoolExecutor(jobs)
    try:
        with course.gradebook() as gradebook:
            for student, _ in intake.accepted:
                result_path(course.root, student, lab=None).unlink(missing_ok=True)
            for result in intake.refused:
                done(record_refusal(course, gradebook, result), False)
            todo = []
            for student, notebook in intake.accepted:
                if not force and (old := standing_result(course, gradebook, student, notebook)):
                    done(old, True)
                else:
                    todo.append((student, notebook))
            running = _start(todo, grader, pool)
            for future in as_completed(running):
                done(record(course, gradebook, running.pop(future), future.result()), False)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _start(
    todo: list[tuple[str, Notebook]], grader: Grader, pool: ThreadPoolExecutor
) -> dict[Future[Result], Notebook]:
    """Queue the work lab by lab, so that few labs need a warm parent at a time."""
    running = {}
    for lab, submissions in groupby(todo, key=lambda submission: submission[1].lab.name):
        pool.submit(grader.reference, lab)
        for student, notebook in submissions:
            running[pool.submit(grader.grade, student, notebook)] = notebook
    return running
