"""Which calls a tracer may fold, read, record or inline. Dynamo's `trace_rules` is such a table."""

import math
import operator
from collections.abc import Callable
from enum import Enum, auto
from inspect import isclass, isfunction, ismethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from course_utils.graphs import aten, example_value
from course_utils.torch_private import has_global_hooks, has_hooks, schemas
from course_utils.tracing import bytecode
from course_utils.tracing.frames import load_global, unpack
from course_utils.tracing.traces import GraphBreak, Trace
from course_utils.tracing.values import (
    ITERATORS,
    Bound,
    Kind,
    Method,
    OutsideList,
    Source,
    kind_of,
    name_of,
)

MAX_INLINED = 10_000

Look = Callable[[Trace, Any], Any]


class Way(Enum):
    FOLD = auto()  # all that the result depends on is known, so make the call now
    READ = auto()  # it fetches something from outside
    RECORD = auto()  # it is a tensor operation
    INLINE = auto()  # it is a Python function


class Plan(NamedTuple):
    way: Way
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


_OPERATORS = {*bytecode.BINARY.values(), operator.neg, operator.pos, operator.invert, abs}
_OF_CONSTANTS = {
    *_OPERATORS,
    *(operator.not_, operator.is_, operator.is_not, operator.contains),
    *(all, any, bool, divmod, float, int, len, max, min, pow, range, round, slice, sum),
    *(value for value in vars(math).values() if callable(value)),
}
_APPEND = Method("append")
_CHANGE_A_LIST = {_APPEND, operator.iadd, operator.imul, operator.setitem}
_TAKE_AN_ITEM = {_APPEND, bytecode.appended, next, operator.setitem}  # as their last argument
# These move the items of their first argument about, and never ask what they are.
_OF_A_SEQUENCE = {
    *(bool, enumerate, iter, len, list, reversed, tuple, unpack, zip, bytecode.extended),
    *(operator.getitem, operator.not_, operator.add, operator.mul, *_CHANGE_A_LIST, *_TAKE_AN_ITEM),
}
_BUILDERS = {bytecode.build_list, bytecode.build_tuple}
_READERS = {getattr, hasattr, load_global}
_KNOWN = {*_OF_CONSTANTS, *_OF_A_SEQUENCE, *_BUILDERS, *_READERS, isinstance}

_LISTS_OF_LAYERS = nn.ModuleList, nn.ParameterList, nn.Sequential
_TABLES = dict, nn.ModuleDict, *_LISTS_OF_LAYERS

# What a fake tensor knows as well as a real one.
_FACTS = {"device", "dtype", "ndim", "requires_grad", "shape", "is_cuda"}
_QUESTIONS = {"dim", "is_contiguous", "is_floating_point", "numel", "size", "stride"}
_VIEWS = {"T", "mT"}
# The first is autograd's. The recurrent layers do other work with grad mode off, as graphs run.
_NEVER_RECORDED = {"requires_grad_", "gru", "lstm", "rnn_relu", "rnn_tanh"}
# Methods with no ATen op of their name.
_CASTS = {"bfloat16", "bool", "double", "float", "half", "int", "long"}


def plan_call(
    trace: Trace, look: Look, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Plan:
    """Say how to trace a call, in its plainest form, or raise `GraphBreak`.

    It looks at the arguments, except those of a call to be inlined, and of one that must break.
    """
    function, args = _callee(trace, look, function, args)
    if not _is_tensor_op(function) and function not in _KNOWN:
        if isfunction(function) and function not in (bytecode.throw, bytecode.join_text):
            trace.calls_inlined += 1
            if trace.calls_inlined > MAX_INLINED:  # or a recursion without end would never stop
                raise GraphBreak(f"more than {MAX_INLINED} calls")
            return Plan(Way.INLINE, function, args, kwargs)
        raise GraphBreak(f"a call of {name_of(function)}")
    if function is getattr and _is_a_method_of_a_list(trace, *args):
        return _method_of_a_list(*args)
    args = tuple(look(trace, arg) for arg in args)
    kwargs = {name: look(trace, arg) for name, arg in kwargs.items()}
    if function is isinstance and all(map(isclass, _leaves(args[1:]))):
        # A protocol, or another class with a test of its own, may ask about more than the type.
        if isinstance(args[0], Source) and any(
            type(each) is not type for each in _leaves(args[1:])
        ):
            return Plan(Way.READ, function, args, {})
        return Plan(Way.FOLD, function, (_stand_in(trace, args[0]), *args[1:]), {})
    if kwargs.get("requires_grad"):  # autograd would not know a leaf that was made in a graph
        raise GraphBreak("a new tensor that requires a gradient")
    if plan := _about_the_outside(trace, function, args) or _about_a_tensor(function, args, kwargs):
        return plan
    if function in (enumerate, iter, list, reversed, tuple, unpack, zip):
        args = tuple(look(trace, _as_a_list(trace, arg)) for arg in args)
    if _can_fold(function, args, kwargs):
        return Plan(Way.FOLD, function, args, kwargs)
    leaves = _leaves((args, tuple(kwargs.values())))
    is_on_tensors = _is_tensor_op(function) or _is_an_operator_on_a_tensor(function, args)
    if is_on_tensors and all(map(_fits_in_a_graph, leaves)):
        return Plan(Way.RECORD, function, args, kwargs)
    about = "a tensor's values" if any(isinstance(leaf, Node) for leaf in leaves) else "an object"
    raise GraphBreak(f"{name_of(function)}() of {about}")


def function_of(value: Any) -> Any:
    """The Python function that runs when a layer or a bound method is called, or None."""
    if isinstance(value, nn.Module):
        is_plain = type(value).__call__ is nn.Module.__call__
        is_plain = is_plain and not has_hooks(value) and not has_global_hooks()
        forward: Any = value.forward
        is_own = ismethod(forward) and forward.__self__ is value
        return forward.__func__ if is_plain and is_own else None
    return value.__func__ if ismethod(value) else None


def _callee(trace: Trace, look: Look, function: Any, args: tuple[Any, ...]) -> tuple[Any, Any]:
    """Get past layers, bound methods and `*args`, to the function that is really called."""
    function = look(trace, function)
    if function is bytecode.star_call and isinstance(items := look(trace, args[1]), list | tuple):
        return _callee(trace, look, args[0], tuple(items))
    if isinstance(function, Bound):
        return Method(function.name), (function.owner, *args)
    if not isinstance(function, Source):
        if kind_of(function) is not Kind.FUNCTION or function is bytecode.star_call:
            raise GraphBreak("a call of something that is not a function")
        return function, args
    value = trace.values[function]
    if (plain := look(trace, trace.read(function_of, function))) is None:
        kind = f"{type(value).__name__} with hooks or a call of its own"
        raise GraphBreak(f"a call of {kind if isinstance(value, nn.Module) else name_of(value)}")
    owner = trace.read(getattr, function, "__self__") if ismethod(value) else function
    return _callee(trace, look, plain, (owner, *args))


def _is_tensor_op(function: Any) -> bool:
    name = name_of(function)
    overloads = schemas(function) or schemas(getattr(aten, name, None))
    # `transpose_` changes the shape of a tensor that we may also know by another name.
    if name in _NEVER_RECORDED or any(torch.Tag.inplace_view in tags for _, tags in overloads):
        return False
    results = [str(result.type) for schema, _ in overloads for result in schema.returns]
    gives_tensors = any("Tensor" in result for result in results)
    if isinstance(function, Method):
        return gives_tensors or name in _CASTS or name in _QUESTIONS
    if getattr(F, name, None) is function:
        return not isclass(function)
    return bool(schemas(function)) or (gives_tensors and getattr(torch, name, None) is function)


def _is_a_method_of_a_list(trace: Trace, owner: Any, name: Any, *_: Any) -> bool:
    return isinstance(_stand_in(trace, owner), list) and name in dir(list)


def _method_of_a_list(owner: Any, name: str, *_: Any) -> Plan:
    """A list from outside is not looked at here, or its every new length would compile again."""
    if isinstance(owner, Source):
        return Plan(Way.READ, getattr, (owner, name), {})
    return Plan(Way.FOLD, Bound, (owner, name), {})


def _stand_in(trace: Trace, value: Any) -> Any:
    """Something of the type that the symbolic value will have."""
    if isinstance(value, Node):
        return example_value(value)
    return trace.values[value] if isinstance(value, Source) else value


def _about_the_outside(trace: Trace, function: Any, args: tuple[Any, ...]) -> Plan | None:
    if not args or not all(map(_is_constant, args[1:])):
        return None
    owner, value = args[0], _stand_in(trace, args[0])
    is_outside = isinstance(owner, Source)
    if function in _READERS and (is_outside or kind_of(owner) in (Kind.CONSTANT, Kind.FUNCTION)):
        # Guards read again and again, so reading must have no effect.
        if function is not load_global and isinstance(
            getattr(type(value), args[1], None), property
        ):
            raise GraphBreak(f"the property {args[1]}")
        return Plan(Way.READ, function, args, {})
    asks_a_table = function in (len, operator.contains, operator.getitem) and type(value) in _TABLES
    if is_outside and asks_a_table and not any(isinstance(arg, slice) for arg in args):
        return Plan(Way.READ, function, args, {})
    return None


def _about_a_tensor(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Plan | None:
    if not args or not isinstance(args[0], Node):
        return None
    on_the_fake = Plan(Way.FOLD, function, (example_value(args[0]), *args[1:]), kwargs)
    if function is getattr and len(args) == 2 and type(name := args[1]) is str:
        if callable(getattr(Tensor, name, None)):
            return Plan(Way.FOLD, Bound, args, {})
        if name in _VIEWS:
            return Plan(Way.RECORD, function, args, {})
        if name not in _FACTS:
            raise GraphBreak(f"a tensor's {name}")
        return on_the_fake
    is_a_question = function is len or name_of(function) in _QUESTIONS
    return on_the_fake if is_a_question and _is_constant((args[1:], *kwargs.values())) else None


def _as_a_list(trace: Trace, value: Any) -> Any:
    is_layers = isinstance(value, Source) and type(trace.values[value]) in _LISTS_OF_LAYERS
    return trace.read(tuple, value) if is_layers else value


def _can_fold(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if function in _BUILDERS:
        return True
    if function in (operator.is_, operator.is_not):
        return any(arg is None or type(arg) is bool for arg in args)
    if not args:
        return False
    first, *others = *args, *kwargs.values()
    if function in _CHANGE_A_LIST and isinstance(first, OutsideList):
        return False
    if function in _OF_CONSTANTS and _is_constant([first, *others]):
        return True
    if function is getattr:  # such as the `values` of what `x.max(0)` gives
        return isinstance(first, tuple) and others[0] in getattr(first, "__match_args__", ())
    if function not in _OF_A_SEQUENCE or not isinstance(first, (list, tuple, range, *ITERATORS)):
        return False
    if function in _TAKE_AN_ITEM:
        others = others[:-1]
    return not any(isinstance(other, Node | Source) for other in others)


def _is_constant(value: Any) -> bool:
    return all(type(leaf) is slice or kind_of(leaf) is Kind.CONSTANT for leaf in _leaves(value))


def _is_an_operator_on_a_tensor(function: Any, args: tuple[Any, ...]) -> bool:
    if function not in (*_OPERATORS, operator.setitem) or not args:
        return False
    if isinstance(args[0], Node):
        return True
    # `[1, 2][index]` and `[x] * count` need the values of the tensor.
    is_number = type(args[0]) in (bool, int, float, complex)
    return is_number and function is not operator.getitem and isinstance(args[-1], Node)


def _fits_in_a_graph(leaf: Any) -> bool:
    return isinstance(leaf, Node | slice) or (
        kind_of(leaf) is Kind.CONSTANT and type(leaf) is not range
    )


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]
