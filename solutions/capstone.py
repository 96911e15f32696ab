"""Lab 16: a backend meets models that it was not written for."""

import bisect
import statistics
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.capstone.models import disagreement
from course_utils.capstone.passes import (
    STARTER,
    match_unit,
    open_kernels,
    pack_convolutions,
    pack_linears,
    put_channels_last,
)
from course_utils.graphs import (
    CASTS,
    Pass,
    arguments,
    calls,
    dtype_of,
    example_value,
    is_undisturbed,
    memory_of,
    op_name,
    other_factor,
    replace_with,
    same_kind,
    shape_of,
    source_of,
    tidy,
)
from course_utils.serving.kernels import rms_norm


def why_missed(gm: GraphModule, names: Sequence[str]) -> Counter[tuple[str, str]]:
    """For the chains that start and then break off, count each (name wanted, what was there)."""
    reasons: Counter[tuple[str, str]] = Counter()
    for node in (start for start in calls(gm) if op_name(start) == names[0]):
        for wanted in names[1:]:
            if len(node.users) != 1:
                reasons[wanted, f"{len(node.users)} users"] += 1
                break
            (node,) = node.users
            if op_name(node) != wanted:
                reasons[wanted, op_name(node) or "output"] += 1
                break
    return reasons


def fuse_cast_norms(gm: GraphModule) -> int:
    """Turn each RMSNorm that works in float32 between two casts into `rms_norm`."""

    def only_user(node: Node) -> Node | None:
        return next(iter(node.users)) if len(node.users) == 1 else None

    count = 0
    for up, eps, unit in filter(None, list(map(match_unit, calls(gm)))):
        down = only_user(unit)
        if down is None or op_name(up) not in CASTS or op_name(down) not in CASTS:
            continue
        x, product = source_of(up), only_user(down)
        # `y.type_as(unit)` is a cast that uses the unit, and is not a cast of it.
        if product is None or source_of(down) is not unit or dtype_of(up) != torch.float32:
            continue
        weight, dtype = other_factor(product, down), dtype_of(x)
        # The kernel computes in float32 and rounds to the dtype of x. The casts must do the same.
        if dtype not in (torch.float32, torch.bfloat16, torch.float16) or dtype_of(down) != dtype:
            continue
        # Another weight would broadcast, or promote the product.
        fits = dtype_of(weight) == dtype and shape_of(weight) == shape_of(x)[-1:]
        # A later view may need the old strides, and the kernel reads x later than `up` did.
        if fits and example_value(product).is_contiguous() and is_undisturbed(up, product):
            replace_with(product, rms_norm, x, weight, eps)
            count += 1
    tidy(gm)
    return count


def undo_inplace_adds(gm: GraphModule) -> int:
    """Turn each `a += b` whose write nobody can see into `a + b`."""
    count = 0
    for node in calls(gm):
        if op_name(node) != "add_":
            continue
        a, b, alpha = arguments(node).values()
        memory = memory_of(a)
        # `a + b` may promote where `a += b` does not. And the caller sees a write to an input.
        if not same_kind(a, b) or memory == "inputs":
            continue
        read_later = [n for n in gm.graph.nodes if n < node and any(u > node for u in n.users)]
        # An older name for this memory would go on showing the values from before the sum.
        is_unseen = all(memory_of(earlier) != memory for earlier in read_later)
        # Other strides could turn a later copy, such as `contiguous` makes, into an alias.
        if is_unseen and example_value(a).is_contiguous():
            replace_with(node, torch.add, a, b, alpha=alpha)
            count += 1
    tidy(gm)
    return count


def choose_passes(for_inductor: bool) -> list[Pass]:
    """The passes of your backend, in the order in which they run."""
    fusing: list[Pass] = [undo_inplace_adds, fuse_cast_norms, *STARTER]
    packing = [put_channels_last, pack_linears, pack_convolutions, open_kernels]
    return [*fusing, *packing] if for_inductor else fusing


def find_culprit(passes: Sequence[Pass], is_right: Callable[[Sequence[Pass]], bool]) -> int | None:
    """The index of the pass with which the model first goes wrong, or None if it never does."""

    def goes_wrong(count: int) -> bool:
        try:
            return not is_right(passes[:count])
        except Exception:
            return True

    if not goes_wrong(len(passes)):
        return None
    fewest = bisect.bisect_left(range(len(passes)), True, key=goes_wrong)
    if fewest == 0:
        raise ValueError("The model is wrong with no pass at all.")
    return fewest - 1


def time_fairly(
    candidates: Mapping[str, Callable[[Tensor], Tensor]],
    x: Tensor,
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, tuple[float, float]]:
    """For each candidate, the seconds of its first call and of a typical later one."""

    @torch.no_grad()
    def timed(name: str) -> tuple[float, Tensor]:
        start = clock()
        result = candidates[name](x)
        return clock() - start, result

    first = {name: timed(name) for name in candidates}
    _, expected = next(iter(first.values()))
    for name, (_, result) in first.items():
        if found := disagreement(expected, result):
            raise ValueError(f"{name} returns {found}, so its time means nothing.")
    turns = [{name: timed(name)[0] for name in candidates} for _ in range(rounds)]
    return {
        name: (seconds, statistics.median(turn[name] for turn in turns))
        for name, (seconds, _) in first.items()
    }


what_to_report = """
I would give all four latencies from one run, with the model, the input's shape, the dtype, the
machine and the number of threads, and say that each is a median of calls taken in turns whose
results were checked against eager. The fair baseline for my passes with Inductor is Inductor alone,
not eager, since most of the gain over eager may be Inductor's. I would give the first call's time
too, and say whether the caches were warm. The comparison also favours me in one way: my backend
assumes that the weights never change, and default Inductor does not, so I would say that, or time
Inductor with its own freezing as well. A difference smaller than that between two runs is no gain.
"""

what_to_report_rubric = [
    "Gives N from their own run, and says what it is compared with.",
    "Compares with Inductor alone, and not only with eager.",
    "Gives at least three conditions, such as the model, shape, dtype, threads, statistic or "
    "first call.",
    "Names one way in which the comparison favours them, such as frozen weights.",
]
