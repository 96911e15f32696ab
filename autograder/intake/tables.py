"""Read a table as people save one: from Excel, or as CSV with any separator and any title rows."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet

from course_utils.errors import CourseError
from course_utils.files import decode

MAX_TITLE_ROWS = 20

_CODE_PAGES = ("cp1252", "cp1250", "cp1251")

Rows = list[tuple[int, list[str]]]  # each with its number, as a spreadsheet shows it


@dataclass(frozen=True)
class Table:
    titles: list[str]  # the header, as it is written
    rows: Rows

    @property
    def header(self) -> list[str]:
        return list(map(plain_title, self.titles))


def read_table(path: Path, known: Set[str]) -> Table:
    """The header is the early row that names the most of the `known` columns."""
    tables = [Table([], [])]
    for rows in _readings(path.read_bytes()):
        tables += [Table(row, rows[at + 1 :]) for at, (_, row) in enumerate(rows[:MAX_TITLE_ROWS])]
    return max(tables, key=lambda table: len(known & set(table.header)))


def plain_title(title: str) -> str:
    """Headers are compared without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", title.casefold())


def _readings(data: bytes) -> list[Rows]:
    """One for each sheet of a workbook, or for each separator that a text may have."""
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise CourseError("it is an old spreadsheet's own file. Save it as CSV.")
    if data.startswith(b"PK\x03\x04"):
        return _sheets(data)
    text = _text(data)
    readers = (
        csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        for separator in ",;\t|"
    )
    try:
        return [list(enumerate(reader, 1)) for reader in readers]
    except csv.Error as error:
        raise CourseError(str(error)) from None


def _sheets(data: bytes) -> list[Rows]:
    import openpyxl  # late, since it takes a while to import

    try:
        books = [openpyxl.load_workbook(io.BytesIO(data), data_only=only) for only in (True, False)]
    except (zipfile.BadZipFile, KeyError, OSError, ValueError):
        raise CourseError("it is a spreadsheet's own file, and no .xlsx. Save it as CSV.") from None
    return [_rows_of(*both) for both in zip(*books, strict=True)]


def _rows_of(values: Any, formulas: Any) -> Rows:
    """A formula that was never worked out stays as its text, and is not taken for a blank."""
    for cell in (cell for row in values.iter_rows() for cell in row):
        # One whose result is the empty text has a type of its own.
        if cell.value is None and cell.data_type == "n" and formulas[cell.coordinate].value:
            cell.value = formulas[cell.coordinate].value
    return list(enumerate((["" if v is None else str(v) for v in row] for row in values.values), 1))


def _text(data: bytes) -> str:
    # Most of a table is English or numbers, so only its other words tell of its code page.
    words = b" ".join(word for word in re.split(rb'[\s,;"]', data) if not word.isascii())
    code_page = words and chardet.detect(words, include_encodings=_CODE_PAGES)["encoding"]
    return unicodedata.normalize("NFC", decode(data, code_page or _CODE_PAGES[0]))
