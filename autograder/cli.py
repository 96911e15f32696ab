"""`compile-grader`, the instructor's command. Each command imports what it needs."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from course_utils.commands.app import App, complain, warn
from course_utils.errors import CourseError

if TYPE_CHECKING:
    from course_utils.harness.labs import Lab

app = App("Build and grade Inside torch.compile.")

CourseOption = Annotated[
    Path, typer.Option("--course", metavar="COURSE", help="The course directory.")
]
LabsOption = Annotated[
    list[str] | None, typer.Option(help="Only this lab, by name or number. May be repeated.")
]
RosterOption = Annotated[
    Path | None, typer.Option(metavar="CSV", help="The class list. The course keeps a copy.")
]


@app.callback()
def prepare(context: typer.Context) -> None:
    # jsonschema would spend a second building this optional grammar, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    for name in ("nbgrader", "jupytext") if context.invoked_subcommand != "reference" else ():
        if importlib.util.find_spec(name) is None:
            raise CourseError(
                f"{name} is missing. In the course's folder: pip install -e '.[instructor]'"
            )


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
    """Make an nbgrader course with every lab ready to release, or bring its labs up to date."""
    from autograder.store.course import init_course

    init_course(course, seed, warn)
    typer.echo(f"{course} is ready. The notebooks to hand out are in {course / 'release'}.")


@app.command()
def release(folder: Annotated[Path, typer.Argument(metavar="DIR")], lab: LabsOption = None) -> None:
    """Write the bundle that students install, which has no answers and no hidden cases."""
    from autograder.shipping.packages import write_bundle

    write_bundle(folder, labs := _labs(lab))
    typer.echo(f"{folder} holds {len(labs)} lab(s). Its README.md tells students what to do.")


@app.command()
def grade(
    submissions: Annotated[
        Path,
        typer.Argument(
            metavar="SUBMISSIONS",
            help="A Canvas or Moodle download, students' folders, or one notebook.",
        ),
    ],
    course: CourseOption,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Notebooks at a time. By default one for each core.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Grade unchanged work again.")] = False,
    lab: LabsOption = None,
    roster: RosterOption = None,
    student: Annotated[
        str | None, typer.Option(metavar="ID", help="Whose a single notebook is.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Grade on this Dask cluster.")
    ] = None,
) -> None:
    """Grade a class into the course's gradebook, making the course if it is new."""
    from course_utils.sandbox.workers import Workers

    # First, so that its imports run beside those of the next lines.
    with Workers(fork=False if scheduler else None) as workers:
        from autograder.grade.command import Options, grade_submissions

        options = Options(jobs, force, lab or [], roster, student, scheduler)
        grade_submissions(submissions, course, workers, options)
    _say_where(course)


@app.command()
def export(course: CourseOption, roster: RosterOption = None) -> None:
    """Write the tables, feedback and report again, with the marks given in formgrader."""
    from autograder.export.course_export import export_course
    from autograder.store.course import open_course
    from autograder.store.students import keep_roster

    opened = open_course(course)
    if roster:
        keep_roster(roster, course)
    for caution in export_course(opened):
        warn(caution)
    _say_where(course)


@app.command()
def forget(
    student: Annotated[str, typer.Argument(metavar="ID", help="As in grades.csv.")],
    course: CourseOption,
    lab: LabsOption = None,
) -> None:
    """Withdraw a student's results from the exports. Their files and manual marks are kept."""
    from autograder.store.course import open_course
    from autograder.store.result_files import forget_results

    with open_course(course).lock():
        count = forget_results(course, student, [each.name for each in _labs(lab)] if lab else [])
    typer.echo(f"{count} result(s) withdrawn.")
    export(course)


@app.command()
def gradescope(course: CourseOption, lab: LabsOption = None) -> None:
    """Write a Gradescope autograder for each lab, making the course if it is new."""
    from autograder.shipping.packages import write_autograder
    from autograder.store.course import open_or_init_course

    labs = _labs(lab)
    open_or_init_course(course)
    for each in labs:
        typer.echo(write_autograder(course, each))


@app.command()
def reference(
    name: Annotated[str, typer.Argument(metavar="EXERCISE", help="The name that it defines.")],
) -> None:
    """Show the reference answer to one exercise or written question."""
    from autograder.build.references import code_reference, written_reference
    from course_utils.harness.labs import all_labs, lab_of

    asking = next((lab for lab in all_labs().values() if name in lab.questions), None)
    if asking:
        typer.echo(written_reference(asking.module, name))
    else:
        typer.echo(code_reference(lab_of(name).module, name).source)


def _labs(names: list[str] | None) -> list["Lab"]:
    from course_utils.harness.labs import all_labs, lab_named

    chosen = {lab_named(name).name for name in names or all_labs()}
    return [lab for lab in all_labs().values() if lab.name in chosen]


def _say_where(course: Path) -> None:
    typer.echo(f"Grades:    {course / 'grades.csv'} and {course / 'grades.json'}")
    typer.echo(f"Feedback:  {course / 'feedback'}")
    typer.echo(f"Report:    {course / 'report.html'}")
    if any(course.glob("upload/*/*")):
        typer.echo(f"To upload: {course / 'upload'}")
