"""Settings for the tests and the notebooks alike. `--lab 02` keeps those of one lab."""

import os

import pytest

from course_utils.errors import CourseError
from course_utils.harness.catalogue import lab_named
from tests.support import collect_rarely
from tests.support.warm_processes import use_warm_kernels

os.environ["PYTHONSTARTUP"] = collect_rarely.__file__


def pytest_addoption(parser):
    parser.addoption("--lab", help="Run only the tests of the lab with this name or number.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.suffix == ".ipynb":
            # The cells of a notebook share a kernel, so one worker must run them all.
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    if name := config.getoption("--lab"):
        items[:] = [item for item in items if lab_named(name).name in item.nodeid]


def pytest_configure(config):
    use_warm_kernels()
    if name := config.getoption("--lab"):
        try:
            lab_named(name)
        except CourseError as error:
            raise pytest.UsageError(str(error)) from None
