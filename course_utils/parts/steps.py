"""A pass, with the conditions under which a driver may run it."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule


@dataclass(frozen=True)
class Step:
    name: str
    run: Callable[[GraphModule], int]
    after: tuple[str, ...] = ()  # the steps that must come earlier
    setting: str | None = None  # the setting that switches it on
    device: str | None = None  # the type of device that it is written for
    inference_only: bool = False
    static_only: bool = False
