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
from autograder.store.history import Attempt, History
from autograder.store.history_files import kept_submission, load_history, save_verdicts
from autograder.store.journal import Journal
from autograder.store.marked_notebook import released_notebook
from autograder.store.receiving import receive
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import Note, notes_on


class Fate(StrEnum):
    """What a batch did with one student's files for a lab."""

    GRADED = "graded"
    NOT_GRADED = "not graded"
    UNCHANGED = "unchanged"


@dataclass
class Task:
    """The attempts of one history that a batch is about, by number, and what comes of them."""

    before: History
    history: History
    given: set[int] = field(default_factory=set)
    to_run: set[int] = field(default_factory=set)
    failures: list[Note] = field(default_factory=list)  # of the grader itself

    @property
    def attempts(self) -> list[Attempt]:
        return [self.history.received[number - 1] for number in sorted(self.given)]

    @property
    def last(self) -> Attempt:
        return self.attempts[-1]

    @property
    def fate(self) -> Fate:
        if self.failures or not self.last.is_graded:
            return Fate.NOT_GRADED
        return Fate.GRADED if self.to_run else Fate.UNCHANGED


def take_submissions(course: Course, submissions: Iterable[Submission], force: bool) -> list[Task]:
    """Keep what is new. It is to be run, and so is what could come out differently today."""
    now, tasks = datetime.now(UTC), dict[tuple[str, str | None], Task]()
    withdrawn = Journal(course.root).withdrawn
    for submission in submissions:
        if (place := (submission.student, submission.lab)) not in tasks:
            tasks[place] = Task(before := load_history(course.root, *place, withdrawn), before)
        task = tasks[place]
        task.history, number = receive(course, task.history, submission, now)
        task.given.add(number)
        attempt = task.history.received[number - 1]
        if attempt.copies and (force or not _is_up_to_date(course, attempt)):
            task.to_run.add(number)
    return list(tasks.values())


def running_again(histories: Iterable[History], attempts: Iterable[Attempt]) -> list[Task]:
    """For those of these attempts that the course has a notebook of."""
    chosen = {attempt for attempt in attempts if attempt.copies}
    numbers = [(h, {a.number for a in h.attempts if a in chosen}) for h in histories]
    return [Task(history, history, own, own) for history, own in numbers if own]


def grade_batch(
    tasks: list[Task], course: Course, grader: Grader, done: Callable[[Task], None], jobs: int
) -> None:
    """`done` hears of each task once all its verdicts are saved."""
    for task in tasks:
        if not task.to_run:
            done(task)
    # The threads only wait: each notebook runs in a process of its own.
    pool = ThreadPoolExecutor(jobs)
    try:
        running = _start([task for task in tasks if task.to_run], course, grader, pool)
        waiting = {id(task): len(task.to_run) for task in tasks}
        for future in as_completed(running):
            task, attempt = running.pop(future)
            _record(course, task, attempt, future.result())
            waiting[id(task)] -= 1
            if not waiting[id(task)]:
                done(task)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _is_up_to_date(course: Course, attempt: Attempt) -> bool:
    if attempt.verdicts is None:
        return False
    try:
        submission = kept_submission(course.root, attempt)
    except CourseError:
        return False
    return attempt.verdicts.fingerprint == fingerprint(submission, course.trial)


def _start(
    tasks: list[Task], course: Course, grader: Grader, pool: ThreadPoolExecutor
) -> dict[Future[Result], tuple[Task, Attempt]]:
    """Queue the work lab by lab, so that few labs need a warm parent at a time."""

    def lab_of(task: Task) -> str:
        return task.history.lab or ""

    def verdicts(attempt: Attempt) -> Result:
        try:
            released_notebook(course, all_labs()[attempt.lab or ""])  # which checks its exercises
            return grader.grade_best(kept_submission(course.root, attempt))
        except CourseError as error:
            return not_graded(attempt.student, attempt.lab, notes_on(error))

    running = {}
    for lab, own in groupby(sorted(tasks, key=lab_of), key=lab_of):
        pool.submit(grader.get_ready, lab)
        for task in own:
            for attempt in (task.history.received[n - 1] for n in sorted(task.to_run)):
                running[pool.submit(verdicts, attempt)] = task, attempt
    return running


def _record(course: Course, task: Task, attempt: Attempt, result: Result) -> None:
    """A failure of the grader never takes the place of verdicts."""
    if not result.graded:
        task.failures += result.notes
    if result.graded or not attempt.is_graded:
        task.history = save_verdicts(course.root, task.history, attempt.number, result)
