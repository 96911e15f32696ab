"""The groups of students whose work is alike, and whether a person has dealt with each."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import islice
from pathlib import Path

from autograder.export.comparing import Answers, Match, cached_answers, cached_matches
from autograder.export.similarity import REFERENCE
from autograder.results import System
from autograder.store.course import Course
from autograder.store.deciding import mark_of
from autograder.store.decisions import DealtWith
from autograder.store.history import Attempt
from autograder.store.marks import Mark
from autograder.store.sync import synchronise
from course_utils.errors import CourseError
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import Note, NoteKind

KIND = "similar"  # what `accept --kind` calls it
MAX_NAMED = 3  # classmates in a sentence. The group's page has them all


@dataclass(frozen=True, eq=False)
class Member:
    """A student, or a whole team."""

    marks: list[Mark]
    answers: Answers
    first: Attempt  # the earliest that had the answers in question

    @property
    def id(self) -> str:
        """The one that the work is filed under."""
        return self.marks[0].result.student

    @property
    def label(self) -> str:
        return self.marks[0].team or self.marks[0].student

    @cached_property
    def time(self) -> datetime | None:
        return self.marks[0].work.handed_in(self.first)

    @property
    def upload(self) -> int | None:
        """Canvas gives no time, but numbers files as they come."""
        origin = self.first.origin
        return origin.position[0] or None if origin and origin.system is System.CANVAS else None


@dataclass(frozen=True, eq=False)
class Group:
    """All the matches that just these members are in."""

    lab: str
    members: dict[str, Member]  # by id
    matches: list[Match]

    @cached_property
    def anchor(self) -> str:
        return f"group-{_digest(sorted(self.members))}"

    @cached_property
    def with_reference(self) -> set[str]:
        """The tasks whose reference is among the answers that are alike."""
        return {m.task for m in self.matches if any(REFERENCE in v.authors for v in m.versions)}

    @cached_property
    def in_order(self) -> list[Member]:
        """As they handed in. Any whose turn is not known are last."""
        known = sorted(self._turns, key=self._turns.__getitem__)
        return known + [each for each in self.members.values() if each not in self._turns]

    @cached_property
    def first(self) -> Member | None:
        """None if anyone's turn is not known, or the earliest two came at once."""
        if len(self._turns) < max(len(self.members), 2):
            return None
        first, second, *_ = self.in_order
        return first if self._turns[first] < self._turns[second] else None

    @cached_property
    def _turns(self) -> Mapping[Member, float]:
        times = {each: each.time.timestamp() for each in self.members.values() if each.time}
        uploads = {each: each.upload for each in self.members.values() if each.upload}
        return uploads if len(uploads) > len(times) else times

    @cached_property
    def work(self) -> dict[str, dict[str, str]]:
        """What a decision on the group is about: by task and member, a digest of the answer."""
        return {
            match.task: {id: _digest(each.answers[match.task]) for id, each in self.members.items()}
            for match in self.matches
        }

    @cached_property
    def dealt_with(self) -> DealtWith | None:
        """A decision stands if a member leaves, but not if one joins or an answer changes."""
        journal = self.in_order[0].marks[0].work.record.journal
        for decision in reversed(journal.of(DealtWith, self.lab)):
            seen = decision.work
            if all(own.items() <= seen.get(task, {}).items() for task, own in self.work.items()):
                return decision
        return None

    def notes_for(self, student: str) -> list[Note]:
        """For staff alone, since they name classmates."""
        others = (each for each in self.in_order if each.id != student)
        named = [f"{each.label}'s" for each in islice(others, MAX_NAMED)]
        if more := len(self.members) - 1 - len(named):
            named.append(f"{more} more")
        whose = {t: named + ["the reference"] * (t in self.with_reference) for t in self.work}
        return [Note(NoteKind.SIMILAR, name=t, other=" and ".join(w)) for t, w in whose.items()]


def groups_in(root: Path, lab: str, marks: Sequence[Mark]) -> list[Group]:
    """A team's work is filed under one id, so it is no copy of itself."""
    parties = defaultdict(list)
    for mark in (mark for mark in marks if mark.lab == lab and mark.tally):
        parties[mark.result.student].append(mark)
    if not parties:
        return []
    graded = (attempt for mark, *_ in parties.values() for attempt in mark.tallies)
    answers = cached_answers(root, all_labs()[lab], graded)
    counted = {id: answers[mark.counted] for id, (mark, *_) in parties.items() if mark.counted}
    by_members = defaultdict(list)
    for match in cached_matches(root, all_labs()[lab], counted):
        authors = {author for version in match.versions for author in version.authors}
        by_members[tuple(sorted(authors - {REFERENCE}))].append(match)

    def member(id: str, matches: list[Match]) -> Member:
        mark, own = parties[id][0], counted[id]
        same = [a for a in mark.tallies if all(answers[a][m.task] == own[m.task] for m in matches)]
        firsts = (a for a in same if not any(mark.work.is_after(a, other) for other in same))
        return Member(parties[id], own, next(firsts, same[0]))

    return [
        Group(lab, {id: member(id, matches) for id in ids}, matches)
        for ids, matches in sorted(by_members.items())
    ]


def deal_with(course: Course, lab: str, students: Collection[str]) -> int:
    """Record it of the group of just these students, or with none, of all. Return how many."""
    with course.writing:
        record, marks = synchronise(course)
        named = {mark_of(each, lab, marks).result.student for each in students}
        groups = groups_in(course.root, lab, marks)
        chosen = [group for group in groups if not named or named == group.members.keys()]
        if named and not chosen:
            theirs = (group for group in groups if named & group.members.keys())
            listed = "; ".join(" ".join(each.label for each in g.in_order) for g in theirs)
            raise CourseError(
                f"{lab} has no group of similar answers with just {', '.join(students)}. "
                + (f"Name all of one group: {listed}." if listed else "See the report.")
            )
        new = [DealtWith(lab=lab, work=group.work) for group in chosen if not group.dealt_with]
        record.journal.add(new)
    return len(new)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
