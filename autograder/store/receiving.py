"""Change a history: take in a submission, pick an attempt, or withdraw them all."""

from datetime import datetime

from autograder.intake.submissions import submission_of
from autograder.results import Submission
from autograder.store.course import Course
from autograder.store.history import Attempt, History, latest
from autograder.store.history_files import add_attempt, all_histories, load_history, save_decisions
from course_utils.errors import CourseError


def receive(course: Course, submission: Submission, seen: datetime) -> tuple[History, int]:
    """Keep the files that are new as an attempt. Return its number, or that of the one seen."""
    history = load_history(course.root, submission.student, submission.lab)
    holding = [attempt for file in submission.files for attempt in history.attempts_with(file)]
    fresh = [file for file in submission.files if not history.attempts_with(file)]
    # Format 1 kept one file of a hand-in, so those that come with that file may not be new.
    if partly_kept := [attempt for attempt in holding if attempt.from_format_1]:
        fresh = submission.files if fresh and history.counted in partly_kept else []
    if not fresh and (again := latest(holding)):
        return history, again.number
    submitted = course.root / course.directory.submitted_directory
    in_submitted = fresh[0].path.resolve().is_relative_to(submitted)
    new = submission_of(submission.student, submission.lab, fresh)
    history = add_attempt(course.root, history, new, seen=seen, in_submitted=in_submitted)
    return history, len(history.received)


def attempt_numbered(history: History, number: int) -> Attempt:
    for attempt in history.attempts:
        if attempt.number == number:
            return attempt
    numbers = ", ".join(str(attempt.number) for attempt in history.attempts)
    raise CourseError(
        f"{history.student} has no attempt {number} at {history.lab}, only {numbers}."
    )


def pick(course: Course, student: str, lab: str, number: int | None) -> None:
    """Make this attempt count from now on. With None, the latest usable one counts again."""
    with course.writing:
        history = load_history(course.root, student, lab)
        among = 0 if number is None else len(history.received)
        save_decisions(course.root, history, picked=number, picked_among=among)


def withdraw(course: Course, student: str, labs: list[str]) -> int:
    """The attempts at these labs, or by default at all. Return of how many labs there were any."""
    with course.writing:
        own = [h for h in all_histories(course.root, student) if h.attempts]
        if not (chosen := [history for history in own if not labs or history.lab in labs]):
            raise CourseError(f"The course has no such result for {student!r}. See grades.csv.")
        for history in chosen:
            numbers = [attempt.number for attempt in history.received]
            save_decisions(course.root, history, withdrawn=numbers, picked=None)
    return len(chosen)
