"""The course's driver with the references of labs 10 to 14 and 21 to 23, for inference."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from functools import partial, wraps
from typing import Any

import torch
from torch.fx import GraphModule

from course_utils.codegen.decompositions import decompositions
from course_utils.codegen.parts import Parts, Products
from course_utils.codegen.stretches import generate_kernels
from course_utils.codegen.target import suits_kernels
from course_utils.codegen.writes import write_in_place
from course_utils.compiler.driver import Compiler
from course_utils.compiler.notices import say_once
from course_utils.compiler.packing import pack_weights
from course_utils.compiler.piecewise import compile_in_pieces
from course_utils.graphs import calls, dtype_of, op_name
from course_utils.graphs.passes import NamedPass, Pass, Phase, named
from course_utils.labs.freezing import fuse_int8_products
from course_utils.loops.c_code import REQUIRES
from course_utils.requirements import shortfall
from course_utils.serving.lanes import is_on_one_lane
from course_utils.serving.tasks import Machine
from solutions import (
    backend_pipeline,
    collectives,
    decoding,
    freezing,
    loop_codegen,
    moe_fusions,
    products,
)
from solutions.compiler import experts, parallel

DEFAULTS = {
    "piecewise": False,  # the first call is shorter, and each later one a little longer
    "freezing": False,  # it keeps a packed copy of the weights
    "peephole": True,
    "redundant_nodes": True,
    "quantization": True,
    "patterns": True,
    "sequence_parallelism": False,  # norm weights and residuals must be the same on every rank
    "merged_linears": True,
    "constant_folding": True,
    "sink_split": True,
    "matmul_all_reduce": True,
    "grouped_swiglu": True,
    "fused_experts": True,
    "packed_weights": True,
    "multistream": True,
    "writes_in_place": True,
    "generate_kernels": True,  # where there is a C compiler
}

PARTS = Parts(
    Products(**{part.name: getattr(products, part.name) for part in fields(Products)}),
    decoding.plan_memory,
    loop_codegen.compile_c,
)


class CompilerBackend(Compiler):
    """Use it as `torch.compile(model, backend=CompilerBackend(freezing=True))`, under `no_grad`.

    Each keyword of `DEFAULTS` is a switch. `machine` describes the hardware to the scheduler.
    """

    def __init__(self, *, machine: Machine | None = None, **settings: bool) -> None:
        for name, value in settings.items():
            if name not in DEFAULTS:
                known = ", ".join([*DEFAULTS, "machine"])
                raise ValueError(f"CompilerBackend has no setting {name!r}. It has: {known}.")
            if not isinstance(value, bool):
                raise TypeError(f"The setting {name} must be True or False, not {value!r}.")
        if not isinstance(machine, Machine | None):
            raise TypeError(f"The setting machine must be a Machine, not {machine!r}.")
        if "generate_kernels" not in settings and (missing := shortfall("It", REQUIRES)):
            say_once(f"CompilerBackend generates no kernels. {missing}")
            settings["generate_kernels"] = False
        self.settings: Mapping[str, bool] = DEFAULTS | settings
        self._machine = machine or Machine()
        passes = _passes(self.settings, self._machine)
        freezes = self.settings["freezing"]
        super().__init__(passes, _runner, decompositions, None, freezes, self._needs_only_kernels)

    def __call__(self, captured: GraphModule, inputs: list[Any], **extras: Any) -> Any:
        if extras:
            raise ValueError(f"Give settings to CompilerBackend(...), not as {', '.join(extras)}.")
        if self.settings["piecewise"]:
            answers = decoding.choose_cuts, decoding.piece_key
            return compile_in_pieces(super().__call__, captured, inputs, *answers)
        return super().__call__(captured, inputs)

    def _needs_only_kernels(self, captured: GraphModule) -> bool:
        """The passes of labs 11 to 14 need fixed sizes."""
        is_quantized = any("quantize" in op_name(node) for node in calls(captured))
        needs_passes = is_quantized or experts.has_experts(captured)
        is_plain = not needs_passes and parallel.is_serial(captured, self._machine)
        return self.settings["generate_kernels"] and suits_kernels(captured) and is_plain


def _runner(gm: GraphModule) -> Callable[..., Any]:
    return gm.forward if is_on_one_lane(gm) else partial(parallel.run_on_lanes, gm)


def _passes(settings: Mapping[str, bool], machine: Machine) -> list[NamedPass]:
    """Those that are switched on, in order."""

    # The code generator does better with a formula than with a fused op. But lab 13's passes look
    # for fused norms, and lab 12's for fused gates.
    def wants_norms(gm: GraphModule) -> bool:
        return settings["sequence_parallelism"] or not gets_kernels(gm)

    def wants_gates(gm: GraphModule) -> bool:
        return experts.has_experts(gm) or not gets_kernels(gm)

    def gets_kernels(gm: GraphModule) -> bool:
        return settings["generate_kernels"] and suits_kernels(gm)

    def without_kernels(run: Pass) -> Pass:
        return _only_if(lambda gm: not gets_kernels(gm), run)

    gates = _only_if(wants_gates, backend_pipeline.fuse_swiglu)
    all_reduces = _only_if(parallel.has_collectives, collectives.fuse_matmul_all_reduce)
    kernels = wraps(generate_kernels)(partial(generate_kernels, parts=PARTS))
    lowered: list[tuple[str, Pass]] = [
        # `sink_views` would move the casts of half precision away from the pattern.
        ("patterns", _only_if(_has_half_precision, gates)),
        ("peephole", backend_pipeline.remove_noops),
        ("peephole", backend_pipeline.sink_views),
        ("peephole", backend_pipeline.remove_noops),
        ("redundant_nodes", backend_pipeline.remove_redundant),
        ("quantization", freezing.lift_quantize),
        ("quantization", freezing.combine_quantize),
        ("quantization", fuse_int8_products),
        ("patterns", _only_if(wants_norms, backend_pipeline.fuse_norms)),
        ("patterns", gates),
        ("sequence_parallelism", parallel.for_all_ranks(collectives.shard_norms)),
        ("sequence_parallelism", parallel.for_all_ranks(collectives.shard_add_norms)),
        ("sequence_parallelism", parallel.for_all_ranks(collectives.keep_residual_sharded)),
    ]
    frozen: list[tuple[str, Pass]] = [
        ("merged_linears", without_kernels(freezing.merge_linears)),
        ("constant_folding", freezing.fold_constants),
        ("redundant_nodes", backend_pipeline.remove_redundant),
        ("sink_split", _only_if(wants_gates, experts.group_experts)),
        ("matmul_all_reduce", all_reduces),
        ("grouped_swiglu", _only_if(wants_gates, moe_fusions.fuse_grouped_swiglu)),
        ("fused_experts", _only_if(wants_gates, experts.fuse_experts)),
        ("packed_weights", without_kernels(pack_weights)),
    ]
    final: list[tuple[str, Pass]] = [
        ("multistream", partial(parallel.schedule_lanes, machine=machine)),
        ("writes_in_place", write_in_place),
        ("generate_kernels", _only_if(_has_no_schedule, kernels)),
    ]
    phases = {Phase.LOWERED: lowered, Phase.FROZEN: frozen, Phase.FINAL: final}
    return [
        named(run, phase, changes_shapes=phase is not Phase.FINAL)
        for phase, rows in phases.items()
        for switch, run in rows
        if settings[switch]
    ]


def _only_if(test: Callable[[GraphModule], bool], run: Pass) -> Pass:
    return wraps(run)(lambda gm: run(gm) if test(gm) else 0)


def _has_no_schedule(gm: GraphModule) -> bool:
    """Kernels compute nodes later than they stand, which would upset one."""
    if not (is_serial := is_on_one_lane(gm)):
        say_once("A graph that is spread over lanes gets no kernels.")
    return is_serial


def _has_half_precision(gm: GraphModule) -> bool:
    return any(dtype_of(node) in (torch.bfloat16, torch.float16) for node in calls(gm))
