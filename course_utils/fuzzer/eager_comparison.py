"""Try a pass on one program, against eager PyTorch."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from course_utils.capstone.backend import take_weights
from course_utils.compiler.guards import Backend
from course_utils.errors import CourseError
from course_utils.graphs import Pass
from course_utils.graphs.behaviour import difference, observe, zeros_differ
from course_utils.harness.labs import Program
from course_utils.judges.passes import with_symbolic_trace
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.loops.operators import decomposed
from course_utils.serving.lowering import inference_backend
from course_utils.torch_private import BackendCompilerFailed, fresh_compiler, make_boxed_func

Graph = Literal["dynamo", "traced", "lowered", "held", "decomposed", "whole"]


class BadProgram(ValueError):
    """The program can tell nothing about a pass."""


def try_pass(
    a_pass: Pass | Backend, program: Callable[..., Any], *inputs: Any, graph: Graph = "dynamo"
) -> str | None:
    """Say how the program differs from eager once the pass has rewritten it, or return None.

    The pass gets Dynamo's graph, a symbolic trace, a lowered graph or a held one. In a trace, all
    the inputs but the first are layers. Only Dynamo's graph is tried with gradients. A code
    generator gets a decomposed graph, and must also keep the sign of each zero. With "whole", give
    a backend for `torch.compile` in place of a pass.
    """
    expect_a_graph(graph)
    with _quietly(), torch.set_grad_enabled(graph == "dynamo"):
        try:
            eager = observe(
                _again_and_again(program, program) if graph == "whole" else program, inputs
            )
        except Exception as error:
            raise BadProgram(f"The program itself raises {_brief(error)}") from error

        def fault_of(a_pass: Any) -> str | None:
            try:
                with fresh_compiler(), empty_kernel_folder():
                    after = observe(_compiled(a_pass, program, graph), inputs)
            except _PassFailed as failure:
                return _blame(failure)
            except BackendCompilerFailed as failure:
                if isinstance(failure.inner_exception, _PassFailed):
                    return _blame(failure.inner_exception)
                return f"The graph cannot be compiled: {_brief(failure.inner_exception)}"
            except Exception as error:
                return f"The rewritten graph raises {_brief(error)}"
            found: str | None = difference(eager, after)
            if not found and graph == "decomposed" and zeros_differ(eager.outputs, after.outputs):
                found = "returns a zero of the other sign"
            return found and f"The rewritten graph {found}."

        fault, harmless = fault_of(a_pass), _lower_only if graph == "whole" else lambda gm: 0
        if fault and (anyway := fault_of(harmless)):
            raise BadProgram(f"Even with no pass at all: {anyway}")
        return fault


def expect_a_graph(graph: str) -> None:
    if graph not in get_args(Graph):
        raise ValueError(f"graph must be one of {get_args(Graph)}, not {graph!r}.")


class _PassFailed(Exception):
    """Carries an error of the pass itself, as opposed to one of the graph that it made."""


def _compiled(a_pass: Any, program: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    def rewritten(gm: GraphModule) -> Callable[..., Any]:
        try:
            with torch.random.fork_rng(devices=[]):  # a pass may make a layer, which draws weights
                a_pass(gm)
        except Exception as error:
            raise _PassFailed(error) from error
        gm.recompile()
        return gm.forward

    def traced(*inputs: Any) -> Any:
        named = {f"input_{index}": value for index, value in enumerate(inputs)}
        gm, (x,) = with_symbolic_trace(Program(program, named))
        return rewritten(gm)(x)

    if graph == "whole":
        return _again_and_again(torch.compile(program, backend=a_pass), program)
    if graph == "traced":
        return traced
    if graph == "decomposed":
        return lambda *inputs: rewritten(decomposed(program, *inputs))(*inputs)
    backends = {
        "dynamo": lambda gm, _: rewritten(gm),
        "lowered": inference_backend(lambda gm, _: make_boxed_func(rewritten(gm))),
        "held": lambda gm, inputs: rewritten(take_weights(gm, inputs)[0]),
    }
    return torch.compile(program, backend=backends[graph], fullgraph=True, dynamic=False)


def _again_and_again(
    function: Callable[..., Any], program: Callable[..., Any]
) -> Callable[..., Any]:
    """What is compiled can go stale. So call it with other weights too, and then at other sizes."""

    def run(*inputs: Any) -> list[Any]:
        results = [function(*inputs)]
        for model in (each for each in inputs if isinstance(each, nn.Module)):
            model.load_state_dict({name: -value for name, value in model.state_dict().items()})
        results.append(function(*inputs))
        doubled = [_doubled(each) for each in inputs]
        try:
            program(*copy.deepcopy(doubled))
        except (RuntimeError, IndexError):
            return results
        return [*results, function(*doubled)]

    return run


def _doubled(value: Any) -> Any:
    """In its first dimension and its last."""
    if not isinstance(value, Tensor) or value.dim() < 2:
        return value
    return value.repeat(2, *[1] * (value.dim() - 2), 2)


_lower_only = inference_backend(lambda gm, _: make_boxed_func(gm.forward))


def _blame(failure: _PassFailed) -> str:
    (error,) = failure.args
    if type(error) is NotImplementedError and not error.args:  # an answer that is still a stub
        raise error from None
    if isinstance(error, CourseError):  # the machine lacks something, such as a compiler
        raise error from None
    return f"The pass raises {_brief(error)}"


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Odd programs make torch warn and log, and none of that is about the pass."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
