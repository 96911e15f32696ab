"""Tell from the names in a download which LMS made it, and whose each file is.

Canvas's follow `content_zipper.rb` in instructure/canvas-lms, and Moodle's `downloader.php` in
`mod/assign`. Blackboard's and Brightspace's are those that public tools read, such as
kwurst/bb-file-cleanup. For those two we assume that a group's name stands where a student's would.
"""

import math
import os
import re
import statistics
from collections.abc import Collection
from pathlib import Path

from autograder.intake.times import local_time
from autograder.results import Origin, System
from course_utils.errors import CourseError
from course_utils.files import decode
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.reading import holds_notebooks

_NUMBER = r"[1-9]\d*"
_BLACKBOARD_TIME = r"attempt_(\d{4}-\d\d-\d\d)-(\d\d)-(\d\d)-(\d\d)"
_NO_DASH = r"(?:(?! - ).)*"

# doejane_LATE_4104_9002_work.ipynb. A text entry has no upload id.
# Canvas takes a number out of the middle of a name, but not off its end.
_CANVAS = re.compile(
    rf"(?P<name>(?:(?!_\d+_)[^\s.,])*?(?:_\d+)??)(?P<late>_LATE|_late)?_(?P<id>{_NUMBER})_"
    rf"(?:(?P<upload>{_NUMBER})_|(?=(?:text|link)\.html$))(?!{_BLACKBOARD_TIME})(?P<file>.+)"
)
# anon_aB3xZ_9002_work.ipynb
_ANONYMOUS = re.compile(
    rf"(?P<late>LATE_)?(?P<name>anon_[^\W_]+)_(?P<upload>{_NUMBER})_(?P<file>.+)"
)
# Jane Doe_103_assignsubmission_file_work.ipynb, or a folder without the last part
_MOODLE = re.compile(
    rf"(?P<name>[^_]*)_(?P<id>{_NUMBER})_assignsubmission_[a-z]+(?:_(?P<file>.*))?"
)
# Lab 2_jdoe_attempt_2026-10-01-14-03-22_work.ipynb, and a receipt that ends in .txt after the time
_BLACKBOARD = re.compile(rf"(?P<head>.+?_.+?)_{_BLACKBOARD_TIME}(?:\.txt|_(?P<file>.+))")
# 4104-771 - Jane Doe - Oct 1, 2026 203 PM - work.ipynb, or a folder without the last part
_BRIGHTSPACE = re.compile(
    rf"(?P<receipt>(?P<id>\d+)-\d+ - (?P<name>.+?) - (?P<time>{_NO_DASH}\d{{4}}{_NO_DASH}))"
    r"(?: - (?P<file>.+))?"
)

Matches = dict[Path, re.Match[str]]


def has_lms_name(path: Path) -> bool:
    return any(_match(system, path) for system in System)


def read_names(paths: list[Path], ids: Collection[str] = ()) -> dict[Path, Origin]:
    """The origins of those that the one LMS named. `ids` are users that the course knows of."""
    found = {system: {p: m for p in paths if (m := _match(system, p))} for system in System}
    system = _the_one_that_fits({system: matches for system, matches in found.items() if matches})
    matches = found[system]
    if system is System.CANVAS:
        return _from_canvas(matches, ids)
    if system is System.BLACKBOARD:
        return _from_blackboard(matches, ids)
    if system is System.BRIGHTSPACE:
        return _from_brightspace(matches)
    return {
        path: Origin(system, m["name"], m["id"], file=m["file"] or "")
        for path, m in matches.items()
    }


def _match(system: System, path: Path) -> re.Match[str] | None:
    folders = {System.MOODLE: [_MOODLE], System.BRIGHTSPACE: [_BRIGHTSPACE]}
    files = folders | {System.CANVAS: [_ANONYMOUS, _CANVAS], System.BLACKBOARD: [_BLACKBOARD]}
    patterns = (folders if path.is_dir() else files).get(system, [])
    return next(filter(None, (pattern.fullmatch(path.name) for pattern in patterns)), None)


def _the_one_that_fits(found: dict[System, Matches]) -> System:
    """It must account for every notebook that any LMS could have named."""
    named = {path for matches in found.values() for path in matches}
    telling = set(filter(holds_notebooks, named)) or named
    fitting = [system for system, matches in found.items() if telling <= matches.keys()]
    if len(fitting) > 1 and System.CANVAS in fitting:
        uploads = [match["upload"] for match in found[System.CANVAS].values()]
        if len(set(uploads)) < len(uploads):  # Canvas gives each file an id of its own
            fitting.remove(System.CANVAS)
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        either = " or ".join(f"{system.title()}'s" for system in fitting)
        remedy = "Put each student's files in a folder of their own, or use --student."
        raise CourseError(f"Names such as {min(telling).name} could be {either}. {remedy}")
    examples = {
        system: min(telling & matches.keys(), default=None) for system, matches in found.items()
    }
    mixed = ", and ".join(f"{path.name} is {s.title()}'s" for s, path in examples.items() if path)
    raise CourseError(f"No one LMS made these names: {mixed}. Grade each download by itself.")


def _from_canvas(matches: Matches, ids: Collection[str]) -> dict[Path, Origin]:
    readings = {path: _canvas_readings(match, ids) for path, match in matches.items()}
    certain = [own[0] for own in readings.values() if len(own) == 1]
    doubtful = [own[0] for own in readings.values() if len(own) > 1]
    origins = {}
    for path, (as_student, *as_group) in readings.items():
        if not as_group:
            origins[path] = as_student
        elif any(other.name == as_student.name and other.id != as_student.id for other in doubtful):
            origins[path] = as_group[0]  # team_3, team_4 and so on
        else:
            origins[path] = _most_like(certain, as_student, as_group[0], path)
    return origins


def _canvas_readings(match: re.Match[str], ids: Collection[str]) -> list[Origin]:
    """In team_3_4104_9002_work, the 3 may end a group's name, or the 9002 begin a file's."""
    parts = match.groupdict(default="")
    first = Origin(System.CANVAS, late=bool(parts.pop("late")), **parts)
    upload, _, file = first.file.partition("_")
    has_third_number = bool(file and re.fullmatch(_NUMBER, upload))
    if first.late or not (first.id and first.upload and has_third_number):
        return [first]
    second = Origin(System.CANVAS, f"{first.name}_{first.id}", first.upload, False, upload, file)
    both = [first, second]
    if len(known := [reading for reading in both if reading.id in ids]) == 1:
        return known
    if len(of_a_lab := [r for r in both if r.file.startswith(tuple(all_labs()))]) == 1:
        return of_a_lab
    # A site has more files than users, so a smaller third number is the student's own.
    return both if int(second.upload) > int(second.id) else [first]


def _most_like(certain: list[Origin], as_student: Origin, as_group: Origin, path: Path) -> Origin:
    """The reading whose user id and upload id are both nearer to those of the rest of the class."""
    peers = [origin for origin in certain if origin.id and origin.upload]

    def nearer_in(number: str) -> Origin:
        usual = statistics.median(int(getattr(peer, number)) for peer in peers)
        return min(
            as_student, as_group, key=lambda r: abs(math.log(int(getattr(r, number)) / usual))
        )

    if peers and nearer_in("id") == nearer_in("upload"):
        return nearer_in("id")
    whose = f"user {as_student.id}, or user {as_group.id} of the group {as_group.name}"
    raise CourseError(f"{path.name} could be by {whose}. Pass Canvas's gradebook as --roster.")


def _from_blackboard(matches: Matches, ids: Collection[str]) -> dict[Path, Origin]:
    """The assignment's name and a username may both hold underscores. All share the first."""
    names = dict(filter(None, (_receipt(path) for path, m in matches.items() if not m["file"])))
    heads = sorted({match["head"] for match in matches.values()})
    shared = os.path.commonprefix(heads).rpartition("_")[0]  # noqa: RUF071
    for head in heads:
        if users := [user for user in names or ids if head.endswith(f"_{user}")]:
            shared = head.removesuffix(f"_{max(users, key=len)}")
            break
    origins = {}
    for path, match in matches.items():
        if not shared or not match["head"].startswith(f"{shared}_"):
            raise CourseError(f"{path.name} is of another Blackboard assignment than other files.")
        user = match["head"].removeprefix(f"{shared}_")
        time = "{}T{}:{}:{}".format(*match.group(2, 3, 4, 5))
        file = match["file"] or "receipt.txt"
        origins[path] = Origin(System.BLACKBOARD, names.get(user, ""), user, file=file, time=time)
    return origins


def _receipt(path: Path) -> tuple[str, str] | None:
    """The username and the name, from a first line such as "Name: Jane Doe (jdoe)"."""
    match = re.match(r"[^:\n]+: (.*) \((.+)\)", decode(path.read_bytes()))
    return (match[2], match[1]) if match else None


def _from_brightspace(matches: Matches) -> dict[Path, Origin]:
    origins, names = {}, dict[str, str]()
    for path, match in matches.items():
        # A team's folders have its name, and then that of whichever member handed them in.
        name = match["name"].partition(" - ")[0]
        if names.setdefault(match["id"], name) != name:
            both = f"{names[match['id']]} and {match['name']}"
            raise CourseError(f"{both} have the same Brightspace id, {match['id']}.")
        parts = match.groupdict(default="") | {"time": _brightspace_time(match["time"], path)}
        origins[path] = Origin(System.BRIGHTSPACE, late=False, **parts)
    return origins


def _brightspace_time(text: str, path: Path) -> str:
    if time := local_time(text):
        return time.isoformat()
    remedy = "Set your Brightspace account to English, and download again."
    raise CourseError(f"The time in {path.name} cannot be read. {remedy}")
