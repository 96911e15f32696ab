"""Who the students are: roster.csv, and in origins.json the name that an LMS gave each upload."""

import json
from dataclasses import asdict
from pathlib import Path

from autograder.intake.roster import read_roster
from autograder.results import Origin, Person
from autograder.store.course import Course
from course_utils.errors import CourseError
from course_utils.files import write_atomically

ORIGINS = "origins.json"

Origins = dict[tuple[str, str | None], Origin]

ROSTER = "roster.csv"


def read_origins(root: Path) -> Origins:
    path = root / ORIGINS
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != 1:
            raise CourseError(f"{path} was written by a newer grader.")
        return {(e.pop("student"), e.pop("lab")): Origin(**e) for e in content["origins"]}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        remedy = "Delete it, and grade the downloads again."
        raise CourseError(f"{path} is damaged ({error!r}). {remedy}") from None


def add_origins(root: Path, new: Origins) -> None:
    """Canvas numbers its files in order, so an older download does not undo a newer one."""
    origins = read_origins(root)
    for key, origin in new.items():
        old = origins.get(key, origin)
        if not (origin.upload and old.upload and int(origin.upload) < int(old.upload)):
            origins[key] = origin
    if origins:
        entries = [{"student": who, "lab": lab, **asdict(o)} for (who, lab), o in origins.items()]
        write_atomically(root / ORIGINS, json.dumps({"format": 1, "origins": entries}, indent=1))


def known_students(origins: Origins) -> dict[tuple[str, str], str]:
    """The course's students, by an LMS and their id in it."""
    return {(o.system, o.id): student for (student, _), o in origins.items() if o.id}


def keep_roster(path: Path, root: Path) -> None:
    """Make it the course's roster, if it can be read."""
    read_roster(path)
    write_atomically(root / ROSTER, path.read_bytes())


def course_roster(course: Course) -> list[Person]:
    path = course.root / ROSTER
    return read_roster(path) if path.exists() else []
