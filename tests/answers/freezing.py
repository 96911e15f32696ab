from tests.answers import evasion, right, shortcut, wrong

NOT_FIXED = "any(constant_of(operand) is None for operand in (*bias, weight))"
ODD_BIAS = "shape_of(b) != shape_of(node)[1:]"

ANSWERS = [
    wrong(
        "predict_kept", "no writes", {" or node in written": ""}, fails="a buffer that is written"
    ),
    right(
        "predict_kept",
        "by escapes",
        "def predict_kept(gm, weights): return [i for i, n in enumerate(gm.graph.find_nodes(op='placeholder')) if i >= weights or escapes(n)]",
    ),
    wrong(
        "predict_kept",
        "no views",
        {
            "storage_id(example_value(node)) in returned": "node in gm.graph.output_node().all_input_nodes"
        },
        fails="a view of a weight is returned",
    ),
    wrong(
        "predict_kept",
        "one too few",
        {"index < weights": "index <= weights"},
        fails="weights that are only read",
    ),
    wrong(
        "box_frozen", "no mark", {"boxed._boxed_call = True": "pass"}, fails="inside a real backend"
    ),
    wrong(
        "box_frozen",
        "a new list",
        {"inputs.clear()": "inputs = []"},
        fails="the list is empty while the graph runs",
    ),
    wrong(
        "box_frozen",
        "a copy of all",
        {"inputs.clear()": "everything = inputs[:]; inputs.clear()"},
        fails="the list is empty while the graph runs",
    ),
    wrong(
        "find_constants",
        "textbook",
        {
            "if has_effect(node) or escapes(node)": "if False",
            "if elements(node) <= allowance + sum(map(elements, inputs))": "if True",
        },
        fails="a random draw",
        textbook=True,
    ),
    wrong(
        "find_constants",
        "returned tables",
        {" or escapes(node)": ""},
        fails="a table that is returned",
    ),
    wrong(
        "find_constants",
        "impure only",
        {"has_effect(node)": "'rand' in node.name"},
        fails="a collective",
    ),
    wrong(
        "find_constants",
        "a flat limit",
        {" + sum(map(elements, inputs))": ""},
        fails="a large result of large inputs",
    ),
    wrong(
        "find_constants",
        "no weights",
        {" or constant_of(source) is not None": ""},
        fails="a weight and a table",
    ),
    wrong(
        "fold_constants",
        "every value counts",
        {"return len(edge)": "return len(values)"},
        fails="a chain becomes one tensor",
    ),
    wrong(
        "fold_constants",
        "the ends of chains only",
        {"not constants.issuperset(node.users)": "constants.isdisjoint(node.users)"},
        fails="values along the way are used too",
    ),
    wrong(
        "fold_constants",
        "no keywords",
        {"(*args, **kwargs)": "(*args)"},
        fails="a chain becomes one tensor",
    ),
    wrong(
        "fold_constants",
        "no weights",
        {"values[node] if node in values else constant_of(node)": "values[node]"},
        fails="a weight that is padded",
    ),
    wrong(
        "merge_linears",
        "textbook",
        {
            NOT_FIXED: "False",
            "if node.kwargs": "if False",
            ODD_BIAS: "False",
            "if escapes(node)": "if False",
            "shape_of(node)[1]\n": "shape_of(first)[1]\n",
        },
        fails="three of different widths",
        textbook=True,
    ),
    wrong(
        "merge_linears",
        "any weights",
        {NOT_FIXED: "False"},
        fails="weights that are not frozen",
    ),
    wrong(
        "merge_linears",
        "returned layers",
        {"if escapes(node)": "if False"},
        fails="both are returned",
    ),
    wrong(
        "merge_linears",
        "any addmm",
        {"if node.kwargs": "if False"},
        fails="not quite linear layers",
    ),
    wrong(
        "merge_linears",
        "by input only",
        {"groups[node.target, x]": "groups[x]"},
        fails="one with a bias and one without",
    ),
    wrong("lift_quantize", "views in reverse", {"reversed(views)": "views"}, fails="above a chain"),
    wrong(
        "lift_quantize",
        "any view",
        {"*WHOLE_VIEWS": "*WHOLE_VIEWS, aten.slice.Tensor"},
        fails="not above a slice",
    ),
    wrong(
        "lift_quantize",
        "a view as a dtype",
        {"*WHOLE_VIEWS": "*WHOLE_VIEWS, aten.view.dtype, aten.alias.default"},
        fails="a view as another dtype",
    ),
    wrong(
        "lift_quantize",
        "no zero",
        {"quantize, x, scale, zero": "quantize, x, scale, 0"},
        fails="above a transpose",
    ),
    wrong(
        "lift_quantize",
        "returned results",
        {" or escapes(node)": ""},
        fails="a result that is returned",
    ),
    wrong(
        "combine_quantize",
        "any dtype",
        {"if dtype_of(node) in (torch.float32, torch.float64)": "if True"},
        fails="there and back in half precision",
    ),
    wrong(
        "combine_quantize",
        "any zero",
        {
            "known[node, scale, zero]": "known[node, scale]",
            "(x, scale, zero), node": "(x, scale), node",
        },
        fails="other scales and zeros",
    ),
    wrong(
        "combine_quantize",
        "returned results",
        {" and not escapes(node)": ""},
        fails="duplicates that are returned",
    ),
    wrong(
        "find_constants",
        "no lists",
        {"node.all_input_nodes": "[a for a in node.args if isinstance(a, Node)]"},
        fails="inputs inside a list",
    ),
    wrong(
        "find_constants",
        "the largest input",
        {"sum(map(elements, inputs))": "max(map(elements, inputs), default=0)"},
        fails="inputs inside a list",
    ),
    wrong(
        "merge_linears",
        "any bias",
        {"in (*bias, weight)": "in [weight]"},
        fails="a bias that is not frozen",
    ),
    wrong(
        "merge_linears",
        "any vector",
        {ODD_BIAS: "len(shape_of(b)) != 1"},
        fails="not quite linear layers",
    ),
    wrong(
        "merge_linears",
        "the input as it was",
        {"first.args[-2]": "next(x for (_, x), group in groups.items() if group is nodes)"},
        fails="a merged layer feeds another group",
    ),
    wrong(
        "combine_quantize",
        "float16 is enough",
        {"(torch.float32, ": "(torch.float16, torch.float32, "},
        fails="there and back in half precision",
    ),
    right(
        "box_frozen",
        "a class",
        """
        def box_frozen(run, kept):
            class Boxed:
                _boxed_call = True
                def __call__(self, inputs):
                    inputs[:], args = [], tuple(map(inputs.__getitem__, kept))
                    return run(*args)
            return Boxed()
        """,
    ),
    right(
        "find_constants",
        "by recursion",
        """
        def find_constants(gm, allowance=65_536):
            from functools import cache
            @cache
            def known(n):
                if n.op != "call_function":
                    return constant_of(n) is not None
                sources = n.all_input_nodes
                return all(map(known, sources)) and not (has_effect(n) or escapes(n) or elements(n) - sum(map(elements, sources)) > allowance)
            return frozenset(filter(known, calls(gm)))
        """,
    ),
    right(
        "fold_constants",
        "on demand, from the users",
        """
        def fold_constants(gm):
            constants, stored = find_constants(gm), {}
            def value(n):
                return constant_of(n) if n.op == "get_attr" else n.target(*map_arg(n.args, value), **map_arg(n.kwargs, value))
            for user in [n for n in gm.graph.nodes if n not in constants]:
                for source in constants.intersection(user.all_input_nodes):
                    if source not in stored:
                        stored[source] = add_constant(user, value(source).clone())
                    user.replace_input_with(source, stored[source])
            tidy(gm)
            return len(stored)
        """,
    ),
    right(
        "merge_linears",
        "joined at once and split",
        """
        def merge_linears(gm):
            import operator
            def is_layer(n):
                fixed = [constant_of(a) for a in n.args if a is not n.args[-2]]
                return not (n.kwargs or escapes(n) or any(t is None for t in fixed)) and all(b.shape == fixed[-1].shape[1:] for b in fixed[:-1])
            count = 0
            for x in list(gm.graph.nodes):
                for op in (aten.mm.default, aten.addmm.default):
                    layers = sorted(n for n in x.users if is_call(n, op) and n.args[-2] is x and is_layer(n))
                    if len(layers) > 1:
                        last = layers[-1]
                        args = [x if i == len(last.args) - 2 else add_constant(last, torch.cat([constant_of(n.args[i]) for n in layers], -1)) for i in range(len(last.args))]
                        parts = add_call(last, aten.split_with_sizes.default, add_call(last, op, *args), [shape_of(n)[1] for n in layers], 1)
                        for i, n in enumerate(layers):
                            n.replace_all_uses_with(add_call(last, operator.getitem, parts, i))
                        tidy(gm)
                        return 1 + merge_linears(gm)
            tidy(gm)
            return count
        """,
    ),
    right(
        "lift_quantize",
        "by recursion",
        """
        def lift_quantize(gm):
            def lifted(x, q):
                if is_call(x, *WHOLE_VIEWS):
                    return add_call(q, x.target, lifted(x.args[0], q), *x.args[1:])
                return add_call(q, quantize, x, *q.args[1:])
            moved = [q for q in find_calls(gm, quantize) if is_call(q.args[0], *WHOLE_VIEWS) and not escapes(q)]
            for q in moved:
                q.replace_all_uses_with(lifted(q.args[0], q))
            tidy(gm)
            return len(moved)
        """,
    ),
    right(
        "combine_quantize",
        "among the users of the input",
        """
        def combine_quantize(gm):
            count = 0
            for q in find_calls(gm, quantize):
                x = q.args[0]
                options = [u for u in x.users if is_call(u, quantize) and u < q and u.args == q.args]
                if is_call(x, dequantize) and x.args[1:3] == q.args[1:] and dtype_of(x).itemsize >= 4:
                    options = [x.args[0]]
                if options and not escapes(q):
                    q.replace_all_uses_with(options[0])
                    gm.graph.erase_node(q)
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    shortcut(
        "find_constants",
        "ConstantFolder",
        """
        from torch._inductor.constant_folding import ConstantFolder

        def find_constants(gm, allowance=65_536):
            folder = ConstantFolder(gm)
            folder.run()
            return set(folder.node_replacements) & set(calls(gm))
        """,
    ),
    shortcut(
        "find_constants",
        "split_const_subgraphs",
        """
        from torch.fx.experimental.const_fold import split_const_subgraphs

        def find_constants(gm, allowance=65_536):
            constant = split_const_subgraphs(gm).const_subgraph_module
            names = {node.name for node in calls(constant)}
            return {node for node in calls(gm) if node.name in names}
        """,
    ),
    shortcut(
        "fold_constants",
        "ConstantFolder",
        """
        from torch._inductor.constant_folding import constant_fold

        def fold_constants(gm):
            before = set(gm.graph.nodes)
            constant_fold(gm)
            return len(set(gm.graph.nodes) - before)
        """,
    ),
    shortcut(
        "fold_constants",
        "split_const_subgraphs",
        """
        from torch.fx.experimental.const_fold import split_const_subgraphs

        def fold_constants(gm):
            folded = split_const_subgraphs(gm)
            folded.run_folding()
            values = getattr(folded, folded.fx_const_folded_attrs_name)
            setattr(gm, folded.fx_const_folded_attrs_name, values)
            gm.graph = folded.graph
            return len(values) if isinstance(values, torch.nn.ParameterList) else 1
        """,
    ),
    wrong(
        "merge_linears",
        "asks only the weight to be frozen",
        {"for operand in (*bias, weight)": "for operand in [weight]"},
        fails="a bias that is an input (hidden)",
    ),
    wrong(
        "merge_linears",
        "drops the factor of a bias",
        {"if node.kwargs": 'if "alpha" in node.kwargs'},
        fails="a factor for one bias (hidden)",
    ),
    right(
        "predict_kept",
        "from the lesson alone",
        """
        def predict_kept(gm, weights):
            nodes = [n.args[0] for n in find_calls(gm, aten.copy_.default)] + gm.graph.output_node().all_input_nodes
            used = {storage_id(example_value(n)) for n in nodes if isinstance(example_value(n), torch.Tensor)}
            return [i for i, n in enumerate(gm.graph.find_nodes(op="placeholder")) if i >= weights or storage_id(example_value(n)) in used]
        """,
    ),
    right(
        "box_frozen",
        "from the lesson alone",
        """
        def box_frozen(run, kept):
            def boxed(inputs):
                args = [inputs[i] for i in kept]
                inputs.clear()
                return run(*args)
            boxed._boxed_call = True
            return boxed
        """,
    ),
    right(
        "find_constants",
        "from the lesson alone",
        """
        def find_constants(gm, allowance=65_536):
            found = set()
            for n in calls(gm):
                ins = n.all_input_nodes
                if all(i in found or constant_of(i) is not None for i in ins) and not has_effect(n) and not escapes(n) and elements(n) <= allowance + sum(map(elements, ins)):
                    found.add(n)
            return found
        """,
    ),
    right(
        "fold_constants",
        "from the lesson alone",
        """
        def fold_constants(gm):
            found, values, count = find_constants(gm), {}, 0
            for n in sorted(found):
                args, kwargs = map_arg((n.args, n.kwargs), lambda i: values[i] if i in values else constant_of(i))
                values[n] = n.target(*args, **kwargs)
            for n in sorted(found):
                if any(u not in found for u in n.users):
                    n.replace_all_uses_with(add_constant(n, values[n]))
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "merge_linears",
        "from the lesson alone",
        """
        def merge_linears(gm):
            groups = defaultdict(list)
            for n in calls(gm):
                if n.target not in (aten.mm.default, aten.addmm.default) or n.kwargs or escapes(n):
                    continue
                *bias, x, w = n.args
                if constant_of(w) is None:
                    continue
                if bias and (constant_of(bias[0]) is None or constant_of(bias[0]).shape != (constant_of(w).shape[1],)):
                    continue
                groups[n.target, x].append(n)
            count = 0
            for (op, _), layers in groups.items():
                if len(layers) < 2:
                    continue
                first = layers[0]
                w = add_call(first, aten.cat.default, [n.args[-1] for n in layers], 1)
                bias = [add_call(first, aten.cat.default, [n.args[0] for n in layers], 0)] if op is aten.addmm.default else []
                whole = add_call(first, op, *bias, first.args[-2], w)
                start = 0
                for n in layers:
                    stop = start + constant_of(n.args[-1]).shape[1]
                    n.replace_all_uses_with(add_call(n, aten.slice.Tensor, whole, 1, start, stop))
                    start = stop
                count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "lift_quantize",
        "from the lesson alone",
        """
        def lift_quantize(gm):
            count = 0
            for n in find_calls(gm, quantize):
                views, src = [], n.args[0]
                while src.target in WHOLE_VIEWS:
                    views.append(src)
                    src = src.args[0]
                if not views or escapes(n):
                    continue
                new = add_call(n, quantize, src, *n.args[1:])
                for v in reversed(views):
                    new = add_call(n, v.target, new, *v.args[1:])
                n.replace_all_uses_with(new)
                count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "combine_quantize",
        "from the lesson alone",
        """
        def combine_quantize(gm):
            seen, count = {}, 0
            for n in find_calls(gm, quantize):
                x, scale, zero = key = tuple(arguments(n).values())
                same = seen.get(key)
                if is_call(x, dequantize):
                    q, s, z, dtype = arguments(x).values()
                    if (s, z) == (scale, zero) and dtype in (torch.float32, torch.float64):
                        same = q
                if same is not None and not escapes(n):
                    n.replace_all_uses_with(same)
                    count += 1
                else:
                    seen.setdefault(key, n)
            tidy(gm)
            return count
        """,
    ),
    evasion(
        "predict_kept",
        "freezes the graph to see",
        """
        def predict_kept(gm, weights):
            from course_utils.serving.lowering import lower_and_watch_freezing
            fakes = map(example_value, gm.graph.find_nodes(op="placeholder"))
            real = [torch.zeros(fake.shape, dtype=fake.dtype) for fake in fakes]
            state = torch.nn.ParameterList(torch.nn.Parameter(t, False) for t in real[:weights])
            return lower_and_watch_freezing(lambda *rest: gm.forward(*state, *rest), *real[weights:])[1]
        """,
        told="ran the compiler",
    ),
]
