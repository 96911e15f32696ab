"""Each message that a stuck student gets names the real cause. These run in a real kernel."""

import re
import time

import pytest
from jupyter_client.manager import start_new_kernel

from course_utils.files import PACKAGE
from course_utils.harness.catalogue import lab_named, lab_of, with_the_start
from course_utils.notebook.references import code_reference, reasons_for
from course_utils.tutor.answers import forgotten_return
from course_utils.tutor.session import Session
from tests.answers import namespace_with
from tests.support.messages import mentions
from tests.support.notebooks import handed_in

in_a_kernel = pytest.mark.slow


class Student:
    """Runs the cells of a solved lab, and reads what they show."""

    def __init__(self, lab, client, manager):
        self.cells = [cell for cell in handed_in(lab).cells if cell.cell_type == "code"]
        self._client, self._manager = client, manager

    def run(self, source, interrupt_at=None, after_seconds=0):
        shown = []

        def read(message):
            content = message["content"]
            data = content.get("data", {})
            shown.append(content.get("text") or "\n".join(content.get("traceback", [])))
            is_picture = any(kind.startswith("image/") for kind in data)
            shown.append("[picture]" if is_picture else data.get("text/plain", ""))
            if interrupt_at and interrupt_at in content.get("text", ""):
                time.sleep(after_seconds)
                self._manager.interrupt_kernel()

        self._client.execute_interactive(source, output_hook=read, stop_on_error=False, timeout=300)
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(filter(None, shown)))

    def cell(self, words):
        return next(cell.source for cell in self.cells if words in cell.source)

    def run_answers(self):
        for cell in self.cells:
            if cell.id == "setup" or cell.metadata.get("nbgrader", {}).get("solution"):
                self.run(cell.source)


@pytest.fixture
def student(request, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONSTARTUP", str(PACKAGE / "tutor" / "kernel_start.py"))
    manager, client = start_new_kernel(cwd=str(tmp_path))
    yield Student(
        next(lab for lab in with_the_start() if lab.name.startswith(request.param)), client, manager
    )
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def of_lab(number):
    return pytest.mark.parametrize("student", [lab_named(number).name], indirect=True)


@in_a_kernel
@of_lab("05")
def test_restarting_skipping_and_running_again(student):
    draw, register = student.cell("Bytes saved for backward"), student.cell("PARTS =")
    assert mentions(student.run(draw), "`needs`", "set-up")
    student.run_answers()
    said = student.run(draw)
    assert mentions(said, "`PARTS`", "not defined", "`PARTS = ")
    assert '(under "Putting it together")' in said
    student.run(register)
    said = student.run(draw)
    assert mentions(said, "Run", "`def composite(x, bias):`") and "check" not in said
    student.run(student.cell("def composite"))
    student.run(student.cell("def fused_bias_gelu"))
    said = student.run(draw)
    assert "[picture]" in said and "66,560" in said and "Error" not in said

    # As it was released, this cell counted on the registration in an earlier one.
    student.run(student.cell("def fused_bias_gelu"))
    said = student.run(draw.replace("    register_parts()\n", ""))
    assert mentions(said, "`fused_bias_gelu`", "anew", "`PARTS")
    assert "[picture]" not in said

    student.run(register)
    student.run("def saved_bytes(fn, *inputs):\n    return 0")
    student.run(register)
    assert 'Make check("saved_bytes") pass' in student.run(draw)


@in_a_kernel
@pytest.mark.parametrize(
    ("student", "name"), [("06", "heads"), ("04", "model"), ("10", "PASSES")], indirect=["student"]
)
def test_a_skipped_cell_is_named_and_no_answer_is_blamed(student, name):
    student.run_answers()
    uses = re.compile(rf"^with needs.*\b{name}\b", re.MULTILINE | re.DOTALL)
    cells = (
        c.source for c in student.cells if not re.search(rf"^{name}\b", c.source, re.MULTILINE)
    )
    said = student.run(next(filter(uses.search, cells)))
    assert mentions(said, "not defined", "Run the cell") and "check(" not in said


@in_a_kernel
@of_lab("02")
def test_slips_around_a_check(student):
    student.run_answers()
    right = student.cell("def rewrite_silu")
    student.run(right + "\n    (")
    said = student.run('check("rewrite_silu")')
    assert mentions(said.splitlines()[0], "older", "rewrite_silu")
    student.run(right)
    student.run(student.cell("def match_silu") + "\n    (")
    assert mentions(student.run('check("rewrite_silu")'), "older", "match_silu")
    student.run(student.cell("def match_silu"))
    assert student.run('check("match_silu")') == "match_silu: all 8 cases pass"

    student.run("def match_silu(node):\n    return 0")
    first, second = (student.run('check("match_silu")') for _ in range(2))
    assert second.startswith("Nothing") and second.endswith(first)
    student.run(student.cell("def match_silu"))

    student.run("open('mine.py', 'w').write('x = 1'); import sys; sys.dont_write_bytecode = False")
    student.run("import mine, os, time; os.utime('mine.py', (0, time.time() + 9))")
    assert mentions(student.run('check("match_silu")'), "older", "mine.py")
    student.run("os.remove('mine.py')")

    assert mentions(said := student.run('check("rewrite_sliu")'), "rewrite_sliu", "rewrite_silu")
    assert "\n" not in said

    student.run(
        "def rewrite_silu(gm):\n    print('looping', flush=True)\n    while True: gm.graph.lint()"
    )
    for cell in ('check("rewrite_silu")', student.cell('needs("rewrite_silu")')):
        said = student.run(cell, interrupt_at="looping")
        assert "In rewrite_silu, line" in said and "Interrupted" in said
        assert len(said.splitlines()) < 10

    student.run("def rewrite_silu(gm):\n    raise NotImplementedError()")
    said = student.run("from course_utils import find_miscompile; find_miscompile(rewrite_silu)")
    assert mentions(said, "rewrite_silu", "not written") and "\n" not in said


@in_a_kernel
@pytest.mark.parametrize("student", ["00_start"], indirect=True)
def test_the_first_compilation_can_be_run_again(student):
    student.run_answers()
    for _ in range(2):
        student.run(student.cell("def my_backend"))
    assert (
        student.run("print(all(n.name[0] != 's' for n in graphs[0].graph.nodes))").strip() == "True"
    )


@in_a_kernel
@of_lab("17")
def test_slips_with_the_stance_and_in_compiled_code(student):
    def slip(name, old, new):
        right = student.cell(f"def {name}(")
        assert old in right
        student.run(right.replace(old, new))
        return f'check("{name}")'

    student.run_answers()
    student.run("x = torch.randn(3, 4)")
    stance = 'torch.compiler.set_stance("fail_on_recompile")'
    said = student.run(slip("steady_seconds", f"with {stance}:", f"if {stance}:"))
    assert "put the stance back" in said
    student.run(student.cell("def steady_seconds"))
    student.run('torch.compiler.set_stance("force_eager")')
    assert student.run('check("steady_seconds")') == "steady_seconds: all 4 cases pass"
    assert student.run('check("mend_stack")') == "mend_stack: all 3 cases pass"
    student.run('torch.compiler.set_stance("default")')

    said = student.run(slip("mend_checked_layers", "x.tanh() @ weight", "weight @ x.tanh()"))
    assert "x = weight @ x.tanh()\n" in said and "(4, 4) and (3, 4)" in said
    assert len(said.splitlines()) < 20
    said = student.run(slip("mend_stack", "gate * linear", "gate * x[torch.tensor([7])] * linear"))
    assert "linear(x).tanh()\n  IndexError" in said
    said = student.run(slip("extract_nodes", "graph.output(", "("))
    assert "return GraphModule(" in said and "no output node" in said

    said = student.run(slip("mend_warmup", "return x *", "x *"))
    assert mentions(said, "forward", "no `return`") and "About this case" not in said
    said = student.run(student.cell('needs("mend_warmup")'))
    assert mentions(said, "forward", "no `return`") and "[picture]" not in said

    # `comptime` prints while Dynamo traces, so the interrupt comes in the middle of that.
    student.run("from torch._dynamo.comptime import comptime")
    tracing = "comptime(lambda _: print('looping', flush=True))\n{0}while True: x = x + 1\n{0}"
    for name, line, indent in (("mend_warmup", "return x *", 12), ("mend_stack", "return x +", 8)):
        cell = slip(name, line, tracing.format(" " * indent) + line)
        said = student.run(cell, interrupt_at="looping", after_seconds=1)
        assert said.splitlines()[-2].strip() == "while True: x = x + 1"
    cell = slip("mend_warmup", "return x *", "while True: print(x)\n            return x *")
    said = student.run(cell, interrupt_at="not shown", after_seconds=1)
    assert len(said) < 110_000 and "while True: print(x)" in said


@pytest.mark.parametrize("name", ["break_squares", "expose_fake", "BiasGeluGradient"])
def test_a_forgotten_return_is_the_only_advice(name, capsys):
    before, _, after = code_reference(lab_of(name).module, name).source.rpartition(" return ")
    namespace_with(
        lab_of(name), f"{before} {after}", f"import course_utils as c; c.check({name!r})"
    )
    said = capsys.readouterr().out
    assert "no `return`" in said and "About this case" not in said


@pytest.mark.parametrize(
    ("name", "source", "blamed"),
    [
        ("mend_warmup", "def tick(m): m.n += 1\nm.register_forward_hook(lambda m: tick(m))", ""),
        ("BiasGeluGradient", "def setup_context(ctx): ctx.needs_input_grad", ""),
        ("mend_early_exit", "def skip(x): x.clone()\ny = torch.cond(c, skip, f, (x,))", "skip"),
    ],
)
def test_only_a_function_whose_result_is_wanted_needs_a_return(name, source, blamed):
    assert forgotten_return(lab_of(name), name, source).partition(" ")[0] == blamed


@pytest.mark.parametrize("lab", with_the_start(), ids=lambda lab: lab.name)
def test_each_reference_has_its_reasons_and_its_returns(lab):
    for name in lab.exercises:
        assert 25 < len(reasons_for(lab.module, name).split()) < 120, name
        assert not forgotten_return(lab, name, code_reference(lab.module, name).source)


def test_solution_shows_the_answer_and_leaves_the_students_own(monkeypatch):
    shown = []
    monkeypatch.setattr("course_utils.tutor.solution.display", lambda page: shown.append(page.data))
    asks = "from course_utils import solution; solution(match_silu); solution('why_passes_decline')"
    assert namespace_with(lab_named("02"), "match_silu = 7", asks)["match_silu"] == 7
    assert code_reference("silu_pass", "match_silu").source in shown[0]
    assert reasons_for("silu_pass", "match_silu") in shown[0] and "A marker looks for" in shown[1]


def test_a_name_that_its_cell_no_longer_defines_is_known_to_be_old():
    session, names = Session(), {}
    for cell, name in (("one", "f"), ("one", "g"), ("two", "g"), ("one", "h")):
        session.begin(source := f"def {name}(): pass", cell, names)
        exec(source, names)
        session.end(source, None, names)
    assert session.not_redefined == {"f": "no longer defines that name"}


@pytest.mark.parametrize(
    ("slip", "words"),
    [("gm.forward(*inputs)", "run has no `return`"), ("return gm(inputs)", "FAILED")],
)
def test_a_slip_in_a_backend_s_wrapper_gets_a_short_message(slip, words, capsys):
    source = code_reference("dynamo_capture", "RecordingBackend").source
    changed = re.sub(r"return gm(\.forward)?\(\*\w+\)", slip, source)
    namespace_with(lab_named("01"), changed, "import course_utils as c; c.check(RecordingBackend)")
    said = capsys.readouterr()
    assert words in said.out and said.err == ""
