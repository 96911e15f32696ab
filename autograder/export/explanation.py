"""What `compile-grader explain` shows staff: how one mark came about, with nothing left out."""

import textwrap
from collections.abc import Iterator

from autograder.export import account
from autograder.results import FailedCase
from autograder.store.marks import Mark
from autograder.store.tallies import Score
from course_utils.notebook.notes import printable


def explanation(mark: Mark) -> str:
    return printable("\n".join(_lines(mark)))


def _lines(mark: Mark) -> Iterator[str]:
    result = mark.result
    yield f"{mark.student}  {mark.lab}  {account.headline(mark)}\n"
    yield from (f"Held ({hold.kind}): {hold.reason} {hold.step}" for hold in mark.holds)
    if mark.team:
        yield f"Team: {mark.team}"
    yield from (f"{label}: {text}" for label, text in (*account.dates(mark), *account.sums(mark)))
    for line in account.attempt_lines(mark):
        attempt, version = line.attempt, line.attempt.result.version
        yield f"\nAttempt {line.number}: {line.worth}; {line.handed_in}; {line.standing}"
        files, graded = ", ".join(file.name for file in attempt.files), f"; version {version}"
        yield f"  {files} ({account.provenance(attempt)}{graded * bool(version)})"
    yield from (f"\nNote: {note}" for note in result.notes)
    for name, score in mark.exercises.items():
        yield f"\n{name}: {_earned(score)}; {result.exercises[name].tally}"
        for case in result.exercises[name].failures:
            yield f"\nFAILED  {case.name}{' (hidden)' * case.hidden}"
            yield textwrap.indent("\n".join(filter(None, _in_full(case))), "    ")
    for name, score in mark.questions.items():
        yield f"\n{name}: {_earned(score)}"
        yield textwrap.indent(result.written.get(name) or "No answer was found.", "    ")


def _earned(score: Score) -> str:
    points = "not marked yet" if score.score is None else f"{score.score:g} of {score.max_score:g}"
    comment = score.comment and f'"{score.comment}"'
    return "; ".join(filter(None, [points, account.by_hand(score), comment]))


def _in_full(case: FailedCase) -> Iterator[str]:
    if not case.hidden:
        yield f"{case.program}\n\n{case.detail}"
    else:
        yield case.in_full or "An earlier grader kept no details. `regrade` gives them."
    yield case.rule and f"The lesson says: {case.rule}"
    yield case.hint and f"About {'the similar' if case.hidden else 'this'} case: {case.hint}"
