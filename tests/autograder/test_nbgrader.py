"""nbgrader's own commands on a course."""

import shutil

import nbformat
import pytest
from nbgrader.utils import notebook_hash

from autograder.store.course import open_course
from course_utils.files import NOTEBOOKS
from course_utils.harness.catalogue import all_labs
from tests.answers import answers_of
from tests.support.commands import run
from tests.support.courses import grade, new_course, rows, with_late_penalty
from tests.support.downloads import collected
from tests.support.messages import mentions
from tests.support.notebooks import answers_only, cell_of, save
from tests.support.stub_engine import TRUNCATED, mark_by_hand, stub_engine, worth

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
    assert len(list(course.root.glob(f"attempts/*/{LAB.name}/1/verdicts.json"))) == 1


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
    assert not (stock / "attempts").exists()
    assert marks(open_course(stock)) == marks(course)


def test_autograde_holds_work_that_changed_under_a_persons_mark(course, tmp_path):
    again = open_course(shutil.copytree(course.root, tmp_path / "course"))
    (path,) = again.root.glob(f"submitted/*/{LAB.name}/{FILE}")
    student = path.parents[1].name
    with again.gradebook() as gradebook:
        gradebook.find_grade("check_match_silu", LAB.name, LAB.name, student).manual_score = 4
        gradebook.db.commit()
    save(answers_only(LAB), path)
    run("nbgrader", "autograde", LAB.name, cwd=again.root)
    assert "match_silu has changed" in run("nbgrader", "export", cwd=again.root).stderr
    assert rows(again) == {}


class Exchange:
    """A course with stub verdicts on the work that nbgrader has collected from one student."""

    def __init__(self, root):
        self.course = with_late_penalty(new_course(root / "course"), due_day=2)
        (self.course.root / "exchange").mkdir()

    def collect(self, text, day):
        return collected(self.course.root / "submitted", "s", text, day)

    def nbgrader(self, *args):
        return run("nbgrader", *args, cwd=self.course.root)

    def released_for(self, day):
        self.nbgrader("release_feedback", LAB.name)
        name = notebook_hash(secret=f"s {day}", notebook_id=LAB.name)
        return [
            path.read_text() for path in self.course.root.glob(f"exchange/*/feedback/{name}.html")
        ]


@pytest.fixture
def exchange(tmp_path):
    made = Exchange(tmp_path)
    with stub_engine():
        grade(made.collect(worth(10), day=1), made.course)
        yield made


def test_feedback_that_is_generated_again_has_a_mark_given_since(exchange, tmp_path):
    (path := tmp_path / "emailed.ipynb").write_text(worth(5))
    grade(path, exchange.course, "--student", "only by email")
    mark_by_hand(exchange.course, "s", 1.5, "Say why.")
    exchange.nbgrader("generate_feedback", LAB.name)
    (page,) = exchange.released_for(day=1)
    assert "11.5 of 22" in page and "Say why." in page


def test_nothing_is_released_for_a_resubmission_until_it_is_graded(exchange):
    folder = exchange.collect(worth(20), day=2)
    done = run("compile-grader", "export", "--course", exchange.course.root)
    assert mentions(done.stderr, "1 submission", "not graded")
    assert exchange.released_for(day=2) == []
    exchange.nbgrader("generate_feedback", LAB.name)
    assert exchange.released_for(day=2) == []
    grade(folder, exchange.course)
    assert "20 of 22" in exchange.released_for(day=2)[0]


def test_autograde_lets_a_damaged_late_resubmission_erase_nothing(exchange):
    exchange.collect(TRUNCATED, day=3)
    assert "not whole JSON" in exchange.nbgrader("autograde", LAB.name).stderr
    with exchange.course.gradebook() as gradebook:
        submission = gradebook.find_submission(LAB.name, "s")
        assert (submission.score, submission.late_submission_penalty or 0) == (10, 0)
    exchange.nbgrader("generate_feedback", LAB.name)
    assert "not whole JSON" in exchange.released_for(day=3)[0]


def test_nbgraders_export_drops_a_penalty_after_an_extension(exchange):
    grade(exchange.collect(worth(20), day=3), exchange.course)
    assert rows(exchange.course)["s", LAB.name]["total"] == "0"
    with exchange.course.gradebook() as gradebook:
        gradebook.grant_extension(LAB.name, "s", days=1)
    exchange.nbgrader("export")
    assert rows(exchange.course)["s", LAB.name]["total"] == "20"
