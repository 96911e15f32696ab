"""The passes of labs 10 to 14 as one `torch.compile` backend, for inference."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.fx import GraphModule

from course_utils.graphs import (
    NamedPass,
    Pass,
    Stage,
    calls,
    communicates,
    op_name,
    propagate,
    until_quiet,
)
from course_utils.graphs.editing import updating_layouts
from course_utils.labs.freezing import fuse_int8_products
from course_utils.serving.lanes import Execution, assign_lanes, lane_of
from course_utils.serving.layouts import (
    copy_complex_views,
    note_layouts,
    reads_raw_memory,
    restore_layouts,
)
from course_utils.serving.lowering import inference_backend
from course_utils.serving.tasks import COMPUTE, Machine, tasks_of
from course_utils.torch_private import inductor
from solutions import backend_pipeline as cleaning
from solutions import collectives, freezing, last_stages, moe_fusions, multistream, spellings
from solutions.replay import replayer

DEFAULTS = {
    "freezing": False,  # later changes to the weights would be ignored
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
    "generate_kernels": False,  # it needs a C compiler
    "writes_in_place": True,
}


@dataclass(frozen=True)
class _Step:
    """A pass, and the setting that switches it off. After most, example values need renewing."""

    switch: str | None
    rewrite: Pass
    keeps_strides: bool = False
    counted_as: str = ""

    @property
    def name(self) -> str:
        return self.counted_as or getattr(self.rewrite, "func", self.rewrite).__name__

    def run(self, gm: GraphModule) -> int:
        with nullcontext() if self.keeps_strides else updating_layouts(gm):
            return self.rewrite(gm)


class CompilerBackend:
    """Use it as `torch.compile(model, backend=CompilerBackend(freezing=True))`, under `no_grad`.

    Each keyword of `DEFAULTS` is a switch. `machine` describes the hardware to the scheduler.
    `stages` gets a list for each graph, of what each pass did to it.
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
        self.settings: Mapping[str, bool] = DEFAULTS | settings
        self.machine = machine or Machine()
        self.stages: list[list[Stage]] = []

    def __call__(self, gm: GraphModule, example_inputs: list[Any], **extras: Any) -> Any:
        if extras:
            raise ValueError(f"Give settings to CompilerBackend(...), not as {', '.join(extras)}.")
        # A buffer may be a cache that another graph writes to, so only parameters are frozen.
        backend = inference_backend(self._compile, self.settings["freezing"], buffers=False)
        return backend(gm, example_inputs)

    @property
    def rewrites(self) -> Counter[str]:
        """How often each pass has fired, over all graphs."""
        counts: Counter[str] = Counter()
        for stage in (stage for stages in self.stages for stage in stages):
            counts[stage.name] += stage.rewrites
        return counts

    def _compile(self, gm: GraphModule, freeze_weights: Callable[[], list[int]]) -> Any:
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        note_layouts(gm)
        stages = self._run(gm, [_Step(None, copy_complex_views)])
        is_safe = not any(map(reads_raw_memory, calls(gm)))
        stages += self._run(gm, _before_freezing(ranks) if is_safe else [])
        kept = freeze_weights()
        stages += self._run(gm, _after_freezing() if is_safe else [])
        self.stages.append(stages + self._run(gm, _at_the_end(replace(self.machine, ranks=ranks))))
        if any(map(lane_of, calls(gm))):
            return freezing.box_frozen(partial(_run_on_lanes, gm), kept)
        is_replayed = is_safe and self.settings["generate_kernels"]
        return freezing.box_frozen(replayer(gm) if is_replayed else gm.forward, kept)

    def _run(self, gm: GraphModule, steps: list[_Step]) -> list[Stage]:
        chosen = [step for step in steps if step.switch is None or self.settings[step.switch]]
        return cleaning.run_pipeline(gm, [NamedPass(step.name, step.run) for step in chosen], {})


def group_experts(gm: GraphModule) -> int:
    """Sink splits until they cancel. Return the ops moved, products grouped and pairs cancelled."""
    passes = moe_fusions.sink_splits, moe_fusions.group_products, moe_fusions.cancel_splits
    return sum(until_quiet(gm, *passes))


def schedule_lanes(gm: GraphModule, machine: Machine) -> int:
    """Spread the calls over lanes if that promises a gain. Return how many leave lane 0."""
    if machine.lanes.count(COMPUTE) == 1 and not any(map(communicates, calls(gm))):
        return 0  # there is nothing to choose
    propagate(gm)  # which values share memory decides what must wait for what
    tasks = tasks_of(gm, partial(multistream.predict_seconds, machine=machine))
    slots = multistream.list_schedule(tasks, machine.lanes)
    slots = multistream.choose_schedule(tasks, slots, machine.handover)
    assign_lanes(gm, slots)
    multistream.insert_events(gm, {node: task.needs for node, task in tasks.items()})
    return sum(slot.lane != 0 for slot in slots)


def _before_freezing(ranks: int) -> list[_Step]:
    sharding = (
        collectives.shard_norms,
        collectives.shard_add_norms,
        collectives.keep_residual_sharded,
    )
    return [
        _Step("patterns", spellings.fuse_half_norms, counted_as="fuse_norms"),
        _Step("patterns", spellings.fuse_half_swiglu, counted_as="fuse_swiglu"),
        _Step("peephole", cleaning.remove_noops),
        _Step("peephole", cleaning.sink_views),
        _Step("peephole", cleaning.remove_noops),
        _Step("redundant_nodes", cleaning.remove_redundant, keeps_strides=True),
        _Step("quantization", freezing.lift_quantize),
        _Step("quantization", freezing.combine_quantize),
        _Step("quantization", fuse_int8_products),
        _Step("patterns", spellings.fuse_norms),
        _Step("patterns", cleaning.fuse_swiglu),
        *(
            _Step("sequence_parallelism", partial(run, ranks=ranks))
            for run in sharding
            if ranks > 1
        ),
    ]


def _after_freezing() -> list[_Step]:
    return [
        _Step("merged_linears", freezing.merge_linears),
        _Step("constant_folding", last_stages.join_before_transposing, keeps_strides=True),
        _Step("constant_folding", freezing.fold_constants, keeps_strides=True),
        _Step("redundant_nodes", cleaning.remove_redundant, keeps_strides=True),
        _Step("sink_split", group_experts),
        _Step("matmul_all_reduce", collectives.fuse_matmul_all_reduce),
        _Step("grouped_swiglu", moe_fusions.fuse_grouped_swiglu),
        _Step("fused_experts", spellings.fuse_experts),
        _Step("packed_weights", last_stages.pack_weights, keeps_strides=True),
        _Step("generate_kernels", last_stages.open_fusions),
    ]


def _at_the_end(machine: Machine) -> list[_Step]:
    return [
        _Step(None, restore_layouts, keeps_strides=True),
        _Step("multistream", partial(schedule_lanes, machine=machine), keeps_strides=True),
        _Step("generate_kernels", last_stages.generate_kernels, keeps_strides=True),
        _Step("writes_in_place", write_in_place, keeps_strides=True),
    ]


def write_in_place(gm: GraphModule) -> int:
    """Inductor's pass. It asks which values share memory, which steps may leave out of date."""
    if any("auto_functionalized" in op_name(node) for node in calls(gm)):
        propagate(gm)
    return inductor.write_in_place(gm)


def _run_on_lanes(gm: GraphModule, *inputs: Any) -> Any:
    execution = Execution(gm, inputs)
    multistream.run_lanes(gm, execution.execute)
    return execution.outputs()
