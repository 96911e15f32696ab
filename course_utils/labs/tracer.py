"""Lab 20: pictures of a tracer at work."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from matplotlib.patches import Patch
from torch.fx import Node

from course_utils.graphs import calls, spelling
from course_utils.tracing.frames import Frame, first_frame
from course_utils.tracing.traces import Segment, Trace
from course_utils.tracing.values import Bound, Source, name_of
from course_utils.views import chart, show_table

_TINTS = {"known": "#FFFFFF", "from outside": "#FCEBC4", "node": "#D3E9F7"}
_STACK_AT, _GRAPH_AT, _WIDTH = 21, 55, 80  # in letters


def show_tracing(
    step: Callable[..., Frame], trace_call: Callable[..., Any], function: Any, *args: Any
) -> None:
    """Draw each instruction of a call with no break, the stack after it, and what it has added."""
    trace = Trace(first_frame(function, args, {}))
    frame, rows = trace.frame, []
    while not frame.is_done:
        instruction, nodes, guards = frame.instruction, len(_calls(trace)), len(trace.guards)
        frame = step(frame, partial(trace_call, trace))
        added = [f"guard {_label(source)}" for source in list(trace.guards)[guards:]]
        added += [f"{node.name} = {spelling(node)}" for node in _calls(trace)[nodes:]]
        rows.append((instruction, list(frame.stack), added))
    height = 0.9 + 0.25 * sum(max(len(added), 1) for _, _, added in rows)
    with chart(f"Tracing {name_of(function)}", x="", height=height) as axes:
        write = partial(axes.text, family="monospace", size=9, va="center")
        for left, title in ((0, "instruction"), (_STACK_AT, "stack after it"), (_GRAPH_AT, "adds")):
            write(left, -1, title, weight="bold")
        line = 0
        for instruction, stack, added in rows:
            axes.axhline(line - 0.5, color="#DDDDDD", linewidth=0.6)
            write(0, line, str(instruction))
            left = _STACK_AT
            for value in stack:
                box = {"fc": _TINTS[_kind(value)], "ec": "#777777", "boxstyle": "round,pad=0.2"}
                write(left, line, _label(value), bbox=box)
                left += len(_label(value)) + 2
            for index, text in enumerate(added):
                write(_GRAPH_AT, line + index, text)
            line += max(len(added), 1)
        axes.set(xlim=(0, _WIDTH), ylim=(line + 1, -1.5))
        axes.axis("off")
        legend = [Patch(fc=tint, ec="#777777", label=kind) for kind, tint in _TINTS.items()]
        axes.legend(handles=legend, ncols=3, frameon=False, loc="lower center", borderaxespad=0)


def show_segments(segments: Sequence[Segment]) -> None:
    """A row for each: the calls in its graph, its number of guards, and why it ends."""
    rows = []
    for segment in segments:
        nodes = calls(segment.graph) if segment.graph else []
        ops = [spelling(node).rpartition(".")[2] for node in nodes]
        graph = " ".join(ops) if len(ops) <= 8 else f"{len(ops)} calls"
        rows.append((graph or "none", len(segment.guards), segment.reason or "the return"))
    show_table(["graph", "guards", "ends at"], rows)


def _calls(trace: Trace) -> list[Node]:
    return [node for node in trace.graph.nodes if node.op.startswith("call_")]


def _kind(value: Any) -> str:
    return {Node: "node", Bound: "node", Source: "from outside"}.get(type(value), "known")


def _label(value: Any) -> str:
    if isinstance(value, Bound):
        return f"{value.owner}.{value.name}"
    return name_of(value) if callable(value) else repr(value)
