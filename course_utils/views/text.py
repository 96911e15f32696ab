"""Code and tables."""

import inspect
import re
from collections.abc import Iterable, Sequence
from typing import Any

from IPython.display import Markdown, display
from torch.fx import GraphModule


def show_source(thing: Any) -> None:
    """Show the source of a function or class, highlighted."""
    _show_python(inspect.getsource(thing))


def show_code(gm: GraphModule) -> None:
    """Show a graph's generated Python, without the statements that only rename or free values."""
    names = [node.name for node in gm.graph.find_nodes(op="placeholder")]
    lines = [f"def forward({', '.join(['self', *names])}):"]
    for line in gm.code.strip().splitlines()[1:]:
        line = re.sub(r";  (\w+ = )+None$", "", line)
        if line.partition(" = ")[0].strip() not in names:
            lines.append(line)
    _show_python("\n".join(lines))


def show_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print rows in aligned columns."""
    cells = [[str(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _show_python(code: str) -> None:
    display(Markdown(f"```python\n{code.strip()}\n```"))
