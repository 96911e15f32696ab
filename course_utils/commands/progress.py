"""Show how far a student's notebooks have come."""

import textwrap
import threading
from dataclasses import replace
from pathlib import Path

import typer

from course_utils.commands.app import complain
from course_utils.errors import CourseError
from course_utils.files import START_NOTEBOOK
from course_utils.harness.outcomes import STOPPED, Status
from course_utils.harness.points import points_handed_out
from course_utils.harness.report import Report
from course_utils.notebook.reading import Notebook, find_notebooks, read_notebook
from course_utils.requirements import shortfall
from course_utils.sandbox.protocol import Limits, Trial
from course_utils.sandbox.supervisor import Step, run_notebook
from course_utils.sandbox.workers import Workers
from course_utils.tutor.answers import forgotten_return

PATIENCE_SECONDS = 4

_COLOURS = {Status.PASSED: "green", Status.NOT_ATTEMPTED: None}


def show_progress(paths: list[Path], details: bool, workers: Workers) -> bool:
    """Report on every notebook that can be read. Return whether all of them could."""
    problems, not_begun = 0, []
    for path in paths:
        files = find_notebooks(path) if path.is_dir() else [path]
        if not files or not path.exists():
            complain(
                f"{path} holds no notebook."
                if path.exists()
                else f"{path} does not exist in {Path.cwd()}."
            )
            problems += 1
            continue
        for file in (file for file in files if file == path or file.name != START_NOTEBOOK):
            try:
                notebook = read_notebook(file)
                if file == path or notebook.own_cells():
                    _show(notebook, details, workers)
                else:
                    not_begun.append(notebook.lab.name[:2])
            except CourseError as error:
                complain(error)
                problems += 1
    if not_begun:
        typer.echo(f"Not begun, or not saved: {', '.join(not_begun)}.")
    return problems == 0


class _Waiting:
    """Says once which exercise or cell is taking long."""

    def __init__(self, notebook: Notebook, limits: Limits) -> None:
        self._lab, self._limits, self._said = notebook.lab.name, limits, set[str]()
        self._timer: threading.Timer | None = None

    def __call__(self, step: Step | None) -> None:
        if self._timer:
            self._timer.cancel()
        if step is not None:
            self._timer = threading.Timer(PATIENCE_SECONDS, self._say, [step])
            self._timer.start()

    def _say(self, step: Step) -> None:
        if isinstance(step, int):
            what, seconds = f"cell {step}", self._limits.cell_seconds
        else:
            what, seconds = step[0], self._limits.case_seconds
        if what not in self._said:
            self._said.add(what)
            typer.echo(f"{self._lab}: waiting for {what}, for up to {seconds:g} seconds.", err=True)


def _show(notebook: Notebook, details: bool, workers: Workers) -> None:
    lab, trial = notebook.lab, Trial(stops_in_a_row=1)
    run = run_notebook(notebook, trial, workers, _Waiting(notebook, trial.limits))
    reports = [Report(exercise, run.outcomes[name]) for name, exercise in lab.exercises.items()]
    done = sum(report.status == Status.PASSED for report in reports)
    typer.secho(f"{lab.name}: {done} of {len(reports)} exercises pass ({notebook.path})", bold=True)
    width = max(map(len, [*lab.exercises, *lab.questions]))
    worth = {name: f" (worth {each})" for name, each in points_handed_out(lab).items()}
    for name, report in zip(lab.exercises, reports, strict=True):
        tally = typer.style(report.tally, fg=_COLOURS.get(report.status, "yellow"))
        typer.echo(f"  {name:{width}}  {tally}{worth.get(name, '')}")
        if report.failures and (cell := notebook.answer_cell(name)):
            report = replace(report, cause=forgotten_return(lab, name, cell.source))
        if report.status in STOPPED:
            case, lost = next(each for each in report.failures if each[1].status in STOPPED)
            find = f'Run check("{name}") in the notebook, and interrupt it to see the line.'
            stop = f'On "{case.name}": {lost.detail} No later case was run.'
            report = replace(
                report, cause=f"{stop} {find}" if lost.status == Status.TIMEOUT else stop
            )
        if report.cause and not details:
            typer.echo(f"    {report.cause}")
        if details and (report.failures or report.costs):
            typer.echo(textwrap.indent(repr(report).partition("\n")[2], "    "))
    for question in lab.questions:
        text = notebook.written_answer(question)
        state = {None: "not found under its marker line", "": "not written"}.get(text, "written")
        typer.echo(f"  {question:{width}}  {state}{worth.get(question, '')}")
    missing = shortfall("Checking this lab in full", lab.requires)
    helpers = (
        notebook.helpers and f"Hand in {', '.join(notebook.helpers)} too, beside the notebook."
    )
    for note in filter(None, [*notebook.notes, *run.notes, missing, helpers]):
        typer.echo(f"  note: {note}")
