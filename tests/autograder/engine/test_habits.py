"""Ways of working, and of handing in, that cost a right answer no mark."""

import json
import re
from html.parser import HTMLParser
from unittest.mock import patch

import nbformat
import pytest
from nbconvert import HTMLExporter, PythonExporter
from nbformat.v4 import new_code_cell

from autograder.engine.grader import Grader
from autograder.store.written_answers import as_html
from course_utils.notebook.notes import NoteKind
from course_utils.notebook.reading import UNANSWERED, answer_marker, read_notebook
from course_utils.requirements import Requirement
from course_utils.sandbox.supervisor import Run
from tests.support.commands import run
from tests.support.courses import entries, grade, new_course, page
from tests.support.downloads import zipped
from tests.support.hard_submissions import FILE, LAB, QUESTION, SCRIPT, UNTOUCHED, around
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, cell_of, handed_in, save
from tests.support.stub_engine import stub_engine, worth

STUB = cell_of(UNTOUCHED, "match_silu").source
MARKER = answer_marker(QUESTION)


def working(above=(), below=(), **answers):
    notebook = answers_only(LAB, **answers)
    notebook.cells[1:1] = map(new_code_cell, above)
    notebook.cells += map(new_code_cell, below)
    return notebook


def using(condition):
    return {"rewrite_silu": around("rewrite_silu", f"assert {condition}")}


HABITS = {
    "torch's options": working(
        below=[
            "torch.backends.fp32_precision = 'tf32'; torch.backends.mkldnn.fp32_precision = 'bf16'",
            "torch.backends.mkldnn.enabled = False; torch.set_default_dtype(torch.float64)",
            "import torch.fx.experimental._config as c; c.use_duck_shape = False",
            "torch.compiler.set_stance('force_eager'); torch.set_default_device('meta')",
        ]
    ),
    "a result under the answer's name": working(
        below=["match_silu = match_silu(0)", "break_squares = 1"]
    ),
    "a reset": working(below=["%reset -f"]),
    "deleting answers": working(below=["del match_silu, F", "globals().clear()"]),
    "a name used again": working(["step = 1"], ["for step in range(3): 0"], **using("step == 1")),
    "a count that the answer keeps": working(
        ["seen = 0"],
        ["seen = None"],
        rewrite_silu=around("rewrite_silu", "global seen", "seen += 1"),
    ),
    "a constant below a failing line": working(
        ["torch.ones(1).cuda()\nopen('mine.pt')\nKINDS = set([1])"], **using("KINDS")
    ),
    "a constant in a later cell": working(
        ["TWICE = 2 * LATE", "def helper(n=TWICE): return n"],
        ["LATE = 1"],
        **using("helper() == 2"),
    ),
    "a helper that is corrected further down": working(
        ["def helper(): return 0"], ["def helper(): return 1"], **using("helper()")
    ),
    "edited stubs below": working(
        below=[STUB.replace("# YOUR CODE HERE", "print(node)"), "def safe_to_fuse(*args):\n    ..."]
    ),
    "a look at what a forbidden function does": working(
        remove_dead_code=around(
            "remove_dead_code",
            "import copy; graph = copy.deepcopy(args[0].graph)",
            "print(graph.eliminate_dead_code(), len(graph.nodes))",
        )
    ),
    "debugging left in": working(
        rewrite_silu=around(
            "rewrite_silu",
            *("args[0].graph.print_tabular()", "import pdb; pdb.set_trace()"),
            *("breakpoint()", "input('Go on?')"),
        )
    ),
}


@pytest.mark.slow
@pytest.mark.xdist_group("habits")
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_costs_nothing(habit, grader, tmp_path):
    result = grader.grade("s", read_notebook(save(HABITS[habit], tmp_path / FILE)))
    assert result.score == LAB.points, list(map(str, result.notes))
    assert NoteKind.TAMPERING not in [note.kind for note in result.notes]
    assert "return None" in result.exercises["match_silu"].code


def as_script(notebook, exporter):
    if exporter == "jupyter":
        return PythonExporter().from_notebook_node(notebook)[0]
    if exporter == "colab":
        parts = [c.source if c.cell_type == "code" else f'"""{c.source}"""' for c in notebook.cells]
    else:
        parts = [
            f"# %%\n{c.source}"
            if c.cell_type == "code"
            else "# %% [markdown]\n" + re.sub("(?m)^", "# ", c.source)
            for c in notebook.cells
        ]
    return "\n\n".join(parts) + "\n"


@pytest.mark.slow
@pytest.mark.xdist_group("habits")
def test_a_zip_or_a_script_is_graded_as_the_notebook_would_be(tmp_path):
    notebook, folder = handed_in(LAB, **{QUESTION: f"{MARKER}\n\nBecause."}), tmp_path / "in"
    folder.mkdir()
    for user, exporter in enumerate(["jupyter", "colab", "vs code"], start=1):
        (folder / f"a_{user}_9{user}_lab.py").write_text(
            as_script(notebook, exporter), newline="\r\n"
        )
    zipped(folder / "a_4_94_lab.zip", {"lab/work.ipynb": notebook, "lab/notes.py": "x = 1"})
    grade(folder, course := new_course(tmp_path / "course"))
    assert [entry["score"] for entry in entries(course).values()] == [LAB.points] * 4
    assert all("<p>Because.</p>" in page(course, student) for student, _ in entries(course))
    assert "4 unchanged." in grade(folder, course).stdout


@pytest.mark.slow
def test_check_warns_of_a_value_that_is_set_again_below(tmp_path):
    path = save(working(["LIMIT = 1"], ["LIMIT = 2"], **using("LIMIT")), tmp_path / FILE)
    assert (
        "rewrite_silu uses `LIMIT`, which cell 14 sets again"
        in run("compile-course", "check", path).stdout
    )


def test_staff_are_told_once_what_a_torch_without_onednn_leaves_out(workers, grader):
    warnings = []
    lacking = Grader(grader.trial, workers, warnings.append)
    is_met = property(lambda need: need is not Requirement.ONEDNN)
    with (
        patch.object(Requirement, "is_met", is_met),
        patch("autograder.engine.grader.run_notebook") as run,
    ):
        run.return_value = Run(LAB, outcomes={})
        (
            lacking.reference("16_capstone"),
            lacking.reference("16_capstone"),
            lacking.reference(LAB.name),
        )
    assert len(warnings) == 1 and mentions(warnings[0], "16_capstone", "oneDNN")


@pytest.mark.parametrize(
    "source", ["It's so, I think.", "# It's so, I think.", '"""It\'s so, I think."""']
)
def test_a_written_answer_may_be_in_a_code_cell(source, tmp_path):
    below, inside = (answers_only(LAB, **{QUESTION: f"{MARKER}\n\n{UNANSWERED}"}) for _ in range(2))
    below.cells += [new_code_cell(source), new_code_cell("x = 1  # scratch")]
    inside.cells[-1] = new_code_cell(f"# {MARKER}\n{source}")
    for notebook in (below, inside):
        found = read_notebook(save(notebook, tmp_path / FILE))
        assert found.written_answer(QUESTION) == "It's so, I think."


def test_a_marker_sees_pictures_markdown_and_formulas_and_every_cell_that_ran(tmp_path):
    content = json.loads(
        worth(20, written="**Bold**, $x_1^2$\n\n- ![a plot](attachment:my%20plot.png)")
    )
    content["cells"][1]["attachments"] = {"my plot.png": {"image/png": "AAAA"}}
    content["cells"].insert(0, {"cell_type": "code", "source": f"# {MARKER}\nsneaky = 1"})
    (tmp_path / FILE).write_text(json.dumps(content))
    course = new_course(tmp_path / "course")
    with stub_engine():
        grade(tmp_path / FILE, course, "--student", "s")
    marked = nbformat.read(course.notebook("autograded", LAB.name, "s"), as_version=4)
    shown = HTMLExporter(template_name="basic").from_notebook_node(marked)[0]
    for part in (
        "<strong>Bold</strong>",
        "<msubsup>",
        'src="data:image/png;base64,AAAA"',
        "sneaky",
    ):
        assert part in shown


@pytest.mark.parametrize(
    "text",
    [
        SCRIPT,
        r"$\href{javascript:alert(1)}{x}$ $\text{<script>alert(1)</script>}$ $\frac{$",
        "![x](http://127.0.0.1/seen.png) ![y](data:image/svg+xml;base64,AAAA)",
        "<a href='data:text/html,x'>x</a>",
        "<svg onload=alert(1)><style>*{}</style><iframe src=x></iframe><p style='position:fixed'>",
    ],
)
def test_nothing_in_a_written_answer_can_run_or_fetch(text):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(as_html(text, pictures={}))
    assert tags and not {"script", "svg", "style", "iframe"} & {tag for tag, _ in tags}
    assert {name for _, attributes in tags for name in attributes} <= {"display", "rel"}


def test_two_prices_are_no_formula():
    shown = as_html("It costs $5 and $6, or $n^2$ in all.")
    assert "$5 and $6, or" in shown and shown.count("<math") == 1
