"""One student's mark for one lab. It is final, or it is held."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cached_property

from autograder.results import Result, System, not_graded
from autograder.store.decisions import Overridden
from autograder.store.history import Attempt
from autograder.store.people import Person
from autograder.store.tallies import Score, Tally, sum_of
from autograder.store.work import Work
from course_utils.harness.points import Points
from course_utils.notebook.notes import Note, NoteKind


class HoldKind(StrEnum):
    """docs/instructors.md describes each."""

    NO_WORK = auto()
    NOT_GRADED = auto()
    NEEDS_REGRADE = auto()
    UNMARKED = auto()
    CHANGED_AFTER_MARKING = auto()
    OUT_OF_RANGE = auto()
    TAMPERING = auto()
    LATER_ATTEMPT = auto()
    UNSURE_ORDER = auto()
    TEAM_HAS_SEVERAL = auto()
    AFTER_OVERRIDE = auto()
    TIME_UNKNOWN = auto()
    FREE_DAYS_UNKNOWN = auto()
    OVER_LMS_MAXIMUM = auto()
    NO_LMS_ID = auto()
    UNCONFIRMED = auto()
    NAME_IN_SETTINGS = auto()
    TEAM_UNKNOWN = auto()
    TEAM_CHANGED = auto()


# These ask for a person's judgement, which `accept` gives. The others lack a fact.
ACCEPTABLE = (
    HoldKind.TAMPERING,
    HoldKind.LATER_ATTEMPT,
    HoldKind.UNSURE_ORDER,
    HoldKind.TEAM_HAS_SEVERAL,
    HoldKind.AFTER_OVERRIDE,
    HoldKind.TIME_UNKNOWN,
    HoldKind.TEAM_CHANGED,
)
ACCEPT = "`compile-grader accept`"


@dataclass(frozen=True)
class Hold:
    kind: HoldKind
    reason: str
    step: str  # that releases it


@dataclass(frozen=True)
class Final:
    total: float | None  # None for a student who is excused


@dataclass(frozen=True)
class Held:
    holds: tuple[Hold, ...] = ()


@dataclass(frozen=True, eq=False)
class Mark:
    person: Person
    work: Work
    points: Points
    tallies: Mapping[Attempt, Tally]  # of the graded attempts
    counted: Attempt | None
    override: Overridden | None
    is_excused: bool
    outcome: Final | Held = field(default_factory=Held)

    @cached_property
    def student(self) -> str:
        """The id that their own work came under, or else the one that they are known by."""
        people = self.work.record.people
        own = [h for h in self.person.histories if h in self.work.party.histories]
        # nbgrader returns feedback by its own id.
        own.sort(key=lambda history: all(o.system is not System.NBGRADER for o in history.origins))
        if own and people.named(own[0].student) is self.person:
            return own[0].student
        return self.person.label

    @property
    def lab(self) -> str | None:
        return self.work.lab

    @property
    def team(self) -> str:
        return self.work.party.team

    @property
    def holds(self) -> tuple[Hold, ...]:
        return self.outcome.holds if isinstance(self.outcome, Held) else ()

    @property
    def held(self) -> list[HoldKind]:
        return list(dict.fromkeys(hold.kind for hold in self.holds))

    @property
    def is_absent(self) -> bool:
        """They have handed in nothing, and nobody has said what follows."""
        return HoldKind.NO_WORK in self.held

    @property
    def tally(self) -> Tally | None:
        return self.tallies.get(self.counted) if self.counted else None

    @cached_property
    def result(self) -> Result:
        """The verdicts that count, at the course's points."""
        if self.tally:
            marked = [name for name, each in self.questions.items() if each.score is not None]
            settled = [Note(NoteKind.NO_WRITTEN_ANSWER, name=name) for name in marked]
            notes = [note for note in self.tally.result.notes if note not in settled]
            return replace(self.tally.result, notes=notes)
        if self.counted:
            return self.counted.result
        return not_graded(self.student, self.lab, [Note(NoteKind.NOTHING_HANDED_IN)])

    @property
    def exercises(self) -> dict[str, Score]:
        return self.tally.exercises if self.tally else {}

    @property
    def questions(self) -> dict[str, Score]:
        return self.tally.questions if self.tally else {}

    @property
    def score(self) -> float | None:
        """The exercises' points, with any that a person has set."""
        return sum_of(self.exercises)

    @property
    def is_set_by_hand(self) -> bool:
        return self.is_excused or self.override is not None

    @property
    def penalty(self) -> float:
        return self.tally.penalty if self.tally and not self.is_set_by_hand else 0

    @property
    def days_late(self) -> int | None:
        return self.tally.days_late if self.tally and not self.is_excused else 0

    @property
    def free_days(self) -> int:
        return self.tally.free_days if self.tally and not self.is_set_by_hand else 0

    @property
    def cap(self) -> float | None:
        return self.work.record.settings.of(self.lab).cap

    @cached_property
    def total(self) -> float | None:
        """So far. Only `outcome` says whether it is final."""
        if self.is_excused:
            return None
        if self.override:
            total = self.override.value
        elif self.counted:
            total = self.tally.total if self.tally else None
        else:
            record, deadline = self.work.record, self.work.deadline
            has_time_left = deadline is not None and record.now < deadline.end
            total = (
                0 if record.settings.of(self.lab).zero_for_no_work and not has_time_left else None
            )
        return total if total is None or self.cap is None else min(total, self.cap)

    @cached_property
    def ids(self) -> dict[System, str]:
        """For each LMS that the mark can go back to."""
        found = {s: self.person.id_in(s, self.lab) for s in sorted(self.work.record.all_systems)}
        return {system: each for system, each in found.items() if each}
