"""Find the modules of a student's own that lie beside a notebook, and that it imports."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from course_utils.files import decode
from course_utils.notebook.cells import MAX_CHARS, expect_at_most

_IMPORTS = re.compile(
    r"(?:^|[;:])[ \t]*(?:from +(\w+)|import +([\w., ]+)|%run +(?:-i +)?[\"'./]*(\w+))", re.M
)


def find_helpers(folder: Path, sources: Iterable[str]) -> dict[str, str]:
    """The text of each, by the path at which Python looks for it. They may import one another."""
    helpers: dict[str, str] = {}
    unread, seen, size = list(sources), set[str](), 0
    while unread:
        for module in sorted(set(_imported_by(unread.pop())) - seen):
            seen.add(module)
            for name, path in _files_of(module, folder):
                size += path.stat().st_size
                expect_at_most(MAX_CHARS, size, "bytes of helpers", path)
                helpers[name] = re.sub(r"\r\n?", "\n", decode(path.read_bytes()))
                unread.append(helpers[name])
    return helpers


def _imported_by(source: str) -> Iterator[str]:
    for found in _IMPORTS.finditer(source):
        yield from re.findall(r"(?:^|,) *(\w+)", "".join(found.groups(default="")))


def _files_of(module: str, folder: Path) -> Iterator[tuple[str, Path]]:
    def is_its_own(path: Path) -> bool:
        return path.is_file() and path.resolve().is_relative_to(folder.resolve())

    # Canvas and browsers number a file whose name they have seen: helpers-2.py, helpers (2).py.
    numbered = re.compile(rf"{module}(?:-(\d+)| ?\((\d+)\))?\.py")
    copies = {
        int(found[1] or found[2] or 0): path
        for path in folder.glob(f"{module}*.py")
        if (found := numbered.fullmatch(path.name)) and is_its_own(path)
    }
    if copies:
        yield f"{module}.py", copies.get(0) or copies[max(copies)]
    elif module not in ("autograder", "course_utils", "solutions"):
        for path in filter(is_its_own, sorted((folder / module).rglob("*.py"))):
            yield path.relative_to(folder).as_posix(), path
