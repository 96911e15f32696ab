"""Sort a folder of submissions into one notebook for each student and lab."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from autograder.grading.results import Result, not_graded
from course_utils.checking.labs import all_labs
from course_utils.errors import CourseError
from course_utils.loading.reading import HIDDEN, Notebook, find_notebooks, read_notebook


@dataclass
class Intake:
    accepted: list[tuple[str, Notebook]] = field(default_factory=list)
    refused: list[Result] = field(default_factory=list)
    strays: list[Path] = field(default_factory=list)  # notebooks in no student's folder


def take_in(folder: Path, course: Path) -> Intake:
    """Read `folder/<student>/**/*.ipynb`. The course may lie in the folder, and is no student."""
    if not folder.is_dir():
        raise CourseError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
    students = sorted(
        path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(HIDDEN)
    )
    files = {student.name: find_notebooks(student) for student in students}
    if course.resolve().parent == folder.resolve():
        files.pop(course.resolve().name, None)
    if not any(files.values()):
        raise CourseError(f"{folder} has no submissions. The layout is <student>/<name>.ipynb.")
    intake = Intake(strays=sorted(folder.glob("*.ipynb")))
    for student, paths in files.items():
        _take_student(student, paths, intake)
    return intake


def _take_student(student: str, paths: list[Path], intake: Intake) -> None:
    readable: dict[str, list[Notebook]] = defaultdict(list)
    problems: dict[str | None, list[str]] = defaultdict(list)
    for path in paths:
        try:
            notebook = read_notebook(path)
            readable[notebook.lab.name].append(notebook)
        except CourseError as error:
            # With no content to go by, the file's name is the only clue to its lab.
            problems[next((lab for lab in all_labs() if lab in path.name), None)].append(str(error))
    if not paths:
        problems[None].append("The student's folder holds no notebook.")
    for lab, notebooks in readable.items():
        chosen = max(notebooks, key=lambda notebook: (_work_in(notebook), notebook.path.name))
        notes = chosen.notes + problems.pop(lab, [])
        if len(notebooks) > 1:
            notes.append(f"Of {len(notebooks)} copies, {chosen.path.name} has the most work.")
        intake.accepted.append((student, replace(chosen, notes=notes)))
    intake.refused += [not_graded(student, lab, causes) for lab, causes in problems.items()]


def _work_in(notebook: Notebook) -> tuple[int, int]:
    """The number of exercises attempted, then the amount of the student's own text."""
    own = notebook.own_cells()
    attempted = sum(notebook.answer_cell(name) in own for name in notebook.lab.exercises)
    return attempted, sum(len(cell.source) for cell in own)
