"""The one grading engine: a notebook in, a result out. It touches no gradebook."""

from functools import cache

from autograder.grading.comparing import held_to_reference
from autograder.grading.results import ExerciseResult, FailedCase, Result, not_graded
from course_utils.checking.labs import Case, Exercise, all_labs
from course_utils.checking.outcomes import Outcome, Outcomes, score
from course_utils.checking.report import Report, shown_program
from course_utils.errors import CourseError
from course_utils.loading.reading import Notebook
from course_utils.loading.supervisor import Run, Trial, run_code, run_notebook


def grade_notebook(student: str, notebook: Notebook, trial: Trial) -> Result:
    """A failure of the grader itself gives `not_graded`, never a low mark."""
    lab = notebook.lab
    reference = reference_run(lab.name, trial)
    if isinstance(reference, CourseError):
        return not_graded(student, lab.name, [str(reference)])
    try:
        run = run_notebook(notebook, trial)
    except CourseError as error:
        return not_graded(student, lab.name, [str(error)])
    exercises = {
        name: _mark(exercise, run.outcomes[name], reference.outcomes[name], notebook)
        for name, exercise in run.lab.exercises.items()
    }
    written = {name: notebook.written_answer(name) for name in lab.questions}
    lost = [name for name, text in written.items() if text is None]
    notes = [
        f"The marker of {name} is missing. A person must look for the answer." for name in lost
    ]
    return Result(
        student, lab.name, "graded", notebook.notes + run.notes + notes, exercises, written
    )


@cache
def reference_run(lab: str, trial: Trial) -> Run | CourseError:
    """The references on every case, in a process of their own. A failure is remembered too."""
    setup = f"from solutions.{all_labs()[lab].module} import *"
    try:
        run = run_code(lab, setup, {}, trial, withheld=[])
    except CourseError as error:
        return error
    for name, outcomes in run.outcomes.items():
        for case, outcome in outcomes.items():
            if not outcome.passed:
                return CourseError(f"The reference {name} does not pass {case!r} on this machine.")
    return run


def _mark(
    exercise: Exercise, outcomes: Outcomes, reference: Outcomes, notebook: Notebook
) -> ExerciseResult:
    held = {c.id: held_to_reference(c, outcomes[c.id], reference[c.id]) for c in exercise.cases}
    report, cell = Report(exercise, held), notebook.answer_cell(exercise.name)
    return ExerciseResult(
        score=score(exercise, held),
        max_score=exercise.points,
        status=report.status,
        tally=report.tally,
        code=cell.source if cell else "",
        failures=[_failure(case, outcome) for case, outcome in report.failures],
    )


def _failure(case: Case, outcome: Outcome) -> FailedCase:
    hint = case.hint if outcome.hint_applies else ""
    if case.hidden:
        return FailedCase(case.name, hint, hidden=True)
    return FailedCase(case.name, hint, False, shown_program(case, outcome), outcome.detail)
