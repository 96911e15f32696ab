"""Lab 20: a small Dynamo."""

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor
from torch.fx.node import map_arg

from course_utils.graphs import example_value
from course_utils.tracing.bytecode import Unsupported, code_of
from course_utils.tracing.frames import (
    EXHAUSTED,
    Call,
    Frame,
    default_of,
    first_frame,
    simple_step,
    unpack,
)
from course_utils.tracing.rules import Way, plan_call
from course_utils.tracing.traces import Backend, GraphBreak, Guard, Segment, Trace, torch_modes
from course_utils.tracing.values import Kind, OutsideList, Source, Values, kind_of, name_of


def step(frame: Frame, call: Call) -> Frame:
    """Carry out the frame's next instruction. Return the frame that is to run after it."""
    instruction, stack = frame.instruction, frame.stack
    frame.position += 1
    match instruction:
        case "OPERATOR", (function, count):
            stack.append(call(function, *frame.pop(count)))
        case "CALL", (count, keywords):
            named = dict(zip(keywords, frame.pop(len(keywords)), strict=True))
            result = call(*frame.pop(1 + count - len(keywords)), **named)
            if isinstance(result, Frame):
                result.caller = frame
                return result
            stack.append(result)
        case "RETURN_VALUE", _:
            assert frame.caller is not None
            frame.caller.stack.append(stack.pop())
            return frame.caller
        case "UNPACK_SEQUENCE", count:
            stack.extend(reversed(call(unpack, stack.pop(), count)))
        case "POP_JUMP_IF", (truth, target):
            if call(bool, stack.pop()) == truth:
                frame.position = target
        case "FOR_ITER", target:
            stack.append(call(next, stack[-1], EXHAUSTED))
            if stack[-1] is EXHAUSTED:
                frame.pop(2)
                frame.position = target
        case _:
            simple_step(frame, instruction, call)
    return frame


def guard_for(value: Any) -> Guard:
    """A test of whether another value may take this one's place in a trace."""
    ways: dict[Kind, Callable[[Any], Any]] = {
        Kind.TENSOR: lambda t: (t.shape, t.stride(), t.dtype, t.device, t.requires_grad),
        Kind.CONSTANT: repr,  # to `==`, 0.0 is -0.0, and NaN is not even itself
        Kind.FUNCTION: lambda function: (function, getattr(function, "__code__", None)),
        Kind.SEQUENCE: len,
        Kind.OBJECT: type,
    }
    facts_of = ways[kind_of(value)]
    # Taken now, since the value itself may change, and a tensor should not be kept alive.
    exact_type, facts = type(value), facts_of(value)
    return lambda other: type(other) is exact_type and facts_of(other) == facts


def look(trace: Trace, value: Any) -> Any:
    """What the tracer may know of a symbolic value, at the price of a guard if it is a source."""
    if not isinstance(value, Source):
        return value
    if value not in trace.seen:
        real = trace.values[value]
        trace.guards[value] = guard_for(real)
        match kind_of(real):
            case Kind.TENSOR:
                trace.seen[value] = trace.add_input(value)
            case Kind.CONSTANT | Kind.FUNCTION:
                trace.seen[value] = real
            case Kind.SEQUENCE:
                sources = [trace.read(operator.getitem, value, i) for i in range(len(real))]
                items = [look(trace, source) for source in sources]
                trace.seen[value] = OutsideList(value, items) if type(real) is list else (*items,)
            case Kind.OBJECT:
                trace.seen[value] = value
    return trace.seen[value]


def record_op(trace: Trace, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Add a tensor operation to the graph. Return its symbolic result, or raise `GraphBreak`."""
    fake_args, fake_kwargs = map_arg((args, kwargs), example_value)
    try:
        with trace.faking():
            result = function(*fake_args, **fake_kwargs)
    except Exception as error:
        raise GraphBreak(f"{name_of(function)} fails on fake tensors") from error
    parts = result if isinstance(result, tuple | list) else [result]
    if result is not None and not all(isinstance(part, Tensor) for part in parts):
        raise GraphBreak(f"{name_of(function)} gives something other than tensors")
    # Only now, so that a break leaves no node behind.
    node = trace.add_call(function, args, kwargs)
    node.meta["example_value"] = result
    if not isinstance(result, tuple | list):
        return None if result is None else node
    picks = [trace.add_call(operator.getitem, (node, index), {}) for index in range(len(parts))]
    for pick, part in zip(picks, parts, strict=True):
        pick.meta["example_value"] = part
    return type(result)(picks)


def trace_call(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call on symbolic values. Return its symbolic result, or a frame to go on in."""
    way, function, args, kwargs = plan_call(trace, look, function, args, kwargs)
    if way is Way.READ:
        return trace.read(function, *args)
    if way is Way.RECORD:
        return record_op(trace, function, args, kwargs)
    if way is Way.FOLD:
        try:
            return function(*args, **kwargs)
        except Exception as error:  # the program must raise it, after all that comes before
            raise GraphBreak(f"{name_of(function)} raises {type(error).__name__}") from error
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        code, variables = code_of(function), signature.bind(*args, **kwargs).arguments
    except (Unsupported, TypeError) as error:
        raise GraphBreak(str(error)) from error
    for name in signature.parameters:
        if name not in variables:
            variables[name] = trace.read(default_of, function, name)
    return Frame(function, code, variables)


def trace_segment(frame: Frame, backend: Backend) -> Segment:
    """Trace from where the real frame stands, to the end of the call or to a graph break."""
    trace = Trace(frame)
    look(trace, trace.read(torch_modes))

    symbolic = trace.frame
    while not symbolic.is_done:
        before = symbolic.copy()  # a step that breaks has already popped its operands
        try:
            symbolic = step(symbolic, partial(trace_call, trace))
        except GraphBreak as reason:
            return trace.finish(before, backend, str(reason))
    return trace.finish(symbolic, backend)


def tiny_compile(
    function: Any, backend: Backend, limit: int = 8, report: Callable[[Segment], Any] = id
) -> Callable[..., Any]:
    """A function that does what `function` does, with its tensor operations in graphs."""
    cache: dict[Hashable, list[Segment]] = defaultdict(list)

    def compiled(*args: Any, **kwargs: Any) -> Any:
        frame = first_frame(function, args, kwargs)
        while not frame.is_done:
            segments, values = cache[frame.place], Values(frame)
            segment = next((each for each in segments if each.accepts(values)), None)
            if segment is None:
                if len(segments) == limit:
                    break
                segment = trace_segment(frame, backend)
                segments.append(segment)
                report(segment)
            frame = segment.run(values)
            if not frame.is_done:
                frame = step(frame, operator.call)  # the instruction that could not be traced
        while not frame.is_done:
            frame = step(frame, operator.call)
        return frame.stack[0]

    return compiled


why_not_run_it_once = """
A tracer that runs the function once on watched tensors sees only the operations. It cannot see the
`if`, the global or the list that chose them, so it has no way to know when its graph has gone
stale: a flag that changes is silently ignored. A bytecode tracer makes every read itself, and can
guard on each. At a branch on data the first can only fail or fix one side, since Python's frame is
not its own to save, while ours holds the frame as data and resumes from it. The price is that it
must model Python: each new version's bytecode, and each construct, or else fall back to eager.
"""
why_not_run_it_once_rubric = [
    "Says that a tracer of tensors does not see the Python values that chose the operations.",
    "Gives a change after which its graph is silently stale, such as a flag or a global.",
    "Says that resuming after a branch on data needs the frame: its stack, variables and position.",
    "Names the price: each version of Python and each construct must be modelled, or fall back.",
]
