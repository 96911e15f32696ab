"""Take up a course's `labs/` folder: check its files, and build the labs that are its own."""

from pathlib import Path

from autograder.build.writing import write_student_notebooks
from course_utils.errors import CourseError, nearest
from course_utils.files import write_atomically
from course_utils.harness import own_labs
from course_utils.harness.catalogue import HIDDEN, all_labs, is_own
from course_utils.harness.own_labs import OwnLabs, Part
from course_utils.notebook.migration import with_todays_imports
from course_utils.notebook.references import rubric

BEFORE_MIGRATION = "_previous"


def use_labs_of(course: Path) -> None:
    folder = course / own_labs.FOLDER
    _expect_no_loose_files(folder)
    _migrate(folder)
    own_labs.use(OwnLabs.at(folder))
    if own_labs.in_use() is None:
        return
    try:
        _check_and_build(folder)
    except CourseError as error:
        raise CourseError(f"{error} (Files whose names start with _ are set aside.)") from None


def _migrate(folder: Path) -> None:
    """Rewrite the imports of an earlier release. The file as it was is kept."""
    for path in folder.glob("[!_.]*/[!_.]*.py"):
        old = path.read_bytes().decode(errors="surrogateescape")
        if (new := with_todays_imports(old)) != old:
            write_atomically(folder / BEFORE_MIGRATION / path.relative_to(folder), path)
            write_atomically(path, new.encode(errors="surrogateescape"))


def _check_and_build(folder: Path) -> None:
    own = [lab for lab in all_labs().values() if is_own(lab.name)]
    for part in (Part.HIDDEN, Part.QUESTIONS):
        _expect_names(part, [lab.module for lab in all_labs().values()])
    _expect_names(Part.SOLUTIONS, [lab.module for lab in own])
    _expect_names(Part.LESSONS, [lab.name for lab in own])
    all_labs(HIDDEN)  # which runs the private cases' files, and names any mistake in one
    for lab in own:
        for question in lab.questions:
            rubric(lab.module, question)
    write_student_notebooks(folder / Part.BUILT, own)
    own_labs.use(OwnLabs.at(folder))


def _expect_names(part: Part, known: list[str]) -> None:
    """A file with a misspelt name would be left out, and nobody would notice."""
    for name, path in own_labs.modules(part).items():
        if name not in known:
            advice = (
                nearest(name, known) or f" A lab of your own begins with a file in {Part.CHECKS}/."
            )
            raise CourseError(f"{path} is named after no lab that it could belong to.{advice}")


def _expect_no_loose_files(folder: Path) -> None:
    for path in folder.rglob("*.py"):
        *inside, _ = place = path.relative_to(folder).parts
        is_set_aside = any(name.startswith(("_", ".")) for name in place)
        if not is_set_aside and "/".join(inside) not in list(Part):
            folders = ", ".join(f"{part}/" for part in Part if part is not Part.BUILT)
            raise CourseError(f"{path} would not be used. It belongs in one of {folders}.")
