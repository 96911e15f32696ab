"""nbgrader's own commands on a course."""

import shutil

import nbformat
import pytest

from autograder.store.course import open_course
from autograder.store.result_files import load_result
from course_utils.files import NOTEBOOKS
from course_utils.harness.labs import all_labs
from tests.answers import answers_of
from tests.commands import run
from tests.notebooks import cell_of, handed_in, save

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nbgrader")]

LAB = all_labs()["02_silu_pass"]
FILE = f"{LAB.name}.ipynb"


@pytest.fixture(scope="module")
def course(tmp_path_factory):
    """A course in which one student has fetched a lab, worked on it and submitted it."""
    root = tmp_path_factory.mktemp("nbgrader")
    run("compile-grader", "init", root / "course", "--seed", 5)
    run("nbgrader", "release_assignment", LAB.name, cwd=root / "course")
    (root / "home").mkdir()
    (root / "home" / "nbgrader_config.py").write_text(
        "c = get_config()\n"
        "c.CourseDirectory.course_id = 'inside-torch-compile'\n"
        f"c.Exchange.root = {str(root / 'course' / 'exchange')!r}\n"
        f"c.Exchange.cache = {str(root / 'cache')!r}\n"
    )
    run("nbgrader", "fetch_assignment", LAB.name, cwd=root / "home")
    path = root / "home" / LAB.name / FILE
    notebook = nbformat.read(path, as_version=4)
    for answer in answers_of(LAB):
        if answer.name in ("one order", "a write between two copies"):
            cell_of(notebook, answer.exercise).source = answer.source
    save(notebook, path)
    run("nbgrader", "submit", LAB.name, cwd=root / "home")
    run("nbgrader", "collect", LAB.name, cwd=root / "course")
    shutil.copytree(root / "course", root / "stock")
    run("nbgrader", "autograde", LAB.name, cwd=root / "course", new_process=True)
    return open_course(root / "course")


def marks(course):
    with course.gradebook() as gradebook:
        (submission,) = gradebook.notebook_submissions(LAB.name, LAB.name)
        return {grade.name: grade.auto_score for grade in submission.grades}


def test_the_released_notebooks_are_the_committed_ones(course):
    for lab in all_labs():
        released = nbformat.read(course.notebook("release", lab), as_version=4)
        assert released == nbformat.read(NOTEBOOKS / f"{lab}.ipynb", as_version=4)


def test_autograde_reaches_the_engine_and_gives_partial_credit(course):
    found = marks(course)
    assert 0 < found.pop("check_match_silu") < 4
    assert found.pop("check_break_squares") == 2
    assert set(found.values()) == {0}
    assert len(list(course.root.glob(f"results/*/{LAB.name}.json"))) == 1


def test_feedback_goes_back_through_the_exchange(course):
    run("nbgrader", "generate_feedback", LAB.name, cwd=course.root)
    run("nbgrader", "release_feedback", LAB.name, cwd=course.root)
    home = course.root.with_name("home")
    run("nbgrader", "fetch_feedback", LAB.name, cwd=home)
    (page,) = home.glob(f"{LAB.name}/feedback/*/{LAB.name}.html")
    assert "<b>either order</b>" in page.read_text(encoding="utf-8")


def test_the_default_configuration_gives_the_same_marks(course):
    stock = course.root.with_name("stock")
    (stock / "nbgrader_config.py").write_text(
        "get_config().CourseDirectory.course_id = 'inside-torch-compile'"
    )
    run("nbgrader", "autograde", LAB.name, cwd=stock)
    assert not (stock / "results").exists()
    assert marks(open_course(stock)) == marks(course)


def test_autograde_notes_work_that_changed_under_a_persons_mark(course, tmp_path):
    again = open_course(shutil.copytree(course.root, tmp_path / "course"))
    (path,) = again.root.glob(f"submitted/*/{LAB.name}/{FILE}")
    student = path.parents[1].name
    with again.gradebook() as gradebook:
        gradebook.find_grade("check_match_silu", LAB.name, LAB.name, student).manual_score = 4
        gradebook.db.commit()
    save(handed_in(LAB, solved=False), path)
    run("nbgrader", "autograde", LAB.name, "--force", cwd=again.root)
    notes = load_result(again.root, student, LAB.name).notes
    assert list(map(str, notes)) == ["match_silu was changed after a person had marked it."]
