"""Subgraphs, and a factory for higher-order operators that run them."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx import GraphModule, symbolic_trace

from course_utils.graphs import calls, written_by
from course_utils.torch_private import (
    DispatchKey,
    FakeTensorMode,
    HigherOrderOperator,
    ProxyTorchDispatchMode,
    below_autograd,
)

Rule = Callable[..., Any]

_numbers = itertools.count(1)
_deferrals: list[None] = []


@dataclass(frozen=True)
class Placements:
    """How each input and each output of a subgraph is laid out across ranks."""

    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]


def subgraph_of(function: Callable[..., Any], placements: Placements | None = None) -> GraphModule:
    """Trace a function that returns a tuple of tensors and writes to nothing."""
    subgraph = symbolic_trace(function)
    if any(map(written_by, calls(subgraph))):
        raise ValueError("A subgraph may not write to a tensor.")
    subgraph.meta["placements"] = placements
    return subgraph


class Operator(HigherOrderOperator):
    """It is called as `op(subgraph, *operands)`, and returns a tuple of tensors."""

    def __call__(self, subgraph: GraphModule, *operands: Any) -> Any:
        return super().__call__(subgraph, *operands)


def make_operator(
    eager: Rule | None = None,
    fake: Rule | None = None,
    functional: Rule | None = None,
    proxy: Rule | None = None,
    autograd: Rule | None = None,
) -> Operator:
    """A new operator with these rules. Each rule gets the operator as its first argument."""
    # torch takes a rule only once, and finds an operator by its name.
    op = Operator(f"local_map{next(_numbers)}")
    registrations: list[tuple[Callable[[Rule], Any], Rule | None]] = [
        (op.py_impl(DispatchKey.CompositeExplicitAutograd), eager),
        (op.py_impl(FakeTensorMode), fake),
        (op.py_functionalize_impl, functional),
        (op.py_impl(ProxyTorchDispatchMode), proxy),
        (op.py_impl(DispatchKey.Autograd), autograd or _skip_autograd),
    ]
    for register, rule in registrations:
        if rule is not None:
            register(partial(rule, op))
    return op


def _skip_autograd(op: Operator, subgraph: GraphModule, *operands: Any) -> Any:
    with below_autograd():
        return op(subgraph, *operands)


@contextlib.contextmanager
def defer_inlining() -> Iterator[None]:
    """Ask operators to stay in one piece through autograd."""
    _deferrals.append(None)
    try:
        yield
    finally:
        _deferrals.pop()


def inlining_is_deferred() -> bool:
    return bool(_deferrals)
