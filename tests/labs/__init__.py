import pytest


def of_lab(lab, *subjects, name=""):
    """Parameters for a test that runs cases. One process takes a lab, and prepares them once."""
    together = pytest.mark.xdist_group(f"cases-{lab.name}")
    return pytest.param(lab, *subjects, id=f"{lab.name}-{name}".rstrip("-"), marks=together)
