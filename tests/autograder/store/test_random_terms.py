"""Play seeded random terms against a model that knows what really happened.

The course sees only what downloads and people tell it. After each step, every mark that it uploads
is the model's, and every other is held. Following the holds' steps then releases them all.
"""

import os
import random
from dataclasses import dataclass

import pytest

from autograder.store.course import open_course
from autograder.store.deciding import mark_of
from autograder.store.sync import synchronise
from course_utils.harness.catalogue import lab_named
from tests.support.commands import disk_that_fills
from tests.support.courses import entries
from tests.support.downloads import collected, zipped
from tests.support.stub_engine import TRUNCATED, mark_by_hand, worth

pytestmark = pytest.mark.slow

CANVAS_IDS = {"ann": "1", "bob": "2", "cyd": "3"}
ALONE, IN_TEAMS = LABS = lab_named("02"), lab_named("03")
DUE_DAYS = {ALONE.name: 2, IN_TEAMS.name: 4}  # of January, at noon. Work comes in the morning
STEPS = 30


@dataclass(frozen=True)
class HandIn:
    number: int  # in the order of time
    student: str
    lab: str
    day: int
    through: str
    points: int | None  # None if the file is damaged
    written: str

    @property
    def time(self):
        return f"2026-01-0{self.day} 09:{self.number:02}"

    @property
    def text(self):
        """An email always differs from other files. Two uploads may be the same."""
        own = f"{self.points} # {self.number if self.through == 'email' else ''}"
        if self.points is None:
            return f"{TRUNCATED}{self.number}".replace(
                "match_silu", min(lab_named(self.lab).exercises)
            )
        return worth(own, self.written, lab_named(self.lab))


class Model:
    """The rules of the manual, on the true times of all that the course has been given."""

    def __init__(self):
        self.given, self.scores, self.picked = [], {}, {}
        self.teams, self.counts, self.free_days = dict.fromkeys(CANVAS_IDS, ""), "latest", 0
        self.extensions, self.overrides = ({lab: {} for lab in DUE_DAYS} for _ in range(2))

    def party(self, student, lab):
        team = lab == IN_TEAMS.name and self.teams[student]
        return tuple(s for s in CANVAS_IDS if s == student or (team and self.teams[s] == team))

    def work(self, party, lab):
        return [each for each in self.given if each.student in party and each.lab == lab]

    def marks(self):
        """By student and lab, each with the hand-in that counts. With no mark it is NaN."""
        found, left = {}, dict.fromkeys(CANVAS_IDS, self.free_days)
        for lab in DUE_DAYS:
            for party in {self.party(student, lab) for student in CANVAS_IDS}:
                counted = self.picked.get((party, lab)) or self.by_the_rule(party, lab, left)
                for student in party:
                    if student in self.overrides[lab]:
                        found[student, lab] = self.overrides[lab][student], counted
                    elif counted:
                        total, free = self.worth(counted, party, left[student])
                        found[student, lab] = total, counted
                        left[student] -= free
        return found

    def by_the_rule(self, party, lab, left):
        def merit(each):
            total, free = self.worth(
                each, party, min(left[student] for student in party), unmarked=2
            )
            return (total, -free, each.number) if self.counts == "best" else each.number

        return max((each for each in self.work(party, lab) if each.points), key=merit, default=None)

    def worth(self, hand_in, party, free_days, unmarked=float("nan")):
        lab = hand_in.lab
        day = min(each.day for each in self.work(party, lab) if each.text == hand_in.text)
        extension = max(self.extensions[lab].get(student, 0) for student in party)
        late = max(day - DUE_DAYS[lab] - extension, 0)
        written = self.scores.get((party, lab, hand_in.written), unmarked if hand_in.written else 0)
        free = min(late, free_days)
        return round(hand_in.points + written - 2.2 * (late - free), 2), free


class Play:
    def __init__(self, term, seed):
        self.term, self.chance, self.model = term, random.Random(seed), Model()
        self.handed_in, self.roster, self.backup = {lab: {} for lab in DUE_DAYS}, {}, None
        days = sorted(self.chance.randint(1, 7) for _ in range(18))
        self.hand_ins = [self.draw(number, day) for number, day in enumerate(days)]
        self.model.counts = self.chance.choice(["latest", "latest", "best"])
        self.model.free_days = self.chance.choice([0, 2])
        self.new_roster()

    def draw(self, number, day):
        choices = CANVAS_IDS, DUE_DAYS, ["canvas", "canvas", "nbgrader", "email"]
        student, lab, through = (self.chance.choice(list(each)) for each in choices)
        points = self.chance.choice([20, 20, 20, 15, 15, None])
        return HandIn(
            number, student, lab, day, through, points, self.chance.choice(["", "One.", "Two."])
        )

    def command(self, *args):
        """A write may fail. Then no wrong mark has gone up, and the command is run again."""
        model, before = self.model, self.uploaded()
        labs = {
            lab: {
                "due": f"2026-01-0{day} 12:00",
                "extensions": model.extensions[lab],
                "overrides": model.overrides[lab],
                "handed_in": self.handed_in[lab],
                "teams": "Team" if lab == IN_TEAMS.name else None,
            }
            for lab, day in DUE_DAYS.items()
        }
        late = {"percent_per_day": 10, "free_days": model.free_days}
        self.term.set(time_zone="UTC", late=late, counts=model.counts, labs=labs)
        if args[0] in ("grade", "export", "pick") and self.chance.random() < 0.2:
            with disk_that_fills(self.chance.randint(0, 25)):
                assert self.term.do(*args, status=None).returncode in (0, 2)
            truth = model.marks()
            for place, mark in self.uploaded().items():
                assert mark == before.get(place) or mark == truth[place][0]
        self.term.do(*args)

    def uploaded(self):
        by_id = {lab.name: self.term.uploaded(lab) for lab in LABS}
        return {
            (student, lab): float(by_id[lab][number])
            for student, number in CANVAS_IDS.items()
            for lab in by_id
            if number in by_id[lab]
        }

    def held(self):
        own = entries(self.term.course).items()
        return {
            (who.partition("_")[0], lab): each["held"] for (who, lab), each in own if each["held"]
        }

    def check(self):
        truth, uploaded = self.model.marks(), self.uploaded()
        assert uploaded == {place: truth[place][0] for place in uploaded}
        assert truth.keys() - uploaded.keys() <= self.held().keys()
        assert not uploaded.keys() & self.held().keys()

    # The steps

    def grade(self):
        """Downloads come in any order, and any of them may come again."""
        each, path = self.chance.choice(self.hand_ins), self.term.new_path()
        if each not in self.model.given:
            self.model.given.append(each)
        if each.through == "canvas":
            late, user = "_LATE" * (each.day > DUE_DAYS[each.lab]), CANVAS_IDS[each.student]
            name = f"{each.student}{late}_{user}_{100 + each.number}_{each.number}n.ipynb"
            self.command(
                "grade", zipped(path.with_suffix(".zip"), {name: each.text}), "--lab", each.lab
            )
        elif each.through == "nbgrader":
            own = (
                collected(path, each.student, each.text, each.day, lab_named(each.lab))
                / each.student
                / each.lab
            )
            next(own.glob("*.ipynb")).rename(own / f"{each.number}n.ipynb")
            (own / "timestamp.txt").write_text(f"{each.time}:00 UTC")
            self.command("grade", path)
        else:
            (file := self.term.root / f"{each.number}n.ipynb").write_text(each.text)
            time = ["--handed-in", each.time] * self.chance.randint(0, 1)
            self.command("grade", file, "--student", each.student, *time)

    def new_roster(self):
        """It may lack the Canvas ids, or have a namesake. It has no say on a lab that has work."""
        teams = {student: self.chance.choice(["X", "X", "Y"]) for student in CANVAS_IDS}
        if not self.model.work(CANVAS_IDS, IN_TEAMS.name):
            self.model.teams = teams
        has_ids = not self.roster or self.chance.random() < 0.5
        rows = [f"{s.title()} Doe,{s},{n * has_ids},{teams[s]}" for s, n in CANVAS_IDS.items()]
        rows += ["Ann Doe,zed,9,"] * self.chance.randint(0, 1)
        self.roster, path = teams, self.term.new_path()
        path.write_text("\n".join(["Name,Username,Canvas ID,Team", *rows]))
        self.command("export", "--roster", path)

    def change_a_setting(self):
        model, choice = self.model, self.chance.choice
        student, lab = choice(list(CANVAS_IDS)), choice(list(DUE_DAYS))
        own, value = choice([(model.extensions, 1), (model.extensions, 2), (model.overrides, 7)])
        if own[lab].pop(student, None) is None:
            own[lab][student] = value
        if self.chance.random() < 0.3:
            model.counts, model.free_days = choice(["latest", "best"]), choice([0, 1, 2])
        self.command("export")

    def mark(self, place=None):
        """As a marker does: the answer that formgrader shows."""
        student, lab = place or (
            self.chance.choice(list(CANVAS_IDS)),
            self.chance.choice(list(DUE_DAYS)),
        )
        if (student, lab) not in self.model.marks() or not (shown := self.shown(student, lab)):
            return
        text = self.term.course.notebook("autograded", lab, shown.student).read_text()
        answer = next((each for each in ("One.", "Two.") if f"<p>{each}" in text), "")
        score = self.chance.choice([0, 0.5, 2]) if answer else 0
        self.model.scores[self.model.party(student, lab), lab, answer] = score
        mark_by_hand(self.term.course, shown.student, score, lab=lab_named(lab))
        self.command("export")

    def lose_or_restore_the_gradebook(self):
        path = self.term.course.root / "gradebook.db"
        now = path.read_bytes()
        path.write_bytes(self.backup or b"junk" * 99)
        self.backup = self.chance.choice([now, now, self.backup, None])
        self.command("export")

    def release_one(self):
        """Take the step that a hold names, truthfully. Return whether there was any to take."""
        held, model = self.held(), self.model
        steps = [
            (place, kind)
            for place, kinds in held.items()
            for kind in kinds
            if kind != "free_days_unknown"
        ]
        if not steps:
            return False
        (student, lab), kind = self.chance.choice(steps)
        party = model.party(student, lab)
        if kind in ("unmarked", "changed_after_marking"):
            self.mark((student, lab))
        elif kind == "not_graded":
            model.overrides[lab][student] = 3
            self.command("export")
        elif kind == "time_unknown":
            work = self.work(student, lab)
            untimed = self.hand_in_of(work.first_untimed(self.shown(student, lab)))
            self.handed_in[lab][student] = untimed.time
            self.command("export")
        elif kind in ("unsure_order", "team_has_several", "later_attempt"):
            right = max((h for h in model.work(party, lab) if h.points), key=lambda h: h.number)
            numbers = self.work(student, lab).numbers
            model.picked[party, lab] = right
            (number,) = (n for attempt, n in numbers.items() if self.hand_in_of(attempt) == right)
            self.command("pick", student, "--lab", lab, "--attempt", number)
        else:
            assert kind in ("after_override", "team_changed")
            self.command("accept", student, "--lab", lab, "--kind", kind)
        return True

    # What an instructor would look up on the pages

    def work(self, student, lab):
        return self.looked_up(student, lab).work

    def shown(self, student, lab):
        mark = self.looked_up(student, lab)
        return mark.tally and mark.counted

    def looked_up(self, student, lab):
        return mark_of(student, lab, synchronise(open_course(self.term.course.root))[1])

    def hand_in_of(self, attempt):
        return self.hand_ins[int(attempt.files[0].name.partition("n")[0])]


@pytest.mark.parametrize("seed", range(int(os.getenv("TERMS", "8"))))
def test_each_uploaded_mark_is_right_and_each_other_is_held(term, seed):
    play = Play(term, seed)
    steps = {play.grade: 8, play.release_one: 5, play.mark: 2, play.change_a_setting: 2}
    steps |= {play.new_roster: 1, play.lose_or_restore_the_gradebook: 2}
    for step in play.chance.choices(list(steps), list(steps.values()), k=STEPS):
        step()
        play.check()
    for _ in range(STEPS):
        if play.release_one():
            play.check()
    assert play.uploaded() == {place: mark for place, (mark, _) in play.model.marks().items()}
