"""Inductor's private names: decompositions, freezing, writes in place and generated code.

Inductor takes seconds to import, so each function imports what it needs.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor.config as config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._subclasses.fake_tensor import unset_fake_temporarily as with_real_tensors
from torch.fx import GraphModule

__all__ = [
    "compile_with_inductor",
    "decompositions",
    "empty_cache",
    "fold_constants",
    "freeze",
    "generated_code",
    "hold_weights",
    "observing",
    "with_real_tensors",
    "without_vectors",
    "write_in_place",
]

_SCALED_PRODUCTS = {
    getattr(torch.ops.aten, name).default
    for name in ("addbmm", "addmm", "addmv", "addr", "baddbmm")
}
# These would become ops that only Inductor's own back end runs well.
_LEFT_WHOLE = {
    torch.ops.aten.max_pool2d_with_indices.default,
    torch.ops.aten.max_pool3d_with_indices.default,
}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Inductor's table, without the entries that give other results than eager does."""
    from torch._inductor.decomposition import select_decomp_table

    with config.patch(fallback_random=True):  # or they would draw other numbers
        table = dict(select_decomp_table())
    for op in _LEFT_WHOLE:
        table.pop(op, None)
    for op in table.keys() & _SCALED_PRODUCTS:
        table[op] = partial(_unless_scaled_by_zero, table[op])
    return table


def _unless_scaled_by_zero(formula: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """With `beta=0`, eager never reads that operand. A formula would turn its NaN into more."""
    is_ignored = 0 in (kwargs.get("beta"), kwargs.get("alpha"))
    return NotImplemented if is_ignored else formula(*args, **kwargs)


@contextmanager
def observing() -> Iterator[None]:
    """Outside this block, a `GraphTransformObserver` records nothing."""
    with config.patch({"trace.provenance_tracking_level": 1}):
        yield


def hold_weights(gm: GraphModule, inputs: list[Any], buffers: bool) -> list[Any]:
    """Make a Dynamo graph own its parameters, and perhaps its buffers. Return the other inputs.

    Dynamo does this itself if `config.freezing` was on when it began, which is too early for a
    backend to arrange. The new guards keep the graph from being used for other weights.
    """
    left, first = [], next(node for node in gm.graph.nodes if node.op != "placeholder")
    for node, value in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
        source = node._dynamo_source
        if isinstance(value, torch.nn.Parameter):
            gm.register_parameter(node.name, value)
        elif buffers and isinstance(value, torch.Tensor) and "._buffers[" in source.name:
            gm.register_buffer(node.name, value)
        else:
            left.append(value)
            continue
        gm._param_name_to_source[node.name] = source  # type: ignore[operator]
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        with gm.graph.inserting_before(first):
            node.replace_all_uses_with(gm.graph.get_attr(node.name), propagate_meta=True)
        gm.graph.erase_node(node)
    gm.recompile()
    return left


def freeze(captured: GraphModule, gm: GraphModule, inputs: list[Any]) -> list[int]:
    """Inductor's `freeze`, which changes `gm`. Return the positions of the inputs that it kept."""
    from torch._inductor import freezing

    # Two of its steps are left out. Its search for common subexpressions takes 0.0 for -0.0. Its
    # patterns make oneDNN calls, and no setting stops them once the process has registered them.
    with (
        patch.object(freezing, "fx_graph_cse", lambda graph: graph),
        patch.object(freezing, "freezing_passes", lambda gm, inputs: None),
    ):
        _, kept = freezing.freeze(captured, gm, inputs)
    return kept


def fold_constants(gm: GraphModule) -> None:
    """The last step of Inductor's `freeze`."""
    from torch._inductor.constant_folding import constant_fold

    constant_fold(gm)


@contextmanager
def without_vectors() -> Iterator[None]:
    """Inductor writes plain loops, and so does not spend seconds on trying the CPU's vectors."""
    from torch._inductor import cpu_vec_isa

    with patch.object(cpu_vec_isa, "valid_vec_isa_list", list):
        yield


@contextmanager
def empty_cache() -> Iterator[None]:
    """Inductor caches what it compiles in this block, in a folder that starts empty."""
    from torch._inductor.utils import fresh_cache

    with config.patch(fx_graph_cache=True, force_disable_caches=False), fresh_cache():
        yield


def generated_code(program: Callable[..., Any], *args: Any) -> str:
    """The Python module that Inductor writes for a program, with plain loops. Nothing is run."""
    from torch._inductor.utils import get_code

    with without_vectors(), config.patch(fx_graph_cache=False, cpp_wrapper=False), torch.no_grad():
        sources = get_code(torch.compile(program, fullgraph=True, dynamic=False), *args)
    torch._dynamo.reset()  # what it has cached for the program does nothing
    return next(source for source in sources if "def call(" in source)


def compile_with_inductor(gm: GraphModule, inputs: list[Any], lowered: bool) -> Any:
    """Hand over Dynamo's graph, or a lowered one, for which the result is boxed."""
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    return compile_fx_inner(gm, inputs, is_inference=True) if lowered else compile_fx(gm, inputs)


def write_in_place(gm: GraphModule) -> int:
    """Turn each `auto_functionalized` call back into its op, copying only what must be kept."""
    from torch._inductor.fx_passes import post_grad, reinplace

    count = sum(str(node.target).startswith("auto_functionalized") for node in gm.graph.nodes)
    # Left to itself it also makes collectives work in place, under the feet of another lane.
    with patch.dict(reinplace.inplaceable_ops, clear=True):
        reinplace.reinplace_inplaceable_ops_core(gm.graph)
    # This hands a call's marks on to whichever node replaces its result, even an old one.
    marks = {node: dict(node.meta.get("custom", {})) for node in gm.graph.nodes}
    post_grad.decompose_auto_functionalized(gm.graph)
    for node, custom in marks.items():
        node.meta["custom"] = custom
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
        if node.args[0] is node.args[1] and not node.users:
            gm.graph.erase_node(node)
    gm.recompile()
    return count
