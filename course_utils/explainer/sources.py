"""The functions that the ops came from, line by line."""

import inspect
import linecache
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from markupsafe import Markup
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from course_utils.explainer.facts import Site, name_of

CONTEXT = 3  # lines around one that matters. A longer run of others is left out


class Line(NamedTuple):
    site: Site
    html: Markup
    follows_a_gap: bool


def functions_with(
    sites: Iterable[Site], innermost: set[Site | None]
) -> list[tuple[str, list[Line]]]:
    """In the order in which the sites name them, and without wrappers, which pass one call on."""
    functions: dict[tuple[str, int], set[Site]] = defaultdict(set)
    for site in dict.fromkeys(sites):
        functions[site.file, _start_of(site)].add(site)
    return [
        (_title(file, start), _lines(start, own))
        for (file, start), own in functions.items()
        if len(own) > 1 or own & innermost
    ]


def _title(file: str, start: int) -> str:
    """The file's name, and the class's if the function is a method."""
    above = reversed(linecache.getlines(file)[:start])
    outermost = next((line for line in above if re.match(r"\w", line)), "")
    return ": ".join([name_of(file), *re.findall(r"^class (\w+)", outermost)])


def _start_of(site: Site) -> int:
    """The line of its `def`. A lambda has only its own."""
    name = re.sub(r"^(torch_dynamo_resume_in_)+|(_at_\d+)+$", "", site.function)
    for number in range(site.line, 0, -1):
        if re.match(rf"\s*def {re.escape(name)}\b", linecache.getline(site.file, number)):
            return number
    return site.line


def _lines(start: int, sites: set[Site]) -> list[Line]:
    file, numbers = min(sites).file, {site.line for site in sites}
    rest = linecache.getlines(file)[start - 1 :] if start else []
    length = len(inspect.getblock(rest)) if rest and rest[0].lstrip().startswith("def ") else 1
    texts = rest[: max(length, max(numbers) - start + 1)] or ["# Its source is not at hand.\n"]
    source = textwrap.dedent("".join(texts))
    coloured = highlight(source, PythonLexer(stripnl=False), HtmlFormatter(nowrap=True))
    lines: list[Line] = []
    for number, html in enumerate(coloured.split("\n")[: len(texts)], start):
        if number == start or any(abs(number - each) <= CONTEXT for each in numbers):
            is_apart = bool(lines) and lines[-1].site.line < number - 1
            lines.append(Line(Site(file, number, min(sites).function), Markup(html), is_apart))
    return lines
