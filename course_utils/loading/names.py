"""Which global names a cell's source reads and binds."""

import re
import symtable
import textwrap
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

_FILE = "<a notebook cell>"
_DEFINITION = re.compile(
    r"^(?:(?:def|class)[ \t]+(\w+)|(\w+)[ \t]*[:=]|from[ \t]+\S+[ \t]+import[ \t](.*))",
    re.MULTILINE,
)

warnings.filterwarnings("ignore", module=_FILE)  # a student's odd escapes are not our concern


@dataclass(frozen=True)
class Names:
    reads: frozenset[str]
    binds: frozenset[str]
    is_exact: bool = True  # False if the source is not plain Python, and the names are guesses


@lru_cache(maxsize=2048)
def names_in(source: str) -> Names:
    source = textwrap.dedent(source)  # as IPython does
    try:
        symbols = list(_global_symbols(symtable.symtable(source, _FILE, "exec")))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        definitions = " ".join(" ".join(groups) for groups in _DEFINITION.findall(source))
        return Names(_words(source), _words(definitions), is_exact=False)
    reads = {symbol.get_name() for symbol in symbols if symbol.is_referenced()}
    # `torch.ops.course.cube` needs the cell that defines `cube`.
    reads.update(re.findall(r"\bops\.\w+\.(\w+)", source))
    binds = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
    return Names(frozenset(reads), frozenset(binds))


def _global_symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from (symbol for symbol in table.get_symbols() if symbol.is_global())
    for child in table.get_children():
        yield from _global_symbols(child)


def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text))
