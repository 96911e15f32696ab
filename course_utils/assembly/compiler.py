"""Find which stages of a compiler a student has finished, and write those as a module."""

import hashlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

from jinja2 import Template
from tabulate import tabulate

from course_utils.assembly.excerpts import Excerpt, Import, excerpt_of, import_lines, kept_apart
from course_utils.codegen.parts import Products
from course_utils.errors import CourseError
from course_utils.files import decode, write_atomically
from course_utils.harness.outcomes import Status, status
from course_utils.headless import is_headless
from course_utils.notebook.reading import Notebook
from course_utils.notebook.work_folder import saved_notebooks
from course_utils.requirements import shortfall
from course_utils.sandbox.protocol import Trial
from course_utils.sandbox.supervisor import Supervisor, plan_for
from course_utils.sandbox.workers import Workers

MODULE = "my_compiler.py"

_TEMPLATE = Path(__file__).with_name("my_compiler.py.jinja")
_SEAL = "# `compile-course assemble` replaces this file only while it matches: "
_GLUE = (
    *(Import("", "functools"), Import("", "torch")),
    Import("course_utils.compiler.piecewise", "compile_in_pieces"),
    Import("course_utils.loops.backend", "through_autograd"),
    Import("course_utils.tracing.fallback", "with_dynamo_behind"),
    *(Import("course_utils.codegen.parts", name) for name in ("Parts", "Products")),
    Import("course_utils.codegen.target", "full_generator"),
)


@dataclass(frozen=True)
class Component:
    """A place in the compiler, and the answer that fills it."""

    role: str
    answer: str
    lab: str
    instead: str = "left out"


# In the order in which they run. Lab 10's other passes would work against the code generator: its
# fusions hide operations in custom ops, and `sink_views` puts a view in the middle of a chain.
COMPONENTS = [
    Component("tracer", "tiny_compile", "20_tracer", "Dynamo"),
    Component("pieces", "choose_cuts", "23_decoding", "whole graphs"),
    Component("pieces", "piece_key", "23_decoding", "whole graphs"),
    Component("graph pass", "rewrite_silu", "02_silu_pass"),
    Component("graph pass", "rewrite_conv_bn", "03_conv_bn"),
    Component("graph pass", "sink_cat_after_pointwise", "07_pre_grad_passes"),
    Component("graph pass", "fuse_permutes", "07_pre_grad_passes"),
    Component("graph pass", "remove_dead_code", "02_silu_pass"),
    Component("partitioner", "min_cut_partition", "08_partitioner", "PyTorch's default"),
    Component("inference pass", "remove_noops", "10_backend_pipeline"),
    Component("inference pass", "remove_redundant", "10_backend_pipeline"),
    Component("code generator", "generate_kernels", "21_loop_codegen", "ATen's own kernels"),
    *(
        Component("products", part.name, "22_products", "the library's")
        for part in fields(Products)
    ),
    Component("memory plan", "plan_memory", "23_decoding"),
    Component("cache of kernels", "compile_c", "21_loop_codegen"),
    Component("test of results", "is_miscompiled", "24_numerics", "no `verify`"),
]
# These are parts of the full code generator, which takes over once lab 22's are all finished.
_WITH_PRODUCTS = "products", "memory plan"


def assemble(work: Path, module: Path | None = None) -> str:
    """Write the module, by default in the work folder. Return a table of whose each stage is."""
    module = module or work / MODULE
    _expect_replaceable(module)
    latest = {each.lab.name: each for each in saved_notebooks([work]) if each.exercises_attempted()}
    lacks = dict.fromkeys(COMPONENTS, "not begun, or not saved")
    excerpts = {}
    with Workers() as workers:
        for lab in sorted(latest.keys() & {stage.lab for stage in COMPONENTS}):
            stages = [stage for stage in COMPONENTS if stage.lab == lab]
            lacks |= _what_each_lacks(stages, latest[lab], workers)
            if finished := [stage.answer for stage in stages if not lacks[stage]]:
                excerpts[lab] = excerpt_of(latest[lab], finished)
    if unfinished := next((s for s in COMPONENTS if s.role == "products" and lacks[s]), None):
        waiting = (s for s in COMPONENTS if s.role in _WITH_PRODUCTS and not lacks[s])
        lacks |= dict.fromkeys(waiting, f"it waits for lab 22's {unfinished.answer}")
    rows = [
        (s.role, s.answer, s.lab[:2], f"{s.instead} ({lacks[s]})" if lacks[s] else "yours")
        for s in COMPONENTS
    ]
    table = tabulate(rows, ["stage", "answer", "lab", "whose"], disable_numparse=True)
    text = _module_text([stage for stage in COMPONENTS if not lacks[stage]], excerpts, table)
    write_atomically(module, f"{text}{_SEAL}{_digest(text)}\n")
    return table


def assemble_and_import(work: Path) -> ModuleType | None:
    """For a lesson's cell. It prints the table, and does nothing where nobody would see that."""
    if is_headless():
        return None
    if "google.colab" in sys.modules:
        _save_colabs_notebook(work)
    print(assemble(work))
    module = ModuleType(Path(MODULE).stem)
    exec(compile((work / MODULE).read_bytes(), work / MODULE, "exec"), vars(module))
    return module


def _save_colabs_notebook(work: Path) -> None:
    """Colab keeps it in the browser and on Drive, and not on the machine that runs it."""
    reply = import_module("google.colab._message").blocking_request("get_ipynb", timeout_sec=60)
    if reply is None:
        raise CourseError("Colab did not hand this notebook over. Run the cell again.")
    write_atomically(work / "open_in_colab.ipynb", json.dumps(reply["ipynb"]))
    print(
        "To add earlier labs, upload them or mount your Drive, under Files, and run this again.\n"
    )


def _what_each_lacks(
    stages: list[Component], notebook: Notebook, workers: Workers
) -> dict[Component, str]:
    """The cases run on the excerpt, so what passes here works without the rest of the notebook."""
    lab, trial = notebook.lab, Trial()
    if missing := shortfall("it", lab.requires):
        return dict.fromkeys(stages, missing)
    answers = [stage.answer for stage in stages]
    excerpt = excerpt_of(notebook, answers)
    plan = replace(plan_for(lab.name, trial), exercises=frozenset({*answers, *excerpt.defines}))
    run = Supervisor(plan, trial, workers).run({1: excerpt.source}, helpers=notebook.helpers)
    # A design that costs more than the reference's is still a right one.
    failing = [n for n, cases in run.outcomes.items() if not all(c.passed for c in cases.values())]
    lacks = dict.fromkeys(stages, "")
    for stage in stages:
        parts = {stage.answer} | excerpt_of(notebook, [stage.answer]).defines
        if name := next((n for n in failing if n in parts), None):
            is_blank = status(lab.exercises[name], run.outcomes[name]) == Status.NOT_ATTEMPTED
            lacks[stage] = f"{name} {'is not written' if is_blank else 'fails its check'}"
    return lacks


def _module_text(finished: Sequence[Component], excerpts: dict[str, Excerpt], table: str) -> str:
    reserved = {one.binds: one.meaning for one in _GLUE} | {s.answer: s.lab for s in finished}
    excerpts = kept_apart(
        excerpts, reserved | dict.fromkeys(["compile", "backend", "verify"], "ours")
    )
    own = {
        role: [s.answer for s in finished if s.role == role]
        for role in {s.role for s in COMPONENTS}
    }
    imports = {*_GLUE, *(one for excerpt in excerpts.values() for one in excerpt.imports)}
    ours = {one for one in imports if one.module.startswith("course_utils")}
    template = Template(_TEMPLATE.read_text("utf-8"), trim_blocks=True, keep_trailing_newline=True)
    blocks = import_lines(imports - ours), import_lines(ours)
    return template.render(table=table, imports="\n\n".join(blocks), excerpts=excerpts, own=own)


def _expect_replaceable(module: Path) -> None:
    if module.exists():
        text, _, seal = decode(module.read_bytes()).replace("\r\n", "\n").rpartition(_SEAL)
        if seal.strip() != _digest(text):
            raise CourseError(f"{module} has changes of yours. Move it, or name another --output.")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
