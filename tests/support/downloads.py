"""Classes as an LMS exports them, and the reading of what goes back."""

import csv
import zipfile

from autograder.build.forms import as_text
from tests.support.hard_submissions import FILE, LAB


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(
                name, content if isinstance(content, str | bytes) else as_text(content)
            )
    return path


def collected(folder, student, text, day, lab=LAB):
    """As nbgrader collects it, handed in on the morning of that day of January."""
    (own := folder / student / lab.name).mkdir(parents=True, exist_ok=True)
    (own / FILE).write_text(text)
    (own / "timestamp.txt").write_text(f"2026-01-0{day} 09:00:00.123456 UTC")
    (own / "submission_secret.txt").write_text(f"{student} {day}")
    return folder


def folders(folder, **texts):
    """A folder for each student."""
    for student, text in texts.items():
        (folder / student).mkdir(parents=True, exist_ok=True)
        (folder / student / FILE).write_text(text)
    return folder


def unzipped(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def canvas_gradebook(students):
    """Its export, for pairs of a sortable name and a user id."""
    rows = [f'"{name}",{number},S{number},u{number},Section 1,,0.00' for name, number in students]
    return "\r\n".join(
        [
            "Student,ID,SIS User ID,SIS Login ID,Section,Lab 2 (771),Current Score",
            ",,,,,Manual Posting,",
            "    Points Possible,,,,,22.00,(read only)",
            *rows,
            '"Student, Test",999,,0a1b2c,Section 1,,',
        ]
    )
