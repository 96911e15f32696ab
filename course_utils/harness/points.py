"""What each exercise and question is worth in a course: our points, or the instructor's."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from course_utils.files import NOTEBOOKS
from course_utils.harness.labs import Lab

IN_A_BUNDLE = "points.json"  # beside its notebooks: for each lab, the arguments of `points_of`


@dataclass(frozen=True)
class Worth:
    points: float
    is_extra: bool = False  # it adds to a score, and not to what the score is out of

    @property
    def out_of(self) -> float:
        return 0 if self.is_extra else self.points

    def __str__(self) -> str:
        if not self.points:
            return "no points"
        amount = "1 point" if self.points == 1 else f"{self.points:g} points"
        return f"{amount} of extra credit" if self.is_extra else amount


@dataclass(frozen=True)
class Points:
    """Of one lab."""

    exercises: dict[str, Worth] = field(default_factory=dict)
    questions: dict[str, Worth] = field(default_factory=dict)

    @property
    def all(self) -> dict[str, Worth]:
        return self.exercises | self.questions

    @property
    def max_score(self) -> float:
        return round(sum(worth.out_of for worth in self.exercises.values()), 2)

    @property
    def max_written(self) -> float:
        return round(sum(worth.out_of for worth in self.questions.values()), 2)

    @property
    def max_total(self) -> float:
        return round(self.max_score + self.max_written, 2)

    @property
    def with_extra_credit(self) -> float:
        return round(sum(worth.points for worth in self.all.values()), 2)


def points_of(
    lab: Lab, points: Mapping[str, float] | None = None, extra_credit: Collection[str] = ()
) -> Points:
    """The lab's own points, except for those that are given."""

    def worth(name: str, usual: float) -> Worth:
        return Worth((points or {}).get(name, usual), name in extra_credit)

    return Points(
        {name: worth(name, exercise.points) for name, exercise in lab.exercises.items()},
        {name: worth(name, usual) for name, usual in lab.questions.items()},
    )


def points_handed_out(lab: Lab) -> dict[str, Worth]:
    """The instructor's points, if the student's copy of the course has any for this lab."""
    path = NOTEBOOKS / IN_A_BUNDLE
    chosen = json.loads(path.read_bytes()).get(lab.name) if path.exists() else None
    return points_of(lab, **chosen).all if chosen else {}
