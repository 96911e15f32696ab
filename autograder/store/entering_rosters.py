"""Record what a roster says: who is who, the teams, and Moodle's numbers and times."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from autograder.intake.roster import Roster, read_roster
from autograder.intake.times import local_time
from autograder.results import Origin, System
from autograder.store.course import ROSTER, Course
from autograder.store.decisions import Dated, Listed, Numbered, Teamed, Way, about
from autograder.store.history import Attempt
from autograder.store.names import are_alike, hidden_names, team_key, team_of
from autograder.store.parties import Parties, members_of
from autograder.store.people import row_id
from autograder.store.record import Record
from autograder.store.settings import SETTINGS
from course_utils.errors import CourseError, nearest
from course_utils.files import write_atomically

_TIME = "Last modified (submission)"  # a column of Moodle's worksheet


def enter_roster(
    course: Course, record: Record, given: Path | None = None, labs: Collection[str] = ()
) -> Roster | None:
    """Take in this one, or the course's own copy. It is returned if it is given, or has changed.

    A lab that has work keeps its teams, unless it is among `labs`.
    """
    if not (given or (course.root / ROSTER).exists()):
        return None
    roster, journal = read_roster(given or course.root / ROSTER), record.journal
    is_new = record.roster is None or record.roster.digest != roster.digest
    teams = list(_teams(record, roster, labs))
    if given:
        write_atomically(course.root / ROSTER, given)
    journal.add([listed(roster), *teams] if is_new else teams)
    if is_new and (titles := roster.may_hold_names):
        course.warn(
            f"The roster gives no names. If one of {', '.join(titles)} has them, call it Name."
        )
    for new in (new for new in teams if not new.binds):
        _say_if_the_teams_differ(course, record.anew(), new)
    return roster if given or is_new else None


def listed(roster: Roster) -> Listed:
    rows, system, columns = list(roster.rows), roster.system, roster.columns
    return Listed(way=Way.ROSTER, digest=roster.digest, system=system, columns=columns, rows=rows)


def enter_worksheet(
    course: Course,
    record: Record,
    roster: Roster,
    labs: Collection[str] = (),
    graded_with: Sequence[Attempt] = (),
) -> None:
    """If the roster is Moodle's, it is of one assignment: these labs, or those that it fits."""
    if not any(row.moodle_id for row in roster.rows):
        return
    journal = record.journal
    if not (labs := labs or _labs_of(record, roster, {a.lab for a in graded_with if a.lab})):
        remedy = "To use its numbers, pass it to `export` with `--lab`."
        course.warn(f"It is not clear which lab this worksheet of Moodle's is for. {remedy}")
        return
    latest = {each.lab: each.roster for each in journal.of(Numbered)}
    new = (lab for lab in labs if latest.get(lab) != roster.digest)
    journal.add(Numbered(way=Way.ROSTER, lab=lab, roster=roster.digest) for lab in new)
    record = record.anew()
    journal.add(time for lab in labs for time in _times(course, record, roster, lab, graded_with))


def _teams(record: Record, roster: Roster, labs: Collection[str]) -> Iterator[Teamed]:
    for lab, column in ((lab, own.teams) for lab, own in record.settings.labs.items() if own.teams):
        bound, earlier = record.teams(lab), record.journal.of(Teamed, lab)
        if not roster.has_column(column):
            if bound:
                continue
            advice = nearest(column, roster.columns) or " Add it to the roster."
            raise CourseError(
                f"{SETTINGS} takes the teams of {lab} from the column {column}, "
                f"which the roster lacks.{advice}"
            )
        teams, spelt = defaultdict(list), dict[str, str]()
        for place, names in enumerate(roster.column(column)):
            for team in {spelt.setdefault(team_key(n), n) for n in names if n.strip("-_ ")}:
                teams[team].append(place)
        has_work = any(history.lab == lab and history.attempts for history in record.histories)
        binds = lab in labs or not (has_work and bound and bound.teams)
        is_known = earlier and (earlier[-1].roster, earlier[-1].column) == (roster.digest, column)
        if not is_known or (lab in labs and not earlier[-1].binds):
            yield Teamed(
                way=Way.ROSTER,
                lab=lab,
                roster=roster.digest,
                column=column,
                teams=teams,
                binds=binds,
            )


def _say_if_the_teams_differ(course: Course, record: Record, new: Teamed) -> None:
    def groups(teamed: Teamed | None) -> set[object]:
        return {*map(frozenset, members_of(teamed, record.people).values())} if teamed else set()

    if groups(new) != groups(record.teams(new.lab)):
        remedy = f"To change them, pass this roster to `export` with `--lab {new.lab[:2]}`."
        course.warn(f"{new.lab} keeps the teams in which it was graded. {remedy}")


def _labs_of(record: Record, roster: Roster, being_graded: set[str]) -> set[str]:
    """By how many of each lab's files have the name that the worksheet gives their number."""
    names = {row.moodle_id: row.name for row in roster.rows}
    origins: dict[str, list[Origin]] = defaultdict(list)
    for history in (history for history in record.histories if history.lab):
        teams = teamed.teams if (teamed := record.teams(history.lab)) else {}
        own = (origin for origin in history.origins if origin.system is System.MOODLE)
        origins[history.lab or ""] += [origin for origin in own if not team_of([origin], teams)]
    fits = {}
    for lab, found in ((lab, found) for lab, found in origins.items() if found):
        hidden, numbered = hidden_names(found), [o for o in found if o.id in names]
        alike = sum(o.name in hidden or are_alike(o.name, names[o.id]) for o in numbered)
        fits[lab] = alike / len(numbered) if numbered else 0
    if best := {lab for lab, fit in fits.items() if fit == max(fits.values()) > 0.5}:
        return best & being_graded or (best if len(best) == 1 else set())
    known = {each.lab for each in record.journal.of(Numbered) if each.roster == roster.digest}
    has_its_numbers = {lab for lab in fits if any(o.id in names for o in origins[lab])}
    return known or {lab for lab in being_graded if lab in has_its_numbers or lab not in fits}


def _times(
    course: Course, record: Record, roster: Roster, lab: str, graded_with: Sequence[Attempt]
) -> Iterator[Dated]:
    """A time is of the files that were downloaded with it, or of the only ones that there are."""
    written = {
        record.people.with_id(row_id(roster.digest, place)): cells[0]
        for place, cells in enumerate(roster.column(_TIME))
        if cells and cells[0] != "-"
    }
    if unread := [text for text in written.values() if local_time(text) is None]:
        remedy = "Download it in English, and pass it without saving it again."
        course.warn(f"The worksheet's time {unread[0]!r} cannot be read. {remedy}")
    downloaded = {attempt.key for attempt in graded_with}
    for party in Parties(record, lab, [h for h in record.histories if h.lab == lab]):
        attempts = [attempt for history in party.histories for attempt in history.attempts]
        own = [a for a in attempts if a.origin and a.origin.system is System.MOODLE]
        known = record.journal.about(Dated, lab, {attempt.student for attempt in own})
        its = [a for a in own if a.key in downloaded] or ([] if known else own)
        times = filter(None, (local_time(written.get(person, "")) for person in party.members))
        # A time that other files have already is from an older worksheet.
        if (
            len(its) == 1
            and (time := max(times, default=None))
            and all(time != d.time for d in known)
        ):
            yield Dated(way=Way.ROSTER, attempt=its[0].key, time=time, **about(its[0]))
