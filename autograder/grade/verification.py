"""What `compile-grader verify` proves of a lab, with the course's own cases, seed and limits."""

import textwrap
from collections.abc import Iterator
from pathlib import Path

import typer

from autograder.engine.failures import rule_in_full
from autograder.engine.fingerprint import own_files
from autograder.engine.grader import Grader, solved, untouched
from autograder.shipping.leaks import leaks
from autograder.shipping.packages import project_files
from autograder.store.course import Course
from course_utils.errors import CourseError
from course_utils.harness.catalogue import HIDDEN, all_labs, is_own, lab_named
from course_utils.harness.labs import Lab
from course_utils.harness.outcomes import Status
from course_utils.harness.running import PreparedCase
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.notes import as_sentences
from course_utils.sandbox.supervisor import Supervisor, plan_for
from course_utils.sandbox.workers import Workers

Claim = tuple[str, list[str]]  # what should hold, and each way in which it does not


def verify_labs(course: Course, names: list[str], workers: Workers) -> bool:
    """Print a line for each claim about each lab. Return whether all of them hold."""
    chosen = [lab_named(name).name for name in names] or list(filter(own_files, all_labs()))
    if not chosen:
        raise CourseError(f"{course.root / 'labs'} has no cases or labs. Name a lab with --lab.")
    holds = True
    for name in chosen:
        typer.secho(name, bold=True)
        for claim, problems in _claims_about(all_labs(HIDDEN)[name], course, workers):
            typer.echo(f"  {'FAILED' if problems else 'ok':6}  {claim}")
            for problem in problems:
                typer.echo(textwrap.indent(problem, " " * 10))
            holds = holds and not problems
    return holds


def _claims_about(lab: Lab, course: Course, workers: Workers) -> Iterator[Claim]:
    cases = [case for exercise in lab.exercises.values() for case in exercise.cases]
    counts = f"{len(cases)} cases, {sum(case.is_private for case in cases)} of them private"
    failures = list(_broken_cases(lab, course)) or _failures_of_the_reference(lab, course, workers)
    yield f"the reference passes all {counts}", failures
    if not failures:  # or else the grader marks nobody
        grader = Grader(course.trial, workers, course.warn)
        yield "an untouched notebook earns 0", _earnings_of_no_work(lab, grader)
    bundle = project_files([lab], with_answers=False)
    yield "the bundle holds no answer and no hidden case", list(leaks(lab, bundle))
    yield "each rule that a private case cites is in the lesson", _lost_rules(lab)


def _broken_cases(lab: Lab, course: Course) -> Iterator[str]:
    """The instructor's cases that fail with no answer at all. The sandbox would not say where."""
    for name, exercise in lab.exercises.items():
        for case in (case for case in exercise.cases if case.is_private or is_own(lab.name)):
            try:
                PreparedCase(case, course.trial.seed)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".splitlines()[0]
                code = case.function.__code__
                place = f"{Path(code.co_filename).name}, line {code.co_firstlineno}"
                yield f"{name}, {case.id}, in {place}, cannot be run: {cause}"


def _failures_of_the_reference(lab: Lab, course: Course, workers: Workers) -> list[str]:
    """All of an instructor's own lesson is run, so that a broken cell shows here."""
    notebook = solved(lab)
    cells = notebook.cells if is_own(lab.name) else cells_to_run(notebook)
    supervisor = Supervisor(plan_for(lab.name, course.trial), course.trial, workers)
    try:
        run = supervisor.run({cell.number: cell.source for cell in cells if cell.is_code})
    except CourseError as error:
        return [str(error)]
    failures = [
        f"{name}, {case}: {outcome.detail}"
        for name, outcomes in run.outcomes.items()
        for case, outcome in outcomes.items()
        if not outcome.passed
    ]
    accusations = [
        f"It would be flagged: it {why}." for each in run.tampering.values() for why in each
    ]
    return [*map(str, run.notes), *failures, *accusations]


def _earnings_of_no_work(lab: Lab, grader: Grader) -> list[str]:
    result = grader.grade("untouched", untouched(lab))
    if not result.graded:
        return [as_sentences(result.notes)]
    return [
        f"{name} earns {mark.score:g}, since {mark.tally}. Does each case call the answer?"
        for name, mark in result.exercises.items()
        if mark.score or mark.status != Status.NOT_ATTEMPTED
    ]


def _lost_rules(lab: Lab) -> list[str]:
    return [
        f"{name}, {case.name}: no one sentence has the words {exercise.rule_of(case)!r}."
        for name, exercise in lab.exercises.items()
        for case in exercise.cases
        if case.is_private and exercise.rule_of(case) and not rule_in_full(exercise, case)
    ]
