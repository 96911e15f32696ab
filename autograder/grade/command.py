"""What `compile-grader grade` and `regrade` do, and what they show meanwhile."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from autograder.engine import cluster
from autograder.engine.grader import Grader
from autograder.export.course_export import export_course
from autograder.grade.batch import Fate, Work, grade_batch, regrading, take_submissions
from autograder.intake.downloads import stage, submissions_of
from autograder.intake.roster import read_roster
from autograder.results import Submission
from autograder.store.course import Course, is_course, open_course, open_or_init_course
from autograder.store.history import History
from autograder.store.history_files import all_histories, load_history
from autograder.store.labs_folder import use_labs_of
from autograder.store.receiving import attempt_numbered, pick
from autograder.store.students import Students, course_roster
from course_utils.commands.app import warn
from course_utils.errors import CourseError
from course_utils.harness.catalogue import lab_named
from course_utils.harness.points import Points
from course_utils.notes import as_sentences, printable
from course_utils.sandbox.confinement import expect_confinement, foreseen_gaps
from course_utils.sandbox.protocol import Trial
from course_utils.sandbox.supervisor import plan_for
from course_utils.sandbox.workers import Workers


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    force: bool = False
    labs: Sequence[str] = ()
    roster: Path | None = None
    student: str | None = None
    scheduler: str | None = None


def grade_submissions(given: Path, root: Path, workers: Workers, options: Options) -> None:
    """All the input is read, and any cluster reached, before any of it goes into the course."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compile-grader-")))
        submissions = _take_in(given, root, scratch, options)
        labs = sorted({each.lab for each in submissions if each.lab and each.copies})
        client = options.scheduler and stack.enter_context(cluster.connect(options.scheduler))
        course = open_or_init_course(root)
        if course.trial.must_confine and not client:
            expect_confinement(foreseen_gaps())
        private = tuple(str(path.resolve()) for path in (root, given, scratch))
        trial = replace(course.trial, private=private)
        if labs and not client:  # on another core, meanwhile
            workers.get_ready(plan_for(labs[0], trial))
        stack.enter_context(course.lock())
        _bring_up_to_date(course, labs)
        if options.roster:
            course.keep_roster(options.roster)
        works = take_submissions(course, submissions, options.force)
        tally = _Tally(course, len(works))
        _run(works, course, _grader(course, trial, workers, client), options.jobs, tally)
    typer.echo(", ".join(f"{count} {word}" for word, count in sorted(tally.fates.items())) + ".")
    _expect_no_mark_is_stale(works)


def regrade_course(root: Path, workers: Workers, options: Options) -> None:
    course, labs = open_course(root), [lab_named(name).name for name in options.labs]
    with ExitStack() as stack:
        client = options.scheduler and stack.enter_context(cluster.connect(options.scheduler))
        stack.enter_context(course.lock())
        histories = [h for h in all_histories(root) if not labs or h.lab in labs]
        for history in (
            h for h in histories if h.counted and h.result.graded and not h.counted.copies
        ):
            remedy = "The mark stands until you grade that file again."
            warn(f"{history.student}: no copy of {history.lab} is held. {remedy}")
        if not (works := [work for work in map(regrading, histories) if work.to_run]):
            raise CourseError(f"{root} holds no notebook of {' or '.join(labs) or 'any lab'}.")
        _bring_up_to_date(course, {work.history.lab or "" for work in works})
        tally = _Tally(course, len(works), only_changes=True)
        _run(works, course, _grader(course, course.trial, workers, client), options.jobs, tally)
    typer.echo(f"{tally.fates[Fate.GRADED]} regraded, and {tally.changed} mark(s) changed.")
    _expect_no_mark_is_stale(works)


def pick_attempt(course: Course, history: History, number: int | None, workers: Workers) -> None:
    """The attempt is graded first, if it never was. So a pick never leaves a student unmarked."""
    student, lab = history.student, history.lab or ""
    with course.lock():
        if number is not None:
            work = Work(history, history, given={number}, to_run={number})
            if attempt_numbered(history, number).awaits_grading:
                grade_batch([work], course, Grader(course.trial, workers, warn), lambda _: None, 1)
            if not (attempt := attempt_numbered(work.history, number)).is_graded:
                cause = as_sentences(attempt.why_unusable)
                raise CourseError(f"Attempt {number} has no mark. {cause}")
        pick(course, student, lab, number)
    after = load_history(course.root, student, lab)
    assert after.counted
    work = Work(history, after, given={after.counted.number})
    typer.echo(_line(course, _at_the_points_of(course, work)))


def cores() -> int:
    """Those that this process may use, which on a cluster are fewer than the machine has."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    return len(affinity()) if affinity else os.cpu_count() or 1


def _take_in(given: Path, root: Path, scratch: Path, options: Options) -> list[Submission]:
    use_labs_of(root)
    labs = [lab_named(name).name for name in options.labs]
    roster = read_roster(options.roster) if options.roster else course_roster(root)
    students = Students(all_histories(open_course(root).root) if is_course(root) else [], roster)
    if known := options.student and students.named(options.student):
        if known != options.student:
            warn(f"{options.student} is recorded as {known}.")
    elif options.student and students.ids:
        warn(f"{options.student} is new to the course. If that is a slip, `forget` undoes it.")
    student = known or options.student
    staged = stage(given, scratch, students.context(root), student)
    if not (submissions := submissions_of(staged, labs)):
        raise CourseError(f"{given} has no submissions of {' or '.join(labs)}.")
    for text in staged.warnings:
        warn(text)
    return submissions


def _bring_up_to_date(course: Course, labs: Iterable[str]) -> None:
    for name in labs:
        if warning := course.add_lab(lab_named(name)):
            warn(warning)


def _grader(course: Course, trial: Trial, workers: Workers, client: Any) -> Grader:
    if client:
        return cluster.ClusterGrader(client, course.trial, warn)
    return Grader(trial, workers, warn)


def _run(
    works: list[Work], course: Course, grader: Grader, jobs: int | None, tally: "_Tally"
) -> None:
    at_a_time = cluster.IN_FLIGHT if isinstance(grader, cluster.ClusterGrader) else cores()
    try:
        with tally:
            grade_batch(works, course, grader, tally.note, jobs or at_a_time)
    except KeyboardInterrupt:
        warn("Interrupted. What is graded is saved: run the same command to go on.")
        export_course(course)
        raise typer.Exit(130) from None
    export_course(course)


def _expect_no_mark_is_stale(works: list[Work]) -> None:
    if failed := [work for work in works if work.failures and work.fate is Fate.KEPT]:
        cause = as_sentences(failed[0].failures[:1])
        raise CourseError(f"{len(failed)} could not be run, and keep their earlier marks. {cause}")


class _Tally(Progress):
    """A line for each student and lab, above a bar that only a terminal shows."""

    def __init__(self, course: Course, total: int, only_changes: bool = False) -> None:
        console = Console(soft_wrap=True)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        super().__init__(*columns, console=console, disable=not console.is_terminal, transient=True)
        self._task, self._only_changes = self.add_task("Grading", total=total), only_changes
        self._course = course
        self.fates, self.changed = Counter[Fate](), 0

    def note(self, work: Work) -> None:
        work = _at_the_points_of(self._course, work)
        has_changed = (
            work.old_score is not None or work.history.result.graded > work.before.result.graded
        )
        self.fates[work.fate] += 1
        self.changed += has_changed
        is_routine = work.fate is Fate.GRADED and self._only_changes and not has_changed
        if work.fate is not Fate.UNCHANGED and not is_routine:
            print(_line(self._course, work), flush=True)
        self.advance(self._task)


def _points(course: Course, work: Work) -> Points:
    return course.settings.points(lab_named(work.history.lab)) if work.history.lab else Points()


def _at_the_points_of(course: Course, work: Work) -> Work:
    points = _points(course, work)
    return replace(work, before=work.before.out_of(points), history=work.history.out_of(points))


def _line(course: Course, work: Work) -> str:
    result = work.history.result
    parts = [result.student, result.lab or "unknown lab"]
    if not result.graded:
        return printable("  ".join([*parts, f"not graded: {as_sentences(result.notes)}"]))
    parts.append(f"{result.score:g} of {_points(course, work).max_score:g}")
    given = work.history.decisions.by_hand
    by_hand = [name for name in result.exercises if name in given and given[name].score is not None]
    remarks = [
        work.why_kept if work.fate is Fate.KEPT else "",
        "" if work.old_score is None else f"was {work.old_score:g}",
        f"the manual mark of {by_hand[0]} stands" if by_hand and work.old_score is not None else "",
        f"{len(result.notes)} note(s)" if result.notes else "",
    ]
    return printable("  ".join([*parts, "; ".join(filter(None, remarks))]).rstrip())
