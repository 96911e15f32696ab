import nbformat
import pytest

from autograder.build import writing
from autograder.build.lessons import Task, parse_lesson
from course_utils.errors import CourseError
from course_utils.harness.labs import Lab
from tests.support.commands import run
from tests.support.notebooks import cell_of, save

CONTRACT = "# %% [markdown] minutes=5\n# ### Title\n# Do it.\n#\n# Hint: stuck\n# Think.\n\n"
ANSWER = "# %%\nfrom solutions.example import answer\n"


@pytest.fixture
def lab():
    lab = Lab("99_example")
    lab.exercise("answer", points=1)
    return lab


def test_a_lesson_sets_an_exercise_by_importing_it(lab):
    expected = Task("answer", "Title", "Do it.", [("stuck", "Think.")], minutes=5)
    assert parse_lesson(CONTRACT + ANSWER, lab) == [expected]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ANSWER, "minutes=N"),
        (CONTRACT, "next .*import NAME"),
        ("# %%\nprint(1)\n", r"lesson.*\[\].*cases.*\['answer'\]"),
    ],
)
def test_a_malformed_lesson_is_explained(lab, text, cause):
    with pytest.raises(CourseError, match=cause):
        parse_lesson(text, lab)


@pytest.mark.slow
def test_a_rebuild_mends_stale_text_but_never_takes_an_answer(tmp_path):
    _, path, *_ = writing.write_student_notebooks(tmp_path)
    assert writing.write_student_notebooks(tmp_path) == []
    notebook = nbformat.read(path, as_version=4)
    notebook.cells[0].source = "An older title"
    save(notebook, path)
    assert writing.write_student_notebooks(tmp_path) == [path]

    cell_of(notebook, "op_histogram").source = "my work"
    save(notebook, path)
    with pytest.raises(CourseError, match=path.name):
        writing.write_student_notebooks(tmp_path)
    with pytest.raises(CourseError, match="ipynb exists"):
        writing.write_solved_notebooks(tmp_path)
    assert "my work" in path.read_text(encoding="utf-8")


def test_build_check_passes():
    assert "match their sources" in run("compile-grader", "build", "--check").stdout
