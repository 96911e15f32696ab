"""Read filled marking sheets, and put each mark that is beyond doubt into the gradebook."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from autograder.intake.tables import plain_title, read_table
from autograder.marking.sheets import COLUMNS, FOLDER, key_of
from autograder.results import scaled
from autograder.store.course import Course
from autograder.store.credits import counting_instead, credits_of
from autograder.store.gradebook import read_submitted, resolve, write_by_hand
from autograder.store.history import ByHand, History
from autograder.store.marks import earned_by
from autograder.store.students import course_roster
from autograder.store.sync import synchronise
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness.catalogue import all_labs

_NEEDED = {"key", "mark"}
_LOCK_FILES = ("~$", ".~lock.")  # what Excel and LibreOffice put beside a sheet that is open

Place = tuple[str, str, str]  # a student, a lab and a question


@dataclass(frozen=True)
class Line:
    """A row of a sheet in which a marker has written something."""

    where: str
    key: str
    mark: str
    out_of: str
    comment: str


@dataclass(frozen=True)
class Answer:
    """What a key stands for."""

    history: History
    question: str
    text: str | None

    @property
    def place(self) -> Place:
        return self.history.student, self.history.lab or "", self.question


@dataclass
class Outcome:
    entered: int = 0
    known: int = 0  # the gradebook had these already
    problems: list[str] = field(default_factory=list)


def take_in_sheets(course: Course, paths: list[Path], replace_marks: bool) -> Outcome:
    """The course keeps a copy of each sheet, so even a mark that is not entered is not lost."""
    paths = [path for path in paths if not path.name.startswith(_LOCK_FILES)]
    lines = [line for path in paths for line in _lines_of(path)]
    outcome, by_place = Outcome(), defaultdict(list)
    with course.writing:
        for path in paths:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            write_atomically(course.root / FOLDER / "returned" / f"{digest}-{path.name}", path)
        answers = dict(_answers(course, synchronise(course)))
        for line in lines:
            try:
                answer = _answer_of(line, answers)
                score = _score(line, _points(course, answer))
                by_place[answer.place].append((line, answer, score))
            except CourseError as problem:
                outcome.problems.append(f"{line.where}: {problem}")
        with course.open_gradebook() as gradebook:
            rows = read_submitted(gradebook, None)
            for (student, lab, question), given in by_place.items():
                answer, submitted = given[0][1], rows[student, lab]
                old = submitted.by_hand.get(question, ByHand())
                is_free = replace_marks or _is_outdated(course, answer)
                try:
                    new = _agreed([(line, score) for line, _, score in given], old, is_free)
                except CourseError as problem:
                    outcome.problems.append(str(problem))
                    continue
                points = _points(course, answer)
                write_by_hand(gradebook, submitted, question, replace(new, out_of=points), points)
                if any(score is not None for *_, score in given):
                    resolve(gradebook, submitted, question)
                outcome.known += new == old
                outcome.entered += new != old
            gradebook.db.commit()
    return outcome


def _lines_of(path: Path) -> Iterator[Line]:
    try:
        table = read_table(path, _NEEDED | {"outof", "comment"})
    except CourseError as problem:
        raise CourseError(f"{path}: {problem}") from None
    if missing := _NEEDED - set(table.header):
        raise CourseError(f"{path} is not a marking sheet: it has no column named {min(missing)}.")
    ours = {plain_title(title): title for title in COLUMNS}
    theirs = [title for title in table.titles if plain_title(title) not in (*ours, "")]
    if theirs and (lost := [ours[c] for c in ("outof", "comment") if c not in table.header]):
        raise CourseError(f"{path} has no column named {lost[0]}. Is that now {theirs[0]!r}?")
    for number, row in table.rows:
        cells = defaultdict(str, zip(table.header, map(str.strip, row), strict=False))
        where = f"{path.name}, row {number}"
        if any(cell.strip() for cell in row[len(table.header) :]):
            raise CourseError(f"{where} has more cells than the header. Is a comma not in quotes?")
        if (cells["mark"] or cells["comment"]) and cells["key"].casefold() != "key":
            yield Line(
                where, cells["key"].casefold(), cells["mark"], cells["outof"], cells["comment"]
            )


def _answers(course: Course, histories: list[History]) -> Iterator[tuple[str, Answer]]:
    """By key: the answers of every attempt, since a sheet may be older than the latest."""
    instead = counting_instead(credits_of(histories, course_roster(course.root), course.settings))
    for history in histories:
        marked = instead.get((history.student, history.lab), history)
        for attempt in history.received:
            for question, text in attempt.verdicts.written.items() if attempt.verdicts else ():
                yield key_of(history, attempt, question), Answer(marked, question, text)


def _answer_of(line: Line, answers: dict[str, Answer]) -> Answer:
    if (answer := answers.get(line.key)) is None:
        raise CourseError(f"no answer in this course has the key {line.key!r}.")
    result = answer.history.result
    if not result.graded or result.written.get(answer.question) != answer.text:
        raise CourseError("that answer no longer counts. Write a new sheet for the one that does.")
    return answer


def _points(course: Course, answer: Answer) -> float:
    return course.settings.points(all_labs()[answer.place[1]]).questions[answer.question].points


def _is_outdated(course: Course, answer: Answer) -> bool:
    points = course.settings.points(all_labs()[answer.place[1]])
    return earned_by(answer.history, points).questions[answer.question].is_outdated


def _score(line: Line, points: float) -> float | None:
    """Out of today's points, which may have changed since the sheet was written."""
    if not line.mark:
        return None
    if not points:
        raise CourseError("the question is dropped. Give it points, and read the sheet again.")
    mark, out_of = _number(line.mark), _number(line.out_of) if line.out_of else points
    if not 0 <= mark <= out_of or not out_of:
        raise CourseError(f"the mark {line.mark} is not from 0 to {out_of:g}.")
    return scaled(mark, out_of, points)


def _number(cell: str) -> float:
    """A mark is never in the thousands, so a comma in one is a decimal comma."""
    if not re.fullmatch(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)", text := cell.removeprefix("'")):
        raise CourseError(f"{cell!r} is not a number.")
    return float(text.replace(",", "."))


def _agreed(given: list[tuple[Line, float | None]], old: ByHand, is_free: bool) -> ByHand:
    """The one mark that the lines and the gradebook agree on, with all their comments."""
    marked = {score: line for line, score in given if score is not None}
    if len(marked) > 1:
        each = "; ".join(f"{line.where} gives {line.mark}" for line in marked.values())
        raise CourseError(f"One answer has different marks: {each}. Neither is entered.")
    score = next(iter(marked), old.score)
    if old.score not in (None, score) and not is_free:
        both = f"it gives {score:g}, and the gradebook has {old.score:g}"
        raise CourseError(f"{given[0][0].where}: {both}. --replace takes the sheet's.")
    # A comment that explained another mark goes with it.
    comment = old.comment or "" if old.score in (None, score) else ""
    for text in (line.comment.replace("\r\n", "\n") for line, _ in given):
        comment = comment if text in comment else f"{comment}\n{text}".strip()
    return replace(old, score=score, comment=comment or None)
