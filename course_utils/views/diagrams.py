"""FX graphs as pictures, cut to the nodes that matter."""

import html
import os
import re
import textwrap
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from itertools import filterfalse
from types import MappingProxyType
from typing import Any

import torch
from IPython.display import SVG
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from course_utils.graphs import Partition, example_value, spelling
from course_utils.headless import is_headless
from course_utils.requirements import GET_GRAPHVIZ
from course_utils.views.charts import BLUE, ORANGE
from course_utils.views.pictures import show_picture

MAX_NODES = 24
MAX_POINTS_WIDE = 620

_SMALL_TEXT = 17  # points, which come to 11 pixels on the page
_GREY = "#666666"
_FONT = "Courier"  # every monospaced font has its widths, so labels fit in any browser
_PLAIN = {"color": _GREY, "fillcolor": "white"}
_EDGE_OF_GRAPH = {"color": "#BBBBBB", "fillcolor": "#EEEEEE"}
_REMOVED = {
    "color": ORANGE,
    "fillcolor": "#FCEBC4",
    "penwidth": 4,
    "style": "rounded,filled,dashed",
}
_ADDED = {"color": BLUE, "fillcolor": "#D3E9F7", "penwidth": 4}
_BACKWARD = {"color": ORANGE, "fillcolor": "#FCEBC4", "style": "filled"}
_STATE = re.compile(r"_(?:modules|parameters|buffers)_")


class _Drawing(SVG):
    def __repr__(self) -> str:
        """JupyterLab shows this in its place in a notebook that was last run elsewhere."""
        return "A picture of a graph. Run this cell again to see it."


def show_graph(gm: GraphModule, around: str | None = None, limit: int = MAX_NODES) -> None:
    """Draw a graph with its shapes. A large one is cut to `limit` nodes, `around` a named node."""
    focus = [node for node in gm.graph.nodes if node.name == around]
    if around is not None and not focus:
        raise ValueError(f"The graph has no node named {around!r}.")
    if _can_show():
        _show([_panel(gm, "", focus, _PLAIN, limit)], f"A graph of {_listed(gm.graph.nodes)}")


def show_rewrite(before: GraphModule, after: GraphModule, limit: int = MAX_NODES) -> None:
    """Draw a graph before and after a pass, with the parameters of the changed nodes only.

    Large graphs are cut to where they differ.
    """
    if not _can_show():
        return
    removed = list(filterfalse(_is_tucked_away, changed_nodes(before.graph, after.graph)))
    added = list(filterfalse(_is_tucked_away, changed_nodes(after.graph, before.graph)))
    left = _panel(before, f"before: {len(removed)} removed (dashed)", removed, _REMOVED, limit)
    right = _panel(after, f"after: {len(added)} added (bold)", added, _ADDED, limit)
    _show([left, right], f"A graph loses {_listed(removed)}, and gains {_listed(added)}")


def show_cut(partition: Partition, limit: int = MAX_NODES) -> None:
    """Draw a joint graph, marking what the forward graph saves and what only backward runs."""
    if not _can_show():
        return
    in_forward = {node.name for node in partition.forward.graph.nodes}
    in_backward = {node.name for node in partition.backward.graph.nodes}
    passed = {node.name for node in partition.backward.graph.find_nodes(op="placeholder")}
    nodes = [node for node in partition.joint.graph.nodes if node.op != "output"]
    saved = [node for node in nodes if node.name in passed & in_forward]
    later = dict.fromkeys((node for node in nodes if node.name in in_backward), _BACKWARD)
    title = f"{len(saved)} saved (bold)\nrun by backward (square)"
    panel = _panel(partition.joint, title, saved, _ADDED, limit, later)
    _show([panel], f"A joint graph, of which the forward half saves {_listed(saved)}")


def _show(panels: list[str], description: str) -> None:
    show_picture(_Drawing(_side_by_side(panels), metadata={"alt": description}))


def _listed(nodes: Iterable[Node]) -> str:
    names = [node.name for node in nodes if node.op not in ("placeholder", "output")]
    return textwrap.shorten(", ".join(names), 120, placeholder=" and more") or "no calls"


def _can_show() -> bool:
    """Graphviz is imported late, so that a lab runs, and is graded, where it cannot load."""
    if is_headless():
        return False
    try:
        import_module("pygraphviz")
    except ImportError as error:
        print(f"This graph cannot be drawn: {error}. {GET_GRAPHVIZ}")
        return False
    return True


def _panel(
    gm: GraphModule,
    title: str,
    focus: Sequence[Node],
    mark: dict[str, Any],
    limit: int,
    styles: Mapping[Node, dict[str, Any]] = MappingProxyType({}),
) -> str:
    """One graph, with `mark` on the nodes in focus and `styles` on any others."""
    from pygraphviz import AGraph

    nodes = [node for node in gm.graph.nodes if not _is_tucked_away(node)]
    shown = neighbourhood(nodes, focus, limit)
    if len(shown) < len(nodes):
        title = f"{title}\n{len(shown)} of {len(nodes)} nodes shown".strip()
    drawing = AGraph(directed=True, label=title, labelloc="t", fontname=_FONT)
    drawing.graph_attr.update(fontsize=20, ranksep=0.26, nodesep=0.16, pad=0.1)
    drawing.node_attr.update(shape="box", style="rounded,filled", fontname=_FONT, fontsize=18)
    drawing.node_attr.update(height=0.5, margin="0.14,0.05", penwidth=2)
    drawing.edge_attr.update(color=_GREY, arrowsize=1, penwidth=2)
    for node in shown:
        style = styles.get(node, _PLAIN if node.op.startswith("call_") else _EDGE_OF_GRAPH)
        drawing.add_node(node.name, label=_label(node), **(mark if node in focus else style))
        _draw_edges(drawing, node, shown)
        if mark is _PLAIN or node in focus:
            _draw_state(drawing, node)
    with _quiet_stderr():
        svg = drawing.draw(format="svg", prog="dot").decode()
    return svg[svg.index("<svg") :].replace("Courier,monospace", "Menlo,Consolas,monospace")


def _draw_state(drawing: Any, node: Node) -> None:
    state = [source for source in node.all_input_nodes if _is_tucked_away(source)]
    if state:
        label = "".join(f"{_short_name(source)} {_shape(source)}\\l" for source in state)
        drawing.add_node(f"{node.name} state", label=label, fontsize=_SMALL_TEXT, **_EDGE_OF_GRAPH)
        drawing.add_edge(f"{node.name} state", node.name)


def _draw_edges(drawing: Any, node: Node, shown: list[Node]) -> None:
    """Connect a node to its inputs, and to an ellipsis where a neighbour is not shown."""
    for source in node.all_input_nodes:
        if source in shown:
            drawing.add_edge(source.name, node.name, weight=4)
        elif not _is_tucked_away(source):
            drawing.add_node(f"{node.name} earlier", label="...", shape="plain", style="")
            drawing.add_edge(f"{node.name} earlier", node.name, style="dotted")
    if any(user not in shown for user in node.users):
        drawing.add_node(f"{node.name} later", label="...", shape="plain", style="")
        drawing.add_edge(node.name, f"{node.name} later", style="dotted")


def _is_tucked_away(node: Node) -> bool:
    """Parameters and buffers with one user are listed in one small box beside it."""
    is_state = node.op == "get_attr" or (node.op == "placeholder" and _STATE.search(node.name))
    return bool(is_state) and len(node.users) == 1


def _label(node: Node) -> str:
    if node.op == "output":
        return "output"
    is_call = node.op.startswith("call_")
    title = spelling(node).removesuffix(".default") if is_call else _short_name(node)
    details = html.escape(": ".join(filter(None, [node.name if is_call else "", _shape(node)])))
    below = f'<font point-size="{_SMALL_TEXT}" color="#444444">{details}</font>' if details else ""
    rows = "".join(f"<tr><td>{text}</td></tr>" for text in (html.escape(title), below) if text)
    return f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'


def _short_name(node: Node) -> str:
    """`l_self_modules_conv1_parameters_weight_` becomes `conv1.weight`."""
    if node.op == "get_attr":
        return str(node.target)
    path = _STATE.sub(".", re.sub(r"^l_(.*)_$", r"\1", node.name))
    return path.removeprefix("self.")


def _shape(node: Node) -> str:
    value = node.meta.get("tensor_meta", example_value(node))
    if not hasattr(value, "shape"):
        return ""
    dtype = "" if value.dtype == torch.float32 else str(value.dtype).replace("torch.", " ")
    sizes = [str(size) for size in value.shape]
    if len(sizes) > 1:
        # Without brackets, u0 + u1×32 would read as a sum.
        sizes = [size if size.isalnum() else f"({size})" for size in sizes]
    return ("×".join(sizes) or "scalar") + dtype


def _side_by_side(panels: list[str]) -> str:
    placed, left, tallest = [], 0, 0
    for panel in panels:
        size = re.match(r'<svg width="(\d+)pt" height="(\d+)pt"', panel)
        assert size is not None
        width, height = int(size[1]), int(size[2])
        placed.append(f'<svg x="{left}" width="{width}" height="{height}"{panel[size.end() :]}')
        left, tallest = left + width, max(tallest, height)
    # Graphviz rounds the widths of small letters, so the panels are laid out at twice their size.
    zoom = min(0.5, MAX_POINTS_WIDE / left)
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" '
        f'width="{zoom * left:.0f}pt" height="{zoom * tallest:.0f}pt" '
        f'viewBox="0 0 {left} {tallest}"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(placed)}</svg>"
    )


@contextmanager
def _quiet_stderr() -> Iterator[None]:
    """The font library in Graphviz's wheel warns about system settings, straight to stderr."""
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:  # noqa: PTH123
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def changed_nodes(graph: Graph, other: Graph) -> list[Node]:
    """The nodes of `graph` for which `other` has no node of the same name, target and constants."""
    known = {_identity(node) for node in other.nodes}
    return [node for node in graph.nodes if _identity(node) not in known]


def neighbourhood(nodes: Sequence[Node], focus: Sequence[Node], limit: int) -> list[Node]:
    """All of `nodes` if they fit the limit; otherwise those nearest to the focus, in order.

    A focus too large to show with some context is cut to its first part.
    """
    if len(nodes) <= limit:
        return list(nodes)
    candidates = set(nodes)
    start = [node for node in focus if node in candidates] or list(nodes)
    queue = deque(start[: max(limit // 2, 1)])
    chosen: set[Node] = set()
    while queue and len(chosen) < limit:
        node = queue.popleft()
        if node in candidates and node not in chosen:
            chosen.add(node)
            queue += [*node.all_input_nodes, *node.users]
    return [node for node in nodes if node in chosen]


def _identity(node: Node) -> tuple[str, object, str]:
    return node.name, node.target, repr(map_arg((node.args, node.kwargs), lambda _: "node"))
