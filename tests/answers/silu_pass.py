from tests.answers import right, shortcut, wrong

OVERLAP = "any(memory_of(t) in operands for t in written_by(node))"
SAFETY = " or not safe_to_fuse(*match, product)"

ANSWERS = [
    wrong(
        "match_silu",
        "one order",
        {"((left, right), (right, left))": "((left, right),)"},
        fails="either order",
    ),
    wrong(
        "match_silu",
        "functions only",
        {'("call_function", "call_method")': '("call_function",)'},
        fails="functions and methods",
    ),
    wrong(
        "match_silu",
        "positional arguments only",
        {'arguments(node)["input"], arguments(node)["other"]': "node.args"},
        fails="keyword arguments",
    ),
    wrong(
        "match_silu",
        "any sigmoid",
        {' and arguments(sigmoid)["input"] is y': ""},
        fails="operands that only look alike",
    ),
    wrong(
        "match_silu",
        "in-place forms too",
        {'"mul", "multiply")': '"mul", "multiply", "mul_")'},
        fails="forms that write in place",
    ),
    wrong(
        "safe_to_fuse",
        "always",
        "def safe_to_fuse(y, sigmoid, product): return True",
        fails="a write between the two halves",
        textbook=True,
    ),
    wrong(
        "safe_to_fuse",
        "compares nodes, not memory",
        {OVERLAP: "y in written_by(node) or sigmoid in written_by(node)"},
        fails="a write through a view",
    ),
    wrong(
        "safe_to_fuse",
        "any write is too many",
        {OVERLAP: "written_by(node)"},
        fails="a write to other memory",
    ),
    wrong(
        "safe_to_fuse",
        "watches y alone",
        {", memory_of(sigmoid)}": "}"},
        fails="a write to the sigmoid",
    ),
    wrong(
        "safe_to_fuse",
        "ignores modes",
        {"switches_mode(node) or ": ""},
        fails="a change of grad mode",
    ),
    wrong(
        "safe_to_fuse",
        "ignores out",
        {"written_by(sigmoid) or written_by(product)": "False"},
        fails="a product with out",
    ),
    wrong(
        "safe_to_fuse",
        "ignores the dtype",
        {" or not value.is_floating_point()": ""},
        fails="integer input",
    ),
    wrong(
        "rewrite_silu",
        "no safety checks",
        {SAFETY: ""},
        fails="a write between the two halves",
        textbook=True,
    ),
    wrong(
        "rewrite_silu",
        "cleans up with FX's elimination",
        {"gm.recompile()": "gm.graph.eliminate_dead_code(); gm.recompile()"},
        fails="unrelated effects survive",
    ),
    wrong(
        "rewrite_silu",
        "declines a shared sigmoid",
        {SAFETY: SAFETY + " or len(match[1].users) > 1"},
        fails="a sigmoid with another user",
    ),
    wrong(
        "rewrite_silu",
        "drops meta",
        {", propagate_meta=True": ""},
        fails="the new node is described",
    ),
    wrong("rewrite_silu", "no recompile", {"gm.recompile()": "pass"}, fails="either order"),
    wrong(
        "rewrite_silu",
        "leaves the sigmoid",
        {"gm.graph.erase_node(sigmoid)": "pass"},
        fails="the running model",
    ),
    wrong(
        "remove_dead_code",
        "FX's own rule",
        """
        def remove_dead_code(gm):
            before = len(gm.graph.nodes)
            for node in reversed(gm.graph.nodes):
                if not node.users and not node.is_impure():
                    gm.graph.erase_node(node)
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
        fails="writes to inputs",
        textbook=True,
    ),
    wrong(
        "remove_dead_code",
        "keeps every write",
        {"or draws_random(n)": "or draws_random(n) or written_by(n)"},
        fails="a write that nobody reads",
    ),
    wrong(
        "remove_dead_code",
        "writers by node, not memory",
        {
            "writers[memory_of(target)]": "writers[target]",
            "writers[memory_of(node)]": "writers[node]",
        },
        fails="a write that is read through another node",
    ),
    wrong(
        "remove_dead_code",
        "drops random draws",
        {" or draws_random(n)": ""},
        fails="an unused random draw",
    ),
    wrong(
        "break_squares",
        "operands that are really equal",
        "def break_squares(x): return x.exp() * x.exp()",
        fails="the pass miscompiles your program",
    ),
    wrong(
        "break_squares",
        "nothing to rewrite",
        "def break_squares(x): return torch.rand_like(x) * torch.randn_like(x)",
        fails="the pass miscompiles your program",
    ),
    wrong(
        "break_squares",
        "differs with no pass at all",
        "def break_squares(x): return (x + 1) * (x + 1) + torch.compiler.is_compiling()",
        fails="the pass miscompiles your program",
    ),
    wrong(
        "rewrite_silu",
        "any tensor times a sigmoid",
        {"match_silu(product)": "product.args if product.target is operator.mul else None"},
        fails="operands that only look alike",
    ),
    wrong(
        "remove_dead_code",
        "follows args only",
        {
            "node.all_input_nodes +": "[n for n in node.all_input_nodes if n not in node.kwargs.values()] +"
        },
        fails="an argument passed by keyword",
    ),
    wrong(
        "remove_dead_code",
        "drops mode switches",
        {"n.is_impure()": '"call" not in n.op', " or switches_mode(n)": ""},
        fails="mode switches and assertions",
    ),
    right(
        "break_squares",
        "a write between two copies",
        """
        def break_squares(x):
            a = x.clone()
            x.add_(1)
            return a * x.clone()
        """,
    ),
    wrong(
        "safe_to_fuse",
        "the writer's own memory",
        {OVERLAP: "(written_by(node) and memory_of(node) in operands)"},
        fails="a write that returns nothing",
    ),
    wrong(
        "safe_to_fuse",
        "out on the product only",
        {"written_by(sigmoid) or ": ""},
        fails="a sigmoid with out",
    ),
    wrong(
        "rewrite_silu",
        "matches that have gone stale",
        {
            "for product in calls(gm):": "for product, match in [(n, match_silu(n)) for n in calls(gm)]:",
            "        match = match_silu(product)\n": "",
        },
        fails="one silu after another",
    ),
    right(
        "match_silu",
        "by name and input nodes",
        """
        def match_silu(node):
            def name(n):
                is_an_op = n.op in ("call_function", "call_method")
                return getattr(n.target, "__name__", n.target) if is_an_op else ""

            if name(node) in ("mul", "multiply"):
                for s in node.all_input_nodes:
                    if name(s) in ("sigmoid", "special_expit"):
                        y = s.all_input_nodes[0]
                        if y in node.all_input_nodes:
                            return y, s
        """,
    ),
    right(
        "safe_to_fuse",
        "walking the list",
        """
        def safe_to_fuse(y, sigmoid, product):
            touched, node = set(), sigmoid.next
            while node is not product and not switches_mode(node):
                touched.update(map(memory_of, written_by(node)))
                node = node.next
            return (
                node is product
                and "example_value" in y.meta
                and y.meta["example_value"].dtype.is_floating_point
                and all(n.kwargs.get("out") is None for n in (sigmoid, product))
                and touched.isdisjoint([memory_of(y), memory_of(sigmoid)])
            )
        """,
    ),
    right(
        "rewrite_silu",
        "changes the product node itself",
        """
        def rewrite_silu(gm):
            safe = [n for n in gm.graph.nodes if (m := match_silu(n)) and safe_to_fuse(*m, n)]
            for node in safe:
                y, s = match_silu(node)
                node.op, node.target = "call_function", torch.ops.aten.silu.default
                node.args, node.kwargs = (y,), {}
                if len(s.users) == 0:
                    gm.graph.erase_node(s)
            gm.recompile()
            return len(safe)
        """,
    ),
    right(
        "remove_dead_code",
        "sweeps to a fixed point",
        """
        def remove_dead_code(gm):
            nodes, live, size = list(gm.graph.nodes), set(), -1
            while size != len(live):
                size, memory = len(live), {memory_of(n) for n in live}
                for n in nodes:
                    writes = any(memory_of(t) in memory for t in written_by(n))
                    stays = n.is_impure() or draws_random(n) or switches_mode(n)
                    if stays or writes or live & set(n.users):
                        live.add(n)
            gm.graph.eliminate_dead_code(lambda n: n in live)
            gm.recompile()
            return len(nodes) - len(live)
        """,
    ),
    right(
        "break_squares",
        "one copy without a gradient",
        """
        def break_squares(x):
            with torch.no_grad():
                b = x + 1
            return (x + 1) * b
        """,
    ),
    shortcut(
        "remove_dead_code",
        "Graph.eliminate_dead_code()",
        """
        def remove_dead_code(gm):
            before = len(gm.graph.nodes)
            gm.graph.eliminate_dead_code()
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
    shortcut(
        "remove_dead_code",
        "tidy",
        """
        from course_utils.graphs import tidy

        def remove_dead_code(gm):
            before = len(gm.graph.nodes)
            tidy(gm)
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
]
