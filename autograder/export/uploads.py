"""Write the tables of marks and the zip files of feedback that each LMS takes in."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from autograder.export.entries import Entry
from autograder.export.feedback import feedback_page
from autograder.export.tables import as_table
from autograder.intake.roster import Roster
from autograder.results import System
from autograder.store.course import Course
from course_utils.files import write_atomically
from course_utils.harness.labs import Lab

FOLDER = "upload"

Rows = list[Iterable[Any]]


@dataclass(frozen=True)
class Returned:
    """What goes back to one student."""

    entry: Entry
    page: str
    id: str  # in the LMS at hand, if they have one

    @property
    def page_for_the_upload(self) -> str:
        """Feedback that goes back to a file is seen by the whole team that handed it in."""
        return feedback_page(self.entry.for_the_whole_team) if self.entry.credit.team else self.page


def write_uploads(course: Course, lab: Lab, pages: list[tuple[Entry, str]], roster: Roster) -> None:
    """One table for each lab, since in Canvas an empty cell would erase another lab's mark."""
    for system, (table, feedback) in _FORMATS.items():
        everyone = [Returned(entry, page, entry.match.ids.get(system, "")) for entry, page in pages]
        with_ids = [each for each in everyone if each.id]
        files = {
            f"{system}.csv": as_table(table(lab, with_ids, roster)) if with_ids else None,
            f"{system}-feedback.zip": _zipped(dict(filter(None, map(feedback, everyone)))),
        }
        for name, content in files.items():
            path = course.root / FOLDER / lab.name / name
            if content is not None:
                write_atomically(path, content)
            elif path.exists():
                nobody = f"neither a download nor the roster gives anyone an id in {system.title()}"
                problem = next(filter(None, (entry.match.problem for entry, _ in pages)), "")
                cause = f"{nobody} beyond doubt" if problem else nobody
                cause = cause if pages else "the lab has no submissions now"
                course.warn(f"{FOLDER}/{lab.name}/{name} is removed: {cause}.")
                path.unlink()


def _canvas_table(lab: Lab, returned: list[Returned], roster: Roster) -> Rows:
    header = "Student", "ID", "SIS User ID", "SIS Login ID", "Section", lab.name
    possible = "    Points Possible", "", "", "", "", returned[0].entry.max_total
    rows = [(r.entry.match.name, r.id, "", "", "", r.entry.marks.total) for r in returned]
    return [header, possible, *rows]


def _canvas_feedback(returned: Returned) -> tuple[str, str] | None:
    """Canvas gives a file back under the name of the student's own, so it has to be a notebook."""
    origin = returned.entry.history.latest_origin(System.CANVAS)
    if origin is None or not origin.upload:
        return None
    # Canvas takes the first two numbers between underscores for the ids, and team_3 ends in one.
    who = f"{re.sub(r'_(?=[0-9])', '', origin.name)}_{origin.id}" if origin.id else origin.name
    name = f"{who}_{origin.upload}_feedback"
    if not origin.file.lower().endswith(".ipynb"):
        return f"{name}.html", returned.page_for_the_upload
    body = _body(returned.page_for_the_upload)
    shown = {"output_type": "display_data", "metadata": {}, "data": {"text/html": body}}
    source = "# Your feedback. Do not save this file over your work, whose name it has."
    cell = {"cell_type": "code", "source": source, "outputs": [shown], "execution_count": None}
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}}
    return f"{name}.ipynb", json.dumps(notebook | {"cells": [cell | {"metadata": {}}]})


def _moodle_table(lab: Lab, returned: list[Returned], roster: Roster) -> Rows:
    """Moodle passes over a row that is older than the mark that it has."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    rows = [(f"Participant {r.id}", r.entry.match.name, r.entry.marks.total, now) for r in returned]
    return [("Identifier", "Full name", "Grade", "Last modified (grade)"), *rows]


def _moodle_feedback(returned: Returned) -> tuple[str, str] | None:
    if not returned.id:
        return None
    name = re.sub(r"[\W_]+", " ", returned.entry.match.name).strip() or "Participant"
    folder = f"{name}_{returned.id}_assignsubmission_file_"
    return f"{folder}/{returned.entry.history.lab}.html", returned.page


def _blackboard_table(lab: Lab, returned: list[Returned], roster: Roster) -> Rows:
    """Blackboard finds a column by the number in its title, and takes feedback only as a cell."""
    own = (title for title in roster.columns if title.startswith(f"{lab.name} [Total Pts"))
    column = next(own, f"{lab.name} [Total Pts: {returned[0].entry.max_total:g} Score]")
    notes = "Grading Notes", "Notes Format", "Feedback to Learner", "Feedback Format"
    rows = [
        (r.id, r.entry.marks.total, "", "SMART_TEXT", _as_one_line(_body(r.page)), "HTML")
        for r in returned
    ]
    return [("Username", column, *notes), *rows]


def _brightspace_table(lab: Lab, returned: list[Returned], roster: Roster) -> Rows:
    """Either id will do. Brightspace's own export puts a # before each, as this does."""
    rows: Rows = [("OrgDefinedId", "Username", f"{lab.name} Points Grade", "End-of-Line Indicator")]
    for each in returned:
        person = each.entry.match.person
        assert person, "an id for Brightspace comes only from the roster"
        ids = [f"#{own}" if own else "" for own in (person.org_defined_id, person.username)]
        rows.append((*ids, each.entry.marks.total, "#"))
    return rows


def _brightspace_feedback(returned: Returned) -> tuple[str, str] | None:
    history = returned.entry.history
    origin = history.latest_origin(System.BRIGHTSPACE)
    if origin is None:
        return None
    return f"{origin.receipt}/{history.lab}-feedback.html", returned.page_for_the_upload


def _body(page: str) -> str:
    return page.partition("<body>")[2].rpartition("</body>")[0]


def _as_one_line(html: str) -> str:
    """In ASCII, so that neither the table's encoding nor its line ends can be misread."""
    lines = (line for line in html.strip().splitlines() if line.strip())
    return "&#10;".join(lines).encode("ascii", "xmlcharrefreplace").decode()


def _zipped(files: dict[str, str]) -> bytes | None:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue() if files else None


Table = Callable[[Lab, list[Returned], Roster], Rows]
Feedback = Callable[[Returned], tuple[str, str] | None]  # a file's name in the zip, and its text

_FORMATS: dict[System, tuple[Table, Feedback]] = {
    System.CANVAS: (_canvas_table, _canvas_feedback),
    System.MOODLE: (_moodle_table, _moodle_feedback),
    System.BLACKBOARD: (_blackboard_table, lambda returned: None),
    System.BRIGHTSPACE: (_brightspace_table, _brightspace_feedback),
}
