"""The one grading engine: a notebook in, a result out. It touches no gradebook."""

import contextlib
import shutil
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from autograder.engine.failures import failed_case
from autograder.engine.fingerprint import fingerprint, own_files
from autograder.results import ExerciseResult, Result, Submission, not_graded
from course_utils import __version__
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Case, Exercise, Lab
from course_utils.harness.outcomes import (
    STOPPED,
    Costs,
    Fault,
    Outcome,
    Outcomes,
    Status,
    costs_of,
    score,
)
from course_utils.harness.report import Report
from course_utils.notebook.notes import Note, NoteKind, notes_on
from course_utils.notebook.reading import Notebook
from course_utils.notebook.references import code_reference
from course_utils.notebook.releases import built_in, lab_cells
from course_utils.requirements import shortfall
from course_utils.sandbox.protocol import Trial
from course_utils.sandbox.supervisor import Run, run_notebook
from course_utils.sandbox.workers import Workers

MIN_FREE_BYTES = 20 * 10**6


class Grader:
    """Any thread may use it. `warn` hears once of each thing that confinement cannot prevent."""

    def __init__(self, trial: Trial, workers: Workers, warn: Callable[[str], object]) -> None:
        self.trial, self._workers, self._warn = trial, workers, warn
        self._references: dict[str, Run | CourseError] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.gaps: set[str] = set()
        self._lock = threading.Lock()

    def grade_best(self, submission: Submission) -> Result:
        """Grade each copy, and return the result of the one that earns most.

        A copy on which the grader failed might have earned more, so then none is graded.
        """
        tried = [(copy, self.grade(submission.student, copy)) for copy in submission.copies]
        notebook, result = max(tried, key=lambda pair: (not pair[1].graded, pair[1].score))
        if not result.graded:
            return result
        notes = result.notes + submission.notes
        if len(tried) > 1:
            notes.append(Note(NoteKind.BEST_COPY, count=len(tried), file=notebook.path.name))
        try:
            digest = fingerprint(submission, self.trial)
        except OSError:  # the marks stand, and the next batch grades this one again
            digest = ""
        given_by: dict[str, Any] = {"version": __version__, "own_files": own_files(submission.lab)}
        copy = submission.copies.index(notebook)
        return replace(result, notes=notes, fingerprint=digest, copy=copy, **given_by)

    def grade(self, student: str, notebook: Notebook) -> Result:
        """A failure of the grader itself gives `not_graded`, never a low mark."""
        try:
            return self._grade(student, notebook)
        except Exception as error:
            return not_graded(student, notebook.lab.name, notes_on(error))

    def get_ready(self, lab: str) -> None:
        """Start on the references, ahead of the first notebook that needs them."""
        with contextlib.suppress(CourseError):
            self.reference(lab)

    def reference(self, lab: str) -> Run:
        """The references on every case, run once. If they fail, that is remembered too."""
        with self._lock:
            lock = self._locks[lab]
        with lock:
            if lab not in self._references:
                self._references[lab] = self._run_references(lab)
        if isinstance(run := self._references[lab], CourseError):
            raise CourseError(str(run))
        return run

    def _grade(self, student: str, notebook: Notebook) -> Result:
        lab = notebook.lab
        # The first notebooks of a lab run while its references do. If those are known to fail,
        # this raises, and the notebook is not run in vain.
        if lab.name in self._references or not all(need.is_met for need in lab.requires):
            self.reference(lab.name)
        run = run_notebook(notebook, self.trial, self._workers)
        self._tell_of(run.gaps)
        _expect_room_for_scratch_files()
        reference = self.reference(lab.name)
        exercises = {
            name: _mark(exercise, run, reference.outcomes[name], notebook)
            for name, exercise in run.lab.exercises.items()
        }
        written = {name: notebook.written_answer(name) for name in lab.questions}
        notes = notebook.notes + run.notes + _tampering(notebook, run)
        for name in (name for name, text in written.items() if text is None):
            notes.append(Note(NoteKind.NO_WRITTEN_ANSWER, name=name))
        return Result(student, lab.name, "graded", notes, exercises, written)

    def _run_references(self, name: str) -> Run | CourseError:
        """They run just as a submission does, so whatever would fail everyone shows up here."""
        lab = all_labs(self.trial.cases)[name]
        if missing := shortfall(name, lab.requires):
            return CourseError(missing)
        if missing := shortfall(f"Part of {name}", lab.uses):
            self._warn(f"{missing} That part is not checked, and costs nobody marks.")
        see_verify = " `compile-grader verify` says more." * bool(own_files(name))
        try:
            run = run_notebook(solved(lab), self.trial, self._workers)
        except CourseError as error:
            return CourseError(f"{error}{see_verify}")
        if run.is_out_of_time:
            return CourseError("The time for grading ran out before the references had been run.")
        if run.tampering:  # then every student would be accused of it too
            return CourseError(f"The references seem to tamper with the judge: {run.tampering}.")
        for exercise, outcomes in run.outcomes.items():
            for case, outcome in outcomes.items():
                if not outcome.passed:
                    stopped = outcome.status in STOPPED
                    advice = " Are the limits in course.json too low?" * stopped
                    problem = f"The reference {exercise} does not pass {case!r} on this machine."
                    return CourseError(problem + advice + see_verify)
        return run

    def _tell_of(self, gaps: list[str]) -> None:
        with self._lock:
            if new := [gap for gap in gaps if gap not in self.gaps]:
                self.gaps.update(new)
                self._warn(f"On this system, student code can {', and '.join(new)}.")


def held_to_reference(case: Case, outcome: Outcome, reference: Outcome) -> Outcome:
    """A pass stands only if each of its numbers is within the case's margin of the reference's.

    A design stands whatever it costs, and gets the scale on which it is marked.
    """
    if not outcome.passed:
        return outcome
    if scale := costs_of(case, reference):
        cost = outcome.numbers.get("cost", scale.naive)
        return replace(outcome, numbers=Costs(cost, scale.naive, scale.cost)._asdict())
    for name, expected in reference.numbers.items():
        actual = outcome.numbers.get(name)
        if actual is None or not abs(actual - expected) <= case.margin * abs(expected):
            detail = f"Its {name} ({actual}) is too far from the reference's."
            return Outcome(Status.FAILED, detail, fault=Fault.WRONG_RESULT)
    return outcome


def _expect_room_for_scratch_files() -> None:
    """On a full disk a right answer may fail, which must not pass for a verdict."""
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < MIN_FREE_BYTES:
        raise CourseError(f"The disk that holds {folder} is full.")


def untouched(lab: Lab) -> Notebook:
    return Notebook(built_in(lab.name) / f"{lab.name}.ipynb", lab, lab_cells(lab.name), notes=[])


def solved(lab: Lab) -> Notebook:
    handed_out = untouched(lab)
    answers = {handed_out.answer_cell(n): code_reference(lab.module, n) for n in lab.exercises}
    cells = [replace(c, source=answers[c].source) if c in answers else c for c in handed_out.cells]
    return replace(handed_out, cells=cells)


def _tampering(notebook: Notebook, run: Run) -> list[Note]:
    """What happens during a case is laid at the door of the cell that holds its answer."""
    found: dict[tuple[object, str], None] = {}
    for step, reasons in run.tampering.items():
        answer = None if isinstance(step, int) else notebook.answer_cell(step[0])
        cell = step if isinstance(step, int) else answer.number if answer else f"of {step[0]}"
        found |= {(cell, reason): None for reason in reasons}
    return [Note(NoteKind.TAMPERING, cell=cell, reason=reason) for cell, reason in found]


def _code(name: str, notebook: Notebook, run: Run) -> str:
    """The cell that was graded. One with a syntax error replaced no earlier definition."""
    unparsed = [n for n, note in run.broken_cells.items() if note.kind is NoteKind.CELL_NOT_PYTHON]
    cell = notebook.answer_cell(name, but=unparsed) or notebook.answer_cell(name)
    return "\n\n".join([*([cell.source] if cell else []), *notebook.helpers_with(name)])


def _mark(exercise: Exercise, run: Run, reference: Outcomes, notebook: Notebook) -> ExerciseResult:
    outcomes = run.outcomes[exercise.name]
    held = {c.id: held_to_reference(c, outcomes[c.id], reference[c.id]) for c in exercise.cases}
    report = Report(exercise, held)
    return ExerciseResult(
        score=score(exercise, held),
        max_score=exercise.points,
        status=report.status,
        tally=report.tally,
        code=_code(exercise.name, notebook, run),
        failures=[failed_case(exercise, *each, reference, notebook) for each in report.failures],
    )
