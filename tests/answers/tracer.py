"""Wrong and alternative answers of lab 20."""

from tests.answers import right, shortcut, wrong

FACTS = "t.shape, t.stride(), t.dtype, t.device, t.requires_grad"

ANSWERS = [
    wrong(
        "step",
        "operands exchanged",
        {"*frame.pop(count)))": "*frame.pop(count)[::-1]))"},
        fails="arithmetic",
    ),
    wrong(
        "step",
        "items in order",
        {"reversed(call(unpack, stack.pop(), count))": "call(unpack, stack.pop(), count)"},
        fails="unpacking",
    ),
    wrong(
        "step", "its own bool", {"call(bool, stack.pop())": "bool(stack.pop())"}, fails="branches"
    ),
    wrong("step", "the iterator stays", {"frame.pop(2)": "frame.pop(1)"}, fails="nested loops"),
    wrong(
        "step",
        "no inlining",
        {"isinstance(result, Frame)": "False"},
        fails="a call that gives a frame",
    ),
    right(
        "step",
        "pushes one by one",
        {
            "stack.extend(reversed(call(unpack, stack.pop(), count)))": "stack += list(call(unpack, stack.pop(), count))[::-1]"
        },
    ),
    wrong(
        "guard_for",
        "shape, dtype and equality",
        """
        def guard_for(value):
            if isinstance(value, Tensor):
                return lambda other: isinstance(other, Tensor) and (other.shape, other.dtype) == (value.shape, value.dtype)
            return lambda other: not isinstance(other, Tensor) and other == value
        """,
        fails="a tensor",
        textbook=True,
    ),
    wrong("guard_for", "no strides", {" t.stride(),": ""}, fails="a tensor"),
    wrong("guard_for", "equal constants", {"repr,": "lambda value: value,"}, fails="the two zeros"),
    wrong(
        "guard_for",
        "subclasses",
        {
            "type(other) is exact_type": "isinstance(other, exact_type)",
            "OBJECT: type": "OBJECT: callable",
        },
        fails="a layer",
    ),
    wrong(
        "guard_for",
        "looks again",
        {"== facts": "== facts_of(value)"},
        fails="the value changes afterwards",
    ),
    right("guard_for", "facts as text", {FACTS: f"str(({FACTS}))"}),
    wrong(
        "look",
        "forgets",
        {"if value not in trace.seen:": "if True:"},
        fails="a tensor becomes an input",
    ),
    wrong(
        "look",
        "no guard",
        {"trace.guards[value] = guard_for(real)": "pass"},
        fails="a tensor becomes an input",
    ),
    wrong(
        "look", "a plain list", {"OutsideList(value, items)": "items"}, fails="a nest of sequences"
    ),
    wrong(
        "look",
        "the real object",
        {"trace.seen[value] = value": "trace.seen[value] = real"},
        fails="an object stays a source",
    ),
    right("look", "isinstance", {"type(real) is list": "isinstance(real, list)"}),
    wrong(
        "record_op",
        "no fake mode",
        {"with trace.faking():": "if True:"},
        fails="no tensor among the arguments",
    ),
    wrong(
        "record_op",
        "plain tuples",
        {"type(result)(picks)": "tuple(picks)"},
        fails="several results",
    ),
    wrong(
        "record_op",
        "a node for None",
        {"None if result is None else node": "node"},
        fails="a write with no result",
    ),
    wrong(
        "record_op",
        "any result",
        {"isinstance(part, Tensor) for": "True for"},
        fails="a result that is no tensor",
    ),
    right(
        "record_op",
        "two maps",
        {
            "map_arg((args, kwargs), example_value)": "map_arg(args, example_value), map_arg(kwargs, example_value)"
        },
    ),
    wrong(
        "trace_call",
        "real defaults",
        {"trace.read(default_of, function, name)": "default_of(function, name)"},
        fails="defaults come from outside",
    ),
    wrong(
        "trace_call",
        "a read is folded",
        {"trace.read(function, *args)": "trace.values[trace.read(function, *args)]"},
        fails="an attribute is read",
    ),
    wrong(
        "trace_call",
        "raises at once",
        {"except Exception as": "except KeyError as"},
        fails="a fold that raises",
    ),
    wrong(
        "trace_call",
        "a misfit raises",
        {"(Unsupported, TypeError)": "Unsupported"},
        fails="too many arguments",
    ),
    right("trace_call", "any error", {"(Unsupported, TypeError)": "Exception"}),
    wrong("trace_segment", "no copy", {"symbolic.copy()": "symbolic"}, fails="a branch on data"),
    wrong(
        "trace_segment",
        "no modes",
        {"look(trace, trace.read(torch_modes))": "pass"},
        fails="a loop is unrolled",
    ),
    wrong(
        "trace_segment",
        "the first frame",
        {"symbolic.copy()": "trace.frame.copy()"},
        fails="a break inside a call",
    ),
    right(
        "trace_segment",
        "a lambda",
        {"partial(trace_call, trace)": "lambda *a, **k: trace_call(trace, *a, **k)"},
    ),
    wrong(
        "tiny_compile",
        "no guards",
        {" if each.accepts(values)": ""},
        fails="two shapes take turns",
        textbook=True,
    ),
    wrong(
        "tiny_compile",
        "one cache",
        {"cache[frame.place]": "cache[None]"},
        fails="both sides of a branch",
    ),
    wrong(
        "tiny_compile",
        "starts again",
        {"                    break": "                    return function(*args, **kwargs)"},
        fails="the limit is reached after a break",
    ),
    wrong(
        "tiny_compile",
        "only the latest",
        {"segments.append(segment)": "segments[:] = [segment]"},
        fails="two shapes take turns",
    ),
    shortcut(
        "tiny_compile",
        "compile",
        """
        def tiny_compile(function, backend, limit=8, report=id):
            import torch
            return torch.compile(function, backend=backend, dynamic=False)
        """,
    ),
    right(
        "tiny_compile", "at least the limit", {"len(segments) == limit": "len(segments) >= limit"}
    ),
]
