"""`--lab 02` keeps the tests and notebooks of one lab."""

import pytest

from course_utils.checking.labs import all_labs


def pytest_addoption(parser):
    parser.addoption("--lab", help="Run only the tests of the lab whose name starts with this.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.suffix == ".ipynb":
            # The cells of a notebook share a kernel, so one worker must run them all.
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))
    if prefix := config.getoption("--lab"):
        labs = [name for name in all_labs() if name.startswith(prefix.zfill(2))]
        items[:] = [item for item in items if any(lab in item.nodeid for lab in labs)]


def pytest_configure(config):
    prefix = config.getoption("--lab")
    if prefix and not any(name.startswith(prefix.zfill(2)) for name in all_labs()):
        raise pytest.UsageError(f"No lab starts with {prefix}. The labs: {', '.join(all_labs())}.")
