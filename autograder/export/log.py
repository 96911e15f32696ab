"""What `compile-grader log` shows: every decision and every change of a mark, in order."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from autograder.export.account import days, moment
from autograder.export.summary import as_text
from autograder.store import decisions as d
from autograder.store.marks import Mark
from autograder.store.people import Person, row_id
from autograder.store.record import Record
from autograder.store.settings import DAY
from course_utils.errors import CourseError
from course_utils.notebook.notes import printable


def log_lines(record: Record, marks: list[Mark], student: str | None) -> Iterator[str]:
    """For one student it has all that bears on their marks, a teammate's or a lab's included."""
    person = record.people.named(student) if student else None
    if student and person is None:
        raise CourseError(f"The course knows nobody as {student!r}. See grades.csv.")
    reader = _Reader(record, marks, person)
    for decision in record.journal.decisions:
        for whom, text in reader.lines(decision):
            who = f"{decision.by or 'someone'} ({decision.way})"
            parts = (
                moment(decision.at.replace(second=0), record.zone),
                who,
                decision.lab,
                whom,
                text,
            )
            yield printable("  ".join(filter(None, parts)))


class _Reader:
    def __init__(self, record: Record, marks: list[Mark], person: Person | None) -> None:
        self._record, self._person = record, person
        self._own = {mark.lab: mark for mark in marks if mark.person is person}
        self._numbers = {a.key: n for mark in marks for a, n in mark.work.numbers.items()}

    def lines(self, decision: d.Decision) -> Iterator[tuple[str, str]]:
        """Each as whom it is about, and what it says."""
        people, person = self._record.people, self._person
        match decision:
            case d.Exported(lab=lab, marks=marks):
                for student, value in marks.items():
                    if person is None or self._is_named(student, lab):
                        yield student, f"mark: {as_text(value)}"
            case d.Linked(ids=ids):
                if person is None or person in map(people.with_id, ids):
                    verb = "one person" if decision.is_one_person else "two people"
                    yield " and ".join(ids), f"are {verb}"
            case d.Teamed(roster=roster):
                for team, rows in decision.teams.items():
                    members = [people.with_id(row_id(roster, row)) for row in rows]
                    if person is None or person in members:
                        later = " (on a later roster, which is not used)" * (not decision.binds)
                        yield team, f"team: {', '.join(each.label for each in members)}{later}"
            case d.DealtWith(lab=lab, students=students):
                mark = self._own.get(lab)
                filed = {each.student for each in mark.work.party.folders} if mark else set()
                if person is None or filed.intersection(students):
                    tasks = ", ".join(decision.work)
                    yield ", ".join(students), f"similar answers dealt with: {tasks}"
            case _ if not decision.student or person is None or self._bears_on_them(decision):
                yield decision.student, self._text(decision)

    def _is_named(self, name: str, lab: str) -> bool:
        try:
            mark = self._own.get(lab)
            meant = (
                mark.work.parties.meant_by(name) if mark else self._record.people.named(name, lab)
            )
        except CourseError:  # it has become ambiguous since
            return False
        return meant is self._person or bool(mark and mark.team and meant == mark.team)

    def _bears_on_them(self, decision: d.Decision) -> bool:
        if self._is_named(decision.student, decision.lab):
            return True
        mark = self._own.get(decision.lab)
        if mark is None or isinstance(decision, d.Overridden | d.Excused):
            return False
        party = mark.work.party
        names = {history.student for history in party.histories}
        return decision.student in names | {each.student for each in mark.work.extensions}

    def _text(self, decision: d.Decision) -> str:
        match decision:
            case d.Marked(task=task, score=None, extra_credit=None):
                return f"{task}: mark taken back"
            case d.Marked(task=task, score=score, extra_credit=extra):
                parts = [] if score is None else [f"{score:g} of {decision.out_of:g}"]
                parts += [] if extra is None else [f"extra credit {extra:g}"]
                return f"{task}: {', '.join(parts)}"
            case d.Commented(task=task, text=text):
                return f"{task}: comment {text!r}"
            case d.HandedIn(attempt=attempt):
                return f"{self._attempt(attempt)} handed in: {self._value(decision.value)}"
            case d.Due() | d.Extended() | d.Overridden() | d.Excused():
                return f"{decision.kind}: {self._value(decision.value)}"
            case d.Picked(attempt=attempt):
                return f"picked {self._attempt(attempt)}" if attempt else "picked by the rule"
            case d.Accepted(holds=holds):
                return f"accepted {', '.join(holds)}"
            case d.Withdrawn(attempts=attempts):
                return f"withdrew {', '.join(map(self._attempt, attempts))}"
            case d.Dated(attempt=attempt, time=time):
                return f"{self._attempt(attempt)} came at {time:%Y-%m-%d %H:%M}, by the worksheet"
            case d.Listed(digest=digest, rows=rows):
                return f"roster {digest}, of {len(rows)} student(s)"
        assert isinstance(decision, d.Numbered)
        return f"roster {decision.roster} is its worksheet"

    def _attempt(self, key: str) -> str:
        return f"attempt {self._numbers.get(key) or key.rpartition('/')[2]}"

    def _value(self, value: datetime | timedelta | float | None) -> str:
        if value is None or value is True:
            return "yes" if value else "taken back"
        if isinstance(value, datetime):
            return moment(value, self._record.zone)
        return days(round(value / DAY, 2)) if isinstance(value, timedelta) else f"{value:g}"
