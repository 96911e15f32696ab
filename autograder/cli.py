"""`compile-grader`, the instructor's command. Each command imports what it needs."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from course_utils.commands.app import App, VersionOption, complain, warn
from course_utils.errors import CourseError
from course_utils.notebook.notes import printable

if TYPE_CHECKING:
    from autograder.store.course import Course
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
    from autograder.store.sync import synchronise

    if (opened := init_course(course, seed, warn)).record().histories:
        synchronise(opened)  # since the labs' points may have changed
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

    if colab_url and not colab_url.startswith(("https://", "http://")):
        raise CourseError(f"--colab-url must start with https://, unlike {colab_url}.")
    settings = _open(course).settings if course else None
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
    handed_in: Annotated[
        str | None, typer.Option(metavar="TIME", help='When it came, as "2027-02-05 23:59".')
    ] = None,
    scheduler: SchedulerOption = None,
) -> None:
    """Grade a class into the course's gradebook, making the course if it is new."""
    from course_utils.sandbox.workers import Workers

    # First, so that its imports run beside those of the next lines.
    with Workers(fork=False if scheduler else None) as workers:
        from autograder.grade.command import Options, grade_submissions

        options = Options(jobs, force, lab or [], roster, student, scheduler, handed_in)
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
    from autograder.export.explanation import explanation
    from autograder.store.deciding import mark_of
    from autograder.store.sync import synchronise

    _, marks = synchronise(_open(course))
    typer.echo(explanation(mark_of(student, _labs([lab])[0].name, marks)))


@app.command()
def pick(
    student: StudentArgument,
    course: CourseOption,
    lab: LabOption,
    attempt: Annotated[
        str, typer.Option(metavar="N|latest", help="Its number, as in the report or `explain`.")
    ],
) -> None:
    """Choose which of a student's attempts counts. With `latest`, the course's rule does again."""
    from autograder.grade.command import pick_attempt
    from course_utils.sandbox.workers import Workers

    if attempt != "latest" and not attempt.isdecimal():
        raise CourseError(f"--attempt takes a number or the word latest, not {attempt!r}.")
    opened, number = _open(course), None if attempt == "latest" else int(attempt)
    with Workers(fork=False) as workers:
        pick_attempt(opened, student, _labs([lab])[0].name, number, workers)
    export(course)


@app.command()
def accept(
    course: CourseOption,
    lab: LabOption,
    students: Annotated[list[str] | None, typer.Argument(metavar="[STUDENT]...")] = None,
    kind: Annotated[
        list[str] | None,
        typer.Option(help="Only this kind of hold, or `similar`. With no student, everyone's."),
    ] = None,
) -> None:
    """Let marks that are held for your judgement stand as they are.

    With --kind similar, record a group of similar answers as dealt with. Name all its students.
    """
    from autograder.export import copies
    from autograder.store import deciding

    opened, name, kinds = _open(course), _labs([lab])[0].name, set(kind or [])
    if kinds == {copies.KIND}:
        typer.echo(f"{copies.deal_with(opened, name, students or [])} group(s) dealt with.\n")
    elif copies.KIND in kinds:
        raise CourseError(f"Give --kind {copies.KIND} by itself: it is about a group, not a mark.")
    else:
        typer.echo(f"{len(deciding.accept(opened, name, students or [], kind or []))} accepted.\n")
    export(course)


@app.command()
def link(
    course: CourseOption,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID ID]")] = None,
    apart: Annotated[bool, typer.Option("--apart", help="Say that they are two people.")] = False,
    suggested: Annotated[
        bool, typer.Option("--suggested", help="Confirm each suggestion that leaves no choice.")
    ] = False,
) -> None:
    """Say that two ids are one person. With none, list those that names suggest."""
    from autograder.store import deciding
    from autograder.store.sync import synchronise

    if len(ids or []) != (2 if apart or (ids and not suggested) else 0) or (apart and suggested):
        raise CourseError("Give two ids, or --suggested, or nothing.")
    opened = _open(course)
    if ids:
        deciding.link(opened, ids, is_one_person=not apart)
    elif suggested:
        for group in deciding.link_suggested(opened):
            typer.echo(printable(f"Linked: {' = '.join(map(str, group))}"))
    else:
        record, marks = synchronise(opened)
        for group in deciding.suggestions(marks):
            verdict = "Clear" if deciding.is_clear(group, record.people) else "Choose"
            typer.echo(printable(f"{verdict}: {', '.join(map(str, group))}"))
        return typer.echo("--suggested confirms the clear ones. For any other, give two ids.")
    export(course)


@app.command()
def log(
    course: CourseOption,
    student: Annotated[str | None, typer.Argument(metavar="[STUDENT]")] = None,
) -> None:
    """List every decision and every change of a mark, in order."""
    from autograder.export.log import log_lines
    from autograder.store.sync import synchronise

    typer.echo("\n".join(log_lines(*synchronise(_open(course)), student)))


@app.command()
def export(
    course: CourseOption,
    roster: RosterOption = None,
    lab: Annotated[
        list[str] | None, typer.Option(help="The roster has this lab's teams or Moodle numbers.")
    ] = None,
) -> None:
    """Write the final marks for upload, with the tables and pages. Say which marks are held."""
    from autograder.export.course_export import export_course
    from autograder.store.entering_rosters import enter_roster, enter_worksheet

    if lab and not roster:
        raise CourseError("--lab says which lab a --roster is for. Every lab is exported.")
    opened = _open(course)
    labs = [each.name for each in _labs(lab)] if lab else []
    with opened.writing:
        if roster and (entered := enter_roster(opened, opened.record(), roster, labs)):
            enter_worksheet(opened, opened.record(), entered, labs)
    export_course(opened)
    _say_where(course)


@app.command()
def forget(
    student: Annotated[str, typer.Argument(metavar="ID", help="As in grades.csv.")],
    course: CourseOption,
    lab: LabsOption = None,
    attempt: Annotated[
        int | None, typer.Option(metavar="N", help="Only this attempt, of the one --lab.")
    ] = None,
) -> None:
    """Take a student's marks and pages out of the exports. Their files and manual marks stay."""
    from autograder.store.deciding import withdraw, withdraw_attempt
    from autograder.store.history import NO_LAB

    with (opened := _open(course)).lock():
        labs = [name if name == NO_LAB else _labs([name])[0].name for name in lab or []]
        if attempt is None:
            typer.echo(f"{withdraw(opened, student, labs)} result(s) withdrawn.\n")
        elif len(labs) == 1:
            withdraw_attempt(opened, student, labs[0], attempt)
        else:
            raise CourseError("--attempt needs one --lab.")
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
    from course_utils.harness import own_labs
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
    from autograder.marking.sheets import question_of, to_mark, write_sheets
    from autograder.store.sync import synchronise

    opened = _open(course)
    name = question_of(chosen := _labs([lab])[0], question)
    marks = [mark for mark in synchronise(opened)[1] if mark.lab == chosen.name]
    if not (waiting := to_mark(marks, name, with_marked=every)):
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

    outcome = take_in_sheets(_open(course), files, replace)
    typer.echo(f"{outcome.entered} entered, {outcome.known} already there.\n")
    export(course)
    for problem in outcome.problems:
        complain(printable(problem))
    if outcome.problems:
        raise CourseError(f"{len(outcome.problems)} not entered. Mend those, and read them again.")


@app.command()
def exam(
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder.")],
    course: CourseOption,
    lab: Annotated[list[str], typer.Option(help="A lab to ask about. May be repeated.")],
    seed: Annotated[int, typer.Option(help="Another one gives other papers, as for a resit.")] = 0,
    minutes: Annotated[int, typer.Option(min=1, help="The length of the exam.")] = 30,
) -> None:
    """Write a paper to print for each student on the roster, and the keys apart."""
    from autograder.exams.papers import write_exam

    write_exam(folder, _open(course), _labs(lab), seed, minutes, typer.echo)


@app.command()
def interview(
    course: CourseOption,
    lab: LabOption,
    students: Annotated[list[str] | None, typer.Argument(metavar="[STUDENT]...")] = None,
    everyone: Annotated[bool, typer.Option("--all", help="All who have handed it in.")] = False,
    sample: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="So many of them, drawn at random.")
    ] = None,
    jobs: JobsOption = None,
) -> None:
    """Write a page for five minutes with a student: their code, questions on it, and the key."""
    from course_utils.sandbox.workers import Workers

    if [bool(students), everyone, bool(sample)].count(True) != 1:
        raise CourseError("Name some students, or give --all, or --sample.")
    with Workers() as workers:
        from autograder.interviews.command import write_interviews

        opened = _open(course)
        write_interviews(opened, _labs([lab])[0], students or [], sample, jobs, workers)


@app.command()
def new_cases(
    course: CourseOption,
    lab: LabOption,
    exercise: Annotated[str | None, typer.Option(help="By default the lab's first.")] = None,
) -> None:
    """Start a file of private hidden cases for a lab, in the course's labs/."""
    from autograder.build.skeletons import write_private_cases
    from course_utils.harness.own_labs import FOLDER

    _open(course)
    _say_what_is_next(write_private_cases(course / FOLDER, _labs([lab])[0], exercise), course)


@app.command()
def new_lab(
    name: Annotated[str, typer.Argument(metavar="NAME", help="Such as 50_negation.")],
    course: CourseOption,
) -> None:
    """Start a lab of your own, in the course's labs/."""
    from autograder.build.skeletons import write_own_lab
    from course_utils.harness.own_labs import FOLDER

    _open(course)
    _say_what_is_next(write_own_lab(course / FOLDER, name), course)


@app.command()
def verify(course: CourseOption, lab: LabsOption = None) -> None:
    """Prove that a lab is fit to hand out. By default, each that has files in labs/."""
    from course_utils.sandbox.workers import Workers

    with Workers() as workers:
        from autograder.grade.verification import verify_labs

        if not verify_labs(_open(course), lab or [], workers):
            raise typer.Exit(1)


def _open(course: Path) -> "Course":
    from autograder.store.course import open_course

    return open_course(course)


def _labs(names: list[str] | None) -> list["Lab"]:
    from course_utils.harness.catalogue import all_labs, lab_named

    chosen = {lab_named(name).name for name in names or all_labs()}
    return [lab for lab in all_labs().values() if lab.name in chosen]


def _say_what_is_next(paths: list[Path], course: Path) -> None:
    typer.echo("\n".join(map(str, paths)))
    typer.echo(f"Edit, and then run: compile-grader verify --course {course}")


def _say_where(course: Path) -> None:
    typer.echo(f"\nGrades:    {course / 'grades.csv'} and {course / 'grades.json'}")
    typer.echo(f"Feedback:  {course / 'feedback'}")
    typer.echo(f"Report:    {course / 'report.html'}")
    typer.echo(f"The term:  {course / 'term.html'} and {course / 'term.csv'}")
    if any(course.glob("upload/*/*")):
        typer.echo(f"To upload: {course / 'upload'}")
