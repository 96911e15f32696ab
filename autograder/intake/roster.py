"""Read a class list: Canvas's gradebook, Moodle's grading worksheet, or any table of students."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from autograder.results import Person
from course_utils.errors import CourseError
from course_utils.files import decode

# Headers are compared without case, spaces or punctuation.
_NAMES = ("student", "fullname", "name", "studentname")
_FIRST_NAMES, _LAST_NAMES = ("firstname", "givenname"), ("lastname", "surname", "familyname")
_LOGINS = (
    *("sisloginid", "sisuserid", "email", "emailaddress", "username", "login"),
    *("id", "idnumber", "studentid"),
)
_KNOWN = {*_NAMES, *_FIRST_NAMES, *_LAST_NAMES, *_LOGINS, "canvasid", "identifier"}
_NOT_STUDENTS = ("points possible", "student, test", "test student", "total")


def read_roster(path: Path) -> list[Person]:
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CourseError(f"{path} is a spreadsheet's own file. Save it as CSV.")
    try:
        header, rows = _table(unicodedata.normalize("NFC", decode(data)))
        people = [_person(header, row, line) for line, row in rows if _plain_cells(row) != header]
    except (CourseError, csv.Error) as problem:
        raise CourseError(f"{path}: {problem}") from None
    if not (found := list(dict.fromkeys(filter(None, people)))):
        raise CourseError(f"{path} lists no students.")
    return found


def _table(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header is the early row that, with some separator, names the most known columns."""
    tables = []
    for separator in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        rows = [(reader.line_num, row) for row in reader]
        tables += [(_plain_cells(row), rows[at + 1 :]) for at, (_, row) in enumerate(rows[:20])]
    header, rows = max(tables, key=lambda t: len(_KNOWN.intersection(t[0])), default=([], []))
    if _KNOWN.isdisjoint(header):
        raise CourseError("no row names a column such as Student, Full name, Email or Username.")
    return header, rows


def _person(header: list[str], row: list[str], line: int) -> Person | None:
    cells = {column: " ".join(cell.split()) for column, cell in zip(header, row, strict=False)}
    if any(cell.strip() for cell in row[len(header) :]):
        raise CourseError(f"line {line} has more cells than the header. Is a name not in quotes?")

    def first(columns: tuple[str, ...]) -> str:
        return next(filter(None, map(cells.get, columns)), "")

    name = first(_NAMES) or f"{first(_FIRST_NAMES)} {first(_LAST_NAMES)}".strip()
    is_canvas = "section" in header and not {"student", "sisloginid"}.isdisjoint(header)
    canvas_id = cells.pop("id", "") if is_canvas else cells.get("canvasid", "")
    person = Person(
        name,
        tuple(_whole(cells[column]) for column in _LOGINS if cells.get(column)),
        _number(canvas_id, r"(\d+)", line),
        _number(cells.get("identifier", ""), r"[^\W\d][^\d]*(\d+)", line),
    )
    return person if re.search(r"\w", str(person)) and name.lower() not in _NOT_STUDENTS else None


def _number(cell: str, pattern: str, line: int) -> str:
    if not cell:
        return ""
    if match := re.fullmatch(pattern, _whole(cell)):
        return match[1]
    raise CourseError(f"line {line} has {cell!r} where an id should be. Export the list again.")


def _whole(cell: str) -> str:
    """A spreadsheet may show an id as 12345.0, or protect it as '12345 or ="12345"."""
    match = re.fullmatch(r"""(?:'|=")?(\d+)(?:[.,]00?)?"?""", cell)
    return match[1] if match else cell


def _plain_cells(row: list[str]) -> list[str]:
    return [re.sub(r"[\W_]", "", cell.casefold()) for cell in row]
