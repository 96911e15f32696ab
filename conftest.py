"""Settings for the tests and the notebooks alike. `--lab 02` keeps those of one lab."""

import gc

import pytest

from course_utils.errors import CourseError
from course_utils.harness.catalogue import lab_named
from course_utils.tuning import run_tuned
from tests.support.warm_processes import use_warm_kernels

run_tuned(gc.disable)  # until the tests are collected: nothing that an import makes is garbage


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


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    """Unlike the hooks of collection, this is called in xdist's controller too."""
    gc.freeze()
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """What earlier files have loaded is frozen, so that no later collection walks it again."""
    runner = item.config.pluginmanager.get_plugin("runner")
    is_done = run_tuned(lambda: runner.pytest_runtest_protocol(item, nextitem))
    if nextitem is None or nextitem.path != item.path:
        gc.collect()
        gc.freeze()
    return is_done


def pytest_configure(config):
    use_warm_kernels()
    if name := config.getoption("--lab"):
        try:
            lab_named(name)
        except CourseError as error:
            raise pytest.UsageError(str(error)) from None
