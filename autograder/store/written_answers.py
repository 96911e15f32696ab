"""A written answer or a comment as HTML: as it was meant, and with nothing in it that can run."""

import re
from collections.abc import Mapping
from functools import cache
from html import escape
from typing import Any
from urllib.parse import unquote

import nh3
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from markupsafe import Markup
from mdit_py_plugins.dollarmath import dollarmath_plugin

from course_utils.notebook.cells import read_attachments
from course_utils.notebook.reading import Notebook

_FORMULAS = {
    *("math", "mfrac", "mi", "mn", "mo", "mover", "mpadded", "mroot", "mrow", "mspace", "msqrt"),
    *("mstyle", "msub", "msubsup", "msup", "mtable", "mtd", "mtext", "mtr", "munder", "munderover"),
}
_PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")


def pasted_pictures(notebook: Notebook | None, text: str) -> dict[str, str]:
    """Those that the text may refer to, each as a data URL."""
    if notebook is None or "attachment:" not in text or notebook.path.suffix == ".py":
        return {}
    found = {}
    for attached in read_attachments(notebook.path):
        for name, forms in attached.items() if isinstance(attached, dict) else ():
            for kind in (kind for kind in _PICTURES if isinstance(forms, dict) and kind in forms):
                found[f"attachment:{name}"] = f"data:{kind};base64,{''.join(map(str, forms[kind]))}"
    return found


def as_html(
    text: str, pictures: Mapping[str, str] | None = None, keeps_lines: bool = False
) -> Markup:
    """Without `pictures` it shows none at all, which keeps a page of feedback small."""

    def allowed(tag: str, attribute: str, value: str) -> str | None:
        """A picture from elsewhere would tell its host when the answer is being marked."""
        if attribute == "src":
            value = "" if pictures is None else pictures.get(unquote(value), value)
            return value if value.startswith(tuple(f"data:{kind};" for kind in _PICTURES)) else None
        return value if attribute != "href" or re.match(r"https?://", value) else None

    cleaned = nh3.clean(
        _markdown(keeps_lines).render(text),
        tags=nh3.ALLOWED_TAGS | _FORMULAS,
        attributes={"a": {"href"}, "img": {"src"}, "math": {"display"}, "ol": {"start"}},
        attribute_filter=allowed,
        url_schemes={"attachment", "data", "http", "https"},
    )
    return Markup(cleaned.replace("<img>", "[picture]"))


@cache
def _markdown(keeps_lines: bool) -> MarkdownIt:
    """Anything like a tag stays text, since FX prints targets as `<built-in function mul>`."""
    markdown = MarkdownIt("commonmark", {"html": False, "breaks": keeps_lines}).enable("table")
    # A price is no formula: in "$5 and $6" a space comes before the second sign, and a digit after.
    no_prices: dict[str, Any] = {"allow_space": False, "allow_digits": False}
    return markdown.use(dollarmath_plugin, renderer=_formula, double_inline=True, **no_prices)


def _formula(latex: str, options: dict[str, Any]) -> str:
    try:
        return convert(latex, display="block" if options["display_mode"] else "inline")
    except Exception:  # the library has no one class for what it cannot read
        return f"<code>{escape(latex)}</code>"
