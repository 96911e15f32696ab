"""What `compile-grader grade` does, and what it shows meanwhile."""

import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from autograder.engine import cluster
from autograder.engine.grader import Grader
from autograder.export.course_export import export_course
from autograder.grade.batch import Fate, grade_batch
from autograder.intake.downloads import Staged, keep_to_the_assignment, stage
from autograder.intake.roster import read_roster
from autograder.intake.submissions import take_in
from autograder.results import Intake, Result
from autograder.store.course import open_or_init_course
from autograder.store.settings import SETTINGS, read_settings
from autograder.store.students import (
    Origins,
    add_origins,
    keep_roster,
    known_students,
    read_origins,
)
from course_utils.commands.app import warn
from course_utils.errors import CourseError
from course_utils.harness.labs import lab_named
from course_utils.notes import as_sentences, printable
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
    """All the input is read, and any cluster reached, before anything is written to the course."""
    labs = [lab_named(name).name for name in options.labs]
    if options.roster:
        read_roster(options.roster)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="compile-grader-")))
        staged = stage(given, scratch, known_students(read_origins(root)), options.student)
        intake = _take_in(staged, given, root, labs)

        def trial() -> Trial:
            private = tuple(str(path.resolve()) for path in (root, given, scratch))
            return replace(read_settings(root), private=private)

        client = options.scheduler and stack.enter_context(cluster.connect(options.scheduler))
        if intake.accepted and (root / SETTINGS).exists():  # on another core, meanwhile
            workers.get_ready(plan_for(intake.accepted[0].lab.name, trial()))
        course = open_or_init_course(root)
        stack.enter_context(course.lock())
        for name in dict.fromkeys(submission.lab.name for submission in intake.accepted):
            if warning := course.add_lab(lab_named(name)):
                warn(warning)
        add_origins(root, _origins(staged, intake))
        if options.roster:
            keep_roster(options.roster, root)
        if client:
            grader: Grader = cluster.ClusterGrader(client, read_settings(root), warn)
        else:
            grader = Grader(trial(), workers, warn)
        jobs = options.jobs or (cluster.IN_FLIGHT if client else cores())
        try:
            with _Tally(len(intake.accepted) + len(intake.refused)) as tally:
                grade_batch(intake, course, grader, tally.note, jobs=jobs, force=options.force)
        except KeyboardInterrupt:
            warn("Interrupted. What is graded is saved: run the same command to go on.")
            raise typer.Exit(130) from None
        finally:
            for caution in export_course(course):
                warn(caution)
    typer.echo(", ".join(f"{count} {word}" for word, count in sorted(tally.fates.items())) + ".")


def cores() -> int:
    """Those that this process may use, which on a cluster are fewer than the machine has."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    return len(affinity()) if affinity else os.cpu_count() or 1


def _take_in(staged: Staged, given: Path, root: Path, labs: list[str]) -> Intake:
    intake = take_in(staged.folder, root, given)
    if staged.origins:
        staged.warnings += keep_to_the_assignment(intake, labs)
    if labs:
        intake.accepted = [each for each in intake.accepted if each.lab.name in labs]
        intake.refused = [each for each in intake.refused if each.lab in (*labs, None)]
        if not intake.accepted and not intake.refused:
            raise CourseError(f"{given} has no submissions of {' or '.join(labs)}.")
    for text in staged.warnings:
        warn(text)
    for stray in intake.strays:
        warn(f"{stray.name} is in no student's folder, and was left out.")
    return intake


def _origins(staged: Staged, intake: Intake) -> Origins:
    found = {(r.student, r.lab): staged.origin(r.student) for r in intake.refused}
    for each in intake.accepted:
        found[each.student, each.lab.name] = staged.origin(each.student, each.copies[0].path)
    return {key: origin for key, origin in found.items() if origin}


class _Tally(Progress):
    """A line for each submission, above a bar that only a terminal shows."""

    def __init__(self, total: int) -> None:
        console = Console(soft_wrap=True)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        super().__init__(*columns, console=console, disable=not console.is_terminal, transient=True)
        self._task, self.fates = self.add_task("Grading", total=total), Counter[Fate]()

    def note(self, fate: Fate, result: Result, remark: str) -> None:
        self.fates[fate] += 1
        if fate is not Fate.UNCHANGED:
            print(_line(result, remark), flush=True)
        self.advance(self._task)


def _line(result: Result, remark: str) -> str:
    if result.graded:
        outcome = f"{result.score:g} of {sum(m.max_score for m in result.exercises.values()):g}"
        remarks = [remark, f"{len(result.notes)} note(s)" if result.notes else ""]
    else:
        outcome, remarks = f"not graded: {as_sentences(result.notes)}", [remark]
    parts = result.student, result.lab or "unknown lab", outcome, "; ".join(filter(None, remarks))
    return printable("  ".join(parts).rstrip())
