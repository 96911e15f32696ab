"""A student's work folder: copying the labs to it, and carrying work into a newer version."""

import itertools
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell

from course_utils.errors import CourseError
from course_utils.files import NOTEBOOKS
from course_utils.harness.catalogue import with_the_start
from course_utils.notebook.cells import read_attachments, read_cells
from course_utils.notebook.reading import (
    NoLab,
    Notebook,
    answer_marker,
    find_notebooks,
    read_notebook,
)

ORIGINALS = ".originals"  # each lab as it was copied, to tell the student's cells from the lesson's
PREVIOUS = "previous"


def copy_notebooks(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy each lab that the folder lacks. Return the files made and the files left alone."""
    if folder.exists() and not folder.is_dir():
        raise CourseError(f"{folder} is a file. Name a folder to work in.")
    (folder / ORIGINALS).mkdir(parents=True, exist_ok=True)
    copied, kept = [], []
    for notebook in sorted(NOTEBOOKS.glob("*.ipynb")):
        target = folder / notebook.name
        try:
            with target.open("xb") as file:
                file.write(notebook.read_bytes())
            _original(target).write_bytes(notebook.read_bytes())
            copied.append(target)
        except FileExistsError:
            kept.append(target)
    return copied, kept


def has_changed(notebook: Path) -> bool:
    """Whether the course now has another version of the lab than the one that was copied."""
    original, latest = _original(notebook), NOTEBOOKS / notebook.name
    return original.exists() and original.read_text("utf-8") != latest.read_text("utf-8")


def update_notebook(notebook: Path) -> Path:
    """Put the latest version, with the student's work, in its place. Say where the old file is."""

    latest = NOTEBOOKS / notebook.name
    text = carried_over(notebook, _original(notebook), latest)
    (folder := notebook.with_name(PREVIOUS)).mkdir(exist_ok=True)
    names = (folder / f"{notebook.stem}-{number}.ipynb" for number in itertools.count(1))
    kept = notebook.rename(next(name for name in names if not name.exists()))
    notebook.write_text(text, encoding="utf-8")
    _original(notebook).write_bytes(latest.read_bytes())
    return kept


def carried_over(work: Path, original: Path, latest: Path) -> str:
    """The latest notebook, with every cell of `work` that differs from the `original`.

    Those cells keep their order, since a later one may replace or need an earlier one. Where that
    allows it, an answer takes its stub's place. Any other cell goes below the last cell above it
    that the latest notebook has too. Outputs are left behind.
    """
    lab = next(lab for lab in with_the_start() if lab.name == latest.stem)
    notebook = nbformat.read(latest, as_version=4)
    given = {cell.source.strip() for cell in read_cells(original)} | {""}
    texts = [cell.source.strip() for cell in notebook.cells]
    stubs = {cell.id: index for index, cell in enumerate(notebook.cells)}
    slots, place = [[cell] for cell in notebook.cells], 0
    for old, images in zip(read_cells(work), read_attachments(work), strict=True):
        source, is_code = old.source, old.is_code
        if source.strip() in given:
            place = texts.index(source.strip(), place) if source.strip() in texts[place:] else place
            continue
        names = [name for name in lab.exercises if is_code and name in old.names]
        names += [name for name in lab.questions if not is_code and answer_marker(name) in source]
        if ahead := sorted(stubs.pop(name) for name in names if stubs.get(name, 0) > place):
            place, *others = ahead
            cell = slots[place][0]
            cell.source = source
            for index in others:  # these stubs would replace what the one cell defines
                slots[index].clear()
        else:
            cell = (new_code_cell if is_code else new_markdown_cell)(source)
            slots[place].append(cell)
        if images and not is_code:
            cell["attachments"] = images
    notebook.cells = [cell for slot in slots for cell in slot]
    return nbformat.writes(notebook) + "\n"


def _original(notebook: Path) -> Path:
    return notebook.parent / ORIGINALS / notebook.name


def saved_notebooks(places: list[Path]) -> list[Notebook]:
    """The labs' notebooks in these files and folders. The one that was saved last comes last."""
    notebooks = []
    for place in places:
        if not place.exists():
            raise CourseError(f"{place} does not exist.")
        for path in find_notebooks(place) if place.is_dir() else [place]:
            try:
                notebooks.append(read_notebook(path))
            except CourseError as error:
                if not place.is_dir():
                    raise
                if not isinstance(error, NoLab):
                    print(f"Left out: {error}")
    return sorted(notebooks, key=lambda notebook: notebook.path.stat().st_mtime)
