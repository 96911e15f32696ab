"""What holds for every lab's notebooks and cases. Every lab inherits these tests."""

import re
from pathlib import Path

import nbformat
import pytest

import course_utils
from autograder.build.forms import as_text, student_notebook
from autograder.build.lessons import Task, read_lesson
from autograder.build.record import record_lines
from autograder.engine.failures import rule_in_full
from autograder.shipping.leaks import leaks
from course_utils.files import NOTEBOOKS
from course_utils.harness.catalogue import HIDDEN, all_labs
from course_utils.harness.outcomes import Outcome, Status, score
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.reading import read_notebook
from course_utils.notebook.releases import record_path
from tests.labs import of_lab
from tests.support.notebooks import handed_in, save

each_lab = pytest.mark.parametrize("lab", all_labs().values(), ids=lambda lab: lab.name)


def text_of(lab):
    notebook = nbformat.read(NOTEBOOKS / f"{lab.name}.ipynb", as_version=4)
    return "\n".join(cell.source for cell in notebook.cells)


@each_lab
def test_the_committed_notebook_matches_its_sources(lab):
    built = student_notebook(lab)
    nbformat.validate(built)
    assert (NOTEBOOKS / f"{lab.name}.ipynb").read_text(encoding="utf-8") == as_text(built)
    assert not any(cell.get("outputs") for cell in built.cells)
    assert set(record_lines(lab, built)) <= set(record_path(lab.name).read_text().splitlines())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lab", "kind"),
    [of_lab(lab, k, name=k) for lab in all_labs().values() for k in ("solved", "blank")],
)
def test_solved_earns_full_marks_and_blank_earns_nothing(lab, kind, grader, released, tmp_path):
    """In each released version too. Today's solved one is the reference, which must pass all."""
    is_solved, reference = kind == "solved", grader.reference(lab.name)
    today = read_notebook(save(handed_in(lab, solved=is_solved), tmp_path / "today.ipynb"))
    assert reference.notes + today.notes == [] and not reference.tampering
    stored = list(map(read_notebook, released.glob(f"*/{kind}/{lab.name}.ipynb")))
    for notebook in stored:
        written = map(notebook.written_answer, lab.questions)
        assert notebook.notes == [] and any(written) == is_solved

    def code_of(notebook):
        return tuple(cell.source for cell in cells_to_run(notebook))

    # Of notebooks that give the grader the same code to run, one is enough.
    by_code = {code_of(each): each for each in (*stored, today)}
    if is_solved:
        del by_code[code_of(today)]
    expected = {
        name: ("passed", exercise.points) if is_solved else ("not_attempted", 0)
        for name, exercise in lab.exercises.items()
    }
    for notebook in by_code.values():
        result = grader.grade("s", notebook)
        assert (result.status, result.notes) == ("graded", [])
        assert {name: (m.status, m.score) for name, m in result.exercises.items()} == expected


@each_lab
def test_no_answer_reaches_a_student(lab):
    handed_out = [*Path(course_utils.__file__).parent.rglob("*.py"), *NOTEBOOKS.glob("*.ipynb")]
    files = {str(path): path.read_bytes() for path in handed_out}
    assert list(leaks(all_labs(HIDDEN)[lab.name], files)) == []


@each_lab
def test_no_hidden_case_reaches_a_student(lab):
    text = text_of(lab)
    assert not re.search(r"HIDDEN TESTS|SOLUTION|\b(from|import) (autograder|solutions)", text)
    for exercise in all_labs("autograder.hidden")[lab.name].exercises.values():
        assert any(case.hidden for case in exercise.cases)
        assert not any(case.hidden for case in lab.exercises[exercise.name].cases)
        assert not any(case.function.__name__ in text for case in exercise.cases if case.hidden)


@each_lab
def test_each_hidden_case_cites_one_sentence_of_the_lesson(lab):
    for name, exercise in all_labs("autograder.hidden")[lab.name].exercises.items():
        for case in (case for case in exercise.cases if case.hidden):
            assert rule_in_full(exercise, case), f"See {name}.rule(...) for {case.name!r}."


def gates_of(exercise):
    return {case.judge.pays_after for case in exercise.cases} - {""}


@pytest.mark.parametrize(
    "exercise",
    [
        pytest.param(exercise, id=f"{lab.name}-{name}")
        for lab in all_labs(HIDDEN).values()
        for name, exercise in lab.exercises.items()
        if gates_of(exercise)
    ],
)
def test_acting_on_one_program_and_declining_the_rest_earns_at_most_a_quarter(exercise):
    acting = [c for c in exercise.cases if c.judge.kind in gates_of(exercise) and not c.hidden]
    assert acting
    for known in acting:
        passed = [
            case
            for case in exercise.cases
            if case.function is known.function or case.judge.pays_after == known.judge.kind
        ]
        earned = score(exercise, {case.id: Outcome(Status.PASSED) for case in passed})
        assert earned <= exercise.points / 4, f"{known.name} earns {earned}"


@each_lab
def test_the_lab_has_the_shape_of_a_lab(lab):
    tasks = [part for part in read_lesson(lab) if isinstance(part, Task)]
    exercises = [task for task in tasks if task.name in lab.exercises]
    assert [task.name for task in exercises] == list(lab.exercises)
    assert 4 <= len(exercises) <= 7
    assert sum(task.minutes for task in tasks) <= 120
    for task in exercises:
        assert 2 <= len(task.hints) <= 3, task.name
        assert all(case.hint for case in lab.exercises[task.name].cases), task.name


def test_exercise_names_are_unique_in_the_course():
    names = [name for lab in all_labs().values() for name in (*lab.exercises, *lab.questions)]
    assert len(names) == len(set(names))
