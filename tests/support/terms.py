"""A course and an instructor's commands, for tests that run under the stub engine."""

import itertools

from tests.support.commands import run
from tests.support.courses import configure, entries, grade, new_course, text_of
from tests.support.downloads import collected, folders, table, zipped
from tests.support.hard_submissions import FILE, LAB

# A late day costs 2.2 points. `collected` hands work in at 09:00 UTC on a day of January.
LATE = {"time_zone": "UTC", "late": {"percent_per_day": 10}}
DUE = {"due": "2026-01-02 12:00"}
COLUMNS = {"canvas": (1, -1), "moodle": (0, 2), "blackboard": (0, 1), "brightspace": (1, 2)}


class Term:
    def __init__(self, root):
        self.root, self.course = root, new_course(root / "course")
        self._numbers = itertools.count()

    def new_path(self):
        return self.root / f"input-{next(self._numbers)}"

    def set(self, lab=None, **settings):
        """Replace course.json. `lab` has the settings of lab 02."""
        configure(self.course.root, **{"labs": {"02": lab or {}}} | settings)

    def do(self, *args, **options):
        return run("compile-grader", *args, "--course", self.course.root, **options)

    def export(self, *options, roster=None, **more):
        return self.do("export", *options, *self._roster(roster), **more)

    def grade(self, files, *options, roster=None, **more):
        path = zipped(self.new_path().with_suffix(".zip"), files)
        return grade(path, self.course, *options, *self._roster(roster), **more)

    def download(self, upload, text, *options, late=False, **more):
        """From Canvas's user 1."""
        return self.grade({f"a{'_LATE' * late}_1_{upload}_{FILE}": text}, *options, **more)

    def email(self, text, student="a_1", *options, **more):
        (path := self.root / "emailed.ipynb").write_text(text)
        return grade(path, self.course, "--student", student, *options, **more)

    def folders(self, roster=None, **texts):
        return grade(folders(self.new_path(), **texts), self.course, *self._roster(roster))

    def collect(self, text, day, student="a", lab=LAB, stamp=None):
        folder = collected(self.new_path(), student, text, day, lab)
        if stamp:
            (folder / student / lab.name / "timestamp.txt").write_text(stamp)
        return grade(folder, self.course)

    def upload(self, name, lab=LAB):
        return self.course.root / "upload" / lab.name / name

    def uploaded(self, lab=LAB, system="canvas"):
        """The marks by id."""
        path, (who, mark) = self.upload(f"{system}.csv", lab), COLUMNS[system]
        rows = table(path)[2 if system == "canvas" else 1 :] if path.exists() else []
        return {row[who].removeprefix("Participant ").lstrip("#"): row[mark] for row in rows}

    def outcomes(self, lab=LAB):
        """By student: the total if it is final, or else the kinds of hold."""
        own = {who: each for (who, of), each in entries(self.course).items() if of == lab.name}
        return {who: each["held"] or each["total"] for who, each in own.items()}

    @property
    def outcome(self):
        """Of the only student."""
        (only,) = self.outcomes().values()
        return only

    @property
    def report(self):
        return text_of(self.course.root / "report.html")

    def _roster(self, text):
        if text is None:
            return []
        (path := self.new_path().with_suffix(".csv")).write_text(text, encoding="utf-8")
        return ["--roster", path]


def moodle(lab=LAB, **texts):
    """A download. Each keyword is a name and a number, as in `Ann_Lee_101`."""
    places = (key.rpartition("_") for key in texts)
    names = [f"{name.replace('_', ' ')}_{number}" for name, _, number in places]
    paths = (f"{name}_assignsubmission_file_/{lab.name}.ipynb" for name in names)
    return dict(zip(paths, texts.values(), strict=True))


def worksheet(*rows):
    """Each row has a number, a name and a login, and may have a time."""
    lines = [
        f'Participant {number},{name},{login}@example.org,"{"".join(time) or "-"}"'
        for number, name, login, *time in rows
    ]
    return "\n".join(["Identifier,Full name,Email address,Last modified (submission)", *lines])
