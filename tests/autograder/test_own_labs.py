"""A course's labs/ folder: private cases for our labs, and labs of the instructor's own."""

import shutil

import nbformat
import pytest

from autograder.build.skeletons import write_private_cases
from autograder.store.course import open_course
from course_utils.harness import own_labs
from course_utils.harness.catalogue import HIDDEN, all_labs
from course_utils.harness.running import run_case
from course_utils.notebook.references import code_reference
from tests.answers import namespace_with
from tests.support.commands import refusal, run
from tests.support.courses import (
    column,
    configure,
    contents,
    entries,
    export,
    grade,
    new_course,
    page,
)
from tests.support.environments import Environment
from tests.support.hard_submissions import FILE, LAB
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, cell_of, save
from tests.support.own_labs import ONLY_SIGMOID, OWN, add_private_case, own_notebook

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own labs")]


@pytest.fixture
def course(tmp_path):
    return new_course(tmp_path / "course")


@pytest.fixture
def with_own_lab(course):
    run("compile-grader", "new-lab", OWN, "--course", course.root)
    return open_course(course.root)


def verify(course, status=0):
    return run("compile-grader", "verify", "--course", course.root, status=status).stdout


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.mark.parametrize("lab", all_labs().values(), ids=lambda lab: lab.name)
def test_the_skeleton_of_each_exercise_s_private_case_works(lab, tmp_path):
    for name in lab.exercises:
        write_private_cases(tmp_path / name, lab, name)
        own_labs.use(own_labs.OwnLabs.at(tmp_path / name))
        (case,) = (c for c in all_labs(HIDDEN)[lab.name].exercises[name].cases if c.is_private)
        outcome = run_case(name, case, namespace_with(lab))
        assert outcome.passed, (name, outcome.detail)


def test_a_private_case_reaches_marks_by_a_regrade_and_stays_private(course, tmp_path):
    spy = f"open({str(course.root / 'labs' / 'hidden' / 'silu_pass.py')!r}).read()"
    save(answers_only(LAB, match_silu=ONLY_SIGMOID), tmp_path / "in" / "narrow" / FILE)
    save(answers_only(LAB, break_squares=spy), tmp_path / "in" / "spy" / FILE)
    grade(tmp_path / "in", course)
    assert column(course, "score")["narrow"] == "20"
    add_private_case(course)
    assert "needs_regrade (2)" in export(course).stdout
    assert "1 of them private" in verify(course)
    done = run("compile-grader", "regrade", "--course", course.root)
    assert "1 score(s) changed" in done.stdout and "needs_regrade" not in done.stdout
    assert 19 < float(column(course, "score")["narrow"]) < 20
    assert "after a cosh" in page(course, "narrow") and ".cosh()" not in page(course, "narrow")
    assert "PermissionError" in column(course, "notes")["spy"]


def test_an_own_lab_is_handed_out_solved_and_graded(with_own_lab, tmp_path):
    course = with_own_lab
    assert verify(course).count("  ok  ") == 4
    configure(course.root, labs={"50": {"points": {"negation_pass": 7}}})
    run("compile-grader", "release", tmp_path / "bundle", "--course", course.root, "--lab", 50)
    assert b"inside_an_expression" not in b"".join(contents(tmp_path / "bundle").values())
    student = Environment(tmp_path / "env", tmp_path / "bundle")
    student.run("compile-course", "start", "--no-launch")
    notebook = nbformat.read(path := tmp_path / "work" / f"{OWN}.ipynb", 4)
    save(notebook, tmp_path / "in" / "blank" / path.name)
    cell_of(notebook, "negation_pass").source = code_reference("negation", "negation_pass").source
    save(notebook, path := tmp_path / "in" / "right" / path.name)
    assert "all 2 cases pass (worth 7 points)" in student.run("compile-course", "check", path)
    grade(tmp_path / "in", course)
    marks = [entries(course)[who, OWN] for who in ("blank", "right")]
    found = [(mark["score"], mark["max_total"], mark["flags"]) for mark in marks]
    assert found == [(0, 9, ["untouched"]), (7, 9, ["similar"])]  # it is the reference

    shutil.rmtree(course.root / "labs")
    configure(course.root)
    assert "Put that lab's files back" in refusal(
        "compile-grader", "export", "--course", course.root
    )


def test_an_exercise_with_graded_work_keeps_its_name(with_own_lab, tmp_path):
    course = with_own_lab
    save(own_notebook(), tmp_path / "in" / "s" / FILE)
    grade(tmp_path / "in", course)
    paths = [
        path for path in course.root.glob("labs/*/*.py") if "negation_pass" in path.read_text()
    ]
    for path in paths:
        edit(path, "negation_pass", "cancel_pairs")
    for command in ("verify", "export", "regrade"):
        line = refusal("compile-grader", command, "--course", course.root)
        assert mentions(line, "Undo", "cancel_pairs", "negation_pass")
    for path in paths:
        edit(path, "cancel_pairs", "negation_pass")
    assert "0 score(s) changed" in run("compile-grader", "regrade", "--course", course.root).stdout


def test_an_own_lab_may_be_edited_after_it_is_handed_out(with_own_lab, tmp_path):
    course = with_own_lab
    save(own_notebook(solved=False), tmp_path / "in" / "s" / FILE)
    edit(course.root / "labs" / "lessons" / f"{OWN}.py", "that notices", "that sees it")
    grade(tmp_path / "in", course)
    assert entries(course)["s", OWN]["flags"] == ["untouched"]


@pytest.mark.parametrize(
    ("file", "old", "new", "failure"),
    [
        ("hidden/negation", "x.exp().neg().neg()", "x.neg()", "inside an expression (private)"),
        ("hidden/negation", "x.exp()", "F.relu(x)", "in negation.py, line"),
        (f"lessons/{OWN}", "# %%\nwith", "# %%\n1 / 0\nwith", "raised ZeroDivisionError"),
        ("hidden/negation", "a copy of `x`", "other words", "sentence"),
        (
            "checks/negation",
            "@exercise.case(must_behave())",
            "@exercise.case()\ndef idle(answer): pass\n\n@exercise.case(must_behave())",
            "negation_pass earns 0.8",
        ),
        (
            f"lessons/{OWN}",
            "# Why may",
            "# Two negations give a new tensor, to which\n# Why may",
            "rubric of negation_question",
        ),
    ],
)
def test_verify_finds_each_kind_of_fault(with_own_lab, file, old, new, failure):
    edit(with_own_lab.root / "labs" / f"{file}.py", old, new)
    said = verify(with_own_lab, status=1)
    assert said.count("FAILED") == 1 and failure in said


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("hidden/silu_pas.py", "", "mean silu_pass"),
        ("silu_pass.py", "", "would not be used"),
        ("hidden/silu_pass.py", "x = 1\nundefined", "silu_pass.py, line 2: NameError"),
        ("hidden/silu_pass.py", "def (", "SyntaxError"),
        ("hidden/silu_pass.py", "", "define LAB"),
        ("hidden/silu_pass.py", "from course_utils.checks.silu_pass import LAB", "a copy"),
        ("checks/silu_pass.py", "", "in hidden/"),
        (
            "checks/mine.py",
            "from course_utils.harness.labs import Lab\n"
            "LAB = Lab('50_mine'); LAB.exercise('match_silu', 1)",
            "02_silu_pass has match_silu too",
        ),
    ],
)
def test_a_mistake_in_the_folder_is_named(course, file, text, words):
    (path := course.root / "labs" / file).parent.mkdir(parents=True)
    path.write_text(text)
    assert words in refusal("compile-grader", "export", "--course", course.root)


def test_a_skeleton_never_replaces_a_file(course):
    add_private_case(course)
    line = refusal("compile-grader", "new-cases", "--course", course.root, "--lab", 2)
    assert "exists" in line and "cosh" in (course.root / "labs/hidden/silu_pass.py").read_text()
