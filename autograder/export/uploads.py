"""Write the tables and the zip files of feedback that Canvas and Moodle take in."""

import io
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from autograder.export.marks import Entry
from autograder.export.pages import feedback_page
from autograder.export.tables import as_table
from course_utils.files import write_atomically
from course_utils.harness.labs import Lab

FOLDER = "upload"


def write_uploads(root: Path, lab: Lab, entries: list[Entry]) -> None:
    """One table for each lab, since in Canvas an empty cell would erase another lab's mark."""
    canvas = [entry for entry in entries if entry.match.canvas_id]
    moodle = [entry for entry in entries if entry.match.moodle_id]
    files: dict[str, str | bytes | None] = {
        "canvas.csv": _canvas_table(lab, canvas) if canvas else None,
        "canvas-feedback.zip": _zipped(dict(filter(None, map(_canvas_feedback, canvas)))),
        "moodle.csv": _moodle_table(moodle) if moodle else None,
        "moodle-feedback.zip": _zipped(dict(_moodle_feedback(lab, entry) for entry in moodle)),
    }
    for name, content in files.items():
        path = root / FOLDER / lab.name / name
        if content is None:  # an earlier export's file would be out of date
            path.unlink(missing_ok=True)
        else:
            write_atomically(path, content)


def _canvas_table(lab: Lab, entries: Iterable[Entry]) -> str:
    header = "Student", "ID", "SIS User ID", "SIS Login ID", "Section", lab.name
    possible = "    Points Possible", "", "", "", "", lab.points + sum(lab.questions.values())
    rows = [(e.match.name, e.match.canvas_id, "", "", "", e.total) for e in entries]
    return as_table([header, possible, *rows])


def _moodle_table(entries: Iterable[Entry]) -> str:
    """Moodle passes over a row that is older than the mark that it has."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    rows = [(f"Participant {e.match.moodle_id}", e.match.name, e.total, now) for e in entries]
    return as_table([("Identifier", "Full name", "Grade", "Last modified (grade)"), *rows])


def _canvas_feedback(entry: Entry) -> tuple[str, str] | None:
    """Canvas gives a file back under the name of the student's own, so it has to be a notebook."""
    if (origin := entry.match.origin) is None or not origin.upload:
        return None
    page, name = feedback_page(entry.result, entry.marks), f"{origin.label}_{origin.upload}"
    if not origin.file.lower().endswith(".ipynb"):
        return f"{name}_feedback.html", page
    body = page.partition("<body>")[2].rpartition("</body>")[0]
    shown = {"output_type": "display_data", "metadata": {}, "data": {"text/html": body}}
    source = "# Your feedback. Do not save this file over your work, whose name it has."
    cell = {"cell_type": "code", "source": source, "outputs": [shown], "execution_count": None}
    notebook = {"nbformat": 4, "nbformat_minor": 4, "metadata": {}}
    return f"{name}_feedback.ipynb", json.dumps(notebook | {"cells": [cell | {"metadata": {}}]})


def _moodle_feedback(lab: Lab, entry: Entry) -> tuple[str, str]:
    name = re.sub(r"[\W_]+", " ", entry.match.name).strip() or "Participant"
    folder = f"{name}_{entry.match.moodle_id}_assignsubmission_file_"
    return f"{folder}/{lab.name}.html", feedback_page(entry.result, entry.marks)


def _zipped(files: Mapping[str, str]) -> bytes | None:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return packed.getvalue() if files else None
