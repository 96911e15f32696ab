"""`compile-grader`, the instructor's command. Each command imports what it needs."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from course_utils.commands.app import App, VersionOption, complain, warn
from course_utils.errors import CourseError
from course_utils.notes import printable

if TYPE_CHECKING:
    from autograder.store.course import Course
    from autograder.store.credits import Credit
    from autograder.store.history import History
    from course_utils.harness.labs import Lab

app = App("Build and grade Inside torch.compile.")

CourseOption = Annotated[
    Path, typer.Option("--course", metavar="COURSE", help="The course directory.")
]
AnyCourseOption = Annotated[
    Path | None,
    typer.Option("--course", metavar="COURSE", help="For its points, and the labs of its own."),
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
def prepare(context: typer.Context, version: VersionOption = False) -> None:
    # jsonschema would spend a second building this optional grammar, which no notebook needs.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    for name in (
        ("nbgrader", "jupytext", "openpyxl") if context.invoked_subcommand != "reference" else ()
    ):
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
def release(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    lab: LabsOption = None,
    course: AnyCourseOption = None,
    colab_url: Annotated[
        str, typer.Option(metavar="URL", help="Where you will put the bundle's colab/course.zip.")
    ] = "",
) -> None:
    """Write the bundle that students install, which has no answers and no hidden cases."""
    from autograder.shipping.packages import write_bundle
    from autograder.store.course import open_course

    if colab_url and not colab_url.startswith(("https://", "http://")):
        raise CourseError(f"--colab-url must start with https://, unlike {colab_url}.")
    settings = open_course(course).settings if course else None
    write_bundle(folder, labs := _labs(lab), settings, colab_url)
    points = f"the points of {course}" if course else "our points (--course gives them yours)"
    typer.echo(f"{folder} holds {len(labs)} lab(s), with {points}.")
    typer.echo("Its README.md tells students what to do.")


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
    from autograder.store.course import open_course
    from autograder.store.sync import synchronise

    opened = open_course(course)
    credits, own = _credit_of(student, opened, lab, synchronise(opened))
    # Free late days are shared among all of a student's labs.
    marks = opened.marks_for(credits)[credits.index(own)]
    typer.echo(explanation(Entry(own, marks)))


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
    from autograder.store.course import open_course
    from autograder.store.history_files import all_histories
    from course_utils.sandbox.workers import Workers

    if attempt != "latest" and not attempt.isdecimal():
        raise CourseError(f"--attempt takes a number or the word latest, not {attempt!r}.")
    opened = open_course(course)
    _, credit = _credit_of(student, opened, lab, all_histories(course))
    history = credit.own_history or credit.history
    with Workers(fork=False) as workers:
        pick_attempt(opened, history, None if attempt == "latest" else int(attempt), workers)
    export(course)


@app.command()
def export(course: CourseOption, roster: RosterOption = None) -> None:
    """Write the tables, feedback and report again, with the marks given in formgrader."""
    from autograder.export.course_export import export_course
    from autograder.store.course import open_course

    opened = open_course(course)
    if roster:
        opened.keep_roster(roster)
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

    settings = open_or_init_course(course).settings
    for each in _labs(lab):
        points = settings.points(each)
        worth = f"{points.max_score:g} autograder points, and {points.max_written:g} by hand"
        typer.echo(f"{write_autograder(course, each)}: {worth}")
    chosen = settings.gradescope
    typer.echo(f"Set the timeout to {chosen.minutes:g} minutes. Hidden cases: {chosen.visibility}.")


@app.command()
def reference(
    name: Annotated[str, typer.Argument(metavar="EXERCISE", help="The name that it defines.")],
    course: AnyCourseOption = None,
) -> None:
    """Show the reference answer to one exercise, or the model answer and rubric of a question."""
    from course_utils import own_labs
    from course_utils.harness.catalogue import all_labs, lab_of
    from course_utils.notebook.references import code_reference, rubric, written_reference

    own_labs.use(own_labs.OwnLabs.at(course / own_labs.FOLDER) if course else None)
    if asking := next((lab for lab in all_labs().values() if name in lab.questions), None):
        typer.echo(f"{written_reference(asking.module, name)}\n\nAn equal share for each of these:")
        typer.echo("\n".join(f"- {criterion}" for criterion in rubric(asking.module, name)))
    else:
        typer.echo(code_reference(lab_of(name).module, name).source)


@app.command()
def sheets(
    course: CourseOption,
    lab: LabOption,
    marker: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Gets a share. May be repeated.")
    ] = None,
    question: Annotated[str | None, typer.Option(help="If the lab has several.")] = None,
    anonymous: Annotated[bool, typer.Option("--anonymous", help="Leave out the names.")] = False,
    every: Annotated[bool, typer.Option("--all", help="Include marked answers.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV, and not .xlsx.")] = False,
) -> None:
    """Write marking sheets of the written answers that are still to be marked."""
    from autograder.export.entries import entries_of
    from autograder.marking.sheets import question_of, to_mark, write_sheets
    from autograder.store.course import open_course
    from autograder.store.students import course_roster
    from autograder.store.sync import synchronise

    opened = open_course(course)
    name = question_of(chosen := _labs([lab])[0], question)
    entries = entries_of(opened, synchronise(opened), course_roster(course))
    if not (waiting := to_mark(entries, name, with_marked=every)):
        raise CourseError(f"No answer to {name} awaits marking. --all includes the marked ones.")
    written = write_sheets(opened, chosen, name, waiting, marker or ["all"], anonymous, as_csv)
    for path, count in written.items():
        typer.echo(f"{course / path.relative_to(opened.root)}: {count} answer(s)")


@app.command()
def read_sheets(
    files: Annotated[list[Path], typer.Argument(metavar="SHEET...", help=".xlsx or CSV.")],
    course: CourseOption,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take a sheet's mark over the gradebook's.")
    ] = False,
) -> None:
    """Enter the marks and comments of filled marking sheets, and export."""
    from autograder.marking.returns import take_in_sheets
    from autograder.store.course import open_course

    outcome = take_in_sheets(open_course(course), files, replace)
    typer.echo(f"{outcome.entered} entered, {outcome.known} already there.")
    export(course)
    for problem in outcome.problems:
        complain(printable(problem))
    if outcome.problems:
        raise CourseError(f"{len(outcome.problems)} not entered. Mend those, and read them again.")


@app.command()
def new_cases(
    course: CourseOption,
    lab: LabOption,
    exercise: Annotated[str | None, typer.Option(help="By default the lab's first.")] = None,
) -> None:
    """Start a file of private hidden cases for a lab, in the course's labs/."""
    from autograder.build.skeletons import write_private_cases
    from autograder.store.course import open_course
    from course_utils.own_labs import FOLDER

    open_course(course)
    _say_what_is_next(write_private_cases(course / FOLDER, _labs([lab])[0], exercise), course)


@app.command()
def new_lab(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as 50_negation.")],
    course: CourseOption,
) -> None:
    """Start a lab of your own, in the course's labs/."""
    from autograder.build.skeletons import write_own_lab
    from autograder.store.course import open_course
    from course_utils.own_labs import FOLDER

    open_course(course)
    _say_what_is_next(write_own_lab(course / FOLDER, name), course)


@app.command()
def verify(course: CourseOption, lab: LabsOption = None) -> None:
    """Prove that a lab is fit to hand out. By default, each that has files in labs/."""
    from course_utils.sandbox.workers import Workers

    with Workers() as workers:
        from autograder.grade.verification import verify_labs
        from autograder.store.course import open_course

        if not verify_labs(open_course(course), lab or [], workers):
            raise typer.Exit(1)


def _credit_of(
    student: str, course: "Course", lab: str, histories: list["History"]
) -> tuple[list["Credit"], "Credit"]:
    """All the course's credits, and that of this student for this lab."""
    from autograder.store.credits import credits_of
    from autograder.store.students import course_roster

    credits = credits_of(histories, course_roster(course.root), course.settings)
    name, known = _labs([lab])[0].name, _known_as(student, course.root)
    of_lab = [credit for credit in credits if credit.history.lab == name]
    own = [c for c in of_lab if c.student == known]
    own += [c for c in of_lab if c.setting({student: True}) or c.history.student == known]
    if not own:
        raise CourseError(f"The course has no {name} by {student!r}. See grades.csv.")
    return credits, own[0]


def _known_as(student: str, root: Path) -> str | None:
    from autograder.store.history_files import all_histories
    from autograder.store.students import Students, course_roster

    return Students(all_histories(root), course_roster(root)).named(student)


def _labs(names: list[str] | None) -> list["Lab"]:
    from course_utils.harness.catalogue import all_labs, lab_named

    chosen = {lab_named(name).name for name in names or all_labs()}
    return [lab for lab in all_labs().values() if lab.name in chosen]


def _say_what_is_next(paths: list[Path], course: Path) -> None:
    typer.echo("\n".join(map(str, paths)))
    typer.echo(f"Edit, and then run: compile-grader verify --course {course}")


def _say_where(course: Path) -> None:
    typer.echo(f"Grades:    {course / 'grades.csv'} and {course / 'grades.json'}")
    typer.echo(f"Feedback:  {course / 'feedback'}")
    typer.echo(f"Report:    {course / 'report.html'}")
    typer.echo(f"The term:  {course / 'term.html'} and {course / 'term.csv'}")
    if any(course.glob("upload/*/*")):
        typer.echo(f"To upload: {course / 'upload'}")
