"""Write a small program as text, from choices that hypothesis can make and later simplify."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from hypothesis import strategies as st

Option = TypeVar("Option")

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn"

# Things that happen to a tensor, or around it, in the middle of a pattern.
DISTURBANCES = (
    "{0}.add_(1)",
    "torch.set_grad_enabled(False)",
    "{0}[0].mul_(2)",
    "{0}[..., 0] = 1",
    "F.relu({0}, inplace=True)",
    "{0}.transpose_(-1, -2)",
    "torch.neg({0}.detach().flip(0), out={0})",
    "{0}.detach().clamp_(max=0.5)",
    "F.dropout({0})",
    "{0}.exp()",
)


@dataclass(frozen=True)
class Source:
    """A function named `program`, and the statements that make its inputs."""

    inputs: tuple[tuple[str, str], ...]
    body: tuple[str, ...]

    @property
    def parameters(self) -> str:
        return ", ".join(name for name, _ in self.inputs)

    @property
    def text(self) -> str:
        function = "\n    ".join([f"def program({self.parameters}):", *self.body])
        making = "\n".join(f"{name} = {how}" for name, how in self.inputs)
        return f"{function}\n\n\ntorch.manual_seed(0)\n{making}"

    def load(self) -> tuple[Callable[..., Any], list[Any]]:
        """The function and its inputs. This seeds torch's generator."""
        names: dict[str, Any] = {}
        exec(f"{IMPORTS}\n{self.text}", names)
        return names["program"], [names[name] for name, _ in self.inputs]


class Writer:
    """The first option of every choice is the plainest, which is where shrinking leads."""

    def __init__(self, choose: Callable[[Sequence[Any]], Any]) -> None:
        self._choose = choose
        self._inputs: dict[str, str] = {}
        self._lines: list[str] = []
        self._extras: list[str] = []

    def pick(self, *options: Option) -> Option:
        return self._choose(options)

    def usually(self, plain: Option, *others: Option) -> Option:
        """Most programs must stay near enough to a pattern for a pass to rewrite them."""
        return self.pick(*others) if self.pick(False, False, False, True) else plain

    def input(self, name: str, how: str) -> None:
        """Offer an input. It is left out unless a line mentions it."""
        self._inputs[name] = how

    def tensor(self, name: str, shape: Sequence[int], suffix: str = "") -> None:
        self.input(name, f"torch.randn({tuple(shape)}){suffix}")

    def line(self, text: str) -> None:
        self._lines.append(text)

    def share(self, *names: str) -> None:
        """Perhaps give one of these values another user."""
        if form := self.usually("", "{0}", "{0}.sum()"):
            self._extras.append(form.format(self.pick(*names)))

    def disturb(self, *names: str) -> None:
        """Perhaps write to one of these values, or do something else with an effect."""
        if form := self.usually("", *DISTURBANCES):
            self.line(form.format(self.pick(*names)))

    def finish(self, *results: str) -> Source:
        body = (*self._lines, f"return {', '.join((*results, *self._extras))}")
        used = set(re.findall(r"(?<![.\w])\w+", " ".join(body)))
        return Source(tuple(item for item in self._inputs.items() if item[0] in used), body)


Family = Callable[[Writer], Source]


@st.composite
def programs(draw: st.DrawFn, families: Sequence[Family]) -> Source:
    writer = Writer(lambda options: draw(st.sampled_from(options)))
    return writer.pick(*families)(writer)
