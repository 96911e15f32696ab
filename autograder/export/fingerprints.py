"""Reduce an answer to fingerprints: its short runs of tokens, in a form that disguises leave alone.

Code is read as the values that it computes. A variable stands for what was last assigned to it,
and a value is spelt out where it is first used. So these two have the same tokens:

    return f(x.shape) + g(x.shape)          s = y.shape; a = f(s); return a + g(s)

The student's own names, comments, layout, messages, prints, imports and signatures have none.
"""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby

from course_utils.notebook.cells import parsed

CODE_RUN, PROSE_RUN = 12, 3  # the length of a fingerprint, in tokens and in words
_VARIABLE = "variable"
_LEFT_OUT = ast.expr_context | ast.arguments | ast.Import | ast.ImportFrom | ast.Pass

Token = tuple[str, int]  # with the number of the piece that it is in


@dataclass(frozen=True)
class Fingerprinted:
    pieces: list[str]  # the text, in lines of code or in words
    places: dict[int, set[int]]  # for each fingerprint, the pieces that it comes from

    def runs(self, shared: Set[int], others: Set[int], least: float) -> list[tuple[str, bool]]:
        """The text in parts, each with whether over `least` of its fingerprints are shared."""
        ours = Counter(piece for each in shared for piece in self.places[each])
        rest = Counter(piece for each in others for piece in self.places[each])
        parts = groupby(range(len(self.pieces)), lambda n: ours[n] > least * (ours[n] + rest[n]))
        return [("".join(self.pieces[n] for n in part), is_shared) for is_shared, part in parts]


def of_prose(text: str) -> Fingerprinted:
    pieces = re.split(r"(?<=\s)(?=\S)", text)
    words = [(w, n) for n, piece in enumerate(pieces) for w in re.findall(r"\w+", piece.casefold())]
    return Fingerprinted(pieces, _places([words], PROSE_RUN))


def of_code(source: str) -> Fingerprinted:
    """What is not Python has no fingerprints."""
    try:
        passages = _Values(tree).passages() if (tree := parsed(source)) else []
    except RecursionError:
        passages = []
    return Fingerprinted(re.split(r"(?<=\n)", source), _places(passages, CODE_RUN))


def _places(passages: list[list[Token]], length: int) -> dict[int, set[int]]:
    """A fingerprint starts at each token, and ends with its passage at the latest."""
    places = defaultdict(set)
    for tokens in passages:
        labels, pieces = tuple(label for label, _ in tokens), [piece for _, piece in tokens]
        for start in range(len(tokens)):
            places[hash(labels[start : start + length])].update(pieces[start : start + length])
    return dict(places)


@dataclass(eq=False)
class _Term:
    label: str
    line: int
    parts: list["_Term"] = field(default_factory=list)
    value: int | None = None  # equal for expressions that compute the same. A statement has none
    is_read: bool = False  # of an assignment: whether its variable is used


class _Values:
    """A module's statements, with each variable replaced by its value."""

    def __init__(self, tree: ast.Module) -> None:
        self._own = {name for node in ast.walk(tree) for name in _names_given_by(node)}
        self._assignments: dict[str, _Term] = {}
        self._statements = self._terms(tree, 0)

    def passages(self) -> list[list[Token]]:
        """One for each statement, so that adding or moving one leaves the others as they were."""
        passages: list[list[Token]] = []
        spelt, pending = set(), self._statements[::-1]
        while pending:
            if (term := pending.pop()).is_read:
                continue
            if term.value is None:
                passages.append([])
            elif term.parts and term.value in spelt:
                term = _Term(_VARIABLE, term.line)
            spelt.add(term.value)
            passages[-1] += [(term.label, term.line)] * bool(term.label)
            pending += reversed(term.parts)
        return passages

    def _terms(self, node: ast.AST, line: int) -> list[_Term]:
        line = getattr(node, "lineno", line + 1) - 1
        match node:
            case ast.Expr(ast.Constant() | ast.Call(ast.Name("print"))):
                return []
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=value):
                return [self._assign(name, value, line)] if value else []
            case ast.NamedExpr(ast.Name(name), value):
                return self._assign(name, value, line).parts
            case ast.Name(name, ast.Load()) if name in self._assignments:
                self._assignments[name].is_read = True
                return self._assignments[name].parts
            case ast.AugAssign(ast.Name(name), op, value):
                total = ast.BinOp(ast.Name(name, ast.Load()), op, value)
                return [self._assign(name, total, line)]
            case ast.Name(name):
                self._assignments.pop(name, None)
                return [_Term(self._public(name), line, value=hash(name))]
            case ast.FunctionDef(body=body) | ast.Lambda(body=body):
                outer = dict(self._assignments)
                for each in ast.walk(node.args):
                    self._assignments.pop(getattr(each, "arg", ""), None)
                parts = self._all(body if isinstance(body, list) else [body], line)
                self._assignments = outer
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                outer = dict(self._assignments)  # its loops bind the names that its element reads
                parts = self._all(sorted(ast.iter_child_nodes(node), key=_is_no_loop), line)
                self._assignments = outer
            case _:
                parts = self._all(list(ast.iter_child_nodes(node)), line)
        label = self._label(node)
        value_number = hash((label, getattr(node, "attr", ""), *(part.value for part in parts)))
        is_a_statement = isinstance(node, ast.stmt | ast.Module)
        return [_Term(label, line, parts, None if is_a_statement else value_number)]

    def _all(self, nodes: Sequence[ast.AST], line: int) -> list[_Term]:
        kept = (node for node in nodes if not isinstance(node, _LEFT_OUT))
        return [term for node in kept for term in self._terms(node, line)]

    def _assign(self, name: str, value: ast.expr, line: int) -> _Term:
        """It has no token. If nothing reads the variable, the value is spelt out here."""
        parts = self._terms(value, line)
        self._assignments[name] = _Term("", line, parts, is_read=not parts[0].parts)
        return self._assignments[name]

    def _public(self, name: str) -> str:
        return _VARIABLE if name in self._own else name

    def _label(self, node: ast.AST) -> str:
        match node:
            case ast.Module() | ast.Expr():
                return ""
            case ast.Attribute(attr=name):
                return self._public(f".{name}")
            case ast.Constant(str(text)) if not text.isidentifier():
                return "text"
            case ast.Constant(int(number)):
                return hex(number)  # Python refuses to write a very long one in decimal
            case ast.Constant(value):
                return repr(value)
        return type(node).__name__


def _is_no_loop(node: ast.AST) -> bool:
    return not isinstance(node, ast.comprehension)


def _names_given_by(node: ast.AST) -> list[str]:
    """Those that the student chose, and so could change. An attribute's begins with a dot."""
    match node:
        case ast.Name(name, ast.Store()) | ast.arg(name) | ast.ClassDef(name):
            return [name]
        case ast.FunctionDef(name):
            return [name, f".{name}"]
        case ast.Attribute(ast.Name("self"), name, ast.Store()):
            return [f".{name}"]
    return []
