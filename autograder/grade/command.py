"""What `compile-grader grade` and `regrade` do."""

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import typer

from autograder.engine import cluster
from autograder.engine.grader import Grader
from autograder.export.course_export import export_course
from autograder.grade.batch import Fate, Task, grade_batch, running_again, take_submissions
from autograder.grade.filing import context_of, filed_under
from autograder.grade.progress import BatchProgress
from autograder.intake.downloads import stage, submissions_of
from autograder.intake.roster import read_roster
from autograder.results import Submission, System
from autograder.store.course import ROSTER, Course, is_course, open_course, open_or_init_course
from autograder.store.deciding import attempt_numbered, mark_of, pick
from autograder.store.decisions import Dated, HandedIn, about
from autograder.store.entering_rosters import enter_roster, enter_worksheet, listed
from autograder.store.history import Attempt
from autograder.store.holds_on_work import contenders
from autograder.store.journal import Journal
from autograder.store.labs_folder import use_labs_of
from autograder.store.record import Record
from autograder.store.settings import SETTINGS, Settings, read_moment
from autograder.store.sync import enter_awaited_times, synchronise
from course_utils.commands.app import warn
from course_utils.errors import CourseError
from course_utils.harness.catalogue import lab_named
from course_utils.notebook.notes import as_sentences
from course_utils.sandbox.confinement import expect_confinement, foreseen_gaps
from course_utils.sandbox.protocol import Trial
from course_utils.sandbox.supervisor import plan_for
from course_utils.sandbox.workers import Workers, cores


@dataclass(frozen=True)
class Options:
    jobs: int | None = None
    force: bool = False
    labs: Sequence[str] = ()
    roster: Path | None = None
    student: str | None = None
    scheduler: str | None = None
    handed_in: str | None = None


def grade_submissions(given: Path, root: Path, workers: Workers, options: Options) -> None:
    """All the input is read, and any cluster reached, before any of it goes into the course."""
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compile-grader-")))
        known = _as_it_will_be(root, options.roster)
        time = _time_given(options, known.zone)
        submissions = _take_in(given, root, scratch, known, options)
        labs = sorted({each.lab for each in submissions if each.lab and each.copies})
        client = options.scheduler and stack.enter_context(cluster.connect(options.scheduler))
        course = open_or_init_course(root)
        private = tuple(str(path.resolve()) for path in (root, given, scratch))
        trial = replace(course.trial, private=private)
        grader = _grader(trial, course, workers, client)
        if labs and not client:  # on another core, meanwhile
            workers.get_ready(plan_for(labs[0], trial))
        stack.enter_context(course.lock())
        _bring_up_to_date(course, labs)
        with course.writing:
            roster = enter_roster(course, course.record(), options.roster)
            enter_awaited_times(course)
            tasks = take_submissions(course, submissions, options.force)
            attempts = [attempt for task in tasks for attempt in task.attempts]
            if roster:
                enter_worksheet(course, course.record(), roster, graded_with=attempts)
            if time:
                _enter_time(course, attempts, time)
        progress = BatchProgress(course.settings, len(tasks))
        _run(tasks, course, grader, options.jobs, progress)
        typer.echo(", ".join(f"{n} {fate}" for fate, n in sorted(progress.fates.items())) + ".\n")
        _finish(course, tasks)


def regrade_course(root: Path, workers: Workers, options: Options) -> None:
    """Each attempt that counts, and any that could take its place."""
    course, labs = open_course(root), [lab_named(name).name for name in options.labs]
    with ExitStack() as stack:
        client = options.scheduler and stack.enter_context(cluster.connect(options.scheduler))
        grader = _grader(course.trial, course, workers, client)
        stack.enter_context(course.lock())
        record, marks = synchronise(course)
        marks = [mark for mark in marks if not labs or mark.lab in labs]
        for mark in (mark for mark in marks if mark.tally and not mark.tally.attempt.copies):
            remedy = "The mark stands until you grade that file again."
            warn(f"{mark.student}: the course has no copy of {mark.lab}. {remedy}")
        tasks = running_again(record.histories, (a for mark in marks for a in contenders(mark)))
        if not tasks:
            raise CourseError(f"{root} holds no notebook of {' or '.join(labs) or 'any lab'}.")
        _bring_up_to_date(course, {task.history.lab or "" for task in tasks})
        progress = BatchProgress(course.settings, len(tasks), only_changes=True)
        _run(tasks, course, grader, options.jobs, progress)
        typer.echo(
            f"{progress.fates[Fate.GRADED]} regraded, and {progress.changed} score(s) changed.\n"
        )
        _finish(course, tasks)


def pick_attempt(
    course: Course, student: str, lab: str, number: int | None, workers: Workers
) -> None:
    """The attempt is graded first, if it never was. So a pick never leaves a student unmarked."""
    with course.lock():
        record, marks = synchronise(course)
        mark = mark_of(student, lab, marks)
        attempt = None if number is None else attempt_numbered(mark, number)
        if attempt and attempt.awaits_grading:
            (task,) = tasks = running_again(record.histories, [attempt])
            grade_batch(tasks, course, Grader(course.trial, workers, warn), lambda _: None, 1)
            attempt = task.last
        if attempt and not attempt.is_graded:
            raise CourseError(f"Attempt {number} has no mark. {as_sentences(attempt.why_unusable)}")
        pick(course, mark, attempt)


def _as_it_will_be(root: Path, roster: Path | None) -> Record:
    """The record of a course that may be new, as if this roster had been entered."""
    use_labs_of(root)
    if is_course(root):
        record = open_course(root).record()
    else:
        record = Record(Settings(seed=0), [], Journal(root))
    if roster or (root / ROSTER).exists():
        record.journal.suppose([listed(read_roster(roster or root / ROSTER))])
    return record


def _time_given(options: Options, zone: str | None) -> datetime | None:
    if options.handed_in and not options.student:
        raise CourseError("--handed-in is for a single notebook, with --student.")
    try:
        return read_moment(options.handed_in, zone) if options.handed_in else None
    except ValueError as problem:
        raise CourseError(f"--handed-in: {problem}.") from None


def _take_in(
    given: Path, root: Path, scratch: Path, known: Record, options: Options
) -> list[Submission]:
    labs = [lab_named(name).name for name in options.labs]
    student = options.student and filed_under(options.student, known, warn)
    staged = stage(given, scratch, context_of(root, known), student)
    if not (submissions := submissions_of(staged, labs)):
        raise CourseError(f"{given} has no submissions of {' or '.join(labs)}.")
    for text in staged.warnings:
        warn(text)
    return submissions


def _enter_time(course: Course, attempts: list[Attempt], time: datetime) -> None:
    journal = Journal(course.root)
    dated = {each.attempt for each in journal.of(Dated)}
    for attempt in attempts:
        origin = attempt.origin
        is_on_time_in_canvas = origin and origin.system is System.CANVAS and not origin.late
        if origin and (origin.time or attempt.key in dated or is_on_time_in_canvas):
            remedy = f'To change it, set "handed_in" in {SETTINGS}.'
            warn(
                f"This file came through {origin.system.title()} too, and keeps that time. {remedy}"
            )
        else:
            journal.add([HandedIn(attempt=attempt.key, value=time, **about(attempt))])


def _bring_up_to_date(course: Course, labs: Iterable[str]) -> None:
    for name in labs:
        if warning := course.add_lab(lab_named(name)):
            warn(warning)


def _grader(trial: Trial, course: Course, workers: Workers, client: Any) -> Grader:
    if client:
        return cluster.ClusterGrader(client, course.trial, warn)
    if trial.must_confine:
        expect_confinement(foreseen_gaps())
    return Grader(trial, workers, warn)


def _run(
    tasks: list[Task], course: Course, grader: Grader, jobs: int | None, progress: BatchProgress
) -> None:
    at_a_time = cluster.IN_FLIGHT if isinstance(grader, cluster.ClusterGrader) else cores()
    try:
        with progress:
            grade_batch(tasks, course, grader, progress.note, jobs or at_a_time)
    except KeyboardInterrupt:
        warn("Interrupted. What is graded is saved: run the same command to go on.")
        export_course(course)
        raise typer.Exit(130) from None


def _finish(course: Course, tasks: list[Task]) -> None:
    export_course(course)
    if failed := [task for task in tasks if task.failures]:
        cause = as_sentences(failed[0].failures[:1])
        raise CourseError(f"{len(failed)} could not be run. Any earlier verdicts are kept. {cause}")
