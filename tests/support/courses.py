"""Make courses for tests, and read what was exported from them."""

import csv
import json
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from autograder.store.course import CONFIG, CONFIG_TEXT, open_course
from autograder.store.settings import SETTINGS, write_settings
from tests.support.commands import run
from tests.support.hard_submissions import LAB

SEED = 5  # tests that share it share a lab's prepared cases


def new_course(root, **settings):
    """A course that has the lab of the hard submissions."""
    shutil.copytree(_template().name, root)
    configure(root, **settings)
    return open_course(root)


def configure(root, **settings):
    (root / SETTINGS).write_text(json.dumps({"format": 1, "seed": SEED, **settings}))


def export(course, *options, **settings):
    """With `settings`, these are first put in course.json, in place of what it has."""
    if settings:
        configure(course.root, **settings)
    return run("compile-grader", "export", "--course", course.root, *options)


def column(course, name, lab=LAB.name):
    """Of grades.csv, by student."""
    return {student: row[name] for (student, of), row in rows(course).items() if of == lab}


@cache
def _template():
    folder = tempfile.TemporaryDirectory()
    write_settings(root := Path(folder.name), SEED)
    (root / CONFIG).write_text(CONFIG_TEXT)
    open_course(root).add_lab(LAB)
    return folder


def grade(folder, course, *options, **settings):
    return run("compile-grader", "grade", folder, "--course", course.root, *options, **settings)


def entries(course):
    grades = json.loads((course.root / "grades.json").read_text())
    assert grades["format"] == 1
    return {(entry["student"], entry["lab"]): entry for entry in grades["submissions"]}


def rows(course, name="grades.csv"):
    with (course.root / name).open(encoding="utf-8", newline="") as file:
        return {(row["student"], row["lab"]): row for row in csv.DictReader(file)}


def page(course, student):
    path = course.notebook("feedback", LAB.name, student).with_suffix(".html")
    return path.read_text(encoding="utf-8")


def text_of(path):
    """A page without its tags, on one line."""
    return " ".join(re.sub(r"<[^>]*>", " ", path.read_text(encoding="utf-8")).split())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def as_far_as(stored, now):
    """Today's rows, in the stored ones' columns. A later version may add columns."""
    return {key: {column: now[key][column] for column in row} for key, row in stored.items()}


def with_late_penalty(course, due_day):
    """nbgrader's own: late work earns nothing. The lab is due at noon on that day of January."""
    with (course.root / CONFIG).open("a") as config:
        config.write("c.LateSubmissionPlugin.penalty_method = 'zero'\n")
    with course.gradebook() as gradebook:
        gradebook.update_or_create_assignment(LAB.name, duedate=f"2026-01-0{due_day} 12:00:00 UTC")
    return course
