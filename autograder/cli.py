"""`compile-grader`, the instructor's command. Each command imports what it needs."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from course_utils.commands.app import App, complain, warn
from course_utils.errors import CourseError

if TYPE_CHECKING:
    from autograder.store.course import Course
    from autograder.store.history import History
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
StudentArgument = Annotated[
    str, typer.Argument(metavar="STUDENT", help="Their id in grades.csv, the LMS or the roster.")
]
LabOption = Annotated[str, typer.Option(help="The lab, by name or number.")]
JobsOption = Annotated[
    int | None, typer.Option(min=1, help="Notebooks at a time. By default one for each core.")
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Grade on this Dask cluster.")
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
            help="An LMS's download, students' folders, or one notebook.",
        ),
    ],
    course: CourseOption,
    jobs: JobsOption = None,
    force: Annotated[bool, typer.Option("--force", help="Grade unchanged work again.")] = False,
    lab: LabsOption = None,
    roster: RosterOption = None,
    student: Annotated[
        str | None, typer.Option(metavar="ID", help="Whose a single notebook is.")
    ] = None,
    scheduler: SchedulerOption = None,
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
def regrade(
    course: CourseOption,
    lab: LabsOption = None,
    jobs: JobsOption = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Run today's cases on the attempt that counts for each student, and say whose marks change."""
    from course_utils.sandbox.workers import Workers

    with Workers(fork=False if scheduler else None) as workers:
        from autograder.grade.command import Options, regrade_course

        regrade_course(course, workers, Options(jobs, labs=lab or [], scheduler=scheduler))
    _say_where(course)


@app.command()
def explain(student: StudentArgument, course: CourseOption, lab: LabOption) -> None:
    """Show a student's attempts, and each case that they failed in full, hidden ones included."""
    from autograder.export.entries import Entry
    from autograder.export.explanation import explanation
    from autograder.store.students import Match
    from autograder.store.sync import synchronise

    opened, history = _history_of(student, course, lab)
    (history,) = (own for own in synchronise(opened, history.student) if own.lab == history.lab)
    typer.echo(explanation(Entry(history, opened.marks_of(history), Match())))


@app.command()
def pick(
    student: StudentArgument,
    course: CourseOption,
    lab: LabOption,
    attempt: Annotated[
        str, typer.Option(metavar="N|latest", help="Its number, as in the report or `explain`.")
    ],
) -> None:
    """Choose which of a student's attempts counts, in place of the latest usable one."""
    from autograder.grade.command import pick_attempt
    from course_utils.sandbox.workers import Workers

    if attempt != "latest" and not attempt.isdecimal():
        raise CourseError(f"--attempt takes a number or the word latest, not {attempt!r}.")
    opened, history = _history_of(student, course, lab)
    with Workers(fork=False) as workers:
        pick_attempt(opened, history, None if attempt == "latest" else int(attempt), workers)
    export(course)


@app.command()
def export(course: CourseOption, roster: RosterOption = None) -> None:
    """Write the tables, feedback and report again, with the marks given in formgrader."""
    from autograder.export.course_export import export_course
    from autograder.store.course import open_course
    from autograder.store.students import keep_roster

    opened = open_course(course)
    if roster:
        keep_roster(roster, course)
    export_course(opened)
    _say_where(course)


@app.command()
def forget(
    student: Annotated[str, typer.Argument(metavar="ID", help="As in grades.csv.")],
    course: CourseOption,
    lab: LabsOption = None,
) -> None:
    """Take a student's marks and pages out of the exports. Their files and manual marks stay."""
    from autograder.store.course import open_course
    from autograder.store.receiving import withdraw

    with (opened := open_course(course)).lock():
        known = _known_as(student, course) or student
        count = withdraw(opened, known, [each.name for each in _labs(lab)] if lab else [])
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


def _history_of(student: str, root: Path, lab: str) -> tuple["Course", "History"]:
    from autograder.store.course import open_course
    from autograder.store.history_files import load_history

    course, name = open_course(root), _labs([lab])[0].name
    known = _known_as(student, root)
    if known is None or not (history := load_history(root, known, name)).attempts:
        raise CourseError(f"The course has no {name} by {student!r}. See grades.csv.")
    return course, history


def _known_as(student: str, root: Path) -> str | None:
    from autograder.store.history_files import all_histories
    from autograder.store.students import Students, course_roster

    return Students(all_histories(root), course_roster(root)).named(student)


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
