"""Import paths of earlier releases. Saved notebooks use them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# In each package: an old path, and the modules that now hold its names.
_HOMES = {
    "course_utils": {
        "capstone.borrowing": ["saved_passes"],
        "capstone.editing": ["_moved", "capstone.passes", "graphs"],
        "capstone.tuning": ["capstone.passes"],
        "checking.cells": ["tutor.check"],
        "checking.describing": ["harness.inputs", "harness.report"],
        "checking.expect": ["harness.expect"],
        "checking.inputs": ["harness.inputs"],
        "checking.labs": ["harness.labs", "harness.catalogue"],
        "checking.lowered": ["harness.inputs", "judges.lowered"],
        "checking.on_ranks": ["judges.lowered"],
        "checking.outcomes": ["harness.outcomes"],
        "checking.passes": ["judges.passes"],
        "checking.report": ["harness.report"],
        "checking.running": ["harness.running"],
        "checking.schedules": ["judges.schedules"],
        "checking.tracebacks": ["harness.running"],
        "commands.start": ["notebook.work_folder"],
        "commands.updating": ["notebook.work_folder"],
        "finding.eager_programs": ["fuzzer.programs"],
        "finding.held_programs": ["fuzzer.programs"],
        "finding.layer_programs": ["fuzzer.programs"],
        "finding.lowered_programs": ["fuzzer.programs"],
        "finding.search": ["fuzzer.programs", "fuzzer.search"],
        "finding.trying": ["fuzzer.eager_comparison"],
        "finding.writing": ["fuzzer.program_writer"],
        "graphs.modules": ["graphs"],
        "graphs.training": ["graphs.capture"],
        "graphs.values": ["graphs"],
        "isolation.confinement": ["sandbox.confinement"],
        "isolation.keeper": ["sandbox.process_reaper", "sandbox.protocol"],
        "isolation.linux": ["sandbox.linux"],
        "isolation.parent": ["sandbox.fork_server"],
        "isolation.readable": ["sandbox.confinement"],
        "isolation.replies": ["sandbox.workers"],
        "isolation.workers": ["sandbox.workers"],
        "kernels.cpu_code": ["kernels.generated_code"],
        "kernels.gpu_code": ["kernels.generated_code"],
        "kernels.language": ["kernels.launching"],
        "kernels.memory": ["kernels.launching"],
        "loading.choosing": ["notebook.cell_dependencies"],
        "loading.names": ["notebook.cells"],
        "loading.parsing": ["notebook.cells"],
        "loading.reading": ["notebook.reading", "notebook.releases", "notes"],
        "loading.restoring": ["sandbox.side_effects"],
        "loading.shadowing": ["sandbox.side_effects"],
        "loading.shell": ["sandbox.shell"],
        "loading.supervisor": ["sandbox.supervisor"],
        "loading.trial": ["sandbox.protocol"],
        "loading.withholding": ["sandbox.lab_runner"],
        "loading.worker": ["sandbox.lab_runner"],
        "parts.attention": ["labs.tiled_attention"],
        "parts.halves": ["labs.higher_order_ops"],
        "parts.joint": ["labs.partitioner"],
        "parts.onednn": ["labs.pre_grad_passes"],
        "parts.operators": ["labs.higher_order_ops"],
        "parts.philox": ["labs.pre_grad_passes"],
        "parts.steps": ["labs.pre_grad_passes"],
        "parts.swaps": ["labs.pre_grad_passes"],
        "paths": ["files"],
        "serving.defining": ["serving.kernels"],
        "serving.editing": ["graphs"],
        "serving.exchanges": ["labs.collectives"],
        "serving.int8": ["labs.freezing"],
        "serving.outputs": ["serving.layouts"],
        "serving.sharding": ["serving.decoder"],
        "serving.sketches": ["labs.multistream"],
        "serving.splits": ["labs.moe_fusions"],
        "serving.stages": ["graphs.passes"],
        "serving.traffic": ["serving.collectives", "serving.simulation"],
        "views.graph": ["views.diagrams"],
        "views.palette": ["views.charts"],
        "views.selecting": ["views.diagrams"],
        "views.steps": ["views.text"],
        "watching": ["headless"],
    },
}
MOVED = {
    f"{package}.{old}": [f"{package}.{home}" for home in homes]
    for package, table in _HOMES.items()
    for old, homes in table.items()
}
_OLD_FOLDERS = {path.rpartition(".")[0] for path in MOVED}

# Under an old path, each of these old names stands for today's.
RENAMED = {
    "Left": "Remaining",
    "Pass": "NamedPass",
    "expect_left": "expect_remaining",
    "nobody_is_watching": "is_headless",
    "sweep": "tidy",
    "write_whole": "write_atomically",
    "Promise": "OutputLayout",
    "keeping": "restoring_outputs",
    "promises": "output_layouts",
}


def hold(before: Any, tensor: Any, like: Any = None) -> Any:
    """`add_constant`, as `capstone.editing` had it."""
    return importlib.import_module("course_utils.graphs").add_constant(before, tensor)


class _OldPaths(MetaPathFinder, Loader):
    """Python asks this last, so a folder that is still there is found as usual."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in MOVED or name in _OLD_FOLDERS:
            return ModuleSpec(name, self, is_package=name in _OLD_FOLDERS)
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = vars(module)
        for home in map(importlib.import_module, MOVED.get(module.__name__, [])):
            names |= {name: value for name, value in vars(home).items() if name[0] != "_"}
        names |= {old: names[new] for old, new in RENAMED.items() if new in names}
        names |= {f"MOST_{name[4:]}": names[name] for name in names if name.startswith("MAX_")}


def install() -> None:
    sys.meta_path.append(_OldPaths())
