"""Lab 20's tracer with Dynamo behind it, which captures whatever the small one gives up on."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from inspect import isfunction, ismethod
from types import FunctionType
from typing import Any

import torch
from torch import nn

from course_utils.compiler.notices import say_once
from course_utils.torch_private import is_in_a_transform
from course_utils.tracing import bytecode
from course_utils.tracing.frames import Frame
from course_utils.tracing.traces import Backend, Segment
from course_utils.tracing.values import name_of


def with_dynamo_behind(
    tiny_compile: Callable[..., Any],
    function: Any,
    backend: Backend,
    limit: int = 8,
    report: Callable[[Segment], Any] = id,
) -> Callable[..., Any]:
    """Dynamo gets each call that the tracer cannot follow. Past the `limit`, it gets everything."""
    name, versions = name_of(function), Counter[Hashable]()
    compiled: Callable[..., Any]

    def note(segment: Segment) -> None:
        nonlocal compiled
        report(segment)
        versions[segment.place] += 1
        if versions[segment.place] == limit:
            say_once(f"Your tracer has made {limit} versions of {name}, so Dynamo takes over.")
            compiled = partial(_dynamos_call(backend), function)
        if segment.reason:
            segment.at_the_break = partial(_hand_over, _dynamos_call(backend), name, segment.reason)

    def run(*args: Any, **kwargs: Any) -> Any:
        if is_in_a_transform():
            say_once(f"{name} runs uncompiled under vmap, grad or forward-mode differentiation.")
            return function(*args, **kwargs)
        return compiled(*args, **kwargs)

    compiled = tiny_compile(function, backend, sys.maxsize, note)
    return run


def _hand_over(call: Callable[..., Any], name: str, reason: str, frame: Frame) -> None:
    """If the frame is about to call Python code, make that a call through Dynamo."""
    instruction, stack = frame.instruction, frame.stack
    place = -1 - instruction.arg[0] if instruction.name == "CALL" else None
    if place and _is_python(stack[place]):
        say_once(f"In {name}, Dynamo captures {name_of(stack[place])} for your tracer: {reason}.")
        stack[place] = partial(call, stack[place])
    else:
        say_once(f"In {name}, one step runs uncompiled, between two graphs: {reason}.")


def _is_python(callee: Any) -> bool:
    is_code = isfunction(callee) or ismethod(callee) or isinstance(callee, nn.Module | partial)
    return is_code and callee is not bytecode.throw


def _dynamos_call(backend: Backend) -> Callable[..., Any]:
    """A compiled `operator.call`. Dynamo keeps its graphs by the code, so each gets a copy."""
    return torch.compile(FunctionType(_call.__code__.replace(), globals()), backend=backend)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
