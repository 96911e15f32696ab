"""What a warm process has done before it starts. Importing this does it."""

import gc
from importlib import import_module

from course_utils.harness.catalogue import all_labs
from course_utils.sandbox.lab_runner import warm_up

gc.disable()
warm_up()
all_labs()
for name in (
    "ipykernel.kernelapp",
    "nbgrader.apps",
    "autograder.plugins",
    "torch._inductor.compile_fx",
    "tests.support.warm_processes",
):
    import_module(name)
gc.freeze()
gc.enable()
