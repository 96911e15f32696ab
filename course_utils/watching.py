"""Whether a notebook's cells are being run for a person or only for their definitions."""

import os

LOADING = "COMPILE_COURSE_LOADING"


def nobody_is_watching() -> bool:
    """True while a grader runs the cells. Checks and pictures then do nothing."""
    return LOADING in os.environ or os.getenv("NBGRADER_EXECUTION") == "autograde"
