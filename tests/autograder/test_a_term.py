"""A term of 30 students and three labs, with the real engine, beside a table worked out apart."""

import csv
import importlib
import shutil
from datetime import date

import openpyxl
import pytest

from autograder.build.forms import as_text
from course_utils import __version__
from course_utils.harness.catalogue import HIDDEN, all_labs, lab_named
from course_utils.notebook.reading import answer_marker
from course_utils.notebook.references import code_reference
from tests.support.commands import run
from tests.support.courses import column, configure, grade, new_course, text_of
from tests.support.downloads import collected
from tests.support.environments import CLONE
from tests.support.notebooks import handed_in, without_lesson
from tests.support.own_labs import ONLY_SIGMOID, add_private_case

pytestmark = pytest.mark.slow

STUDENTS = [f"s{number:02}" for number in range(30)]
# For each lab: the day of January on which it is due, and the exercises that get done.
LABS = {
    "01_dynamo_capture": (1, {"op_histogram": 3, "annotate_shapes": 4}),
    "02_silu_pass": (3, {"match_silu": 4, "break_squares": 2}),
    "06_tiled_attention": (5, {"merge_softmax": 2, "decoding_mask": 2}),
}
FIRST, SECOND, THIRD = LABS
TEAM = ["s10", "s11", "s12"]  # for the third lab, which s11 hands in


def hands_in(number, lab):
    """How many of the two exercises, and how many days late. None if nothing is handed in."""
    if (lab, number) in {(THIRD, 10), (THIRD, 12), (SECOND, 20)} or number == 29:
        return None
    return 1 + (number + len(lab)) % 2, {3: 1, 4: 3, 5: 2, 11: 1}.get(number, 0)


def written_mark(number):
    return number % 5 / 2


def expected_row(number):
    """From the policy in words, with none of the grader's code."""
    marks, free, days_late = [], 2, 0
    for lab, out_of in zip(LABS, (25, 22, 22), strict=True):
        author = 11 if lab == THIRD and STUDENTS[number] in TEAM else number
        if (work := hands_in(author, lab)) is None:
            marks.append(0)
            continue
        done, late = work
        points = LABS[lab][1] | {"op_histogram": 6}
        earned = sum(points[name] for name in list(LABS[lab][1])[:done])
        if lab == SECOND:
            earned += written_mark(number)
            earned -= lost_to_the_private_case() if number == 7 else 0
        late -= 2 * ((number, lab) == (5, SECOND))
        days_late += late
        charged, free = max(late - free, 0), max(free - late, 0)
        marks.append(max(earned - min(0.05 * charged, 0.12) * out_of, 0))
    marks[2] = 1.5 if number == 12 else marks[2]
    return [*marks, days_late, sum(filter(None, marks))]


def lost_to_the_private_case():
    """`match_silu` pays its 4 points in proportion to the weight of the matches that it finds."""
    visible = all_labs()[SECOND].exercises["match_silu"].cases
    ours = importlib.import_module(f"{HIDDEN}.silu_pass").LAB.exercises["match_silu"].cases
    matches = sum(case.weight for case in ours if case.judge.kind == "match")
    # The private case and the upgrade's are both like the first visible one.
    return 4 * visible[0].weight / (matches + 2 * visible[0].weight)


def collect(folder, name):
    lab, (due, exercises) = lab_named(name), LABS[name]
    for number, student in enumerate(STUDENTS):
        if work := hands_in(number, name):
            answers = {n: code_reference(lab.module, n).source for n in list(exercises)[: work[0]]}
            if name == SECOND:
                question = next(iter(lab.questions))
                answers[question] = f"{answer_marker(question)}\n\nAnswer {number}"
                answers |= {"match_silu": ONLY_SIGMOID} if number == 7 else {}
            notebook = without_lesson(handed_in(lab, solved=False, **answers))
            collected(folder, student, as_text(notebook), due + work[1], lab)
    return folder


def mark_in_two_sheets(course):
    options = "--lab", 2, "--marker", "one", "--marker", "two", "--anonymous"
    run("compile-grader", "sheets", "--course", course.root, *options)
    for path in (paths := list(course.root.glob("marking/*.xlsx"))):
        book = openpyxl.load_workbook(path)
        for _, _, answer, mark, out_of, _ in book.active.iter_rows():
            if out_of.value == 2:
                mark.value = written_mark(int(answer.value.split()[-1]))
        book.save(path)
    run("compile-grader", "read-sheets", *paths, "--course", course.root)


def upgraded(root):
    """A later version of the package, which has a case with the name of the private one."""
    for name in ("autograder", "course_utils", "notebooks", "solutions"):
        shutil.copytree(CLONE / name, root / name)
    version = root / "course_utils" / "__init__.py"
    version.write_text(version.read_text().replace(__version__, "9.0.0"))
    with (root / "autograder" / "hidden" / "silu_pass.py").open("a") as cases:
        cases.write("@match_silu.like(match_silu.cases[0].function)\n")
        cases.write("def after_a_cosh(y):\n    return y * y.sigmoid(), y.sigmoid() * y\n")
    return {"PYTHONPATH": str(root)}


def test_a_term(tmp_path):
    labs = {lab: {"due": f"{date(2026, 1, due)} 11:00"} for lab, (due, _) in LABS.items()}
    labs[THIRD]["teams"] = "Team"
    late = {"percent_per_day": 5, "max_percent": 12, "free_days": 2}
    settings = {"time_zone": "Europe/Paris", "late": late, "labs": labs}
    course = new_course(tmp_path / "course", **settings)
    people = [f"{s},{'AB'[n % 2]},{'Trio' * (s in TEAM)}" for n, s in enumerate(STUDENTS)]
    (roster := tmp_path / "roster.csv").write_text("\n".join(["Username,Section,Team", *people]))

    grade(collect(tmp_path / FIRST, FIRST), course, "--roster", roster)
    labs[FIRST]["points"] = {"op_histogram": 6}
    configure(course.root, **settings)
    grade(collect(tmp_path / SECOND, SECOND), course)
    mark_in_two_sheets(course)
    add_private_case(course)
    labs[SECOND]["extensions"] = {"s05": 2}
    labs[THIRD]["overrides"] = {"s12": 1.5}
    for own in labs.values():
        own["zero_for_no_work"] = True
    configure(course.root, **settings)
    grade(collect(tmp_path / THIRD, THIRD), course)
    run(
        "compile-grader",
        "regrade",
        "--course",
        course.root,
        "--lab",
        2,
        env=upgraded(tmp_path / "new"),
    )

    assert set(column(course, "version", SECOND).values()) == {"9.0.0", ""}  # or no work
    assert set(column(course, "version", FIRST).values()) == {__version__, ""}
    with (course.root / "term.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["student"] for row in rows] == STUDENTS[::2] + STUDENTS[1::2]
    for row in rows:
        found = [float(row[name]) if row[name] else None for name in (*LABS, "late_days", "total")]
        assert found == pytest.approx(expected_row(int(row["student"][1:])), abs=0.011), row
        assert (row["max_total"], row["pending"]) == ("69", "")
    assert "Means by section" in text_of(course.root / "term.html")
