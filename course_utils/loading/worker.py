"""The process that runs a student's code. It reads a job and writes events, both as JSON."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from course_utils.checking.cells import CellError
from course_utils.checking.labs import all_labs
from course_utils.checking.running import run_case
from course_utils.loading.shell import make_shell


def work(job: dict[str, Any], send: Callable[..., None]) -> None:
    """Announce each step before it starts, so that the supervisor knows whom a hang belongs to."""
    lab = all_labs(job["cases"])[job["lab"]]
    for name in job["withheld"]:
        sys.modules[name] = None  # type: ignore[assignment]
    scratch = Path.cwd()
    shell = make_shell()
    shell.run_cell(job["setup"]).raise_error()

    for number, source in job["cells"]:
        send(event="cell", number=number)
        result = shell.run_cell(source)
        error = result.error_before_exec or result.error_in_exec
        if error is not None and not isinstance(error, CellError):
            message = f"{type(error).__name__}: {error}".splitlines()[0]
            send(event="error", number=number, message=message[:300])

    for name, case_id in job["todo"]:
        send(event="case", exercise=name)
        os.chdir(scratch)
        case = next(case for case in lab.exercises[name].cases if case.id == case_id)
        outcome = run_case(name, case, shell.user_ns, job["seed"])
        send(event="outcome", exercise=name, case=case_id, outcome=asdict(outcome))


def main() -> None:
    job = json.load(sys.stdin)
    events = os.fdopen(os.dup(1), "w")
    # Whatever the student prints is dropped. Until their code runs, stderr explains our failures.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)

    def send(**event: Any) -> None:
        os.dup2(nowhere, 2)
        print(json.dumps(event), file=events, flush=True)

    work(job, send)
    os._exit(0)  # without waiting for threads or exit handlers that the notebook left


if __name__ == "__main__":
    main()
