"""Grade a class: many notebooks at a time, and one writer of the gradebook."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from enum import StrEnum
from itertools import groupby

from autograder.engine.grader import Grader
from autograder.results import Intake, Result, Submission
from autograder.store.course import Course
from autograder.store.recording import (
    earlier_result,
    record,
    record_refusal,
    still_stands,
    was_refused_before,
    was_superseded,
)
from autograder.store.result_files import result_path
from course_utils.notebook.reading import Notebook


class Fate(StrEnum):
    """What a batch did with a submission."""

    GRADED = "graded"
    NOT_GRADED = "not graded"
    KEPT = "kept"  # an earlier mark stands
    UNCHANGED = "unchanged"


# Hears of each submission once it is recorded: its fate, its result, and a remark.
Listener = Callable[[Fate, Result, str], None]


def grade_batch(
    intake: Intake, course: Course, grader: Grader, done: Listener, *, jobs: int, force: bool
) -> None:
    # The threads only wait: each notebook runs in a process of its own.
    pool = ThreadPoolExecutor(jobs)
    try:
        with course.gradebook() as gradebook:
            for submission in intake.accepted:
                result_path(course.root, submission.student, lab=None).unlink(missing_ok=True)
            for result in intake.refused:
                old = earlier_result(course, result.student, result.lab)
                if old and old.graded and was_refused_before(course, result):
                    done(Fate.KEPT, old, "kept, since this unusable upload is an earlier one")
                else:
                    result = record_refusal(course, gradebook, result)
                    done(Fate.NOT_GRADED, result, _change(old, result))
            todo, earlier = [], {}
            for submission in intake.accepted:
                old = earlier_result(course, submission.student, submission.lab.name)
                if old and old.score > 0 and submission.is_untouched:
                    done(Fate.KEPT, old, "kept, since this copy is untouched")
                elif old and old.graded and not force and was_superseded(course, submission):
                    done(
                        Fate.KEPT, old, "kept, since this copy is an earlier one; --force grades it"
                    )
                elif old and not force and still_stands(course, gradebook, old, submission):
                    done(Fate.UNCHANGED, old, "")
                else:
                    todo.append(submission)
                    earlier[submission.student, submission.lab.name] = old
            running = _start(todo, grader, pool)
            for future in as_completed(running):
                submission = running.pop(future)
                old = earlier.pop((submission.student, submission.lab.name))
                result = record(course, gradebook, *future.result(), old)
                done(
                    Fate.GRADED if result.graded else Fate.NOT_GRADED, result, _change(old, result)
                )
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _change(old: Result | None, new: Result) -> str:
    return f"was {old.score:g}" if old and old.graded and old.score != new.score else ""


def _start(
    todo: list[Submission], grader: Grader, pool: ThreadPoolExecutor
) -> dict[Future[tuple[Notebook, Result]], Submission]:
    """Queue the work lab by lab, so that few labs need a warm parent at a time."""
    running = {}
    for lab, submissions in groupby(todo, key=lambda submission: submission.lab.name):
        pool.submit(grader.get_ready, lab)
        for submission in submissions:
            running[pool.submit(grader.grade_best, submission)] = submission
    return running
