"""Make nbval run each cell twice, as a student may: `python -m tests.support.run_twice FOLDER`.

The first run is headless, so checks and pictures are paid for only once.
"""

import json
import sys
from pathlib import Path

FIRST_RUN = """\
with __import__("course_utils.headless").headless.headless():
    get_ipython().run_cell({source!r}).raise_error()"""


def with_first_runs(cells):
    for cell in cells:
        if cell["cell_type"] == "code":
            source = FIRST_RUN.format(source="".join(cell["source"]))
            yield cell | {"id": f"first-{cell['id']}", "metadata": {}, "source": source}
        yield cell


if __name__ == "__main__":
    for path in Path(sys.argv[1]).glob("*.ipynb"):
        notebook = json.loads(path.read_bytes())
        path.write_text(json.dumps(notebook | {"cells": list(with_first_runs(notebook["cells"]))}))
