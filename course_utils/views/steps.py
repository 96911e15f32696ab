"""A graph's way through a pipeline, pass by pass."""

import difflib
from collections.abc import Sequence

from IPython.display import display
from jinja2 import Template

from course_utils.serving.stages import Stage
from course_utils.views.text import plain_line

_TINTS = {"-": "#FCEBC4", "+": "#D3E9F7"}
_STEPS = Template(
    """<div style="background: white; color: #222; padding: 6px 10px; font: 12px/1.5 monospace">
{% for summary, lines in steps %}<details><summary style="cursor: pointer; display: list-item">
{{- summary }}</summary><div style="max-height: 24em; overflow: auto; margin: 4px 0 8px 1em">
{% for line in lines %}<div style="white-space: pre; background: {{ tints.get(line[0], 'white') }}">
{{- line }}</div>{% endfor %}</div></details>{% endfor %}</div>""",
    autoescape=True,
)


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
