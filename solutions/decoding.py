"""Lab 23: a token at a time."""

import bisect
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from course_utils.compiler.piecewise import is_attention
from course_utils.graphs import calls, example_value, storage_id, written_by
from course_utils.labs.decoding import Cache, Recording


def cached_attention(
    q: Tensor, k: Tensor, v: Tensor, cache: Cache, sequences: Tensor, positions: Tensor
) -> Tensor:
    """Put each row's key and value in the cache, and return its attention over its sequence."""
    # All the writes come first, since a row may need the key of another row.
    cache.keys[sequences, positions] = k
    cache.values[sequences, positions] = v
    keys, values = cache.keys[sequences].transpose(1, 2), cache.values[sequences].transpose(1, 2)
    # A slice would put the position in a shape. A mask keeps it in the data.
    seen = torch.arange(keys.shape[2], device=q.device) <= positions.view(-1, 1, 1, 1)
    mixed = F.scaled_dot_product_attention(q.unsqueeze(2), keys, values, seen, enable_gqa=True)
    return mixed.squeeze(2)


def choose_cuts(gm: GraphModule) -> list[Node]:
    """The calls after which a new piece begins, in order."""
    values = {node: example_value(node) for node in gm.graph.nodes}
    memory = {node: storage_id(v) for node, v in values.items() if isinstance(v, Tensor)}
    last_read = {operand: node for node in gm.graph.nodes for operand in node.all_input_nodes}
    last_write = {memory.get(target): node for node in calls(gm) for target in written_by(node)}

    def is_safe(cut: Node) -> bool:
        crossing = [node for node, reader in last_read.items() if node <= cut < reader]
        if any(node not in memory for node in crossing):
            return False
        names = Counter(memory[node] for node in crossing)
        return not any(n > 1 and last_write.get(place, cut) > cut for place, n in names.items())

    cuts, is_due = [], False
    for node in calls(gm)[:-1]:
        is_due = is_due or is_attention(node)
        if is_due and is_safe(node):
            cuts.append(node)
            is_due = False
    return cuts


def piece_key(piece: GraphModule, inputs: list[Tensor]) -> Hashable:
    """A value that two pieces share only if the code compiled for one is right for the other."""
    numbers = {node: number for number, node in enumerate(piece.graph.nodes)}

    def describe(node: Node) -> Hashable:
        if node.op == "placeholder":  # its target is only a name
            return node.op
        # A bare number could be taken for a constant.
        operands = map_arg((node.args, node.kwargs), lambda operand: {"node": numbers[operand]})
        # To `==`, 1 is 1.0 and 0.0 is -0.0. And a slice has no hash before Python 3.12.
        return node.op, node.target, repr(operands)

    kinds = [(type(t), t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in inputs]
    memory = [storage_id(tensor) for tensor in inputs]
    return tuple(map(describe, piece.graph.nodes)), tuple(kinds), tuple(map(memory.index, memory))


def plan_memory(sizes: Mapping[Any, int], lives: Mapping[Any, range]) -> dict[Any, int]:
    """The offset of each buffer in one arena."""
    offsets: dict[Any, int] = {}
    placed: list[tuple[int, int, int, int]] = []  # bytes from and to, steps from and to, in order
    # Small buffers fit in the gaps that large ones leave, and not the other way round.
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        size, life, offset = sizes[buffer], lives[buffer], 0
        for low, high, start, stop in placed:
            if offset + size <= low:
                break
            if start < life.stop and life.start < stop:
                offset = max(offset, high)
        offsets[buffer] = offset
        bisect.insort(placed, (offset, offset + size, life.start, life.stop))
    return offsets


def padded_replay(
    step: Callable[..., Tensor], sizes: Sequence[int], padding: Sequence[Tensor]
) -> Callable[..., Tensor]:
    """A function that does what `step` does, by replaying a recording at one of these sizes."""
    # A smaller size takes the first rows of the same memory.
    fixed = [torch.stack([row] * max(sizes)) for row in padding]
    recordings = {size: Recording(step, *(each[:size] for each in fixed)) for size in sizes}

    def replayed(*inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        size = min((size for size in recordings if size >= rows), default=None)
        if size is None:
            return step(*inputs)
        for memory, given, row in zip(fixed, inputs, padding, strict=True):
            memory[:rows] = given
            memory[rows:size] = row  # or a row of an earlier call would act again
        recordings[size].replay()
        return recordings[size].result[:rows].clone()

    return replayed


what_limits_a_token = """
A step must read every weight once, so 16 GB at 2 TB/s takes 8 ms, and one sequence gets at most 125
tokens a second, however good the compiler is. In eager mode the 1,200 launches take 12 ms, so the
GPU waits for Python and gives 83, and a replay brings the step down to about 8 ms. With weights
of 4 bits the reading takes 2 ms, but an eager step still takes 12: quantisation gains nothing until
the step is replayed, and then it gains up to four times. Padding 5 rows to 8 costs almost nothing,
since the same weights are read once for all the rows and the arithmetic units are mostly idle. A
prompt of 2,000 rows is bound by arithmetic, so each row of padding costs as much as a real one, and
the launches that a replay would save are hidden behind the work.
"""
what_limits_a_token_rubric = [
    "Works out 8 ms to read the weights, or 125 tokens a second, and that no compiler beats it.",
    "Sees that eager is bound by 12 ms of launches, so 4-bit weights gain only with replay.",
    "Says that padding a few rows is nearly free, because all rows share one read of the weights.",
    "Says that a long prompt is bound by arithmetic, so padding costs and replay saves little.",
]
