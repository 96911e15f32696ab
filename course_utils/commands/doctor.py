"""Try each thing that the course needs, and say how to get what is missing."""

import importlib.metadata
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
    if (compiler := find_compiler()) is None:
        raise RuntimeError("none is on PATH, or named by CXX")
    return compiler.name


def _installed(*names: str) -> Callable[[], str]:
    return lambda: ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


NEEDS = [
    Need("torch", _torch, GET_TORCH),
    Need("torch.compile", _dynamo),
    Need("graph pictures", _graphviz, GET_GRAPHVIZ, required=False),
    Need("notebooks", _installed("jupyterlab", "ipykernel", "matplotlib")),
    Need(
        "grading",
        _installed("nbgrader", "jupytext"),
        "For instructors only. In the course's folder: pip install -e '.[instructor]'",
        required=False,
    ),
    Need(
        "C++ compiler",
        _compiler,
        f"For labs 15 and 16. {Requirement.COMPILER.remedy}",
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
            typer.echo(f"missing  {need.name}: {reason}\n         {need.remedy}")
            ready = ready and not need.required
    typer.echo("This machine can run the labs." if ready else "The labs cannot run here yet.")
    return ready
