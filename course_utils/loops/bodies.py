"""Loop bodies: what one element of a result is, as an expression of the loops' variables."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import bytes_of, calls, example_value, is_view, source_of, written_by
from course_utils.loops.operators import can_generate, is_reduction, pointwise_form

Index = tuple[str | int, ...]  # for each dimension, a loop's variable or 0

MIN_WORK_FOR_THREADS = 100_000  # operations. Waking a thread costs about as much as doing these
MAX_DEPTH = 100  # of one expression, so that recursing over it stays within Python's limit

# The instructions that an operation takes for one element, roughly. Any other takes one.
INSTRUCTIONS = dict.fromkeys(("cos", "erf", "exp", "log", "sigmoid", "sin", "tanh"), 20)


class Value:
    """A part of a loop body. Values compare by identity."""

    dtype: torch.dtype = torch.float32  # lab 21 has no other

    @cached_property
    def variables(self) -> frozenset[str]:
        """Those of the loops around it that it depends on."""
        return frozenset()


@dataclass(frozen=True, eq=False)
class Constant(Value):
    number: float


@dataclass(frozen=True, eq=False)
class Load(Value):
    """One element of a tensor in memory. `tensor` has the shape and strides, and may be fake."""

    buffer: str
    tensor: Tensor
    index: Index

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset(entry for entry in self.index if isinstance(entry, str))


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """A pointwise operation, by its name in `FORMULAS`."""

    op: str
    operands: tuple[Value, ...]
    dtype: torch.dtype = field(default=torch.float32, repr=False)

    @cached_property
    def variables(self) -> frozenset[str]:
        return frozenset().union(*(operand.variables for operand in self.operands))


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """`body` for each value of `variable` below `size`, combined by "add" or "maximum"."""

    op: str
    variable: str
    size: int
    body: Value
    dtype: torch.dtype = field(default=torch.float32, repr=False)  # of the total

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.body.variables - {self.variable}


@dataclass(frozen=True)
class Kernel:
    """Loops that set each element of one new tensor. Its buffers are in0, in1, ... and out."""

    result: Tensor  # which has the shape and strides, and may be fake
    body: Value  # the element at `index`
    inputs: tuple[Node, ...] = ()

    @property
    def index(self) -> Index:
        return index_of(self.result)

    @property
    def loops(self) -> list[tuple[str, int]]:
        """Each one's variable and size, from the outermost in."""
        dims = [dim for dim, entry in enumerate(self.index) if entry]
        # Walk memory in order, unless rows are reduced: that must happen outside the last loop.
        if not any(isinstance(value, Reduce) for value in self.values):
            dims.sort(key=lambda dim: -self.result.stride()[dim])
        return [(str(self.index[dim]), self.result.shape[dim]) for dim in dims]

    @cached_property
    def values(self) -> list[Value]:
        """All the parts of the body, each after those that it uses."""
        found: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value not in found:
                for part in _parts_of(value):
                    visit(part)
                found[value] = None

        visit(self.body)
        return list(found)

    @property
    def buffers(self) -> dict[str, Tensor]:
        loads = {value.buffer: value.tensor for value in self.values if isinstance(value, Load)}
        return dict(sorted(loads.items(), key=lambda item: int(item[0].removeprefix("in"))))

    @cached_property
    def operations(self) -> int:
        """How many it carries out, if each value is computed only as often as it must be."""
        reductions = [value for value in self.values if isinstance(value, Reduce)]
        sizes = dict(self.loops) | {each.variable: each.size for each in reductions}
        counted = [value.variables for value in self.values if isinstance(value, Apply)]
        counted += [each.variables | {each.variable} for each in reductions]
        return sum(math.prod(sizes[name] for name in variables) for variables in counted)

    @property
    def is_worth_threads(self) -> bool:
        return self.operations >= MIN_WORK_FOR_THREADS

    @cached_property
    def name(self) -> str:
        """Kernels with one name can share their code, as those of a model's layers do."""
        layouts = [(t.shape, t.stride(), t.dtype) for t in (*self.buffers.values(), self.result)]
        return f"kernel_{hashlib.sha256(f'{layouts} {self}'.encode()).hexdigest()[:12]}"

    def __repr__(self) -> str:
        names = {value: f"t{number}" for number, value in enumerate(self.values)}
        lines = [f"{names[value]} = {_spelt(value, names)}" for value in self.values]
        return "\n".join([*lines, f"out{_subscript(self.index)} = {names[self.body]}"])


def index_of(tensor: Tensor) -> Index:
    """A dimension of size 1 needs no loop."""
    return tuple(0 if size == 1 else f"i{dim}" for dim, size in enumerate(tensor.shape))


class Lowering:
    """Builds one kernel's body. A node that is not `inlined` in it is loaded from memory."""

    def __init__(self, lower_node: Callable[..., Value], inlined: Callable[[Node], bool]) -> None:
        self.inputs: list[Node] = []
        self._lower_node, self._inlined = lower_node, inlined
        self._known: dict[tuple[Node, Index], Value] = {}
        self._numbers = count()

    def value_of(self, node: Node, index: Index) -> Value:
        """The node's element at the index. Asked again, it gives the same object."""
        tensor, index = example_value(node), tuple(index)
        if len(index) != tensor.dim():
            raise ValueError(f"{node} has the shape {tuple(tensor.shape)}, and the index {index}.")
        if (node, index) not in self._known:
            if self._inlined(node):
                self._known[node, index] = self._lower_node(node, index, self)
            else:
                self.inputs += [] if node in self.inputs else [node]
                value: Value = Load(f"in{self.inputs.index(node)}", tensor, index)
                if tensor.dtype == torch.bool:  # a view may hold any byte
                    value = Apply("ne", (value, Constant(0)))
                self._known[node, index] = value
        return self._known[node, index]

    def new_variable(self) -> str:
        return f"r{next(self._numbers)}"


def make_kernels(
    gm: GraphModule, stored: Collection[Node], lower_node: Callable[..., Value]
) -> dict[Node, Kernel]:
    """A kernel for each stored node, in the graph's order. The other loops are inlined in them."""
    stored = {*stored, *_too_deep_or_too_early(gm, stored)}
    kernels = {}
    for root in (node for node in gm.graph.nodes if node in stored):
        lowering = Lowering(lower_node, lambda node: node not in stored and can_generate(node))
        result = example_value(root)
        body = lower_node(root, index_of(result), lowering)
        kernels[root] = Kernel(result, body, tuple(lowering.inputs))
    return kernels


def bytes_moved(node: Node) -> int:
    """What a call reads and writes, if it touches each element once. A view moves nothing."""
    if is_view(node):
        return 0
    return bytes_of(node) + sum(map(_bytes_held, node.all_input_nodes))


def traffic(gm: GraphModule) -> int:
    return sum(map(bytes_moved, calls(gm)))


def fusion_cost(gm: GraphModule, stored: Collection[Node]) -> int:
    """The bytes that the kernels move, plus one for each instruction that inlining repeats.

    It raises a `ValueError` if these nodes are no valid choice.
    """
    for node in gm.graph.nodes:
        if node in stored and not can_generate(node):
            raise ValueError(f"{node} cannot be generated, so it can have no kernel.")
        if node not in stored and can_generate(node):
            for user in (user for user in node.users if not can_generate(user)):
                raise ValueError(
                    f"{user} cannot be generated, and reads {node}, which is not stored."
                )
    stored = {*stored, *_too_deep_or_too_early(gm, stored)}
    moved, runs = 0, Counter[Node]()
    for root in stored:
        computed, loaded = _contents_of_kernel(root, stored)
        moved += bytes_of(root) + sum(map(_bytes_held, loaded))
        runs.update(computed)
    return moved + sum((times - 1) * _instructions(node) for node, times in runs.items())


def _contents_of_kernel(root: Node, stored: Collection[Node]) -> tuple[dict[Node, int], set[Node]]:
    """How many times over the root's kernel computes each node, and the nodes that it loads."""
    computed, loaded, waiting = {root: 1}, set(), {root}
    while waiting:
        waiting.remove(user := max(waiting))  # the latest, whose own count is complete
        for node in user.all_input_nodes:
            if node in stored or not can_generate(node):
                loaded.add(node)
            else:
                times = computed[user] * max(_rows(user) // _rows(node), 1)
                computed[node] = max(computed.get(node, 0), times)
                waiting.add(node)
    return computed, loaded


def _rows(node: Node) -> int:
    return example_value(node).shape[:-1].numel()


def _instructions(node: Node) -> int:
    """For computing all of it once."""
    if is_reduction(node):
        return example_value(source_of(node)).numel()
    op, _ = pointwise_form(node)
    return INSTRUCTIONS.get(op, 1) * example_value(node).numel()


def _bytes_held(node: Node) -> int:
    """An expanded tensor has fewer than its shape says."""
    if not isinstance(tensor := example_value(node), Tensor):
        return 0
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _too_deep_or_too_early(gm: GraphModule, stored: Collection[Node]) -> list[Node]:
    """Inlining computes a node later, which is wrong if a write comes in between."""
    found, depths = [], dict[Node, int]()
    for node in calls(gm):
        if written_by(node):
            found += [each for each in depths if any(user > node for user in each.users)]
            depths.clear()
        elif can_generate(node) and node not in stored:
            depths[node] = 1 + max(
                (depths.get(each, 0) for each in node.all_input_nodes), default=0
            )
            if depths[node] == MAX_DEPTH:
                found.append(node)
                del depths[node]
    return found


def _parts_of(value: Value) -> tuple[Value, ...]:
    if isinstance(value, Reduce):
        return (value.body,)
    return tuple(value.operands) if isinstance(value, Apply) else ()


def _spelt(value: Value, names: dict[Value, str]) -> str:
    match value:
        case Constant(number):
            return repr(number)
        case Load(buffer, _, index):
            return f"{buffer}{_subscript(index)}"
        case Apply(op, operands):
            return f"{op}({', '.join(names[operand] for operand in operands)})"
        case Reduce(op, variable, size, body):
            return f"reduce({op}, {names[body]} for {variable} in range({size}))"
    raise TypeError(f"{value!r} is not one of lab 21's values.")


def _subscript(index: Index) -> str:
    return f"[{', '.join(map(str, index))}]"
