"""Which conditions of the references no case needs: `python -m benchmarks.mutants [LAB...]`.

A mutant is a reference answer with one condition dropped. It survives if it passes every case.
Among the known survivors, one is a gap: no case of `fuse_experts` takes its rows from an op with
several results other than `dispatch`. The others change no result that a contract asks for:

- `min_cut_partition` names more nodes for saving, which `split_joint` drops.
- `within_budget` tries more subsets, and `offset_of` writes terms that add 0.
- `choose_blocking` and `plan_memory` give other valid designs, which pass whatever they cost.
- `run_steps` and `list_schedule` raise another `ValueError`, and wording is never graded.
- `safe_to_fuse`, `foldable_conv`, `fuse_grouped_swiglu`, `fuse_experts`, `saving_cost` and
  `cache_key` test for what their contracts let an answer assume.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from autograder.engine.grader import held_to_reference
from autograder.interviews.mutants import Mutant, conditions_dropped
from course_utils.forking import start_autograd_without_threads
from course_utils.harness.catalogue import all_labs, lab_named
from course_utils.harness.labs import Exercise, Lab
from course_utils.harness.outcomes import Outcome
from course_utils.harness.running import PreparedCase, run_case
from course_utils.harness.syntax import parse
from course_utils.notebook.references import code_reference
from course_utils.requirements import shortfall
from tests.answers import namespace_with

SEED = 7
# A mutant has hung if it takes this many times as long as the reference, and these seconds more.
TIMEOUT_FACTOR, TIMEOUT_SECONDS = 3, 5

Result = TypeVar("Result")


def in_a_fork(work: Callable[[], Result], timeout: float | None = None) -> Result | None:
    """The result of the work in a copy of this process, or None if that dies or takes too long."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            os.setpgid(0, 0)  # so that any ranks which it starts end with it
            sender.send(work())
        finally:
            os._exit(0)
    sender.close()
    try:
        return receiver.recv() if receiver.poll(timeout) else None
    except EOFError:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)


def survivors(lab: Lab, exercise: Exercise, mutants: list[Mutant]) -> Iterator[Mutant]:
    namespace: dict[str, Any] = namespace_with(lab)
    run_case(exercise.name, exercise.cases[0], namespace)  # or each fork would repeat its imports
    # Most conditions make a pass decline, so the cases that ask for that come first.
    cases = sorted(exercise.cases, key=lambda case: not case.judge.pays_after)
    prepared = [PreparedCase(case, SEED) for case in cases]

    def outcomes(source: str) -> Iterator[Outcome]:
        answers = namespace_with(lab, source)
        return (case.run(exercise.name, answers) for case in prepared)

    start = time.perf_counter()
    reference = code_reference(lab.module, exercise.name).source
    expected = in_a_fork(lambda: list(outcomes(reference)))
    if expected is None or not all(outcome.passed for outcome in expected):
        sys.exit(f"The reference for {exercise.name} does not pass its own cases.")
    timeout = TIMEOUT_FACTOR * (time.perf_counter() - start) + TIMEOUT_SECONDS

    def passes(mutant: Mutant) -> bool:
        held = map(held_to_reference, cases, outcomes(mutant.source), expected)
        return all(outcome.passed for outcome in held)

    return (mutant for mutant in mutants if in_a_fork(partial(passes, mutant), timeout))


def main() -> None:
    start_autograd_without_threads()
    names = [lab_named(name).name for name in sys.argv[1:]] or list(all_labs())
    tried = survived = 0
    for lab in (all_labs("autograder.hidden")[name] for name in names):
        for name, exercise in lab.exercises.items():
            if missing := shortfall(name, exercise.requires):
                print(f"Left out: {missing}")
                continue
            source = code_reference(lab.module, name).source
            if mutants := list(conditions_dropped(source, parse(source))):
                tried += len(mutants)
                for mutant in survivors(lab, exercise, mutants):
                    survived += 1
                    print(f"{lab.name}: {name} passes without `{mutant.old}`", flush=True)
    print(f"{survived} of {tried} mutants survive ({survived / max(tried, 1):.1%})")


if __name__ == "__main__":
    main()
