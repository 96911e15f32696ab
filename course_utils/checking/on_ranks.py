"""Judges for passes on graphs with collectives. The ranks are simulated."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.checking.expect import Failure, expect, expect_equal
from course_utils.checking.labs import Judge, Numbers, Program
from course_utils.checking.lowered import Left, expect_left, lowered
from course_utils.checking.passes import run_pass
from course_utils.graphs.behaviour import Behaviour, difference, observe
from course_utils.serving.decoder import Decoder
from course_utils.serving.sharding import shard
from course_utils.serving.simulation import simulate_ranks

Graphs = list[tuple[GraphModule, list[Any]]]
Caller = Callable[[Any, GraphModule, int], int]


def with_ranks(answer: Any, gm: GraphModule, ranks: int) -> int:
    return answer(gm, ranks)


def on_ranks(count: int | None, ranks: int = 2, call: Caller = with_ranks, **left: Left) -> Judge:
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
            raise Failure(f"The rewritten graph raises {type(error).__name__}: {error}") from error
        for rank, found in enumerate(map(difference, before, after)):
            expect(found is None, f"On rank {rank}, the rewritten graph {found}.")
        if count is None:
            return None
        expect_equal(counts[0], count, "the number that the pass returns")
        expect_left(graphs[0][0], left)
        return {"rewrites": counts[0], "bytes sent": sent[0]}

    caption = f"There are {ranks} ranks. Inputs named x or y differ from rank to rank."
    return Judge(try_on, caption=caption, prepare=prepare).gated("rewrite", opens=bool(count))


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
