"""An IPython shell that runs a notebook's cells for their definitions."""

import ast
import builtins
import pdb
import tempfile
from collections.abc import Collection
from typing import Any

from IPython.core import debugger
from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from traitlets.config import Config

from course_utils.notebook.cells import is_stub_definition, names_in

_BINDING = (ast.Assign, ast.AnnAssign, ast.FunctionDef, ast.ClassDef)
# These install packages, run other programs or tidy the notebook, and define nothing.
_IGNORED_MAGICS = {
    *("pip", "uv", "conda", "mamba", "micromamba", "bash", "sh", "script", "cmd", "sx", "system"),
    *("load_ext", "reload_ext", "autoreload", "aimport", "config", "debug", "pdb"),
    *("reset", "reset_selective", "xdel"),
}


class LoadingShell(InteractiveShell):
    """Magics work, but shell commands and `%pip` do nothing, and errors are not printed."""

    exercises: Collection[str] = ()
    _only_definitions = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._waiting: list[tuple[str, ast.stmt, str]] = []  # a missing name, a statement, its cell

    def load_cell(self, source: str, only_definitions: bool = False) -> ExecutionResult:
        self._only_definitions = only_definitions  # IPython passes no argument on to the nodes
        return self.run_cell(source)

    async def run_ast_nodes(
        self,
        nodelist: list[ast.stmt],
        cell_name: str,
        interactivity: str = "none",
        compiler: Any = compile,
        result: Any = None,
    ) -> bool:
        """Go on after an error, such as the use of a GPU or a file that only the student has."""
        first_error = None
        for node in nodelist:
            name = getattr(node, "name", None)
            would_undo_an_answer = (
                name in self.exercises and name in self.user_ns and is_stub_definition(node)
            )
            if not would_undo_an_answer and (_is_definition(node) or not self._only_definitions):
                error = await self._run_statement(node, cell_name, compiler)
                first_error = first_error or error
        await self._catch_up(compiler)
        result.error_before_exec, result.error_in_exec = None, first_error
        return first_error is not None

    async def _run_statement(
        self, node: ast.stmt, cell: str, compiler: Any
    ) -> BaseException | None:
        result = ExecutionResult(None)
        await super().run_ast_nodes([node], cell, "none", compiler, result)
        error = result.error_before_exec or result.error_in_exec
        if isinstance(error, NameError) and error.name and isinstance(node, _BINDING):
            self._waiting.append((error.name, node, cell))
        return error

    async def _catch_up(self, compiler: Any) -> None:
        """Rerun what failed for want of a name from a later cell that the student ran first."""
        while ready := next((each for each in self._waiting if each[0] in self.user_ns), None):
            self._waiting.remove(ready)
            missing, node, cell = ready
            if not names_in(ast.unparse(node)).binds <= self.user_ns.keys():  # or it is outdated
                await self._run_statement(node, cell, compiler)
                self._waiting = [each for each in self._waiting if each[:2] != (missing, node)]

    def system(self, cmd: str) -> None:
        pass

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        return []

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> Any:
        if magic_name not in _IGNORED_MAGICS:
            return super().run_line_magic(magic_name, line, _stack_depth + 1)

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> Any:
        if magic_name not in _IGNORED_MAGICS:
            return super().run_cell_magic(magic_name, line, cell)

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        return None, "agg"

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        pass


def _is_definition(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return not any(isinstance(part, ast.Call) for part in ast.walk(node))
    return isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom)


def make_shell() -> LoadingShell:
    """A shell that keeps nothing on disk."""
    with tempfile.TemporaryDirectory() as profile:
        config = Config(HistoryManager={"enabled": False})
        shell = LoadingShell.instance(config=config, ipython_dir=profile)
    shell.db = {}
    # Nobody is at the keyboard. So a debugger goes straight on, and a prompt gets an empty line.
    pdb.set_trace = debugger.set_trace = lambda *args, **kwargs: None
    builtins.input = lambda prompt="": ""
    return shell
