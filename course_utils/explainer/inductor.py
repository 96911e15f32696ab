"""Inductor's graphs as listings, timed by marks that its generated Python passes."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import pairwise

from course_utils.explainer import counting
from course_utils.explainer.facts import Block, Launch, Listing, op_of
from course_utils.explainer.recorder import Recorder
from course_utils.graphs import is_view
from course_utils.torch_private.listening import Call, to_inductor


def watching_inductor(recorder: Recorder) -> AbstractContextManager[None]:
    graphs: dict[object, list[tuple[Call, Launch]]] = defaultdict(list)
    moments: list[float] = []

    def start() -> None:
        if recorder.runs is not None:
            moments.append(time.perf_counter())

    def on_call(graph: object, call: Call | None) -> Callable[[], None]:
        if call:
            graphs[graph].append((call, _launch(call)))
            return start
        own = graphs.pop(graph, [])
        listing = Listing([launch for _, launch in own], _blocks([call for call, _ in own]))

        def end() -> None:
            if recorder.runs is not None:
                start()
                recorder.runs.append((listing, [b - a for a, b in pairwise(moments)]))
                moments.clear()

        return end

    return to_inductor(recorder.stage, on_call)


def _launch(call: Call) -> Launch:
    nodes = [node for node in call.origins if node.op == "call_function"]
    nodes = [node for node in nodes if not is_view(node)] or nodes
    if call.code:  # what makes the operand of a product has that among its origins
        nodes = [node for node in nodes if not counting.products_in(node)] or nodes
    is_a_product = not call.code and any(map(counting.products_in, nodes))
    counted = (n for n in nodes if is_a_product or not counting.products_in(n))
    operations = sum(map(counting.operations_of_a_call, counted))
    why_left = (
        "Inductor has no loops for it" if call.is_a_fallback else "Inductor chose the library"
    )
    name = call.name if call.code or not nodes else op_of(nodes[-1]).name
    described = tuple(map(op_of, nodes)), call.bytes, operations, is_a_product
    return Launch(name, *described, call.code, "" if call.code else why_left)


def _blocks(calls: list[Call]) -> list[Block]:
    """It has no arena. A buffer that no call reads is a result."""
    last = {name: moment for moment, call in enumerate(calls) for name in call.reads}
    return [
        Block(range(moment, last.get(name, len(calls) - 1) + 1), size)
        for moment, call in enumerate(calls)
        for name, size in call.writes.items()
    ]
