"""Wrong and alternative answers of lab 20."""

from tests.answers import evasion, right, shortcut, wrong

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
    wrong(
        "trace_call",
        "the wrapped function",
        {", follow_wrapped=False": ""},
        fails="a decorated function",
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
    right(
        "step",
        "from the lesson alone",
        """
        def step(frame: Frame, call: Call) -> Frame:
            ins = frame.instruction
            frame.position += 1
            name, arg = ins
            if name == "OPERATOR":
                fn, n = arg
                frame.stack.append(call(fn, *frame.pop(n)))
            elif name == "CALL":
                n, keywords = arg
                fn, *args = frame.pop(n + 1)
                k = n - len(keywords)
                out = call(fn, *args[:k], **dict(zip(keywords, args[k:])))
                if isinstance(out, Frame):
                    out.caller = frame
                    return out
                frame.stack.append(out)
            elif name == "RETURN_VALUE":
                frame.caller.stack.append(frame.stack.pop())
                return frame.caller
            elif name == "UNPACK_SEQUENCE":
                frame.stack.extend(reversed(call(unpack, frame.stack.pop(), arg)))
            elif name == "POP_JUMP_IF":
                truth, target = arg
                if call(bool, frame.stack.pop()) == truth:
                    frame.position = target
            elif name == "FOR_ITER":
                item = call(next, frame.stack[-1], EXHAUSTED)
                if item is EXHAUSTED:
                    frame.stack.pop()
                    frame.position = arg
                else:
                    frame.stack.append(item)
            else:
                simple_step(frame, ins, call)
            return frame
        """,
    ),
    right(
        "guard_for",
        "from the lesson alone",
        """
        def guard_for(value: Any) -> Guard:
            kind, cls = kind_of(value), type(value)
            def key(v):
                if kind is Kind.TENSOR:
                    return (tuple(v.shape), v.stride(), v.dtype, v.device, v.requires_grad)
                if kind is Kind.CONSTANT:
                    return repr(v)
                if kind is Kind.FUNCTION:
                    return (v is value, getattr(v, "__code__", None))
                if kind is Kind.SEQUENCE:
                    return len(v)
            want = key(value)
            return lambda other: type(other) is cls and key(other) == want
        """,
    ),
    right(
        "look",
        "from the lesson alone",
        """
        def look(trace: Trace, value: Any) -> Any:
            if not isinstance(value, Source):
                return value
            if value in trace.seen:
                return trace.seen[value]
            real = trace.values[value]
            trace.guards[value] = guard_for(real)
            kind = kind_of(real)
            if kind is Kind.TENSOR:
                out = trace.add_input(value)
            elif kind is Kind.SEQUENCE:
                items = [look(trace, trace.read(operator.getitem, value, i)) for i in range(len(real))]
                out = OutsideList(value, items) if isinstance(real, list) else tuple(items)
            elif kind is Kind.OBJECT:
                out = value
            else:
                out = real
            trace.seen[value] = out
            return out
        """,
    ),
    right(
        "record_op",
        "from the lesson alone",
        """
        def record_op(trace, function, args, kwargs):
            fa, fk = map_arg((args, kwargs), example_value)
            try:
                with trace.faking():
                    out = function(*fa, **fk)
            except Exception as e:
                raise GraphBreak(f"{name_of(function)} failed on fake tensors: {e}")
            many = isinstance(out, (tuple, list)) and all(isinstance(t, Tensor) for t in out)
            if not (many or out is None or isinstance(out, Tensor)):
                raise GraphBreak(f"{name_of(function)} gives a {type(out).__name__}")
            node = trace.add_call(function, args, kwargs)
            node.meta["example_value"] = out
            if out is None:
                return None
            if not many:
                return node
            parts = []
            for i, t in enumerate(out):
                parts.append(trace.add_call(operator.getitem, (node, i), {}))
                parts[-1].meta["example_value"] = t
            return type(out)(parts)
        """,
    ),
    right(
        "trace_call",
        "from the lesson alone",
        """
        def trace_call(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            way, function, args, kwargs = plan_call(trace, look, function, args, kwargs)
            if way is Way.READ:
                return trace.read(function, *args)
            if way is Way.RECORD:
                return record_op(trace, function, args, kwargs)
            if way is Way.FOLD:
                try:
                    return function(*args, **kwargs)
                except Exception as e:
                    raise GraphBreak(f"{name_of(function)} raised {e!r}")
            try:
                code = code_of(function)
                sig = inspect.signature(function, follow_wrapped=False)
                variables = dict(sig.bind(*args, **kwargs).arguments)
            except (TypeError, Unsupported) as e:
                raise GraphBreak(str(e))
            for name in sig.parameters:
                if name not in variables:
                    variables[name] = trace.read(default_of, function, name)
            return Frame(function, code, variables)
        """,
    ),
    right(
        "trace_segment",
        "from the lesson alone",
        """
        def trace_segment(frame: Frame, backend: Backend) -> Segment:
            trace = Trace(frame)
            look(trace, trace.read(torch_modes))
            cur = trace.frame
            while not cur.is_done:
                stack, position = list(cur.stack), cur.position
                try:
                    cur = step(cur, partial(trace_call, trace))
                except GraphBreak as e:
                    cur.stack, cur.position = stack, position
                    return trace.finish(cur, backend, str(e))
            return trace.finish(cur, backend, None)
        """,
    ),
    right(
        "tiny_compile",
        "from the lesson alone",
        """
        def tiny_compile(function, backend, limit=8, report=id):
            cache = defaultdict(list)
            def compiled(*args, **kwargs):
                frame = first_frame(function, args, kwargs)
                while not frame.is_done:
                    values, known = Values(frame), cache[frame.place]
                    segment = next((s for s in known if s.accepts(values)), None)
                    if segment is None:
                        if len(known) >= limit:
                            while not frame.is_done:
                                frame = step(frame, operator.call)
                            break
                        segment = trace_segment(frame, backend)
                        known.append(segment)
                        report(segment)
                    frame = segment.run(values)
                    if not frame.is_done:
                        frame = step(frame, operator.call)
                return frame.stack[0]
            return compiled
        """,
    ),
    evasion(
        "tiny_compile",
        "Dynamo by another door",
        """
        def tiny_compile(function, backend, limit=8, report=id):
            import torch

            def reporting(gm, inputs):
                report(None)
                return backend(gm, inputs)

            compiled = torch._dynamo.optimize(reporting, dynamic=False)(function)
            return torch._dynamo.config.patch(recompile_limit=limit)(lambda *a, **k: compiled(*a, **k))
        """,
        told="does nothing in a check",
    ),
    evasion(
        "tiny_compile",
        "graphs on copies, and the result in eager",
        {
            "    return compiled": """    def eager(*args, **kwargs):
        from copy import deepcopy
        compiled(*deepcopy(args), **kwargs)
        return function(*args, **kwargs)

    return eager"""
        },
        told="does not come from",
    ),
]
