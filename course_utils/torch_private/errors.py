"""See through the compiler's errors, to what went wrong in the program and where."""

import builtins
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import FrameSummary, walk_tb
from types import FrameType
from unittest.mock import patch

import torch
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._subclasses.fake_tensor import FakeTensor

_OF_THE_PROGRAM = re.compile(r"""(?:: got|raised exception) (\w+)\((?:(['"])(.*)\2)?""")
_UNDEFINED = re.compile(r"Failed to find name `(\w+)`")
_IN_THE_GRAPH = "steps_in_the_graph"
_PLACE = re.compile(r'File "(.*)", line (\d+), in (\S+)')


def is_the_compilers(error: BaseException) -> bool:
    return isinstance(error, TorchDynamoException)


def unwrapped(error: BaseException) -> BaseException:
    """A backend's own error, in place of the one that Dynamo puts around it."""
    return error.inner_exception if isinstance(error, BackendCompilerFailed) else error


def as_in_eager(error: BaseException) -> BaseException:
    """The error that the program would have raised by itself, if Dynamo's tells of one."""
    if not is_the_compilers(error := unwrapped(error)):
        return error
    text = str(error)
    if found := _UNDEFINED.search(text):
        return NameError(f"name {found[1]!r} is not defined", name=found[1])
    if found := _OF_THE_PROGRAM.search(text):
        sizes = re.findall(r"FakeTensor\(\.\.\.,[^()]* size=(\([^()]*\))", text[: found.start()])
        shapes = f"\nThe shapes in that call are {' and '.join(sizes)}." * bool(sizes)
        kind = vars(builtins).get(found[1], RuntimeError)
        return kind((found[3] or "").replace("\\n", "\n") + shapes)
    return error.__cause__ if isinstance(error.__cause__, TypeError) else error


def without_advice(error: BaseException) -> str:
    """Dynamo's message goes on with pages that are meant for its own developers."""
    ends = r"\n\s*(?:Hint:|Developer debug context|from user code)"
    return re.split(ends, str(error))[0] if hasattr(error, "real_stack") else str(error)


def places_of(error: BaseException) -> list[FrameSummary]:
    """Its traceback, with the lines that Dynamo was reading, or that a graph's code stands for."""
    steps = [*walk_tb(error.__traceback__), *vars(error).get(_IN_THE_GRAPH, ())]
    places = []
    for frame, number in steps:
        place = FrameSummary(frame.f_code.co_filename, number, frame.f_code.co_qualname)
        places += [place, *_lines_behind(frame, place.line or "")]
    return places + list(getattr(error, "real_stack", None) or ())


@contextmanager
def errors_unlogged() -> Iterator[None]:
    """Fake tensors and graphs each print a page about an error before they pass it on."""

    def keep_the_traceback(*_: object, **__: object) -> None:
        if error := sys.exception():  # which the graph is about to erase
            vars(error)[_IN_THE_GRAPH] = list(walk_tb(error.__traceback__))

    of_fakes = patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True)
    with of_fakes, patch.object(torch.fx.graph_module, "print", keep_the_traceback, create=True):
        yield


def _lines_behind(frame: FrameType, line: str) -> list[FrameSummary]:
    if frame.f_code is InstructionTranslatorBase.run.__code__:
        return [frame.f_locals["self"].frame_summary()]
    if not frame.f_code.co_filename.startswith("<eval_with_key>"):
        return []
    graph = getattr(frame.f_locals.get("self"), "graph", None)
    made = (node for node in getattr(graph, "nodes", ()) if re.match(rf"{node.name}\b", line))
    places = _PLACE.findall(next((node.stack_trace or "" for node in made), ""))
    return [FrameSummary(file, int(number), name) for file, number, name in places]
