"""Check that a result came from the work that was asked for. A decoy can satisfy any count."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import isfunction
from typing import Any

from torch import Tensor
from torch.fx import GraphModule

from course_utils.graphs import Tracker, calls, capture
from course_utils.graphs.behaviour import mismatch
from course_utils.graphs.meters import MATRIX_PRODUCTS, AfterEachOp
from course_utils.harness.expect import BasicFailure, require
from course_utils.harness.shortcuts import disarmed, forbidden_functions
from course_utils.torch_private import schemas, tree_leaves, tree_map_only
from course_utils.torch_private.engines import AOT_AUTOGRAD, DYNAMO
from course_utils.torch_private.errors import is_the_compilers

_PRODUCTS = (*MATRIX_PRODUCTS, "mv", "dot", "_scaled_dot_product_flash_attention_for_cpu")


@contextmanager
def without_the_compiler() -> Iterator[None]:
    """For a prediction. The compiler does nothing in this block, and to try it is a failure."""
    tried: list[str] = []
    try:
        with disarmed(forbidden_functions((DYNAMO, AOT_AUTOGRAD)), tried):
            yield
    finally:
        require(not tried, "Your function ran the compiler. It has to predict.")


def expect_all_captured(function: Callable[..., Any], *args: Any) -> None:
    """No Python runs before the graph, after it, or hidden in one of its calls."""
    try:
        gm, _ = capture(function, *args)
    except Exception as error:
        if not is_the_compilers(error):
            raise
        cause = str(error).partition("\n")[0]
        raise BasicFailure(f"A graph break leaves some of it to Python: {cause}") from error
    graphs = (module for module in gm.modules() if isinstance(module, GraphModule))
    for node in (node for graph in graphs for node in calls(graph)):
        hidden = f"Its graph calls {node.name}, which the compiler cannot see into."
        require(not _is_opaque(node.target), f"{hidden} Use PyTorch's own operations.")


def expect_products_in_graph(tracker: Tracker, function: Callable[..., Any], *args: Any) -> None:
    """Every matrix product runs in a graph that the tracker has, and the result is made of them."""
    running: list[GraphModule] = []
    outside: list[str] = []

    def spoil(op: Any, arguments: tuple[Any, ...], result: Any) -> None:
        name = op.overloadpacket.__name__.rstrip("_")
        if running and name in (*_PRODUCTS, "sum"):  # a product can be written with a sum
            (value, *_) = tree_leaves(result)
            value.copy_(_spoilt(value))
        elif name in _PRODUCTS:
            outside.append(name)

    usual = function(*args)
    with ExitStack() as stack:
        for gm in tracker.graphs:
            stack.enter_context(gm.register_forward_pre_hook(lambda gm, _: running.append(gm)))
            stack.enter_context(gm.register_forward_hook(lambda gm, *_: running.remove(gm)))
        with _BesideDynamo(spoil):
            spoilt = function(*args)
    require(not outside, f"It computes {len(outside)} matrix product(s) outside the graph.")
    same = "With other values from the graph's products, it is the same."
    require(mismatch(usual, spoilt), f"The result does not come from the graph. {same}")


def expect_graphs_matter(passes_with: Callable[[Any], object], runs: int) -> None:
    """A trial that passes with a true backend must fail with one whose graphs are wrong.

    They are wrong only for the trial's usual number of `runs`, so that a loop on data still ends.
    """
    count = itertools.count()

    def spoil(results: Any) -> Any:
        return tree_map_only(Tensor, _spoilt, results) if next(count) < runs else results

    def miscompile(gm: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        return lambda *args: spoil(gm(*args))

    try:
        passes_with(miscompile)
    except Exception:
        return
    same = "With other values from the backend's functions, it is the same."
    raise BasicFailure(f"The result does not come from the graphs. {same}")


class _BesideDynamo(AfterEachOp):
    """Under any other mode, a compiled function would run eagerly."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def _spoilt(value: Tensor) -> Tensor:
    """A factor alone would cancel in a quotient, and a term alone in a softmax."""
    return 1.5 * value + 1 if value.is_floating_point() else value


def _is_opaque(target: Any) -> bool:
    """Whether it is a custom op, or a function that Dynamo was told to leave in the graph."""
    if isfunction(target):
        return str(target.__module__).partition(".")[0] != "torch"
    return any(not schema.name.startswith(("aten::", "prims::")) for schema, _ in schemas(target))
