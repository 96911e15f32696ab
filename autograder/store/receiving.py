"""Take a submission into a history."""

from datetime import datetime

from autograder.intake.submissions import submission_of
from autograder.results import File, Origin, Submission
from autograder.store.course import Course
from autograder.store.history import Attempt, History
from autograder.store.history_files import add_attempt


def receive(
    course: Course, history: History, submission: Submission, seen: datetime
) -> tuple[History, int]:
    """Keep the files that are new as an attempt. Return its number, or that of the one seen."""
    files = submission.files
    holding = [attempt for file in files for attempt in history.attempts_with(file)]
    fresh = [file for file in files if not history.attempts_with(file)]
    partly_kept = _of_format_1(history, files) if fresh else []
    old = {file.digest for attempt in partly_kept for file in attempt.files}
    if all(file.digest in old for file in fresh):
        return history, max(attempt.number for attempt in holding + partly_kept)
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
    old = [attempt for attempt in history.standing if attempt.from_format_1]
    origins = [origin for attempt in old for origin in attempt.origins]

    def is_newer(new: Origin | None) -> bool:
        return bool(
            new and all(new.position > o.position for o in origins if o.system is new.system)
        )

    if all(is_newer(file.origin) for file in files):
        return []
    digests = {file.digest for file in files} - {""}
    return [attempt for attempt in old if digests & {kept.digest for kept in attempt.files}]
