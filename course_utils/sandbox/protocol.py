"""What passes between the grader and the processes that run student code.

A plan and a job go out as pickles. Replies come back as JSON, each signed and numbered, since
student code can write to the same pipe.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from hashlib import blake2b
from itertools import count

from course_utils.harness.catalogue import VISIBLE
from course_utils.harness.own_labs import OwnLabs

DISK_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Limits:
    cell_seconds: float = 60
    case_seconds: float = 30
    notebook_seconds: float = 1800
    memory_megabytes: float = 4000

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_megabytes * 1e6)


@dataclass(frozen=True)
class Trial:
    """Which package of cases to run, on which inputs, and within which limits."""

    cases: str = VISIBLE
    seed: int = 0
    limits: Limits = Limits()
    private: tuple[str, ...] = ()  # kept from student code, even if inside a system folder
    user: str | None = None  # to run student code as, if the grader is root
    must_confine: bool = False  # run nothing where it could reach files or the network
    deadline: float | None = None  # by `time.monotonic`. What is not run by then earns nothing
    stops_in_a_row: int = 3  # then an exercise's other cases are taken to hang or crash too


@dataclass(frozen=True)
class Plan:
    """What all the jobs of one lab share. A fork server gets ready for it once."""

    lab: str
    setup: str  # the source of the cell that runs before any of the student's
    cases: str
    seed: int
    own_labs: OwnLabs | None = None
    exercises: frozenset[str] | None = None  # if only their cases will be run

    def covers(self, exercise: str) -> bool:
        return self.exercises is None or exercise in self.exercises


@dataclass(frozen=True)
class Job:
    """What one worker is to run: cells, and then cases."""

    plan: Plan
    trial: Trial
    cells: list[tuple[str, bool]]  # each one's source, and whether only its definitions are run
    cases: list[tuple[str, str]]  # each one's exercise and id
    checked_after: dict[str, int]  # by exercise, an index in `cells`
    helpers: dict[str, str]  # the student's own modules, by path
    key: bytes = field(default_factory=secrets.token_bytes)


def signer(key: bytes) -> Callable[[bytes], bytes]:
    """Gives the signature of each reply in turn, so that none can be added, dropped or repeated."""
    numbers, digest = count(), blake2b
    return lambda reply: digest(b"%d %b" % (next(numbers), reply), key=key).hexdigest().encode()


class Ending(Enum):
    """Why a worker stopped replying. The name crosses the pipe. The value follows "Cell 3 ..."."""

    TIMED_OUT = "did not finish in {seconds:g} seconds"
    OUT_OF_TIME = "was not finished when the time for grading ran out"
    EXITED = "ended the Python process"
    KILLED = "was killed"
    DISMISSED = "was dismissed"
    OUT_OF_MEMORY = "used more memory than is allowed"
    OUT_OF_DISK = "wrote more to disk than is allowed"
    FORGED = "wrote to the grader in the judge's name"
    GARBLED = "wrote nonsense to the grader"


class Stopped(Exception):
    """The worker will not reply."""

    def __init__(self, ending: Ending, seconds: float = 0) -> None:
        super().__init__(ending.value.format(seconds=seconds))
        self.ending = ending
