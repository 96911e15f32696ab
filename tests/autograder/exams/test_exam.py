"""`compile-grader exam`, and `practice`, on a lab's questions that need no compiler."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from bs4 import BeautifulSoup

from autograder.exams.dealing import hands_from
from autograder.shipping.packages import project_files
from autograder.store.course import open_course
from course_utils import practice
from course_utils.harness.catalogue import all_labs
from course_utils.harness.questions import Question
from course_utils.tutor import asking
from course_utils.tutor import practice as practice_module
from tests.support.commands import refusal, run
from tests.support.courses import configure, export, new_course
from tests.support.messages import mentions

NAMES = "Ada <script>", "Bo", "Cy", "Di"
QUESTIONS = """
from course_utils.harness.questions import Question, question, run


@question(minutes=2)
def a_sum(rng):
    program = f"total = {rng.randrange(100)} + {rng.randrange(100)}  # <b>"
    return Question("What is `total`?", program, str(run(program)["total"]), "Add them.")


@question(minutes=3)
def a_name(rng, references):
    names = "match_silu", "rewrite_silu", "safe_to_fuse"
    name = getattr(references, rng.choice(names)).__name__
    return Question("Which is it?", f"{name[:4]}...{rng.random()}", name, "It begins so.", names)
"""


@pytest.fixture
def course(tmp_path, monkeypatch):
    monkeypatch.setattr(asking, "find_spec", lambda name: None)  # so only the course's own count
    made = new_course(tmp_path / "course")
    (made.root / "labs" / "questions").mkdir(parents=True)
    (made.root / "labs" / "questions" / "silu_pass.py").write_text(QUESTIONS)
    rows = (f"s{number},{name}" for number, name in enumerate(NAMES))
    (roster := tmp_path / "roster.csv").write_text("\n".join(["Username,Name", *rows]))
    export(made, "--roster", roster)
    return made


def exam(course, name, *options):
    folder = course.root.parent / name
    run("compile-grader", "exam", folder, "--course", course.root, "--lab", 2, *options)
    return [(folder / part / "all.html").read_text() for part in ("papers", "keys")]


def test_each_student_gets_a_paper_whose_key_is_apart_and_right(course):
    papers, keys = (
        BeautifulSoup(page, "html.parser") for page in exam(course, "a", "--minutes", 9)
    )
    assert not papers.select("script, b") and "Add them" not in papers.text
    assert len(list(course.root.parent.glob("a/papers/00*.html"))) == len(NAMES)
    for name, paper, key in zip(NAMES, papers("article"), keys("article"), strict=True):
        assert name in paper.h1.text and name in key.h2.text
        assert 7 <= sum(int(row("td")[1].text) for row in key("tr")[1:]) <= 9
        for asked, answer in zip(paper("section"), key.select(".key"), strict=True):
            if asked.ol:
                assert asked("li")["ABC".index(answer.text)].text[:4] == asked.pre.text[:4]
            else:
                assert eval(asked.pre.text.removeprefix("total = ")) == int(answer.text)


def test_the_papers_follow_both_seeds(course):
    first = exam(course, "a")
    assert exam(course, "b") == first != exam(course, "c", "--seed", 1)
    configure(course.root, seed=6)
    assert exam(course, "d") != first


def test_what_cannot_be_done_is_refused_and_no_key_is_replaced(course, tmp_path):
    def refused(folder, root, *options):
        return refusal("compile-grader", "exam", tmp_path / folder, "--course", root, *options)

    first = exam(course, "a")
    assert mentions(refused("a", course.root, "--lab", 2, "--seed", 1), "new folder")
    assert (tmp_path / "a" / "keys" / "all.html").read_text() == first[1]
    assert mentions(refused("b", course.root, "--lab", 2, "--minutes", 1), "minutes")
    assert mentions(refused("b", course.root, "--lab", 3), "03_conv_bn", "labs/questions")
    assert mentions(refused("b", new_course(tmp_path / "empty").root, "--lab", 2), "roster")
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("answers", [2, 3, 5])
def test_neighbours_differ_and_no_constant_guess_pays_however_skewed_the_pool(answers):
    pool = [Question("", str(n), str(n if n < answers else 0), "") for n in range(40)]
    hands = hands_from(pool, 300, 1, random.Random(answers))
    assert all(one[0].key != other[0].key for one, other in pairwise(hands))
    assert max(Counter(hand[0].key for hand in hands).values()) < 300 * (1 / answers + 0.06)
    assert all(len(set(hand)) == 3 for hand in hands_from(pool, 50, 3, random.Random(0)))


def test_practice_explains_and_leaves_out_what_needs_a_reference(course, monkeypatch, capsys):
    open_course(course.root)
    practice("02", seed=1)
    said = capsys.readouterr().out
    assert said.index("total") < said.index("Add them") < said.index("It begins so")
    monkeypatch.setattr(practice_module, "has_references", lambda module: False)
    practice(2)
    said = capsys.readouterr().out
    assert "Add them" in said and "a name" in said and "It begins so" not in said


def test_a_courses_questions_on_our_labs_stay_out_of_the_bundle(course):
    open_course(course.root)
    files = project_files([all_labs()["02_silu_pass"]], with_answers=False)
    assert not any(b"a_sum(rng" in text for text in files.values() if isinstance(text, bytes))
    assert "course_utils/explainer/templates/page.js" in files
    assert "course_utils/questions/dynamo_capture.py" not in files
