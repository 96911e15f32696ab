"""Make nbval run each cell twice, as a student may: `python -m tests.support.run_twice FOLDER`.

Only one run of a cell is not headless, so checks and pictures are paid for once. Each notebook
moves to a folder of its own, where it finds no other's work.
"""

import json
import re
import sys
from pathlib import Path

HEADLESS = """\
with __import__("course_utils.headless").headless.headless():
    get_ipython().run_cell({source!r}).raise_error()"""
# Headless, it loads small models in place of the real ones. So its cells are repeated on those.
WITH_REAL_MODELS = "16_capstone"
# A cell only prints what the fuzzer finds. It is test_finder.py that holds the references to it.
FUZZING = re.compile(r"(find_miscompile\(\w+), (most_programs|seconds)=\d+\)")


def headless(cell, turn):
    source = HEADLESS.format(source="".join(cell["source"]))
    return cell | {"id": f"{turn}-{cell['id']}", "metadata": {}, "source": source}


def repeated(lab, cells):
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    if lab == WITH_REAL_MODELS:
        return cells + [headless(cell, turn) for cell in code for turn in ("first", "second")]
    turns = ([headless(cell, "first"), cell] if cell in code else [cell] for cell in cells)
    return [cell for turn in turns for cell in turn]


if __name__ == "__main__":
    for path in list(Path(sys.argv[1]).glob("*.ipynb")):
        notebook = json.loads(FUZZING.sub(r"\1, most_programs=3)", path.read_text("utf-8")))
        path.write_text(json.dumps(notebook | {"cells": repeated(path.stem, notebook["cells"])}))
        (folder := path.with_suffix("")).mkdir()
        path.rename(folder / path.name)
