"""course.json: the seed, the limits, and the instructor's points, dates and policies."""

import json
import math
import secrets
from collections.abc import Collection
from dataclasses import asdict, fields
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from course_utils.errors import CourseError, nearest
from course_utils.files import write_atomically
from course_utils.harness.catalogue import HIDDEN, all_labs, lab_named
from course_utils.harness.labs import Lab
from course_utils.harness.points import Points, points_of
from course_utils.sandbox.protocol import Limits, Trial

SETTINGS = "course.json"
DAY = timedelta(days=1)


def read_moment(text: object, zone: str | None) -> datetime:
    """A time as people write it, in this zone unless it has an offset. Return it in UTC."""
    try:
        moment = datetime.fromisoformat(text if isinstance(text, str) and ":" in text else "")
    except ValueError:
        raise ValueError(f'{text!r} is not a date and a time like "2027-02-05 23:59"') from None
    if moment.tzinfo:
        return moment.astimezone(UTC)
    if not zone:
        raise ValueError(f'{text} has no time zone. Set one, as in "time_zone": "Europe/Paris"')
    moment = moment.replace(tzinfo=ZoneInfo(zone))
    if moment.utcoffset() != moment.replace(fold=1).utcoffset():
        raise ValueError(f"the clocks change at {text} in {zone}. Add its offset, such as +01:00")
    return moment.astimezone(UTC)


def _moment(given: object, info: ValidationInfo) -> datetime:
    return read_moment(given, info.context and info.context["time_zone"])


def _extension(given: object, info: ValidationInfo) -> datetime | timedelta:
    if type(given) in (int, float) and isinstance(given, int | float):
        if not 0 <= given <= 1000:
            raise ValueError("it must be a date, or a number of days from 0 to 1000")
        return given * DAY
    return _moment(given, info)


Moment = Annotated[datetime, PlainValidator(_moment)]
Extension = Annotated[datetime | timedelta, PlainValidator(_extension)]
Amount = Annotated[float, Field(strict=True, ge=0, le=10**6)]
Percentage = Annotated[float, Field(strict=True, ge=0, le=100)]


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _has_only_known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be an object, in { and }")
        for key in given:
            _expect_among(key, cls.model_fields, "setting")
        return given


class LatePolicy(_Section):
    percent_per_day: Percentage  # of the lab's points
    max_percent: Percentage = 100
    free_days: Annotated[int, Field(strict=True, ge=0)] = 0  # for each student, in the whole term
    grace_minutes: Amount = 0

    def days(self, seconds_late: float) -> int:
        """A day that is begun counts in full."""
        return max(math.ceil((seconds_late - 60 * self.grace_minutes) / DAY.total_seconds()), 0)

    def penalty(self, days: int, max_total: float) -> float:
        return round(max_total * min(days * self.percent_per_day, self.max_percent) / 100, 2)


class LabSettings(_Section):
    """The last four are by any of a student's ids, or by a team's name."""

    points: dict[str, Amount] = {}
    extra_credit: list[str] = []
    due: Moment | None = None
    teams: str | None = None  # a column of the roster
    cap: Amount | None = None  # on a total
    zero_for_no_work: StrictBool = False
    extensions: dict[str, Extension] = {}
    handed_in: dict[str, Moment] = {}
    overrides: dict[str, Amount] = {}
    excused: list[str] = []


class GradescopeSettings(_Section):
    minutes: Annotated[float, Field(strict=True, ge=1, le=600)] = 10
    visibility: Literal["visible", "after_due_date", "after_published", "hidden"] = "after_due_date"


class Settings(_Section):
    seed: int
    cell_seconds: float = Limits.cell_seconds
    case_seconds: float = Limits.case_seconds
    notebook_seconds: float = Limits.notebook_seconds
    memory_megabytes: float = Limits.memory_megabytes
    sandbox: Literal["required", "optional"] = "required"
    time_zone: str | None = None
    lms_time_zone: str | None = None  # of the times that an LMS gives
    late: LatePolicy | None = None
    counts: Literal["latest", "best"] = "latest"  # of a student's attempts
    labs: dict[str, LabSettings] = {}
    gradescope: GradescopeSettings = GradescopeSettings()

    @property
    def limits(self) -> Limits:
        return Limits(**{limit.name: getattr(self, limit.name) for limit in fields(Limits)})

    def trial(self, root: Path) -> Trial:
        private, must_confine = (str(root.resolve()),), self.sandbox == "required"
        return Trial(HIDDEN, self.seed, self.limits, private, must_confine=must_confine)

    def of(self, lab: str | None) -> LabSettings:
        return self.labs.get(lab or "", _AS_SHIPPED)

    def points(self, lab: Lab) -> Points:
        return points_of(lab, self.of(lab.name).points, self.of(lab.name).extra_credit)

    @field_validator(*(limit.name for limit in fields(Limits)), mode="plain")
    @classmethod
    def _is_a_limit(cls, limit: Any, info: ValidationInfo) -> float:
        if type(limit) not in (int, float) or not 0 < limit <= 1e6:
            raise ValueError(f"{info.field_name} must be a number above 0, and a million at most")
        return limit

    @field_validator("labs", mode="before")
    @classmethod
    def _by_full_names(cls, labs: Any) -> Any:
        if not isinstance(labs, dict):
            return labs
        try:
            return _without_repeats([(lab_named(key).name, own) for key, own in labs.items()])
        except CourseError as error:
            raise ValueError(error) from None

    @model_validator(mode="after")
    def _names_only_what_its_labs_have(self) -> Self:
        for name, chosen in self.labs.items():
            for task in (*chosen.points, *chosen.extra_credit):
                _expect_among(task, points_of(all_labs()[name]).all, f"exercise of {name}")
        return self


_AS_SHIPPED = LabSettings()


def write_settings(root: Path, seed: int | None) -> None:
    seed = secrets.randbelow(2**31) if seed is None else seed
    settings = {"format": 1, "seed": seed, **asdict(Limits())}
    write_atomically(root / SETTINGS, json.dumps(settings, indent=2) + "\n")


def read_settings(root: Path) -> Settings:
    """Whatever the file leaves out has its default."""
    path = root / SETTINGS
    try:
        given = {**json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)}
        if (version := given.pop("format")) != 1:
            raise CourseError(f"{path} has format {version}. Upgrade the grader.")
        for key in ("time_zone", "lms_time_zone"):
            if given.get(key) is not None:
                _expect_a_time_zone(str(given[key]))
        return Settings.model_validate(given, context={"time_zone": given.get("time_zone")})
    except KeyError as error:
        raise CourseError(f"{path} lacks the setting {error}.") from None
    except ValidationError as error:
        problem = _first_problem(error)
    except (ValueError, TypeError) as error:
        problem = str(error)
    raise CourseError(f"{path} cannot be read: {problem}{'.' * (problem[-1] not in '.?')}")


def _first_problem(error: ValidationError) -> str:
    first = error.errors()[0]
    place, problem = " > ".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
    if first["type"] == "literal_error":
        problem = f"{problem}, not {first['input']!r}"
    return f"{place}: {problem}" if place and not problem.startswith(place) else problem


def _expect_among(name: str, known: Collection[str], kind: str) -> None:
    if name not in known:
        listed = f" There are {', '.join(known)}." * (len(known) < 20)
        raise ValueError(f"{name} is no {kind}.{nearest(name, known) or listed}")


@cache  # the list is read from hundreds of files
def _expect_a_time_zone(name: str) -> None:
    if name not in (zones := available_timezones()):
        places = [zone for zone in zones if "/" in zone]
        advice = nearest(name, places) or " Name a city, as in America/Chicago."
        raise ValueError(f"{name} is no time zone.{advice}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON would keep the last, and drop the others without a word."""
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"{repeated[0]} is given twice. Put its settings in one place")
    return dict(pairs)
