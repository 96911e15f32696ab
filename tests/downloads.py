"""Classes as Canvas and Moodle export them, and the reading of what goes back."""

import csv
import zipfile

from autograder.build.forms import as_text


def zipped(path, files):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(
                name, content if isinstance(content, str | bytes) else as_text(content)
            )
    return path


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
