"""The passes keep values, and may change strides. This looks after the calls that mind,
and hands the caller its results laid out as the program would have.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import (
    add_call,
    aten,
    calls,
    draws_random,
    dtype_of,
    escapes,
    example_value,
    is_call,
    op_name,
    propagate,
    source_of,
    storage_id,
    tidy,
)
from course_utils.torch_private import tree_leaves

_INDIFFERENT = ("aten", "prims", "serving", "_c10d_functional")

Boxed = Callable[[list[Any]], Any]


def reads_raw_memory(node: Node) -> bool:
    """Whether the call is a view that only one layout allows. No copy could stand in for that."""
    if is_call(node, aten.view.dtype):
        return dtype_of(node).itemsize != dtype_of(source_of(node)).itemsize
    return op_name(node).startswith(("as_strided", "view_as_complex"))


def copy_complex_views(gm: GraphModule) -> int:
    """Turn each `view_as_complex` into a call that takes any strides, if nothing else reads raw
    memory. Some models rotate their queries and keys as complex numbers.
    """
    views = list(filter(reads_raw_memory, calls(gm)))
    if not all(is_call(view, aten.view_as_complex.default) and not escapes(view) for view in views):
        return 0
    for view in views:
        parts = [add_call(view, aten.select.int, source_of(view), -1, index) for index in (0, 1)]
        view.replace_all_uses_with(add_call(view, aten.complex.default, *parts))
    tidy(gm)
    return len(views)


def note_layouts(gm: GraphModule) -> None:
    """Before the passes: store with each call that minds the strides of its operands."""
    for node in filter(_minds, calls(gm)):
        node.meta["layouts"] = [_layout(operand) for operand in _operands(node)]


def restore_layouts(gm: GraphModule) -> int:
    """Copy each operand that is laid out otherwise by now. Return the number of copies."""
    count = 0
    for node in calls(gm):
        for index, old in enumerate(node.meta.get("layouts", ())):
            operand = _operands(node)[index]
            if _will_do(node, operand, old):
                continue
            node.replace_input_with(operand, _packed(node, operand, old[0]))
            propagate(gm)
            count += 1
    tidy(gm)
    return count


@dataclass(frozen=True)
class OutputLayout:
    """Results that share one piece of new memory, with the strides and the offset of each."""

    size: int  # in bytes
    places: dict[int, tuple[tuple[int, ...], int]]  # by the result's position


def output_layouts(gm: GraphModule) -> list[OutputLayout]:
    """Results that are views of inputs have none, since aot_autograd makes those again."""
    inputs = map(example_value, gm.graph.find_nodes(op="placeholder"))
    given = {storage_id(value) for value in inputs if isinstance(value, Tensor)}
    groups: dict[int, dict[int, Any]] = defaultdict(dict)
    for index, node in enumerate(tree_leaves(gm.graph.output_node().args[0])):
        value = example_value(node) if isinstance(node, Node) else node
        if isinstance(value, Tensor) and storage_id(value) not in given:
            groups[storage_id(value)][index] = value
    found = []
    for group in groups.values():
        size = next(iter(group.values())).untyped_storage().nbytes()
        places = {index: (v.stride(), v.storage_offset()) for index, v in group.items()}
        if all(type(number) is int for number in tree_leaves((size, places))):
            found.append(OutputLayout(size, places))
    return found


def restoring_outputs(
    layouts: list[OutputLayout], compiled: Callable[..., Any], gm: GraphModule
) -> Callable[..., Any]:
    """Copy results that have other strides by now, have come apart, or have become constants."""
    constants = {storage_id(tensor) for tensor in (*gm.buffers(), *gm.parameters())}

    def run(*inputs: Any) -> list[Any]:
        results = list(compiled(*inputs))
        for layout in layouts:
            memory = {storage_id(results[index]) for index in layout.places}
            is_laid_out = all(results[i].stride() == s for i, (s, _) in layout.places.items())
            if len(memory) > 1 or memory & constants or not is_laid_out:
                _lay_out(results, layout)
        return results

    run._boxed_call = getattr(compiled, "_boxed_call", False)  # type: ignore[attr-defined]
    return run


def _packed(before: Node, operand: Node, strides: tuple[int, ...]) -> Node:
    """A copy with no gaps, whose dimensions lie in the same order as these strides have them."""
    order = _order(strides)
    packed = add_call(before, aten.permute.default, operand, order)
    packed = add_call(before, aten.clone.default, packed, memory_format=torch.contiguous_format)
    return add_call(
        before, aten.permute.default, packed, [order.index(d) for d in range(len(order))]
    )


def _minds(node: Node) -> bool:
    """Attention needs whole rows, a draw fills memory in order, and others' kernels are unknown."""
    is_attention = op_name(node).startswith("_scaled_dot_product")
    return _is_foreign(node.target) or draws_random(node) or is_attention


def _is_foreign(op: Any) -> bool:
    return getattr(op, "namespace", "aten") not in _INDIFFERENT


def _op_of(node: Node) -> Any:
    return node.args[0] if op_name(node).startswith("auto_functionalized") else node.target


def _will_do(node: Node, operand: Node, old: Any) -> bool:
    new = _layout(operand)
    if old is None or new is None or old == new:
        return True
    # A functionalised write finds its view in the base by strides and an offset.
    if operand in tree_leaves(node.kwargs.get("_all_bases")):
        return False
    if _is_foreign(_op_of(node)):
        return old[0] == new[0]
    same_rows = (old[0][-1:] == (1,)) == (new[0][-1:] == (1,))
    return same_rows and _order(old[0]) == _order(new[0])


def _operands(node: Node) -> list[Node]:
    return [leaf for leaf in tree_leaves((node.args, node.kwargs)) if isinstance(leaf, Node)]


def _layout(node: Node) -> tuple[tuple[int, ...], int] | None:
    """The strides and the offset, if they are fixed. A size of 1 has no stride to speak of."""
    value = example_value(node)
    if not isinstance(value, Tensor) or any(
        type(n) is not int for n in (*value.shape, *value.stride())
    ):
        return None
    strides = tuple(0 if n == 1 else s for n, s in zip(value.shape, value.stride(), strict=True))
    return strides, int(value.storage_offset())


def _order(strides: tuple[int, ...]) -> list[int]:
    """The dimensions from the outermost in memory to the innermost."""
    return sorted(range(len(strides)), key=lambda dim: -(strides[dim] or math.inf))


def _lay_out(results: list[Any], layout: OutputLayout) -> None:
    first = results[next(iter(layout.places))]
    memory = first.new_empty(layout.size // first.element_size())
    for index, (strides, offset) in layout.places.items():
        value = results[index]
        base = memory if value.dtype == memory.dtype else memory.view(value.dtype)
        results[index] = base.as_strided(value.shape, strides, offset)
        copy_into(results[index], value)


def copy_into(target: Tensor, value: Tensor) -> Tensor:
    """`copy_`, for a target that may be expanded. Each element of its memory is written once."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    target[once] = value[once]
    return target
