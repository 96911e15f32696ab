"""Read a class list: an LMS's gradebook or grading worksheet, or any table of students."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from autograder.intake.tables import Table, plain_title, read_table
from autograder.results import Person, System
from course_utils.errors import CourseError

_NAMES = ("student", "fullname", "name", "studentname")
_FIRST_NAMES, _LAST_NAMES = ("firstname", "givenname"), ("lastname", "surname", "familyname")
_LOGINS = (
    *("sisloginid", "sisuserid", "email", "emailaddress", "username", "login", "loginid"),
    *("id", "idnumber", "studentid", "orgdefinedid"),
)
_KNOWN = {*_NAMES, *_FIRST_NAMES, *_LAST_NAMES, *_LOGINS, "canvasid", "canvasuserid", "identifier"}
_NOT_STUDENTS = ("points possible", "student, test", "test student", "total")
_SECTIONS = ("section", "sections")


@dataclass(frozen=True)
class Roster:
    people: list[Person] = field(default_factory=list)
    system: System | None = None  # the LMS that exported it, if its columns say
    columns: list[str] = field(default_factory=list)

    def has_column(self, title: str) -> bool:
        return plain_title(title) in map(plain_title, self.columns)


def read_roster(path: Path) -> Roster:
    try:
        table = read_table(path, _KNOWN)
        if _KNOWN.isdisjoint(header := table.header):
            raise CourseError(
                "no row names a column such as Student, Full name, Email or Username."
            )
        system = _system_of(table)
        rows = [(line, row) for line, row in table.rows if list(map(plain_title, row)) != header]
        people = [_person(header, row, line, system is System.CANVAS) for line, row in rows]
    except CourseError as problem:
        raise CourseError(f"{path}: {problem}") from None
    if not (found := list(dict.fromkeys(filter(None, people)))):
        raise CourseError(f"{path} lists no students.")
    return Roster(found, system, [title.strip() for title in table.titles])


def cell_of(person: Person, title: str) -> str:
    return person.cells.get(plain_title(title), "")


def section_of(person: Person) -> str:
    return next(filter(None, map(person.cells.get, _SECTIONS)), "")


def _system_of(table: Table) -> System | None:
    """Any one sign will do, since people delete columns."""
    header = set(table.header)
    has_points = any(plain_title("".join(row[:1])) == "pointspossible" for _, row in table.rows[:3])
    if has_points or header & {"sisloginid", "sisuserid"} or header >= {"student", "section"}:
        return System.CANVAS
    if header & {"orgdefinedid", "endoflineindicator"}:
        return System.BRIGHTSPACE
    if header >= {"lastaccess", "availability"} or any("[Total Pts" in t for t in table.titles):
        return System.BLACKBOARD
    return None


def _person(header: list[str], row: list[str], line: int, is_canvas: bool) -> Person | None:
    cells = {column: " ".join(cell.split()) for column, cell in zip(header, row, strict=False)}
    if any(cell.strip() for cell in row[len(header) :]):
        raise CourseError(f"line {line} has more cells than the header. Is a name not in quotes?")

    def first(columns: tuple[str, ...]) -> str:
        return next(filter(None, map(cells.get, columns)), "")

    name = first(_NAMES) or f"{first(_FIRST_NAMES)} {first(_LAST_NAMES)}".strip()
    canvas_id = cells.pop("id", "") if is_canvas else first(("canvasid", "canvasuserid"))
    # Brightspace puts a # before each id.
    logins = {column: _whole(cells.get(column, "").removeprefix("#")) for column in _LOGINS}
    person = Person(
        name,
        tuple(filter(None, logins.values())),
        _number(canvas_id, r"(\d+)", line),
        _number(cells.get("identifier", ""), r"[^\W\d][^\d]*(\d+)", line),
        username=logins["username"],
        org_defined_id=logins["orgdefinedid"],
        cells=cells,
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
