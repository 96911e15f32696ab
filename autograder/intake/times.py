"""Read the times that come with work. One that could be read in two ways is not read at all."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timezone
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from dateutil.parser import parse

from autograder.results import Origin, System

_WITH_ABBREVIATION = re.compile(r"(?P<time>.*\d) (?P<zone>[A-Za-z][\w/]*)")
# In 01/10/2026 either number may be the month. So it must be a word, or the year must come first.
_AS_AN_LMS_WRITES_IT = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d|.*[a-z].*?\d{4}),?\s(?P<hour>\d\d?)[:_.]?(?P<minute>\d\d)(:\d\d)?"
    r"\s?(?P<half>[ap]\.?m)?\.?",
    re.IGNORECASE,
)


def local_time(text: str) -> datetime | None:
    """As Brightspace and Moodle write one in English, with no zone."""
    if match := _AS_AN_LMS_WRITES_IT.fullmatch(text):
        with suppress(ValueError):
            return parse("{day} {hour}:{minute} {half}".format(**match.groupdict(default="")))
    return None


def in_zone(local: datetime, zone: str | None) -> datetime | None:
    return local.replace(tzinfo=ZoneInfo(zone)).astimezone(UTC) if zone else None


def time_of(origin: Origin, course_zone: str | None, lms_zone: str | None) -> datetime | None:
    """In UTC, if the origin has a time and its zone is known."""
    if not origin.time:
        return None
    if origin.system is System.NBGRADER:
        try:
            return _stamped(origin.stamp or origin.time, course_zone)
        except (ValueError, OverflowError):  # as with an offset of +25
            return None
    return in_zone(datetime.fromisoformat(origin.time), lms_zone)


@cache
def all_zones() -> list[ZoneInfo]:
    return [ZoneInfo(name) for name in available_timezones()]


def _stamped(stamp: str, course_zone: str | None) -> datetime | None:
    """CDT is one time in Chicago and another in Havana. The course's own zone is tried first."""
    match = _WITH_ABBREVIATION.fullmatch(stamp)
    local = parse(match["time"] if match else stamp)
    if local.tzinfo or not match or match["zone"] in ("UTC", "GMT", "Z"):
        return local.replace(tzinfo=local.tzinfo or UTC).astimezone(UTC)
    for zones in ([ZoneInfo(course_zone)] if course_zone else [], all_zones()):
        readings = (local.replace(tzinfo=zone, fold=fold) for zone in zones for fold in (0, 1))
        offsets = {r.utcoffset() for r in readings if match["zone"] in (r.tzname(), str(r.tzinfo))}
        if len(offsets) == 1 and (offset := offsets.pop()) is not None:
            return local.replace(tzinfo=timezone(offset)).astimezone(UTC)
    return None
