"""Judges for passes on lowered graphs, and makers of their inputs."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from course_utils.checking.describing import describe_inputs
from course_utils.checking.expect import expect, expect_equal
from course_utils.checking.labs import Judge, Maker, Numbers, Program
from course_utils.checking.passes import Pass, Tracer, apply_pass
from course_utils.graphs import calls, op_name, storage_id
from course_utils.graphs.behaviour import observe
from course_utils.serving.decoder import Decoder, Design
from course_utils.serving.editing import propagate, shape_of
from course_utils.serving.lowering import lower
from course_utils.serving.stages import until_quiet

# For each op's name, how many calls of it are left, or the shape of all their results.
Left = int | tuple[int, ...]

_LOWERED: dict[Any, tuple[GraphModule, list[Any]]] = {}


def normal(*shape: int, dtype: torch.dtype = torch.float32) -> Maker:
    return lambda: torch.randn(shape).to(dtype)


def weight(*shape: int) -> Maker:
    return lambda: nn.Parameter(torch.randn(shape) / 2, requires_grad=False)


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


def lowered(program: Program, frozen: bool = False, rank: int = 0) -> tuple[GraphModule, list[Any]]:
    """A case is lowered once in each process. Its seed decides its inputs, which are kept too."""
    key = program.function, describe_inputs(program), torch.initial_seed(), frozen, rank
    if key not in _LOWERED:
        _LOWERED[key] = lower(program.function, *program.args, frozen=frozen)
    gm, inputs = _LOWERED[key]
    return copy.deepcopy(gm), inputs


def frozen(program: Program) -> tuple[GraphModule, list[Any]]:
    return lowered(program, frozen=True)


def rewrites(count: int, trace: Tracer = lowered, repeat: bool = False, **left: Left) -> Judge:
    """The pass reports `count`, keeps behaviour, and leaves these calls (`calls=` for all ops).

    With `repeat` it runs until it reports 0, and its counts are added up.
    """

    def try_on(a_pass: Pass, program: Program) -> Numbers:
        made = _apply(a_pass, program, repeat)
        expect_equal(made, count, "the number that the pass returns")
        expect_left(program.prepared[0], left)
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
        expect(unchanged, "The results are right, but the contract says to leave this one alone.")

    return Judge(try_on, pays_after="rewrite", caption=_caption(trace), prepare=trace)


def expect_left(gm: GraphModule, left: dict[str, Left]) -> None:
    if not all(isinstance(wanted, int) for wanted in left.values()):
        propagate(gm)
    for name, wanted in left.items():
        nodes = [node for node in calls(gm) if name in ("calls", op_name(node))]
        if isinstance(wanted, int):
            what = "calls" if name == "calls" else f"calls of {name}"
            expect_equal(len(nodes), wanted, f"the number of {what} afterwards")
        else:
            expect_equal(set(map(shape_of, nodes)), {wanted}, f"the shapes that {name} gives")


def _apply(a_pass: Pass, program: Program, repeat: bool) -> int:
    gm, inputs = program.prepared
    whole: Callable[[GraphModule], Any] = (
        (lambda g: until_quiet(g, a_pass)[0]) if repeat else a_pass
    )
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
