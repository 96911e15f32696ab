"""Write values as C. Each line goes in the outermost scope that has all that it depends on."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import torch
from torch.fx import Node

from course_utils.codegen.formulas import DTYPES, formula, reduction, type_of
from course_utils.codegen.indexing import Quotient, Size, Variable, estimate
from course_utils.codegen.terms import Kept, Term
from course_utils.codegen.tiles import Tile
from course_utils.codegen.values import Buffer, Choice, Fetch, Position
from course_utils.graphs import is_view, op_name
from course_utils.loops.bodies import Apply, Constant, Reduce, Value
from course_utils.loops.c_code import c_float

FAULT = Buffer(torch.int64, 2)  # where kernels note a bad index: the size, and the index

PRODUCT = re.compile("mm|convolution|attention")  # in the name of an op
_UNTELLING = r"^_|native_|_legit.*|_with_indices|scaled_dot_product_flash_|_for_cpu|_element_type"

Argument = Any  # a buffer, a size, or a tile, which stands for its function in C


@dataclass(eq=False)
class Step:
    """One call of a kernel. The layers of a model make the same C, with other arguments."""

    body: str
    arguments: list[Argument]
    written: Buffer
    is_shared: bool  # among threads
    work: Size  # roughly, in operations
    terms: Sequence[Term] = ()  # all that it computes, in order. It stores the last

    @cached_property
    def name(self) -> str:
        return f"kernel_{hashlib.sha256(self.body.encode()).hexdigest()[:12]}"

    @property
    def origins(self) -> list[Node]:
        """The calls that it computes. Laying out a product's operand counts only if that is all."""
        origins = [term.origin for term in self.terms if term.origin and not _lays_out(term)]
        if all(map(is_view, origins)):
            origins = [term.origin for term in self.terms if term.origin]
        return list(dict.fromkeys(origins))

    @cached_property
    def label(self) -> str:
        """For people, as in a profile: what it computes, and the start of its digest."""
        names = (op_name(node) for node in self.origins if not is_view(node))
        ops = dict.fromkeys(re.sub(_UNTELLING, "", name) for name in names)
        first = sorted(ops, key=lambda op: not PRODUCT.search(op))[:4]
        return "_".join(["kernel", *(first or ["copy"]), self.name[-12:-8]])

    @property
    def buffers(self) -> list[Buffer]:
        return [each for each in self.arguments if isinstance(each, Buffer)]

    @property
    def source(self) -> str:
        return f"void {self.name}(const long *arguments) {{\n{self.body}\n}}\n"


@dataclass(frozen=True)
class Lanes:
    """A run of one loop's turns that go together, on vectors. In C their number is `width`."""

    variable: Variable
    first: str
    most: int  # that the width may be


@dataclass
class Scope:
    """A block of C. `turns` is about how often it runs in one call of the kernel."""

    variables: frozenset[str] = frozenset()
    turns: int = 1
    lanes: Lanes | None = None  # if it is the body of a loop over those
    lines: list[str] = field(default_factory=list)
    names: dict[Value, str] = field(default_factory=dict)
    is_sealed: bool = False

    def lets_out(self, value: Value) -> bool:
        return not self.is_sealed and self.variables.isdisjoint(value.variables)


@dataclass(frozen=True, eq=False)
class Named(Value):
    """A float that the code around it provides."""

    text: str
    loops: frozenset[str]

    @cached_property
    def variables(self) -> frozenset[str]:
        return self.loops


class Writer:
    """For one kernel. It notes the kernel's arguments, and how often each value is computed."""

    def __init__(self) -> None:
        self.turns: Counter[Value] = Counter()
        self._arguments: dict[Argument, str] = {}
        self._numbers = count()

    def step(self, lines: list[str], written: Buffer, is_shared: bool, work: Size) -> Step:
        declarations = []
        for number, (argument, name) in enumerate(self._arguments.items()):
            if isinstance(argument, Buffer):
                is_read_only = argument not in (written, FAULT)
                kind = f"{'const ' * is_read_only}{DTYPES[argument.dtype].in_memory} *"
            else:
                kind = "Multiply *" if isinstance(argument, Tile) else "long "
            declarations.append(f"{kind}const {name} = ({kind.strip()})arguments[{number}];")
        body = "\n".join(indented([*declarations, *lines]))
        return Step(body, list(self._arguments), written, is_shared, work)

    def argument(self, argument: Argument) -> str:
        kind = {Buffer: "buffer", Tile: "multiply"}.get(type(argument), "size")
        name = "fault" if argument is FAULT else f"{kind}{len(self._arguments)}"
        return self._arguments.setdefault(argument, name)

    def index(self, index: Size, gathered: dict[Variable, str] | None = None) -> str:
        """What has no variable in it, and is not a number, is worked out in Python."""
        if isinstance(index, int) or index.is_Integer:
            return str(index) if index > -(2**63) else "(-__LONG_MAX__ - 1)"
        if isinstance(index, Variable):
            return gathered[index] if gathered and index in gathered else index.name
        if not index.has(Variable):
            return self.argument(index)
        texts = [self.index(part, gathered) for part in index.args]
        sign = " / " if isinstance(index, Quotient) else " + " if index.is_Add else " * "
        return f"({sign.join(texts)})"

    def address(self, fetch: Fetch, scopes: Sequence[Scope] = ()) -> str:
        """The element, as something that can be assigned to."""
        return f"{self.argument(fetch.buffer)}[{self._position(fetch.position, scopes)}]"

    def store(self, target: Fetch, value: Value, scopes: Sequence[Scope]) -> None:
        stored = DTYPES[target.dtype].store.format(self.value(value, scopes))
        line = f"{self.address(target, scopes)} = {stored};"
        scopes[-1].lines.append(f"if (!*fault) {line}" if target.position.gathered else line)

    def value(self, value: Value, scopes: Sequence[Scope]) -> str:
        """See that a C variable holds the value, inside these scopes. Return its name."""
        if isinstance(value, Constant):
            return f"({c_float(value.number)})"
        if known := next((s.names[value] for s in scopes if value in s.names), None):
            return known
        scopes = _as_far_out_as_possible(value, scopes)
        home, name = scopes[-1], f"v{next(self._numbers)}"
        self.turns[value] += home.turns
        if isinstance(value, Reduce) and home.lanes:
            return self._reduce_in_lanes(value, name, scopes)
        if isinstance(value, Reduce):
            self._reduce(value, name, scopes)
        elif isinstance(value, Choice):
            self._choose(value, name, scopes)
        else:
            text = self._expression(value, scopes)
            home.lines.append(f"{type_of(value.dtype)} {name} = {text};")
        home.names[value] = name
        return name

    def _expression(self, value: Value, scopes: Sequence[Scope]) -> str:
        match value:
            case Named(text):
                return text
            case Position():
                return self._position(value, scopes)
            case Fetch(buffer):
                return DTYPES[buffer.dtype].load.format(self.address(value, scopes))
            case Apply(op, operands):
                if op.endswith("_index"):
                    self.argument(FAULT)
                names = [self.value(operand, scopes) for operand in operands]
                return formula(op, value.dtype, operands[-1].dtype).format(*names)
        raise TypeError(f"{value} is not a value that can be written.")

    def _position(self, position: Position, scopes: Sequence[Scope]) -> str:
        gathered = {name: self.value(number, scopes) for name, number in position.gathered}
        return self.index(position.index, gathered)

    def _choose(self, choice: Choice, name: str, scopes: Sequence[Scope]) -> None:
        """What the condition has no bearing on is safe to compute outside the branch."""
        home, condition, sides = scopes[-1], self.value(choice.condition, scopes), []
        for side in (choice.then, choice.otherwise):
            variables = choice.condition.variables  # with none, one side may never be valid
            branch = Scope(variables, home.turns, is_sealed=not variables)
            result = self.value(side, [*scopes, branch])
            sides.append(indented([*branch.lines, f"{name} = {result};"]))
        home.lines += [f"{type_of(choice.dtype)} {name};", f"if ({condition}) {{", *sides[0]]
        home.lines += ["} else {", *sides[1], "}"]

    def _reduce(self, total: Reduce, name: str, scopes: Sequence[Scope]) -> None:
        """Vectors run along the reduction, with a total in each lane."""
        clause, start = reduction(total.op, total.dtype)
        loops, item = _nest(total, scopes[-1].turns)
        inner = loops[-1][1]
        inner.lines.append(self._accumulate(total, item, name, [*scopes, *dict(loops).values()]))
        # Several vectors at a time, since each addition must wait for the one before it.
        lanes = "simdlen(32) " * (estimate(loops[-1][0].size) >= 256)
        pragma = f"#pragma omp simd {lanes}reduction({clause} : {name})"
        scopes[-1].lines += [
            f"{type_of(total.dtype)} {name} = {start};",
            *self._close(loops, pragma),
        ]

    def _reduce_in_lanes(self, total: Reduce, name: str, scopes: Sequence[Scope]) -> str:
        """Vectors run across the results, as for a sum of rows. Its loops go before the lanes'."""
        lanes = scopes[-1].lanes
        assert lanes is not None
        outer = _as_far_out_as_possible(total, scopes[:-1], at_least=2)
        loops, item = _nest(total, outer[-1].turns)
        own, last = f"{name}[lane]", loops[-1][1]
        inner = Scope(scopes[-1].variables, last.turns * lanes.most, lanes)
        inner.lines.append(
            self._accumulate(total, item, own, [*outer, *dict(loops).values(), inner])
        )
        last.lines += over_lanes(lanes, inner.lines)
        outer[-1].lines += [
            f"{type_of(total.dtype)} {name}[{lanes.most}];",
            *over_lanes(lanes, [f"{own} = {reduction(total.op, total.dtype)[1]};"]),
            *self._close(loops),
        ]
        outer[-1].names[total] = own
        return own

    def _accumulate(self, total: Reduce, item: Value, name: str, scopes: Sequence[Scope]) -> str:
        if total.op == "add" and total.dtype == torch.float32:  # only a product sums in float32
            assert isinstance(item, Apply)
            self.turns[item] += scopes[-1].turns
            a, b = (self.value(factor, scopes) for factor in item.operands)
            return f"{name} = MUL_ADD({a}, {b}, {name});"
        combine = formula(total.op, total.dtype, total.dtype)
        return f"{name} = {combine.format(name, self.value(item, scopes))};"

    def _close(self, loops: list[tuple[Reduce, Scope]], pragma: str = "") -> list[str]:
        lines: list[str] = []
        for total, scope in reversed(loops):
            own = loop(total.variable, self.index(total.size), [*scope.lines, *lines])
            has_no_loop = not any(line.lstrip().startswith("for (") for line in own[1:])
            lines = [pragma, *own] if pragma and has_no_loop else own
        return lines


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def loop(name: str, end: str, lines: Sequence[str], start: str = "0") -> list[str]:
    return [f"for (long {name} = {start}; {name} < {end}; {name}++) {{", *indented(lines), "}"]


def over_lanes(
    lanes: Lanes, lines: Sequence[str], start: str = "0", end: str = "width"
) -> list[str]:
    own = f"const long {lanes.variable.name} = {lanes.first} + lane;"
    return ["#pragma omp simd", *loop("lane", end, [own, *lines], start)]


def _lays_out(term: Term) -> bool:
    is_a_copy = term.is_free or isinstance(term, Kept)
    return bool(is_a_copy and term.origin and PRODUCT.search(op_name(term.origin)))


def _nest(total: Reduce, turns: int) -> tuple[list[tuple[Reduce, Scope]], Value]:
    """Reductions directly inside each other share a total. Return their loops, and the item."""
    loops, item = [], total
    while True:
        turns *= estimate(item.size)
        loops.append((item, Scope(frozenset([item.variable]), turns)))
        inner = item.body
        if not isinstance(inner, Reduce) or (inner.op, inner.dtype) != (total.op, total.dtype):
            return loops, inner
        item = inner


def _as_far_out_as_possible(
    value: Value, scopes: Sequence[Scope], at_least: int = 1
) -> list[Scope]:
    scopes = list(scopes)
    while len(scopes) > at_least and scopes[-1].lets_out(value):
        scopes.pop()
    return scopes
