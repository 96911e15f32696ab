"""Parse Python from any thread."""

import ast
import threading

# CPython 3.11 counts the depth of all trees in one variable, so two at a time raise a SystemError.
_ONE_AT_A_TIME = threading.RLock()


def parse(source: str, filename: str = "<unknown>") -> ast.Module:
    with _ONE_AT_A_TIME:
        return ast.parse(source, filename)  # noqa: TID251
