"""What a batch shows while it runs."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from autograder.grade.batch import Fate, Task
from autograder.store.settings import Settings
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.notes import as_sentences, printable


class BatchProgress(Progress):
    """A line for each attempt, above a bar that only a terminal shows."""

    def __init__(self, settings: Settings, total: int, only_changes: bool = False) -> None:
        console = Console(soft_wrap=True)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        super().__init__(*columns, console=console, disable=not console.is_terminal, transient=True)
        self._bar, self._only_changes = self.add_task("Grading", total=total), only_changes
        self._settings = settings
        self.fates, self.changed = Counter[Fate](), 0

    def note(self, task: Task) -> None:
        self.fates[task.fate] += 1
        for line in self._lines(task):
            print(
                printable(f"{task.history.student}  {task.history.lab or 'unknown lab'}  {line}"),
                flush=True,
            )
        self.advance(self._bar)

    def _lines(self, task: Task) -> Iterator[str]:
        if task.fate is Fate.NOT_GRADED:
            yield f"not graded: {as_sentences(task.failures or task.last.result.notes)}"
        earlier = {attempt.number: attempt.result for attempt in task.before.received}
        for attempt in (a for a in task.attempts if a.number in task.to_run and a.is_graded):
            points = self._settings.points(all_labs()[attempt.lab or ""])
            new, old = attempt.result.out_of(points), earlier.get(attempt.number)
            old_score = old.out_of(points).score if old and old.graded else None
            self.changed += old_score != new.score
            if old_score != new.score or not (self._only_changes or task.failures):
                was = "" if old_score in (None, new.score) else f"  was {old_score:g}"
                notes = f"  {len(new.notes)} note(s)" * bool(new.notes)
                yield f"{new.score:g} of {points.max_score:g}{was}{notes}"
