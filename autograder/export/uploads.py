"""Write the tables of marks and the zip files of feedback that each LMS takes in.

They follow `abstract_assignment.rb` and `gradebook_importer.rb` in instructure/canvas-lms,
`importgradeslib.php` and `importziplib.php` in Moodle's `mod/assign`, Blackboard's help page
"Uploading or Downloading Grade Center Items for Working Offline", and D2L's "Importing grades".
"""

import io
import json
import re
import textwrap
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Any

from bs4 import BeautifulSoup

from autograder.export.entries import Entry
from autograder.export.feedback import feedback_page
from autograder.export.tables import as_table
from autograder.results import Origin, System
from autograder.store.course import Course
from autograder.store.marks import Final
from course_utils.files import write_atomically

FOLDER = "upload"
# Moodle's newest importer takes a 0 for no mark. It keeps five decimals, so this is stored as 0.
MOODLES_ZERO = "0.000001"

Rows = list[Iterable[Any]]
Named = tuple[str, str | bytes]  # a file's name in a zip, and its content


@dataclass(frozen=True)
class Returned:
    """A final mark, as it goes back to one student."""

    entry: Entry
    total: float | None  # None if they are excused
    page: str
    id: str  # in the LMS at hand, if they have one

    @property
    def page_for_the_upload(self) -> str:
        """Feedback that goes back to a file is seen by the whole team that handed it in."""
        return feedback_page(self.entry, for_the_team=True) if self.entry.team else self.page

    def origins(self, system: System) -> list[Origin]:
        """The latest first. In a team, their own go before the others'."""
        own = self.entry.person.origins
        return sorted(self.entry.work.latest_origins(system), key=lambda each: each not in own)


def write_uploads(course: Course, lab: str, pages: Mapping[Entry, str]) -> None:
    """A held mark has no row, so the LMS keeps whatever it has."""
    final = [
        (e, e.outcome.total, page) for e, page in pages.items() if isinstance(e.outcome, Final)
    ]
    for system, (table, feedback) in _FORMATS.items():
        everyone = [Returned(*each, each[0].ids.get(system, "")) for each in final]
        # Only Canvas's table can say that a student is excused.
        rows = [r for r in everyone if r.id and (r.total is not None or system is System.CANVAS)]
        files = {
            f"{system}.csv": as_table(table(lab, rows)) if rows else None,
            f"{system}-feedback.zip": _zipped(dict(filter(None, map(feedback, everyone)))),
        }
        for name, content in files.items():
            if content is None:
                (course.root / FOLDER / lab / name).unlink(missing_ok=True)
            else:
                write_atomically(course.root / FOLDER / lab / name, content)


def _canvas_table(lab: str, returned: list[Returned]) -> Rows:
    header = "Student", "ID", "SIS User ID", "SIS Login ID", "Section", lab
    possible = "    Points Possible", "", "", "", "", returned[0].entry.max_total
    rows = [
        (r.entry.person.name, r.id, "", "", "", "EX" if r.total is None else r.total)
        for r in returned
    ]
    return [header, possible, *rows]


def _canvas_feedback(returned: Returned) -> Named | None:
    """Canvas gives a file back under the name of the student's own, so it must be of that kind."""
    for origin in returned.origins(System.CANVAS):
        suffix = PurePath(origin.file.lower()).suffix
        if origin.upload and (as_that_kind := _KINDS_OF_FILE.get(suffix)):
            # Canvas takes the first two numbers between underscores for ids. team_3 ends in one.
            who = (
                f"{re.sub(r'_(?=[0-9])', '', origin.name)}_{origin.id}"
                if origin.id
                else origin.name
            )
            content = as_that_kind(returned.page_for_the_upload)
            return f"{who}_{origin.upload}_feedback{suffix}", content
    return None


def _moodle_table(lab: str, returned: list[Returned]) -> Rows:
    """Moodle passes over a row that is older than the mark that it has."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    rows = [
        (f"Participant {r.id}", r.entry.person.name, r.total or MOODLES_ZERO, now) for r in returned
    ]
    return [("Identifier", "Full name", "Grade", "Last modified (grade)"), *rows]


def _moodle_feedback(returned: Returned) -> Named | None:
    if not returned.id:
        return None
    name = re.sub(r"[\W_]+", " ", returned.entry.person.name).strip() or "Participant"
    return f"{name}_{returned.id}_assignsubmission_file_/{returned.entry.lab}.html", returned.page


def _blackboard_table(lab: str, returned: list[Returned]) -> Rows:
    """Blackboard finds a column by the number in its title, and takes feedback only as a cell."""
    roster = returned[0].entry.work.record.roster
    titles = roster.columns if roster else []
    own = (title for title in titles if title.startswith(f"{lab} [Total Pts"))
    column = next(own, f"{lab} [Total Pts: {returned[0].entry.max_total:g} Score]")
    notes = "Grading Notes", "Notes Format", "Feedback to Learner", "Feedback Format"
    rows = [
        (r.id, r.total, "", "SMART_TEXT", _as_one_line(_body(r.page)), "HTML") for r in returned
    ]
    return [("Username", column, *notes), *rows]


def _brightspace_table(lab: str, returned: list[Returned]) -> Rows:
    """Either id will do. Brightspace's own export puts a # before each, as this does."""
    rows: Rows = [("OrgDefinedId", "Username", f"{lab} Points Grade", "End-of-Line Indicator")]
    for each in returned:
        listed = [(row.org_defined_id, row.username) for row in each.entry.person.rows]
        ids = next((pair for pair in listed if each.id in pair), ("", each.id))
        rows.append((*(f"#{own}" if own else "" for own in ids), each.total, "#"))
    return rows


def _brightspace_feedback(returned: Returned) -> Named | None:
    if not (origins := returned.origins(System.BRIGHTSPACE)):
        return None
    return f"{origins[0].receipt}/{returned.entry.lab}-feedback.html", returned.page_for_the_upload


def _as_notebook(page: str) -> str:
    shown = {"output_type": "display_data", "metadata": {}, "data": {"text/html": _body(page)}}
    source = "# Your feedback. Do not save this file over your work, whose name it has."
    cell = {"cell_type": "code", "source": source, "outputs": [shown], "execution_count": None}
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}}
    return json.dumps(notebook | {"cells": [cell | {"metadata": {}}]})


def _as_text(page: str) -> str:
    spaced = _body(page).replace("</td>", "</td>  ").replace("</th>", "</th>  ")
    return re.sub(r"\n\s*\n", "\n\n", BeautifulSoup(spaced, "html.parser").get_text()).strip()


def _body(page: str) -> str:
    return page.partition("<body>")[2].rpartition("</body>")[0]


def _as_one_line(html: str) -> str:
    """In ASCII, so that neither the table's encoding nor its line ends can be misread."""
    lines = (line for line in html.strip().splitlines() if line.strip())
    return "&#10;".join(lines).encode("ascii", "xmlcharrefreplace").decode()


def _zipped(files: Mapping[str, str | bytes]) -> bytes | None:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue() if files else None


_KINDS_OF_FILE: dict[str, Callable[[str], str | bytes]] = {
    ".ipynb": _as_notebook,
    ".json": _as_notebook,
    ".html": str,
    ".txt": _as_text,
    ".py": lambda page: textwrap.indent(_as_text(page), "# "),
    ".zip": lambda page: _zipped({"feedback.html": page}) or b"",
}

Table = Callable[[str, list[Returned]], Rows]
Feedback = Callable[[Returned], Named | None]

_FORMATS: dict[System, tuple[Table, Feedback]] = {
    System.CANVAS: (_canvas_table, _canvas_feedback),
    System.MOODLE: (_moodle_table, _moodle_feedback),
    System.BLACKBOARD: (_blackboard_table, lambda returned: None),
    System.BRIGHTSPACE: (_brightspace_table, _brightspace_feedback),
}
