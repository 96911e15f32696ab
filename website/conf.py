"""Sphinx's settings for the site. It loads nothing from any other host."""

from typing import Any

from docutils.nodes import SkipNode
from latex2mathml.converter import convert

project = html_title = "Inside torch.compile"
extensions = ["myst_nb"]
exclude_patterns = ["extra"]

myst_enable_extensions = ["dollarmath"]
myst_dmath_double_inline = True
myst_heading_anchors = 4
nb_execution_mode = "off"
nb_merge_streams = True
nb_render_markdown_format = "myst"
# A lesson's first exercise may come before its first section. Pygments does not know Triton's IR.
suppress_warnings = ["myst.header", "misc.highlighting_failure"]

html_theme = "furo"
html_math_renderer = "mathml"
html_static_path = ["static"]
html_css_files = ["course.css"]
html_copy_source = html_show_copyright = False


def setup(app: Any) -> None:
    def writer(display: str) -> Any:
        def write(translator: Any, node: Any) -> None:
            formula = convert(node.astext(), display=display)
            translator.body.append(f'<span class="formula {display}">{formula}</span>')
            raise SkipNode

        return write, None

    app.add_html_math_renderer("mathml", writer("inline"), writer("block"))
