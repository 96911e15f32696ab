"""Turn whatever was handed to `grade` into a folder for each student.

Canvas and Moodle say whose work a file is in its name.
"""

import re
import shutil
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from autograder.intake.archives import unpack, unused
from autograder.intake.submissions import of_another_lab, student_id
from autograder.results import Intake, Origin, not_graded
from course_utils.errors import CourseError
from course_utils.harness.labs import all_labs
from course_utils.notebook.reading import HIDDEN_PREFIXES, find_notebooks

_NUMBER = r"[1-9]\d*"
_PATTERNS = [
    # Anonymous grading hides the user's id. This comes first, as its own id may be all digits.
    ("canvas", rf"(?P<late>LATE_)?(?P<name>anon_[^\W_]+)_(?P<upload>{_NUMBER})_(?P<file>.+)"),
    (
        "moodle",
        rf"(?P<name>[^_]*)_(?P<id>{_NUMBER})_assignsubmission_[a-z]+(?:_(?P<file>.*))?",
    ),
    (
        "canvas",
        rf"(?P<name>[^\s.,]*?)(?P<late>_LATE|_late)?_(?P<id>{_NUMBER})_"
        rf"(?:(?P<upload>{_NUMBER})_|(?=(?:text|link)\.html$))(?P<file>.+)",
    ),
]

Known = dict[tuple[str, str], str]  # the course's students, by an LMS and their id in it


def origin_of(name: str, is_folder: bool = False) -> Origin | None:
    """None for a name of neither kind. Only Moodle makes folders."""
    for system, pattern in _PATTERNS:
        if (match := re.fullmatch(pattern, name)) and (system == "moodle" or not is_folder):
            parts = match.groupdict(default="")
            return Origin(system, late=bool(parts.pop("late", "")), **parts)
    return None


@dataclass
class Staged:
    """`origins` has, for each student from an LMS, where each of their files came from."""

    folder: Path
    origins: dict[str, dict[Path, Origin]] = field(default_factory=lambda: defaultdict(dict))
    warnings: list[str] = field(default_factory=list)

    def origin(self, student: str, file: Path | None = None) -> Origin | None:
        own = self.origins.get(student, {})
        return own[file] if file in own else next(iter(own.values()), None)


def stage(given: Path, scratch: Path, known: Known, student: str | None) -> Staged:
    """A folder in the plain layout is used where it lies. Anything else is copied to `scratch`.

    `student` says whose a single notebook is.
    """
    if not given.exists():
        raise CourseError(f"{given} does not exist.")
    is_zip = given.is_file() and given.suffix.lower() == ".zip"
    if given.is_file() and not is_zip:
        return _one_notebook(given, Staged(scratch / "class"), known, student)
    if student is not None:
        raise CourseError("--student is for a single notebook.")
    if is_zip:
        unpack(given, scratch / given.stem)
    folder = _without_wrappers(scratch / given.stem if is_zip else given, is_zip)
    named = {path: origin_of(path.name, path.is_dir()) for path in _entries(folder)}
    # Beside students' folders, a name such as notes_2026_10_15.txt only looks like one of Canvas's.
    plain = [path for path, origin in named.items() if not origin and find_notebooks(path)]
    if len(plain) >= sum(map(bool, named.values())):
        return Staged(folder)
    staged = Staged(scratch / f"{given.stem}, by student")
    for path, origin in named.items():
        if origin is not None:
            _add(staged, path, origin, known)
        else:
            staged.warnings.append(f"{path.name} has no Canvas or Moodle name, and was left out.")
    if not find_notebooks(staged.folder):
        raise CourseError(f"{given} is a download in which nobody handed in a notebook.")
    return staged


def keep_to_the_assignment(intake: Intake, chosen: list[str]) -> list[str]:
    """A download is of one assignment, so a stray notebook in it must change no other lab's mark.

    Its labs are those chosen, or else those that most students handed in. Return warnings.
    """
    counts = Counter(each.lab.name for each in intake.accepted)
    if not counts:
        return []
    usual = [lab for lab, count in counts.items() if 2 * count > max(counts.values())]
    labs = chosen or usual
    others = [each for each in intake.accepted if each.lab.name not in labs]
    misplaced = [result for result in intake.refused if result.lab not in labs]
    intake.accepted = [each for each in intake.accepted if each.lab.name in labs]
    intake.refused = [result for result in intake.refused if result.lab in labs]
    # Nobody is marked as lacking a lab that few handed in: their mark for it came from elsewhere.
    if not (expected := [lab for lab in labs if lab in usual]):
        return [f"Most of the download is {' and '.join(usual)}, which --lab leaves out."]

    placed = {each.student for each in intake.accepted} | {r.student for r in intake.refused}
    causes = [(each.student, of_another_lab(each)) for each in others]
    causes += [(result.student, note) for result in misplaced for note in result.notes]
    for student in dict.fromkeys(student for student, _ in causes if student not in placed):
        own = [cause for who, cause in causes if who == student]
        intake.refused += [not_graded(student, lab, own) for lab in expected]
    warning = "{} also handed in a file that was left out. {}"
    return [warning.format(student, cause) for student, cause in causes if student in placed]


def _one_notebook(path: Path, staged: Staged, known: Known, student: str | None) -> Staged:
    if ".ipynb" not in path.name.lower():
        raise CourseError(f"{path} is not a folder, a .zip file or a notebook.")
    if student is None and (origin := origin_of(path.name)):
        _add(staged, path.resolve(), origin, known)
        whose = f"{origin.system.title()}'s {origin.label}"
        staged.warnings.append(f"By its name, the file is {whose}. --student names another.")
        return staged
    if student is None:
        student = path.name.partition(".")[0]
        staged.warnings.append(f"The student is recorded as {student}. --student names another.")
    if not student.strip() or student.startswith(HIDDEN_PREFIXES) or Path(student).name != student:
        raise CourseError(f"{student!r} cannot be a student's id, which is also a folder's name.")
    (staged.folder / student).mkdir(parents=True)
    shutil.copyfile(path, staged.folder / student / path.name)
    return staged


def _add(staged: Staged, path: Path, origin: Origin, known: Known) -> None:
    # A student who changes their name stays the same student here.
    student = known.setdefault((origin.system, origin.id or origin.name), student_id(origin.label))
    (folder := staged.folder / student).mkdir(parents=True, exist_ok=True)
    target = unused(folder / (origin.file.lstrip(".") or "files"))
    if path.is_dir() and not path.is_symlink():
        shutil.copytree(path, target, symlinks=True)
    else:
        shutil.copyfile(path, target, follow_symlinks=False)
    staged.origins[student][target] = origin


def _without_wrappers(folder: Path, is_zip: bool) -> Path:
    """Zipping or unpacking a download often puts it inside one more folder."""
    match _entries(folder):
        case [only] if only.is_dir() and not origin_of(only.name, is_folder=True):
            is_a_download = any(origin_of(path.name, path.is_dir()) for path in _entries(only))
            is_a_class = is_zip and only.name in (folder.name, "submitted", "submissions")
            if is_a_download or is_a_class:
                return only
            inside = [p for p in _entries(only) if p.name not in all_labs() and find_notebooks(p)]
            if is_zip and len(inside) > 1:
                remedy = "Unpack it, and grade the folder that holds the students' folders."
                raise CourseError(f"{only.name} in the zip may be a student or a class. {remedy}")
    return folder


def _entries(folder: Path) -> list[Path]:
    found = folder.iterdir() if folder.is_dir() else []
    return sorted(path for path in found if not path.name.startswith(HIDDEN_PREFIXES))
