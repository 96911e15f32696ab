"""Compile a model under watch, and time it."""

import copy
import inspect
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from traceback import StackSummary
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from course_utils.compiler.watching import FREEZING, LOWERING, WATCHER
from course_utils.errors import CourseError
from course_utils.explainer.counting import tensors_in
from course_utils.explainer.facts import Facts, Setback, Site, op_of
from course_utils.explainer.inductor import watching_inductor
from course_utils.explainer.recorder import Recorder, Runs
from course_utils.graphs import calls, largest_difference
from course_utils.timing import product_speed, reading_speed
from course_utils.torch_private import inductor, tree_leaves, tree_map_only
from course_utils.torch_private.listening import lookup_backend, to_dynamo

CAPTURING = "Capturing with Dynamo"
TURNS, SECONDS, MAX_CALLS = 3, 0.15, 30  # the last two are for one turn
NOWHERE = Site("", 0, "")

Model = Callable[..., Any]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def observe(model: Model, sets: Sequence[Inputs], backend: Any) -> Facts:
    """The first set of inputs is timed. The others only show what makes it compile again."""
    name = getattr(model, "__name__", type(model).__name__)
    facts = Facts(name, _name_of(backend), list(map(_in_words, sets)))
    _expect_the_cpu(model, sets)
    recorder, first = Recorder(facts), sets[0]
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        eager = torch.compiler.set_stance("force_eager")(partial(_apart(model)))
        torch.manual_seed(0)
        expected = _call(eager, first)[0]
        compiled = torch.compile(_apart(model), backend=_watched(backend, recorder))
        with _watching(recorder, backend) as later:
            torch.manual_seed(0)
            with recorder.stage(CAPTURING):
                facts.difference = _difference(_call(compiled, first)[0], expected)
            recorder.is_first_call = False
            _time(recorder, eager, compiled, first)
            for inputs in sets[1:]:
                later.append(inputs)
                _call(compiled, inputs)
        facts.bandwidth, facts.peak = reading_speed(torch.ones(2**25)), product_speed()
    facts.stages[CAPTURING] = max(facts.stages[CAPTURING] - facts.compiled, 0)
    facts.could_freeze &= FREEZING not in facts.stages and not inductor.config.freezing
    return facts


def _watched(backend: Any, recorder: Recorder) -> Model:
    facts, compile_graph = recorder.facts, lookup_backend(backend)

    def watched(gm: GraphModule, inputs: list[Any]) -> Any:
        if recorder.is_first_call:
            facts.graphs += 1
            facts.captured.update(map(op_of, calls(gm)))
            facts.could_freeze |= any(isinstance(x, nn.Parameter) and x.dim() > 1 for x in inputs)
        with recorder.stage(LOWERING):
            return compile_graph(gm, inputs)

    return watched


@contextmanager
def _watching(recorder: Recorder, backend: Any) -> Iterator[list[Inputs]]:
    """Dynamo starts and ends with no graphs. Add each further set of inputs to the list."""
    facts, later = recorder.facts, list[Inputs]()

    def on_break(stack: StackSummary, message: str) -> None:
        site = Site(stack[-1].filename, stack[-1].lineno or 0, stack[-1].name) if stack else NOWHERE
        if all(each.site != site for each in facts.breaks):
            facts.breaks.append(Setback(site, _gist_of(message), len(later) + 1))

    def on_recompile(code: CodeType, reasons: list[str]) -> None:
        site = Site(code.co_filename, code.co_firstlineno, code.co_name)
        reason = re.sub(r"^\d+/\d+: |  +#.*|\n.*", "", reasons[0], flags=re.S) if reasons else ""
        facts.recompilations.append(Setback(site, reason or "a guard failed", len(later) + 1))

    def on_limit() -> None:
        facts.given_up += facts.recompilations[-1:]
        del facts.recompilations[-1:]

    with ExitStack() as stack:
        torch.compiler.reset()
        stack.callback(torch.compiler.reset)
        stack.callback(WATCHER.reset, WATCHER.set(recorder))
        stack.enter_context(to_dynamo(on_break, on_recompile, on_limit))
        if backend == "inductor":
            stack.enter_context(watching_inductor(recorder))
        yield later


def _gist_of(message: str) -> str:
    """Dynamo's explanation of a break, without the hints that follow."""
    name, _, rest = message.partition("\n")
    found = re.search(r"Explanation: (.*)", rest)
    return f"{(found[1] if found else name).strip().rstrip('.')}."


def _time(recorder: Recorder, eager: Model, compiled: Model, inputs: Inputs) -> None:
    """They take turns, so that noise falls on all alike. Each figure is its best turn's median."""
    facts, rounds = recorder.facts, list[Runs]()
    count = min(max(round(SECONDS / _call(eager, inputs)[1]), 1), MAX_CALLS)

    def median_of(function: Model) -> float:
        _call(function, inputs)  # which brings its weights back into the cache
        return statistics.median(_call(function, inputs)[1] for _ in range(count))

    facts.eager = facts.compiled = math.inf
    for _ in range(TURNS):
        facts.eager = min(facts.eager, median_of(eager))
        facts.compiled = min(facts.compiled, median_of(compiled))
        for _ in range(min(count, 5)):
            recorder.runs = []
            _call(compiled, inputs)
            rounds.append(recorder.runs)
        recorder.runs = None
    _lay_out(facts, rounds)


def _lay_out(facts: Facts, rounds: list[Runs]) -> None:
    """Put the graphs of one call in a row."""
    listings = [listing for listing, _ in rounds[-1]]
    alike = [runs for runs in rounds if [listing for listing, _ in runs] == listings]
    for number, listing in enumerate(listings):
        first = len(facts.timeline)
        seconds = map(statistics.median, zip(*(runs[number][1] for runs in alike), strict=True))
        facts.timeline += zip(listing.launches, seconds, strict=True)
        for block in listing.blocks:
            life = range(first + block.life.start, first + block.life.stop)
            facts.blocks.append(block._replace(life=life))


def _call(function: Model, inputs: Inputs) -> tuple[Any, float]:
    """On copies of the inputs, since it may write to them, or make a cache grow."""
    args, kwargs = _apart(inputs)
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def _apart(thing: Any) -> Any:
    """A copy that shares only the parameters."""
    shared = {id(each): each for module in _modules_in(thing) for each in module.parameters()}
    detached = tree_map_only(Tensor, lambda x: x if x.is_leaf else x.detach(), thing)
    return copy.deepcopy(detached, shared)


def _modules_in(thing: Any) -> list[nn.Module]:
    owners = (getattr(each, "__self__", each) for each in tree_leaves(thing))
    return [each for each in owners if isinstance(each, nn.Module)]


def _expect_the_cpu(model: Any, sets: Sequence[Inputs]) -> None:
    weights = (each for module in _modules_in(model) for each in module.parameters())
    for tensor in (*tensors_in(sets), *weights):
        if not tensor.is_cpu:
            raise CourseError(f"explain times a model on the CPU. A tensor is on {tensor.device}.")


def _difference(found: Any, expected: Any) -> float | None:
    pairs = list(zip(tensors_in(found), tensors_in(expected), strict=False))
    if not pairs:
        return None
    if any(a.shape != b.shape for a, b in pairs):
        return math.inf
    sizes = [largest_difference(b.nan_to_num(0, 0, 0), torch.zeros_like(b)) for _, b in pairs]
    gaps = (largest_difference(a, b) for a, b in pairs)
    return max(gap / (size or 1) for gap, size in zip(gaps, sizes, strict=True))


def _name_of(backend: Any) -> str:
    if isinstance(backend, str):
        return backend
    function = getattr(backend, "func", backend)
    if not inspect.isfunction(function):
        return type(function).__name__
    return f"{str(function.__module__).rpartition('.')[2]}.{function.__name__}"


def _in_words(inputs: Inputs) -> str:
    def words(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
        return repr(value) if isinstance(value, int | float | None) else type(value).__name__

    args, kwargs = inputs
    return ", ".join([*map(words, args), *(f"{k}={words(v)}" for k, v in kwargs.items())])
