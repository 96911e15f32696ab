"""Import paths of earlier releases. Saved notebooks use them, so none is ever taken out.

To move a module, add its old path here. Importing that gives a module with its homes' names.
"""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# In each package, the modules that now hold what an old module held.
_HOMES = {
    "course_utils": {
        "capstone.borrowing": ["saved_passes"],
        "capstone.editing": ["graphs", "capstone.passes"],
        "capstone.tuning": ["capstone.passes"],
        "checking.cells": ["harness.check"],
        "checking.describing": ["harness.report", "harness.inputs"],
        "checking.expect": ["harness.expect"],
        "checking.inputs": ["harness.inputs"],
        "checking.labs": ["harness.labs"],
        "checking.lowered": ["judges.lowered", "harness.inputs"],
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
        "graphs.training": ["graphs.capture"],
        "isolation.confinement": ["sandbox.confinement"],
        "isolation.keeper": ["sandbox.protocol", "sandbox.process_reaper"],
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
    "autograder": {
        "course": ["store.course"],
        "grading.batch": ["grade.batch"],
        "grading.cluster": ["engine.cluster"],
        "grading.command": ["grade.command"],
        "grading.comparing": ["engine.grader"],
        "grading.engine": ["engine.grader"],
        "grading.fingerprint": ["engine.fingerprint"],
        "grading.gradebook": ["store.gradebook"],
        "grading.intake": ["intake.submissions", "results"],
        "grading.marked": ["store.marked_notebook"],
        "grading.recording": ["store.recording"],
        "grading.results": ["results", "store.result_files"],
        "lms.assignment": ["intake.downloads"],
        "lms.matching": ["export.marks"],
        "lms.names": ["results", "intake.downloads"],
        "lms.origins": ["store.students"],
        "lms.returning": ["export.uploads"],
        "lms.roster": ["store.students", "results", "intake.roster"],
        "lms.staging": ["intake.downloads"],
        "lms.unpacking": ["intake.archives"],
        "reports.class_report": ["export.pages"],
        "reports.entries": ["export.marks", "store.students"],
        "reports.export": ["export.tables", "export.course_export"],
        "reports.feedback": ["export.pages"],
        "reports.marks": ["store.gradebook"],
        "reports.pages": ["export.pages"],
        "reports.tables": ["export.tables"],
        "settings": ["store.settings"],
        "shipping.bundle": ["shipping.packages"],
        "shipping.gradescope": ["shipping.packages"],
        "shipping.gradescope_run": ["gradescope_run"],
        "shipping.project": ["shipping.packages"],
    },
}
MOVED = {
    f"{package}.{old}": [f"{package}.{home}" for home in homes]
    for package, table in _HOMES.items()
    for old, homes in table.items()
}

# In an old module, each old name with today's.
RENAMED = {
    "course_utils.capstone.editing": {"sweep": "tidy"},
    "course_utils.checking.lowered": {"Left": "Remaining", "expect_left": "expect_remaining"},
    "course_utils.serving.outputs": {
        "Promise": "OutputLayout",
        "keeping": "restoring_outputs",
        "promises": "output_layouts",
    },
    "course_utils.serving.stages": {"Pass": "NamedPass"},
    "course_utils.watching": {"nobody_is_watching": "is_headless"},
}

_OLD_FOLDERS = {path.rpartition(".")[0] for path in MOVED}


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
        names |= {old: names[new] for old, new in RENAMED.get(module.__name__, {}).items()}


def install() -> None:
    sys.meta_path.append(_OldPaths())
