"""A student's work folder: copying the labs to it, and carrying work into a newer version."""

import itertools
import shutil
from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell

from course_utils.errors import CourseError
from course_utils.files import NOTEBOOKS, write_atomically
from course_utils.harness.catalogue import with_the_start
from course_utils.harness.labs import Lab
from course_utils.notebook.cells import Cell, read_attachments, read_cells
from course_utils.notebook.migration import dropped_imports, with_todays_imports
from course_utils.notebook.reading import (
    NoLab,
    Notebook,
    answer_marker,
    find_notebooks,
    read_notebook,
)
from course_utils.notebook.releases import lab_cells, newest_of, was_released

PREVIOUS = "previous"


def copy_notebooks(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy each lab that the folder lacks. Return the files made and the files left alone."""
    if folder.exists() and not folder.is_dir():
        raise CourseError(f"{folder} is a file. Name a folder to work in.")
    folder.mkdir(parents=True, exist_ok=True)
    copied, kept = [], []
    for notebook in sorted(NOTEBOOKS.glob("*.ipynb")):
        target = folder / notebook.name
        try:
            with target.open("xb") as file:
                file.write(notebook.read_bytes())
            copied.append(target)
        except FileExistsError:
            kept.append(target)
    return copied, kept


def has_changed(notebook: Path) -> bool:
    """Whether the file has an earlier version's cell or names, or lacks today's newest text."""
    lab = _lab_of(notebook)
    try:
        cells = read_cells(notebook)
    except CourseError:
        return False
    todays, texts = lab_cells(lab.name), {cell.source.strip() for cell in cells}
    others = texts - {cell.source.strip() for cell in todays}
    prose = [c.source.strip() for c in todays if not c.is_code and not _answered_in(c, lab)]
    code = [cell.source for cell in cells if cell.is_code]
    return (
        any(was_released(lab.name, text) for text in others)
        or any(with_todays_imports(source) != source for source in code)
        or newest_of(lab.name, prose) not in texts
    )


def update_notebook(notebook: Path) -> Path:
    """Put the latest version, with the student's work, in its place. Say where the old file is."""
    text = _carried_over(notebook)
    (folder := notebook.with_name(PREVIOUS)).mkdir(exist_ok=True)
    names = (folder / f"{notebook.stem}-{number}.ipynb" for number in itertools.count(1))
    write_atomically(kept := next(name for name in names if not name.exists()), notebook)
    shutil.copystat(notebook, kept)  # or it would pass for the one that was saved last
    write_atomically(notebook, text)
    return kept


def _carried_over(work: Path) -> str:
    """The latest notebook, with every cell of `work` that is the student's own.

    Those cells keep their order, since a later one may replace or need an earlier one. Where that
    allows it, an answer takes its stub's place. Any other cell goes below the last cell above it
    that the latest notebook has too. Outputs are left behind.
    """
    lab = _lab_of(work)
    notebook = nbformat.read(NOTEBOOKS / work.name, as_version=4)
    texts = [cell.source.strip() for cell in notebook.cells]
    stubs = {cell.id: index for index, cell in enumerate(notebook.cells)}
    slots, place = [[cell] for cell in notebook.cells], 0
    for old, images in zip(read_cells(work), read_attachments(work), strict=True):
        source, is_code = old.source, old.is_code
        if not source.strip() or was_released(lab.name, source):
            place = texts.index(source.strip(), place) if source.strip() in texts[place:] else place
            continue
        source, names = with_todays_imports(source) if is_code else source, _answered_in(old, lab)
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
    code = [cell.source for slot in slots for cell in slot if cell.cell_type == "code"]
    if imports := dropped_imports(lab.name, code):
        slots[stubs["setup"]].insert(1, new_code_cell(imports))
    notebook.cells = [cell for slot in slots for cell in slot]
    return nbformat.writes(notebook) + "\n"


def _answered_in(cell: Cell, lab: Lab) -> list[str]:
    """The exercises that the cell defines, or the questions whose answers it is for."""
    if cell.is_code:
        return [name for name in lab.exercises if name in cell.names]
    return [name for name in lab.questions if answer_marker(name) in cell.source]


def _lab_of(notebook: Path) -> Lab:
    return next(lab for lab in with_the_start() if lab.name == notebook.stem)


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
