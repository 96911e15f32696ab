"""Read a class list: an LMS's gradebook or grading worksheet, or any table of students."""

import hashlib
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from autograder.intake.tables import Table, plain_title, read_tables
from autograder.results import System
from course_utils.errors import CourseError

_NAMES = ("student", "fullname", "name", "studentname", "nom")
_FIRST_NAMES = ("firstname", "givenname", "vorname", "prénom", "nombre")
_LAST_NAMES = ("lastname", "surname", "familyname", "nachname", "nomdefamille", "apellidos")
_LOGINS = (
    *("username", "sisloginid", "login", "loginid", "email", "emailaddress"),
    *("sisuserid", "orgdefinedid", "idnumber", "studentid", "id"),
)
_CANVAS_IDS, _SECTIONS = ("canvasid", "canvasuserid"), ("section", "sections")
_ANY_NAME = {*_NAMES, *_FIRST_NAMES, *_LAST_NAMES}
_KNOWN = {*_ANY_NAME, *_LOGINS, *_CANVAS_IDS, "identifier"}
_NOT_STUDENTS = ("points possible", "student, test", "test student", "total")

Cells = dict[str, str]  # a row, by the plain titles of its columns


@dataclass(frozen=True)
class Listing:
    """What a roster says of who one student is."""

    name: str
    logins: tuple[str, ...] = ()  # with email addresses and student numbers
    canvas_id: str = ""
    moodle_id: str = ""  # for one assignment
    username: str = field(default="", compare=False)  # these two are among the logins
    org_defined_id: str = field(default="", compare=False)
    section: str = field(default="", compare=False)

    def __str__(self) -> str:
        ids = filter(None, (*self.logins, self.canvas_id, self.moodle_id))
        return f"{self.name} ({found})".strip() if (found := next(ids, "")) else self.name


@dataclass(frozen=True)
class Roster:
    rows: dict[Listing, list[Cells]]  # a student may be listed more than once
    system: System | None  # the LMS that exported it, if its columns say
    columns: list[str]
    digest: str

    def has_column(self, title: str) -> bool:
        return plain_title(title) in map(plain_title, self.columns)

    def column(self, title: str) -> list[list[str]]:
        """For each student in turn, their cells in it that are not empty."""
        key = plain_title(title)
        return [[row[key] for row in own if row.get(key)] for own in self.rows.values()]

    @property
    def may_hold_names(self) -> list[str]:
        """If no column is known to have the names: those that are not known at all."""
        unknown = [t for t in self.columns if plain_title(t) not in {*_KNOWN, *_SECTIONS, ""}]
        is_anonymous = any(row.moodle_id for row in self.rows)
        return [] if is_anonymous or _ANY_NAME & set(map(plain_title, self.columns)) else unknown


def read_roster(path: Path) -> Roster:
    """A workbook may have a tab for each section."""
    rows = defaultdict(list)
    try:
        tables = read_tables(path, _KNOWN)
        best = max(tables, key=lambda table: len(_KNOWN & set(table.header)))
        if not (known := _KNOWN & set(best.header)):
            raise CourseError(
                "no row names a column such as Student, Full name, Email or Username."
            )
        system = _system_of(best)
        for table in (table for table in tables if _KNOWN & set(table.header) == known):
            for line, row in table.rows:
                cells = _cells(table.header, row, line)
                is_header = list(map(plain_title, row)) == table.header
                if not is_header and (listing := _listing(cells, line, system is System.CANVAS)):
                    rows[listing].append(cells)
    except CourseError as problem:
        raise CourseError(f"{path}: {problem}") from None
    if not rows:
        raise CourseError(f"{path} lists no students.")
    digest = hashlib.sha256(path.read_bytes()).hexdigest()[:12]
    return Roster(dict(rows), system, [title.strip() for title in best.titles], digest)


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


def _cells(header: list[str], row: list[str], line: int) -> Cells:
    if any(cell.strip() for cell in row[len(header) :]):
        raise CourseError(f"line {line} has more cells than the header. Is a name not in quotes?")
    return {column: " ".join(cell.split()) for column, cell in zip(header, row, strict=False)}


def _listing(cells: Cells, line: int, is_canvas: bool) -> Listing | None:
    def first(columns: tuple[str, ...]) -> str:
        return next(filter(None, map(cells.get, columns)), "")

    given, family = first(_FIRST_NAMES), first(_LAST_NAMES)
    name = first(_NAMES) or f"{given} {family}".strip()
    if given not in name and not family:  # beside Vorname, Name is the surname
        name = f"{given} {name}"
    canvas_id = cells.pop("id", "") if is_canvas else first(_CANVAS_IDS)
    # Brightspace puts a # before each id.
    logins = {column: _whole(cells.get(column, "").removeprefix("#")) for column in _LOGINS}
    listing = Listing(
        name,
        tuple(filter(None, logins.values())),
        _number(canvas_id, r"(\d+)", line),
        _number(cells.get("identifier", ""), r"[^\W\d][^\d]*(\d+)", line),
        username=logins["username"],
        org_defined_id=logins["orgdefinedid"],
        section=first(_SECTIONS),
    )
    return listing if re.search(r"\w", str(listing)) and name.lower() not in _NOT_STUDENTS else None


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
