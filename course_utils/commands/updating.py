"""Carry a student's work over into a newer version of a lab."""

from pathlib import Path

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell

from course_utils.checking.labs import all_labs
from course_utils.loading.names import names_in
from course_utils.loading.parsing import read_attachments, read_cells
from course_utils.loading.reading import answer_marker


def carried_over(work: Path, original: Path, latest: Path) -> str:
    """The latest notebook, with every cell of `work` that differs from the `original`.

    Those cells keep their order, since a later one may replace or need an earlier one. Where that
    allows it, an answer takes its stub's place. Any other cell goes below the last cell above it
    that the latest notebook has too. Outputs are left behind.
    """
    lab, notebook = all_labs()[latest.stem], nbformat.read(latest, as_version=4)
    given = {source.strip() for source, _ in read_cells(original)} | {""}
    texts = [cell.source.strip() for cell in notebook.cells]
    stubs = {cell.id: index for index, cell in enumerate(notebook.cells)}
    slots, place = [[cell] for cell in notebook.cells], 0
    for (source, is_code), images in zip(read_cells(work), read_attachments(work), strict=True):
        if source.strip() in given:
            place = texts.index(source.strip(), place) if source.strip() in texts[place:] else place
            continue
        names = [name for name in lab.exercises if is_code and name in names_in(source).binds]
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
