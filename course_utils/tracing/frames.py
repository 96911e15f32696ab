"""The state of a running function, and the instructions that lab 20 does not set as work."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from typing import Any

from course_utils.tracing.bytecode import Code, Instruction, throw

Call = Callable[..., Any]  # like `operator.call`: it gets a function, and then its arguments

EXHAUSTED = object()  # for `next` to give when an iterator has no more


@dataclass(eq=False)
class Frame:
    """A call that is under way. `position` is that of its next instruction."""

    function: Any
    code: Code
    variables: dict[str, Any]
    stack: list[Any] = field(default_factory=list)
    position: int = 0
    caller: "Frame | None" = None

    @property
    def instruction(self) -> Instruction:
        return self.code.instructions[self.position]

    @property
    def is_done(self) -> bool:
        """Only a `first_frame` runs off its end. The result is then alone on its stack."""
        return self.position == len(self.code.instructions)

    @property
    def place(self) -> Hashable:
        """Equal for frames that have the same work left, whatever their values."""
        return tuple((f.function, f.code, f._next_work(), *f.variables) for f in self.and_callers())

    def _next_work(self) -> int:
        """Some versions of Python get back to a loop's start by way of one more jump."""
        return (
            self.instruction.arg
            if not self.is_done and self.instruction.name == "JUMP"
            else self.position
        )

    def and_callers(self) -> Iterator["Frame"]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.caller

    def pop(self, count: int) -> list[Any]:
        """Take this many values off the stack. The one that was on top comes last."""
        return [self.stack.pop() for _ in range(count)][::-1]

    def copy(self) -> "Frame":
        return replace(self, variables=dict(self.variables), stack=list(self.stack))


def first_frame(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Frame:
    """A frame with a single instruction, which calls the function."""
    code = _one_call(len(args) + len(kwargs), tuple(kwargs))
    return Frame(None, code, {}, [function, *args, *kwargs.values()])


@cache
def _one_call(count: int, keywords: tuple[str, ...]) -> Code:
    return Code("the caller", (Instruction("CALL", (count, keywords)),))


def simple_step(frame: Frame, instruction: Instruction, call: Call) -> None:
    """Carry out an instruction that loads, stores, shuffles or jumps."""
    stack = frame.stack
    match instruction:
        case "LOAD_CONST", value:
            stack.append(value)
        case "LOAD_FAST", name:
            if name not in frame.variables:
                call(throw, UnboundLocalError(f"the local variable {name!r} has no value yet"))
            stack.append(frame.variables[name])
        case "STORE_FAST", name:
            frame.variables[name] = stack.pop()
        case "LOAD_GLOBAL", name:
            stack.append(call(load_global, frame.function, name))
        case "LOAD_ATTR", name:
            stack.append(call(getattr, stack.pop(), name))
        case "POP_TOP", _:
            stack.pop()
        case "COPY", depth:
            stack.append(stack[-depth])
        case "SWAP", depth:
            stack[-1], stack[-depth] = stack[-depth], stack[-1]
        case "JUMP", target:
            frame.position = target
        case _:
            raise ValueError(f"{instruction} is not one of the simple instructions.")


def load_global(function: Any, name: str) -> Any:
    """What a name means in a function that does not bind it."""
    if name in (free := function.__code__.co_freevars):
        try:
            return function.__closure__[free.index(name)].cell_contents
        except ValueError:
            raise NameError(f"the enclosing function's {name!r} has no value yet") from None
    for namespace in (function.__globals__, function.__builtins__):
        if name in namespace:
            return namespace[name]
    raise NameError(f"name {name!r} is not defined")


def default_of(function: Any, name: str) -> Any:
    """The default of a parameter, as it is now."""
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    if name in positional:
        return function.__defaults__[positional.index(name) - len(positional)]
    return function.__kwdefaults__[name]


def unpack(items: Iterable[Any], count: int) -> tuple[Any, ...]:
    """The items, of which there must be just so many."""
    if len(found := tuple(islice(items, count + 1))) != count:
        raise ValueError(f"cannot unpack that into {count} values")
    return found
