"""Make one small change to a piece of code. Every line keeps its number."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum, auto

_OPERATORS: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
}
_OPPOSITES = [("min", "max"), ("amin", "amax"), ("minimum", "maximum"), ("any", "all")]
_FUNCTIONS = dict(_OPPOSITES) | {second: first for first, second in _OPPOSITES}
# Without one of these the code still runs, on nearly the same value.
_ADJUSTMENTS = {
    *("abs", "clamp", "clamp_min", "clone", "contiguous", "copy", "detach", "double", "float"),
    *("masked_fill", "nan_to_num", "reversed", "sorted", "to"),
}


class Change(StrEnum):
    CONDITION = auto()  # an operand of `and` or `or` is dropped, or a comprehension's filter
    NEVER = auto()  # an `if` is never taken
    ALWAYS = auto()
    EXPRESSION = auto()  # another takes its place
    STATEMENT = auto()  # it is left out

    @property
    def is_of_a_condition(self) -> bool:
        return self in (Change.CONDITION, Change.NEVER, Change.ALWAYS)


@dataclass(frozen=True)
class Mutant:
    change: Change
    original: str = field(repr=False)
    replaced: ast.expr | ast.stmt
    new: str
    dropped: ast.expr | None = None  # if only this part of what is replaced goes

    @property
    def line(self) -> int:
        return (self.dropped or self.replaced).lineno

    @property
    def old(self) -> str:
        """What goes, on one line."""
        node = self.dropped or self.replaced
        if node.end_lineno != node.lineno:
            return ast.unparse(node)
        line = self.original.encode().splitlines()[node.lineno - 1]
        return line[node.col_offset : node.end_col_offset].decode()

    @property
    def source(self) -> str:
        node, lines = self.replaced, self.original.encode().splitlines(keepends=True)
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        before = b"".join(lines[:first]) + lines[first][: node.col_offset]  # it counts bytes
        after = lines[last][node.end_col_offset :] + b"".join(lines[last + 1 :])
        padding = "\n" * (last - first)
        return f"{before.decode()}({self.new}{padding}){after.decode()}"


def conditions_dropped(source: str, tree: ast.AST) -> Iterator[Mutant]:
    """The source without each operand of `and` or `or`, each filter, and each guard in turn.

    `tree` is the part of the source to change.
    """
    for node in _code_in(tree):
        match node:
            case ast.BoolOp(op=operator, values=values):
                gives_a_default = not any(isinstance(n, ast.Name) for n in ast.walk(values[-1]))
                for dropped in values:
                    rest = ast.BoolOp(operator, [each for each in values if each is not dropped])
                    if gives_a_default:
                        yield Mutant(Change.EXPRESSION, source, node, ast.unparse(rest))
                    else:
                        yield Mutant(Change.CONDITION, source, node, ast.unparse(rest), dropped)
            case ast.comprehension(ifs=filters):
                yield from (Mutant(Change.CONDITION, source, each, "True") for each in filters)
            case ast.If(test=test) if _is_a_guard(node):
                yield Mutant(Change.NEVER, source, test, "False")


def other_changes(source: str, tree: ast.AST) -> Iterator[Mutant]:
    """The source with another branch, operator or constant, or without a statement."""
    for node in _code_in(tree):
        match node:
            case ast.If(test=test) if not _is_a_guard(node):
                yield Mutant(Change.ALWAYS, source, test, "True")
            case (
                ast.Expr(value=ast.Call())
                | ast.AugAssign()
                | ast.Assign(targets=[ast.Subscript() | ast.Attribute()])
            ):
                yield Mutant(Change.STATEMENT, source, node, "None")
            case ast.expr():
                for other in _in_place_of(node):
                    yield Mutant(Change.EXPRESSION, source, node, ast.unparse(other))


def _in_place_of(node: ast.expr) -> Iterator[ast.expr]:
    match node:
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            yield ast.BinOp(left, _OPERATORS[type(operator)](), right)
            yield left
        case ast.Compare(left=left, ops=[test], comparators=right) if type(test) in _OPERATORS:
            yield ast.Compare(left, [_OPERATORS[type(test)]()], right)
        case ast.IfExp(body=body, orelse=otherwise):
            yield from (body, otherwise)
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.UnaryOp(op=ast.USub() | ast.Invert(), operand=operand):
            yield operand
        case ast.Constant(value=int(number) | float(number)):
            yield ast.Constant(number + 1)
        case ast.Call(func=ast.Name(id=name), args=[inner]) if name in _ADJUSTMENTS:
            yield inner
        case ast.Call(func=ast.Attribute(value=inner, attr=name)) if name in _ADJUSTMENTS:
            is_a_function = ast.unparse(inner) in ("torch", "copy")
            yield from node.args[:1] if is_a_function else [inner]
        case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
            yield ast.Call(ast.Name(_FUNCTIONS[name]), node.args, node.keywords)
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _FUNCTIONS:
            yield ast.Call(ast.Attribute(owner, _FUNCTIONS[name]), node.args, node.keywords)


def _is_a_guard(node: ast.If) -> bool:
    return len(node.body) == 1 and isinstance(node.body[0], ast.Continue | ast.Return | ast.Raise)


def _code_in(node: ast.AST) -> Iterator[ast.AST]:
    """Without annotations, and without f-strings, inside which Python 3.11 misplaces nodes."""
    yield node
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in annotations and not isinstance(child, ast.JoinedStr):
            yield from _code_in(child)
