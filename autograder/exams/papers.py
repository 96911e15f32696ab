"""Write the papers and their keys as pages to print."""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from jinja2 import PackageLoader

from autograder.exams.dealing import Slot, deal, slots_for
from autograder.export.feedback import PAGES
from autograder.store.course import Course
from autograder.store.people import Person
from autograder.store.sync import synchronise
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.labs import Lab
from course_utils.harness.questions import Question

_PAGES = PAGES.overlay(loader=PackageLoader("autograder.exams"))


class Paper(NamedTuple):
    number: int
    student: Person
    questions: list[tuple[Slot, Question]]

    @property
    def file(self) -> str:
        name = re.sub(r"[^\w-]+", "_", self.student.label)
        return f"{self.number:03}-{name[:60]}.html"


def write_exam(
    folder: Path,
    course: Course,
    labs: Sequence[Lab],
    seed: int,
    minutes: int,
    tell: Callable[[str], object],
) -> None:
    """Into a new folder, since the keys of an exam that has been sat must never be replaced."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CourseError(f"{folder} is in use. Name a new folder for the exam.")
    people = [person for person in synchronise(course)[0].people.all if person.is_listed]
    if not people:
        raise CourseError("The course has no roster. Give it one, with export --roster.")
    people.sort(key=lambda person: (person.section, person.name.casefold(), person.label))
    names = " ".join(lab.name for lab in labs)
    secret = hashlib.sha256(f"{course.settings.seed} {seed} {names}".encode()).hexdigest()
    slots = slots_for(labs, minutes, secret)
    hands = deal(
        slots, len(people), secret, lambda slot: tell(f"{slot.lab.name}: {slot.kind.name}")
    )
    papers = [
        Paper(number, person, list(zip(slots, hand, strict=True)))
        for number, (person, hand) in enumerate(zip(people, hands, strict=True), 1)
    ]
    # It matches a paper to its key, and is no way back to the course's seed.
    exam = hashlib.sha256(repr(hands).encode()).hexdigest()[:4].upper()
    about = {"exam": exam, "minutes": minutes}
    about["total"] = filled = sum(slot.kind.minutes for slot in slots)
    for template, place in (("paper.html", "papers"), ("key.html", "keys")):
        files = {"all.html": papers} | {paper.file: [paper] for paper in papers}
        for name, own in files.items():
            page = _PAGES.get_template(template).render(papers=own, **about)
            write_atomically(folder / place / name, page, flush=False)
    tell(f"\n{len(papers)} paper(s) of {len(slots)} questions, for {filled} of {minutes} minutes.")
    tell(f"Print {folder / 'papers' / 'all.html'}, and seat students in the order of its numbers.")
    tell(f"The keys are in {folder / 'keys'}.")
