"""Find the labs: those of this package, and those of the course that is in use."""

import importlib
import pkgutil
import re
from pathlib import Path

from course_utils.errors import CourseError, nearest
from course_utils.harness import own_labs
from course_utils.harness.labs import Lab
from course_utils.harness.own_labs import Part

VISIBLE, HIDDEN = "course_utils.checks", "autograder.hidden"
START = "start"  # the module of the first notebook, which has an exercise and is never graded
LAB_NAME = re.compile(r"\d\d_[a-z][a-z0-9_]*")


@own_labs.cached
def all_labs(package: str = VISIBLE) -> dict[str, Lab]:
    """The `LAB` of every module in a package of cases, by name, in course order."""
    importlib.import_module("course_utils.torch_private")  # which refuses an unsupported torch
    modules = pkgutil.iter_modules(importlib.import_module(package).__path__)
    labs = [importlib.import_module(f"{package}.{m.name}").LAB for m in modules if m.name != START]
    if package == VISIBLE:
        for path in own_labs.modules(Part.CHECKS).values():
            labs.append(_own_lab(path, labs))
    else:
        labs += [lab for lab in all_labs().values() if is_own(lab.name)]
        labs = list(map(_with_private_cases, labs))
    return {lab.name: lab for lab in sorted(labs, key=lambda lab: lab.name)}


def start_lab() -> Lab:
    return importlib.import_module(f"{VISIBLE}.{START}").LAB


def with_the_start() -> list[Lab]:
    """One for each notebook that a student gets."""
    return [start_lab(), *all_labs().values()]


def lab_named(name: str) -> Lab:
    """The lab with this name or number."""
    for lab in all_labs().values():
        if name == lab.name or lab.name.startswith(f"{name.zfill(2)}_"):
            return lab
    advice = nearest(name, all_labs()) or f" The labs: {', '.join(all_labs())}."
    raise CourseError(f"There is no lab {name}.{advice}")


def lab_of(exercise: str) -> Lab:
    """The lab that has this exercise. Exercise names are unique across the course."""
    for lab in with_the_start():
        if exercise in lab.exercises:
            return lab
    known = [name for lab in with_the_start() for name in lab.exercises]
    raise CourseError(f"No lab has an exercise named {exercise!r}.{nearest(exercise, known)}")


def is_own(lab: str) -> bool:
    """Whether the lab is an instructor's, and not this package's."""
    return lab.partition("_")[2] in own_labs.modules(Part.CHECKS)


def _own_lab(path: Path, others: list[Lab]) -> Lab:
    if path.stem in [START, *(other.module for other in others)]:
        raise CourseError(f"{path}: the course has a lab of that name. Add cases in hidden/.")
    lab = _lab_in(path, f"{VISIBLE}.{path.stem}")
    if not LAB_NAME.fullmatch(lab.name) or lab.module != path.stem:
        raise CourseError(f"{path}: its lab must have a name such as 50_{path.stem}.")
    for other in others:
        if other.name[:2] == lab.name[:2]:
            raise CourseError(f"{path}: {other.name} has that number too. Choose another.")
        if both := {*lab.exercises, *lab.questions} & {*other.exercises, *other.questions}:
            raise CourseError(f"{path}: {other.name} has {min(both)} too. Choose another name.")
    return lab


def _with_private_cases(lab: Lab) -> Lab:
    if (path := own_labs.modules(Part.HIDDEN).get(lab.module)) is None:
        return lab
    private, visible = _lab_in(path, f"_cases_of_{lab.module}"), all_labs()[lab.name]
    if private is visible or private.name != lab.name:
        raise CourseError(f"{path}: LAB must be a copy of {lab.name}, as in `visible.LAB.copy()`.")
    if private.visible_cases != visible.visible_cases:
        raise CourseError(f"{path} may add only hidden cases. Declare each with `like`.")
    return lab.with_private_cases_of(private)


def _lab_in(path: Path, module: str) -> Lab:
    if not isinstance(lab := getattr(own_labs.load(path, module), "LAB", None), Lab):
        raise CourseError(f"{path} does not define LAB.")
    return lab
