"""Choose the id that new work is filed under. Whose it is does not depend on that."""

from collections.abc import Callable
from pathlib import Path

from autograder.intake.downloads import Context, identities
from autograder.results import System
from autograder.store.record import Record


def context_of(root: Path, record: Record) -> Context:
    known: dict[tuple[System, str], str] = {}
    # Someone who was anonymous for one lab keeps the id that they had before.
    for history in sorted(record.histories, key=lambda h: all(origin.id for origin in h.origins)):
        own = set(record.people.author_of(history).origins)
        for origin in (origin for origin in history.origins if origin in own):
            known |= dict.fromkeys(identities(origin), history.student)
    rows = record.roster.rows if record.roster else []
    return Context(root, known, {each for row in rows for each in (row.canvas_id, row.username)})


def filed_under(given: str, record: Record, warn: Callable[[str], object]) -> str:
    """For `--student`."""
    if any(history.student == given for history in record.histories):
        return given
    if (person := record.people.named(given)) is None:
        if record.people.all:
            warn(f"{given} is new to the course. If that is a slip, `forget` undoes it.")
        return given
    # The label of someone with no work yet may be a name, which would join the work to nobody.
    student = person.label if person.histories else given
    if student != given:
        warn(f"{given} is recorded as {student}.")
    return student
