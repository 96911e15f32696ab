"""Follow which cells a kernel has run, to tell a student which one to run next.

It imports no torch, so a kernel can load it as it starts.
"""

import builtins
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from IPython import get_ipython

from course_utils.files import NOTEBOOKS
from course_utils.headless import is_headless
from course_utils.notebook.cells import Cell, names_in, read_cells

RUN_ALL_ABOVE = "After a restart, Run > Run All Above Selected Cell brings everything back."


@dataclass
class Session:
    has_run: list[str] = field(default_factory=list)  # each cell that ended without an error
    current: str = ""  # the cell that is running
    not_redefined: dict[str, str] = field(default_factory=dict)  # by name: what its cell did
    _before: dict[str, Any] = field(default_factory=dict)  # what the current cell may replace
    _homes: dict[str, str] = field(default_factory=dict)  # by name, the id of its cell

    def begin(self, source: str, cell_id: str | None, namespace: Mapping[str, Any]) -> None:
        """Note what the cell is meant to define: the names in it, and those that it had before."""
        self.current, names = source.strip(), names_in(source).binds
        earlier = {name for name, home in self._homes.items() if home == cell_id}
        self._homes |= dict.fromkeys(names if cell_id else (), cell_id or "")
        self._before = {name: namespace[name] for name in names | earlier if name in namespace}

    def end(self, source: str, error: BaseException | None, namespace: Mapping[str, Any]) -> None:
        for name, old in self._before.items():
            is_old = callable(old) and namespace.get(name) is old
            if is_old and error:
                self.not_redefined[name] = f"last ended in an error ({type(error).__name__})"
            elif is_old and name not in names_in(source).binds:
                self.not_redefined[name] = "no longer defines that name"
            else:
                self.not_redefined.pop(name, None)
        self._before = {}
        if error is None:
            self.has_run.append(source.strip())

    @property
    def is_repeating(self) -> bool:
        """Whether the current cell is also the last that was run."""
        return self.has_run[-1:] == [self.current]

    def cell_to_run(
        self, names: Iterable[str], namespace: Mapping[str, Any], answers: Collection[str] = ()
    ) -> str:
        """Advice, if the lesson's cell for one of these names was skipped or is out of date.

        A cell is out of date if it uses one of the `answers`, and ran before that was last defined.
        """
        lesson, wanted = self._lesson(), set(names) - set(vars(builtins))
        here = next((c.number for c in lesson if c.source.strip() == self.current), len(lesson) + 1)
        above = [cell for cell in lesson if cell.is_code and cell.number < here]
        homes = {name: cell for cell in above for name in sorted(cell.names & wanted)}
        for name, cell in sorted(homes.items(), key=lambda pair: pair[1].number):
            ran, where = self._last_run_of(cell, lesson), _describe(cell, lesson)
            if name not in namespace:
                return f"`{name}` is not defined yet. Run {where}. {RUN_ALL_ABOVE}"
            if ran is None and answers:
                return f"This cell needs `{name}` as it is set in {where}. Run that one first."
            for answer in sorted(names_in(cell.source).reads & set(answers) - cell.names):
                if any(answer in names_in(later).binds for later in self.has_run[ran:]):
                    return f"You have defined `{answer}` anew. Run {where} again, then this one."
        return ""

    def _last_run_of(self, cell: Cell, lesson: list[Cell]) -> int | None:
        """Its place in `has_run`. A cell that the student has edited is known by its names."""
        given = {each.source.strip() for each in lesson}
        runs = [
            index
            for index, source in enumerate(self.has_run)
            if source == cell.source.strip()
            or (source not in given and names_in(source).binds >= cell.names)
        ]
        return max(runs, default=None)

    def _lesson(self) -> list[Cell]:
        """The notebook that has most in common with what was run. A kernel is not told its own."""
        sources = {*self.has_run, self.current}
        defined = set(re.findall(r"^(?:def|class) (\w+)", "\n".join(sources), re.MULTILINE))

        def likeness(cells: list[Cell]) -> int:
            code = (cell for cell in cells if cell.is_code)
            return sum(
                cell.source.strip() in sources or bool(cell.names & defined) for cell in code
            )

        best = max(_lessons(), key=likeness, default=[])
        return best if likeness(best) else []


SESSION = Session()


@cache
def watch() -> None:
    """From now on, follow this kernel's cells, and explain a `NameError` below its traceback."""
    if (shell := get_ipython()) is None:
        return

    def before(info: Any) -> None:
        if not is_headless():
            SESSION.begin(info.raw_cell, getattr(info, "cell_id", None), shell.user_ns)

    def after(result: Any) -> None:
        if is_headless() or result is None:
            return
        error = result.error_before_exec or result.error_in_exec
        SESSION.end(result.info.raw_cell, error, shell.user_ns)
        missing = [error.name] if isinstance(error, NameError) and error.name else []
        if missing and (advice := SESSION.cell_to_run(missing, shell.user_ns)):
            print(advice)

    shell.events.register("pre_run_cell", before)
    shell.events.register("post_run_cell", after)


@cache
def _lessons() -> list[list[Cell]]:
    return [read_cells(path) for path in sorted(NOTEBOOKS.glob("*.ipynb"))]


def _describe(cell: Cell, lesson: list[Cell]) -> str:
    if "check" in cell.names:
        return "the set-up cell, with the imports, at the top"
    text = "\n".join(each.source for each in lesson[: cell.number] if not each.is_code)
    heading = re.findall(r"^#+ (.*)", text, re.MULTILINE)[-1:]
    first_line = textwrap.shorten(cell.source.splitlines()[0], 45, placeholder=" ...")
    return f"the cell that begins `{first_line}`" + "".join(f' (under "{h}")' for h in heading)
