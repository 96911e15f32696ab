"""Weights as constants, for as long as they stay as they are.

They remain inputs of the captured graph. So one graph serves all the blocks of a model, and each
set of weights gets only its own copy of the last phases. A set that has changed gets a new copy.
"""

import copy
import ctypes
import gc
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from course_utils.compiler.watching import FREEZING, WATCHER
from course_utils.graphs import escapes
from course_utils.torch_private import compile_lock, inductor, version_of

SAMPLE = 16  # bytes


def freezing(
    gm: GraphModule, example_inputs: list[Any], finish: Callable[[GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    """A function of all the lowered graph's inputs. `finish` compiles one that has no weights.

    Only parameters are frozen. A buffer may be a cache that another graph writes.
    """
    placeholders = gm.graph.find_nodes(op="placeholder")
    # aot_autograd takes a subclass of Tensor apart, and then the positions are not ours.
    pairs = zip(placeholders, example_inputs, strict=False)
    are_frozen = [_is_a_weight(value) and not escapes(node) for node, value in pairs]
    if len(placeholders) != len(example_inputs) or not any(are_frozen):
        return finish(gm)
    positions = [index for index, is_frozen in enumerate(are_frozen) if is_frozen]
    others = [index for index, is_frozen in enumerate(are_frozen) if not is_frozen]
    versions: dict[Hashable, _Frozen] = {}

    def compiled_for(inputs: Sequence[Any]) -> Callable[..., Any]:
        weights = [inputs[index] for index in positions]
        key = tuple(map(id, weights))
        if (known := versions.get(key)) and known.still_has(weights):
            return known.run
        if known:
            del known
            versions.pop(key, None)
            gc.collect()  # a graph is full of cycles, and holds the weights that it packed
        with (
            compile_lock,
            WATCHER.get().stage(FREEZING),
            inductor.with_real_tensors(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            run = finish(_with_constants(gm, dict(zip(positions, weights, strict=True))))
        versions[key] = _Frozen(run, weights, on_loss=lambda _: versions.pop(key, None))
        return run

    compiled_for(example_inputs)  # now, while a pass can still add a guard
    return lambda *inputs: compiled_for(inputs)(*[inputs[index] for index in others])


def fingerprint(tensor: Tensor) -> Hashable:
    """It changes when the tensor moves, or is written to."""
    return tensor.data_ptr(), version_of(tensor), b"".join(_samples(tensor))


class _Frozen:
    """A compiled graph, and the fingerprints of its weights in a form that is quick to compare."""

    def __init__(self, run: Callable[..., Any], weights: list[Tensor], on_loss: Any) -> None:
        self.run = run
        self._references = [weakref.ref(weight, on_loss) for weight in weights]
        self._samples = [sample for weight in weights for sample in _samples(weight)]
        self._addresses, self._contents = list(map(Tensor.data_ptr, weights)), self._read(weights)

    def still_has(self, weights: list[Tensor]) -> bool:
        """The samples can be read only if nothing has moved."""
        has_not_moved = list(map(Tensor.data_ptr, weights)) == self._addresses
        return has_not_moved and self._read(weights) == self._contents

    def _read(self, weights: list[Tensor]) -> tuple[list[int], bytes]:
        return list(map(version_of, weights)), b"".join(self._samples)


def _is_a_weight(value: Any) -> bool:
    return type(value) is nn.Parameter and value.layout == torch.strided and not value.is_quantized


def _samples(tensor: Tensor) -> list[Any]:
    """Windows on its first and its last bytes. A write through `.data` leaves no other trace."""
    if not tensor.is_cpu or not tensor.numel():
        return []
    steps = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size, start = (steps + 1) * tensor.element_size(), tensor.data_ptr()
    window = ctypes.c_char * min(SAMPLE, size)
    return [window.from_address(at) for at in (start, start + size - ctypes.sizeof(window))]


def _with_constants(lowered: GraphModule, weights: dict[int, Tensor]) -> GraphModule:
    """A copy that holds the weights, with all that follows from them alone worked out."""
    gm = GraphModule(lowered, copy.deepcopy(lowered.graph))
    placeholders = gm.graph.find_nodes(op="placeholder")
    first = placeholders[-1].next
    for index, weight in weights.items():
        node = placeholders[index]
        gm.register_buffer(node.name, weight.detach())
        with gm.graph.inserting_before(first):
            node.replace_all_uses_with(gm.graph.get_attr(node.name), propagate_meta=True)
        gm.graph.erase_node(node)
    inductor.fold_constants(gm)
    return gm
