"""Where the course's own files are, and how any file is read as text and written."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
_PACKAGED = PACKAGE / "packaged_notebooks"

# A wheel carries the notebooks inside the package; a clone has them beside it.
CLONE = None if _PACKAGED.is_dir() else PACKAGE.parent
NOTEBOOKS = _PACKAGED if CLONE is None else CLONE / "notebooks"
START_NOTEBOOK = "00_start.ipynb"
INSTALLER = (CLONE or _PACKAGED) / "install.py"

# The packages that student code must not see. Where they are installed, they lie beside this one.
SOLUTIONS = PACKAGE.with_name("solutions")
WITHHELD = [SOLUTIONS, PACKAGE.with_name("autograder")]
PACKAGES = [PACKAGE, *WITHHELD]

_UNICODE = "utf-8", "utf-8-sig", "utf-16le", "utf-16be"


def decode(data: bytes, code_pages: Sequence[str] = ("windows-1252",)) -> str:
    """The one place where a user's bytes become text: as Unicode, or in one of these code pages."""
    from turbohtml.detect import Detection, detect  # late: most processes decode nothing

    found = detect(data, Detection(allowed=frozenset({*_UNICODE, *code_pages})))
    return data.decode(found.codec or "utf-8", errors="replace").removeprefix("\ufeff")


def write_atomically(path: Path, content: str | bytes | Path, flush: bool = True) -> None:
    """Write this, or a copy of this file. A failure leaves the old file, and names the path.

    With `flush` it outlasts a power cut. A file that can be made again need not wait for that.
    """
    new_folders = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if isinstance(content, Path):
            shutil.copyfile(content, draft)
        else:
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if flush:
            _flush(draft, os.O_RDWR)
        draft.replace(path)
        # A name is kept in the folder above it. Windows cannot open a folder.
        for named in (path, *new_folders) if flush and os.name == "posix" else ():
            _flush(named.parent, os.O_RDONLY)
    except OSError as error:
        draft.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_if_changed(path: Path, content: str) -> None:
    """For files that are made again and again, and are mostly the same."""
    if not path.is_file() or path.read_bytes() != content.encode():
        write_atomically(path, content, flush=False)


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
