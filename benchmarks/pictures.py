"""Take the README's pictures from the solved labs: `python -m benchmarks.pictures`."""

import base64
from pathlib import Path

from nbclient import NotebookClient

from autograder.build.forms import solved_notebook
from course_utils.harness.catalogue import all_labs

FOLDER = Path("docs/images")
# Each file is the first picture of the lab's cell that has this text in it.
PICTURES = {
    "conv_bn.svg": ("03_conv_bn", "show_rewrite(before, gm"),
    "saved_bytes.png": ("05_custom_ops", "Bytes saved for backward"),
    "attention_memory.png": ("06_tiled_attention", "Memory of attention"),
}


def main() -> None:
    for name, (lab, text) in PICTURES.items():
        notebook = NotebookClient(solved_notebook(all_labs()[lab]), timeout=600).execute()
        cell = next(cell for cell in notebook.cells if text in cell.source)
        kind = "image/png" if name.endswith(".png") else "image/svg+xml"
        picture = next(o.data[kind] for o in cell.outputs if kind in o.get("data", {}))
        content = base64.b64decode(picture) if kind == "image/png" else picture.encode()
        (FOLDER / name).write_bytes(content)
        print(FOLDER / name)


if __name__ == "__main__":
    main()
