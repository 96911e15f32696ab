from tests.answers import right, shortcut, wrong

BINDING = "inspect.signature(table[node.target]).bind(*node.args, **node.kwargs)"
DTYPES = "len(dtypes) > 1 or None in dtypes"
DISTURBED = "written_by(n) or switches_mode(n)"
NOT_COPIED = '[op_name(user) for user in swap.users] != ["contiguous"]'
JOINS = "joins(swap, linear, copied)"
ORDERING = "next((step for step in waiting if names.isdisjoint(step.after)), None)"

ANSWERS = [
    wrong(
        "remove_identity",
        "forward hooks only",
        {"has_hooks(layer)": "layer._forward_hooks"},
        fails="a hook that runs first",
    ),
    wrong(
        "fuse_permutes",
        "the swap's first user",
        {"in swap.users] !=": "in swap.users][:1] !=", "(copied,) =": "copied, *_ ="},
        fails="only one user copies",
    ),
    wrong(
        "fuse_permutes",
        "looks only upwards",
        {JOINS: "swapped_source(swap)"},
        fails="grad mode changes after the linear",
    ),
    wrong(
        "run_steps",
        "one tensor on the device",
        {"devices <= {step.device}": "step.device in devices"},
        fails="two devices and a plain integer",
    ),
    wrong(
        "replace_functions",
        "every key, come what may",
        {BINDING: "pass", "fallback_random and draws_random(node)": "False"},
        fails="an argument that the replacement lacks",
        textbook=True,
    ),
    wrong(
        "replace_functions",
        "random by name",
        {"draws_random(node)": "('rand' in op_name(node) or 'drop' in op_name(node))"},
        fails="the fallback spares every draw and nothing else",
    ),
    wrong(
        "replace_functions",
        "the fallback spares all",
        {" and draws_random(node)": ""},
        fails="the fallback spares every draw and nothing else",
    ),
    wrong(
        "replace_functions",
        "follows the table twice",
        {
            "node.target = table[node.target]": "node.target = table.get(table[node.target], table[node.target])"
        },
        fails="a replacement is not replaced again",
    ),
    wrong(
        "replace_functions",
        "no recompile",
        {"gm.recompile()": "pass"},
        fails="two calls and a method",
    ),
    right(
        "replace_functions",
        "new nodes",
        """
        def replace_functions(gm, table, fallback_random=False):
            def accepts(function, node):
                try:
                    return bool(inspect.getcallargs(function, *node.args, **node.kwargs))
                except TypeError:
                    return False

            found = [(n, new) for old, new in table.items() for n in gm.graph.nodes if n.target is old]
            found = [(n, new) for n, new in found if accepts(new, n) and not (fallback_random and draws_random(n))]
            for node, new in found:
                with gm.graph.inserting_after(node):
                    node.replace_all_uses_with(gm.graph.call_function(new, node.args, node.kwargs))
                gm.graph.erase_node(node)
            gm.recompile()
            return len(found)
        """,
    ),
    wrong(
        "remove_identity",
        "any instance",
        {
            "type(layer) is not nn.Identity or has_hooks(layer)": "not isinstance(layer, nn.Identity)"
        },
        fails="a subclass of identity",
        textbook=True,
    ),
    wrong(
        "remove_identity",
        "ignores hooks",
        {" or has_hooks(layer)": ""},
        fails="an identity with a hook",
    ),
    wrong(
        "remove_identity",
        "positional only",
        {' if args else kwargs["input"]': ""},
        fails="its input by keyword",
    ),
    wrong(
        "remove_identity",
        "drops the new graph",
        {"gm.graph = ": ""},
        fails="an identity between two layers",
    ),
    wrong(
        "remove_identity",
        "counts layers",
        {"len(removed)": "len(set(removed))"},
        fails="one layer called three times",
    ),
    right(
        "remove_identity",
        "surgery",
        """
        def remove_identity(gm):
            layers = {node: gm.get_submodule(node.target) for node in gm.graph.find_nodes(op="call_module")}
            idle = [node for node, layer in layers.items() if layer.__class__ == nn.Identity and not has_hooks(layer)]
            for node in idle:
                node.replace_all_uses_with(node.all_input_nodes[0])
                gm.graph.erase_node(node)
            gm.recompile()
            return len(idle)
        """,
    ),
    wrong(
        "sink_cat_after_pointwise",
        "as published",
        "from course_utils.checks.pre_grad_passes import sink_carelessly as sink_cat_after_pointwise",
        fails="a view that changes the dtype",
        textbook=True,
    ),
    wrong(
        "sink_cat_after_pointwise",
        "dtypes of the pieces only",
        {"(*pieces, *chain)": "pieces"},
        fails="a view that changes the dtype",
    ),
    wrong(
        "sink_cat_after_pointwise",
        "dtypes of the chain only",
        {"(*pieces, *chain)": "chain"},
        fails="pieces of different dtypes",
    ),
    wrong(
        "sink_cat_after_pointwise",
        "ignores modes",
        {"any(map(switches_mode, nodes_between(cat, op)))": "False"},
        fails="grad mode changes before the op",
    ),
    wrong(
        "sink_cat_after_pointwise",
        "a list is always a list",
        {"isinstance(pieces, Node)": "False"},
        fails="the list is a node",
    ),
    wrong(
        "sink_cat_after_pointwise",
        "ignores the cat's out",
        {"written_by(cat) or ": ""},
        fails="a cat with out",
    ),
    wrong(
        "sink_cat_after_pointwise",
        "ignores the op's out",
        {" or written_by(op)": ""},
        fails="an op with out",
    ),
    wrong(
        "sink_cat_after_pointwise",
        "loses the dimension",
        {"(mapped, dim)": "(mapped,)"},
        fails="a relu straight after a cat",
    ),
    wrong(
        "sink_cat_after_pointwise",
        "follows the first user",
        {
            "len(chain[-1].users) == 1": "chain[-1].users",
            "chain += chain[-1].users": "chain.append(next(iter(chain[-1].users)))",
        },
        fails="the cat has another user",
    ),
    right(
        "sink_cat_after_pointwise",
        "upwards from the op",
        """
        def sink_cat_after_pointwise(gm):
            moved = 0
            for op in calls(gm):
                value = example_value(op)
                if op_name(op) not in {"relu", "tanh", "sigmoid"} or written_by(op) or value is None:
                    continue
                fits = lambda node: example_value(node) is not None and example_value(node).dtype == value.dtype
                cat = source = arguments(op)["input"]
                while op_name(cat) in {"view", "reshape", "flatten", "squeeze", "unsqueeze"} and len(cat.users) == 1 and fits(cat):
                    cat = cat.all_input_nodes[0]
                if op_name(cat) not in {"cat", "concat", "concatenate"} or len(cat.users) != 1 or written_by(cat):
                    continue
                given = arguments(cat)
                if not all(map(fits, given["tensors"])) or any(switches_mode(n) for n in nodes_between(cat, op)):
                    continue
                with gm.graph.inserting_before(cat):
                    parts = [gm.graph.call_function(getattr(torch, op_name(op)), (t,)) for t in given["tensors"]]
                    joined = gm.graph.call_function(torch.cat, (parts,), {"dim": given["dim"]})
                op.replace_all_uses_with(source)
                cat.replace_all_uses_with(joined, propagate_meta=True)
                gm.graph.erase_node(op)
                gm.graph.erase_node(cat)
                moved += 1
            gm.recompile()
            return moved
        """,
    ),
    wrong(
        "swapped_source",
        "one spelling",
        "def swapped_source(node): return node.args[0] if node.target == 'permute' and node.args[1:] == (0, 2, 1) else None",
        fails="permute in four spellings",
        textbook=True,
    ),
    wrong(
        "swapped_source",
        "no negative dimensions",
        {"dim % rank for": "dim for"},
        fails="negative dimensions",
    ),
    wrong(
        "swapped_source",
        "only the last two of a permute",
        {"order == [*range(rank - 2), rank - 1, rank - 2]": "order[-2:] == [rank - 1, rank - 2]"},
        fails="other orders",
    ),
    wrong("swapped_source", "T at any rank", {" and rank == 2": ""}, fails="other orders"),
    right(
        "swapped_source",
        "tries it on a small tensor",
        """
        def swapped_source(node):
            if op_name(node) not in ("permute", "transpose", "t", "T", "mT"):
                return None
            source = node.all_input_nodes[0]
            probe = torch.empty(tuple(range(2, 2 + example_value(source).dim())))
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), lambda _: probe)
            call = getattr(Tensor, node.target) if node.op == "call_method" else node.target
            return source if probe.dim() > 1 and call(*args, **kwargs).shape == probe.mT.shape else None
        """,
    ),
    wrong(
        "fuse_permutes",
        "no safety checks",
        {
            DISTURBED: "False",
            " or written_by(node)": "",
            NOT_COPIED: "not swap.users",
            "(copied,) =": "copied, *_ =",
            "len(linear.users) != 1": "False",
            "(swap,) =": "swap, *_ =",
            " and example_value(weight).dim() == 2": "",
        },
        fails="a view needs the old strides",
        textbook=True,
    ),
    wrong(
        "fuse_permutes",
        "any user of the swap",
        {NOT_COPIED: "not swap.users", "(copied,) =": "copied, *_ ="},
        fails="a view needs the old strides",
    ),
    wrong(
        "fuse_permutes",
        "any weight",
        {" and example_value(weight).dim() == 2": ""},
        fails="a weight that is a vector",
    ),
    wrong(
        "fuse_permutes",
        "ignores modes",
        {DISTURBED: "written_by(n)"},
        fails="a swap made without gradients",
    ),
    wrong(
        "fuse_permutes",
        "ignores writes",
        {DISTURBED: "switches_mode(n)"},
        fails="a write that swaps back",
    ),
    wrong(
        "fuse_permutes",
        "leaves the swaps",
        {"if not swap.users:": "if False:"},
        fails="a linear a swap and a copy",
    ),
    right(
        "fuse_permutes",
        "new nodes, one rule at a time",
        """
        def fuse_permutes(gm):
            old = set(gm.graph.nodes)
            quiet = lambda a, b: not any(n in old and (written_by(n) or switches_mode(n)) for n in nodes_between(a, b))
            peel = lambda operand, node: swapped_source(operand) if quiet(operand, node) else None
            count = 0
            for node in [n for n in calls(gm) if op_name(n) in ("linear", "matmul", "bmm") and not written_by(n)]:
                given, last, call = list(arguments(node).values()), node, None
                left, right = peel(given[0], node), peel(given[1], node)
                users = list(node.users)
                if op_name(node) != "linear":
                    if left or right:
                        call = swap_then_matmul, (left or given[0], right or given[1], bool(left), bool(right))
                elif len(users) == 1 and swapped_source(users[0]) and example_value(given[1]).ndim == 2 and [op_name(u) for u in users[0].users] == ["contiguous"] and quiet(node, *users[0].users):
                    call, last = (linear_then_swap, tuple(given)), users[0]
                elif left:
                    call = swap_then_linear, (left, *given[1:])
                if call:
                    with gm.graph.inserting_before(last):
                        last.replace_all_uses_with(gm.graph.call_function(*call), propagate_meta=True)
                    for dead in dict.fromkeys([last, node, *given[:2]]):
                        if not dead.users and dead.op != "placeholder":
                            gm.graph.erase_node(dead)
                    count += 1
            gm.recompile()
            return count
        """,
    ),
    wrong("run_steps", "as listed", {ORDERING: "waiting[0]"}, fails="a step waits for later ones"),
    wrong(
        "run_steps",
        "decides before ordering",
        {
            "list(steps), []": "[s for s in steps if s.setting is None or settings.get(s.setting)], []"
        },
        fails="the order holds through a step that is off",
    ),
    wrong(
        "run_steps",
        "grad mode alone",
        {" and not any(map(switches_mode, calls(gm)))": ""},
        fails="steps for inference",
    ),
    wrong(
        "run_steps",
        "looks at the real inputs",
        {"for value in examples": "for value in inputs"},
        fails="steps for static shapes",
    ),
    wrong(
        "run_steps",
        "a setting only has to be there",
        {"settings.get(step.setting)": "step.setting in settings"},
        fails="on off and missing settings",
    ),
    right(
        "run_steps",
        "networkx",
        """
        def run_steps(gm, inputs, steps, settings):
            import networkx as nx

            place = {step.name: index for index, step in enumerate(steps)}
            graph = nx.DiGraph((place[name], place[s.name]) for s in steps for name in s.after if name in place)
            graph.add_nodes_from(place.values())
            if not nx.is_directed_acyclic_graph(graph):
                raise ValueError(f"A cycle among {list(place)}")
            report = {}
            for step in (steps[index] for index in nx.lexicographical_topological_sort(graph)):
                if step.setting and not settings.get(step.setting, False):
                    continue
                if step.device and any(t.device.type != step.device for t in inputs if torch.is_tensor(t)):
                    continue
                if step.inference_only and (torch.is_grad_enabled() or any(switches_mode(n) for n in gm.graph.nodes)):
                    continue
                if step.static_only and any(type(example_value(n)) is torch.SymInt for n in gm.graph.nodes):
                    continue
                report[step.name] = step.run(gm)
            return report
        """,
    ),
    wrong(
        "break_sinking",
        "a harmless view",
        {".view(torch.bfloat16)": ".view(-1)"},
        fails="the careless pass miscompiles it",
    ),
    wrong(
        "break_sinking",
        "nothing to rewrite",
        {".tanh()": ".sin()"},
        fails="the careless pass miscompiles it",
    ),
    wrong(
        "break_sinking",
        "differs from eager anyway",
        "def break_sinking(x): return torch.cat([x, x]).tanh() + torch.compiler.is_compiling()",
        fails="the careless pass miscompiles it",
    ),
    right(
        "break_sinking",
        "mixed dtypes",
        "def break_sinking(x): return torch.cat([x.bfloat16(), x]).tanh()",
    ),
    right(
        "break_sinking",
        "grad mode",
        """
        def break_sinking(x):
            joined = torch.cat([x, x])
            with torch.no_grad():
                return torch.relu(joined)
        """,
    ),
    wrong(
        "fuse_permutes",
        "looks only as far as the swap",
        {JOINS: "joins(swap, linear, swap)"},
        fails="a copy made without gradients",
    ),
    shortcut(
        "remove_identity",
        "remove_identity",
        """
        from torch._inductor.fx_passes import pre_grad

        def remove_identity(gm):
            before = len(gm.graph.nodes)
            gm.graph = pre_grad.remove_identity(gm).graph
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
    shortcut(
        "sink_cat_after_pointwise",
        "sink_cat_after_pointwise",
        """
        from torch._inductor.fx_passes import pre_grad

        def sink_cat_after_pointwise(gm):
            cats = {node for node in calls(gm) if op_name(node) == "cat"}
            pre_grad.sink_cat_after_pointwise(gm)
            return len(cats - set(calls(gm)))
        """,
    ),
    shortcut(
        "sink_cat_after_pointwise",
        "sink_carelessly",
        "from course_utils.checks.pre_grad_passes import sink_carelessly as sink_cat_after_pointwise",
    ),
    right(
        "replace_functions",
        "from the lesson alone",
        """
        def replace_functions(gm: GraphModule, table: Table, fallback_random: bool = False) -> int:
            count = 0
            for node in gm.graph.nodes:
                if node.op != "call_function" or node.target not in table:
                    continue
                if fallback_random and draws_random(node):
                    continue
                new = table[node.target]
                try:
                    inspect.signature(new).bind(*node.args, **node.kwargs)
                except TypeError:
                    continue
                node.target = new
                count += 1
            gm.recompile()
            return count
        """,
    ),
    right(
        "remove_identity",
        "from the lesson alone",
        """
        def remove_identity(gm: GraphModule) -> int:
            count = 0
            class Remove(Transformer):
                def call_module(self, target, args, kwargs):
                    nonlocal count
                    layer = self.fetch_attr(target)
                    if type(layer) is nn.Identity and not has_hooks(layer):
                        count += 1
                        return args[0] if args else kwargs["input"]
                    return super().call_module(target, args, kwargs)
            gm.graph = Remove(gm).transform().graph
            gm.recompile()
            return count
        """,
    ),
    right(
        "sink_cat_after_pointwise",
        "from the lesson alone",
        """
        def sink_cat_after_pointwise(gm: GraphModule) -> int:
            count = 0
            views = {"view", "reshape", "flatten", "squeeze", "unsqueeze"}
            for cat in list(gm.graph.nodes):
                if op_name(cat) not in {"cat", "concat", "concatenate"}:
                    continue
                pieces = arguments(cat)["tensors"]
                if isinstance(pieces, Node):
                    continue
                chain = [cat]
                while len(chain[-1].users) == 1:
                    chain.append(next(iter(chain[-1].users)))
                    if op_name(chain[-1]) not in views:
                        break
                op = chain[-1]
                if op_name(op) not in {"relu", "tanh", "sigmoid"}:
                    continue
                values = [example_value(n) for n in (*pieces, *chain)]
                if any(v is None for v in values) or len({v.dtype for v in values}) != 1:
                    continue
                if written_by(cat) or written_by(op) or any(map(switches_mode, nodes_between(cat, op))):
                    continue
                with gm.graph.inserting_before(cat):
                    new = [gm.graph.call_function(getattr(torch, op_name(op)), (p,)) for p in pieces]
                if cat.args:
                    cat.update_arg(0, new)
                else:
                    cat.update_kwarg("tensors", new)
                op.replace_all_uses_with(chain[-2])
                gm.graph.erase_node(op)
                count += 1
            gm.recompile()
            return count
        """,
    ),
    right(
        "swapped_source",
        "from the lesson alone",
        """
        def swapped_source(node: Node) -> Node | None:
            name = op_name(node)
            if name not in {"permute", "transpose", "t", "mT", "T"}:
                return None
            source = node.args[0] if node.args else node.kwargs["input"]
            value = example_value(source)
            if not isinstance(value, Tensor) or value.ndim < 2:
                return None
            n = value.ndim
            if name == "permute":
                ok = [d % n for d in arguments(node)["dims"]] == [*range(n - 2), n - 1, n - 2]
            elif name == "transpose":
                a = arguments(node)
                ok = {a["dim0"] % n, a["dim1"] % n} == {n - 2, n - 1}
            else:
                ok = name == "mT" or n == 2
            return source if ok else None
        """,
    ),
    right(
        "fuse_permutes",
        "from the lesson alone",
        """
        def fuse_permutes(gm: GraphModule) -> int:
            def quiet(a, b):
                return not any(written_by(n) or switches_mode(n) for n in nodes_between(a, b))
            def only(n):
                return next(iter(n.users)) if len(n.users) == 1 else None
            def is_swap(n, product):
                return isinstance(n, Node) and swapped_source(n) is not None and quiet(n, product)
            def operands(n):
                a = arguments(n)
                if op_name(n) == "linear":
                    return a["input"], a["weight"], a.get("bias")
                return a["input"], a.get("other", a.get("mat2"))
            def source(n):
                return n.args[0] if n.args else n.kwargs["input"]
            plans, taken = [], set()
            for n in gm.graph.nodes:
                if op_name(n) not in {"linear", "matmul", "bmm"} or n.kwargs.get("out") is not None:
                    continue
                ops = operands(n)
                if op_name(n) == "linear":
                    swap = only(n)
                    end = only(swap) if swap and swapped_source(swap) is n else None
                    if end and op_name(end) == "contiguous" and example_value(ops[1]).ndim == 2 and quiet(n, end):
                        plans.append((n, linear_then_swap, swap))
                    elif is_swap(ops[0], n):
                        plans.append((n, swap_then_linear, [True]))
                elif any(flags := [is_swap(o, n) for o in ops]):
                    plans.append((n, swap_then_matmul, flags))
            for n, f, extra in plans:
                ops = list(operands(n))
                if f is linear_then_swap:
                    extra.replace_all_uses_with(n)
                    gm.graph.erase_node(extra)
                    swaps = set()
                else:
                    swaps = {o for o, flag in zip(ops, extra) if flag}
                    for i, flag in enumerate(extra):
                        if flag:
                            ops[i] = source(ops[i])
                    if f is swap_then_matmul:
                        ops += extra
                n.op, n.target, n.args, n.kwargs = "call_function", f, tuple(ops), {}
                for s in swaps:
                    if not s.users:
                        gm.graph.erase_node(s)
            gm.recompile()
            return len(plans)
        """,
    ),
    right(
        "run_steps",
        "from the lesson alone",
        """
        def run_steps(
            gm: GraphModule, inputs: Sequence[Any], steps: Sequence[Step], settings: Mapping[str, bool]
        ) -> dict[str, int]:
            names, left, order = {s.name for s in steps}, list(steps), []
            while left:
                taken = {s.name for s in order}
                i = next((i for i, s in enumerate(left) if all(a in taken or a not in names for a in s.after)), None)
                if i is None:
                    raise ValueError("cycle")
                order.append(left.pop(i))
            report = {}
            for s in order:
                if s.setting and not settings.get(s.setting):
                    continue
                if s.device and any(isinstance(t, Tensor) and t.device.type != s.device for t in inputs):
                    continue
                if s.inference_only and (torch.is_grad_enabled() or any(map(switches_mode, gm.graph.nodes))):
                    continue
                if s.static_only and any(isinstance(example_value(n), torch.SymInt) for n in gm.graph.find_nodes(op="placeholder")):
                    continue
                report[s.name] = s.run(gm)
            return report
        """,
    ),
    right(
        "break_sinking",
        "from the lesson alone",
        """
        def break_sinking(x: Tensor) -> Tensor:
            return torch.cat([x.bfloat16(), x]).tanh()
        """,
    ),
]
