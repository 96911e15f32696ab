"""Grade a class: many notebooks at a time, and one writer of the gradebook."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed

from autograder.course import Course
from autograder.grading.engine import grade_notebook, reference_run
from autograder.grading.gradebook import clear_marks, record_marks
from autograder.grading.intake import Intake
from autograder.grading.results import Result, result_path, save_result


def grade_batch(intake: Intake, course: Course, jobs: int) -> Iterator[Result]:
    """Yield each result once it is recorded."""
    labs = {notebook.lab.name: notebook.lab for _, notebook in intake.accepted}
    for lab in labs.values():
        course.add_lab(lab)
    for student, _ in intake.accepted:
        result_path(course, student, lab=None).unlink(missing_ok=True)
    for result in intake.refused:
        clear_marks(course, result)
        save_result(course, result)
        yield result

    # The threads only wait: each notebook runs in a process of its own.
    pool = ThreadPoolExecutor(jobs)
    try:
        list(pool.map(lambda lab: reference_run(lab, course.trial), labs))
        running = {
            pool.submit(grade_notebook, student, notebook, course.trial): notebook
            for student, notebook in intake.accepted
        }
        for future in as_completed(running):
            result = future.result()
            if result.graded:
                record_marks(course, running[future], result)
            else:
                clear_marks(course, result)
            save_result(course, result)
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
