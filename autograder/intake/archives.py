"""Unpack a zip file that nobody has vouched for."""

import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath, PureWindowsPath

from course_utils.errors import CourseError
from course_utils.notebook.notes import printable
from course_utils.notebook.reading import ends_in

MAX_GIGABYTES = 5  # unpacked
MAX_FILES = 50_000
_NAME_IS_UTF8 = 0x800


def unpack(path: Path, folder: Path, only: str = "") -> None:
    """Nothing is written unless every entry is acceptable. A link becomes an ordinary file.

    `only` is a pattern of how the names to unpack end.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            entries = [e for e in archive.infolist() if ends_in(e.filename, only)]
            _expect_within_limits(entries)
            for entry, place in [(entry, _place_of(entry)) for entry in entries]:
                target = folder / place
                (target if entry.is_dir() else target.parent).mkdir(parents=True, exist_ok=True)
                if not entry.is_dir():
                    # zipfile reads no further than the size that an entry declares.
                    with archive.open(entry) as packed, unused(target).open("wb") as file:
                        shutil.copyfileobj(packed, file)
    except CourseError as problem:
        raise CourseError(f"{path} {problem}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise CourseError(f"{path} cannot be unpacked: {printable(str(cause))}.") from None


def unused(path: Path) -> Path:
    """The path itself, or a numbered one beside it if that is taken."""
    found, number = path, 1
    while found.exists() or found.is_symlink():
        number += 1
        found = path.with_stem(f"{path.stem} ({number})")
    return found


def _expect_within_limits(entries: list[zipfile.ZipInfo]) -> None:
    if len(entries) > MAX_FILES:
        raise CourseError(f"holds {len(entries):,} files, and the limit is {MAX_FILES:,}")
    if (size := sum(entry.file_size for entry in entries) / 1e9) > MAX_GIGABYTES:
        raise CourseError(f"unpacks to {size:.1f} GB, and the limit is {MAX_GIGABYTES:g}")


def _place_of(entry: zipfile.ZipInfo) -> PurePosixPath:
    name = entry.filename
    if not entry.flag_bits & _NAME_IS_UTF8:  # many programs write UTF-8 and do not say so
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    place = PurePosixPath(name.replace("\\", "/"))
    if place.is_absolute() or ".." in place.parts or PureWindowsPath(name).drive:
        raise CourseError(f"is refused: the path {printable(name)} leads out of it")
    return PurePosixPath(*map(short_enough, place.parts))


def short_enough(name: str) -> str:
    """Windows counts a name's characters, and Linux its bytes. An LMS's ids come first."""
    start = name.encode(errors="replace")[:200].decode(errors="ignore")
    return start if start == name else start + PurePosixPath(name).suffix[:10]
