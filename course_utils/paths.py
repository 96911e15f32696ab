"""Where the course's own files are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_PACKAGED = _PACKAGE / "packaged_notebooks"

# A wheel carries the notebooks inside the package; a clone has them beside it.
CLONE = None if _PACKAGED.is_dir() else _PACKAGE.parent
NOTEBOOKS = _PACKAGED if CLONE is None else CLONE / "notebooks"

# The packages that student code must not see. Where they are installed, they lie beside this one.
WITHHELD = [_PACKAGE.with_name("solutions"), _PACKAGE.with_name("autograder")]
PACKAGES = [_PACKAGE, *WITHHELD]
