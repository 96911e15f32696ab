"""Take the README's pictures from the solved labs: `python -m benchmarks.pictures`."""

import base64
from pathlib import Path

import torch
from nbclient import NotebookClient
from playwright.sync_api import sync_playwright

from autograder.build.forms import solved_notebook
from course_utils import explain
from course_utils.harness.catalogue import all_labs
from course_utils.models import TinyTransformer
from solutions import CompilerBackend
from tests.support.browser import find_chromium

FOLDER = Path("docs/images")
# Each file is the first picture of the lab's cell that has this text in it.
PICTURES = {
    "conv_bn.svg": ("03_conv_bn", "show_rewrite(before, gm"),
    "saved_bytes.png": ("05_custom_ops", "Bytes saved for backward"),
    "attention_memory.png": ("06_tiled_attention", "Memory of attention"),
}


def picture_of_explain(path: Path) -> None:
    torch.manual_seed(0)
    tokens = torch.randint(256, (4, 256))
    page = explain(TinyTransformer(width=256), tokens, backend=CompilerBackend())
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=find_chromium()).new_page()
        tab.set_viewport_size({"width": 1200, "height": 900})
        tab.set_content(page.html)
        tab.screenshot(path=path)
    print(path)


def main() -> None:
    for name, (lab, text) in PICTURES.items():
        notebook = NotebookClient(solved_notebook(all_labs()[lab]), timeout=600).execute()
        cell = next(cell for cell in notebook.cells if text in cell.source)
        kind = "image/png" if name.endswith(".png") else "image/svg+xml"
        picture = next(o.data[kind] for o in cell.outputs if kind in o.get("data", {}))
        content = base64.b64decode(picture) if kind == "image/png" else picture.encode()
        (FOLDER / name).write_bytes(content)
        print(FOLDER / name)
    picture_of_explain(FOLDER / "explain.png")


if __name__ == "__main__":
    main()
