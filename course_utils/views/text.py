"""Code, tables, and the lines that each pass of a pipeline changed."""

import difflib
import inspect
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from IPython.display import Markdown, display
from jinja2 import Template
from tabulate import tabulate
from torch.fx import GraphModule

from course_utils.graphs import Stage

_FORMS = "plain", "html"
_CELL_STYLE = r'<\1 style="text-align: left; font-family: monospace">'  # Jupyter aligns right
_TINTS = {"-": "#FCEBC4", "+": "#D3E9F7"}
_STEPS = Template(
    """<div style="background: white; color: #222; padding: 6px 10px; font: 12px/1.5 monospace">
{% for summary, lines in steps %}<details><summary style="cursor: pointer; display: list-item">
{{- summary }}</summary><div style="max-height: 24em; overflow: auto; margin: 4px 0 8px 1em">
{% for line in lines %}<div style="white-space: pre; background: {{ tints.get(line[0], 'white') }}">
{{- line }}</div>{% endfor %}</div></details>{% endfor %}</div>""",
    autoescape=True,
)


def show_source(thing: Any) -> None:
    """Show the source of a function or class, highlighted."""
    show_listing(textwrap.dedent(inspect.getsource(thing)))


def show_code(gm: GraphModule) -> None:
    """Show a graph's generated Python, without the statements that only rename or free values."""
    names = [node.name for node in gm.graph.find_nodes(op="placeholder")]
    lines = [f"def forward({', '.join(['self', *names])}):"]
    for line in gm.code.strip().splitlines()[1:]:
        line = plain_line(line)
        # A joint graph takes and returns nests, which it flattens and builds again.
        line = re.sub(r"pytree.tree_unflatten\(\[(.*)\], self._out_spec\)", r"\1", line)
        if line.partition(" = ")[0].strip() not in names and "tree_flatten_spec" not in line:
            lines.append(line)
    show_listing("\n".join(lines))


def plain_line(line: str) -> str:
    """A line of a graph's Python, without the freeing of values and the prefix of ops."""
    return re.sub(r";  (\w+ = )+None$", "", line).replace("torch.ops.", "")


def show_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Show rows of values under a header."""
    cells = [list(map(str, row)) for row in (header, *rows)]
    plain, html = (tabulate(cells, "firstrow", form, disable_numparse=True) for form in _FORMS)
    styled = re.sub("<(td|th)>", _CELL_STYLE, html)
    display({"text/plain": plain, "text/html": styled}, raw=True)


def show_listing(code: str, language: str = "python") -> None:
    """Show any code, highlighted if the notebook knows the language."""
    display(Markdown(f"```{language}\n{code.strip()}\n```"))


def show_steps(code: str, stages: Sequence[Stage]) -> None:
    """List the stages, from a graph's first `code` on. Each opens to the lines that it changed."""
    steps = []
    for stage in stages:
        changes = list(difflib.unified_diff(_lines(code), _lines(stage.code), n=1))[3:]
        lines = ["..." if line.startswith("@@") else line for line in changes]
        nodes = f"{len(stage.created)} nodes created, {len(stage.erased)} erased"
        steps.append((f"{stage.name}: {stage.rewrites} rewrites; {nodes}", lines or ["No change."]))
        code = stage.code
    plain = "\n".join(summary for summary, _ in steps)
    display({"text/plain": plain, "text/html": _STEPS.render(steps=steps, tints=_TINTS)}, raw=True)


def _lines(code: str) -> list[str]:
    return [" " + plain_line(line).strip() for line in code.strip().splitlines()]
