"""Lab 10: a pass manager, and the passes that clean up and fuse a lowered graph."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.pattern_matcher import (
    Match,
    PatternMatcherPass,
    fwd_only,
    register_replacement,
)
from torch.fx import GraphModule, Node
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

from course_utils.graphs import (
    CAST,
    RESHAPE,
    NamedPass,
    Stage,
    add_call,
    arguments,
    aten,
    calls,
    dtype_of,
    escapes,
    example_value,
    find_calls,
    has_effect,
    is_call,
    is_pointwise,
    propagate,
    same_kind,
    shape_of,
    source_of,
    tidy,
)
from course_utils.serving.kernels import add_rms_norm, rms_norm, swiglu, write_cache
from course_utils.torch_private.inductor import observing


def run_pipeline(
    gm: GraphModule, passes: Sequence[NamedPass], switches: Mapping[str, bool]
) -> list[Stage]:
    """Run the passes that are not switched off, and report what each did."""
    names = [a_pass.name for a_pass in passes]
    for name in switches:
        if name not in names:
            raise ValueError(f"No pass is named {name!r}. The passes: {', '.join(names)}.")
    stages = []
    for a_pass in passes:
        if not switches.get(a_pass.name, True):
            continue
        with observing(), GraphTransformObserver(gm, a_pass.name) as seen:
            rewrites = a_pass.run(gm)
        if a_pass.changes_shapes:
            propagate(gm)
        stages.append(Stage(a_pass.name, rewrites, seen.created_nodes, seen.erased_nodes, gm.code))
    return stages


def remove_noops(gm: GraphModule) -> int:
    """Shorten chains of reshapes, and drop calls that change nothing. Return how many have gone."""

    def widens(cast: Node) -> bool:
        old, new = dtype_of(source_of(cast)), dtype_of(cast)
        both_float = old.is_floating_point and new.is_floating_point
        return both_float and old.itemsize < new.itemsize

    def layout(node: Node) -> tuple[Any, ...]:
        return dtype_of(node), str(example_value(node).stride())

    before = len(calls(gm))
    for node in find_calls(gm, RESHAPE, CAST, aten.clone.default):
        source = source_of(node)
        if is_call(node, RESHAPE):
            if is_call(source, RESHAPE):
                source = source_of(source)
                node.update_arg(0, source)
            if shape_of(node) == shape_of(source):
                node.replace_all_uses_with(source)
            continue
        if escapes(node):  # the caller may write to it, so it needs memory of its own
            continue
        converts = dtype_of(node) != dtype_of(source)
        # Look past the first cast only if it widens. Any other may have rounded.
        if converts and is_call(source, CAST) and widens(source):
            source = source_of(source)
        if layout(node) == layout(source):  # a copy may be there to change the strides
            node.replace_all_uses_with(source)
    tidy(gm)
    return before - len(calls(gm))


def sink_views(gm: GraphModule) -> int:
    """Move reshapes from above pointwise ops to below them. Return the number of ops passed."""
    count = 0
    for node in filter(is_pointwise, calls(gm)):
        views = [source for source in node.all_input_nodes if len(shape_of(source)) > 1]
        if not views or not all(is_call(view, RESHAPE) for view in views):
            continue
        if any(len(view.users) > 1 for view in views):  # it would stay, and we would add another
            continue
        old, new = shape_of(source_of(views[0])), shape_of(node)
        if any(shape_of(view) != new for view in views):  # its source would broadcast differently
            continue
        if any(shape_of(source_of(view)) != old for view in views):  # they would not line up
            continue
        if old[-1:] != new[-1:]:  # a vector operand would meet other elements
            continue
        args = [source_of(arg) if arg in views else arg for arg in node.args]
        moved = add_call(node, node.target, *args, **node.kwargs)
        node.replace_all_uses_with(add_call(node, RESHAPE, moved, views[0].args[1]))
        count += 1
    tidy(gm)
    return count


def remove_redundant(gm: GraphModule) -> int:
    """Replace each call that repeats an earlier one. Return the number replaced."""
    first: dict[tuple[Any, str], Node] = {}
    count = 0
    for node in calls(gm):
        if has_effect(node):  # two random draws differ, even with the same arguments
            continue
        # As text, 1 differs from 1.0 and True, and 0.0 from -0.0. Nodes have unique names.
        key = node.target, repr((node.args, sorted(node.kwargs.items())))
        earlier = first.setdefault(key, node)
        # An escaping repeat stays, or the caller could get two results that share memory.
        if earlier is not node and not escapes(node):
            node.replace_all_uses_with(earlier)
            count += 1
    tidy(gm)
    return count


def fuse_swiglu(gm: GraphModule) -> int:
    """Turn each `silu(gate) * up` into `swiglu(gate, up)`, and return how many there were."""

    def fits(match: Match) -> bool:
        has_keywords = any(node.kwargs for node in match.nodes)  # the matcher overlooks `alpha`
        # The kernel neither broadcasts nor promotes, as `*` does.
        return same_kind(match.kwargs["gate"], match.kwargs["up"]) and not has_keywords

    def fused(gate: Tensor, up: Tensor) -> Tensor:
        return swiglu(gate, up)

    patterns = PatternMatcherPass()
    for search in (lambda gate, up: F.silu(gate) * up, lambda gate, up: up * F.silu(gate)):
        # In half precision SiLU is lowered with casts around it, which name the dtype.
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            examples = [torch.empty(2, 4, dtype=dtype), torch.empty(2, 4, dtype=dtype)]
            register_replacement(search, fused, examples, fwd_only, patterns, fits)
    count = patterns.apply(gm)
    tidy(gm)
    return count


def fuse_norms(gm: GraphModule) -> int:
    """Turn each RMSNorm into `rms_norm` or `add_rms_norm`, and return how many there were."""

    def unit(x: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

    def fits(match: Match) -> bool:
        x, weight, eps = (match.kwargs[name] for name in ("x", "weight", "eps"))
        if any(node.kwargs for node in match.nodes):  # the matcher overlooks `alpha`
            return False
        # A parameter matches anything, but the kernel takes a weight for each column, and a float.
        one_per_column = len(shape_of(weight)) == 1 and shape_of(x)[-1:] == shape_of(weight)
        return one_per_column and dtype_of(x) == dtype_of(weight) and isinstance(eps, float)

    def fused(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x, weight, eps)

    patterns, examples = PatternMatcherPass(), [torch.empty(2, 4), torch.empty(4)]
    for search in (
        lambda x, weight, eps: unit(x, eps) * weight,
        lambda x, weight, eps: weight * unit(x, eps),
    ):
        register_replacement(search, fused, examples, fwd_only, patterns, fits, {"eps": 0.123})
    count = patterns.apply(gm)
    for norm in find_calls(gm, rms_norm):
        total, weight, eps = arguments(norm).values()
        if not is_call(total, aten.add.Tensor) or total.kwargs:  # the kernel has no `alpha`
            continue
        if not weight < total:  # the new call stands at the sum, so the weight must exist there
            continue
        # The kernel neither broadcasts nor promotes, as `+` does.
        if all(same_kind(term, total) for term in total.args):
            both = add_call(total, add_rms_norm, *total.args, weight, eps)
            norm.replace_all_uses_with(add_call(total, operator.getitem, both, 0))
            total.replace_all_uses_with(add_call(total, operator.getitem, both, 1))
    tidy(gm)
    return count


def break_the_order(cache: Tensor) -> Tensor:
    """A program that goes wrong if repeats are merged after its write has been put in place."""
    before = cache.sum(0)
    write_cache(cache, cache[:1] + 1, torch.arange(1))
    return cache.sum(0) - before


what_patterns_miss = """
A pattern is a graph, and matches only that graph. The same formula can be lowered to others: with
its operands exchanged, with the mean over dimension 1 and not -1, with casts around it, or with a
view in the middle. Each is a silent miss, since the results stay right and only the speed is lost,
so a test that compares with eager cannot notice. I would compile each model that we serve and
assert the number of rewrites of every pass, which follows from its number of layers. I would also
assert that no rsqrt is left in the graph, which catches a norm that nobody had counted.
"""

what_patterns_miss_rubric = [
    "Names one edit that keeps the norm's value and changes its graph.",
    "Names a second such edit.",
    "Says that a pattern then misses silently, so that a comparison with eager cannot notice.",
    "Describes a test of the graph: of the number of rewrites, or of the ops that are left.",
]
