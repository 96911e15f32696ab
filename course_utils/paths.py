"""Where the course's own notebooks are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_PACKAGED = _PACKAGE / "packaged_notebooks"

# A wheel carries the notebooks inside the package; a clone has them beside it.
NOTEBOOKS = _PACKAGED if _PACKAGED.is_dir() else _PACKAGE.parent / "notebooks"
