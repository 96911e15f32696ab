"""The plain types that pass between the grader's folders."""

from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from pathlib import Path
from typing import Literal

from course_utils.harness.outcomes import Fault, Status
from course_utils.harness.points import Points
from course_utils.notebook.notes import Note
from course_utils.notebook.reading import Notebook


class System(StrEnum):
    """What a file can be handed in through. All but the last are an LMS."""

    CANVAS = auto()
    MOODLE = auto()
    BLACKBOARD = auto()
    BRIGHTSPACE = auto()
    NBGRADER = auto()


@dataclass(frozen=True)
class Origin:
    """What the system that a file came through says about it.

    `id` is the user's. In Moodle it is a participant's, and holds for one assignment only.
    """

    system: System
    name: str
    id: str = ""
    late: bool = False
    upload: str = ""  # Canvas's id for the file. It numbers files in the order that they come
    file: str = ""  # the name that the student gave it
    time: str = ""  # in ISO form, with no zone. `time_of` makes a moment of it
    receipt: str = ""  # what feedback goes back by: Brightspace's folder, or nbgrader's secret
    stamp: str = field(default="", compare=False)  # nbgrader's time as it is written, with its zone

    @property
    def label(self) -> str:
        """The student's id in the course, if they are new to it."""
        if self.system is System.BLACKBOARD:
            return self.id  # a login
        return f"{self.name}_{self.id}" if self.id else self.name

    @property
    def position(self) -> tuple[int, str]:
        """Of two files from one system, the one that was handed in later has the greater."""
        return int(self.upload or 0), self.time


@dataclass(frozen=True)
class File:
    """A file that a student handed in. It holds a `notebook`, or else it has a `problem`."""

    path: Path
    digest: str  # empty if it has no bytes that may be read
    origin: Origin | None = None
    notebook: Notebook | None = None
    problem: Note | None = None


@dataclass(frozen=True)
class Submission:
    """The files that a student handed in together for one lab, or for none that can be told.

    It has several `copies` if any might be the final one. With none, `notes` says why.
    """

    student: str
    lab: str | None
    copies: list[Notebook]
    notes: list[Note]
    files: list[File] = field(default_factory=list)


@dataclass(frozen=True)
class FailedCase:
    """A student may see all but `in_full`. A hidden case has its visible sibling's `program`."""

    name: str
    hint: str
    hidden: bool
    program: str = ""
    detail: str = ""
    fault: Fault = Fault.CONTRACT
    sibling: str = ""  # its name
    rule: str = ""  # the sentence of the contract that a hidden case tests
    in_full: str = ""  # a hidden case's own program, inputs and error

    @property
    def kinship(self) -> str:
        """What kind of program a hidden case is, without giving it away."""
        if self.sibling == self.name:
            return "Its inputs are hidden. Here is the same program with the visible ones:"
        return self.sibling and f'Its program is hidden. A similar one is "{self.sibling}":'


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
    """The verdicts on one attempt. `lab` is None for files that match no lab."""

    student: str
    lab: str | None
    status: Literal["graded", "not_graded"]
    notes: list[Note]
    exercises: dict[str, ExerciseResult] = field(default_factory=dict)
    written: dict[str, str | None] = field(default_factory=dict)
    fingerprint: str = ""
    copy: int = 0  # which of the submission's copies was graded
    version: str = ""  # of the package that gave it
    own_files: str = ""  # a digest of what the course's labs/ had for this lab

    @property
    def graded(self) -> bool:
        return self.status == "graded"

    @property
    def score(self) -> float:
        return round(sum(exercise.score for exercise in self.exercises.values()), 2)

    @property
    def answers(self) -> dict[str, str | None]:
        return {name: exercise.code for name, exercise in self.exercises.items()} | self.written

    def out_of(self, points: Points) -> "Result":
        """With each exercise's share of its points kept, and these points in their place."""
        changed = {
            name: replace(old, score=scaled(old.score, old.max_score, new), max_score=new)
            for name, old in self.exercises.items()
            if name in points.exercises and (new := points.exercises[name].points) != old.max_score
        }
        return replace(self, exercises=self.exercises | changed) if changed else self

    def is_untouched(self, name: str) -> bool:
        """Whether the student left this exercise or question as it was handed out."""
        if name in self.exercises:
            return self.exercises[name].status == Status.NOT_ATTEMPTED
        return self.written.get(name) == ""


def scaled(score: float, old_points: float, new_points: float) -> float:
    return round(score * new_points / old_points, 2) if old_points else 0


def not_graded(student: str, lab: str | None, causes: list[Note]) -> Result:
    return Result(student, lab, "not_graded", causes)
