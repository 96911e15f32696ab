"""Find the notebooks in a hand-in that has them zipped, or exported as scripts."""

import contextlib
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from autograder.intake.archives import unpack
from course_utils.errors import CourseError
from course_utils.notebook.reading import (
    NOTEBOOK,
    OTHER_FORMS,
    find_files,
    find_notebooks,
    read_notebook,
)


def in_other_forms(folder: Path) -> Iterator[tuple[Path, Path, Path]]:
    """Each as the file that was handed in, a folder, and the notebook that lies in that folder."""
    for path in find_files(folder, OTHER_FORMS):
        if path.is_symlink():
            continue
        if path.suffix.lower() == ".py":
            yield from ((path, folder, script) for script in _of_a_lab([path]))
            continue
        inside = Path(tempfile.mkdtemp(dir=_scratch().name))
        with contextlib.suppress(CourseError):  # then it is reported as a zip with no notebook
            unpack(path, inside, only=rf"{NOTEBOOK}|\.py")
        found = find_notebooks(inside) or _of_a_lab(find_files(inside, r"\.py"))
        yield from ((path, inside, notebook) for notebook in found)


def _of_a_lab(scripts: list[Path]) -> list[Path]:
    found = []
    for path in scripts:
        with contextlib.suppress(CourseError):
            read_notebook(path)
            found.append(path)
    return found


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="compile-grader-")
