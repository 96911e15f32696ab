"""A lesson's pictures on the site: each has a description, and is never shrunk past reading."""

import base64
import hashlib
import re

from markupsafe import Markup
from nbformat import NotebookNode

from autograder.shipping.packages import Files

SMALLEST_SCALE = 0.9  # on a narrower screen a picture scrolls sideways
_PICTURE = Markup(
    '<div class="picture" tabindex="0"><img src="../{path}" alt="{alt}" '
    'style="width: {width}px; min-width: {least}px"></div>'
)


def take_pictures_out(page: NotebookNode) -> Files:
    """Put HTML in the place of each. Return their files, by their paths in the site."""
    files: Files = {}
    for output in (output for cell in page.cells for output in cell.get("outputs", ())):
        data = output.get("data", {})
        if svg := data.get("image/svg+xml"):
            about, content, suffix = output.metadata["image/svg+xml"], svg.encode(), "svg"
            width = int(re.findall(r'width="(\d+)pt"', svg)[0]) * 4 // 3
        elif png := data.get("image/png"):
            about, content, suffix = output.metadata["image/png"], base64.b64decode(png), "png"
            width = about["width"]
        else:
            continue
        files[path := f"pictures/{hashlib.sha256(content).hexdigest()[:16]}.{suffix}"] = content
        least = round(SMALLEST_SCALE * width)
        markup = _PICTURE.format(path=path, alt=about["alt"], width=width, least=least)
        output.data, output.metadata = {"text/html": str(markup)}, {}
    return files
