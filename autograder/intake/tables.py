"""Read a table as people save one: from Excel, or as CSV with any separator and any title rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from course_utils.errors import CourseError
from course_utils.files import decode

MAX_TITLE_ROWS = 20

_CODE_PAGES = "windows-1252", "windows-1250", "windows-1251"
_WORKBOOKS = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"  # by content: Blackboard's ".xls" is text

Rows = list[tuple[int, list[str]]]  # each with its number, as a spreadsheet shows it


@dataclass(frozen=True)
class Table:
    titles: list[str]  # the header, as it is written
    rows: Rows
    tab: str = ""  # its name, in a workbook

    @property
    def header(self) -> list[str]:
        return list(map(plain_title, self.titles))


def _values_by_tab(data: bytes) -> dict[str, Rows]:
    """Of an .xlsx, .xls or .ods file, which keeps every number as a float, ids too."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        tabs = list(map(book.get_sheet_by_name, book.sheet_names))
    except CalamineError as error:
        raise CourseError(f"it cannot be read as a workbook ({error}). Save it as CSV.") from None
    if not tabs:
        raise CourseError("it is a workbook with no tab. Save it as CSV.")
    values = {tab.name: enumerate(tab.to_python(skip_empty_area=False), 1) for tab in tabs}
    return {
        name: [(number, [str(plain_number(cell)) for cell in row]) for number, row in rows]
        for name, rows in values.items()
    }


def read_tables(
    path: Path, known: Set[str], read_workbook: Callable[[bytes], dict[str, Rows]] = _values_by_tab
) -> list[Table]:
    """One for each tab. Its header is the early row that names the most of the `known` columns."""

    def best(readings: list[Rows], tab: str = "") -> Table:
        tables = [Table([], readings[0], tab)]
        for rows in readings:
            early = enumerate(rows[:MAX_TITLE_ROWS])
            tables += [Table(row, rows[at + 1 :], tab) for at, (_, row) in early]
        return max(tables, key=lambda table: len(known & set(table.header)))

    data = path.read_bytes()
    if data.startswith(_WORKBOOKS):
        return [best([rows], tab) for tab, rows in read_workbook(data).items()]
    text = unicodedata.normalize("NFC", decode(data, _CODE_PAGES))
    return [best(_with_each_separator(text))]


def plain_title(title: str) -> str:
    """Headers are compared without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", title.casefold())


def plain_number(value: object) -> object:
    """A whole number without its ".0". Anything else stays as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _with_each_separator(text: str) -> list[Rows]:
    readers = (
        csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        for separator in ",;\t|"
    )
    try:
        return [list(enumerate(reader, 1)) for reader in readers]
    except csv.Error as error:
        raise CourseError(str(error)) from None
