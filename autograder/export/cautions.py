"""What a person may want to know, though it makes no mark wrong."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from autograder.intake.tables import plain_title
from autograder.results import System
from autograder.store.deciding import suggestions
from autograder.store.marks import Mark
from autograder.store.record import Record
from autograder.store.settings import SETTINGS
from course_utils.errors import nearest


def cautions(record: Record, marks: Sequence[Mark]) -> Iterator[str]:
    by_lab = defaultdict(list)
    for mark in (mark for mark in marks if mark.lab):
        by_lab[mark.lab or ""].append(mark)
    for lab, own in by_lab.items():
        yield from _about_a_lab(record, lab, own)
    if groups := suggestions(marks):
        yield f"{len(groups)} student(s) may have several ids. See `compile-grader link`."
    columns = record.roster.columns if record.roster else []
    teams = [title for title in columns if plain_title(title) in ("team", "groupname")]
    if teams and not any(own.teams for own in record.settings.labs.values()):
        yield f'The roster has teams, which no lab uses. Set "teams": "{teams[0]}" in {SETTINGS}.'
    if (late := record.settings.late) and 0 < late.percent_per_day < 1:
        yield f"A late day costs only {late.percent_per_day:g}%. For a tenth, write 10."
    if waiting := len(record.not_yet_graded):
        yield f"{waiting} submission(s) that nbgrader has collected are not graded yet."


def _about_a_lab(record: Record, lab: str, marks: list[Mark]) -> Iterator[str]:
    parties = marks[0].work.parties
    for name in parties.unknown_names:
        advice = nearest(name, [*(person.label for person in record.people.all), *parties.teams])
        yield f"{SETTINGS} names {name} under {lab}, who is no student so far.{advice}"
    if len({mark.result.version for mark in marks if mark.tally}) > 1:
        remedy = f"Run `compile-grader regrade --lab {lab[:2]}`."
        yield f"{lab}: its marks were given by different versions of the grader. {remedy}"
    final = [mark for mark in marks if not mark.holds]
    if any(not mark.ids and mark.work.latest_origins(System.CANVAS) for mark in final):
        yield f"{lab}: Canvas hides the names, so only feedback can go back until it shows them."
    if excused := [
        m.student for m in final if m.is_excused and m.ids and System.CANVAS not in m.ids
    ]:
        yield f"{lab}: excuse {', '.join(excused)} in the LMS too, since its table cannot say so."
