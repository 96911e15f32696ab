"""Given to lab 24: runs that leave no trace, in float64 too, and the price of storing a value."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from course_utils.graphs import aten, example_value
from course_utils.torch_private import TorchDispatchMode, tree_leaves, tree_map_only

Function = Callable[..., Any]
ErrorOf = Callable[[Collection[Node]], float]


def outputs_of(
    function: Function, inputs: Sequence[Any], compiled: Function | None = None
) -> list[Tensor]:
    """All that one call gives: its results, and then its inputs and buffers as it left them.

    With `compiled`, that is called in the function's place. The call has no gradients and gets
    copies of the inputs. The random generator is put back afterwards, and so are the model, or the
    modules and tensors that the function names. State inside other objects is not seen.
    """
    with _set_aside(function, inputs) as (copies, state):
        results = (function if compiled is None else compiled)(*copies)
        return [_as_real(tensor).clone() for tensor in _tensors([results, copies, state()])]


def exact_outputs_of(function: Function, inputs: Sequence[Any]) -> list[Tensor]:
    """The same list, had every op worked in float64, and no cast rounded anything."""
    with _set_aside(function, inputs) as (copies, state):
        with _Shadows() as shadows, _without_onednn():
            results = function(*copies)
        tensors = _tensors([results, copies, state()])
        return [shadows.of(_as_real(tensor)).clone() for tensor in tensors]


class _Shadows(TorchDispatchMode):
    """Runs each op a second time, on a float64 shadow of each tensor's memory.

    The program itself sees only its own tensors. So it picks the same eps and mask value for their
    dtype as it does in eager, and draws the same random numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._memory = WeakKeyDictionary[torch.UntypedStorage, dict[torch.dtype, Tensor]]()

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return torch.view_as_complex(self.of(torch.view_as_real(tensor)))
        storage, dtype = tensor.untyped_storage(), tensor.dtype
        known = self._memory.setdefault(storage, {})
        # `out=` may have made the storage grow.
        if dtype not in known or len(known[dtype]) < storage.nbytes() // dtype.itemsize:
            known[dtype] = tensor.new_empty(0).set_(storage).to(_widest(dtype), copy=True)
        return known[dtype].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        shadowed = tree_map_only(Tensor, self.of, (args, kwargs))
        wide_args, wide_kwargs = tree_map_only(torch.dtype, _widest, shadowed)
        results = op(*args, **kwargs)
        exact = results if _draws(op) else op(*wide_args, **wide_kwargs)
        for result, value in zip(tree_leaves(results), tree_leaves(exact), strict=True):
            # A shape that depends on the data, as that of `nonzero`, has to be eager's.
            if isinstance(result, Tensor) and result.shape == value.shape:
                self.of(result).copy_(value)
        return exact if isinstance(exact, float) else results


def _draws(op: Any) -> bool:
    """Attention has the tag for the sake of a dropout that its CPU kernel never does."""
    return torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()


def _widest(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


@contextmanager
def _without_onednn() -> Iterator[None]:
    """It has ops of its own, as for an LSTM, which take no float64."""
    onednn: Any = torch.backends.mkldnn
    was_enabled, onednn.enabled = onednn.enabled, False
    try:
        yield
    finally:
        onednn.enabled = was_enabled


@contextmanager
def _set_aside(
    function: Function, inputs: Sequence[Any]
) -> Iterator[tuple[list[Any], Callable[[], list[Tensor]]]]:
    """Give copies of the inputs, and a way to list the function's state, which is then restored.

    A model cannot be copied instead, since its compiled form would still use the original.
    """
    held = list(_held_by(function, {}))
    modules = [each for each in held if isinstance(each, nn.Module)]
    tensors = [each for each in held if isinstance(each, Tensor)]

    def state() -> list[Tensor]:
        now = _held_by(function, {})
        return [t for t in now if isinstance(t, Tensor) and not isinstance(t, nn.Parameter)]

    with torch.no_grad(), torch.random.fork_rng(devices=[]), ExitStack() as stack:
        for tensor in tensors:
            stack.callback(_put_back, tensor, tensor.clone())
        for module in modules:
            # A call may also replace an attribute, or an entry in the table of buffers.
            tables = [value for value in vars(module).values() if type(value) is dict]
            for table in (vars(module), *tables):
                stack.callback(_refill, table, dict(table))
        yield copy.deepcopy(tree_map_only(Tensor, Tensor.detach, list(inputs))), state


def _held_by(thing: Any, seen: dict[int, Any]) -> Iterator[nn.Module | Tensor]:
    """The modules and tensors in a model, or that a function names, each once."""
    if id(thing) in seen:
        return
    seen[id(thing)] = thing
    parts: Any = []
    if isinstance(thing, Tensor):
        yield thing
    elif isinstance(thing, nn.Module):
        yield thing
        parts = [*thing.buffers(recurse=False), *thing.parameters(recurse=False), *thing.children()]
        parts += [value for value in vars(thing).values() if isinstance(value, Tensor)]
    elif inspect.ismethod(thing):
        parts = thing.__self__
    elif isinstance(thing, partial):
        parts = [thing.func, thing.args, thing.keywords]
    elif inspect.isfunction(thing) and not (thing.__module__ or "").startswith("torch."):
        names = inspect.getclosurevars(thing)
        parts = [dict(names.nonlocals), dict(names.globals), thing.__defaults__]
    for part in tree_leaves(parts):
        yield from _held_by(part, seen)


def _put_back(tensor: Tensor, before: Tensor) -> None:
    """A needless write would make a compiler that has frozen the tensor start again."""
    if not (torch.equal(tensor, before) or tensor.isclose(before, 0, 0, equal_nan=True).all()):
        tensor.copy_(before)


def _refill(table: dict[str, Any], before: dict[str, Any]) -> None:
    table.clear()
    table.update(before)


def _tensors(nest: Any) -> list[Tensor]:
    """A number becomes a tensor. Anything else, such as None, is left out."""
    leaves = tree_leaves(nest)
    return [torch.as_tensor(leaf) for leaf in leaves if isinstance(leaf, Tensor | int | float)]


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def values_of(gm: GraphModule) -> list[Node]:
    """A graph's inputs and calls."""
    return [node for node in gm.graph.nodes if node.op != "output"]


def bytes_moved(gm: GraphModule, narrow: Collection[Node]) -> int:
    """The traffic to and from memory, if `narrow` are in bfloat16 and the rest in float32."""
    total = 0
    for node in values_of(gm):
        elements, width = example_value(node).numel(), 2 if node in narrow else 4
        total += elements * width  # it is written once
        for user in node.users:
            total += elements * width
            # A product takes operands of one dtype. So a kernel of its own reads the narrow one
            # and writes a wide copy, which the product then reads.
            if user.target is aten.mm.default and node in narrow:
                is_mixed = any(operand not in narrow for operand in user.all_input_nodes)
                total += elements * (4 + 4) * is_mixed
    return total


def storage_error(gm: GraphModule, inputs: Sequence[Tensor]) -> ErrorOf:
    """A function from the nodes that are stored in bfloat16 to the result's relative error.

    All else is in float64, so that the figure is the same on any processor.
    """
    exact = gm(*inputs)

    def error_of(narrow: Collection[Node]) -> float:
        result = _Narrowed(gm, set(narrow)).run(*inputs)
        return ((result - exact).norm() / exact.norm()).item()

    return error_of


class _Narrowed(Interpreter):
    def __init__(self, gm: GraphModule, narrow: set[Node]) -> None:
        super().__init__(gm, garbage_collect_values=False)
        self._narrow = narrow

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        return value.bfloat16().double() if node in self._narrow else value
