import pytest


def with_the_cases_of(lab):
    """The mark of a test that runs them. One process takes a lab, and prepares its cases once."""
    return pytest.mark.xdist_group(f"cases-{lab}")


def of_lab(lab, *subjects, name=""):
    """Parameters for a test that runs cases."""
    label = f"{lab.name}-{name}".rstrip("-")
    return pytest.param(lab, *subjects, id=label, marks=with_the_cases_of(lab.name))
