"""What `compile-grader grade` does, and what it shows meanwhile."""

import gc
import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import psutil
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from autograder.grading.engine import Grader
from autograder.grading.intake import take_in
from autograder.grading.results import Result
from autograder.settings import SETTINGS, read_settings
from course_utils.checking.labs import lab_named
from course_utils.errors import CourseError
from course_utils.isolation.workers import Workers
from course_utils.loading.reading import printable
from course_utils.loading.supervisor import plan_for
from course_utils.loading.trial import Trial


def grade_folder(
    folder: Path, root: Path, workers: Workers, *, jobs: int | None, force: bool, labs: list[str]
) -> None:
    chosen = [lab_named(name).name for name in labs]
    intake = take_in(folder, root)
    if chosen:
        intake.accepted = [each for each in intake.accepted if each.lab.name in chosen]
        intake.refused = [each for each in intake.refused if each.lab in (*chosen, None)]
        if not intake.accepted and not intake.refused:
            raise CourseError(f"{folder} has no submissions of {' or '.join(chosen)}.")
    for stray in intake.strays:
        _warn(f"{stray} is in no student's folder, and was left out.")

    def trial() -> Trial:
        return replace(read_settings(root), private=(str(root.resolve()), str(folder.resolve())))

    # The first lab gets ready on another core while nbgrader is imported here.
    if intake.accepted and (root / SETTINGS).exists():
        workers.get_ready(plan_for(intake.accepted[0].lab.name, trial()))
    from autograder.course import open_or_init_course
    from autograder.grading.batch import grade_batch
    from autograder.reports.export import export_course

    gc.freeze()
    gc.enable()  # the command line switched it off for the imports
    course, tally = open_or_init_course(root), Counter[str]()
    with course.lock(), _progress_bar() as bar:
        task = bar.add_task("Grading", total=len(intake.accepted) + len(intake.refused))

        def done(fate: str, result: Result, remark: str) -> None:
            tally[fate] += 1
            if fate != "unchanged":
                print(_line(result, remark), flush=True)
            bar.advance(task)

        try:
            grader = Grader(trial(), workers, _warn)
            grade_batch(intake, course, grader, done, jobs=jobs or cores(), force=force)
        except KeyboardInterrupt:
            _warn("Interrupted. What is graded is saved: run the same command to go on.")
            raise typer.Exit(130) from None
        finally:
            workers.close()
            export_course(course)
    typer.echo(", ".join(f"{count} {word}" for word, count in sorted(tally.items())) + ".")


def cores() -> int:
    """Those that this process may use, which on a cluster are fewer than the machine has."""
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    return len(affinity()) if affinity else os.cpu_count() or 1


def _progress_bar() -> Progress:
    """On a terminal only. Lines that are printed meanwhile appear above it."""
    console = Console(soft_wrap=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=console, disable=not console.is_terminal, transient=True)


def _line(result: Result, remark: str) -> str:
    if result.graded:
        outcome = f"{result.score:g} of {sum(m.max_score for m in result.exercises.values()):g}"
        remarks = [remark, f"{len(result.notes)} note(s)" if result.notes else ""]
    else:
        outcome, remarks = f"not graded: {' '.join(result.notes)}", [remark]
    parts = result.student, result.lab or "unknown lab", outcome, "; ".join(filter(None, remarks))
    return printable("  ".join(parts).rstrip())


def _warn(text: str) -> None:
    print(f"warning: {printable(text)}", file=sys.stderr)
