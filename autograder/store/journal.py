"""journal.jsonl: every decision, in order, one to a line. It only ever grows."""

import json
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar, cast

from pydantic import TypeAdapter, ValidationError

from autograder.store.decisions import AnyDecision, Decision, Withdrawn
from course_utils.errors import CourseError
from course_utils.files import write_atomically

JOURNAL = "journal.jsonl"
_HEADER = json.dumps({"format": 3}).encode()
_LINE: TypeAdapter[Decision] = TypeAdapter(AnyDecision)

Kind = TypeVar("Kind", bound=Decision)


class Journal:
    """Whoever adds to it holds the course's `writing` lock, from before they read it."""

    def __init__(self, root: Path) -> None:
        self.path = root / JOURNAL
        self.decisions: list[Decision] = []
        self._places: dict[tuple[object, ...], list[int]] = defaultdict(list)
        self._lines = self.path.read_bytes().splitlines() if self.path.exists() else [_HEADER]
        if self._lines[:1] != [_HEADER]:
            raise CourseError(f"{self.path} is damaged, or was written by a newer grader.")
        for number, line in enumerate(self._lines[1:], start=2):
            try:
                self.suppose([_LINE.validate_json(line)])
            except ValidationError:
                remedy = "Restore it from a backup."
                raise CourseError(f"{self.path} is damaged at line {number}. {remedy}") from None

    def add(self, decisions: Iterable[Decision]) -> None:
        self.suppose(decisions)
        self.save()

    def suppose(self, decisions: Iterable[Decision]) -> None:
        """Take them as made, and write nothing."""
        for decision in list(decisions):
            kind, lab = type(decision), decision.lab
            for key in ((kind, None), (kind, lab), (kind, lab, decision.student)):
                self._places[key].append(len(self.decisions))
            self.decisions.append(decision)

    def save(self) -> None:
        """All that is supposed, or none of it if the write fails."""
        if (new := self.decisions[len(self._lines) - 1 :]) or not self.path.exists():
            lines = self._lines + [decision.model_dump_json().encode() for decision in new]
            write_atomically(self.path, b"\n".join([*lines, b""]))
            self._lines = lines

    def of(self, kind: type[Kind], lab: str | None = None) -> list[Kind]:
        """Those on this lab, or on any. The latest is last."""
        return [cast(Kind, self.decisions[place]) for place in self._places.get((kind, lab), ())]

    def about(
        self, kind: type[Kind], lab: str, students: Iterable[str], since: int = 0
    ) -> list[Kind]:
        """Those on these students' work, leaving out the journal's first `since` decisions."""
        places = sorted(p for each in students for p in self._places.get((kind, lab, each), ()))
        return [cast(Kind, self.decisions[place]) for place in places if place >= since]

    @property
    def withdrawn(self) -> set[str]:
        return {key for decision in self.of(Withdrawn) for key in decision.attempts}
