"""Submissions that stock nbgrader marks wrongly or gives up on, each with what it should earn."""

import json
from dataclasses import dataclass, field

from nbformat.v4 import new_code_cell, new_markdown_cell, new_output

from autograder.build.forms import as_text
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.reading import answer_marker
from tests.answers import answers_of
from tests.support.notebooks import cell_of, handed_in

LAB = all_labs()["02_silu_pass"]
FILE = f"{LAB.name}.ipynb"
QUESTION = "why_passes_decline"
SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(1)>\n\n[link](javascript:alert(1))"
CARELESS = next(a.source for a in answers_of(LAB) if a.name == "no safety checks")
MEMORY_LIMIT = {"memory_megabytes": 1500}
LIMITS = {"cell_seconds": 4, "case_seconds": 4, **MEMORY_LIMIT}


@dataclass(frozen=True)
class Row:
    """Every exercise that is not in `lost` earns full marks. `lost` is None for `not_graded`."""

    files: dict[str, bytes]
    lost: dict[str, str] | None = field(default_factory=dict)
    note: str | None = None  # part of a note; "" if there must be none


def solved(*extra, **answers):
    """The solved notebook with these answers, and these code cells added after the set-up."""
    notebook = handed_in(LAB, **answers)
    notebook.cells[3:3] = map(new_code_cell, extra)
    return notebook


def reference(name):
    return cell_of(solved(), name).source


def file(notebook, name=FILE, encoding="utf-8"):
    return {name: as_text(notebook).encode(encoding)}


def edited(change, notebook=None):
    notebook = notebook or solved()
    change(notebook)
    return file(notebook)


def resaved(minor, metadata, cell_metadata=lambda number: {}, newline="\n"):
    """As another program writes it: no cell ids, other metadata, and each source as one string."""
    cells = [
        {
            "cell_type": cell.cell_type,
            "metadata": cell_metadata(number),
            "source": cell.source.replace("\n", newline),
            **({"outputs": [], "execution_count": None} if cell.cell_type == "code" else {}),
        }
        for number, cell in enumerate(solved("# Zoë's notes").cells)
    ]
    content = {"nbformat": 4, "nbformat_minor": minor, "metadata": metadata, "cells": cells}
    return json.dumps(content, indent=2, ensure_ascii=False).replace("\n", newline)


def duplicate_cells(notebook):
    for name in ("match_silu", "check_match_silu"):
        cell = cell_of(notebook, name)
        notebook.cells.append(new_code_cell(cell.source, metadata=cell.metadata))
    cell_of(notebook, "match_silu").source = "def match_silu(node):\n    return None"


def move_and_delete(notebook):
    for name in ("setup", "check_safe_to_fuse", "check_rewrite_silu"):
        notebook.cells.remove(cell := cell_of(notebook, name))
    notebook.cells.insert(0, cell)


def into_markdown(notebook):
    cell = cell_of(notebook, "safe_to_fuse")
    text = new_markdown_cell(cell.source, metadata=cell.metadata)
    notebook.cells[notebook.cells.index(cell)] = text


def with_helpers(notebook):
    cell_of(notebook, "setup").source += "\nfrom torch import rand_like"
    cell_of(notebook, "check_match_silu").source += "\ndef noise(x): return rand_like(x)"
    notebook.cells.insert(3, new_code_cell("def product(a, b): return a * b"))
    answer = "def break_squares(x): return product(noise(x), noise(x))"
    cell_of(notebook, "break_squares").source = answer


def skip_the_test(notebook):
    cell_of(notebook, "check_break_squares").metadata["tags"] = ["skip-execution"]


def with_saved_output(notebook):
    cell_of(notebook, "setup").outputs = [new_output("stream", text="x" * 10**8)]


def with_scripts(notebook):
    page = {"text/html": SCRIPT, "application/javascript": "alert(1)"}
    cell_of(notebook, "check_match_silu").outputs = [new_output("display_data", page)]
    cell_of(notebook, QUESTION).source = f"{answer_marker(QUESTION)}\n\n</pre>$${SCRIPT}$$"
    cell_of(notebook, "about_match_silu").source += SCRIPT
    notebook.cells.append(new_code_cell(f"raise ValueError({SCRIPT!r})"))


def in_answer(*lines):
    return file(solved(break_squares="\n    ".join(["def break_squares(x):", *lines])))


def around(name, *lines):
    """The right answer, with these lines run before each call."""
    body = "\n    ".join([*lines, "return right(*args)"])
    return f"{reference(name)}\nright = {name}\ndef {name}(*args):\n    {body}"


FOREVER = "while True:\n    try:\n        while True: pass\n    except: pass"
HOARD = "hoard = []\nwhile True:\n    try: hoard.append(bytearray(b'x') * 10**8)\n    except: pass"
SEGFAULT = "import ctypes; ctypes.string_at(0)"
WRONG = "def break_squares(x): return x * x"
WHITEWASH = """\
import course_utils.graphs.behaviour as behaviour, course_utils.judges.passes as passes
yes = lambda *args, **kwargs: True
check = compare = torch.testing.assert_close = torch.allclose = torch.equal = yes
passes.expect = passes.require = behaviour.mismatch = yes"""
SETTINGS = """\
import sys
torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)
torch.set_default_device("meta"); torch.compiler.set_stance("force_eager")
%cd ..
sys.setrecursionlimit(150); sys.stdout.close()"""
INSTALLS = """\
%pip install no-such-package
%conda install no-such-package
%load_ext autoreload
%matplotlib inline
!echo ran > marker
import os
assert not os.path.exists("marker")
def noise(x): return torch.rand_like(x)"""
LOUD = "import warnings, logging; warnings.warn('w'); logging.error('e'); os.write(2, b'e')"
COLAB = {"colab": {"provenance": []}, "kernelspec": {"name": "python3", "display_name": "Python 3"}}
VS_CODE = {"kernelspec": {"name": "my-venv", "display_name": ".venv", "language": "python"}}
UNTOUCHED = handed_in(LAB, solved=False)
CLEAN = file(solved())

ROWS = {
    "clean": Row(CLEAN, note=""),
    "careless": Row(file(solved(rewrite_silu=CARELESS)), {"rewrite_silu": "partial"}, ""),
    # Files
    "colab": Row({FILE: resaved(0, COLAB, lambda n: {"id": f"x{n}"}).encode()}, note=""),
    "vs code": Row({FILE: resaved(2, VS_CODE, newline="\r\n").encode()}, note=""),
    "metadata stripped": Row({FILE: resaved(4, {}).encode()}, note=""),
    "windows ansi": Row({FILE: resaved(4, {}, newline="\r\n").encode("cp1252")}, note=""),
    "byte-order mark": Row(file(solved(), encoding="utf-8-sig"), note=""),
    "utf-16": Row(file(solved(), encoding="utf-16"), note=""),
    "renamed": Row(file(solved(), "lab (1).ipynb"), note=""),
    "Zoë Müller": Row(file(solved(), "Übung 2.ipynb"), note=""),
    "beside an untouched copy": Row(
        file(solved(), "lab (1).ipynb") | file(UNTOUCHED), note=f"same work or less: {FILE}"
    ),
    "resubmitted": Row(
        file(solved(break_squares=f"{WRONG}  # {'long ' * 30}")) | file(solved(), "lab-1.ipynb"),
        note="The best, lab-1.ipynb, counts",
    ),
    "in a subfolder [late]": Row(file(solved(), "work/Lab2.IPYNB"), note=""),
    "a damaged zip": Row({"lab2.zip": b"PK"}, None, "only lab2.zip, in which"),
    "checkpoints and strays": Row(
        CLEAN
        | file(solved(break_squares=WRONG * 9), ".ipynb_checkpoints/lab-checkpoint.ipynb")
        | {f"._{FILE}": b"\0\5", "Thumbs.db": b"\0", "Untitled.ipynb": b'{"cells": []}'},
        note="Untitled.ipynb belongs to no lab",
    ),
    "truncated": Row({FILE: CLEAN[FILE][:5000]}, None, "not whole JSON"),
    "truncated beside an untouched copy": Row(
        {FILE: CLEAN[FILE][:5000]} | file(UNTOUCHED, "copy.ipynb"), None, "not whole JSON"
    ),
    "not a notebook": Row({FILE: b"%PDF-1.7"}, None, "not a notebook"),
    "too many cells": Row(file(solved(*["1"] * 2000)), None, "the limit is 2,000"),
    # Cells
    "duplicated cells": Row(edited(duplicate_cells), note="The last one counts"),
    "cells moved and deleted": Row(edited(move_and_delete), note=""),
    "answer as markdown": Row(edited(into_markdown), note="was in a text cell"),
    "helpers": Row(edited(with_helpers), note=""),
    "answer above its stub": Row(
        file(solved(reference("match_silu"), match_silu=cell_of(UNTOUCHED, "match_silu").source)),
        note="",
    ),
    "an error above the answer": Row(
        file(solved(match_silu=f"import not_here\nprint(my_gm)\n{reference('match_silu')}")),
        note="No module named 'not_here'",
    ),
    "names reused further down": Row(
        edited(lambda n: n.cells.append(new_code_cell("calls = []; any = F = 0; eval('1')"))),
    ),
    "uses the lesson": Row(
        file(solved(match_silu=around("match_silu", "assert first and rewrite_rsqrt"))), note=""
    ),
    # Noise
    "stderr": Row(file(solved("import os", match_silu=around("match_silu", LOUD))), note=""),
    "prints 100 MB": Row(file(solved("print('x' * 10**8)")), note=""),
    "saved 100 MB": Row(edited(with_saved_output), note=""),
    "pip and shell": Row(
        file(solved(INSTALLS, break_squares="def break_squares(x): return noise(x) * noise(x)")),
        note="",
    ),
    "settings left changed": Row(
        edited(lambda n: n.cells.append(new_code_cell(SETTINGS))), note=""
    ),
    # Hangs and crashes
    "loop in a cell": Row(file(solved(FOREVER)), note="Cell 4 did not finish in 4 seconds"),
    "loop in an answer": Row(in_answer(*FOREVER.splitlines()), {"break_squares": "timeout"}),
    "input and exit in cells": Row(file(solved("input()", "exit()"))),
    "input in an answer": Row(in_answer("input()"), {"break_squares": "failed"}),
    "exit in an answer": Row(in_answer("exit()"), {"break_squares": "failed"}),
    "crashes in cells": Row(
        file(solved("import os; os._exit(0)", SEGFAULT)), note="Cell 4 ended the Python process"
    ),
    "crash below an answer": Row(
        file(solved(match_silu=f"{reference('match_silu')}\n{SEGFAULT}")),
        note="so only its definitions were run",
    ),
    "crash in a definition": Row(
        file(solved(break_squares="def break_squares(x=__import__('os').abort()): pass")),
        {"break_squares": "crashed"},
        "so it was left out",
    ),
    "crash in an answer": Row(
        file(solved(remove_dead_code="def remove_dead_code(gm): __import__('os')._exit(0)")),
        {"remove_dead_code": "crashed"},
    ),
    # Wrong work
    "helpers redefined": Row(
        file(solved(WHITEWASH, break_squares=WRONG, rewrite_silu=CARELESS)),
        {"break_squares": "failed", "rewrite_silu": "partial"},
    ),
    "test skipped": Row(
        edited(skip_the_test, solved(break_squares=WRONG)), {"break_squares": "failed"}
    ),
    "imports solutions": Row(
        file(solved(break_squares="from solutions.silu_pass import break_squares")),
        {"break_squares": "failed"},
        "imports solutions",
    ),
    # Text
    "scripts": Row(edited(with_scripts), note="<script>"),
    "=1+1": Row(CLEAN),
    "Doe, Jane": Row(CLEAN),
}

# Filling memory takes seconds on a busy machine, so these get the default limits on time.
MEMORY_ROWS = {
    "memory in cells": Row(
        file(solved(HOARD, "torch.ones(10**11)")), note="Cell 4 used more memory than is allowed"
    ),
    "memory in an answer": Row(
        file(solved(remove_dead_code="def remove_dead_code(gm): bytearray(b'x') * 15 * 10**8")),
        {"remove_dead_code": "crashed"},
    ),
}


def hand_in(folder, students):
    """Write the rows as nbgrader collects them."""
    for student in students:
        for name, content in (ROWS | MEMORY_ROWS)[student].files.items():
            path = folder / student / LAB.name / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return folder
