"""Tell whether grading a submission again could give another result."""

import hashlib
from functools import cache

import torch

from autograder.grading.intake import Submission
from course_utils.loading.trial import Trial
from course_utils.paths import NOTEBOOKS, PACKAGES


def fingerprint(submission: Submission, trial: Trial) -> str:
    """A digest of the student's cells, the seed and limits, the course's code and torch."""
    work = [notebook.cells for notebook in submission.copies], submission.notes
    parts = work, trial.seed, trial.limits, _course(), torch.__version__
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@cache
def _course() -> str:
    """Cases rest on helpers all over the course, so any change to its code counts."""
    code = [path for package in PACKAGES for path in sorted(package.rglob("*.py"))]
    files = code + sorted(NOTEBOOKS.glob("*.ipynb"))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()
