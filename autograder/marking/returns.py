"""Read filled marking sheets, and put each mark that is beyond doubt into the journal."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from autograder.intake.tables import Table, plain_title, read_tables
from autograder.marking.sheets import COLUMNS, FOLDER, as_shown_by_tab, key_of
from autograder.results import scaled
from autograder.store.course import Course
from autograder.store.decisions import Commented, Decision, Marked, Way, about
from autograder.store.history import Attempt
from autograder.store.marks import Mark
from autograder.store.sync import synchronise
from autograder.store.tallies import Score
from course_utils.errors import CourseError
from course_utils.files import write_atomically

_NEEDED = {"key", "mark"}
_LOCK_FILES = ("~$", ".~lock.")  # what Excel and LibreOffice put beside a sheet that is open
_KEY = re.compile(r"k[0-9a-f]{11}", re.IGNORECASE)


@dataclass(frozen=True)
class Line:
    """A row of a sheet in which a marker has written something."""

    sheet: str  # its file's path
    where: str
    key: str
    mark: str
    out_of: str
    comment: str


@dataclass(frozen=True)
class Answer:
    """What a key stands for."""

    mark: Mark
    attempt: Attempt
    question: str

    @property
    def score(self) -> Score:
        return self.mark.questions[self.question]

    @property
    def still_counts(self) -> bool:
        own, counted = (
            each.written.get(self.question) for each in (self.attempt.result, self.mark.result)
        )
        return self.question in self.mark.questions and own == counted


@dataclass
class Outcome:
    entered: int = 0
    known: int = 0  # the course had these already
    problems: list[str] = field(default_factory=list)


def take_in_sheets(course: Course, paths: list[Path], replace_marks: bool) -> Outcome:
    """The course keeps a copy of each sheet, so even a mark that is not entered is not lost."""
    paths, outcome = [path for path in paths if not path.name.startswith(_LOCK_FILES)], Outcome()
    lines = [line for path in paths for line in _lines_of(path, outcome.problems)]
    by_answer, decisions = defaultdict(list), []
    with course.writing:
        for path in paths:
            digest = hashlib.sha256(path.read_bytes()).hexdigest()[:8]
            write_atomically(course.root / FOLDER / "returned" / f"{digest}-{path.name}", path)
        record, marks = synchronise(course)
        answers = _answers(marks)
        for line in lines:
            try:
                answer = _answer_of(line, answers)
                score = _score(line, answer.score.max_score)
                by_answer[answer.mark.work, answer.question].append((answer, line, score))
            except CourseError as problem:
                outcome.problems.append(f"{line.where}: {problem}")
        for given in by_answer.values():
            try:
                new = _decisions(
                    given[0][0], [(line, score) for _, line, score in given], replace_marks
                )
            except CourseError as problem:
                outcome.problems.append(str(problem))
                continue
            decisions += new
            outcome.entered, outcome.known = outcome.entered + bool(new), outcome.known + (not new)
        record.journal.add(decisions)
    return outcome


def _lines_of(path: Path, problems: list[str]) -> Iterator[Line]:
    """From every tab. A row that cannot be read for lack of a header goes into `problems`."""
    try:
        tables = read_tables(path, _NEEDED | {"outof", "comment"}, as_shown_by_tab)
    except CourseError as problem:
        raise CourseError(f"{path}: {problem}") from None
    if missing := min((_NEEDED - set(table.header) for table in tables), key=len):
        raise CourseError(f"{path} is not a marking sheet: it has no column named {min(missing)}.")
    for table in tables:
        tab = f", tab {table.tab}" * (len(tables) > 1)
        if has_header := _NEEDED.issubset(table.header):
            _expect_our_columns(path, table)
        for number, row in table.rows:
            where = f"{path.name}{tab}, row {number}"
            if has_header and (line := _line(str(path.resolve()), where, table, row)):
                yield line
            elif not has_header and any(_KEY.fullmatch(cell.strip()) for cell in row):
                problems.append(f"{where}: its tab has no header. Copy that row there too.")


def _expect_our_columns(path: Path, table: Table) -> None:
    ours = {plain_title(title): title for title in COLUMNS}
    theirs = [title for title in table.titles if plain_title(title) not in (*ours, "")]
    if theirs and (lost := [ours[c] for c in ("outof", "comment") if c not in table.header]):
        raise CourseError(f"{path} has no column named {lost[0]}. Is that now {theirs[0]!r}?")


def _line(sheet: str, where: str, table: Table, row: list[str]) -> Line | None:
    cells = defaultdict(str, zip(table.header, map(str.strip, row), strict=False))
    if any(cell.strip() for cell in row[len(table.header) :]):
        raise CourseError(f"{where} has more cells than the header. Is a comma not in quotes?")
    key, comment = cells["key"].casefold(), cells["comment"].replace("\r\n", "\n")
    is_filled = (cells["mark"] or comment) and key != "key"
    return Line(sheet, where, key, cells["mark"], cells["outof"], comment) if is_filled else None


def _answers(marks: list[Mark]) -> dict[str, Answer]:
    """By key: the answers of every attempt, since a sheet may be older than the latest."""
    return {
        key_of(attempt, question): Answer(mark, attempt, question)
        for mark in marks
        for attempt in mark.work.numbers
        for question in attempt.result.written
    }


def _answer_of(line: Line, answers: dict[str, Answer]) -> Answer:
    if (answer := answers.get(line.key)) is None:
        raise CourseError(f"no answer in this course has the key {line.key!r}.")
    if not answer.still_counts:
        raise CourseError("that answer no longer counts. Write a new sheet for the one that does.")
    return answer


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


def _decisions(
    answer: Answer, given: list[tuple[Line, float | None]], replace_marks: bool
) -> list[Decision]:
    """The one mark that the lines agree on, and their comments, as far as they are new."""
    assert answer.mark.counted
    old, new = answer.score, list[Decision]()
    whose, task = about(answer.mark.counted), answer.question
    marked = {score: line for line, score in given if score is not None}
    if len(marked) > 1:
        each = "; ".join(f"{line.where} gives {line.mark}" for line in marked.values())
        raise CourseError(f"One answer has different marks: {each}. Neither is entered.")
    for score, line in ((score, line) for score, line in marked.items() if score != old.by_hand):
        if old.by_hand is not None and not replace_marks:
            both = f"it gives {score:g}, and the gradebook has {old.by_hand:g}"
            raise CourseError(f"{line.where}: {both}. --replace takes the sheet's.")
        new.append(
            Marked(
                way=Way.SHEET,
                task=task,
                answer=old.answer,
                replaces=[each.id for each in old.marks],
                score=score,
                extra_credit=old.extra_credit or None,
                out_of=old.max_score,
                **whose,
            )
        )
    said = reversed(answer.mark.work.decisions(Commented))
    parts = {
        each.sheet: each.part for each in said if (each.task, each.answer) == (task, old.answer)
    }
    # A comment on an answer that has been replaced goes when this one is marked.
    is_stale = all(each.answer not in (old.answer, "") for each in old.comments)
    shown, ids = old.comment, [each.id for each in old.comments]
    text = "" if is_stale else shown
    for line, _ in given:
        if (text := _with_comment(text, line, parts)) != shown:
            comment = Commented(
                way=Way.SHEET,
                task=task,
                answer=old.answer,
                replaces=ids,
                text=text,
                sheet=line.sheet,
                part=line.comment,
                **whose,
            )
            new.append(comment)
            shown, ids, parts[line.sheet] = text, [comment.id], line.comment
    return new


def _with_comment(text: str, line: Line, parts: dict[str, str]) -> str:
    """Each sheet has its own part of the text. A part that is edited or extended is replaced."""
    whole, own = f"\n{text}\n", line.comment
    if not own or own == parts.get(line.sheet) or f"\n{own}\n" in whole:
        return text
    if line.sheet not in parts and any(_extends(part, own) for part in parts.values()):
        return text  # an older copy of a sheet that has been extended since
    extended = [each for each in (text, *parts.values(), *text.splitlines()) if _extends(own, each)]
    for part in filter(None, [parts.get(line.sheet), *extended]):
        if f"\n{part}\n" in whole:
            return whole.replace(f"\n{part}\n", f"\n{own}\n", 1).strip()
    return f"{text}\n{own}".strip()


def _extends(text: str, start: str) -> bool:
    """By whole words: "Not bad" does not extend "No"."""
    return re.match(rf"{re.escape(start)}(?!(?<=\w)\w)", text) is not None
