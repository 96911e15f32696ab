"""One warm parent serves all the tests that a process runs."""

import pytest

from autograder.grading.engine import Grader
from course_utils.isolation.workers import Workers
from course_utils.loading.trial import Trial


@pytest.fixture(scope="session")
def workers():
    with Workers() as started:
        yield started


@pytest.fixture(scope="session")
def grader(workers):
    return Grader(Trial("autograder.hidden", seed=1), workers, warn=print)
