"""Give attempts their verdicts: many notebooks at a time, and one writer of the store."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from itertools import groupby

from autograder.engine.fingerprint import fingerprint
from autograder.engine.grader import Grader
from autograder.results import Result, Submission, not_graded
from autograder.store.course import Course
from autograder.store.history import Attempt, History, latest
from autograder.store.history_files import held_submission, load_history, save_verdicts
from autograder.store.marked_notebook import released_notebook
from autograder.store.receiving import receive
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs
from course_utils.notes import Note, as_sentences, notes_on


class Fate(StrEnum):
    """What a batch did with one student's work on a lab."""

    GRADED = "graded"
    NOT_GRADED = "not graded"
    KEPT = "kept"  # an earlier mark stands
    UNCHANGED = "unchanged"


@dataclass
class Work:
    """The attempts of one history that a batch is about, and what comes of them."""

    before: History
    history: History
    given: set[int] = field(default_factory=set)
    to_run: set[int] = field(default_factory=set)
    failures: list[Note] = field(default_factory=list)  # of the grader itself

    @property
    def fate(self) -> Fate:
        counted = self.history.counted
        if counted is None or not counted.is_graded:
            return Fate.NOT_GRADED
        if self.failures or counted.number not in self.given:
            return Fate.KEPT
        return Fate.GRADED if counted.number in self.to_run else Fate.UNCHANGED

    @property
    def old_score(self) -> float | None:
        """If there was one, and it was another."""
        old, new = self.before.result, self.history.result
        return old.score if old.graded and old.score != new.score else None

    @property
    def why_kept(self) -> str:
        given = self.history.received[max(self.given) - 1]
        if causes := self.failures or given.why_unusable:
            return f"kept, since attempt {given.number} cannot be used: {as_sentences(causes)}"
        if self.history.decisions.picked:
            return f"kept, since you picked attempt {self.history.decisions.picked}"
        return "kept, since this copy is an earlier one"


def take_submissions(course: Course, submissions: Iterable[Submission], force: bool) -> list[Work]:
    """Keep what is new. It is to be run, and so is what could come out differently today."""
    now, works = datetime.now(UTC), dict[tuple[str, str | None], Work]()
    for submission in submissions:
        if (place := (submission.student, submission.lab)) not in works:
            works[place] = Work(before := load_history(course.root, *place), before)
        work = works[place]
        work.history, number = receive(course, work.history, submission, now)
        work.given.add(number)
        attempt = work.history.received[number - 1]
        if attempt.copies and (force or not _is_up_to_date(course, work.history, attempt)):
            work.to_run.add(number)
    return list(works.values())


def regrading(history: History) -> Work:
    """The attempt that counts, and any later one that will count once it has verdicts."""
    usable = [attempt for attempt in history.attempts if attempt.is_usable]
    waiting = [a for a in history.attempts if a.awaits_grading and latest([*usable, a]) is a]
    numbers = {
        attempt.number for attempt in [history.counted, *waiting] if attempt and attempt.copies
    }
    return Work(history, history, given=numbers, to_run=numbers)


def grade_batch(
    works: list[Work], course: Course, grader: Grader, done: Callable[[Work], None], jobs: int
) -> None:
    """`done` hears of each piece of work once all its verdicts are saved."""
    for work in works:
        if not work.to_run:
            done(work)
    # The threads only wait: each notebook runs in a process of its own.
    pool = ThreadPoolExecutor(jobs)
    try:
        running = _start([work for work in works if work.to_run], course, grader, pool)
        waiting = {id(work): len(work.to_run) for work in works}
        for future in as_completed(running):
            work, attempt = running.pop(future)
            _record(course, work, attempt, future.result())
            waiting[id(work)] -= 1
            if not waiting[id(work)]:
                done(work)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_up_to_date(course: Course, history: History, attempt: Attempt) -> bool:
    if attempt.verdicts is None:
        return False
    try:
        submission = held_submission(course.root, history, attempt)
    except CourseError:
        return False
    return attempt.verdicts.fingerprint == fingerprint(submission, course.trial)


def _start(
    works: list[Work], course: Course, grader: Grader, pool: ThreadPoolExecutor
) -> dict[Future[Result], tuple[Work, Attempt]]:
    """Queue the work lab by lab, so that few labs need a warm parent at a time."""

    def lab_of(work: Work) -> str:
        return work.history.lab or ""

    def verdicts(history: History, attempt: Attempt) -> Result:
        try:
            released_notebook(course, all_labs()[history.lab or ""])  # which checks its exercises
            return grader.grade_best(held_submission(course.root, history, attempt))
        except CourseError as error:
            return not_graded(history.student, history.lab, notes_on(error))

    running = {}
    for lab, own in groupby(sorted(works, key=lab_of), key=lab_of):
        pool.submit(grader.get_ready, lab)
        for work in own:
            for attempt in (work.history.received[n - 1] for n in sorted(work.to_run)):
                running[pool.submit(verdicts, work.history, attempt)] = work, attempt
    return running


def _record(course: Course, work: Work, attempt: Attempt, result: Result) -> None:
    """A failure of the grader never takes the place of verdicts."""
    if not result.graded:
        work.failures += result.notes
    if result.graded or not attempt.is_graded:
        work.history = save_verdicts(course.root, work.history, attempt.number, result)
