"""The plain types that pass between the grader's folders."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from course_utils.harness.labs import Lab
from course_utils.harness.outcomes import Fault, Status
from course_utils.notebook.reading import Notebook
from course_utils.notes import Note


@dataclass(frozen=True)
class Origin:
    """`id` is Canvas's for the user, or Moodle's for the participant in this one assignment."""

    system: str
    name: str
    id: str = ""
    late: bool = False
    upload: str = ""  # Canvas's id for the file, by which it takes feedback back
    file: str = ""  # the name that the student gave it

    @property
    def label(self) -> str:
        return f"{self.name}_{self.id}" if self.id else self.name


@dataclass(frozen=True)
class Person:
    name: str
    logins: tuple[str, ...] = ()  # whatever else a folder may be named after
    canvas_id: str = ""
    moodle_id: str = ""

    def __str__(self) -> str:
        ids = filter(None, (*self.logins, self.canvas_id, self.moodle_id))
        return f"{self.name} ({found})".strip() if (found := next(ids, "")) else self.name


@dataclass(frozen=True)
class Submission:
    """One student's work on one lab. It has several `copies` if any might be the final one."""

    student: str
    copies: list[Notebook]
    notes: list[Note]

    @property
    def lab(self) -> Lab:
        return self.copies[0].lab

    @property
    def is_untouched(self) -> bool:
        return self.copies[0].exercises_attempted() == 0


@dataclass(frozen=True)
class FailedCase:
    """For a hidden case, neither the program nor its error is kept."""

    name: str
    hint: str
    hidden: bool
    program: str = ""
    detail: str = ""
    fault: Fault = Fault.CONTRACT


@dataclass(frozen=True)
class ExerciseResult:
    score: float
    max_score: float
    status: Status
    tally: str
    code: str
    failures: list[FailedCase]


@dataclass(frozen=True)
class Result:
    """`lab` is None for files that could not be matched to any lab."""

    student: str
    lab: str | None
    status: Literal["graded", "not_graded"]
    notes: list[Note]
    exercises: dict[str, ExerciseResult] = field(default_factory=dict)
    written: dict[str, str | None] = field(default_factory=dict)
    fingerprint: str = ""

    @property
    def graded(self) -> bool:
        return self.status == "graded"

    @property
    def score(self) -> float:
        return round(sum(exercise.score for exercise in self.exercises.values()), 2)

    def is_untouched(self, name: str) -> bool:
        """Whether the student left this exercise or question as it was handed out."""
        if name in self.exercises:
            return self.exercises[name].status == Status.NOT_ATTEMPTED
        return self.written.get(name) == ""


def not_graded(student: str, lab: str | None, causes: list[Note]) -> Result:
    return Result(student, lab, "not_graded", causes)


@dataclass
class Intake:
    accepted: list[Submission] = field(default_factory=list)  # lab by lab
    refused: list[Result] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)  # notebooks in no student's folder
