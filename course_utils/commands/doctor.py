"""Try each thing that the course needs, and say how to get what is missing."""

import importlib.metadata
import re
from collections.abc import Callable
from dataclasses import dataclass

import typer

from course_utils.requirements import (
    GET_GRAPHVIZ,
    GET_TORCH,
    SUPPORTED_TORCH,
    Requirement,
    find_compiler,
    is_supported_torch,
)

_REINSTALL = "In the course's folder: pip install -e ."


@dataclass(frozen=True)
class Need:
    name: str
    probe: Callable[[], str]  # describes what it found, or raises
    remedy: str = _REINSTALL
    required: bool = True


def _torch() -> str:
    import torch

    if not is_supported_torch(torch.__version__):
        raise RuntimeError(f"{torch.__version__} is not {' or '.join(SUPPORTED_TORCH)}")
    return str(torch.__version__)


def _dynamo() -> str:
    import torch

    torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)(torch.zeros(1))
    return "captures a graph"


def _graphviz() -> str:
    import pygraphviz

    pygraphviz.AGraph("digraph {}").draw(format="svg", prog="dot")
    return f"pygraphviz {pygraphviz.__version__}"


def _compiler() -> str:
    """A compiler may be there and still fail, for want of Python's headers or of OpenMP."""
    import torch

    from course_utils.torch_private.inductor import empty_cache, without_vectors

    if (compiler := find_compiler()) is None:
        raise RuntimeError("the one that Inductor would call is not on PATH")
    try:
        with empty_cache(), without_vectors():
            torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(64))
    except Exception as error:
        reasons = re.findall(r"error: .*", str(error)) or str(error).strip().splitlines()
        raise RuntimeError(f"Inductor fails with {compiler.name}: {reasons[0]}") from None
    return f"Inductor compiles with {compiler.name}"


def _met(need: Requirement) -> Callable[[], str]:
    def probe() -> str:
        if not need.is_met:
            raise RuntimeError(f"this machine lacks {need}")
        return "available"

    return probe


def _installed(*names: str) -> Callable[[], str]:
    return lambda: ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


NEEDS = [
    Need("torch", _torch, GET_TORCH),
    Need("torch.compile", _dynamo),
    Need("graph pictures", _graphviz, GET_GRAPHVIZ, required=False),
    Need("notebooks", _installed("jupyterlab", "ipykernel", "matplotlib")),
    Need(
        "grading a class",
        _installed("nbgrader", "jupytext"),
        "For instructors only. In the course's folder: pip install -e '.[instructor]'",
        required=False,
    ),
    Need(
        "C++ compiler",
        _compiler,
        f"For labs 15, 21 and 22, and parts of some others. {Requirement.COMPILER.remedy}",
        required=False,
    ),
    Need(
        "ranks",
        _met(Requirement.FORK),
        f"Without them labs 09, 13 and 14 simulate or skip a few cells. {Requirement.FORK.remedy}",
        required=False,
    ),
    Need(
        "oneDNN",
        _met(Requirement.ONEDNN),
        f"Without it labs 07 and 16 skip one step. {Requirement.ONEDNN.remedy}",
        required=False,
    ),
    Need("Triton", _installed("triton"), f"For lab 15. {Requirement.TRITON.remedy}", False),
    Need(
        "real models",
        _installed("transformers"),
        f"For lab 16. {Requirement.TRANSFORMERS.remedy}",
        required=False,
    ),
]


def examine() -> bool:
    """Print a line for each need. Return whether the labs can run."""
    ready = True
    for need in NEEDS:
        try:
            typer.echo(f"ok       {need.name}: {need.probe()}")
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            if isinstance(error, importlib.metadata.PackageNotFoundError):
                reason = f"{error.name} is not installed"
            label = "missing " if need.required else "optional"
            typer.echo(f"{label} {need.name}: {reason}\n         {need.remedy}")
            ready = ready and not need.required
    typer.echo("This machine can run the labs." if ready else "The labs cannot run here yet.")
    return ready
