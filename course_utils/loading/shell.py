"""An IPython shell that runs a notebook's cells for their definitions."""

from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config


class LoadingShell(InteractiveShell):
    """Magics work, but shell commands (and so `%pip`) do nothing, and errors are not printed."""

    def system(self, cmd: str) -> None:
        pass

    def getoutput(self, cmd: str, split: bool = True, depth: int = 0) -> Any:
        return []

    def enable_matplotlib(self, gui: str | None = None) -> tuple[None, str]:
        return None, "agg"

    def showtraceback(self, *args: Any, **kwargs: Any) -> None:
        pass


def make_shell() -> InteractiveShell:
    return LoadingShell.instance(config=Config(HistoryManager={"enabled": False}))
