"""What `compile-grader explain` shows staff: how one mark came about, with nothing left out."""

import textwrap
from collections.abc import Iterator

from autograder.export.entries import Entry
from autograder.export.feedback import adjustments
from autograder.results import FailedCase
from autograder.store.history import Attempt, History
from autograder.store.marks import Mark
from course_utils.notes import as_sentences, printable


def explanation(entry: Entry) -> str:
    return printable("\n".join(_lines(entry)))


def standing(history: History, attempt: Attempt) -> str:
    """Why an attempt counts or does not."""
    if attempt is history.counted and attempt.is_graded:
        return "counts, since you picked it" if history.decisions.picked else "counts"
    return as_sentences(attempt.why_unusable) or "does not count"


def provenance(attempt: Attempt) -> str:
    seen, origin = f"first seen {attempt.seen:%Y-%m-%d %H:%M} UTC", attempt.origin
    if origin is None:
        return seen
    when = f"upload {origin.upload}" if origin.upload else origin.time[:19].replace("T", " ")
    handed_in = f"{origin.system.title()} {when}".strip()
    return f"{handed_in}{', late' * origin.late}; {seen}"


def _lines(entry: Entry) -> Iterator[str]:
    history, result, marks = entry.history, entry.result, entry.marks
    total = "not graded" if marks.total is None else f"{marks.total:g} of {entry.max_total:g}"
    yield f"{entry.student}  {history.lab}  {total}\n"
    if entry.credit.team:
        yield f"In the team {entry.credit.team}, whose work is filed under {history.student}."
    for attempt in history.attempts:
        score = "no mark" if attempt.score is None else f"{attempt.score:g} autograded"
        if attempt.verdicts and attempt.verdicts.version:
            score += f" by version {attempt.verdicts.version}"
        yield f"Attempt {attempt.number}: {score}; {standing(history, attempt)}"
        yield f"  {', '.join(file.name for file in attempt.files)} ({provenance(attempt)})"
    for other in (other.out_of(marks.points) for other in entry.credit.passed_over):
        assert other.counted
        score = "no mark" if other.counted.score is None else f"{other.counted.score:g} autograded"
        yield f"From {other.student}: {score}; does not count ({provenance(other.counted)})"
    yield from _dates(history)
    yield from (f"\n{sentence}" for sentence in adjustments(marks))
    yield from (f"\nNote: {note}" for note in result.notes)
    for name, mark in marks.exercises.items():
        yield f"\n{name}: {_earned(mark)}; {result.exercises[name].tally}"
        for case in result.exercises[name].failures:
            yield f"\nFAILED  {case.name}{' (hidden)' * case.hidden}"
            yield textwrap.indent("\n".join(filter(None, _in_full(case))), "    ")
    for name, mark in marks.questions.items():
        yield f"\n{name}: {_earned(mark)}"
        yield textwrap.indent(result.written.get(name) or "No answer was found.", "    ")


def _dates(history: History) -> Iterator[str]:
    dates, time = history.decisions.dates, history.handed_in(history.counted)
    if dates.due:
        extended = f", extended by {dates.extension}" if dates.extension else ""
        handed_in = f"at {time:%Y-%m-%d %H:%M:%S} UTC" if time else "at an unknown time"
        yield f"\nDue at {dates.due:%Y-%m-%d %H:%M:%S} UTC{extended}. Handed in {handed_in}."


def _earned(mark: Mark) -> str:
    if mark.score is None:
        return "not marked yet"
    comment = mark.comment and f' ("{mark.comment}")'
    return f"{mark.score:g} of {mark.max_score:g}{', set by a person' * mark.by_hand}{comment}"


def _in_full(case: FailedCase) -> Iterator[str]:
    if not case.hidden:
        yield f"{case.program}\n\n{case.detail}"
    else:
        yield case.in_full or "An earlier grader kept no details. `regrade` gives them."
    yield case.rule and f"The lesson says: {case.rule}"
    yield case.hint and f"About this case: {case.hint}"
