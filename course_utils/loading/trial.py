"""The settings of a run of cases."""

from dataclasses import dataclass

from course_utils.checking.labs import VISIBLE


@dataclass(frozen=True)
class Limits:
    cell_seconds: float = 60
    case_seconds: float = 30
    notebook_seconds: float = 1800
    memory_megabytes: float = 4000


@dataclass(frozen=True)
class Trial:
    """Which package of cases to run, on which inputs, and within which limits."""

    cases: str = VISIBLE
    seed: int = 0
    limits: Limits = Limits()
    private: tuple[str, ...] = ()  # kept from student code, even if inside a system folder
