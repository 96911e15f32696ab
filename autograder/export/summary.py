"""How many marks are final and which are held, and whose have changed since the last export."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autograder.export.entries import Entry, groups_of
from autograder.store.decisions import Exported
from autograder.store.history import NO_LAB
from autograder.store.journal import Journal
from autograder.store.marks import Final, HoldKind, Mark

MAX_LISTED = 30  # names or lines, in a terminal. The report has them all


@dataclass(frozen=True)
class Group:
    """The marks that one kind of step would release."""

    kind: HoldKind
    step: str
    lines: dict[tuple[str, str], list[Entry]]  # by lab and reason

    @property
    def size(self) -> int:
        return len({entry for entries in self.lines.values() for entry in entries})


def counts(marks: Sequence[Mark]) -> str:
    final, absent = sum(not mark.holds for mark in marks), sum(mark.is_absent for mark in marks)
    with_no_work = f", {absent} with no work" * bool(absent)
    return f"{final} final, {len(marks) - final - absent} held{with_no_work}"


def held_groups(entries: Sequence[Entry]) -> list[Group]:
    groups: dict[tuple[HoldKind, str], Group] = {}
    for entry in sorted(entries, key=lambda entry: entry.lab or NO_LAB):
        for hold in entry.holds:
            group = groups.setdefault((hold.kind, hold.step), Group(hold.kind, hold.step, {}))
            group.lines.setdefault((entry.lab or "unknown lab", hold.reason), []).append(entry)
    return sorted(groups.values(), key=lambda group: list(HoldKind).index(group.kind))


def summary(entries: Sequence[Entry]) -> Iterator[str]:
    yield f"{counts(entries)}."
    for group in held_groups(entries):
        yield f"\n{group.kind} ({group.size}). {group.step}"
        for (lab, reason), own in list(group.lines.items())[:MAX_LISTED]:
            more = f" and {len(own) - MAX_LISTED} more" * (len(own) > MAX_LISTED)
            yield f"  {lab}  {', '.join(e.student for e in own[:MAX_LISTED])}{more}: {reason}"
        if len(group.lines) > MAX_LISTED:
            yield "  The report has the rest."
    if count := sum(not group.dealt_with for group in groups_of(entries)):
        yield f"\nThe report shows {count} group(s) of similar answers. They hold no mark."


def changes(marks: Sequence[Mark], journal: Journal) -> tuple[list[Exported], list[str]]:
    """What to record of this export, and a line for each mark that the LMS may have otherwise."""
    before: dict[tuple[str, str], Any] = {}
    written = {}  # the last that was final
    for export in journal.of(Exported):
        for student, value in export.marks.items():
            before[export.lab, student] = value
            if value not in ("held", "withdrawn"):
                written[export.lab, student] = value
    now: dict[tuple[str, str], Any] = dict.fromkeys(before, "withdrawn")
    now |= {(mark.lab, mark.student): _value(mark) for mark in marks if mark.lab}
    new, lines = defaultdict[str, dict[str, Any]](dict), []
    for (lab, student), value in now.items():
        if value != before.get((lab, student), "held"):
            new[lab][student] = value
            if (was := written.get((lab, student), value)) != value:
                lines.append(f"  {student}  {lab}  was {as_text(was)}, and is {as_text(value)}")
    heading = ["\nChanged since the last upload was written:"] * bool(lines)
    return [Exported(lab=lab, marks=own) for lab, own in new.items()], heading + lines


def as_text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:g}"


def _value(mark: Mark) -> Any:
    if isinstance(mark.outcome, Final):
        return "excused" if mark.outcome.total is None else mark.outcome.total
    return "held"
