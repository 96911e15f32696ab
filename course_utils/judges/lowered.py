"""Judges for passes on lowered graphs, on one rank or on several simulated ones."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from course_utils.graphs import (
    Pass,
    calls,
    find_calls,
    op_name,
    propagate,
    shape_of,
    source_of,
    storage_id,
    until_quiet,
)
from course_utils.graphs.behaviour import Behaviour, difference, observe
from course_utils.harness.expect import (
    Miscompile,
    expect,
    expect_equal,
    expect_no_miscompile,
    expect_rewrites,
)
from course_utils.harness.inputs import describe_inputs
from course_utils.harness.labs import Judge, Numbers, Program
from course_utils.harness.outcomes import Fault
from course_utils.judges.passes import Tracer, apply_pass, run_pass
from course_utils.serving.collectives import COLLECTIVES
from course_utils.serving.decoder import Decoder, Design, shard
from course_utils.serving.lowering import lower
from course_utils.serving.simulation import simulate_ranks

# For each op's name, how many calls of it are left, or the shape of all their results.
Remaining = int | tuple[int, ...]

_TRACED: dict[Any, tuple[GraphModule, list[Any]]] = {}

Graphs = list[tuple[GraphModule, list[Any]]]
Caller = Callable[[Any, GraphModule, int], int]


def decoder(length: int = 6, variant: type | None = None, **settings: Any) -> dict[str, Any]:
    """The makers of a case's `model`, `tokens` and `positions`.

    `variant` is a subclass of one of the decoder's parts, which takes that part's place.
    """
    design = Design(**settings)

    def model() -> Decoder:
        made = Decoder(design)
        for part in made.modules():
            if variant and type(part) is variant.__base__:
                part.__class__ = variant
        return made

    return {
        "model": model,
        "tokens": partial(torch.randint, design.vocabulary, (design.batch, length)),
        "positions": partial(torch.arange, length),
    }


def traced_once(trace: Tracer, program: Program, *variant: Any) -> tuple[GraphModule, list[Any]]:
    """A copy of what `trace` gave for this case the first time. Tracing a model takes seconds."""
    key = program.function, describe_inputs(program), program.seed, variant
    if key not in _TRACED:
        _TRACED[key] = trace(program)
    gm, inputs = _TRACED[key]
    return copy.deepcopy(gm), inputs


def lowered(program: Program, frozen: bool = False, rank: int = 0) -> tuple[GraphModule, list[Any]]:
    return traced_once(lambda p: lower(p.function, *p.args, frozen=frozen), program, frozen, rank)


def frozen(program: Program) -> tuple[GraphModule, list[Any]]:
    return lowered(program, frozen=True)


def rewrites(
    count: int, trace: Tracer = lowered, repeat: bool = False, **remaining_ops: Remaining
) -> Judge:
    """The pass reports `count`, keeps behaviour, and leaves these calls (`calls=` for all ops).

    With `repeat` it runs until it reports 0, and its counts are added up.
    """

    def try_on(a_pass: Pass, program: Program) -> Numbers:
        made = _apply(a_pass, program, repeat)
        expect_rewrites(made, count, "the number that the pass returns")
        expect_remaining(program.prepared[0], remaining_ops)
        return {"rewrites": made}

    return Judge(try_on, kind="rewrite", caption=_caption(trace), prepare=trace)


def behaves(trace: Tracer = lowered, repeat: bool = False) -> Judge:
    """The graph behaves as before. Declining and rewriting correctly both pass."""

    def try_on(a_pass: Pass, program: Program) -> None:
        _apply(a_pass, program, repeat)

    return Judge(try_on, pays_after="rewrite", caption=_caption(trace), prepare=trace)


def declines(trace: Tracer = lowered) -> Judge:
    """The pass rewrites nothing, where a rewrite would be right in value but would add work."""

    def try_on(a_pass: Pass, program: Program) -> None:
        before = program.prepared[0].code
        made = _apply(a_pass, program, repeat=False)
        unchanged = made == 0 and program.prepared[0].code == before
        needless = "The results are right, but the contract says to leave this one alone."
        expect(unchanged, needless, Fault.REWRITTEN_TOO_OFTEN)

    return Judge(try_on, pays_after="rewrite", caption=_caption(trace), prepare=trace)


def expect_remaining(gm: GraphModule, remaining_ops: dict[str, Remaining]) -> None:
    if not all(isinstance(wanted, int) for wanted in remaining_ops.values()):
        propagate(gm)
    for name, wanted in remaining_ops.items():
        nodes = [node for node in calls(gm) if name in ("calls", op_name(node))]
        if isinstance(wanted, int):
            what = "calls" if name == "calls" else f"calls of {name}"
            expect_equal(len(nodes), wanted, f"the number of {what} afterwards", Fault.WRONG_OPS)
        else:
            shapes = set(map(shape_of, nodes))
            expect_equal(shapes, {wanted}, f"the shapes that {name} gives", Fault.WRONG_OPS)


def with_ranks(answer: Any, gm: GraphModule, ranks: int) -> int:
    return answer(gm, ranks)


def on_ranks(
    count: int | None, ranks: int = 2, call: Caller = with_ranks, **remaining_ops: Remaining
) -> Judge:
    """Every rank's graph behaves as before. Unless `count` is None, the pass also reports that
    many rewrites and leaves these calls.
    """

    def prepare(program: Program) -> tuple[Graphs, list[Behaviour]]:
        graphs = [lowered(_for_rank(program, rank, ranks), rank=rank) for rank in range(ranks)]
        return graphs, _observe(graphs)[0]

    def try_on(answer: Any, program: Program) -> Numbers | None:
        graphs, before = program.prepared
        counts = [run_pass(lambda gm: call(answer, gm, ranks), gm) for gm, _ in graphs]
        try:
            after, sent = _observe(graphs)
        except Exception as error:
            raise Miscompile(
                f"The rewritten graph raises {type(error).__name__}: {error}"
            ) from error
        for rank, found in enumerate(map(difference, before, after)):
            expect_no_miscompile(found, f"On rank {rank}, the rewritten graph")
        if count is None:
            return None
        expect_rewrites(counts[0], count, "the number that the pass returns")
        expect_remaining(graphs[0][0], remaining_ops)
        _expect_no_spare_collective(graphs[0][0])
        return {"rewrites": counts[0], "bytes sent": sent[0]}

    caption = f"There are {ranks} ranks. Inputs named x or y differ from rank to rank."
    return Judge(try_on, caption=caption, prepare=prepare).gated("rewrite", opens=bool(count))


def _expect_no_spare_collective(gm: GraphModule) -> None:
    """The grader compares the bytes sent with the reference's, so `check` must notice waste too."""
    seen = set()
    for start in find_calls(gm, *COLLECTIVES):
        what = f"{op_name(start)} of {source_of(start)}"
        expect(what not in seen, f"The graph sends the same {what} twice.", Fault.WRONG_OPS)
        is_used = any(wait.users for wait in start.users)
        expect(is_used, f"Nothing uses the {what}, and it still sends.", Fault.WRONG_OPS)
        seen.add(what)


def _apply(a_pass: Pass, program: Program, repeat: bool) -> int:
    gm, inputs = program.prepared
    whole: Pass = (lambda gm: until_quiet(gm, a_pass)[0]) if repeat else a_pass
    with torch.no_grad():
        count = apply_pass(whole, gm, inputs)
        outputs = [
            value for value in observe(gm.forward, inputs).outputs if isinstance(value, Tensor)
        ]
    shared = set(map(storage_id, gm.buffers())) & set(map(storage_id, outputs))
    expect(not shared, "The graph now returns a constant, which a caller could write to.")
    return count


def _caption(trace: Tracer) -> str:
    return "The parameters are frozen." if trace is frozen else ""


def _for_rank(program: Program, rank: int, ranks: int) -> Program:
    def own(name: str, value: Any) -> Any:
        if isinstance(value, Decoder):
            return shard(value, rank, ranks)
        return torch.randn_like(value) if name in ("x", "y") else value

    return replace(program, inputs={name: own(name, v) for name, v in program.inputs.items()})


def _observe(graphs: Graphs) -> tuple[list[Behaviour], list[int]]:
    return simulate_ranks(
        lambda rank: observe(graphs[rank][0].forward, graphs[rank][1]), len(graphs)
    )
