"""Visible cases of lab 20."""

import copy
import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from inspect import isfunction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from course_utils.graphs import Tracker, calls, example_value
from course_utils.graphs.behaviour import mismatch
from course_utils.harness.expect import (
    Failure,
    expect,
    expect_close,
    expect_equal,
    expect_error,
    expect_same_behaviour,
    is_equal,
    require,
)
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.provenance import expect_graphs_matter
from course_utils.torch_private import FakeTensor, tree_leaves
from course_utils.tracing.bytecode import code_of
from course_utils.tracing.frames import EXHAUSTED, Frame, first_frame, unpack
from course_utils.tracing.traces import GraphBreak, Segment, Trace
from course_utils.tracing.values import Method, OutsideList, Source, Values

LAB = Lab("20_tracer", makers={"x": lambda: torch.randn(3, 4), "y": lambda: torch.randn(3, 4)})
step = LAB.exercise("step", points=3)
guard_for = LAB.exercise("guard_for", points=3)
look = LAB.exercise("look", points=2)
record_op = LAB.exercise("record_op", points=3)
trace_call = LAB.exercise("trace_call", points=3)
trace_segment = LAB.exercise("trace_segment", points=2)
tiny_compile = LAB.exercise("tiny_compile", points=4, forbids=("torch:compile",))
LAB.question("why_not_run_it_once", points=2)


def affine(x, scale=2, *, shift=0):
    return x * scale + shift


def careful(x):
    try:
        return x.sin()
    except RuntimeError:
        return x


def _as_it_is(gm, inputs):
    return gm


# step


@dataclass
class _Sealed:
    """Like a symbolic value, it is of use only to `call`."""

    value: Any

    def __bool__(self, *_):
        raise Failure("Your step used a value itself. Only `call` may: it may be a symbol.")

    __iter__ = __next__ = __call__ = __bool__


def _sealing_call(function, /, *args, **kwargs):
    def opened(value):
        return value.value if isinstance(value, _Sealed) else value

    function = opened(function)
    if isfunction(function) and function.__name__ == "affine":
        given = dict(zip(function.__code__.co_varnames, args, strict=False)) | kwargs
        return Frame(function, code_of(function), {"scale": 2, "shift": 0} | given)
    result = function(*map(opened, args), **{name: opened(arg) for name, arg in kwargs.items()})
    if function is unpack:
        return tuple(map(_Sealed, result))
    return result if function is bool or result is EXHAUSTED else _Sealed(result)


def _interprets(answer, program: Program) -> None:
    first = first_frame(None, (), {})
    first.stack, first.position = [], 1
    variables = {name: _Sealed(value) for name, value in program.inputs.items()}
    frame = Frame(program.function, code_of(program.function), variables, caller=first)
    for _ in range(2000):
        before, instruction = frame, frame.instruction
        frame = answer(frame, _sealing_call)
        require(isinstance(frame, Frame), f"After {instruction}, it returned {frame!r}.")
        if instruction.name == "RETURN_VALUE":
            expect(not before.stack[1:], "At the return, other values were left on the stack.")
        if frame is first:
            expect_equal(len(first.stack), 1, "the number of values on the caller's stack")
            result = getattr(first.stack[0], "value", first.stack[0])
            return expect_close(result, program.function(*program.args), "The result")
    raise Failure(f"After 2000 steps it has not returned, and is at {frame.instruction}.")


INTERPRETS = Judge(_interprets, caption="`call` gives a frame for affine(x, scale=2, *, shift=0)")


@step.case(INTERPRETS)
def arithmetic(x, y):
    """The operand that was pushed first is the left one."""
    return x - y / 2


@step.case(INTERPRETS)
def a_call_with_keywords(x, y):
    """The keywords name the last arguments, and the function lies under them all."""
    return torch.add(x, y, alpha=3).sum(dim=0, keepdim=True)


@step.case(INTERPRETS)
def unpacking(x):
    """The next instruction stores to the first name, so which item must be on top?"""
    rows, columns = x.shape
    return x * rows - columns


@step.case(INTERPRETS)
def branches(x):
    """A jump may be for a true value or for a false one. The value is popped either way."""
    if x.dim() == 3 or not x.shape[0]:
        return x
    return x.sin() if x.numel() else x.cos()


@step.case(INTERPRETS)
def nested_loops(x):
    """A finished iterator leaves the stack. An item may be 0."""
    for i in range(2):
        for j in (0, 5):
            x = x * i + j
    return x


@step.case(INTERPRETS)
def a_call_that_gives_a_frame(x):
    """The new frame runs next. How will its return find the way back?"""
    return 1 - affine(affine(x, 3), shift=1)


# guard_for


def _guards(answer, program: Program) -> None:
    value, same, different = program.function(*program.args)
    guard = answer(value)
    require(callable(guard), f"Expected a function of one value, got {guard!r}.")
    for index, other in enumerate([value, *same]):
        what = f"accepted[{index - 1}]" if index else "the value itself"
        expect(is_equal(guard(other), True), f"The guard refuses {what}.")
    for index, other in enumerate(different):
        expect(is_equal(guard(other), False), f"The guard accepts refused[{index}].")


GUARDS = Judge(_guards, caption="the value, others to be accepted, and others to be refused")


@guard_for.case(GUARDS)
def a_tensor(x, y):
    """Its contents are an input of the graph. All that a fake tensor knows was assumed."""
    columns_first, learns = torch.randn(4, 3).T, y.clone().requires_grad_()
    return x, [y], [y[:2], y.double(), columns_first, learns, y.to("meta"), None]


@guard_for.case(GUARDS)
def numbers_that_are_equal():
    """`x * 1` and `x * 1.0` may differ in dtype."""
    return 1, [int("1")], [2, 1.0, True, torch.tensor(1)]


@guard_for.case(GUARDS)
def the_two_zeros():
    """`1 / (x * 0.0)` and `1 / (x * -0.0)` differ in sign."""
    return 0.0, [float("0")], [-0.0, 0]


@guard_for.case(GUARDS)
def not_a_number():
    """NaN is not equal to itself, but it should not compile again at every call."""
    return math.nan, [float("nan")], [math.inf]


@guard_for.case(GUARDS)
def a_list(x):
    """The items get guards of their own."""
    return [x, 1], [[2, None]], [[x], (x, 1), "ab"]


@guard_for.case(GUARDS)
def a_function():
    """Two functions may share their code, and differ in what they have captured."""
    twice, thrice = (lambda x, k=k: k * x for k in (2, 3))
    return twice, [], [thrice, torch.sin]


@guard_for.case(GUARDS)
def a_layer():
    """Its attributes get guards of their own, so one graph can serve many layers."""
    return nn.Linear(2, 2), [nn.Linear(3, 3)], [nn.ReLU(), nn.LazyLinear(2)]


@guard_for.case()
def the_value_changes_afterwards(guard_for, x):
    """The guard is about the value as it was when it was traced."""
    items = [1, 2]
    for_items, for_x, for_function = guard_for(items), guard_for(x), guard_for(f := lambda: 1)
    items.append(3)
    x.unsqueeze_(0)
    f.__code__ = (lambda: 2).__code__
    expect(for_items([1, 2]) and not for_items(items), "It goes by the list's new length.")
    expect(for_x(x[0]) and not for_x(x), "It goes by the tensor's new shape.")
    expect(not for_function(f), "It accepts a function whose `__code__` is another.")


# look


def _expect_looked_at(trace: Trace, seen: Any, real: Any) -> None:
    if isinstance(real, Tensor):
        is_input = isinstance(seen, Node) and seen.op == "placeholder"
        expect(is_input, f"For a tensor, expected a placeholder, and got {seen!r}.")
        source = trace.inputs[list(trace.graph.nodes).index(seen)]
        expect(trace.values[source] is real, "A placeholder stands for another tensor.")
    elif isinstance(real, list | tuple):
        kind = OutsideList if type(real) is list else tuple
        expect(type(seen) is kind, f"Expected a {kind.__name__}, got a {type(seen).__name__}.")
        expect_equal(len(seen), len(real), "the number of items")
        for item, real_item in zip(seen, real, strict=True):
            _expect_looked_at(trace, item, real_item)
    elif isinstance(real, nn.Module | dict):
        is_source = isinstance(seen, Source) and trace.values[seen] is real
        expect(is_source, f"For an object, expected its source, and got a {type(seen).__name__}.")
    else:
        expect_equal(seen, real, "what it gives")


def looks(guards: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        real = program.function(*program.args)
        trace = Trace(first_frame(real, (), {}))
        (source,) = trace.frame.stack
        _expect_looked_at(trace, seen := answer(trace, source), real)
        expect_equal(len(trace.guards), guards, "the number of guards")
        for guarded, guard in trace.guards.items():
            expect(guard(trace.values[guarded]), f"The guard of {guarded} refuses its own value.")
            expect(not guard(object()), f"The guard of {guarded} accepts anything.")
        inputs = len(trace.inputs)
        require(answer(trace, source) is seen, "A second look at a source gives another object.")
        require(answer(trace, seen) is seen, "A look at what it gave should change nothing.")
        require(len(trace.inputs) == inputs, "A second look added another input.")

    return Judge(try_on, caption="the real value of the source that is looked at")


@look.case(looks(guards=1))
def a_tensor_becomes_an_input(x):
    """The graph must get each call's own tensor, and is right only for tensors like this."""
    return x


@look.case(looks(guards=1))
def none_is_a_constant():
    """It has been seen, although what was seen is None."""
    return None


@look.case(looks(guards=1))
def an_object_stays_a_source():
    """Its type is assumed from now on, so it has a guard too."""
    return nn.Linear(2, 2)


@look.case(looks(guards=6))
def a_nest_of_sequences(x, y):
    """A sequence's guard holds only its length. What watches the items?"""
    return [x, (y, 2), torch.sin]


# record_op


def records(nodes: int | None) -> Judge:
    def try_on(answer, program: Program) -> None:
        real = first_frame(None, copy.deepcopy(program.args), {})
        trace = Trace(real)
        call = program.function(*map(trace.add_input, trace.frame.stack[1:]))
        state = torch.get_rng_state()
        if nodes is None:
            expect_error(GraphBreak, answer, trace, *call)
            return expect(len(trace.graph.nodes) == len(trace.inputs), "It left a node behind.")
        trace.frame.stack = [result := answer(trace, *call)]
        expect(torch.equal(state, torch.get_rng_state()), "Tracing drew real random numbers.")
        function, args, kwargs = program.function(*program.args)
        with torch.random.fork_rng(devices=[]):
            expected = function(*args, **kwargs)
        kind = Node if isinstance(expected, Tensor) else type(expected)
        expect(type(result) is kind, f"Expected a {kind.__name__}, got a {type(result).__name__}.")
        for node, value in zip(tree_leaves(result), tree_leaves(expected), strict=True):
            if value is not None:
                fake = example_value(node) if isinstance(node, Node) else None
                is_described = isinstance(fake, FakeTensor) and fake.shape == value.shape
                expect(is_described, f"{node} has no fake tensor of the result's shape.")
        segment = trace.finish(trace.frame, _as_it_is)
        expect_equal(len(calls(segment.graph)) if segment.graph else 0, nodes, "the calls added")
        expect_close(segment.run(Values(real)).stack[0], expected, "The graph's result")
        expect_close(real.stack[1:], program.args, "Afterwards, the list of inputs")

    judge = Judge(try_on, caption="function, args and kwargs; each tensor is a node")
    return judge.gated("node", opens=nodes is not None)


@record_op.case(records(nodes=1))
def one_result(x, y):
    """The next instruction may ask for the result's shape. Where would it find that?"""
    return operator.sub, (x, y), {}


@record_op.case(records(nodes=1))
def nodes_inside_a_list_and_a_keyword(x, y):
    """A node need not be an argument by itself."""
    return torch.cat, (), {"tensors": [x, y], "dim": 1}


@record_op.case(records(nodes=1))
def no_tensor_among_the_arguments():
    """No argument is fake. What keeps this from really being drawn?"""
    return torch.rand, (2, 5), {}


@record_op.case(records(nodes=3))
def several_results(x):
    """The program may go on to ask the result for its `.values`."""
    return Method("max"), (x, 1), {}


@record_op.case(records(nodes=1))
def a_write_with_no_result(x):
    """It belongs in the graph, and its symbolic result is plain None."""
    return operator.setitem, (x, 0, 7), {}


@record_op.case(records(nodes=None))
def a_shape_that_depends_on_data(x):
    """A fake tensor cannot say how many there are."""
    return torch.nonzero, (x,), {}


@record_op.case(records(nodes=None))
def a_result_that_is_no_tensor(x):
    """Later instructions would take the node for a tensor."""
    return Method("stride"), (x,), {}


# trace_call


def _traced(answer, program: Program) -> tuple[Trace, Any]:
    function, args, kwargs = program.function(*program.args)
    trace = Trace(first_frame(function, args, kwargs))
    named = dict(zip(kwargs, trace.frame.pop(len(kwargs)), strict=True))
    return trace, answer(trace, *trace.frame.stack, **named)


def gives(kind: type) -> Judge:
    def try_on(answer, program: Program) -> None:
        trace, result = _traced(answer, program)
        expect(type(result) is kind, f"Expected a {kind.__name__}, got a {type(result).__name__}.")
        function, args, kwargs = program.function(*program.args)
        trace.frame.stack = [result]
        segment = trace.finish(trace.frame, _as_it_is)
        found = segment.run(Values(first_frame(function, args, kwargs))).stack[0]
        expect_close(found, function(*args, **kwargs), "The result")

    return Judge(try_on, kind="call", caption="function, args and kwargs; each comes from outside")


def enters(**variables: Any) -> Judge:
    def try_on(answer, program: Program) -> None:
        trace, frame = _traced(answer, program)
        expect(isinstance(frame, Frame), f"Expected a Frame, got a {type(frame).__name__}.")
        is_at_its_start = frame.code is code_of(frame.function) and not frame.position
        expect(is_at_its_start, "The frame is not at the start of the function's code.")
        expect_equal(sorted(frame.variables), sorted(variables), "the frame's variables")
        for name, value in frame.variables.items():
            expect(isinstance(value, Source), f"{name} is from outside, so it should be a source.")
            if variables[name] is not ...:
                expect_equal(trace.values[value], variables[name], f"the value of {name}")

    return Judge(
        try_on, kind="call", caption="function, args and kwargs; affine(x, scale=2, *, shift=0)"
    )


def _breaks(answer, program: Program) -> None:
    expect_error(GraphBreak, _traced, answer, program)


BREAKS = Judge(_breaks, pays_after="call", caption="function, args and kwargs")


@trace_call.case(gives(float))
def a_call_is_folded():
    """The arguments arrive as sources. Which ones have been looked at?"""
    return round, (2.718,), {"ndigits": 1}


@trace_call.case(gives(Node))
def a_call_is_recorded(x):
    """Its result is not known until the graph runs."""
    return F.softmax, (x,), {"dim": 0}


@trace_call.case(gives(Source))
def an_attribute_is_read():
    """It may be another value in the next call."""
    return getattr, (nn.Dropout(0.25), "p"), {}


@trace_call.case(enters(x=1, scale=5, shift=3))
def a_call_is_inlined():
    """Each parameter becomes a variable, whether it was given by position or by name."""
    return affine, (1,), {"shift": 3, "scale": 5}


@trace_call.case(enters(x=4, scale=2, shift=0))
def defaults_come_from_outside():
    """A default may be a tensor, or a list that changes."""
    return affine, (4,), {}


@trace_call.case(enters(tensor=4))
def a_decorated_function():
    """It is the wrapper's code that runs, so it is the wrapper's parameters that count."""
    return functools.wraps(affine)(lambda tensor: affine(tensor)), (4,), {}


@trace_call.case(BREAKS)
def a_fold_that_raises():
    """The program must raise this, after the operations that come before it."""
    return operator.truediv, (1, 0), {}


@trace_call.case(BREAKS)
def a_function_with_a_try(x):
    """`code_of` refuses it, so it must be called for real."""
    return careful, (x,), {}


@trace_call.case(BREAKS)
def too_many_arguments():
    """The real call will raise the right error, at the right time."""
    return affine, (1, 2, 3), {}


# trace_segment


def traces(ops: int, stops_at: str = "", operand: Callable[..., Any] | None = None) -> Judge:
    def try_on(answer, program: Program) -> None:
        frame = first_frame(program.function, program.args, {})
        segment = answer(frame, _as_it_is)
        require(isinstance(segment, Segment), f"Expected a Segment, got {segment!r}.")
        require(frame.position == 0, "The real frame was changed.")
        expect_equal(
            len(calls(segment.graph)) if segment.graph else 0,
            ops,
            "the number of calls in the graph",
        )
        others = [2 * arg for arg in program.args]
        values = Values(first_frame(program.function, others, {}))
        expect(segment.accepts(values), "It refuses other tensors of the same kind.")
        end = segment.run(values)
        if operand is None:
            expect(end.is_done and not segment.reason, f"It breaks: {segment.reason}.")
            expect_close(end.stack, [program.function(*others)], "The result")
        else:
            expect(segment.reason, "It gives no reason for its break.")
            found = "the end" if end.is_done else end.instruction.name
            expect_equal(found, stops_at, "the instruction that comes next")
            is_on_top = not mismatch([operand(*others)], end.stack[-1:])
            expect(is_on_top, "The operand of that instruction is not on top of the stack.")
        for mode in (torch.no_grad(), torch.autocast("cpu")):
            with mode:
                is_stale = segment.accepts(Values(frame))
            require(not is_stale, "It accepts a call with grad mode or autocast switched.")

    return Judge(try_on)


@trace_segment.case(traces(ops=6))
def a_loop_is_unrolled(x):
    """Nothing here breaks, so one segment reaches the end."""
    for scale in (2, 3):
        x = affine(x, scale).sin()
    return x


@trace_segment.case(traces(3, "POP_JUMP_IF", lambda x: x.cos().sum() > 0))
def a_branch_on_data(x):
    """By the time of the break, your step has moved on and popped the condition."""
    y = x.cos()
    return y if y.sum() > 0 else x


def _shown(x):
    print(x.exp())


@trace_segment.case(traces(2, "CALL", lambda x: x.neg().exp()))
def a_break_inside_a_call(x):
    """The callee, which prints `x.exp()`, has the frame to keep. It knows its caller."""
    _shown(x.neg())
    return x


# tiny_compile: each case is given `watch`, which compiles a function and checks each call of it.


def compiles(graphs: int, segments: int, runs: int, **options: Any) -> Judge:
    def run(answer, program: Program, backend) -> list[Segment]:
        reported: list[Segment] = []

        def watch(function, is_compared=True):
            compiled = answer(function, backend, report=reported.append, **options)
            require(callable(compiled), f"Expected a function, got {compiled!r}.")

            def checked(*args, **kwargs):
                both = [lambda *args, f=f: f(*args, **kwargs) for f in (function, compiled)]
                expect_same_behaviour(*both, args, "The compiled function")

            return checked if is_compared else compiled

        program.function(watch, *copy.deepcopy(program.args))
        return reported

    def try_on(answer, program: Program) -> None:
        reported = run(answer, program, backend := Tracker())
        expect_equal(len(backend.graphs), graphs, "the number of graphs")
        expect_equal(len(reported), segments, "the number of segments reported")
        expect_equal(len(backend.served), runs, "the number of times that a graph ran")
        if graphs:
            expect_graphs_matter(functools.partial(run, answer, program), runs)

    limit = f"; limit={options['limit']}" if options else ""
    caption = f"watch(f) compiles f, and compares each call with eager{limit}"
    return Judge(try_on, direct=True, caption=caption).gated("graph", opens=graphs > 0)


@tiny_compile.case(compiles(graphs=1, segments=1, runs=2))
def the_second_call_is_cached(watch, x, y):
    """The second call passes all the guards of the first."""
    f = watch(affine)
    f(x, shift=1)
    f(y, shift=1)


@tiny_compile.case(compiles(graphs=2, segments=2, runs=4))
def two_shapes_take_turns(watch, x):
    """The first shape comes back, and has been traced before."""
    f = watch(affine)
    for rows in (2, 3, 2, 3):
        f(x[:rows])


@tiny_compile.case(compiles(graphs=3, segments=3, runs=4))
def a_layer_is_changed(watch, x):
    """New weights need no new graph. Another mode does, and so does another layer."""
    f = watch(model := nn.Sequential(nn.Linear(4, 4), nn.Dropout()).requires_grad_(False))
    f(x)
    model[0].weight = nn.Parameter(torch.randn(4, 4), requires_grad=False)
    f(x)
    model.eval()
    f(x)
    model.append(nn.Tanh())
    f(x)


@tiny_compile.case(compiles(graphs=3, segments=3, runs=8))
def both_sides_of_a_branch(watch, x):
    """Both sides would pass the same guards. What tells their segments apart?"""
    f = watch(lambda x: x.sin() if x.sum() > 0 else x.cos())
    for sign in (1, -1, 1, -1):
        f(sign * x.abs())


@tiny_compile.case(compiles(graphs=2, segments=2, runs=4))
def an_effect_happens_once_in_each_call(watch, x):
    """Tracing runs nothing, so a new segment must be run like an old one."""

    def noted(x, log):
        log.append(x.add_(1).sum())
        return x * 2

    f, log, expected = watch(noted, is_compared=False), [], x.sum() + 12
    f(x, log)
    f(x, log)
    expect_close(log, [expected, expected + 12], "The log")


@tiny_compile.case(compiles(graphs=2, segments=2, runs=3, limit=2))
def past_the_limit(watch, x):
    """Trace no more, not even from the next instruction. The old graphs still serve."""
    f = watch(affine)
    for scale in (1, 2, 3, 4, 1):
        f(x, scale)


@tiny_compile.case(compiles(graphs=3, segments=3, runs=6, limit=2))
def the_limit_is_reached_after_a_break(watch, x):
    """By then the first graph has run, and has written to `count`."""
    f = watch(lambda x, count: int(count.add_(1)) * x.add_(1) - 1)
    for count in range(4):
        f(x, torch.tensor(count))


@tiny_compile.case(compiles(graphs=0, segments=1, runs=0))
def an_unsupported_function(watch, x):
    """It has a `try`. Its one segment breaks at the first call, which then runs eagerly."""
    f = watch(careful)
    f(x)
    f(x)
