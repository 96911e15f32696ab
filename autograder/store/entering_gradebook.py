"""Record as decisions what people have entered in the gradebook since we last wrote to it.

It may be an older copy that was put back. So an entry is compared with what that copy was given,
and with what the journal has recorded since.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime

from autograder.store.decisions import (
    NO_MARK,
    About,
    Commented,
    Decision,
    Due,
    Extended,
    Marked,
    Way,
)
from autograder.store.gradebook import Fields, Submitted, WrittenForAll, WrittenForOne
from autograder.store.journal import Journal
from autograder.store.record import Record
from autograder.store.settings import SETTINGS
from autograder.store.work import Said

Warn = Callable[[str], object]


def changed_due_dates(
    record: Record, now: Mapping[str, datetime | None], written: WrittenForAll, warn: Warn
) -> Iterator[Due]:
    for lab, due in now.items():
        newer = record.journal.about(Due, lab, [""], written.decisions)
        if due in (written.due.get(lab), *(each.value for each in newer)):
            continue
        if record.settings.of(lab).due:
            warn(f"{lab}: the due date in {SETTINGS} replaces the gradebook's, {due}.")
        elif any(each.way is Way.GRADEBOOK for each in newer):
            warn(f"{lab}: a newer due date replaces the gradebook's, {due}.")
        else:
            yield Due(way=Way.GRADEBOOK, lab=lab, value=due)


def changed_entries(
    record: Record, student: str, lab: str, rows: Submitted, since: int, warn: Warn
) -> Iterator[Decision]:
    """`since` is how many decisions the journal had when this copy was last written."""
    about, written = About(lab=lab, student=student), rows.written
    if written is None:
        written, since = WrittenForOne(), 0
    journal = record.journal
    for task in rows.grades:
        before, now = written.tasks.get(task, Fields()), rows.fields(task)
        if not now.points and now.given != before.given and any(now.given):
            warn(f"{student}, {lab}: {task} is worth 0 points, so it takes no mark.")
        yield from _new_mark(journal, about, task, before, now)
        yield from _new_comment(journal, about, task, before, now)
    extensions = journal.about(Extended, lab, [student], since)
    if (extension := rows.row.extension) in (written.extension, *(d.value for d in extensions)):
        return
    if any(each.way is Way.GRADEBOOK for each in extensions):
        warn(f"{student}, {lab}: a newer extension replaces the gradebook's, {extension}.")
    else:
        yield Extended(way=Way.GRADEBOOK, value=extension, **about)


def _new_mark(
    journal: Journal, about: About, task: str, before: Fields, now: Fields
) -> Iterator[Marked]:
    is_resolved = before.needs_a_look and not now.needs_a_look and now.given != NO_MARK
    if not now.points or (now.given == before.given and not is_resolved):
        return
    known = _entered_over(journal, Marked, about, task, now.answer, before.mark_ids)
    if all(each.given(now.points) != now.given for each in known):
        yield Marked(
            way=Way.GRADEBOOK,
            task=task,
            answer=now.answer,
            replaces=before.mark_ids,
            score=now.score,
            extra_credit=now.extra_credit,
            out_of=now.points,
            **about,
        )


def _new_comment(
    journal: Journal, about: About, task: str, before: Fields, now: Fields
) -> Iterator[Commented]:
    if now.comment == before.comment:
        return
    known = _entered_over(journal, Commented, about, task, now.answer, before.comment_ids)
    if all(each.text != now.comment for each in known):
        yield Commented(
            way=Way.GRADEBOOK,
            task=task,
            answer=now.answer,
            replaces=before.comment_ids,
            text=now.comment,
            **about,
        )


def _entered_over(
    journal: Journal, kind: type[Said], about: About, task: str, answer: str, shown: list[str]
) -> list[Said]:
    """What the journal already has from a gradebook that showed the same.

    With no `answer`, we never wrote to this copy, and it may have shown anything.
    """
    said = (d for d in journal.about(kind, about["lab"], [about["student"]]) if d.task == task)
    return [each for each in said if not answer or (each.answer, each.replaces) == (answer, shown)]
