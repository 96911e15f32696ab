"""Run the grading engine on a Dask cluster. Cells go to its workers, and results come back."""

import atexit
import contextlib
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from autograder.engine.fingerprint import course_digest
from autograder.engine.grader import Grader
from autograder.results import Result
from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.harness import own_labs
from course_utils.harness.catalogue import all_labs
from course_utils.notebook.cells import Cell
from course_utils.notebook.notes import Note
from course_utils.notebook.reading import Notebook
from course_utils.sandbox.protocol import Trial
from course_utils.sandbox.workers import Workers

WAIT_SECONDS = 60  # for the first worker
IN_FLIGHT = 256  # notebooks handed to the scheduler at a time, unless --jobs says otherwise


class ClusterGrader(Grader):
    """If a worker dies, Dask gives its notebooks to another."""

    def __init__(self, client: Any, trial: Trial, warn: Callable[[str], object]) -> None:
        super().__init__(trial, Workers(fork=False), warn)
        self._client = client

    def get_ready(self, lab: str) -> None:
        """Each worker runs the references for itself."""

    def _grade(self, student: str, notebook: Notebook) -> Result:
        work = (
            notebook.path.name,
            notebook.lab.name,
            notebook.cells,
            notebook.notes,
            notebook.helpers,
        )
        own = own_labs.in_use()
        files = own_labs.files_in(own.folder) if own else {}
        task = self._client.submit(
            _grade_here, course_digest(), files, self.trial, student, *work, pure=False
        )
        result, gaps = task.result()
        self._tell_of(gaps)
        return result


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    """A client of a cluster that has a worker, and whose workers have this very course."""
    try:
        from distributed import Client
    except ImportError:
        raise CourseError("--scheduler needs Dask. Run: pip install -e '.[cluster]'") from None
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CourseError(f"No Dask scheduler answers at {address}: {error}") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=WAIT_SECONDS)
            client.run(_expect_this_course, course_digest())
        except TimeoutError:
            raise CourseError(f"The cluster at {address} has no workers.") from None
        except ImportError as error:
            raise CourseError(f"Install this package on every worker. One says: {error}.") from None
        yield client


class _WarmGraders:
    """What a Dask worker keeps from one notebook to the next."""

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._workers: Workers | None = None
        self._graders: dict[Trial, Grader] = {}
        self._own_files: dict[str, bytes] = {}
        self._own_folder: tempfile.TemporaryDirectory[str] | None = None
        self._running = 0

    @contextlib.contextmanager
    def using(self, own_files: dict[str, bytes]) -> Iterator[None]:
        """Take up a course's labs/ folder, once all work for any other course has ended."""
        with self._lock:
            self._lock.wait_for(lambda: own_files == self._own_files or not self._running)
            if own_files != self._own_files:
                self._own_folder = tempfile.TemporaryDirectory(prefix="compile-grader-")
                for name, content in own_files.items():
                    write_atomically(Path(self._own_folder.name, name), content)
                own_labs.use(own_labs.OwnLabs.at(Path(self._own_folder.name)))
                self._own_files, self._graders = own_files, {}
            self._running += 1
        try:
            yield
        finally:
            with self._lock:
                self._running -= 1
                self._lock.notify_all()

    def get(self, trial: Trial) -> Grader:
        with self._lock:
            if self._workers is None:
                self._workers = Workers()
                atexit.register(self._workers.close)
            return self._graders.setdefault(trial, Grader(trial, self._workers, lambda text: None))

    def forget(self, trial: Trial) -> None:
        self._graders.pop(trial, None)


_WARM_GRADERS = _WarmGraders()  # Dask hands a task nothing that lives as long as its worker


def _grade_here(
    digest: str,
    own_files: dict[str, bytes],
    trial: Trial,
    student: str,
    name: str,
    lab: str,
    cells: list[Cell],
    notes: list[Note],
    helpers: dict[str, str],
) -> tuple[Result, list[str]]:
    """This runs on a Dask worker."""
    _expect_this_course(digest)
    with _WARM_GRADERS.using(own_files):
        grader = _WARM_GRADERS.get(trial)
        result = grader.grade(student, Notebook(Path(name), all_labs()[lab], cells, notes, helpers))
    if not result.graded:  # the cause may be mended before the next batch
        _WARM_GRADERS.forget(trial)
    return result, sorted(grader.gaps)


def _expect_this_course(digest: str) -> None:
    if course_digest() != digest:
        raise CourseError("A worker has another version of this package or of torch.")
