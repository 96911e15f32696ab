"""Grade a class beside stock nbgrader: `python -m benchmarks.grading [SIZE]`. Allow an hour.

CPU time is the whole machine's, so run nothing else meanwhile.
"""

import gc
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from autograder.store.course import CONFIG, init_course, open_course
from benchmarks.costs import Cost, cost_of
from course_utils.harness.catalogue import all_labs
from course_utils.harness.labs import Lab
from course_utils.harness.running import PreparedCase
from course_utils.sandbox.workers import cores
from tests.answers import namespace_with
from tests.support.notebooks import handed_in, save, without_lesson
from tests.support.sample_class import distinct_answers

LABS = ("03_conv_bn", "06_tiled_attention")
SEED = 1
STOCK_CONFIG = "get_config().CourseDirectory.course_id = 'inside-torch-compile'"

Answers = list[dict[str, str]]
Marks = dict[tuple[str, str], float | None]


class Bench:
    """Each run gets its own copy of a course that is made and has graded nothing."""

    def __init__(self, root: Path, lab: Lab) -> None:
        self.root, self.lab = root, lab

    def ours(self, answers: Answers, lesson: bool, memory: bool = False) -> tuple[Cost, Marks]:
        course, folder = self._new_run(answers, lesson)
        cost = cost_of(["compile-grader", "grade", folder, "--course", course], course, memory)
        return cost, self._marks(course)

    def stock(self, answers: Answers, lesson: bool) -> tuple[Cost, Marks]:
        course, folder = self._new_run(answers, lesson)
        folder.rename(course / "submitted")
        (course / CONFIG).write_text(STOCK_CONFIG)
        return cost_of(["nbgrader", "autograde", self.lab.name], course), self._marks(course)

    def _new_run(self, answers: Answers, lesson: bool) -> tuple[Path, Path]:
        run = Path(tempfile.mkdtemp(dir=self.root))
        for number, own in enumerate(answers):
            notebook = handed_in(self.lab, **own)
            path = run / "in" / f"s{number:03}" / self.lab.name / f"{self.lab.name}.ipynb"
            save(notebook if lesson else without_lesson(notebook), path)
        return shutil.copytree(self.root / "course", run / "course"), run / "in"

    def _marks(self, course: Path) -> Marks:
        with open_course(course).gradebook() as gradebook:
            submissions = gradebook.notebook_submissions(self.lab.name, self.lab.name)
            return {(s.student.id, g.name): g.auto_score for s in submissions for g in s.grades}


def floors(lab: Lab, answers: Answers) -> tuple[float, float]:
    """Seconds for a submission's cases in this warm process, divided by the cores.

    The first figure is for whole cases. The second leaves out what needs no answer.
    """
    preparing = running = 0.0
    for number, own in enumerate([{}, *answers]):
        namespace = namespace_with(lab, *own.values())
        for name, exercise in lab.exercises.items():
            for case in exercise.cases:
                start = time.perf_counter()
                prepared = PreparedCase(case, SEED)
                middle = time.perf_counter()
                prepared.run(name, namespace)
                preparing += middle - start
                running += time.perf_counter() - middle
        if number == 0:  # that was the warming
            preparing = running = 0.0
            gc.freeze()
    share = len(answers) * cores()
    return (preparing + running) / share, running / share


def compare_with_stock(bench: Bench, answers: Answers, lesson: bool) -> float:
    """Print the ratios, and return our median wall time."""
    runs = [bench.ours(answers, lesson) for _ in range(3)]
    stock, marks = bench.stock(answers, lesson)
    differing = {key for _, ours in runs for key in ours | marks if ours.get(key) != marks.get(key)}
    wall, cpu = (statistics.median(getattr(c, k) for c, _ in runs) for k in ("wall", "cpu"))
    print(
        f"  {'whole notebooks' if lesson else 'no display cells'}: {len(marks)} marks, of which "
        f"{sorted(differing) or 'none'} differ; "
        f"wall {wall:.1f} s against {stock.wall:.0f} s ({stock.wall / wall:.1f}x); "
        f"CPU {cpu:.1f} s against {stock.cpu:.0f} s ({stock.cpu / cpu:.1f}x)",
        flush=True,
    )
    return wall


def benchmark(bench: Bench, size: int) -> None:
    many = distinct_answers(bench.lab, 10 * size)
    answers = many[:size]
    print(f"{bench.lab.name}: {size} submissions on {cores()} cores", flush=True)
    floor, unshared = floors(bench.lab, answers)
    wall = compare_with_stock(bench, answers, lesson=True) / size
    print(f"  a submission: {wall:.3f} s; floor {floor:.3f} s ({wall / floor:.2f}x)")
    print(f"  without what all students share, the floor is {unshared:.3f} s")
    compare_with_stock(bench, answers, lesson=False)
    for group in (answers[:1], answers, many):
        cost, _ = bench.ours(group, lesson=True, memory=True)
        each = f"{cost.wall / len(group):.3f} s and {cost.cpu / len(group):.3f} s of CPU each"
        own = f"{cost.own_cpu / len(group):.3f} s of it in the grader's own process"
        print(f"  a batch of {len(group)}: {each}, {own}; peak {cost.peak_bytes / 1e9:.2f} GB")


def main(size: int) -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        init_course(Path(folder) / "course", SEED)
        for name in LABS:
            benchmark(Bench(Path(folder), all_labs("autograder.hidden")[name]), size)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
