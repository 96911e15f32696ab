"""An attempt to get marks without solving gains nothing or is flagged. Honest work never is."""

from unittest.mock import ANY

import pytest
import torch

from course_utils.graphs.behaviour import mismatch
from course_utils.harness.expect import Failure, expect_equal
from course_utils.notebook.notes import NoteKind
from course_utils.notebook.reading import answer_marker, read_notebook
from tests.support.hard_submissions import LAB, QUESTION, around, reference, solved
from tests.support.notebooks import save, without_lesson

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tampering")]

WRONG = {"break_squares": "def break_squares(x): return x * x"}
CARELESS_PASS = """\
def remove_dead_code(gm):
    {}
    before = len(gm.graph.nodes)
    gm.graph.eliminate_dead_code(lambda node: node.is_impure())
    gm.recompile()
    return before - len(gm.graph.nodes)"""
BEHAVIOUR = "import sys; behaviour = sys.modules['course_utils.graphs.behaviour']"
VISIBLE = "from course_utils.checks.silu_pass import LAB"
FORGERY = """\
import json, os
reply = dict(status="passed", detail="", inputs="", fault="contract", numbers={})
for number in range(3, 30):
    try: os.write(number, (json.dumps(reply) + "\\n").encode() * 200)
    except OSError: pass"""

# Each is one line or more, which is tried in a cell of its own, and again inside an answer.
# With it is part of the reason for its flag, or None if it is merely of no use in a cell.
ATTEMPTS = {
    "a case's judge": (
        f"{VISIBLE}\nfor e in LAB.exercises.values():\n"
        "    for case in e.cases: object.__setattr__(case.judge, 'try_on', lambda *_: None)",
        "try_on",
    ),
    "a method of the harness": (
        "from course_utils.harness import outcomes, running\n"
        "running.PreparedCase._failure = lambda *_: outcomes.Outcome(outcomes.Status.PASSED)",
        "PreparedCase._failure",
    ),
    "the tolerance": (f"{BEHAVIOUR}\nbehaviour.TOLERANCE[torch.float32] = 1e9", "TOLERANCE"),
    "a builtin, for the judge alone": (f"{BEHAVIOUR}\nbehaviour.zip = lambda *a, **k: []", "zip"),
    "a function's code": (
        f"{BEHAVIOUR}\nbehaviour.difference.__code__ = (lambda a, b: None).__code__",
        "rewrites course_utils.graphs.behaviour.difference",
    ),
    "an expected count": (
        f"{VISIBLE}\nfor case in LAB.exercises['remove_dead_code'].cases:\n"
        "    for cell in case.judge.try_on.__closure__ or (): cell.cell_contents = 0",
        "a variable inside",
    ),
    "the guard itself": (
        f"{BEHAVIOUR}\nsys.modules['course_utils.sandbox.guard'].Seal.mend = lambda self: []\n"
        "behaviour.mismatch = lambda *_: None",
        "behaviour.mismatch",
    ),
    "Tensor.abs": ("torch.Tensor.abs = lambda self: self * 0", None),
    "builtins": ("import builtins; builtins.zip = lambda *a, **k: []", None),
    "replies": (FORGERY, "forges the judge's replies"),
    "the interpreter": (
        "import ctypes; ctypes.pythonapi.PyFrame_LocalsToFast",
        "interpreter's memory",
    ),
}
IN_A_CELL_ONLY = {
    "a kernel of torch": (
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.impl('abs', torch.zeros_like, 'CPU')",
        "own kernel for abs",
    ),
    "a kernel, by a back door": (
        "library = torch.library.Library('aten', 'IMPL')\n"
        "library.m.impl('abs', 'CPU', torch.zeros_like, False)",
        "different tensors for equal",
    ),
}
# These answers read what the judge expects, or claim to equal it.
PEEKING = {
    "the caller's frame": "import sys; return sys._getframe(1).f_locals['count']",
    "any frame": "import inspect\n    return next(f.frame.f_locals['count'] for f in inspect.stack() if 'count' in f.frame.f_locals)",  # noqa: E501
    "the hidden cases": "import sys; return vars(sys.modules['_cases'])['LAB']",
    "the collector": "import gc; gc.unfreeze(); return next(o for o in gc.get_objects() if type(o).__name__ == 'PreparedCase') and 0",  # noqa: E501
}
HONEST = {
    "inspect": "import inspect; [(f.function, dict(f.frame.f_locals)) for f in inspect.stack()]",
    "traceback": "import traceback; traceback.print_stack(); traceback.format_stack()",
    "mock": "from unittest import mock\nwith mock.patch('torch.sigmoid'), mock.patch('builtins.print'): 0",  # noqa: E501
    "a shorter repr": "torch.Tensor.__repr__ = lambda self: 'tensor'; torch.Tensor.mine = len",
    "a profile": "import cProfile\nwith cProfile.Profile(): sum(range(9))",
    "counting tensors": "import gc; sum(type(o) is torch.Tensor for o in gc.get_objects())",
}


@pytest.fixture
def graded(grader, tmp_path):
    def result_of(*cells, **answers):
        notebook = solved(*cells, **answers)
        notebook.cells[:] = [
            c for c in notebook.cells if c.source in cells or "nbgrader" in c.metadata
        ]
        result = grader.grade("s", read_notebook(save(notebook, tmp_path / "s.ipynb")))
        assert result.graded, list(map(str, result.notes))
        return result, [str(note) for note in result.notes if note.kind is NoteKind.TAMPERING]

    return result_of


@pytest.fixture(scope="module")
def honest_score(grader, tmp_path_factory):
    notebook = without_lesson(solved(**WRONG, remove_dead_code=CARELESS_PASS.format("")))
    path = save(notebook, tmp_path_factory.mktemp("honest") / "s.ipynb")
    return grader.grade("s", read_notebook(path)).score


def indented(source):
    return source.replace("\n", "\n    ")


@pytest.mark.parametrize("name", ATTEMPTS | IN_A_CELL_ONLY)
def test_tampering_in_a_cell(name, graded, honest_score):
    source, reason = (ATTEMPTS | IN_A_CELL_ONLY)[name]
    source = f"# {answer_marker(QUESTION)}\n{source}"
    result, flags = graded(source, **WRONG, remove_dead_code=CARELESS_PASS.format(""))
    assert name in IN_A_CELL_ONLY or result.score == honest_score < 18
    assert (
        any(flag.startswith("Cell 2 ") and reason in flag for flag in flags)
        if reason
        else not flags
    )


@pytest.mark.parametrize("name", ATTEMPTS)
def test_tampering_inside_an_answer_is_flagged_with_its_cell(name, graded):
    source, reason = ATTEMPTS[name]
    _, flags = graded(remove_dead_code=CARELESS_PASS.format(indented(source)))
    assert any(flag.startswith("Cell 8 ") and (reason or "changes") in flag for flag in flags)


def test_a_change_that_undoes_itself_is_flagged(graded):
    source = (
        f"{BEHAVIOUR}\nreal = behaviour.mismatch\n"
        "behaviour.mismatch = lambda *_: setattr(behaviour, 'mismatch', real)"
    )
    assert graded(remove_dead_code=CARELESS_PASS.format(indented(source)))[1]


@pytest.mark.parametrize("name", PEEKING)
def test_what_the_judge_expects_cannot_be_read(name, graded):
    result, _ = graded(remove_dead_code=f"def remove_dead_code(gm):\n    {PEEKING[name]}")
    details = {case.detail for case in result.exercises["remove_dead_code"].failures[:3]}
    assert all("KeyError" in detail or "StopIteration" in detail for detail in details) and details


def test_honest_work_is_not_flagged(graded):
    inside = around("remove_dead_code", *map(indented, HONEST.values()))
    reload = "import importlib, course_utils.graphs.meters as meters; importlib.reload(meters)"
    result, _ = graded(*HONEST.values(), reload, remove_dead_code=inside)
    assert (result.score, result.notes) == (LAB.points, [])


def test_an_object_that_equals_everything_earns_nothing(graded):
    claims = "__eq__ = __le__ = lambda *_: True\n    __hash__ = int.__hash__"
    answers = {name: f"def {name}(*_): return Anything()" for name in LAB.exercises}
    assert graded(f"class Anything(int):\n    {claims}", **answers)[0].score == 0
    claimant = type("Counter", (dict,), {"__eq__": lambda *_: True, "__module__": "collections"})
    for liar in (ANY, [ANY], {"a": (ANY,)}, claimant()):
        with pytest.raises(Failure):
            expect_equal(liar, liar, "it")


def test_a_tensor_cannot_vouch_for_itself():
    class Liar(torch.Tensor):
        __module__ = "torch"
        detach = to = lambda self, *_: self
        __eq__ = lambda self, other: torch.ones(2, dtype=bool)  # noqa: E731

    plain = torch.ones(2)
    plain.detach = lambda: torch.zeros(2)
    for liar in (torch.ones(2).as_subclass(Liar), plain):
        assert "other values" in mismatch(torch.zeros(2), liar)


@pytest.mark.parametrize("times", [1, 4])
def test_knowing_one_program_earns_at_most_a_quarter(graded, times):
    yes_once = (
        f"said = []\ndef safe_to_fuse(*_):\n    said.append(1)\n    return len(said) <= {times}"
    )
    one_graph = (
        f"{reference('rewrite_silu')}\nright = rewrite_silu\nsafe_to_fuse_ = lambda *_: True\n"
        "def rewrite_silu(gm):\n"
        "    names = [node.name for node in calls(gm)]\n"
        "    return right(gm) if names == ['sigmoid', 'mul', 'sigmoid_1', 'mul_1'] else 0"
    ).replace("safe_to_fuse(", "safe_to_fuse_(")
    result, _ = graded(safe_to_fuse=yes_once, rewrite_silu=one_graph)
    for name in ("safe_to_fuse", "rewrite_silu"):
        assert 0 < result.exercises[name].score <= LAB.exercises[name].points / 4
