"""How late a time is."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from zoneinfo import ZoneInfo

from autograder.intake.times import all_zones
from autograder.store.settings import DAY

HOUR = timedelta(hours=1)


@dataclass(frozen=True)
class Deadline:
    due: datetime
    extension: timedelta | datetime | None
    zone: str | None

    @cached_property
    def end(self) -> datetime:
        """An extension by days keeps the time of day, even if the clocks change meanwhile."""
        if isinstance(self.extension, datetime):
            return max(self.extension, self.due)
        local = self.due.astimezone(ZoneInfo(self.zone or "UTC"))
        return (local + (self.extension or timedelta())).astimezone(UTC)

    def seconds_late(self, time: datetime) -> float | None:
        """It is None if it depends on a change of the clocks, in a zone that is not known."""
        # Due at 23:59 includes all of that minute, and due at 23:59:59 all of that second.
        time = time.replace(second=time.second if self.end.second else 0, microsecond=0)
        late = time - self.end
        is_close = late > -HOUR and (late + HOUR) % DAY <= 2 * HOUR
        by_days = isinstance(self.extension, timedelta) and not self.zone
        if is_close and by_days and _clocks_change_somewhere(self.due, self.end):
            return None
        return max(late.total_seconds(), 0)


@cache
def _clocks_change_somewhere(start: datetime, end: datetime) -> bool:
    return any(
        start.astimezone(z).utcoffset() != end.astimezone(z).utcoffset() for z in all_zones()
    )
