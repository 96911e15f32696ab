"""Leaving out cells of the lesson never changes what an answer sees."""

from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Lab
from course_utils.notebook import cell_dependencies
from course_utils.notebook.cell_dependencies import cells_to_run
from course_utils.notebook.cells import Cell
from course_utils.notebook.reading import Notebook, read_notebook
from course_utils.notebook.releases import Role
from tests.support.notebooks import handed_in, save

TOY = Lab("99_toy")
TOY.exercise("answer", points=1)
STATEMENTS = [
    "{a} = [{n}]",
    "{a} = {b} + [{n}]",
    "{a}.append({n})",
    "{a} += [{n}]",
    "{a} = [v + {n} for v in {b}]",
    "def change():\n    global {a}\n    {a} = [{n}, *{b}]\nchange()",
    "for {a} in [[{n}]]: pass",
]
names = st.sampled_from("wxyz")
statements = st.builds(lambda text, a, b: (text, a, b), st.sampled_from(STATEMENTS), names, names)


def chosen_from(lesson, sources):
    def cells(texts):
        return [Cell(number, text, True) for number, text in enumerate(texts)]

    def was_released(lab, source, role=Role.CELL):
        return role is Role.CELL and source in lesson

    with patch.multiple(
        cell_dependencies, was_released=was_released, setup_cell=lambda _: cells(["0"])[0]
    ):
        return [cell.source for cell in cells_to_run(Notebook(Path(), TOY, cells(sources), []))]


def answer_after(sources):
    namespace = {}
    for source in sources:
        with suppress(NameError):
            exec(source, namespace)
    return namespace["answer"]()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(statements, st.sampled_from([True, True, False])), max_size=10), names)
def test_an_answer_returns_what_it_would_with_every_cell_run(parts, name):
    cells = [(text.format(a=a, b=b, n=n), given) for n, ((text, a, b), given) in enumerate(parts)]
    lesson = [f"{name} = []", *(source for source, given in cells if given)]
    sources = [lesson[0], *(source for source, _ in cells), f"def answer(): return {name}"]
    assert answer_after(chosen_from(lesson, sources)) == answer_after(sources)


@pytest.mark.parametrize(
    "use",
    ["globals()['cu' + 'be']", "eval('cube')", "torch.ops.course.cube", "%time cube", "cube"],
)
def test_indirect_uses_count(use):
    lesson = ["cube = make()", "cube.register(1)"]
    assert chosen_from(lesson, [*lesson, use]) == [*lesson, use]


def test_a_later_cell_of_the_lesson_does_not_replace_a_students_helper():
    sources = ["def rows(): return 1", "def answer(): return rows()", "rows = []"]
    assert answer_after(chosen_from(["rows = []"], sources)) == 1


@pytest.mark.parametrize("lab", all_labs().values(), ids=lambda lab: lab.name)
def test_a_solved_lab_runs_no_cell_that_shows_its_answers_off(lab, tmp_path):
    chosen = cells_to_run(read_notebook(save(handed_in(lab), tmp_path / "a.ipynb")))
    assert not [cell for cell in chosen if "with needs(" in cell.source]
    assert set(lab.exercises) <= {name for cell in chosen for name in cell.names}
