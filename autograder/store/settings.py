"""course.json: the seed and the limits."""

import json
import secrets
from dataclasses import asdict, fields
from pathlib import Path

from course_utils.errors import CourseError
from course_utils.files import write_atomically
from course_utils.sandbox.protocol import Limits, Trial

SETTINGS = "course.json"


def write_settings(root: Path, seed: int | None) -> None:
    seed = secrets.randbelow(2**31) if seed is None else seed
    settings = {"format": 1, "seed": seed, **asdict(Limits())}
    write_atomically(root / SETTINGS, json.dumps(settings, indent=2) + "\n")


def read_settings(root: Path) -> Trial:
    """A limit that the file leaves out has its default."""
    path = root / SETTINGS
    try:
        settings = {**json.loads(path.read_bytes())}
        if (version := settings.pop("format")) != 1:
            raise CourseError(f"{path} has format {version}. Upgrade the grader.")
        seed = int(settings.pop("seed"))
    except KeyError as error:
        raise CourseError(f"{path} lacks the setting {error}.") from None
    except (ValueError, TypeError, OverflowError) as error:
        raise CourseError(f"{path} cannot be read: {error}.") from None
    known = [field.name for field in fields(Limits)]
    for name, limit in settings.items():
        if name not in known:
            raise CourseError(f"{path}: {name} is no setting. The limits: {', '.join(known)}.")
        if type(limit) not in (int, float) or not 0 < limit <= 1e6:
            raise CourseError(f"{path}: {name} must be a number above 0, and a million at most.")
    return Trial("autograder.hidden", seed, Limits(**settings), private=(str(root.resolve()),))
