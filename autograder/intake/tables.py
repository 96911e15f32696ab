"""Read a table as people save one: from Excel, or as CSV with any separator and any title rows."""

import csv
import io
import re
import unicodedata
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
    tab: str = ""  # its name, in a workbook

    @property
    def header(self) -> list[str]:
        return list(map(plain_title, self.titles))


def read_tables(path: Path, known: Set[str]) -> list[Table]:
    """One for each tab. Its header is the early row that names the most of the `known` columns."""

    def best(readings: list[Rows], tab: str = "") -> Table:
        tables = [Table([], readings[0], tab)]
        for rows in readings:
            early = enumerate(rows[:MAX_TITLE_ROWS])
            tables += [Table(row, rows[at + 1 :], tab) for at, (_, row) in early]
        return max(tables, key=lambda table: len(known & set(table.header)))

    data = path.read_bytes()
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise CourseError("it is an old spreadsheet's own file. Save it as CSV.")
    if data.startswith(b"PK\x03\x04"):
        return [best([rows], tab) for tab, rows in _tabs(data).items()]
    return [best(_with_each_separator(_text(data)))]


def plain_title(title: str) -> str:
    """Headers are compared without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", title.casefold())


def _with_each_separator(text: str) -> list[Rows]:
    readers = (
        csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        for separator in ",;\t|"
    )
    try:
        return [list(enumerate(reader, 1)) for reader in readers]
    except csv.Error as error:
        raise CourseError(str(error)) from None


def _tabs(data: bytes) -> dict[str, Rows]:
    import openpyxl  # late, since it takes a while to import

    try:
        values, formulas = (
            openpyxl.load_workbook(io.BytesIO(data), data_only=only) for only in (True, False)
        )
    except Exception as error:  # the library has no one class for what it cannot read
        cause = str(error).partition("\n")[0]
        raise CourseError(f"it cannot be read as .xlsx ({cause}). Save it as CSV.") from None
    return {
        tab.title: [
            (number, [_as_shown(cell, formulas[tab.title]) for cell in row])
            for number, row in enumerate(tab.iter_rows(), 1)
        ]
        for tab in values.worksheets
    }


def _as_shown(cell: Any, formulas: Any) -> str:
    """A formula that was never worked out stays as its text, and 100% is not taken for 1."""
    if cell.value is None:  # a formula whose result is the empty text has a type of its own
        return str(formulas[cell.coordinate].value or "") if cell.data_type == "n" else ""
    is_percentage = cell.data_type == "n" and "%" in cell.number_format
    return f"{100 * cell.value:g}%" if is_percentage else str(cell.value)


def _text(data: bytes) -> str:
    # Most of a table is English or numbers, so only its other words tell of its code page.
    words = b" ".join(word for word in re.split(rb'[\s,;"]', data) if not word.isascii())
    code_page = words and chardet.detect(words, include_encodings=_CODE_PAGES)["encoding"]
    return unicodedata.normalize("NFC", decode(data, code_page or _CODE_PAGES[0]))
