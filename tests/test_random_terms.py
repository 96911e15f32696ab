"""Play random terms on a course. After each step its upload equals that of a small model."""

import contextlib
import json
import os
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.commands import disk_that_fills, run
from tests.courses import SEED, entries, new_course, with_late_penalty
from tests.downloads import collected, table, zipped
from tests.hard_submissions import FILE, LAB
from tests.stub_engine import TRUNCATED, mark_by_hand, stub_engine, worth

pytestmark = pytest.mark.slow

STUDENTS = {"a_1": "1", "b_2": "2"}  # with their ids in Canvas
DUE_DAY = 2


@dataclass
class Attempt:
    work: int | str  # its points, or "untouched" or "damaged"
    system: str | None  # None for an email
    position: int | None  # an upload id, or a day
    number: int
    points: float = 0


@dataclass
class Student:
    """The model."""

    attempts: list[Attempt] = field(default_factory=list)
    received: int = 0
    picked: Attempt | None = None
    written: float | None = None
    extension: int = 0

    def hand_in(self, work, system, position, rate):
        same = [a for a in self.attempts if a.work == work]
        same = [a for a in same if system is None or (a.system, a.position) == (system, position)]
        if not same:
            self.received += 1
            self.attempts.append(new := Attempt(work, system, position, self.received))
            same = [new]
        self.run(latest(same), rate)

    def run(self, attempt, rate):
        attempt.points = attempt.work * rate if isinstance(attempt.work, int) else 0

    @property
    def counted(self):
        readable = [a for a in self.attempts if a.work != "damaged"]
        return self.picked or latest([a for a in readable if a.work != "untouched"] or readable)

    @property
    def mark(self):
        if (counted := self.counted) is None:
            return ""
        is_late = counted.system == "nbgrader" and counted.position > DUE_DAY + self.extension
        return "0" if is_late else f"{counted.points + (self.written or 0):g}"


def latest(attempts):
    def is_replaced(a):
        return any(b.system == a.system and b.position > a.position for b in attempts if b.system)

    return next((a for a in reversed(attempts) if not is_replaced(a)), None)


students = st.sampled_from(list(STUDENTS))
works = st.sampled_from([20, 10, 5, "untouched", "damaged"])
failures = st.none() | st.integers(0, 16) | st.integers(0, 60)


def text_of(work):
    return {"untouched": worth(None), "damaged": TRUNCATED}.get(work) or worth(work)


class Term(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack = contextlib.ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.course = with_late_penalty(new_course(self.root / "course"), DUE_DAY)
        self.stack.enter_context(stub_engine())
        rows = [f"{student},{number}" for student, number in STUDENTS.items()]
        (self.course.root / "roster.csv").write_text("\n".join(["Username,Canvas ID", *rows]))
        self.students, self.rate = {student: Student() for student in STUDENTS}, 1

    def teardown(self):
        self.stack.close()

    def expected(self):
        return {STUDENTS[name]: each.mark for name, each in self.students.items() if each.attempts}

    def uploaded(self):
        path = self.course.root / "upload" / LAB.name / "canvas.csv"
        return {row[1]: row[-1] for row in table(path)[2:]} if path.exists() else {}

    def command(self, *args, fail_after=None):
        """If a write fails, each mark is as it was or as it will be. Then the command is rerun."""
        line = "compile-grader", *args, "--course", self.course.root
        if fail_after is not None:
            before, after = self.uploaded(), self.expected()
            with disk_that_fills(fail_after):
                done = run(*line, status=None)
            if done.returncode == 0:
                return
            assert done.returncode == 2 and "error: " in done.stderr
            for number in STUDENTS.values():
                assert self.uploaded().get(number) in (before.get(number), after.get(number))
            run("compile-grader", "export", "--course", self.course.root)
            for number, mark in before.items():
                assert mark == "" or self.uploaded().get(number) != "" or after.get(number) == ""
            if args[0] == "forget" and self.uploaded() == after:
                return
        run(*line)

    def with_marks(self):
        return [name for name, student in self.students.items() if student.counted]

    @rule(
        uploads=st.dictionaries(students, st.tuples(st.integers(1, 4), works), min_size=1),
        force=st.booleans(),
        fail_after=failures,
    )
    def download(self, uploads, force, fail_after):
        files = {}
        for name, (upload, work) in uploads.items():
            self.students[name].hand_in(work, "canvas", upload, self.rate)
            files[f"{name}_{STUDENTS[name]}0{upload}_{FILE}"] = text_of(work)
        path = zipped(self.root / "download.zip", files)
        self.command("grade", path, *["--force"] * force, fail_after=fail_after)

    @rule(name=students, work=works, fail_after=failures)
    def email(self, name, work, fail_after):
        self.students[name].hand_in(work, None, None, self.rate)
        (path := self.root / FILE).write_text(text_of(work))
        self.command("grade", path, "--student", name, fail_after=fail_after)

    @rule(name=students, day=st.integers(1, 4), work=works, fail_after=failures)
    def collect(self, name, day, work, fail_after):
        self.students[name].hand_in(work, "nbgrader", day, self.rate)
        shutil.rmtree(folder := self.root / "collected", ignore_errors=True)
        self.command("grade", collected(folder, name, text_of(work), day), fail_after=fail_after)

    @precondition(with_marks)
    @rule(data=st.data(), score=st.sampled_from([0, 1.5, 2]), fail_after=failures)
    def mark(self, data, score, fail_after):
        name = data.draw(st.sampled_from(self.with_marks()))
        self.students[name].written = score
        mark_by_hand(self.course, name, score)
        self.command("export", fail_after=fail_after)

    @precondition(with_marks)
    @rule(data=st.data(), days=st.integers(0, 2), fail_after=failures)
    def extend(self, data, days, fail_after):
        name = data.draw(st.sampled_from(self.with_marks()))
        self.students[name].extension = days
        with self.course.gradebook() as gradebook:
            gradebook.grant_extension(LAB.name, name, days=days)
        self.command("export", fail_after=fail_after)

    @precondition(with_marks)
    @rule(regrade=st.booleans(), fail_after=failures)
    def change_the_cases(self, regrade, fail_after):
        self.rate = 1.5 - self.rate
        seed = SEED if self.rate == 1 else SEED + 1
        (self.course.root / "course.json").write_text(json.dumps({"format": 1, "seed": seed}))
        for name in self.with_marks() if regrade else []:
            self.students[name].run(self.students[name].counted, self.rate)
        self.command("regrade" if regrade else "export", fail_after=fail_after)

    @precondition(with_marks)
    @rule(data=st.data(), fail_after=failures)
    def pick(self, data, fail_after):
        student = self.students[name := data.draw(st.sampled_from(self.with_marks()))]
        readable = [attempt for attempt in student.attempts if attempt.work != "damaged"]
        student.picked = data.draw(st.sampled_from([*readable, None]))
        number = student.picked.number if student.picked else "latest"
        self.command("pick", name, "--lab", 2, "--attempt", number, fail_after=fail_after)

    @precondition(with_marks)
    @rule(data=st.data(), fail_after=failures)
    def forget(self, data, fail_after):
        student = self.students[name := data.draw(st.sampled_from(self.with_marks()))]
        student.attempts, student.picked = [], None
        self.command("forget", name, fail_after=fail_after)

    @precondition(with_marks)
    @rule(junk=st.booleans(), fail_after=failures)
    def lose_the_gradebook(self, junk, fail_after):
        path = self.course.root / "gradebook.db"
        path.write_text("junk" * 99) if junk else path.unlink()
        self.command("export", fail_after=fail_after)

    @invariant()
    def the_upload_and_the_table_are_the_models(self):
        assert self.uploaded() == self.expected()
        if self.expected():
            totals = {
                STUDENTS[who]: each["total"] for (who, _), each in entries(self.course).items()
            }
            assert {n: "" if t is None else f"{t:g}" for n, t in totals.items()} == self.expected()


TestTerm = Term.TestCase
TestTerm.settings = settings(
    max_examples=int(os.getenv("TERMS", "12")),
    stateful_step_count=20,
    derandomize=True,
    database=None,
    phases=[Phase.generate],  # shrinking a term takes minutes
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
