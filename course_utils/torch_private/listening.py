"""Listen to Dynamo and to Inductor while they compile."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from traceback import StackSummary
from types import CodeType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch._functorch.config
import torch._inductor.config
from torch._dynamo import convert_frame, lookup_backend
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

__all__ = ["Call", "lookup_backend", "to_dynamo", "to_inductor"]

marks: list[Callable[[], None]] = []  # Inductor's generated Python calls these


class Call(NamedTuple):
    """One that Inductor's generated Python makes."""

    name: str
    code: str  # empty for a library's
    is_a_fallback: bool
    origins: list[Node]
    bytes: int
    reads: set[str]  # the names of buffers
    writes: dict[str, int]  # with their bytes


@contextmanager
def to_dynamo(
    on_break: Callable[[StackSummary, str], None],
    on_recompile: Callable[[CodeType, list[str]], None],
    on_limit: Callable[[], None],
) -> Iterator[None]:
    def breaking(log: Any, self: Any, options: Any, reason: str, exc: Any) -> None:
        if not exc.logged:
            on_break(getattr(exc, "real_stack", None) or TracingContext.extract_stack(), str(exc))
        log(self, options, reason, exc)

    def recompiling(find: Any, entries: Any, frame: Any, *args: Any, **kwargs: Any) -> Any:
        on_recompile(frame.f_code, reasons := find(entries, frame, *args, **kwargs))
        return reasons

    def limiting(test: Any, *args: Any) -> Any:
        if (verdict := test(*args))[0]:
            on_limit()
        return verdict

    with (
        _around(InstructionTranslatorBase, "log_graph_break", breaking),
        _around(convert_frame, "get_and_maybe_log_recompilation_reasons", recompiling),
        _around(convert_frame, "exceeds_recompile_limit", limiting),
    ):
        yield


@contextmanager
def to_inductor(
    stage: Callable[[str, GraphModule | None], AbstractContextManager[Any]],
    on_call: Callable[[object, Call | None], Callable[[], None]],
) -> Iterator[None]:
    """`on_call` hears of each call in a graph, and then of its end. What it returns runs there."""
    from torch._inductor import ir
    from torch._inductor.codegen.cpp import CppScheduling
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import Scheduler
    from torch._inductor.virtualized import V

    def mark(call: Call | None) -> None:
        marks.append(on_call(V.graph, call))
        module = f"__import__('sys').modules[{__name__!r}]"
        V.graph.wrapper_code.writeline(f"{module}.marks[{len(marks) - 1}]()")

    def kernel(define: Any, self: Any, code: str, nodes: Any, *args: Any, **kwargs: Any) -> str:
        name = define(self, code, nodes, *args, **kwargs)
        mark(_call(name, code.replace("KERNEL_NAME", name), False, nodes))
        return name

    def library(write: Any, self: Any, each: Any) -> None:
        if not isinstance(each.node, ir.MultiOutput):
            name = str(each.node.op_overload or each.node.python_kernel_name)
            mark(_call(name, "", isinstance(each.node, ir.FallbackKernel), [each]))
        write(self, each)

    def ending(write: Any, self: Any) -> None:
        write(self)
        mark(None)

    def a_pass(apply: Any, self: Any, function: Any) -> Any:
        with stage(self.passname, self.gm):
            return apply(self, function)

    def as_a_stage(name: str) -> Callable[..., Any]:
        def timed(method: Any, *args: Any, **kwargs: Any) -> Any:
            with stage(name, None):
                return method(*args, **kwargs)

        return timed

    hooks: list[tuple[Any, str, Any]] = [
        (CppScheduling, "define_kernel", kernel),
        (Scheduler, "codegen_extern_call", library),
        (Scheduler, "codegen", ending),
        (GraphTransformObserver, "apply_gm_pass", a_pass),
        (GraphTransformObserver, "apply_graph_pass", a_pass),
        (GraphLowering, "run", as_a_stage("Lowering to loops")),
        (GraphLowering, "codegen", as_a_stage("Scheduling, and writing C++")),
        (GraphLowering, "compile_to_module", as_a_stage("The C++ compiler")),
    ]
    with ExitStack() as stack:
        # A graph from a cache would tell us nothing, and one with our marks must get into none.
        stack.enter_context(torch._inductor.config.patch(fx_graph_cache=False, cpp_wrapper=False))
        stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
        stack.callback(marks.clear)
        for hook in hooks:
            stack.enter_context(_around(*hook))
        yield


def _call(name: str, code: str, is_a_fallback: bool, nodes: list[Any]) -> Call:
    from torch._inductor.utils import get_dtype_size
    from torch._inductor.virtualized import V

    def size(buffer: Any) -> int:
        if not buffer.has_tensor_output():
            return 0
        elements = V.graph.sizevars.optimization_hint(buffer.get_numel(), fallback=1)
        return elements * get_dtype_size(buffer.get_dtype())

    parts = [part for node in nodes for part in node.get_nodes()]
    origins = {origin for part in parts for origin in part.node.origins}
    if not code:  # a library's call also has the origins of its operands
        own = {origin for origin in origins if str(origin.target) == name}
        origins = {parts[0].node.origin_node or max(own or origins)} if origins else origins
    made = (each for part in parts for each in part.get_outputs())
    writes = {
        b.get_name(): size(b.node) for b in made if b.get_name() not in V.graph.removed_buffers
    }
    used = [(d.name, d.numbytes_hint()) for part in parts for d in part.read_writes.reads]
    inside = {name for part in parts for name in part.get_buffer_names()}
    reads = {name: size for name, size in sorted(used) if name not in inside}
    moved = sum(reads.values()) + sum(writes.values())
    return Call(name, code, is_a_fallback, sorted(origins), moved, set(reads), writes)


def _around(owner: Any, name: str, wrapper: Callable[..., Any]) -> AbstractContextManager[Any]:
    """The wrapper gets the original, and then its arguments."""
    original = getattr(owner, name)
    return patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
