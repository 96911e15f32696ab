"""What grading found out about one submission, beyond the marks in the gradebook."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from autograder.files import write_whole
from course_utils.errors import CourseError


@dataclass(frozen=True)
class FailedCase:
    """For a hidden case, neither the program nor its error is kept."""

    name: str
    hint: str
    hidden: bool
    program: str = ""
    detail: str = ""


@dataclass(frozen=True)
class ExerciseResult:
    score: float
    max_score: float
    status: str
    tally: str
    code: str
    failures: list[FailedCase]


@dataclass(frozen=True)
class Result:
    """`lab` is None for files that could not be matched to any lab."""

    student: str
    lab: str | None
    status: str
    notes: list[str]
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
            return self.exercises[name].status == "not_attempted"
        return self.written.get(name) == ""


def not_graded(student: str, lab: str | None, causes: list[str]) -> Result:
    return Result(student, lab, "not_graded", causes)


def result_path(root: Path, student: str, lab: str | None) -> Path:
    return root / "results" / student / f"{lab or 'unknown'}.json"


def save_result(root: Path, result: Result) -> None:
    text = json.dumps({"format": 1, **asdict(result)}, indent=1)
    write_whole(result_path(root, result.student, result.lab), text)


def load_result(root: Path, student: str, lab: str | None) -> Result:
    return _read(result_path(root, student, lab))


def all_results(root: Path) -> list[Result]:
    return [_read(path) for path in sorted((root / "results").glob("*/*.json"))]


def forget_results(root: Path, student: str, labs: list[str]) -> int:
    """Those of these labs, or by default all of the student's. Return how many there were."""
    own = [r for r in all_results(root) if r.student == student and (not labs or r.lab in labs)]
    if not own:
        raise CourseError(f"The course has no such result for {student!r}. See grades.csv.")
    for result in own:
        result_path(root, student, result.lab).unlink()
    return len(own)


def _read(path: Path) -> Result:
    try:
        fields = json.loads(path.read_bytes())
        if fields.pop("format") != 1:
            raise CourseError(f"{path} was written by a newer grader.")
        for name, exercise in fields["exercises"].items():
            exercise["failures"] = [FailedCase(**failure) for failure in exercise["failures"]]
            fields["exercises"][name] = ExerciseResult(**exercise)
        return Result(**fields)
    except (ValueError, KeyError, TypeError) as error:
        raise CourseError(f"{path} is damaged ({error!r}). Grade that submission again.") from None
