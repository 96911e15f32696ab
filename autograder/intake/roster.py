"""Read a class list: an LMS's gradebook or grading worksheet, or any table of students."""

import csv
import io
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import chardet

from autograder.results import Person, System
from course_utils.errors import CourseError
from course_utils.files import decode

# Headers are compared without case, spaces or punctuation.
_NAMES = ("student", "fullname", "name", "studentname")
_FIRST_NAMES, _LAST_NAMES = ("firstname", "givenname"), ("lastname", "surname", "familyname")
_LOGINS = (
    *("sisloginid", "sisuserid", "email", "emailaddress", "username", "login"),
    *("id", "idnumber", "studentid", "orgdefinedid"),
)
_KNOWN = {*_NAMES, *_FIRST_NAMES, *_LAST_NAMES, *_LOGINS, "canvasid", "identifier"}
_NOT_STUDENTS = ("points possible", "student, test", "test student", "total")
_CODE_PAGES = ("cp1252", "cp1250", "cp1251")


@dataclass(frozen=True)
class Roster:
    people: list[Person] = field(default_factory=list)
    system: System | None = None  # the LMS that exported it, if its columns say
    columns: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Table:
    titles: list[str]  # the header, as it is written
    rows: list[tuple[int, list[str]]]  # each with its line number

    @property
    def header(self) -> list[str]:
        return _plain_cells(self.titles)

    @property
    def system(self) -> System | None:
        """Any one sign will do, since people delete columns."""
        header = set(self.header)
        has_points = any(_plain_cells(row[:1]) == ["pointspossible"] for _, row in self.rows[:3])
        if has_points or header & {"sisloginid", "sisuserid"} or header >= {"student", "section"}:
            return System.CANVAS
        if header & {"orgdefinedid", "endoflineindicator"}:
            return System.BRIGHTSPACE
        if header >= {"lastaccess", "availability"} or any("[Total Pts" in t for t in self.titles):
            return System.BLACKBOARD
        return None


def read_roster(path: Path) -> Roster:
    try:
        table = _table(path)
        header, system = table.header, table.system
        rows = [(line, row) for line, row in table.rows if _plain_cells(row) != header]
        people = [_person(header, row, line, system is System.CANVAS) for line, row in rows]
    except (CourseError, csv.Error) as problem:
        raise CourseError(f"{path}: {problem}") from None
    if not (found := list(dict.fromkeys(filter(None, people)))):
        raise CourseError(f"{path} lists no students.")
    return Roster(found, system, [title.strip() for title in table.titles])


def _text(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CourseError("it is a spreadsheet's own file. Save it as CSV.")
    # The rest of a roster is English or numbers, so only the names tell of its code page.
    names = b" ".join(word for word in re.split(rb'[\s,;"]', data) if not word.isascii())
    code_page = names and chardet.detect(names, include_encodings=_CODE_PAGES)["encoding"]
    return unicodedata.normalize("NFC", decode(data, code_page or _CODE_PAGES[0]))


def _table(path: Path) -> _Table:
    """The header is the early row that, with some separator, names the most known columns."""
    text, tables = _text(path.read_bytes()), [_Table([], [])]
    for separator in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True
        )
        rows = [(reader.line_num, row) for row in reader]
        tables += [_Table(row, rows[at + 1 :]) for at, (_, row) in enumerate(rows[:20])]
    table = max(tables, key=lambda table: len(_KNOWN.intersection(table.header)))
    if _KNOWN.isdisjoint(table.header):
        raise CourseError("no row names a column such as Student, Full name, Email or Username.")
    return table


def _person(header: list[str], row: list[str], line: int, is_canvas: bool) -> Person | None:
    cells = {column: " ".join(cell.split()) for column, cell in zip(header, row, strict=False)}
    if any(cell.strip() for cell in row[len(header) :]):
        raise CourseError(f"line {line} has more cells than the header. Is a name not in quotes?")

    def first(columns: tuple[str, ...]) -> str:
        return next(filter(None, map(cells.get, columns)), "")

    name = first(_NAMES) or f"{first(_FIRST_NAMES)} {first(_LAST_NAMES)}".strip()
    canvas_id = cells.pop("id", "") if is_canvas else cells.get("canvasid", "")
    # Brightspace puts a # before each id.
    logins = {column: _whole(cells.get(column, "").removeprefix("#")) for column in _LOGINS}
    person = Person(
        name,
        tuple(filter(None, logins.values())),
        _number(canvas_id, r"(\d+)", line),
        _number(cells.get("identifier", ""), r"[^\W\d][^\d]*(\d+)", line),
        username=logins["username"],
        org_defined_id=logins["orgdefinedid"],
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
