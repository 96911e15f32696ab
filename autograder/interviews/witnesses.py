"""Find a witness in the sandbox: a case that a student's answer passes, and its mutant fails."""

from dataclasses import dataclass, replace

from autograder.engine.definitions import Definition
from autograder.interviews.mutants import Mutant
from autograder.results import Result
from course_utils.harness.labs import Case, Exercise
from course_utils.harness.outcomes import Fault, Outcome, Status
from course_utils.harness.report import describe_program
from course_utils.notebook.notes import NoteKind
from course_utils.notebook.reading import Notebook
from course_utils.sandbox.protocol import Trial
from course_utils.sandbox.supervisor import Selection, run_notebook
from course_utils.sandbox.workers import Workers

STEP_SECONDS = 10  # a mutant that hangs gives no question, so it is not worth a longer wait


@dataclass(frozen=True)
class Witness:
    case: Case
    before: Outcome
    after: Outcome
    is_plainest: bool  # of the exercise's cases, so nearly any program would do

    @property
    def only_raises(self) -> bool:
        return self.after.fault is Fault.RAISED


class Sandboxed:
    """One graded notebook, to be run again with changes."""

    def __init__(self, notebook: Notebook, result: Result, trial: Trial, workers: Workers) -> None:
        self.notebook, self.result, self._workers = notebook, result, workers
        limits = replace(
            trial.limits,
            cell_seconds=min(trial.limits.cell_seconds, STEP_SECONDS),
            case_seconds=min(trial.limits.case_seconds, STEP_SECONDS),
        )
        self._trial = replace(trial, limits=limits)
        stopped = (NoteKind.CELL_CUT_DOWN, NoteKind.CELL_LEFT_OUT)
        self._cut_down = {int(n.fields["cell"]) for n in result.notes if n.kind in stopped}

    def cases_passed(self, exercise: Exercise) -> list[Case]:
        """When it was graded. The plainest is first, and then visible and short ones."""
        failed = {(f.name, f.hidden) for f in self.result.exercises[exercise.name].failures}
        cases = [case for case in exercise.cases if (case.name, case.hidden) not in failed]
        distinct = [case for case in cases if case.is_new or not case.hidden]
        plainest = exercise.cases[0]
        distinct.sort(key=lambda c: (c is not plainest, c.hidden, len(describe_program(c))))
        return distinct

    def witness(self, exercise: Exercise, definition: Definition, mutant: Mutant) -> Witness | None:
        cases = self.cases_passed(exercise)
        outcomes = self._run(definition.put_in(self.notebook, mutant.source), exercise, cases)
        case = next((case for case in cases if not outcomes[case.id].passed), None)
        if case is None:
            return None
        after = outcomes[case.id]
        if after.status is not Status.FAILED or not after.hint_applies:
            return None  # it hangs, or is so broken that any program would show it
        # The case may have changed since the grading, so the key does not rest on that verdict.
        before = self._run(self.notebook, exercise, [case])[case.id]
        return Witness(case, before, after, case is exercise.cases[0]) if before.passed else None

    def _run(self, notebook: Notebook, exercise: Exercise, cases: list[Case]) -> dict[str, Outcome]:
        only = Selection([(exercise.name, case.id) for case in cases], self._cut_down)
        return run_notebook(notebook, self._trial, self._workers, only=only).outcomes[exercise.name]
