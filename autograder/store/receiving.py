"""Change a history: take in a submission, pick an attempt, or withdraw them all."""

from datetime import datetime

from autograder.intake.submissions import submission_of
from autograder.results import File, Origin, Submission
from autograder.store.course import Course
from autograder.store.history import Attempt, History, latest
from autograder.store.history_files import add_attempt, all_histories, load_history, save_decisions
from course_utils.errors import CourseError


def receive(
    course: Course, history: History, submission: Submission, seen: datetime
) -> tuple[History, int]:
    """Keep the files that are new as an attempt. Return its number, or that of the one seen."""
    files = submission.files
    holding = [attempt for file in files for attempt in history.attempts_with(file)]
    fresh = [file for file in files if not history.attempts_with(file)]
    partly_kept = _of_format_1(history, files) if fresh else []
    old = {file.digest for attempt in partly_kept for file in attempt.files}
    if all(file.digest in old for file in fresh) and (again := latest(holding + partly_kept)):
        return history, again.number
    submitted = course.root / course.directory.submitted_directory
    facts = {
        "seen": seen,
        "in_submitted": fresh[0].path.resolve().is_relative_to(submitted),
        "may_repeat_format_1": bool(partly_kept),
    }
    new = submission_of(submission.student, submission.lab, files if partly_kept else fresh)
    history = add_attempt(course.root, history, new, **facts)
    return history, len(history.received)


def _of_format_1(history: History, files: list[File]) -> list[Attempt]:
    """Those that these files may be. Format 1 kept one file of a hand-in, and the latest origin."""
    old = [attempt for attempt in history.held if attempt.from_format_1]
    origins = [origin for attempt in old for origin in attempt.origins]

    def is_newer(new: Origin | None) -> bool:
        return bool(
            new and all(new.position > o.position for o in origins if o.system is new.system)
        )

    if all(is_newer(file.origin) for file in files):
        return []
    digests = {file.digest for file in files} - {""}
    return [attempt for attempt in old if digests & {kept.digest for kept in attempt.files}]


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
