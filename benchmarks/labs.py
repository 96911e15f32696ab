"""How long each `check` and each solved lab takes: `python -m benchmarks.labs`."""

import statistics
import sys
import time
from datetime import datetime

from nbclient import NotebookClient
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from autograder.build.forms import check_cell_id, solved_notebook, solved_work_folder
from course_utils.harness.catalogue import all_labs, lab_named

PEAK_MEMORY = "import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
BYTES_PER_UNIT = 1 if sys.platform == "darwin" else 1024


def seconds_in(cell: NotebookNode) -> float:
    stamps = cell.metadata.execution
    start, end = (datetime.fromisoformat(stamps[f"iopub.status.{s}"]) for s in ("busy", "idle"))
    return (end - start).total_seconds()


def main() -> None:
    checks: dict[str, float] = {}
    for lab in list(map(lab_named, sys.argv[1:])) or all_labs().values():
        notebook = solved_notebook(lab)
        notebook.cells.append(new_code_cell(PEAK_MEMORY))
        with solved_work_folder() as folder:
            start = time.perf_counter()
            NotebookClient(notebook, timeout=600).execute(cwd=folder)
        elapsed = time.perf_counter() - start
        peak = int(notebook.cells[-1].outputs[0].text) * BYTES_PER_UNIT
        print(f"{lab.name:22} {elapsed:5.1f} s  {peak / 1e9:4.2f} GB")
        cells = {cell.id: cell for cell in notebook.cells}
        checks |= {name: seconds_in(cells[check_cell_id(name)]) for name in lab.exercises}
    slowest = max(checks, key=lambda name: checks[name])
    print(f"check: median {statistics.median(checks.values()):.2f} s of {len(checks)} exercises")
    print(f"check: worst {checks[slowest]:.2f} s ({slowest})")


if __name__ == "__main__":
    main()
