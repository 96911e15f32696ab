"""How one mark came about, in words. The pages and `explain` all give these."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

from autograder.store.history import Attempt
from autograder.store.marks import Mark
from autograder.store.settings import DAY
from autograder.store.tallies import Score, Tally
from course_utils.notebook.notes import as_sentences


@dataclass(frozen=True)
class AttemptLine:
    attempt: Attempt
    number: int
    handed_in: str
    worth: str
    standing: str  # why it counts or does not


def days(count: float) -> str:
    return "1 day" if count == 1 else f"{count:g} days"


def moment(time: datetime, zone: str | None) -> str:
    local = time.astimezone(ZoneInfo(zone or "UTC"))
    return f"{local:%Y-%m-%d %H:%M}{f':{local:%S}' * bool(local.second)} {local:%Z}"


def headline(mark: Mark) -> str:
    if mark.total is None:
        return "excused" if mark.is_excused else "not graded" if mark.counted else "no work"
    return f"{mark.total:g} of {mark.points.max_total:g}{' so far' * bool(mark.holds)}"


def dates(mark: Mark) -> Iterator[tuple[str, str]]:
    """Each under its label."""
    deadline, zone = mark.work.deadline, mark.work.record.zone
    if deadline:
        yield "Due", moment(deadline.due, zone)
    if deadline and deadline.end != deadline.due:
        extension = deadline.extension
        length = (
            ""
            if isinstance(extension, datetime) or not extension
            else days(round(extension / DAY, 2))
        )
        yield "Extension", f"{length}{', ' * bool(length)}until {moment(deadline.end, zone)}"
    if mark.counted and (deadline or mark.work.handed_in(mark.counted)):
        yield "Handed in", _handed_in(mark, mark.counted)


def sums(mark: Mark) -> Iterator[tuple[str, str]]:
    """The steps from what the work earned to the total, each under its label."""
    if tally := mark.tally:
        yield "The work earned", f"{tally.earned:g}{' so far' * _awaits_a_person(tally)}"
    elif not mark.counted:
        yield "Handed in", "nothing"
    if mark.days_late:
        free = f", {mark.free_days} of them free" * bool(mark.free_days)
        yield "Late penalty", f"{mark.penalty:g} ({days(mark.days_late)} late{free})"
    if mark.is_excused:
        yield "Excused", "this lab does not count"
    elif mark.override:
        yield "Total set by the instructor", f"{mark.override.value:g}"
    if mark.cap is not None and mark.total == mark.cap:
        yield "Capped at", f"{mark.cap:g}"


def by_hand(score: Score) -> str:
    """What a person has added to the grader's own verdict."""
    parts = []
    if score.by_hand is not None:
        parts.append(f"marked by a person: {score.by_hand:g}")
        parts[-1] += f", in place of {score.automatic:g}" if score.automatic is not None else ""
    if score.extra_credit:
        parts.append(f"extra credit: {score.extra_credit:g}")
    return "; ".join(parts + ["to be marked again"] * score.is_outdated)


def attempt_lines(mark: Mark) -> list[AttemptLine]:
    return [
        AttemptLine(
            a,
            mark.work.numbers[a],
            _handed_in(mark, a),
            _worth(mark.tallies.get(a)),
            _standing(mark, a),
        )
        for a in mark.work.attempts
    ]


def provenance(attempt: Attempt) -> str:
    """For staff."""
    parts = [f"filed under {attempt.student}", f"first seen {moment(attempt.seen, None)}"]
    if origin := attempt.origin:
        when = f"upload {origin.upload}" if origin.upload else origin.stamp or origin.time
        parts.insert(0, f"{origin.system.title()} {when}".strip() + ", late" * origin.late)
    return "; ".join(parts)


def _handed_in(mark: Mark, attempt: Attempt) -> str:
    time, tally = mark.work.handed_in(attempt), mark.tallies.get(attempt)
    if time is None:
        is_on_time = mark.work.deadline and tally and tally.days_late == 0
        return "on time" if is_on_time else "time not known"
    text = moment(time, mark.work.record.zone)
    deadline = mark.work.deadline
    is_as_at_first = deadline and tally and deadline.seconds_late(time) != tally.seconds_late
    return text + ", and the same file earlier" * bool(is_as_at_first)


def _worth(tally: Tally | None) -> str:
    if tally is None:
        return "no mark"
    late = f" ({tally.earned:g} less {tally.penalty:g} for lateness)" * bool(tally.penalty)
    return f"{tally.total:g}{late}{', with marking to do' * _awaits_a_person(tally)}"


def _awaits_a_person(tally: Tally) -> bool:
    return any(each.awaits_a_person for each in tally.scores.values())


def _standing(mark: Mark, attempt: Attempt) -> str:
    if attempt is mark.counted and attempt.is_graded:
        return "counts, since it was picked" if mark.work.picked else "counts"
    return as_sentences(attempt.why_unusable) or "does not count"
