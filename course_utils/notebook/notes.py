"""What the grader has to say about a submission. Code reads a note's kind, and people its text."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, unique
from typing import Any

from course_utils.errors import CourseError, cause_of


@unique
class NoteKind(Enum):
    """A course stores the name of a kind. Its value is the wording, which is free to change."""

    # A file that cannot be used
    UNREADABLE = "{file} cannot be read: {reason}."
    NOT_A_FILE = "{file} is not a regular file."
    LINK_OUTSIDE = "{file} is a link to a file outside the student's folder."
    NOT_JSON = "{file} is not a notebook: it is not whole JSON ({reason})."
    NO_CELLS = "{file} is not a notebook of format 4: it has no list of cells."
    CELL_NOT_TEXT = "{file} is not a notebook: cell {cell} does not hold text."
    OVER_LIMIT = "{file} has {amount:,} {unit}, and the limit is {limit:,}."
    TOO_DEEP = "{file} is nested more deeply than the limit of {limit} levels."
    NO_LAB = "{file} belongs to no lab: it has none of the course's exercises."
    BAD_TIMESTAMP = "The timestamp.txt beside {file} holds no time."
    # A student's files
    EMPTY_FOLDER = "The student's folder holds no notebook."
    ONLY_OTHER_FILES = "The student's folder holds no notebook, only {files}."
    ONLY_A_ZIP = "The student's folder holds no notebook, only {files}, in which none can be read."
    OTHER_LAB = "The notebook is of another lab, {lab}."
    COPIES_PASSED_OVER = "Passed over, as having the same work or less: {files}."
    BEST_COPY = "{count} different copies were graded. The best, {file}, counts."
    # A notebook's cells
    SECOND_LAB = "The file also holds {lab}, which needs a file of its own."
    FORBIDDEN_IMPORT = "Cell {cell} imports {package}, which a submission cannot use."
    DEFINED_AGAIN = "{name} is defined in {count} cells. The last one counts."
    TEXT_CELL_RUN = "{name} was in a text cell, which was run as code."
    TEXT_CELL_NOT_RUN = "{name} seems to be in a text cell, which is not Python and was not run."
    NAME_REUSED = "{name} uses `{used}`, which cell {cell} sets again. The earlier value counts."
    NO_WRITTEN_ANSWER = "No answer to {name} is under its marker. A person must look for one."
    # Running them
    CELL_ERROR = "Cell {cell} raised {error}"
    CELL_NOT_PYTHON = "Cell {cell} could not be run: {error}"
    CELL_CUT_DOWN = "Cell {cell} {ending}, so only its definitions were run."
    CELL_LEFT_OUT = "Cell {cell} {ending}, so it was left out."
    OUT_OF_TIME = "The time for grading ran out. The cases that were not run earn nothing."
    TAMPERING = "Cell {cell} {reason}."
    # A student's attempts
    UNTOUCHED = "The notebook was handed in untouched."
    NO_EXERCISE_TRIED = "It attempts no exercise."
    NOT_RUN_YET = "It has not been run yet. `compile-grader regrade` runs it."
    NOTHING_HANDED_IN = "Nothing was handed in."
    PASSED_OVER = "This notebook does not count. Mark the one that is filed under {counted}."
    # The course
    SIMILAR = "The answer to {name} is much like {other}."
    OVER_MAXIMUM = "A person's marks bring the total above the maximum."
    GRADER_FAILED = "{cause}"
    STORED_AS_TEXT = "{text}"  # in a result of format 1


# A student is not shown these.
FOR_STAFF = (NoteKind.TAMPERING,)


@dataclass(init=False)
class Note:
    kind: NoteKind
    fields: dict[str, Any]  # plain values, which JSON can hold

    def __init__(self, kind: NoteKind, **fields: Any) -> None:
        self.kind, self.fields = kind, fields

    def __str__(self) -> str:
        return printable(self.kind.value.format(**self.fields))


class Refused(CourseError):
    """A submission cannot be graded, for these reasons."""

    def __init__(self, *notes: Note) -> None:
        super().__init__(as_sentences(notes))
        self.notes = list(notes)


def notes_on(error: Exception) -> list[Note]:
    """Why a submission was not graded, whether the error was foreseen or not."""
    if isinstance(error, Refused):
        return error.notes
    return [Note(NoteKind.GRADER_FAILED, cause=cause_of(error))]


def as_sentences(notes: Iterable[Note]) -> str:
    return " ".join(map(str, notes))


def printable(text: str) -> str:
    """The text without what would upset a terminal, a table or an encoder."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)
