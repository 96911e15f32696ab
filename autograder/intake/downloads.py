"""Turn whatever was handed to `grade` into hand-ins: what one student sent at one time."""

import contextlib
import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from nbgrader.utils import parse_utc

from autograder.intake.archives import unpack, unused
from autograder.intake.lms_names import has_lms_name, read_names
from autograder.intake.submissions import (
    HandIn,
    for_another_lab,
    keep_helpers,
    student_id,
    submissions_in,
)
from autograder.results import Origin, Submission, System
from course_utils.errors import CourseError
from course_utils.files import decode
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import as_sentences
from course_utils.notebook.reading import (
    HIDDEN_PREFIXES,
    find_notebooks,
    holds_notebooks,
    read_notebook,
)

# nbgrader's exchange leaves these beside what it collects, and needs them beside the feedback.
TIMESTAMP, SECRET = "timestamp.txt", "submission_secret.txt"

Known = Mapping[tuple[System, str], str]  # the course's students, by the keys of `identities`


@dataclass
class Staged:
    hand_ins: list[HandIn]
    is_download: bool = False  # and so of one assignment
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Context:
    """What reading a download needs to know of the course."""

    root: Path | None = None  # it may lie among the students' folders, and is no student
    known: Known = field(default_factory=dict)
    listed: Collection[str] = ()  # the ids on the roster

    @property
    def ids(self) -> set[str]:
        return {*self.listed, *(user for _, user in self.known)}


def stage(given: Path, scratch: Path, course: Context, student: str | None = None) -> Staged:
    """Students' folders are used where they lie. Anything else is copied to `scratch`.

    `student` says whose a single notebook is.
    """
    if not given.exists():
        raise CourseError(f"{given} does not exist.")
    if course.root and given.resolve() == course.root.resolve():
        raise CourseError(f"{given} cannot be both the submissions and the course.")
    is_zip = given.is_file() and given.suffix.lower() == ".zip" and student is None
    if given.is_file() and not is_zip:
        return _one_notebook(given, scratch, course, student)
    if student is not None:
        raise CourseError("--student is for a single notebook.")
    if is_zip:
        unpack(given, scratch / "unpacked" / given.stem)
    folder = _without_wrappers(scratch / "unpacked" / given.stem if is_zip else given, is_zip)
    around_course = [course.root.resolve(), *course.root.resolve().parents] if course.root else []
    entries = [path for path in _entries(folder) if path.resolve() not in around_course]
    named = list(filter(has_lms_name, entries))
    # Beside students' folders, a name such as notes_2026_10_15.txt only looks like one of Canvas's.
    if sum(bool(find_notebooks(path)) for path in entries if path not in named) >= len(named):
        return _students_folders(entries, given)
    origins = read_names(entries, course.ids)
    if not any(map(holds_notebooks, origins)):
        raise CourseError(f"{given} is a download in which nobody handed in a notebook.")
    # Brightspace adds an index.html of its own.
    others = [path.name for path in entries if path not in origins and path.name != "index.html"]
    warnings = [f"{name} has no name of the LMS's making, and was left out." for name in others]
    if guessed := sorted(
        {o.id for o in origins.values() if o.system is System.BLACKBOARD and not o.name}
    ):
        warnings.append(
            f"With no receipts, check that these are whole usernames: {', '.join(guessed)}."
        )
    return Staged(_by_student(origins, scratch, course.known), is_download=True, warnings=warnings)


def identities(origin: Origin) -> list[tuple[System, str]]:
    """By these a student is known again: after a change of name, or once anonymity is lifted."""
    if origin.system is System.MOODLE:  # its number is another student's in the next assignment
        return [(origin.system, origin.label)]
    upload = [(origin.system, f"upload {origin.upload} {origin.file}")] * bool(origin.upload)
    return [*upload, (origin.system, origin.id or origin.name)]


def collected(student: str, folder: Path) -> dict[Path, Origin]:
    """The origin of a lab's folder, if nbgrader collected it. A time that is junk is left empty."""
    if not (stamp := _text_of(folder / TIMESTAMP).strip()):
        return {}
    try:
        time = parse_utc(stamp).isoformat()
    except (ValueError, OverflowError):
        time = ""
    secret = _text_of(folder / SECRET)
    return {folder: Origin(System.NBGRADER, student, time=time, receipt=secret, stamp=stamp)}


def submissions_of(staged: Staged, chosen: list[str]) -> list[Submission]:
    """Those of the chosen labs, or of any. This may add to `staged.warnings`."""
    groups = list(map(submissions_in, staged.hand_ins))
    if staged.is_download:
        return _of_the_assignment(groups, chosen, staged.warnings)
    return [each for group in groups for each in group if not chosen or each.lab in (*chosen, None)]


def _of_the_assignment(
    groups: list[list[Submission]], chosen: list[str], warnings: list[str]
) -> list[Submission]:
    """A download is of one assignment, so a stray notebook in it must change no other lab's mark.

    Its labs are those chosen, or else those that most students handed in.
    """
    counts = Counter(each.lab for group in groups for each in group if each.copies)
    usual = [lab for lab, count in counts.items() if lab and 2 * count > max(counts.values())]
    if not (labs := chosen or usual):
        return [each for group in groups for each in group]
    kept = [each for group in groups for each in group if each.lab in labs]
    # Nobody is marked as lacking a lab that few handed in: their mark for it came from elsewhere.
    if not (expected := [lab for lab in labs if lab in usual or not usual]):
        warnings.append(f"Most of the download is {' and '.join(usual)}, which --lab leaves out.")
        return kept
    for group in groups:
        others = [each for each in group if each.lab not in labs]
        if len(others) == len(group):
            kept += [for_another_lab(others, lab) for lab in expected]
        elif others:
            cause = as_sentences(for_another_lab(others, labs[0]).notes)
            warnings.append(f"{group[0].student} also handed in a file that was left out. {cause}")
    return kept


def _students_folders(entries: list[Path], given: Path) -> Staged:
    students: dict[str, list[Path]] = defaultdict(list)
    for path in filter(Path.is_dir, entries):
        students[student_id(path.name)].append(path)
    if not any(holds_notebooks(path) for paths in students.values() for path in paths):
        layouts = "Its names are no LMS's, and it has no <student>/<name>.ipynb."
        raise CourseError(f"{given} has no submissions. {layouts}")
    only, *others = (paths[0] for paths in students.values())
    if not others and _holds_a_class(only):
        inner = given / only.name
        raise CourseError(f"{inner} seems to hold a class, not one student. Grade that folder.")
    staged = Staged([])
    for student, folders in students.items():
        staged.hand_ins.append(hand_in := HandIn(student, folders))
        # Anywhere but in a lab's own folder, a student wrote the timestamp.
        for folder in (inner for top in folders for inner in top.iterdir()):
            if folder.name in all_labs():
                hand_in.origins |= collected(student, folder)
    strays = [path.name for path in entries if path.suffix == ".ipynb"]
    staged.warnings += [f"{name} is in no student's folder, and was left out." for name in strays]
    return staged


def _one_notebook(path: Path, scratch: Path, course: Context, student: str | None) -> Staged:
    if not holds_notebooks(path):
        raise CourseError(f"{path} is not a folder, a .zip file or a notebook.")
    warnings = []
    if student is None and has_lms_name(path):
        origin = read_names([path], course.ids)[path]
        whose = f"{origin.system.title()}'s {origin.label}"
        warnings.append(f"By its name, the file is {whose}. --student names another.")
        return Staged(_by_student({path.resolve(): origin}, scratch, course.known), True, warnings)
    if student is None:
        student = path.name.partition(".")[0]
        warnings.append(f"The student is recorded as {student}. --student names another.")
    if not student.strip() or student.startswith(HIDDEN_PREFIXES) or Path(student).name != student:
        raise CourseError(f"{student!r} cannot be a student's id, which is also a folder's name.")
    (folder := scratch / "one").mkdir(parents=True)
    shutil.copyfile(path, folder / path.name)
    with contextlib.suppress(CourseError):  # it is read again, and refused with its cause
        keep_helpers(notebook := read_notebook(path), folder)
        warnings += [
            f"It imports {name}, which is taken from beside it." for name in notebook.helpers
        ]
    return Staged([HandIn(student_id(student), [folder])], warnings=warnings)


def _by_student(origins: dict[Path, Origin], scratch: Path, known: Known) -> list[HandIn]:
    """Copy each hand-in to a folder, with its files under the names that the student gave them."""
    students = dict(known)
    hand_ins: dict[tuple[str, str], HandIn] = {}
    for path, origin in sorted(origins.items(), key=lambda pair: pair[1].time):
        keys = identities(origin)
        student = next((students[k] for k in keys if k in students), student_id(origin.label))
        students[keys[-1]] = student
        new = HandIn(student, [scratch / f"hand-in {len(hand_ins)}"])
        hand_in = hand_ins.setdefault((student, origin.time), new)
        hand_in.folders[0].mkdir(parents=True, exist_ok=True)
        target = unused(hand_in.folders[0] / (origin.file.lstrip(".") or "files"))
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, target, symlinks=True)
        else:
            shutil.copyfile(path, target, follow_symlinks=False)
        hand_in.origins[target] = origin
    return list(hand_ins.values())


def _without_wrappers(folder: Path, is_zip: bool) -> Path:
    """Zipping or unpacking a download often puts it inside one more folder."""
    match _entries(folder):
        case [only] if only.is_dir() and not has_lms_name(only):
            is_a_download = any(map(has_lms_name, _entries(only)))
            is_a_class = is_zip and only.name in (folder.name, "submitted", "submissions")
            if is_a_download or is_a_class:
                return only
            inside = [p for p in _entries(only) if p.name not in all_labs() and find_notebooks(p)]
            if is_zip and len(inside) > 1:
                remedy = "Unpack it, and grade the folder that holds the students' folders."
                raise CourseError(f"{only.name} in the zip may be a student or a class. {remedy}")
    return folder


def _holds_a_class(folder: Path) -> bool:
    """Unpacking a download often leaves all the students one folder further down."""
    inside = {path.relative_to(folder).parts[0] for path in find_notebooks(folder)}
    people = [name for name in inside if (folder / name).is_dir() and name not in all_labs()]
    if len(people) < 3:
        return False
    return sum(bool(each.copies) for each in submissions_in(HandIn("", [folder]))) < len(people)


def _entries(folder: Path) -> list[Path]:
    found = folder.iterdir() if folder.is_dir() else []
    return sorted(path for path in found if not path.name.startswith(HIDDEN_PREFIXES))


def _text_of(path: Path) -> str:
    return decode(path.read_bytes()) if path.is_file() and not path.is_symlink() else ""
