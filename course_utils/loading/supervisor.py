"""Get an outcome for every case of a notebook, through any hang or crash in its code."""

from dataclasses import dataclass, field
from typing import Any

from course_utils.checking.labs import Lab, all_labs
from course_utils.checking.outcomes import Outcome
from course_utils.errors import CourseError
from course_utils.loading.process import Stopped, start_worker
from course_utils.loading.reading import Notebook, lab_cells

START_SECONDS = 600


@dataclass(frozen=True)
class Trial:
    """Which cases to run, on which inputs, and for how long at most."""

    cases: str = "course_utils.checks"
    seed: int = 0
    cell_seconds: float = 60
    case_seconds: float = 30


@dataclass
class Run:
    """Outcomes by exercise and case id, and what went wrong in cells by cell number."""

    lab: Lab
    outcomes: dict[str, dict[str, Outcome]]
    broken_cells: dict[int, Outcome] = field(default_factory=dict)

    @property
    def notes(self) -> list[str]:
        return [outcome.detail for _, outcome in sorted(self.broken_cells.items())]

    def todo(self) -> list[tuple[str, str]]:
        return [
            (name, case.id)
            for name, exercise in self.lab.exercises.items()
            for case in exercise.cases
            if case.id not in self.outcomes[name]
        ]


def run_notebook(notebook: Notebook, trial: Trial) -> Run:
    """Run the lab's set-up, the notebook's code cells, and then the cases."""
    setup = next(cell.source for cell in lab_cells(notebook.lab.name) if cell.is_code)
    cells = {cell.number: cell.source for cell in notebook.cells if cell.is_code}
    run = run_code(notebook.lab.name, setup, cells, trial, withheld=["solutions"])
    # An answer whose cell broke was attempted, although its name was never defined.
    for name, outcomes in run.outcomes.items():
        cell = notebook.answer_cell(name)
        if cell is not None and cell.number in run.broken_cells:
            for case_id, outcome in outcomes.items():
                if outcome.status == "not_attempted":
                    outcomes[case_id] = run.broken_cells[cell.number]
    return run


def run_code(
    lab_name: str, setup: str, cells: dict[int, str], trial: Trial, withheld: list[str]
) -> Run:
    """After a hang or crash, start again without the cell or the exercise that caused it."""
    lab = all_labs(trial.cases)[lab_name]
    run = Run(lab, {name: {} for name in lab.exercises})
    job = {"lab": lab_name, "cases": trial.cases, "seed": trial.seed, "withheld": withheld}
    cells = dict(cells)
    while run.todo():
        _attempt({**job, "setup": setup}, cells, run, trial)
    return run


def _attempt(job: dict[str, Any], cells: dict[int, str], run: Run, trial: Trial) -> None:
    step: dict[str, Any] = {"event": "start"}
    limits = {"start": START_SECONDS, "cell": trial.cell_seconds, "case": trial.case_seconds}
    with start_worker({**job, "cells": list(cells.items()), "todo": run.todo()}) as worker:
        try:
            while run.todo():
                event = worker.next_event(limits[step["event"]])
                if event["event"] == "outcome":
                    run.outcomes[event["exercise"]][event["case"]] = Outcome(**event["outcome"])
                elif event["event"] == "error":
                    detail = f"Cell {event['number']} raised {event['message']}"
                    run.broken_cells[event["number"]] = Outcome(
                        "failed", detail, hint_applies=False
                    )
                else:
                    step = event
        except Stopped as stop:
            if step["event"] == "start":
                raise CourseError(f"The lab's own set-up {stop}. {worker.last_words()}") from None
            if step["event"] == "cell":
                del cells[step["number"]]
                detail = f"Cell {step['number']} {stop}, and was left out."
                run.broken_cells[step["number"]] = Outcome(stop.status, detail, hint_applies=False)
            else:
                detail = f"This case or an earlier one {stop}."
                lost = Outcome(stop.status, detail, hint_applies=False)
                for case in run.lab.exercises[step["exercise"]].cases:
                    run.outcomes[step["exercise"]].setdefault(case.id, lost)
