"""Record what a roster says: who is who, the teams, and Moodle's numbers and times."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from autograder.intake.roster import Roster, read_roster
from autograder.intake.tables import plain_title
from autograder.intake.times import local_time
from autograder.results import Origin, System
from autograder.store.course import ROSTER, Course
from autograder.store.decisions import Dated, Listed, Numbered, Teamed, Way, about
from autograder.store.history import Attempt
from autograder.store.names import are_alike, hidden_names, team_key, team_of
from autograder.store.parties import Parties, members_of
from autograder.store.record import Record
from autograder.store.settings import SETTINGS
from course_utils.errors import CourseError, nearest
from course_utils.files import write_atomically

_TIME, _MAXIMUM = "Last modified (submission)", "Maximum Grade"  # in Moodle's worksheet
_NO_TEAM = ("", "na", "none", "tbd")  # as `plain_title` gives them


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
    of_teams = {plain_title(own.teams or "") for own in record.settings.labs.values()}
    if is_new and (titles := [t for t in roster.may_hold_names if plain_title(t) not in of_teams]):
        course.warn(f"The roster gives no names. If {' or '.join(titles)} has them, call it Name.")
    for new in (new for new in teams if not new.binds and record.teams(new.lab)):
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
    written = {place: "".join(cells[:1]) for place, cells in enumerate(roster.column(_TIME))}
    times = {place: time for place, text in written.items() if (time := local_time(text))}
    if unread := [
        text for place, text in written.items() if text.strip("-") and place not in times
    ]:
        remedy = "Download it in English, and pass it without saving it again."
        course.warn(f"The worksheet's time {unread[0]!r} cannot be read. {remedy}")
    most = re.fullmatch(r"\d+(\.\d+)?", "".join(roster.column(_MAXIMUM)[0][:1]).replace(",", "."))
    latest = {each.lab: each.roster for each in journal.of(Numbered)}
    journal.suppose(
        Numbered(
            way=Way.ROSTER,
            lab=lab,
            roster=roster.digest,
            times=times,
            maximum=most and float(most[0]),
        )
        for lab in labs
        if latest.get(lab) != roster.digest
    )
    journal.add(time for lab in labs for time in _times(record.anew(), lab, graded_with))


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
            for team in {
                spelt.setdefault(team_key(n), n) for n in names if plain_title(n) not in _NO_TEAM
            }:
                teams[team].append(place)
        binds = lab in labs or not _has_had_other_teams(record, lab, column, roster)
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


def _has_had_other_teams(record: Record, lab: str, column: str, roster: Roster) -> bool:
    """Whether its first work came under teams that were recorded, or under another roster's."""
    if not (seen := [a.seen for h in record.histories if h.lab == lab for a in h.attempts]):
        return False
    if bound := record.teams(lab):
        return bool(bound.teams)
    then = [each for each in record.journal.of(Listed) if each.at < min(seen)][-1:]
    return any(
        each.digest != roster.digest and plain_title(column) in map(plain_title, each.columns)
        for each in then
    )


def _say_if_the_teams_differ(course: Course, record: Record, new: Teamed) -> None:
    def groups(teamed: Teamed | None) -> set[object]:
        return {*map(frozenset, members_of(teamed, record.people).values())} if teamed else set()

    if groups(new) != groups(record.teams(new.lab)):
        remedy = f"To change them, pass this roster to `export` with `--lab {new.lab[:2]}`."
        course.warn(f"{new.lab} keeps the teams in which it was graded. {remedy}")


def _labs_of(record: Record, roster: Roster, being_graded: set[str]) -> set[str]:
    """Those that a worksheet is for. It is empty if that is not clear."""
    fits = _fits(record, roster)
    highest = max(filter(None, fits.values()), default=0)
    if best := {lab for lab, fit in fits.items() if fit == highest > 0.5}:
        return best & being_graded or (best if len(best) == 1 else set())
    known = {each.lab for each in record.journal.of(Numbered) if each.roster == roster.digest}
    # With none of a download's numbers it is another lab's. With other names, it is in dispute.
    return known or {lab for lab in being_graded if fits.get(lab, 0) is not None}


def _fits(record: Record, roster: Roster) -> dict[str, float | None]:
    """For each lab with files from Moodle: of the numbers that it shares, how many names agree."""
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
        fits[lab] = alike / len(numbered) if numbered else None
    return fits


def _times(record: Record, lab: str, graded_with: Sequence[Attempt]) -> Iterator[Dated]:
    """A time is of the files that were downloaded with it, or of the only ones that there are."""
    downloaded = {attempt.key for attempt in graded_with}
    parties = Parties(record, lab, [h for h in record.histories if h.lab == lab])
    for party in parties:
        attempts = [attempt for history in party.histories for attempt in history.attempts]
        own = [a for a in attempts if a.origin and a.origin.system is System.MOODLE]
        known = record.journal.about(Dated, lab, {attempt.student for attempt in own})
        its = [a for a in own if a.key in downloaded] or ([] if known else own)
        # Each member of a team may have a folder, with the same files.
        is_one_hand_in = len({frozenset(file.digest for file in a.files) for a in its}) == 1
        time = max(filter(None, map(parties.worksheet_times.get, party.members)), default=None)
        # A time that other files have already is from an older worksheet.
        if is_one_hand_in and time and all(time != each.time for each in known):
            yield from (Dated(way=Way.ROSTER, attempt=a.key, time=time, **about(a)) for a in its)
