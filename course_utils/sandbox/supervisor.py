"""Get an outcome for every case of a notebook, through any hang or crash in its code."""

import time
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from course_utils.errors import CourseError
from course_utils.harness import own_labs
from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Lab
from course_utils.harness.outcomes import Fault, Outcome, Status
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.migration import with_todays_imports
from course_utils.notebook.notes import Note, NoteKind, printable
from course_utils.notebook.reading import Notebook
from course_utils.notebook.releases import setup_cell
from course_utils.sandbox.confinement import expect_confinement
from course_utils.sandbox.protocol import Ending, Job, Plan, Stopped, Trial
from course_utils.sandbox.workers import Replies, Workers

START_SECONDS = 900

Step = int | tuple[str, str]  # a cell's number, or an exercise and the id of one of its cases
Listener = Callable[[Step | None], object]  # hears of each step as it begins, and of None after it


@dataclass
class Run:
    """Outcomes by exercise and case id, and what went wrong in cells by cell number."""

    lab: Lab
    outcomes: dict[str, dict[str, Outcome]]
    broken_cells: dict[int, Note] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # what confinement could not prevent
    tampering: dict[Step, list[str]] = field(default_factory=dict)  # for staff: what each step did
    is_out_of_time: bool = False

    @property
    def notes(self) -> list[Note]:
        notes = [note for _, note in sorted(self.broken_cells.items())]
        return notes + [Note(NoteKind.OUT_OF_TIME)] * self.is_out_of_time

    def todo(self) -> list[tuple[str, str]]:
        """Visible cases go first: a student sees their errors, which must hold no hidden input."""
        cases = [(name, case) for name, e in self.lab.exercises.items() for case in e.cases]
        cases.sort(key=lambda pair: pair[1].hidden)
        return [(name, case.id) for name, case in cases if case.id not in self.outcomes[name]]


@dataclass(frozen=True)
class Selection:
    """Some of a lab's cases, to be run in this order until one does not pass."""

    cases: Sequence[tuple[str, str]]  # each one's exercise and id
    cut_down: Set[int] = frozenset()  # the cells that are already known to hang or crash


def plan_for(lab: str, trial: Trial, setup: str | None = None) -> Plan:
    """The set-up is by default the lab's first code cell."""
    return Plan(lab, setup or setup_cell(lab).source, trial.cases, trial.seed, own_labs.in_use())


def run_notebook(
    notebook: Notebook,
    trial: Trial,
    workers: Workers,
    begins: Listener = lambda step: None,
    only: Selection | None = None,
) -> Run:
    """Run the lab's set-up, the notebook's code cells, and then the cases: by default all."""
    cells = {cell.number: cell.source for cell in cells_to_run(notebook)}
    checked_after = {name: notebook.check_position(name) for name in notebook.lab.exercises}
    supervisor = Supervisor(plan_for(notebook.lab.name, trial), trial, workers, begins)
    run = supervisor.run(cells, checked_after, notebook.helpers, only)
    # An answer whose cell broke was attempted, although its name was never defined.
    for name, outcomes in run.outcomes.items():
        cell = notebook.answer_cell(name)
        if cell is not None and cell.number in run.broken_cells:
            note = run.broken_cells[cell.number]
            broken = Outcome(Status(note.fields["status"]), str(note), fault=Fault.GENERAL)
            for case_id, outcome in outcomes.items():
                if outcome.status == Status.NOT_ATTEMPTED:
                    outcomes[case_id] = broken
    return run


class Supervisor:
    """Sees one run through. After a hang or crash it starts again, without the step at fault."""

    def __init__(
        self, plan: Plan, trial: Trial, workers: Workers, begins: Listener = lambda step: None
    ) -> None:
        self._plan, self._trial, self._workers, self._begins = plan, trial, workers, begins
        lab = all_labs(trial.cases)[plan.lab]
        self._run = Run(lab, {name: {} for name in lab.exercises})
        self._cells: dict[int, str] = {}
        self._only: Selection | None = None
        self._cut_down: set[int] = set()  # the cells of which only the definitions are run
        self._stops_in_a_row: Counter[str] = Counter()
        self._killed_once: set[Step] = set()
        self._seconds = 0.0

    def run(
        self,
        cells: dict[int, str],
        checked_after: dict[str, int] | None = None,
        helpers: dict[str, str] | None = None,
        only: Selection | None = None,
    ) -> Run:
        """Cells are by number. `checked_after` has the number of each exercise's check."""
        self._cells, self._only = dict(cells), only
        self._cut_down.update(only.cut_down if only else ())
        helpers = {name: with_todays_imports(text) for name, text in (helpers or {}).items()}
        while cases := self._next_cases():
            sources = [(text, number in self._cut_down) for number, text in self._cells.items()]
            indices = {
                name: sum(number <= last for number in self._cells) - 1
                for name, last in (checked_after or {}).items()
            }
            job = Job(self._plan, self._trial, sources, cases, indices, helpers)
            with self._workers.start(job) as replies:
                self._wait_until_ready(replies)
                replies.deadline = self._trial.deadline or replies.deadline
                self._follow([*self._cells, *cases], replies)
        return self._run

    def _next_cases(self) -> list[tuple[str, str]]:
        """Against a deadline, an answer that hangs must not use up the others' time."""
        cases = [case for case in self._run.todo() if self._plan.covers(case[0])]
        if self._only:
            return [] if self._has_enough() else [c for c in self._only.cases if c in cases]
        others = [case for case in cases if not self._stops_in_a_row[case[0]]]
        return others if others and self._trial.deadline else cases

    def _has_enough(self) -> bool:
        so_far = (outcome for each in self._run.outcomes.values() for outcome in each.values())
        return self._only is not None and not all(outcome.passed for outcome in so_far)

    def _wait_until_ready(self, replies: Replies) -> None:
        try:
            ready = replies.next(START_SECONDS)
        except Stopped as stop:
            problem = f"The lab's own set-up {stop}."
        except CourseError as error:
            problem = str(error)
        else:
            replies.pid, self._run.gaps = ready["pid"], ready["gaps"]
            if self._trial.must_confine:
                expect_confinement(self._run.gaps)
            return
        raise CourseError(f"{problem} {self._workers.last_stderr_line()}".strip())

    def _follow(self, steps: list[Step], replies: Replies) -> None:
        limits = self._trial.limits
        for step in steps:
            if self._has_enough():
                return
            if self._seconds > limits.notebook_seconds:
                raise CourseError(
                    f"The notebook took more than {limits.notebook_seconds:g} seconds in all."
                )
            start = time.monotonic()
            self._begins(step)
            try:
                seconds = limits.cell_seconds if isinstance(step, int) else limits.case_seconds
                reply = replies.next(seconds)
                if reasons := reply.get("tampering"):
                    self._run.tampering[step] = [printable(str(each))[:200] for each in reasons]
                self._record(step, _as_outcome(reply))
            except Stopped as stop:
                self._record_stop(step, stop)
                return
            finally:
                self._begins(None)
                self._seconds += time.monotonic() - start

    def _record(self, step: Step, outcome: Outcome) -> None:
        if not isinstance(step, int):
            self._run.outcomes[step[0]][step[1]] = outcome
            self._stops_in_a_row[step[0]] = 0
        elif not outcome.passed and step not in self._cut_down:
            parsed = outcome.fault != Fault.SYNTAX
            kind = NoteKind.CELL_ERROR if parsed else NoteKind.CELL_NOT_PYTHON
            note = Note(kind, cell=step, error=outcome.detail, status=Status.FAILED)
            self._run.broken_cells[step] = note

    def _record_stop(self, step: Step, stop: Stopped) -> None:
        if stop.ending is Ending.OUT_OF_TIME:
            return self._give_up(stop)
        status = Status.TIMEOUT if stop.ending is Ending.TIMED_OUT else Status.CRASHED
        if stop.ending is Ending.FORGED:
            self._run.tampering[step] = ["forges the judge's replies"]
        # The system kills processes when others have used up its memory. Such a step gets a retry.
        if stop.ending is Ending.KILLED and step not in self._killed_once:
            self._killed_once.add(step)
        elif isinstance(step, int):
            if step in self._cut_down:
                del self._cells[step]
            self._cut_down.add(step)
            kind = NoteKind.CELL_CUT_DOWN if step in self._cells else NoteKind.CELL_LEFT_OUT
            self._run.broken_cells[step] = Note(kind, cell=step, ending=str(stop), status=status)
        else:
            name, case_id = step
            lost = Outcome(status, f"Your answer {stop}.", fault=Fault.GENERAL)
            self._run.outcomes[name][case_id] = lost
            self._stops_in_a_row[name] += 1
            if (stops := self._stops_in_a_row[name]) == self._trial.stops_in_a_row:
                detail = f"Not run, after {stops} case(s) in a row hung or crashed."
                for case in self._run.lab.exercises[name].cases:
                    self._run.outcomes[name].setdefault(case.id, replace(lost, detail=detail))

    def _give_up(self, stop: Stopped) -> None:
        self._run.is_out_of_time = True
        not_run = Outcome(Status.TIMEOUT, f"The case {stop}.", fault=Fault.GENERAL)
        for name, case_id in self._run.todo():
            self._run.outcomes[name][case_id] = not_run


def _as_outcome(reply: dict[str, Any]) -> Outcome:
    match reply:
        case {"status": Status.CRASHED}:
            raise Stopped(Ending.OUT_OF_MEMORY)
        case {
            "status": Status.PASSED | Status.FAILED | Status.NOT_ATTEMPTED as status,
            "detail": str(detail),
            "inputs": str(inputs),
            "fault": str(fault),
            "numbers": dict(numbers),
            "raised": str(raised),
            "line": str(line),
        } if fault in list(Fault) and all(isinstance(n, int | float) for n in numbers.values()):
            texts = printable(detail), printable(inputs)
            return Outcome(Status(status), *texts, Fault(fault), numbers, raised, printable(line))
    raise Stopped(Ending.GARBLED)
