"""An IPython shell that runs a notebook's cells for their definitions."""

import ast
import tempfile
from typing import Any

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell
from traitlets.config import Config

# These install packages, run other programs or adjust the notebook, and define nothing.
_IGNORED_MAGICS = {
    *("pip", "uv", "conda", "mamba", "micromamba", "bash", "sh", "script", "cmd", "sx", "system"),
    *("load_ext", "reload_ext", "autoreload", "aimport", "config", "debug", "pdb"),
}


class LoadingShell(InteractiveShell):
    """Magics work, but shell commands and `%pip` do nothing, and errors are not printed."""

    _only_definitions = False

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
        """After an error, such as the import of a package that is not here, go on defining."""
        first_error = None
        for node in nodelist:
            if _is_definition(node) or not (first_error or self._only_definitions):
                await super().run_ast_nodes([node], cell_name, "none", compiler, result)
                first_error = first_error or result.error_before_exec or result.error_in_exec
        result.error_before_exec, result.error_in_exec = None, first_error
        return first_error is not None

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
    return shell
