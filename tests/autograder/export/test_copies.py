"""What a course does with copies: whom it groups, what it shows, and what a person can record."""

import html
import json
import re
import shlex
import shutil

import pytest

from autograder.engine.definitions import definitions_of
from autograder.export.comparing import FOLDER
from course_utils.notebook.reading import read_notebook
from course_utils.notebook.references import code_reference
from tests.support.commands import run
from tests.support.courses import entries, export, grade, new_course, page, text_of
from tests.support.disguises import disguised, with_temporaries
from tests.support.downloads import zipped
from tests.support.hard_submissions import LAB
from tests.support.stub_engine import stub_engine, worth

TASK = "remove_dead_code"
THE_REFERENCE = code_reference(LAB.module, TASK).source.replace(f"def {TASK}", "def work")
OTHER_WORK = code_reference("conv_bn", "fold_modules").source.replace("fold_modules", "work")
CALLER = f"def {TASK}(gm):\n    return work(gm)"


def notebook(*cells):
    content = json.loads(worth(20))
    content["cells"][1:1] = [{"cell_type": "code", "source": source} for source in cells]
    return json.dumps(content)


def hand_in(course, files, *options):
    with stub_engine():
        return grade(zipped(course.root.parent / "in.zip", files), course, *options)


def by(work, *students):
    return {f"{student}/w.ipynb": notebook(work, CALLER) for student in students}


def similar_page(course):
    return course.root / "report" / f"{LAB.name}-similar.html"


def commands(course):
    """Those that the page quotes."""
    quoted = re.findall(r'class="command">(.*?)</pre>', similar_page(course).read_text())
    return [shlex.split(html.unescape(each)) for each in quoted]


def open_groups(course):
    """Those that need a person."""
    groups = [set(command[command.index("similar") + 1 :]) for command in commands(course)]
    assert (course.root / "report.html").read_text().count("#group-") == len(groups)
    return groups


@pytest.mark.parametrize(
    ("cells", "module"),
    [
        (["%time x = 1\ndef work(gm): return SECRET", CALLER], ""),
        (["work = {}", "work[1] = SECRET", CALLER], ""),
        (["from helpers import *", CALLER], "def work(gm): return SECRET"),
        (["from helpers import fold as work", CALLER], "def fold(gm): return SECRET"),
        (["import helpers", f"{TASK} = helpers.a"], "def a(): b()\ndef b(): SECRET"),
        ([f"from helpers import {TASK}"], f"def {TASK}(gm): return SECRET"),
    ],
)
def test_an_answer_reaches_its_helpers_and_nothing_else(tmp_path, cells, module):
    (tmp_path / "helpers.py").write_text(f"{module}\ndef spare(): return UNUSED")
    (path := tmp_path / "w.ipynb").write_text(notebook("def idle(): return UNUSED", *cells))
    found = {name: definitions_of(name, read_notebook(path)) for name in LAB.exercises}
    code = {name: "".join(each.text for each in own) for name, own in found.items()}
    assert [name for name in code if "SECRET" in code[name]] == [TASK]
    assert "UNUSED" not in code[TASK]


@pytest.mark.slow
def test_groups_are_shown_to_staff_with_links_both_ways_and_no_mark_changes(tmp_path):
    six = [f"twin{n}" for n in range(6)]
    files = by(OTHER_WORK.replace("):\n", "):  # <script>\n"), *six) | by("work = 1", "honest")
    files |= by(THE_REFERENCE, "paster") | by(with_temporaries(disguised(THE_REFERENCE)), "hider")
    hand_in(course := new_course(tmp_path / "course"), files)
    assert open_groups(course) == [set(six), {"paster", "hider"}]
    for (student, _), entry in entries(course).items():
        assert (entry["total"], entry["flags"]) == (20, ["similar"] * (student != "honest"))
    shown = similar_page(course).read_text()
    assert "<script>" not in shown and shown.count("&lt;script&gt;") == OTHER_WORK.count("):\n")
    assert "The reference" in shown and "<b>first</b>" not in shown
    for student in (*six, "paster", "hider"):
        own = (course.root / "report" / student / "index.html").read_text()
        [anchor] = re.findall(rf'{similar_page(course).name}#([\w-]+)"', own)
        section = shown.partition(f'id="{anchor}"')[2].partition("<h2")[0]
        assert f'"../report/{student}/index.html#{LAB.name}"' in section
        assert not any(name in page(course, student) for name in {*six, "paster"} - {student})

    # The kept files are enough: an export runs nothing, and needs nothing from the one before.
    (course.root / FOLDER / f"{LAB.name}-matches.json").write_text("{")
    (course.root / FOLDER / f"{LAB.name}-answers.json").unlink()
    shutil.rmtree(course.root / "report")
    export(course)
    assert open_groups(course) == [set(six), {"paster", "hider"}]


@pytest.mark.slow
def test_a_group_is_dealt_with_until_someone_joins_or_the_work_changes(tmp_path):
    hand_in(course := new_course(tmp_path / "a course"), by(OTHER_WORK, "ann", "bob"))
    [stale] = commands(course)
    run(*stale)
    assert open_groups(course) == [] and entries(course)["ann", LAB.name]["flags"] == ["similar"]
    log = run("compile-grader", "log", "--course", course.root, "bob").stdout
    assert re.search(rf"ann, bob .*dealt with: {TASK}", log)

    hand_in(course, by(OTHER_WORK, "cat"))
    assert open_groups(course) == [{"ann", "bob", "cat"}]
    assert "ann bob cat" in run(*stale, status=2).stderr
    run(*commands(course)[0])
    run("compile-grader", "forget", "cat", "--course", course.root)
    assert open_groups(course) == []

    hand_in(course, by(disguised(OTHER_WORK), "bob"))
    assert open_groups(course) == [{"ann", "bob"}]
    run("compile-grader", "forget", "bob", "--course", course.root)
    assert not similar_page(course).exists()


@pytest.mark.slow
def test_the_first_is_whoever_first_handed_those_answers_in(tmp_path):
    course = new_course(tmp_path / "course")
    (roster := tmp_path / "roster.csv").write_text("Username,Name\nann,Ann A\nzed,Zed Z\n")
    for student, day, more in (("zed", 1, ""), ("ann", 2, ""), ("zed", 3, "later = 1")):
        (path := tmp_path / "w.ipynb").write_text(notebook(OTHER_WORK, CALLER, more))
        options = "--student", student, "--handed-in", f"2026-02-0{day} 12:00 +00:00"
        with stub_engine():
            grade(path, course, *options, "--roster", roster)
    rows = r"Zed Z \(zed\) 2026-02-01 12:00 UTC · first Ann A \(ann\) 2026-02-02"
    assert re.search(rows, text_of(similar_page(course)))


@pytest.mark.slow
def test_a_team_is_no_copy_of_itself(tmp_path):
    course = new_course(tmp_path / "course", labs={LAB.name: {"teams": "Team"}})
    (roster := tmp_path / "roster.csv").write_text("Username,Team\nann,red\nbob,red\ncat,blue\n")
    hand_in(course, by(OTHER_WORK, "ann", "bob"), "--roster", roster)
    assert not similar_page(course).exists()
    hand_in(course, by(OTHER_WORK, "cat"))
    assert all("similar" in entry["flags"] for entry in entries(course).values())
    [command] = commands(course)
    run(*command)
    assert open_groups(course) == []
