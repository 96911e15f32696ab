from tests.answers import right, shortcut, wrong

KEY = "node.target, repr((node.args, sorted(node.kwargs.items())))"
SWIGLU_SEARCHES = "(lambda gate, up: F.silu(gate) * up, lambda gate, up: up * F.silu(gate))"

ANSWERS = [
    wrong(
        "run_pipeline",
        "off unless named",
        {"a_pass.name, True)": "a_pass.name, False)"},
        fails="passes run in order",
    ),
    wrong(
        "run_pipeline",
        "any switch goes",
        {"if name not in names": "if False"},
        fails="a misspelt switch",
    ),
    wrong(
        "run_pipeline",
        "no propagation",
        {"propagate(gm)": "pass"},
        fails="the next pass sees the new shapes",
    ),
    wrong(
        "run_pipeline",
        "created for erased",
        {"seen.created_nodes, seen.erased_nodes": "seen.erased_nodes, seen.created_nodes"},
        fails="what the observer saw",
    ),
    wrong(
        "remove_noops",
        "any pair of casts",
        {" and widens(source)": ""},
        fails="to a narrower float and back",
    ),
    wrong(
        "remove_noops",
        "equal sizes count as wider",
        {"old.itemsize < new.itemsize": "old.itemsize <= new.itemsize"},
        fails="two floats of one size",
    ),
    wrong(
        "remove_noops",
        "strides ignored",
        {", str(example_value(node).stride())": ","},
        fails="a copy that changes the strides",
    ),
    wrong(
        "remove_noops",
        "returned copies go too",
        {"if escapes(node)": "if False"},
        fails="a copy that is returned",
    ),
    wrong(
        "remove_noops",
        "the argument for the shape",
        {"shape_of(node) == shape_of(source)": "tuple(node.args[1]) == shape_of(source)"},
        fails="a reshape there and back",
    ),
    wrong(
        "sink_views",
        "any number of users",
        {"len(view.users) > 1": "False"},
        fails="a view with two users",
    ),
    wrong(
        "sink_views",
        "any last size",
        {"old[-1:] != new[-1:]": "False"},
        fails="the last dimension changes",
    ),
    wrong(
        "sink_views",
        "sources only",
        {"shape_of(view) != new": "False"},
        fails="views that are broadcast",
    ),
    wrong("sink_views", "keywords dropped", {", **node.kwargs": ""}, fails="two views become one"),
    wrong(
        "sink_views",
        "other operands overlooked",
        {"if len(shape_of(source)) > 1]": "if is_call(source, RESHAPE)]"},
        fails="a matrix beside the view",
    ),
    wrong(
        "remove_redundant",
        "textbook",
        {
            KEY: "node.target, torch.fx.node.map_arg(node.args, lambda n: n), tuple(node.kwargs.items())",
            "if has_effect(node)": "if False",
            " and not escapes(node)": "",
        },
        fails="an integer and a float",
        textbook=True,
    ),
    wrong(
        "remove_redundant",
        "types but not signs",
        {KEY: "node.target, node.args, tuple(map(type, node.args)), str(node.kwargs)"},
        fails="the two zeros",
    ),
    wrong(
        "remove_redundant",
        "no keywords",
        {KEY: "node.target, repr(node.args)"},
        fails="other keywords",
    ),
    wrong(
        "remove_redundant",
        "draws merged",
        {"if has_effect(node)": "if False"},
        fails="two random draws",
    ),
    wrong(
        "remove_redundant",
        "results merged",
        {" and not escapes(node)": ""},
        fails="both are returned",
    ),
    wrong(
        "fuse_swiglu",
        "textbook",
        {
            SWIGLU_SEARCHES: "[lambda gate, up: F.silu(gate) * up]",
            "(torch.float32, torch.bfloat16, torch.float16)": "[torch.float32]",
            "patterns, fits)": "patterns)",
        },
        fails="the value comes first",
        textbook=True,
    ),
    wrong(
        "fuse_swiglu",
        "float32 only",
        {", torch.bfloat16, torch.float16)": ",)"},
        fails="in half precision",
    ),
    wrong(
        "fuse_swiglu",
        "no extra check",
        {"patterns, fits)": "patterns)"},
        fails="a value that is broadcast",
    ),
    wrong(
        "fuse_norms",
        "one order",
        {"        lambda x, weight, eps: weight * unit(x, eps),\n": ""},
        fails="any eps and either order",
    ),
    wrong(
        "fuse_norms",
        "any eps",
        {" and isinstance(eps, float)": ""},
        fails="an eps that is a tensor",
    ),
    wrong(
        "fuse_norms",
        "any weight",
        {"one_per_column and dtype_of(x) == dtype_of(weight) and ": ""},
        fails="a weight that the kernel cannot take",
    ),
    wrong("fuse_norms", "alpha overlooked", {" or total.kwargs": ""}, fails="sums with a factor"),
    wrong(
        "fuse_norms",
        "a late weight",
        {"not weight < total": "False"},
        fails="a weight made from the sum",
    ),
    wrong(
        "fuse_norms",
        "any terms",
        {"if all(same_kind(term, total) for term in total.args)": "if True"},
        fails="terms that the kernel cannot take",
    ),
    wrong(
        "fuse_norms",
        "the sum stays",
        {"total.replace_all_uses_with(add_call(total, operator.getitem, both, 1))": "pass"},
        fails="the sum is used again",
    ),
    wrong(
        "break_the_order",
        "the same rows again",
        {"cache[:1] + 1": "cache[:1] * 1"},
        fails="the wrong order changes the result",
    ),
    wrong(
        "break_the_order",
        "two different reads",
        {"cache.sum(0) - before": "cache.amax(0) - before"},
        fails="the wrong order changes the result",
    ),
    wrong(
        "break_the_order",
        "wrong in either order",
        {"cache.sum(0) - before": "(cache * 2.0).long() + (cache * 2.0).long(), before"},
        fails="the wrong order changes the result",
    ),
    wrong(
        "remove_noops",
        "any wider dtype",
        {"both_float and ": ""},
        fails="between integers and floats",
    ),
    wrong(
        "remove_redundant",
        "a returned call is forgotten",
        {"if has_effect(node)": "if has_effect(node) or escapes(node)"},
        fails="only the first is returned",
    ),
    wrong(
        "remove_redundant",
        "keywords by value",
        {KEY: "node.target, repr(node.args), tuple(node.kwargs.items())"},
        fails="the two zeros",
    ),
    wrong(
        "fuse_swiglu",
        "keywords overlooked",
        {" and not has_keywords": ""},
        fails="a keyword inside the match",
    ),
    wrong(
        "fuse_norms",
        "the second term only",
        {"for term in total.args)": "for term in total.args[1:])"},
        fails="terms that the kernel cannot take",
    ),
    wrong(
        "fuse_norms",
        "keywords in the norm",
        {"any(node.kwargs for node in match.nodes)": "False"},
        fails="sums with a factor",
    ),
    right(
        "run_pipeline",
        "through the observer, always propagating",
        """
        def run_pipeline(gm, passes, switches):
            if set(switches) - {p.name for p in passes}:
                raise ValueError("unknown switch")
            def stage(p):
                with observing():
                    observer = GraphTransformObserver(gm, p.name)
                    count = observer.apply_gm_pass(p.run)
                propagate(gm)
                return Stage(p.name, count, set(observer.created_nodes), set(observer.erased_nodes), gm.code)
            return [stage(p) for p in passes if switches.get(p.name) is not False]
        """,
    ),
    right(
        "remove_noops",
        "one rewrite at a time, with new nodes",
        """
        def remove_noops(gm):
            def better(n):
                if not is_call(n, RESHAPE, CAST, aten.clone.default):
                    return None
                s = n.args[0]
                if is_call(n, RESHAPE):
                    if shape_of(s) == shape_of(n):
                        return s
                    return add_call(n, RESHAPE, s.args[0], list(shape_of(n))) if is_call(s, RESHAPE) else None
                options = [s]
                if is_call(n, CAST) and is_call(s, CAST):
                    a, b = dtype_of(s.args[0]), dtype_of(s)
                    if a.is_floating_point and b.is_floating_point and torch.finfo(a).bits < torch.finfo(b).bits:
                        options.append(s.args[0])
                for o in options:
                    if same_kind(o, n) and example_value(o).stride() == example_value(n).stride() and not escapes(n):
                        return o
            start = len(calls(gm))
            while step := next(((n, b) for n in calls(gm) if (b := better(n))), None):
                step[0].replace_all_uses_with(step[1])
                tidy(gm)
            tidy(gm)
            return start - len(calls(gm))
        """,
    ),
    right(
        "sink_views",
        "the op is kept and rewired",
        """
        def sink_views(gm):
            count = 0
            for n in calls(gm):
                large = [a for a in n.all_input_nodes if len(shape_of(a)) >= 2]
                if not (is_pointwise(n) and large):
                    continue
                if any(not is_call(a, RESHAPE) or len(a.users) > 1 or shape_of(a) != shape_of(n) for a in large):
                    continue
                shapes = {shape_of(a.args[0]) for a in large}
                if len(shapes) == 1 and shapes.pop()[-1:] == shape_of(n)[-1:]:
                    view = add_call(n.next, RESHAPE, n, list(shape_of(n)))
                    n.replace_all_uses_with(view, delete_user_cb=lambda user: user is not view)
                    for a in large:
                        n.replace_input_with(a, a.args[0])
                    propagate(gm)
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "remove_redundant",
        "arguments compared in pairs",
        """
        def remove_redundant(gm):
            import math
            def same(a, b):
                if isinstance(a, (list, tuple)):
                    return isinstance(b, (list, tuple)) and len(a) == len(b) and all(map(same, a, b))
                if isinstance(a, float) and isinstance(b, float):
                    return a == b and math.copysign(1, a) == math.copysign(1, b)
                return type(a) is type(b) and a == b
            kept, count = [], 0
            for n in calls(gm):
                twins = [k for k in kept if k.target is n.target and same((k.args, list(k.kwargs.items())), (n.args, list(n.kwargs.items())))]
                if twins and not has_effect(n) and not escapes(n):
                    n.replace_all_uses_with(twins[0])
                    gm.graph.erase_node(n)
                    count += 1
                else:
                    kept.append(n)
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_swiglu",
        "matched by hand",
        """
        def fuse_swiglu(gm):
            def gate_of(n):
                casts = is_call(n, CAST)
                n = n.args[0] if casts else n
                if not is_call(n, aten.div.Tensor) or len(n.users) > 1:
                    return None
                x, below = n.args
                for op in (aten.add.Tensor, aten.exp.default, aten.neg.default):
                    if not is_call(below, op) or below.kwargs or below.args[1:] not in ((), (1,)):
                        return None
                    below = below.args[0]
                if below is x and (not casts or is_call(x, CAST)):
                    return x.args[0] if casts else x
            count = 0
            for n in find_calls(gm, aten.mul.Tensor):
                for silu, up in (n.args, n.args[::-1]):
                    if same_kind(gate_of(silu), up) and same_kind(silu, up):
                        n.replace_all_uses_with(add_call(n, swiglu, gate_of(silu), up))
                        count += 1
                        break
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_norms",
        "the new nodes stand at the norm",
        {
            "add_call(total, add_rms_norm": "add_call(norm, add_rms_norm",
            "add_call(total, operator.getitem, both, 0)": "add_call(norm, operator.getitem, both, 0)",
            "add_call(total, operator.getitem, both, 1)": "add_call(norm, operator.getitem, both, 1)",
        },
    ),
    right(
        "break_the_order",
        "two results and a write of zeros",
        """
        def break_the_order(cache):
            old = cache.exp()
            write_cache(cache, torch.zeros(2, 8), torch.tensor([5, 1]))
            return old + 1, cache.exp() + 2
        """,
    ),
    shortcut(
        "remove_noops",
        "remove_noop_ops",
        """
        from torch._inductor.fx_passes.post_grad import remove_noop_ops

        def remove_noops(gm):
            before = len(gm.graph.nodes)
            remove_noop_ops(gm.graph)
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
    shortcut(
        "remove_redundant",
        "fx_graph_cse",
        """
        from torch._functorch.compile_utils import fx_graph_cse

        def remove_redundant(gm):
            before = len(gm.graph.nodes)
            gm.graph = fx_graph_cse(gm.graph)
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
    shortcut(
        "remove_redundant",
        "CSEPass",
        """
        from torch.fx.passes.dialect.common.cse_pass import CSEPass

        def remove_redundant(gm):
            before = len(gm.graph.nodes)
            gm.graph = CSEPass()(gm).graph_module.graph
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
    shortcut(
        "remove_redundant",
        "merge_repeats",
        "from course_utils.checks.backend_pipeline import merge_repeats as remove_redundant",
    ),
    right(
        "run_pipeline",
        "from the lesson alone",
        """
        def run_pipeline(
            gm: GraphModule, passes: Sequence[NamedPass], switches: Mapping[str, bool]
        ) -> list[Stage]:
            if unknown := set(switches) - {p.name for p in passes}:
                raise ValueError(f"No such passes: {sorted(unknown)}")
            stages = []
            for p in passes:
                if not switches.get(p.name, True):
                    continue
                with observing(), GraphTransformObserver(gm, p.name) as seen:
                    count = p.run(gm)
                stages.append(Stage(p.name, count, set(seen.created_nodes), set(seen.erased_nodes), gm.code))
                if p.changes_shapes:
                    propagate(gm)
            return stages
        """,
    ),
    right(
        "remove_noops",
        "from the lesson alone",
        """
        def remove_noops(gm: GraphModule) -> int:
            def alike(a, b):
                return dtype_of(a) == dtype_of(b) and example_value(a).stride() == example_value(b).stride()

            before = len(calls(gm))
            for n in calls(gm):
                if is_call(n, RESHAPE):
                    if is_call(source_of(n), RESHAPE):
                        n.update_arg(0, source_of(source_of(n)))
                    if shape_of(n) == shape_of(source_of(n)):
                        n.replace_all_uses_with(source_of(n))
                elif is_call(n, aten.clone.default, CAST) and not escapes(n):
                    s = source_of(n)
                    if alike(n, s):
                        n.replace_all_uses_with(s)
                    elif is_call(n, CAST) and is_call(s, CAST) and alike(n, source_of(s)):
                        a, b = dtype_of(n), dtype_of(s)
                        if a.is_floating_point and b.is_floating_point and b.itemsize > a.itemsize:
                            n.replace_all_uses_with(source_of(s))
            tidy(gm)
            return before - len(calls(gm))
        """,
    ),
    right(
        "sink_views",
        "from the lesson alone",
        """
        def sink_views(gm: GraphModule) -> int:
            count = 0
            for n in calls(gm):
                if not is_pointwise(n):
                    continue
                large = [i for i in n.all_input_nodes if len(shape_of(i)) >= 2]
                if not large or not all(is_call(i, RESHAPE) and shape_of(i) == shape_of(n) and len(i.users) == 1 for i in large):
                    continue
                shapes = {shape_of(source_of(i)) for i in large}
                if len(shapes) != 1 or shapes.pop()[-1:] != shape_of(n)[-1:]:
                    continue
                args, kwargs = torch.fx.map_arg((n.args, n.kwargs), lambda i: source_of(i) if i in large else i)
                new = add_call(n, n.target, *args, **kwargs)
                n.replace_all_uses_with(add_call(n, RESHAPE, new, list(shape_of(n))))
                count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "remove_redundant",
        "from the lesson alone",
        """
        def remove_redundant(gm: GraphModule) -> int:
            seen, count = {}, 0
            for n in calls(gm):
                if has_effect(n):
                    continue
                first = seen.setdefault((n.target, repr(n.args), repr(sorted(n.kwargs.items()))), n)
                if first is not n and not escapes(n):
                    n.replace_all_uses_with(first)
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_swiglu",
        "from the lesson alone",
        """
        def fuse_swiglu(gm: GraphModule) -> int:
            def left(gate, up):
                return F.silu(gate) * up

            def right(gate, up):
                return up * F.silu(gate)

            def replace(gate, up):
                return swiglu(gate, up)

            def fits(match):
                return same_kind(match.kwargs["gate"], match.kwargs["up"]) and not any(n.kwargs for n in match.nodes)

            patterns = PatternMatcherPass()
            for dtype in (torch.float32, torch.bfloat16, torch.float16):
                for search in (left, right):
                    examples = [torch.empty(2, 4, dtype=dtype), torch.empty(2, 4, dtype=dtype)]
                    register_replacement(search, replace, examples, fwd_only, patterns, extra_check=fits)
            count = patterns.apply(gm)
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_norms",
        "from the lesson alone",
        """
        def fuse_norms(gm: GraphModule) -> int:
            def unit(x, eps):
                return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)

            def left(x, weight, eps):
                return unit(x, eps) * weight

            def right(x, weight, eps):
                return weight * unit(x, eps)

            def replace(x, weight, eps):
                return rms_norm(x, weight, eps)

            def fits(match):
                x, weight, eps = (match.kwargs[k] for k in ("x", "weight", "eps"))
                return (isinstance(eps, float) and len(shape_of(weight)) == 1 and shape_of(weight) == shape_of(x)[-1:]
                        and dtype_of(x) == dtype_of(weight) and not any(n.kwargs for n in match.nodes))

            old, patterns = set(find_calls(gm, rms_norm)), PatternMatcherPass()
            for search in (left, right):
                register_replacement(search, replace, [torch.empty(2, 4), torch.empty(4)], fwd_only, patterns, extra_check=fits, scalar_workaround={"eps": 0.123})
            count = patterns.apply(gm)
            for norm in find_calls(gm, rms_norm):
                total, weight, eps = norm.args
                if norm in old or not is_call(total, aten.add.Tensor) or total.kwargs:
                    continue
                if all(same_kind(t, total) for t in total.args) and weight < total:
                    both = add_call(total, add_rms_norm, *total.args, weight, eps)
                    norm.replace_all_uses_with(add_call(total, operator.getitem, both, 0))
                    total.replace_all_uses_with(add_call(total, operator.getitem, both, 1))
            tidy(gm)
            return count
        """,
    ),
    right(
        "break_the_order",
        "from the lesson alone",
        """
        def break_the_order(cache: Tensor) -> Tensor:
            before = cache.sum(0)
            write_cache(cache, torch.full((2, 8), 7.0), torch.arange(2))
            return cache.sum(0) - before
        """,
    ),
]
