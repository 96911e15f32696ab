"""What users wrote against and stored, in each release. Only ever add to this folder."""

import zipfile
from pathlib import Path

STORED = Path(__file__).parent


def stored_notebooks(folder):
    """Unpack each release's notebooks to `<folder>/<release>/<blank or solved>/<lab>.ipynb`."""
    for path in STORED.glob("notebooks-*.zip"):
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder / path.stem.removeprefix("notebooks-"))
    return folder
