"""The decisions that are made with a command: `pick`, `accept`, `forget` and `link`."""

from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from autograder.store.course import Course
from autograder.store.decisions import Accepted, Linked, Picked, Withdrawn, about
from autograder.store.entering_settings import mark_named
from autograder.store.history import NO_LAB, Attempt
from autograder.store.journal import Journal
from autograder.store.marks import ACCEPTABLE, Mark
from autograder.store.people import People, Person
from autograder.store.sync import synchronise
from course_utils.errors import CourseError


def mark_of(student: str, lab: str, marks: list[Mark]) -> Mark:
    if (mark := mark_named(student, lab, marks)) is None or mark.is_absent:
        raise CourseError(f"The course has no {lab} by {student!r}. See grades.csv.")
    return mark


def attempt_numbered(mark: Mark, number: int) -> Attempt:
    numbered = {mark.work.numbers[attempt]: attempt for attempt in mark.work.attempts}
    if number not in numbered:
        only = f", only {', '.join(map(str, numbered))}" * bool(numbered)
        raise CourseError(f"{mark.student} has no attempt {number} at {mark.lab}{only}.")
    return numbered[number]


def pick(course: Course, mark: Mark, attempt: Attempt | None) -> None:
    """Make this attempt count from now on. With None, the course's rule chooses again."""
    if mark.counted is None:
        raise CourseError(f"{mark.student} has no attempt at {mark.lab}.")
    key, among = attempt.key if attempt else None, mark.work.keys
    with course.writing:
        Journal(course.root).add([Picked(attempt=key, among=among, **about(mark.counted))])


def accept(course: Course, lab: str, students: Sequence[str], kinds: Collection[str]) -> list[Mark]:
    """Waive these kinds of hold, or all that can be, for these students or for all."""
    if not (students or kinds):
        raise CourseError("Name the students, or a kind of hold with --kind.")
    if unknown := [kind for kind in kinds if kind not in ACCEPTABLE]:
        raise CourseError(f"{unknown[0]} cannot be accepted. These can: {', '.join(ACCEPTABLE)}.")
    with course.writing:
        record, marks = synchronise(course)
        chosen = [mark_of(each, lab, marks) for each in students] or [
            m for m in marks if m.lab == lab
        ]
        decisions, waived = {}, []
        for mark, counted in ((mark, mark.counted) for mark in chosen if mark.counted):
            if holds := [kind for kind in mark.held if kind in (kinds or ACCEPTABLE)]:
                decisions[mark.work, *holds] = Accepted(
                    holds=list(holds), attempt=counted.key, among=mark.work.keys, **about(counted)
                )
                waived.append(mark)
            elif students:
                steps = " ".join(f"{hold.reason} {hold.step}" for hold in mark.holds)
                raise CourseError(f"{mark.student} has no such hold to accept. {steps}".strip())
        record.journal.add(decisions.values())
    return waived


def withdraw(course: Course, student: str, labs: Collection[str]) -> int:
    """What is filed under this id, or else all of that person's work. Return for how many labs."""
    with course.writing:
        record = course.record()
        own = [history for history in record.histories if history.student == student]
        if not own and (person := record.people.named(student)):
            own = person.histories
        if not (
            chosen := [h for h in own if h.attempts and (not labs or (h.lab or NO_LAB) in labs)]
        ):
            raise CourseError(f"The course has no such result for {student!r}. See grades.csv.")
        record.journal.add(
            Withdrawn(attempts=[a.key for a in h.standing], **about(h)) for h in chosen
        )
    return len(chosen)


def withdraw_attempt(course: Course, student: str, lab: str, number: int) -> None:
    with course.writing:
        record, marks = synchronise(course)
        attempt = attempt_numbered(mark_of(student, lab, marks), number)
        record.journal.add([Withdrawn(attempts=[attempt.key], **about(attempt))])


def link(course: Course, names: Sequence[str], is_one_person: bool) -> None:
    with course.writing:
        record, _ = synchronise(course)
        one, other = (_id_named(record.people, name) for name in names)
        decision = Linked(ids=(one, other), is_one_person=is_one_person)
        (trial := course.record()).journal.suppose([decision])
        if (trial.people.with_id(one) is trial.people.with_id(other)) != is_one_person:
            both = " and ".join(names)
            if not is_one_person:
                raise CourseError(
                    f"A roster or a download says that {both} are one. Mend the roster."
                )
            cause = "they have two ids in one LMS, or two rows of one roster"
            raise CourseError(
                f"{both} cannot be one person: {cause}. --apart undoes an earlier link."
            )
        record.journal.add([decision])


def link_suggested(course: Course) -> list[list[Person]]:
    """Join each group that leaves no choice. Return those."""
    with course.writing:
        record, marks = synchronise(course)
        groups = [group for group in suggestions(marks) if is_clear(group, record.people)]
        pairs = ((first.handle, each.handle) for first, *rest in groups for each in rest)
        record.journal.add(Linked(ids=pair) for pair in pairs)
    return groups


def suggestions(marks: Iterable[Mark]) -> list[list[Person]]:
    """Groups of ids that have a name in common."""
    groups: dict[Person, list[Person]] = {}
    for mark in (mark for mark in marks if mark.person not in groups):
        group = [mark.person]
        for person in group:  # which grows meanwhile
            group += [p for p in mark.work.record.people.suggested_for(person) if p not in group]
        groups |= dict.fromkeys(group, group)
    return [group for first, group in groups.items() if first is group[0] and len(group) > 1]


def is_clear(group: list[Person], people: People) -> bool:
    return all(people.may_be_one(one, other) for one, other in combinations(group, 2))


def _id_named(people: People, name: str) -> str:
    if (found := people.id_named(name)) is None:
        raise CourseError(f"The course knows nobody as {name!r}. See grades.csv, or pass a roster.")
    return found
