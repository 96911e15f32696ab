"""Record as decisions what people have entered in the gradebook since we last wrote to it.

It may be an older copy that was put back. So an entry is compared with what that copy was given,
and with what the journal has recorded since.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime

from autograder.store.decisions import About, Commented, Decision, Due, Extended, Marked, Way
from autograder.store.gradebook import Fields, Submitted, WrittenForAll, WrittenForOne
from autograder.store.record import Record
from autograder.store.settings import SETTINGS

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
        marks = [d for d in journal.about(Marked, lab, [student], since) if d.task == task]
        if (answer := _answer_marked(before, now, marks)) is not None:
            yield Marked(
                way=Way.GRADEBOOK,
                task=task,
                answer=answer,
                score=now.score,
                extra_credit=now.extra_credit,
                out_of=now.points,
                **about,
            )
        newer = [d.text for d in journal.about(Commented, lab, [student], since) if d.task == task]
        if now.comment not in (before.comment, *newer):
            # Neither is lost, since it is not known which is the later.
            texts = [*newer[-1:], now.comment]
            yield Commented(
                way=Way.GRADEBOOK, task=task, text="\n".join(filter(None, texts)), **about
            )
    extensions = journal.about(Extended, lab, [student], since)
    if (extension := rows.row.extension) in (written.extension, *(d.value for d in extensions)):
        return
    if any(each.way is Way.GRADEBOOK for each in extensions):
        warn(f"{student}, {lab}: a newer extension replaces the gradebook's, {extension}.")
    else:
        yield Extended(way=Way.GRADEBOOK, value=extension, **about)


def _answer_marked(before: Fields, now: Fields, newer: list[Marked]) -> str | None:
    """Its digest, or None if there is no new mark. It is empty if a newer mark disputes this."""
    given = now.score, now.extra_credit
    is_resolved = before.needs_a_look and not now.needs_a_look and given != (None, None)
    if not now.points or (given == (before.score, before.extra_credit) and not is_resolved):
        return None
    rivals = [each for each in newer if not now.answer or each.answer in (now.answer, "")]
    if any(each.given(now.points) == given for each in rivals):
        return None
    return "" if rivals else now.answer
