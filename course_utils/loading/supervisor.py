"""Get an outcome for every case of a notebook, through any hang or crash in its code."""

import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from course_utils.checking.labs import Lab, all_labs
from course_utils.checking.outcomes import Outcome
from course_utils.errors import CourseError
from course_utils.isolation.keeper import KILLED, TOO_MUCH_MEMORY, Job
from course_utils.isolation.replies import GARBLED, Replies, Stopped
from course_utils.isolation.workers import Workers
from course_utils.loading.choosing import cells_to_run
from course_utils.loading.reading import Notebook, lab_cells, printable
from course_utils.loading.trial import Trial

START_SECONDS = 900
MOST_STOPS_IN_A_ROW = 3  # then an exercise's other cases are taken to hang or crash too

Step = int | tuple[str, str]  # a cell's number, or an exercise and the id of one of its cases


@dataclass
class Run:
    """Outcomes by exercise and case id, and what went wrong in cells by cell number."""

    lab: Lab
    outcomes: dict[str, dict[str, Outcome]]
    broken_cells: dict[int, Outcome] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # what confinement could not prevent

    @property
    def notes(self) -> list[str]:
        return [outcome.detail for _, outcome in sorted(self.broken_cells.items())]

    def todo(self) -> list[tuple[str, str]]:
        """Visible cases go first: a student sees their errors, which must hold no hidden input."""
        cases = [(name, case) for name, e in self.lab.exercises.items() for case in e.cases]
        cases.sort(key=lambda pair: pair[1].hidden)
        return [(name, case.id) for name, case in cases if case.id not in self.outcomes[name]]


def plan_for(lab: str, trial: Trial, setup: str | None = None) -> Job:
    """What every run of a lab shares. The set-up is by default the lab's first code cell."""
    if setup is None:
        setup = next(cell.source for cell in lab_cells(lab) if cell.is_code)
    shared = {"cases": trial.cases, "seed": trial.seed, "private": trial.private}
    return {"lab": lab, "setup": setup, **shared}


def run_notebook(notebook: Notebook, trial: Trial, workers: Workers) -> Run:
    """Run the lab's set-up, the notebook's code cells, and then the cases."""
    cells = {cell.number: cell.source for cell in cells_to_run(notebook)}
    run = Supervisor(plan_for(notebook.lab.name, trial), trial, workers).run(cells)
    # An answer whose cell broke was attempted, although its name was never defined.
    for name, outcomes in run.outcomes.items():
        cell = notebook.answer_cell(name)
        if cell is not None and cell.number in run.broken_cells:
            for case_id, outcome in outcomes.items():
                if outcome.status == "not_attempted":
                    outcomes[case_id] = run.broken_cells[cell.number]
    return run


class Supervisor:
    """Sees one run through. After a hang or crash it starts again, without the step at fault."""

    def __init__(self, plan: Job, trial: Trial, workers: Workers) -> None:
        self._plan, self._limits, self._workers = plan, trial.limits, workers
        lab = all_labs(trial.cases)[plan["lab"]]
        self._run = Run(lab, {name: {} for name in lab.exercises})
        self._cells: dict[int, str] = {}
        self._cut_down: set[int] = set()  # the cells of which only the definitions are run
        self._stops_in_a_row: Counter[str] = Counter()
        self._killed_once: set[Step] = set()
        self._seconds = 0.0

    def run(self, cells: dict[int, str]) -> Run:
        self._cells = dict(cells)
        memory = int(self._limits.memory_megabytes * 1e6)
        while cases := self._run.todo():
            sources = [(text, number in self._cut_down) for number, text in self._cells.items()]
            job = {"cells": sources, "cases": cases, "memory_bytes": memory}
            with self._workers.start(self._plan, job) as replies:
                self._wait_until_ready(replies)
                self._follow([*self._cells, *cases], replies)
        return self._run

    def _wait_until_ready(self, replies: Replies) -> None:
        try:
            ready = replies.next(START_SECONDS)
        except Stopped as stop:
            problem = f"The lab's own set-up {stop}."
        except CourseError as error:
            problem = str(error)
        else:
            replies.pid, self._run.gaps = ready["pid"], ready["gaps"]
            return
        raise CourseError(f"{problem} {self._workers.last_words()}".strip())

    def _follow(self, steps: list[Step], replies: Replies) -> None:
        limits = self._limits
        for step in steps:
            if self._seconds > limits.notebook_seconds:
                raise CourseError(
                    f"The notebook took more than {limits.notebook_seconds:g} seconds in all."
                )
            start = time.monotonic()
            try:
                seconds = limits.cell_seconds if isinstance(step, int) else limits.case_seconds
                self._record(step, _as_outcome(replies.next(seconds)))
            except Stopped as stop:
                self._record_stop(step, stop)
                return
            finally:
                self._seconds += time.monotonic() - start

    def _record(self, step: Step, outcome: Outcome) -> None:
        if not isinstance(step, int):
            self._run.outcomes[step[0]][step[1]] = outcome
            self._stops_in_a_row[step[0]] = 0
        elif not outcome.passed and step not in self._cut_down:
            detail = f"Cell {step} raised {outcome.detail}"
            self._run.broken_cells[step] = Outcome("failed", detail, hint_applies=False)

    def _record_stop(self, step: Step, stop: Stopped) -> None:
        # The system kills processes when others have used up its memory. Such a step gets a retry.
        if str(stop) == KILLED and step not in self._killed_once:
            self._killed_once.add(step)
        elif isinstance(step, int):
            if step in self._cut_down:
                del self._cells[step]
            self._cut_down.add(step)
            remedy = "only its definitions were run" if step in self._cells else "it was left out"
            detail = f"Cell {step} {stop}, so {remedy}."
            self._run.broken_cells[step] = Outcome(stop.status, detail, hint_applies=False)
        else:
            name, case_id = step
            lost = Outcome(stop.status, f"Your answer {stop}.", hint_applies=False)
            self._run.outcomes[name][case_id] = lost
            self._stops_in_a_row[name] += 1
            if self._stops_in_a_row[name] == MOST_STOPS_IN_A_ROW:
                detail = f"Not run, after {MOST_STOPS_IN_A_ROW} cases in a row hung or crashed."
                for case in self._run.lab.exercises[name].cases:
                    self._run.outcomes[name].setdefault(case.id, replace(lost, detail=detail))


def _as_outcome(reply: dict[str, Any]) -> Outcome:
    match reply:
        case {"status": "crashed"}:
            raise Stopped("crashed", TOO_MUCH_MEMORY)
        case {
            "status": "passed" | "failed" | "not_attempted" as status,
            "detail": str(detail),
            "inputs": str(inputs),
            "hint_applies": bool(hint_applies),
            "numbers": dict(numbers),
        } if all(isinstance(number, int | float) for number in numbers.values()):
            return Outcome(status, printable(detail), printable(inputs), hint_applies, numbers)
    raise Stopped("crashed", GARBLED)
