"""Export a whole term: `python -m benchmarks.export [STUDENTS]`. Making it takes some minutes.

Every student has handed in every lab through Canvas. The verdicts are real ones, on the sample
class's notebooks, and are graded once and shared out.
"""

import sys
import tempfile
import time
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from string import ascii_lowercase

from autograder.engine.grader import Grader
from autograder.export.comparing import matches_in
from autograder.intake.submissions import HandIn, submission_for
from autograder.results import Origin, System
from autograder.store.course import Course, init_course
from autograder.store.history import History
from autograder.store.history_files import add_attempt, save_verdicts
from benchmarks.costs import cost_of
from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Lab
from course_utils.sandbox.workers import Workers
from tests.support.downloads import canvas_gradebook
from tests.support.notebooks import save
from tests.support.sample_class import distinct_answers, sample_notebooks

KINDS = ("right", "partly-right")
# By user id. No two have the same letters, or the grader would take them for namesakes.
NAMES = dict(enumerate(map("".join, combinations(ascii_lowercase, 4)), start=1))


def hand_in(course: Course, grader: Grader, lab: Lab, size: int, scratch: Path) -> None:
    notebooks = sample_notebooks(lab)
    for start, kind in enumerate(KINDS, start=1):
        path = save(notebooks[kind], scratch / lab.name / kind / "work.ipynb")
        submission = submission_for(HandIn("", [path.parent]), lab.name)
        verdicts = grader.grade_best(submission)
        for user in range(start, size + 1, len(KINDS)):
            name = f"student{NAMES[user]}"
            origin = Origin(System.CANVAS, name, str(user), upload=str(user), file=path.name)
            files = [replace(file, origin=origin) for file in submission.files]
            history = History(origin.label, lab.name)
            history = add_attempt(course.root, history, replace(submission, files=files))
            save_verdicts(course.root, history, 1, replace(verdicts, student=origin.label))


def comparing_seconds(lab: Lab, size: int) -> float:
    """To find the similar answers in a class in which no two are the same text."""
    students = enumerate(distinct_answers(lab, size))
    answers = {str(n): {name: f"{code}\n{n}" for name, code in own.items()} for n, own in students}
    start = time.perf_counter()
    matches_in(lab, answers)
    return time.perf_counter() - start


def main(size: int) -> None:
    with tempfile.TemporaryDirectory() as folder, Workers() as workers:
        course = init_course(Path(folder) / "course", seed=1)
        students = [(f"Student, {NAMES[user].title()}", user) for user in range(1, size + 1)]
        (course.root / "roster.csv").write_text(canvas_gradebook(students))
        grader = Grader(course.trial, workers, print)
        for lab in all_labs().values():
            hand_in(course, grader, lab, size, Path(folder))
        print(f"{size} students and {len(all_labs())} labs")
        for label in ("with no gradebook rows and no pages yet", "again", "again", "again"):
            cost = cost_of(["compile-grader", "export", "--course", course.root], course.root, True)
            print(f"  {label}: {cost.wall:.1f} s, peak {cost.peak_bytes / 1e9:.2f} GB", flush=True)
        seconds = comparing_seconds(all_labs()["03_conv_bn"], size)
        print(f"  comparing one lab's answers, when they have changed: {seconds:.1f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
