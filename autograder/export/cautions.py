"""What a person should know before they upload the marks."""

from collections.abc import Iterator
from itertools import groupby

from autograder.engine.fingerprint import own_files
from autograder.export.entries import Entry
from autograder.intake.downloads import collected
from autograder.intake.roster import Roster
from autograder.results import System
from autograder.store.course import Course
from autograder.store.credits import teams_by_lab
from autograder.store.history import History
from autograder.store.settings import SETTINGS
from autograder.store.students import logins_of, name_words, team_key
from course_utils.errors import nearest


def cautions(
    course: Course, histories: list[History], entries: list[Entry], roster: Roster
) -> Iterator[str]:
    yield from (f"{e.student}: {e.match.problem}" for e in entries if e.match.problem)
    by_lab = sorted((e for e in entries if e.lab), key=lambda entry: entry.history.lab or "")
    for lab, own in groupby(by_lab, key=lambda entry: entry.history.lab or ""):
        # One for each piece of work, and not for each member of a team.
        graded = list({e.history.student: e for e in own if e.result.graded}.values())
        yield from _about_times(lab, graded)
        yield from _about_versions(lab, graded)
    yield from _about_names(course, entries, roster)
    yield from _about_teams(course, roster)
    if (late := course.settings.late) and 0 < late.percent_per_day < 1:
        yield f"A late day costs only {late.percent_per_day:g}%. For a tenth, write 10."
    unmarked = {(e.history.student, name) for e in entries for name in e.marks.unmarked}
    if unmarked:
        yield f"{len(unmarked)} written answer(s) await marking, and count as 0 in the totals."
    if doubtful := sum(bool(set(entry.flags) - {"untouched"}) for entry in entries):
        yield f"{doubtful} mark(s) need a look before you upload them. See report.html."
    if waiting := _collected_and_not_seen(course, histories):
        yield f"{waiting} submission(s) that nbgrader has collected are not graded yet."


def _about_times(lab: str, graded: list[Entry]) -> Iterator[str]:
    if not (untimed := [entry for entry in graded if entry.marks.days_late is None]):
        return
    origins = [entry.history.counted and entry.history.counted.origin for entry in untimed]
    if any(o and o.time and o.system is not System.NBGRADER for o in origins):
        problem, remedy = "a time with no zone", f"Set lms_time_zone in {SETTINGS}."
    else:
        problem, remedy = "no time", f"For any that was late, set handed_in in {SETTINGS}."
    yield f"{lab}: {len(untimed)} submission(s) came with {problem}, so no late penalty. {remedy}"


def _about_versions(lab: str, graded: list[Entry]) -> Iterator[str]:
    remedy = f"Run `compile-grader regrade --lab {lab[:2]}`."
    if stale := sum(entry.result.own_files != own_files(lab) for entry in graded):
        yield f"{lab}: {stale} mark(s) were given before its files in labs/ last changed. {remedy}"
    elif len({entry.result.version for entry in graded}) > 1:
        yield f"{lab}: its marks were given by different versions of the grader. {remedy}"


def _about_names(course: Course, entries: list[Entry], roster: Roster) -> Iterator[str]:
    """It may be a slip, or a student who has not handed in anything yet."""
    known = {name for entry in entries for name in entry.credit.names}
    known |= {login for person in roster.people for login in logins_of(person)}
    teams = teams_by_lab(roster, course.settings)
    for lab, chosen in course.settings.labs.items():
        team_keys = set(map(team_key, teams.get(lab, ())))
        for name in dict.fromkeys([*chosen.extensions, *chosen.handed_in, *chosen.overrides]):
            if name.casefold() not in known and team_key(name) not in team_keys:
                advice = nearest(name, [*sorted(known), *teams.get(lab, ())])
                if named := [p for p in roster.people if name_words(p.name) == name_words(name)]:
                    advice = f" Use their login or id: {' or '.join(map(str, named))}."
                yield f"{SETTINGS} names {name} under {lab}, who is no student so far.{advice}"
        marked = [e.credit for e in entries if e.history.lab == lab and e.result.graded]
        for name in chosen.overrides if marked else ():
            if not any(credit.setting({name: True}) for credit in marked):
                yield f"{name} has no graded work on {lab}, so the override has no effect."
        if chosen.extensions and (own := [c for c in marked if not c.history.decisions.dates.due]):
            yield f"{own[0].history.lab} has extensions in {SETTINGS}, and no due date."


def _about_teams(course: Course, roster: Roster) -> Iterator[str]:
    by_teams = [lab for lab, chosen in course.settings.labs.items() if chosen.teams]
    if by_teams and not roster.people:
        yield f"{by_teams[0]} is done in teams, and there is no roster. Pass one as --roster."
    if not by_teams and (column := next(filter(roster.has_column, ("Team", "group_name")), None)):
        yield f'The roster has teams, which no lab uses. Set "teams": "{column}" in {SETTINGS}.'


def _collected_and_not_seen(course: Course, histories: list[History]) -> int:
    seen = {(h.lab, a.origin) for h in histories for a in h.received}
    return sum(
        (folder.name, origin) not in seen
        for folder in course.collected_folders
        for origin in collected(folder.parent.name, folder).values()
    )
