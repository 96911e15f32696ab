"""Hand the caller its results as the program would have, whatever the passes did inside."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import example_value, storage_id
from course_utils.torch_private import tree_leaves

Boxed = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Promise:
    """Results that share one piece of new memory, with the strides and the offset of each."""

    size: int  # in bytes
    places: dict[int, tuple[tuple[int, ...], int]]  # by the result's position


def promises(gm: GraphModule) -> list[Promise]:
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
            found.append(Promise(size, places))
    return found


def keeping(promised: list[Promise], compiled: Boxed, gm: GraphModule) -> Boxed:
    """Copy results that have other strides by now, have come apart, or have become constants."""
    constants = {storage_id(tensor) for tensor in (*gm.buffers(), *gm.parameters())}

    def run(inputs: list[Any]) -> list[Any]:
        results = list(compiled(inputs))
        for promise in promised:
            memory = {storage_id(results[index]) for index in promise.places}
            is_laid_out = all(results[i].stride() == s for i, (s, _) in promise.places.items())
            if len(memory) > 1 or memory & constants or not is_laid_out:
                _lay_out(results, promise)
        return results

    run._boxed_call = getattr(compiled, "_boxed_call", False)  # type: ignore[attr-defined]
    return run


def _lay_out(results: list[Any], promise: Promise) -> None:
    device = results[next(iter(promise.places))].device
    memory = torch.UntypedStorage(promise.size, device=device)
    for index, (strides, offset) in promise.places.items():
        value = results[index]
        results[index] = value.new_empty(0).set_(memory, offset, value.shape, strides)
        once = tuple(slice(None) if stride else slice(1) for stride in strides)
        results[index][once] = value[once]
