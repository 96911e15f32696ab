"""Search for a program that a pass miscompiles, and make it small."""

import contextlib
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import hypothesis
import torch
from hypothesis.configuration import set_hypothesis_home_dir
from torch.fx import symbolic_trace

from course_utils.compiler.guards import Backend
from course_utils.errors import CellError, CourseError
from course_utils.fuzzer import whole_programs
from course_utils.fuzzer.eager_comparison import BadProgram, Graph, expect_a_graph, try_pass
from course_utils.fuzzer.program_writer import IMPORTS, Family, Source, programs
from course_utils.fuzzer.programs import SUBJECTS
from course_utils.graphs import Pass
from course_utils.harness.blame import interruptible
from course_utils.harness.catalogue import VISIBLE
from course_utils.harness.known_state import known_state
from course_utils.headless import is_headless

MIN_PROGRAMS = 40  # with fewer, even a pass that is plainly wrong often gets through


@dataclass(frozen=True)
class Finding:
    """True if a miscompile was found. Printed, it is then Python that shows the fault again."""

    tried: int  # distinct programs that run in eager
    fault: str = ""
    script: str = ""

    def __bool__(self) -> bool:
        return bool(self.fault)

    def __repr__(self) -> str:
        if self:
            return f"# {self.fault}\n{self.script}"
        if self.tried < MIN_PROGRAMS:
            few = f"only {self.tried} program{'s' * (self.tried != 1)}"
            return f"No verdict: it tried {few}, and needs {MIN_PROGRAMS}. Let it run longer."
        return f"No miscompile in {self.tried} programs."


class Unwritten(CellError, NotImplementedError):
    """The pass, or a function that it calls, is still a stub."""


def find_miscompile(
    a_pass: Pass | Backend,
    seconds: float = 20,
    *,
    seed: int = 0,
    graph: Graph | None = None,
    most_programs: int = 100_000,
    shrinking_seconds: float = 10,
) -> Finding:
    """Try the pass on generated programs until one differs from eager, or the time is up.

    A pass with the name of one of the course's gets programs about its own pattern. Any other gets
    all the programs for its kind of `graph`, by default Dynamo's. The time for shrinking comes on
    top of `seconds`.
    """
    if not callable(a_pass):
        raise TypeError(f"Expected a pass, which is a function of a GraphModule. Got {a_pass!r}.")
    name = getattr(a_pass, "__name__", "")
    own_graph, families = SUBJECTS.get(name, (None, []))
    graph = graph or own_graph or "dynamo"
    expect_a_graph(graph)
    if graph == "whole":
        families = [*whole_programs.FAMILIES, *SUBJECTS["generate_kernels"][1]]
    elif graph != own_graph:
        families = [f for kind, some in SUBJECTS.values() if kind == graph for f in some]
    _refuse_the_exercises(a_pass)
    search = _Search(a_pass, graph, time.monotonic() + seconds, most_programs, shrinking_seconds)
    if not is_headless():
        ends_quietly = contextlib.suppress(_Enough, _Miscompiled)
        with interruptible(sys._getframe(1).f_globals), _leaving_no_trace(), ends_quietly:
            search.run(families, seed)
    if isinstance(obstacle := search.obstacle, NotImplementedError):
        stub = traceback.extract_tb(obstacle.__traceback__)[-1].name
        raise Unwritten(f"{stub} is not written yet, so there is nothing to try.") from obstacle
    if obstacle:
        raise obstacle
    if search.smallest is None:
        return Finding(search.tried)
    source, options = search.smallest, f', graph="{graph}"' * (graph != "dynamo")
    call = f"try_pass({name if name.isidentifier() else 'a_pass'}, program, {source.parameters}"
    imports = f"{IMPORTS}\nfrom course_utils import try_pass"
    script = f"{imports}\n\n\n{source.text}\nprint({call}{options}))"
    return Finding(search.tried, search.faults[source] or "", script)


class _Miscompiled(Exception):
    """Tells hypothesis that a program is worth shrinking."""


class _Enough(BaseException):
    """Ends the search at once: hypothesis lets only such exceptions through."""


@dataclass
class _Search:
    a_pass: Pass | Backend
    graph: Graph
    deadline: float
    most_programs: int
    shrinking_seconds: float
    tried: int = 0
    faults: dict[Source, str | None] = field(default_factory=dict)
    smallest: Source | None = None
    obstacle: Exception | None = None  # why the pass cannot be tried at all

    def run(self, families: Sequence[Family], seed: int) -> None:
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=10 * self.most_programs,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(programs(families))
        def each(source: Source) -> None:
            is_spent = self.smallest is None and self.tried >= self.most_programs
            if is_spent or time.monotonic() > self.deadline:
                raise _Enough
            if source not in self.faults:
                self._try(source)
            if self.faults[source]:
                raise _Miscompiled

        each()

    def _try(self, source: Source) -> None:
        program, inputs = source.load()
        self.faults[source] = None
        try:
            self.faults[source] = try_pass(self.a_pass, program, *inputs, graph=self.graph)
        except BadProgram:
            return
        except (NotImplementedError, CourseError) as error:
            self.obstacle = error
            raise _Enough from None
        self.tried += self.smallest is None
        if self.faults[source]:
            if self.smallest is None:
                self.deadline = time.monotonic() + self.shrinking_seconds
            self.smallest = min(self.smallest or source, source, key=lambda s: len(s.text))


@contextlib.contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Programs seed torch's generator, and hypothesis would keep a cache beside the notebook."""
    with known_state(), tempfile.TemporaryDirectory() as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)


def _refuse_the_exercises(a_pass: Any) -> None:
    """The faulty passes live beside the cases. Run the pass once, to see through any wrapper."""
    modules = set()

    def note(frame: Any, event: str, _: Any) -> None:
        modules.add(frame.f_globals.get("__name__") or "")

    gm, before = symbolic_trace(torch.nn.ReLU()), sys.getprofile()
    sys.setprofile(note)
    try:
        with contextlib.suppress(Exception):
            a_pass(gm)
    finally:
        sys.setprofile(before)
    if any(module.startswith(VISIBLE) for module in modules):
        raise CourseError("That pass is there for you to break by hand, so the finder declines it.")
