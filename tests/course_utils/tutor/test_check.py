"""What a student sees from `check` and `needs`."""

import re

import pytest
import torch
from torch.utils._python_dispatch import BaseTorchDispatchMode, is_in_torch_dispatch_mode

from course_utils import check, needs
from course_utils.checks import silu_pass
from course_utils.errors import CellError, CourseError
from course_utils.harness.catalogue import all_labs
from course_utils.harness.known_state import known_state
from course_utils.harness.labs import Judge, Lab
from course_utils.harness.outcomes import Outcome, score, status
from course_utils.harness.report import Report
from course_utils.harness.running import run_exercise
from course_utils.torch_private.state import current_stance
from tests.answers import answers_of, namespace_with
from tests.support.messages import mentions

LAB = all_labs()["02_silu_pass"]
STUB = "def {}(*args):\n    raise NotImplementedError()"


@pytest.fixture
def run(capsys):
    """Run cells on top of the references, and return what they print."""

    def run_cells(*cells):
        namespace_with(LAB, "from course_utils import check, needs", *cells)
        return capsys.readouterr().out

    return run_cells


def answer(name):
    return next(answer.source for answer in answers_of(LAB) if answer.name == name)


def test_a_pass(run):
    assert run('check("match_silu")') == "match_silu: all 8 cases pass\n"
    assert run("check(break_squares, strict=True)") == "break_squares: the case passes\n"


def test_a_stub_is_not_attempted(run):
    shown = run(STUB.format("match_silu"), 'check("match_silu")')
    assert shown.startswith("match_silu: not attempted")
    assert "FAILED" not in shown


def test_a_failure_shows_the_program_the_difference_and_a_hint(run):
    shown = run(answer("no safety checks"), 'check("rewrite_silu")')
    assert "FAILED  a write between the two halves" in shown
    assert "    s = torch.sigmoid(y)\n    y.add_(1)\n    return y * s" in shown
    assert mentions(shown, "other values", "largest difference")
    assert silu_pass.a_write_between_the_two_halves.__doc__[:30] in shown


def test_passes_that_earn_nothing_say_why(run):
    headline, *rest = run(answer("always"), 'check("safe_to_fuse")').splitlines()
    needed = re.search('must also pass one like "(.*)"', headline)[1]
    assert f"FAILED  {needed}" in rest


def test_a_general_fault_gets_no_hint_about_the_case(run):
    shown = run(answer("no recompile"), 'check("rewrite_silu")')
    assert shown.count("was not generated again") == 1
    assert "About this case" not in shown


def test_a_failure_points_to_its_first_cause(run):
    assert "Start with match_silu" in run(answer("one order"), 'check("rewrite_silu")')


def test_an_error_shows_only_the_students_frames(run):
    broken = "def match_silu(node):\n    return node.args[7]"
    shown = run(broken, 'check("match_silu")')
    assert "In match_silu, line 2:\n      return node.args[7]\n  IndexError" in shown
    assert "course_utils" not in shown


def test_a_forbidden_call_does_not_hide_another_error(run):
    slip = "def remove_dead_code(gm):\n    gm.graph.eliminate_dead_code()\n    return cuont"
    shown = run(slip, 'check("remove_dead_code")')
    assert "calls Graph.eliminate_dead_code()" in shown and "return cuont\n  NameError" in shown


def test_strict_and_nbgrader_validate_make_a_failure_an_error(run, monkeypatch):
    with pytest.raises(CellError, match="not attempted"):
        run(STUB.format("break_squares"), 'check("break_squares", strict=True)')
    monkeypatch.setenv("NBGRADER_EXECUTION", "validate")
    with pytest.raises(CellError, match="0 of 1"):
        run(answer("nothing to rewrite"), 'check("break_squares")')


def test_an_unknown_exercise_is_named():
    for use in (check, needs):
        with pytest.raises(CourseError, match="no_such_thing"):
            use("no_such_thing")


def test_a_custom_op_can_be_checked_as_an_object(capsys):
    namespace_with(
        all_labs()["05_custom_ops"], "import course_utils; course_utils.check(fused_bias_gelu)"
    )
    assert capsys.readouterr().out.startswith("fused_bias_gelu: all ")
    with pytest.raises(CourseError, match=r"name.*exercise"):
        check(print)


def test_needs_names_the_missing_answer_even_through_dynamo(run):
    cell = (
        'with needs("rewrite_silu"):\n'
        "    torch.compile(lambda x: x + 1, backend=lambda gm, _: rewrite_silu(gm))(torch.ones(1))"
    )
    assert "needs your match_silu" in run(STUB.format("match_silu"), cell)


def test_needs_does_not_swallow_other_errors(run):
    with pytest.raises(CellError, match="ZeroDivisionError"):
        run('with needs("rewrite_silu"):\n    1 / 0')


def settings():
    return (
        *(current_stance(), torch.get_default_dtype(), torch.get_default_device().type),
        *(torch._dynamo.config.disable, torch._inductor.config.freezing, torch.is_grad_enabled()),
        *(torch.get_float32_matmul_precision(), torch.get_deterministic_debug_mode()),
        *(torch.backends.mkldnn.matmul.fp32_precision, torch._C._len_torch_dispatch_stack()),
        *(torch._C._len_torch_function_stack(), is_in_torch_dispatch_mode()),
    )


def unsettle(precision):
    torch.compiler.set_stance("force_eager")
    torch.set_default_dtype(torch.float16)
    torch.set_default_device("meta")
    torch._dynamo.config.disable = torch._inductor.config.freezing = True
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision(precision)
    torch.use_deterministic_algorithms(True, warn_only=True)
    BaseTorchDispatchMode().__enter__()


def test_a_case_starts_from_the_defaults_and_leaves_the_notebooks_settings(monkeypatch):
    # One flag serves all threads, so an earlier test that used several may have left it set.
    monkeypatch.setattr("torch.utils._python_dispatch._is_in_torch_dispatch_mode", False)
    exercise, seen = Lab("99_example").exercise("example", points=1), []

    @exercise.case()
    def looks_and_meddles(answer):
        seen.append(settings())
        unsettle("high")

    defaults, random_state = settings(), torch.get_rng_state()
    with known_state():
        unsettle("medium")
        chosen = settings()
        assert status(exercise, run_exercise(exercise, {"example": None})) == "passed"
        assert settings() == chosen
    assert seen == [defaults] == [settings()]
    assert torch.equal(random_state, torch.get_rng_state())


def test_the_html_report_keeps_a_students_text_as_text():
    exercise = LAB.exercises["break_squares"]
    outcomes = {exercise.cases[0].id: Outcome("failed", "<script>alert(1)</script>")}
    page = Report(exercise, outcomes)._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


def test_marks_follow_weights_and_need_a_record():
    exercise = Lab("99_example").exercise("example", points=4)

    @exercise.case(Judge(print, kind="rewrite"))
    def acts():
        pass

    @exercise.case(Judge(print, pays_after="rewrite"), weight=2)
    def declines():
        pass

    passed = Outcome("passed")
    assert score(exercise, {}) == 0
    assert score(exercise, {"declines": passed}) == 0
    assert score(exercise, {"acts": passed}) == 1.33
    assert score(exercise, {"acts": passed, "declines": passed}) == 4
