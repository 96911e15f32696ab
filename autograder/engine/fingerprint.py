"""Tell whether grading a submission again could give another result."""

import hashlib
from functools import cache

from autograder.results import Submission
from course_utils.files import NOTEBOOKS, PACKAGES
from course_utils.harness import own_labs
from course_utils.sandbox.protocol import Trial
from course_utils.torch_private.version import RELEASE


def fingerprint(submission: Submission, trial: Trial) -> str:
    """A digest of the student's cells, the seed and limits, the course's code and torch."""
    work = [(each.cells, each.helpers) for each in submission.copies], submission.notes
    parts = work, trial.seed, trial.limits, course_digest(), own_files(submission.lab)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@own_labs.cached
def own_files(lab: str | None) -> str:
    """A digest of the instructor's cases and answers for a lab. It is empty if there are none."""
    own = own_labs.in_use()
    files = own_labs.files_in(own.folder, lab) if own and lab else {}
    for_reading = own_labs.Part.LESSONS, own_labs.Part.QUESTIONS, own_labs.Part.BUILT
    return own_labs.digest_of({n: t for n, t in files.items() if not n.startswith(for_reading)})


@cache
def course_digest() -> str:
    """The same for a clone and for its wheel, and for CPU and CUDA builds of one torch."""
    # Cases rest on helpers all over the course, so any change to its code counts.
    code = [path for package in PACKAGES for path in sorted(package.rglob("*.py"))]
    files = [path for path in code if not path.is_relative_to(NOTEBOOKS)]
    texts = (path.read_text("utf-8") for path in files + sorted(NOTEBOOKS.glob("*.ipynb")))
    digest = hashlib.sha256("\0".join(texts).encode()).hexdigest()
    return f"{digest} {RELEASE}"
