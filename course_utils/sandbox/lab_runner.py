"""The process that runs a student's code. It replies in JSON: once ready, then after each step."""

import contextlib
import importlib.util
import json
import os
import pickle
import random
import sys
import tempfile
from collections.abc import Container, Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy
import psutil
import torch

from course_utils.errors import CellError
from course_utils.files import WITHHELD
from course_utils.forking import start_autograd_without_threads
from course_utils.graphs.behaviour import mismatch
from course_utils.harness import own_labs
from course_utils.harness.catalogue import VISIBLE, all_labs, is_own
from course_utils.harness.labs import Exercise, Lab
from course_utils.harness.outcomes import OUT_OF_MEMORY, Fault, Outcome, Status
from course_utils.harness.running import PreparedCase, is_out_of_memory
from course_utils.headless import headless
from course_utils.sandbox import guard
from course_utils.sandbox.confinement import Confinement, expect_confinement
from course_utils.sandbox.protocol import Job, Plan, Trial, signer
from course_utils.sandbox.shell import make_shell
from course_utils.sandbox.side_effects import Shadowing, Snapshot
from course_utils.torch_private import fresh_compiler, keep_compiler_files_in, never_compile
from course_utils.tuning import run_tuned

MAX_REASONS = 5


@cache
def warm_up() -> None:
    """Do, once for all labs, what torch and the pictures leave to their first use."""
    start_autograd_without_threads()
    importlib.import_module("course_utils.views")
    all_labs()
    # Where tqdm is installed, even a hidden bar starts a thread, which bars a network namespace.
    torch.hub.tqdm.monitor_interval = 0
    with fresh_compiler(), torch.enable_grad():
        attend = torch.nn.functional.scaled_dot_product_attention
        x = torch.ones(1, 1, 2, 2, requires_grad=True)
        torch.compile(lambda x: attend(x, x, x.sin()), backend="aot_eager")(x).sum().backward()


class LabRunner:
    """All that is the same for every student: the lab's set-up, and its cases made ready."""

    def __init__(self, plan: Plan, only: Container[tuple[str, str]] | None = None) -> None:
        """A runner that will do one job needs `only` that job's cases."""
        warm_up()
        own_labs.use(plan.own_labs)
        lab = lab_with_cases(plan.cases, plan.lab)
        self._shell = make_shell()
        self._shell.exercises = lab.exercises
        with headless():
            self._shell.load_cell(plan.setup).raise_error()
        self._cases = {
            (name, case.id): PreparedCase(case, plan.seed)
            for name, exercise in lab.exercises.items()
            for case in exercise.cases
            if plan.covers(name) and (only is None or (name, case.id) in only)
        }
        self._confinement = Confinement(lab.requires)
        self._snapshot = Snapshot()
        self._unequal = torch.zeros(2), torch.ones(2)
        self._guard = guard.private_copy().Guard(lab.module, never_compile)

    @headless()
    def work(self, job: Job, scratch: str) -> None:
        """Do one job, and end the process."""
        replies, pid = os.dup(1), os.getpid()
        write, dumps, sign = os.write, json.dumps, signer(job.key)
        memory_bytes = job.trial.limits.memory_bytes

        def send(reply: dict[str, Any]) -> None:
            if os.getpid() != pid:  # the student's code forked, and this is the copy
                os._exit(0)
            text = dumps(reply).encode()
            write(replies, sign(text) + text + b"\n")

        try:
            send({"pid": pid, "gaps": (gaps := self._enter_sandbox(job.trial, scratch))})
            if job.trial.must_confine:
                expect_confinement(gaps)
            for outcome, tampering in self._steps(job, scratch):
                outcome = OUT_OF_MEMORY if _peak_bytes() > memory_bytes else outcome
                send(asdict(outcome) | {"tampering": tampering[:MAX_REASONS]})
        except Exception as error:
            send({"failure": _one_line(error)})
        finally:
            os._exit(0)  # without waiting for threads or exit handlers that the notebook left

    def _enter_sandbox(self, trial: Trial, scratch: str) -> list[str]:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):
            os.dup2(nowhere, standard)
        os.chdir(scratch)
        sys.path.append(scratch)
        tempfile.tempdir = scratch
        for name in ("HOME", "TMPDIR", "TEMP", "TMP"):
            os.environ[name] = scratch
        keep_compiler_files_in(scratch)
        random.seed(0)
        numpy.random.seed(0)
        return self._confinement.apply(Path(scratch), trial)

    def _steps(self, job: Job, scratch: str) -> Iterator[tuple[Outcome, list[str]]]:
        """Each step's outcome, and how the student's code has tampered with the judge in it."""
        shadowing = Shadowing(self._shell.user_ns, job.checked_after)
        own_guard, mend = self._guard, self._guard.mend  # as locals, out of a cell's reach
        for name, text in job.helpers.items():
            (path := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        own_guard.start(scratch)
        could_compare = True
        for index, (source, only_definitions) in enumerate(job.cells):
            outcome = self._run_cell(source, only_definitions)
            tampering = mend()
            if could_compare and not (could_compare := self._can_compare()):
                tampering.append("makes torch take different tensors for equal")
            shadowing.note_cell(index)
            yield outcome, tampering
        for name, case_id in job.cases:
            _reopen_output()
            self._snapshot.restore()
            os.chdir(scratch)
            with shadowing.undone_for(name):
                own_guard.is_in_a_case = True
                outcome = self._cases[name, case_id].run(name, self._shell.user_ns)
                tampering = mend()
                own_guard.is_in_a_case = False
            yield outcome, tampering

    def _can_compare(self) -> bool:
        """A control that must fail, for what no seal covers, such as torch's own kernels."""
        with contextlib.suppress(Exception):
            return mismatch(*self._unequal) is not None
        return True

    def _run_cell(self, source: str, only_definitions: bool) -> Outcome:
        _reopen_output()
        try:
            result = self._shell.load_cell(source, only_definitions)
        except Exception:
            os._exit(1)  # the cell has broken IPython itself
        error = result.error_before_exec or result.error_in_exec
        if error is None or isinstance(error, CellError):
            return Outcome(Status.PASSED)
        if is_out_of_memory(error):
            return OUT_OF_MEMORY
        fault = Fault.SYNTAX if result.error_before_exec else Fault.RAISED
        advice = ". A module of the student's own must lie beside the notebook."
        detail = _one_line(error) + advice * isinstance(error, ModuleNotFoundError)
        return Outcome(Status.FAILED, detail, fault=fault)


def lab_with_cases(package: str, name: str) -> Lab:
    """Hidden cases come without their source. Afterwards no withheld package can be imported."""
    visible, module = all_labs(), name.partition("_")[2]
    if package == VISIBLE or is_own(name):
        lab = visible[name]
    else:
        lab = _load_without_source(_path_of(f"{package}.{module}"), "_cases")
    if package != VISIBLE and (private := own_labs.modules(own_labs.Part.HIDDEN).get(module)):
        lab = lab.with_private_cases_of(_load_without_source(private, "_cases_private"))
    withheld = [path.name for path in WITHHELD]
    for loaded in [each for each in sys.modules if each.partition(".")[0] in withheld]:
        del sys.modules[loaded]
    sys.modules.update(dict.fromkeys(withheld))  # type: ignore[arg-type]
    return lab


def _path_of(module: str) -> Path:
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"{module} is missing.")
    return Path(spec.origin)


def _load_without_source(path: Path, name: str) -> Lab:
    """Dynamo imports the module of a function that it traces, and reads its file if it has one."""
    module = sys.modules[name] = ModuleType(name)
    exec(compile(path.read_bytes(), f"<hidden{name.replace('_', ' ')}>", "exec"), vars(module))
    # A hidden case's function, and so its globals, may be handed to the answer.
    lab = module.LAB
    for key in [key for key, value in vars(module).items() if isinstance(value, Lab | Exercise)]:
        delattr(module, key)
    return lab


def _reopen_output() -> None:
    """A cell may have closed or replaced these."""
    if _nowhere().closed:
        _nowhere.cache_clear()
    sys.stdout = sys.stderr = _nowhere()


@cache
def _nowhere() -> Any:
    return Path(os.devnull).open("w", errors="replace")


def _peak_bytes() -> int:
    """The reaper looks only now and then. This makes a short peak count every time."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    with contextlib.redirect_stdout(sys.stderr):
        runner = LabRunner(job.plan, only=job.cases)
    runner.work(job, scratch=sys.argv[1])


if __name__ == "__main__":
    # As `__main__`, this module's frames would pass for a notebook's.
    run_tuned(importlib.import_module("course_utils.sandbox.lab_runner").main)
