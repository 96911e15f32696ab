"""`compile-grader`, the instructor's command. Each command imports what it needs."""

import gc
import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from course_utils.commands.app import App, complain
from course_utils.errors import CourseError

app = App("Build and grade Inside torch.compile.")

CourseOption = Annotated[Path, typer.Option(metavar="COURSE", help="The course directory.")]


@app.callback()
def require_instructor_tools() -> None:
    for name in ("nbgrader", "jupytext"):
        if importlib.util.find_spec(name) is None:
            raise CourseError(f"{name} is missing. In your clone: pip install -e '.[instructor]'")


@app.command()
def build(
    check: Annotated[bool, typer.Option("--check", help="Only check notebooks/.")] = False,
    solved: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Only write solved notebooks to DIR.")
    ] = None,
) -> None:
    """Rebuild notebooks/ from the lessons and the reference answers."""
    from autograder.build import writing

    if check and solved:
        raise CourseError("Give --check or --solved, not both.")
    if solved:
        typer.echo(f"{solved}: {len(writing.write_solved_notebooks(solved))} solved notebook(s).")
    elif not check:
        typer.echo(f"{len(writing.write_student_notebooks())} notebook(s) rebuilt.")
    elif outdated := writing.outdated_notebooks():
        complain(f"out of date: {', '.join(p.name for p in outdated)}. Run compile-grader build.")
        raise typer.Exit(1)
    else:
        typer.echo("The notebooks match their sources.")


@app.command()
def init(
    course: Annotated[Path, typer.Argument(metavar="COURSE")],
    seed: Annotated[
        int | None, typer.Option(help="For the hidden cases' inputs. By default a random one.")
    ] = None,
) -> None:
    """Make an nbgrader course with every lab generated and ready to release."""
    from autograder.course import init_course

    init_course(course, seed)
    typer.echo(f"{course} is ready. The notebooks to hand out are in {course / 'release'}.")


@app.command()
def grade(
    submissions: Annotated[
        Path, typer.Argument(metavar="SUBMISSIONS", help="Holds a folder for each student.")
    ],
    course: CourseOption,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Notebooks at a time. By default one for each core.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Grade unchanged work again.")] = False,
    lab: Annotated[
        list[str] | None, typer.Option(help="Only this lab, by name or number. May be repeated.")
    ] = None,
) -> None:
    """Grade a class into the course's gradebook, making the course if it is new."""
    from course_utils.isolation.workers import Workers

    with Workers() as workers:  # first, so that its imports run beside those of the next lines
        _import_quickly()
        from autograder.grading.command import grade_folder

        grade_folder(submissions, course, workers, jobs=jobs, force=force, labs=lab or [])
    _say_where(course)


@app.command()
def export(course: CourseOption) -> None:
    """Write the grade tables and feedback again, with the marks given in formgrader."""
    from autograder.course import open_course
    from autograder.reports.export import export_course

    export_course(open_course(course))
    _say_where(course)


def _import_quickly() -> None:
    gc.disable()  # until the imports are done: nothing that they make is garbage
    # jsonschema would spend a second building this optional grammar, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]


def _say_where(course: Path) -> None:
    typer.echo(f"Grades:    {course / 'grades.csv'} and {course / 'grades.json'}")
    typer.echo(f"Feedback:  {course / 'feedback'}")
