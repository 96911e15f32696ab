"""What people can decide. A decision never changes, and a later one supersedes it."""

import contextlib
import getpass
import secrets
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from functools import cache
from typing import Annotated, Literal, TypedDict

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, NaiveDatetime

from autograder.intake.roster import Listing
from autograder.results import System, scaled
from autograder.store.history import Attempt, History


class Way(StrEnum):
    """How a decision was entered."""

    COMMAND = "command"
    SETTINGS = "course.json"
    GRADEBOOK = "gradebook"
    SHEET = "sheet"
    ROSTER = "roster"


@cache
def _user() -> str:
    with contextlib.suppress(KeyError, OSError):  # in a container, an account may have no name
        return getpass.getuser()
    return ""


class Decision(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    at: AwareDatetime = Field(default_factory=lambda: datetime.now(UTC))  # when it was recorded
    by: str = Field(default_factory=_user)  # the account that ran the command
    way: Way = Way.COMMAND
    lab: str = ""
    student: str = ""  # the id that the work is filed under, or the name that course.json gives


class About(TypedDict):
    lab: str
    student: str


def about(work: Attempt | History) -> About:
    return {"lab": work.lab or "", "student": work.student}


class OnAnswer(Decision):
    """What a person says of one answer. Two such that did not see each other both stand."""

    task: str  # an exercise or a question
    answer: str  # a digest of the one that they read. It is empty if that is not known
    id: str = Field(default_factory=lambda: secrets.token_hex(6))
    replaces: list[str] = []  # the ids of those that they were shown


NO_MARK = None, None  # no score, and no extra credit


class Marked(OnAnswer):
    """With no points, it takes a mark back."""

    kind: Literal["mark"] = "mark"
    score: float | None
    extra_credit: float | None = None
    out_of: float  # what the task was worth then

    def given(self, points: float) -> tuple[float | None, float | None]:
        """The score, which keeps its share of these points, and the extra credit."""
        if self.score is None or self.out_of == points:
            return self.score, self.extra_credit
        return scaled(self.score, self.out_of, points), self.extra_credit


class Commented(OnAnswer):
    kind: Literal["comment"] = "comment"
    text: str
    sheet: str = ""  # if it came from a marking sheet: that file, and its part of the text
    part: str = ""


# The next five can be entered in course.json. With no `value`, each takes an earlier one back.


class Due(Decision):
    kind: Literal["due"] = "due"
    value: AwareDatetime | None


class Extended(Decision):
    kind: Literal["extension"] = "extension"
    value: timedelta | AwareDatetime | None


class HandedIn(Decision):
    kind: Literal["time"] = "time"
    attempt: str  # here and below, an attempt is given by its key
    value: AwareDatetime | None
    name: str = ""  # under which course.json has it


class Overridden(Decision):
    kind: Literal["override"] = "override"
    value: float | None


class Excused(Decision):
    kind: Literal["excuse"] = "excuse"
    value: Literal[True] | None


class Picked(Decision):
    kind: Literal["pick"] = "pick"
    attempt: str | None  # with None, the course's rule chooses
    among: list[str]  # all that there were


class Accepted(Decision):
    """These holds are no reason to wait, while the attempts stay as they are."""

    kind: Literal["accept"] = "accept"
    holds: list[str]
    attempt: str  # the one that counted
    among: list[str]


class DealtWith(Decision):
    """These answers are alike, and need no more attention while they stay as they are."""

    kind: Literal["similar"] = "similar"
    work: dict[str, dict[str, str]]  # by task and by the id that it is filed under, a digest

    @property
    def students(self) -> list[str]:
        return sorted({student for own in self.work.values() for student in own})


class Withdrawn(Decision):
    kind: Literal["withdraw"] = "withdraw"
    attempts: list[str]


class Linked(Decision):
    kind: Literal["link"] = "link"
    ids: tuple[str, str]
    is_one_person: bool = True


class Listed(Decision):
    """A roster. The next two kinds give a student by their place in `rows`."""

    kind: Literal["roster"] = "roster"
    digest: str
    system: System | None
    columns: list[str]
    rows: list[Listing]


class Teamed(Decision):
    kind: Literal["teams"] = "teams"
    roster: str  # its digest
    column: str
    teams: dict[str, list[int]]
    binds: bool  # a roster that comes after a lab's work does not, unless it is given for that lab


class Numbered(Decision):
    """This roster is Moodle's worksheet for this lab."""

    kind: Literal["worksheet"] = "worksheet"
    roster: str
    times: dict[int, NaiveDatetime]  # when each last handed anything in
    maximum: float | None  # the most that the assignment takes


class Dated(Decision):
    """When Moodle's worksheet says that these files came."""

    kind: Literal["worksheet time"] = "worksheet time"
    attempt: str
    time: NaiveDatetime


class Exported(Decision):
    """The marks that differ from those of the export before."""

    kind: Literal["export"] = "export"
    marks: dict[str, float | Literal["excused", "held", "withdrawn"]]


Setting = Due | Extended | HandedIn | Overridden | Excused
_OnWork = Marked | Commented | Picked | Accepted | DealtWith | Withdrawn | Dated
_OnPeople = Linked | Listed | Teamed | Numbered
AnyDecision = Annotated[Setting | _OnWork | _OnPeople | Exported, Field(discriminator="kind")]
