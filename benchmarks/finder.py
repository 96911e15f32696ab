"""What `find_miscompile` exposes among the wrong answers, and what it finds in the references."""

import importlib
import sys
import time

from course_utils import find_miscompile
from course_utils.fuzzer.programs import SUBJECTS
from course_utils.harness.catalogue import lab_of
from solutions import CompilerBackend
from solutions.loop_codegen import generate_kernels
from tests.support.wrong_passes import wrong_passes

PROGRAMS = 10_000
WHOLE = 300  # for each way of running the whole compiler, which takes a second or so on each


def wrong_answers() -> None:
    exposed, programs = 0, []
    answers = list(wrong_passes())
    for answer, a_pass in answers:
        finding = find_miscompile(a_pass, seconds=20, shrinking_seconds=0)
        exposed += bool(finding)
        programs += [finding.tried] * bool(finding)
        print(f"{answer.exercise}, {answer.name}: {finding.fault or finding}", flush=True)
    median = sorted(programs)[len(programs) // 2]
    print(f"Exposed {exposed} of {len(answers)}, after {median} programs at the median.")


def references() -> None:
    """A pass whose programs run out leaves its share to those after it."""
    tried, start = 0, time.perf_counter()
    passes = [name for name, (graph, _) in SUBJECTS.items() if graph != "decomposed"]
    order = sorted(passes, key=lambda name: SUBJECTS[name][0] == "dynamo")
    for done, name in enumerate(order):
        a_pass = getattr(importlib.import_module(f"solutions.{lab_of(name).module}"), name)
        share = -((tried - PROGRAMS) // (len(order) - done))
        finding = find_miscompile(a_pass, seconds=600, most_programs=share)
        tried += finding.tried
        print(f"{name}: {finding}", flush=True)
    print(f"{tried} programs in {time.perf_counter() - start:.0f} s.")


def code_generator() -> None:
    start = time.perf_counter()
    print(find_miscompile(generate_kernels, seconds=7200, most_programs=PROGRAMS))
    print(f"In {time.perf_counter() - start:.0f} s.")


def whole_compiler() -> None:
    for seed, freezing in enumerate((False, True)):
        backend = CompilerBackend(freezing=freezing)
        finding = find_miscompile(backend, 3600, seed=seed, graph="whole", most_programs=WHOLE)
        print(f"With freezing={freezing}: {finding}", flush=True)


if __name__ == "__main__":
    for part in (wrong_answers, references, code_generator, whole_compiler):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
