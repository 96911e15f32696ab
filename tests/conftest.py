import pytest

from autograder.engine.grader import Grader
from course_utils.harness import own_labs
from course_utils.sandbox.protocol import Trial
from tests.stored import stored_notebooks
from tests.support import shortcuts  # noqa: F401
from tests.support.commands import shared_workers
from tests.support.courses import SEED
from tests.support.stub_engine import stub_engine
from tests.support.terms import Term


@pytest.fixture(scope="session")
def workers():
    return shared_workers()


@pytest.fixture(scope="session")
def grader(workers):
    return Grader(Trial("autograder.hidden", SEED), workers, warn=print)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return stored_notebooks(tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def only_our_labs():
    """Opening a course puts its labs in use for the whole process."""
    yield
    own_labs.use(None)


@pytest.fixture
def stubbed():
    with stub_engine():
        yield


@pytest.fixture
def term(tmp_path):
    made = Term(tmp_path)
    with stub_engine():
        yield made
