"""Where the driver tells what it is doing. `explain` listens, and otherwise nobody does."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

from torch.fx import GraphModule

LOWERING, FREEZING, C_COMPILER = "Lowering with aot_autograd", "Freezing", "The C compiler"


class Watcher:
    def stage(self, name: str, gm: GraphModule | None = None) -> AbstractContextManager[object]:
        """Around a stage of compiling. One that is a pass names its graph."""
        return nullcontext()

    def running(self, gm: GraphModule, run: Callable[..., object]) -> Callable[..., object]:
        """What to call in the place of the function that runs this finished graph."""
        return run

    def wrote(self, kernel: str, code: str) -> None:
        """One of lab 21's kernels, whose C the graph does not keep."""

    def takes_notice(self, sentences: tuple[str, ...], name_single_ops: bool) -> bool:
        """Whether it will pass on what was not compiled, so that no warning need."""
        return False


WATCHER = ContextVar("watcher", default=Watcher())  # noqa: B039  (it has no state)
