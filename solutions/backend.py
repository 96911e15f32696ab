"""The passes of labs 10 to 14 as one `torch.compile` backend, for inference."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.fx import GraphModule

from course_utils.graphs import NamedPass, Pass, Stage, calls, op_name, propagate, until_quiet
from course_utils.labs.freezing import fuse_int8_products
from course_utils.serving.lanes import Execution, assign_lanes, lane_of
from course_utils.serving.layouts import note_layouts, reads_raw_memory, restore_layouts
from course_utils.serving.lowering import inference_backend
from course_utils.serving.tasks import Machine, tasks_of
from course_utils.torch_private.inductor import write_in_place
from solutions import backend_pipeline as cleaning
from solutions import collectives, freezing, last_stages, moe_fusions, multistream, spellings
from solutions.replay import replayer

Steps = list[tuple[str | None, Pass]]  # each with its switch, if it has one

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

KEEP_STRIDES = (
    *(cleaning.remove_redundant, freezing.fold_constants, restore_layouts, write_in_place),
    *(last_stages.pack_weights, last_stages.generate_kernels),
)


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
        is_safe = not any(map(reads_raw_memory, calls(gm)))
        note_layouts(gm)
        stages = self._run(gm, _before_freezing(ranks) if is_safe else [])
        kept = freeze_weights()
        stages += self._run(gm, _after_freezing() if is_safe else [])
        self.stages.append(stages + self._run(gm, _at_the_end(replace(self.machine, ranks=ranks))))
        if any(map(lane_of, calls(gm))):
            return freezing.box_frozen(partial(_run_on_lanes, gm), kept)
        is_replayed = is_safe and self.settings["generate_kernels"]
        return freezing.box_frozen(replayer(gm) if is_replayed else gm.forward, kept)

    def _run(self, gm: GraphModule, steps: Steps) -> list[Stage]:
        chosen = [run for setting, run in steps if setting is None or self.settings[setting]]
        passes = [NamedPass(_name_of(run), partial(_run_and_propagate, run)) for run in chosen]
        return cleaning.run_pipeline(gm, passes, {})


def group_experts(gm: GraphModule) -> int:
    """Sink splits until they cancel. Return the ops moved, products grouped and pairs cancelled."""
    passes = moe_fusions.sink_splits, moe_fusions.group_products, moe_fusions.cancel_splits
    return sum(until_quiet(gm, *passes))


def schedule_lanes(gm: GraphModule, machine: Machine) -> int:
    """Spread the calls over lanes if that promises a gain. Return how many leave lane 0."""
    tasks = tasks_of(gm, partial(multistream.predict_seconds, machine=machine))
    slots = multistream.list_schedule(tasks, machine.lanes)
    slots = multistream.choose_schedule(tasks, slots, machine.handover)
    assign_lanes(gm, slots)
    multistream.insert_events(gm, {node: task.needs for node, task in tasks.items()})
    return sum(slot.lane != 0 for slot in slots)


def _before_freezing(ranks: int) -> Steps:
    sharding = (
        collectives.shard_norms,
        collectives.shard_add_norms,
        collectives.keep_residual_sharded,
    )
    return [
        ("patterns", spellings.fuse_half_norms),
        ("patterns", spellings.fuse_half_swiglu),
        ("peephole", cleaning.remove_noops),
        ("peephole", cleaning.sink_views),
        ("peephole", cleaning.remove_noops),
        ("redundant_nodes", cleaning.remove_redundant),
        ("quantization", freezing.lift_quantize),
        ("quantization", freezing.combine_quantize),
        ("quantization", fuse_int8_products),
        ("patterns", spellings.fuse_norms),
        ("patterns", cleaning.fuse_swiglu),
        *(("sequence_parallelism", partial(run, ranks=ranks)) for run in sharding if ranks > 1),
    ]


def _after_freezing() -> Steps:
    return [
        ("merged_linears", freezing.merge_linears),
        ("constant_folding", freezing.fold_constants),
        ("redundant_nodes", cleaning.remove_redundant),
        ("sink_split", group_experts),
        ("matmul_all_reduce", collectives.fuse_matmul_all_reduce),
        ("grouped_swiglu", moe_fusions.fuse_grouped_swiglu),
        ("fused_experts", spellings.fuse_experts),
        ("packed_weights", last_stages.pack_weights),
        ("generate_kernels", last_stages.open_fusions),
    ]


def _at_the_end(machine: Machine) -> Steps:
    return [
        (None, restore_layouts),
        ("multistream", partial(schedule_lanes, machine=machine)),
        ("generate_kernels", last_stages.generate_kernels),
        ("writes_in_place", write_in_place),
    ]


def _name_of(a_pass: Pass) -> str:
    """The two runs of a pattern, for half precision and for the rest, are counted together."""
    return getattr(a_pass, "func", a_pass).__name__.replace("_half_", "_")


def _run_and_propagate(a_pass: Pass, gm: GraphModule) -> int:
    """Working out the example values again is most of the time that compiling takes."""
    if a_pass is write_in_place and any("auto_functionalized" in op_name(n) for n in calls(gm)):
        propagate(gm)  # it also needs to know which values share memory
    rewrites = a_pass(gm)
    if rewrites and a_pass not in KEEP_STRIDES:
        propagate(gm)
    return rewrites


def _run_on_lanes(gm: GraphModule, *inputs: Any) -> Any:
    execution = Execution(gm, inputs)
    multistream.run_lanes(gm, execution.execute)
    return execution.outputs()
