"""What a warm process has done before it starts. Importing this does it."""

import gc
from importlib import import_module

from course_utils.tuning import run_tuned

run_tuned(gc.disable)
import_module("course_utils.sandbox.lab_runner").warm_up()
for name in (
    "ipykernel.debugger",
    "ipykernel.kernelapp",
    "torch._inductor.compile_fx",
    "tests.support.commands",
    "tests.support.shortcuts",
):
    import_module(name)
gc.freeze()
gc.enable()
