"""What the stages assume of a graph's inputs, and what sees to it that each call is like that."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols, has_guarding_hint

from course_utils.compiler.notices import say_once
from course_utils.graphs import calls, example_value, written_by
from course_utils.torch_private import FakeTensor, compile_lock, dense_storage, is_in_a_transform

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

MAX_SIZES = 32  # for which one graph is compiled, by a compiler that needs fixed sizes


def fix_sizes(inputs: list[Any]) -> None:
    """Inside a backend, add guards so that another size gets another graph."""
    for size in inputs:
        if isinstance(size, torch.SymInt):
            int(size)


def fix_floats(captured: GraphModule) -> None:
    """After a model with another `eps`, Dynamo makes that an input, which no pattern matches."""
    for node in captured.graph.find_nodes(op="call_method", target="item"):
        value = example_value(node)
        if isinstance(value, torch.SymFloat) and has_guarding_hint(value):
            float(value)


def symbolic_sizes(inputs: list[Any]) -> list[int]:
    """The positions of the inputs that are sizes, and that no guard has fixed."""
    return [
        n for n, size in enumerate(inputs) if isinstance(size, torch.SymInt) and free_symbols(size)
    ]


def guarded(
    backend: Backend, captured: GraphModule, inputs: list[Any], takes_symbolic_sizes: bool = False
) -> Callable[..., Any]:
    """Compile the graph, now or at a call that suits the backend. Other calls run it as it is.

    No tracer guards on which inputs share memory. Lowering takes writes out, so a second input
    would not see them. And it finds the base of a returned view by the memory of the examples.
    """
    if any(isinstance(each, FakeTensor) for each in inputs):  # a kernel would find no memory
        return captured.forward
    fix_floats(captured)
    targets = (target for node in calls(captured) for target in written_by(node))
    written = _inputs_under(captured, targets)
    returned = _inputs_under(captured, captured.graph.output_node().all_input_nodes)
    sizes = symbolic_sizes(inputs)
    has_hints = all(has_guarding_hint(inputs[n]) for n in sizes)

    def obstacle(given: Sequence[Any]) -> str:
        if is_in_a_transform():
            return "under vmap, grad or forward-mode differentiation"
        if _are_shared(written, given):
            return "where it writes to memory that two inputs share"
        return ""

    versions: dict[tuple[int, ...], Callable[..., Any]] = {}
    suits = not sizes or (takes_symbolic_sizes and has_hints)
    if suits and not obstacle(inputs) and not _are_shared(returned, inputs, anywhere=True):
        sizes, versions[()] = [], backend(captured, inputs)

    def run(*given: Any) -> Any:
        key, why_not = tuple([given[n] for n in sizes]), obstacle(given)
        if key not in versions and not why_not:
            with compile_lock:
                if len(versions) == MAX_SIZES:
                    why_not = f"at new sizes, since it has been compiled for {MAX_SIZES}"
                elif key not in versions:
                    versions[key] = _for_this_call(backend, captured, given, sizes)
        if why_not:
            say_once(f"A graph runs uncompiled {why_not}.")
            return captured.forward(*given)
        return versions[key](*given)

    return run


def _for_this_call(
    backend: Backend, captured: GraphModule, given: Sequence[Any], sizes: list[int]
) -> Callable[..., Any]:
    """Compile a copy in which the sizes are numbers, for inputs that share no memory."""
    gm, kept = GraphModule(captured, copy.deepcopy(captured.graph)), []
    for index, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        if isinstance(given[index], int):
            _put_in_its_place(given[index], node)
        else:
            kept.append(index)
    for node in gm.graph.nodes:
        node.meta = {key: node.meta[key] for key in node.meta.keys() & {"stack_trace", "custom"}}
    gm.recompile()
    examples = [
        _apart(given[n]) if _are_shared([n], given, anywhere=True) else given[n] for n in kept
    ]
    compiled = backend(gm, examples)
    return lambda *inputs: compiled(*[inputs[index] for index in kept])


def _put_in_its_place(number: int, node: Node) -> None:
    for user in list(node.users):
        operands = user.args, user.kwargs
        user.args, user.kwargs = map_arg(operands, lambda each: number if each is node else each)
    node.graph.erase_node(node)


def _apart(tensor: Tensor) -> Tensor:
    """An example like it, in memory of its own. Only a parameter's values are ever looked at."""
    if isinstance(tensor, torch.nn.Parameter):
        return tensor
    with torch.no_grad():
        memory = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=tensor.device)
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        other = tensor.new_empty(0).set_(memory, *layout).requires_grad_(tensor.requires_grad)
    return other if tensor.is_leaf else other.as_strided(tensor.shape, tensor.stride())


def _inputs_under(captured: GraphModule, nodes: Iterable[Node]) -> list[int]:
    """The positions of the inputs whose memory these nodes have."""
    memory = {dense_storage(example_value(node)) for node in nodes} - {None}
    placeholders = enumerate(captured.graph.find_nodes(op="placeholder"))
    return [index for index, node in placeholders if dense_storage(example_value(node)) in memory]


def _are_shared(positions: list[int], inputs: Sequence[Any], anywhere: bool = False) -> bool:
    """Whether one of these inputs overlaps another, or with `anywhere`, has the same storage."""
    if not positions:
        return False
    memory = list(map(dense_storage, inputs))
    counts = Counter(memory)
    shared = (i for i in positions if counts[memory[i]] > 1)
    pairs = ((i, j) for i in shared for j, other in enumerate(memory) if other == memory[i])
    return any(i != j and (anywhere or _may_overlap(inputs[i], inputs[j])) for i, j in pairs)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """Of two views of one piece of memory. aot_autograd too can tell contiguous ones apart."""
    first, second = sorted((a, b), key=lambda view: view.storage_offset())
    are_plain = a.is_contiguous() and b.is_contiguous() and a.dtype == b.dtype
    return not are_plain or first.storage_offset() + first.numel() > second.storage_offset()
