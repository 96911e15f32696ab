"""Bring code that was saved under an earlier release up to today's names.

The grader does so for what it runs, and `compile-course start --update` in the student's file.
"""

import re
from collections import defaultdict
from collections.abc import Collection

from course_utils.notebook.cells import names_in

# The modules of `course_utils` that a lesson or a page once showed, and where their names are now.
_MODULES = {
    "capstone.borrowing": "saved_passes",
    "capstone.editing": "graphs",
    "capstone.tuning": "capstone.passes",
    "checking.expect": "harness.expect",
    "checking.inputs": "harness.inputs",
    "checking.labs": "harness.labs",
    "checking.lowered": "judges.lowered",
    "checking.on_ranks": "judges.lowered",
    "checking.passes": "judges.passes",
    "kernels.cpu_code": "kernels.generated_code",
    "kernels.gpu_code": "kernels.generated_code",
    "kernels.language": "kernels.launching",
    "kernels.memory": "kernels.launching",
    "parts.attention": "labs.tiled_attention",
    "parts.halves": "labs.higher_order_ops",
    "parts.joint": "labs.partitioner",
    "parts.onednn": "labs.pre_grad_passes",
    "parts.operators": "labs.higher_order_ops",
    "parts.philox": "labs.pre_grad_passes",
    "parts.steps": "labs.pre_grad_passes",
    "parts.swaps": "labs.pre_grad_passes",
    "serving.defining": "serving.kernels",
    "serving.editing": "graphs",
    "serving.exchanges": "labs.collectives",
    "serving.int8": "labs.freezing",
    "serving.sharding": "serving.decoder",
    "serving.sketches": "labs.multistream",
    "serving.splits": "labs.moe_fusions",
    "serving.stages": "graphs",
    "serving.traffic": "serving.simulation",
}
# The names that went elsewhere, or are called something else.
_NAMES = {
    ("capstone.editing", "match_unit"): ("capstone.passes", "match_unit"),
    ("capstone.editing", "sweep"): ("graphs", "tidy"),
    ("serving.stages", "Pass"): ("graphs", "NamedPass"),
}
# What a lab's set-up once bound, and no longer does.
_DROPPED = {
    "10_backend_pipeline": {"Pass": "from course_utils.graphs import NamedPass as Pass"},
    "16_capstone": {"sweep": "from course_utils.graphs import tidy as sweep"},
}

_OLD_MODULE = rf"\bcourse_utils\.({'|'.join(map(re.escape, _MODULES))})\b"
_OLD_IMPORT = rf"\bfrom +{_OLD_MODULE} +import *(\((?:#.*+|[^)])*+\)|(?:\\\r?\n|[\w, ])+\b)"


def with_todays_imports(source: str) -> str:
    """It binds the names that it did. Lines that need no change stay as they are."""
    source = re.sub(_OLD_IMPORT, _split_if_needed, source)
    return re.sub(_OLD_MODULE, lambda old: f"course_utils.{_MODULES[old[1]]}", source)


def dropped_imports(lab: str, sources: Collection[str]) -> str:
    """Imports of the names that this code reads, and that only an earlier set-up gave it."""
    names = list(map(names_in, sources))
    unbound = {n for each in names for n in each.reads} - {n for each in names for n in each.binds}
    return "\n".join(line for name, line in _DROPPED.get(lab, {}).items() if name in unbound)


def _split_if_needed(statement: re.Match[str]) -> str:
    old, listed = statement.groups()
    imported = re.findall(r"(\w+)(?: +as +(\w+))?", re.sub("#.*", "", listed))
    if not any((old, name) in _NAMES for name, _ in imported):
        return statement[0]
    by_module = defaultdict(list)
    for name, alias in imported:
        module, new = _NAMES.get((old, name), (_MODULES[old], name))
        by_module[module].append(new if new == (alias or name) else f"{new} as {alias or name}")
    parts = (f"from course_utils.{m} import {', '.join(names)}" for m, names in by_module.items())
    return "; ".join(parts)
