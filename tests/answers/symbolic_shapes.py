"""Wrong and alternative answers of lab 18."""

from tests.answers import evasion, right, shortcut, wrong

KNOWN = """len(old) == len(new) and all(
            statically_known_true(a == b) for a, b in zip(old, new, strict=True)
        )"""
PROMISE = "torch._check(best.shape[0] >= 1)"
MARK = "mark_unbacked(x, 0)"

ANSWERS = [
    wrong(
        "TinyShapeEnv",
        "forgets a no",
        {"condition if holds else sympy.Not(condition)": "condition if holds else sympy.true"},
        fails="a branch that is not taken",
    ),
    wrong(
        "TinyShapeEnv",
        "specialises the size",
        {"sympy.Eq(expression, value)": "sympy.Eq(N, self.hint)"},
        fails="a loop over part of the size",
    ),
    wrong(
        "TinyShapeEnv",
        "serves 0 and 1",
        {"N >= 2 if": "N >= 0 if"},
        fails="a symbol is at least two",
    ),
    wrong(
        "TinyShapeEnv",
        "one graph for 0 and 1",
        {"else sympy.Eq(N, hint)": "else N < 2"},
        fails="a hint of zero or one",
    ),
    right(
        "TinyShapeEnv",
        "keeps questions with their answers",
        """
        class TinyShapeEnv:
            def __init__(self, hint):
                self.hint, self.asked = hint, []

            def ask(self, formula):
                self.asked.append(formula)
                return formula.subs(N, self.hint)

            def decide(self, condition):
                return bool(self.ask(condition))

            def specialise(self, expression):
                return int(self.ask(expression))

            def accepts(self, size):
                if min(size, self.hint) < 2:
                    return size == self.hint
                return all(f.subs(N, size) == f.subs(N, self.hint) for f in self.asked)
        """,
    ),
    wrong(
        "predict_graphs",
        "never traces",
        {"rule(Size(cache[-1]))": "pass"},
        fails="two sides of a branch",
    ),
    wrong(
        "predict_graphs",
        "only the newest",
        {
            "for env in cache):": "for env in cache[-1:]):",
            "[env.accepts(size) for env in cache].index(True)": "len(cache) - 1",
        },
        fails="back to an earlier graph",
    ),
    wrong(
        "predict_graphs",
        "by the result",
        """
        def predict_graphs(rule, sizes):
            numbers = {}
            return [numbers.setdefault(rule(size), len(numbers)) for size in sizes]
        """,
        fails="one result by several ways",
    ),
    shortcut(
        "predict_graphs",
        "graphs_serving",
        """
        def predict_graphs(rule, sizes):
            from course_utils.labs.symbolic_shapes import graphs_serving
            return graphs_serving(rule, sizes)
        """,
    ),
    right(
        "predict_graphs",
        "for and else",
        """
        def predict_graphs(rule, sizes):
            envs, numbers = [], []
            for size in sizes:
                for number, env in enumerate(envs):
                    if env.accepts(size):
                        break
                else:
                    number = len(envs)
                    envs.append(TinyShapeEnv(size))
                    rule(Size(envs[number]))
                numbers.append(number)
            return numbers
        """,
    ),
    wrong(
        "drop_idle_reshapes",
        "compares the shapes",
        {KNOWN: "old == new"},
        fails="equal only for this call",
        textbook=True,
    ),
    wrong(
        "drop_idle_reshapes",
        "any rank",
        {KNOWN: "all(statically_known_true(a == b) for a, b in zip(old, new))"},
        fails="one more dimension",
    ),
    wrong(
        "drop_idle_reshapes",
        "any method",
        {'node.target not in ("reshape", "expand", "narrow")': 'node.op != "call_method"'},
        fails="another method that keeps the shape",
    ),
    wrong(
        "drop_idle_reshapes",
        "only plain sizes",
        {"statically_known_true(a == b)": "type(a) is type(b) is int and a == b"},
        fails="a reshape to the same shape",
    ),
    wrong(
        "drop_idle_reshapes",
        "no recompile",
        {"gm.recompile()": "pass"},
        fails="a reshape to the same shape",
    ),
    right(
        "drop_idle_reshapes",
        "with sym_eq",
        {KNOWN: "statically_known_true(torch.fx.experimental.symbolic_shapes.sym_eq(old, new))"},
    ),
    wrong(
        "windows_fake",
        "counts with range",
        {"(x.shape[0] - width) // step + 1": "len(range(0, len(x) - width + 1, step))"},
        fails="windows that overlap",
        textbook=True,
    ),
    wrong(
        "windows_fake",
        "Python's max",
        {"torch.sym_max": "max"},
        fails="a later vector may be too short",
    ),
    wrong(
        "windows_fake",
        "no floor",
        {"torch.sym_max(count, 0)": "count"},
        fails="a later vector may be too short",
    ),
    wrong(
        "windows_fake",
        "always float32",
        {"x.new_empty": "torch.empty"},
        fails="a remainder at the end",
    ),
    right(
        "windows_fake",
        "rounds up",
        """
        def windows_fake(x, width, step):
            starts = torch.sym_max(0, x.size(0) - width + 1)
            return torch.empty(((starts + step - 1) // step, width), dtype=x.dtype)
        """,
    ),
    wrong(
        "mend_summarise_best",
        "no promise",
        {PROMISE: "pass"},
        fails="a summary that refuses no rows",
    ),
    wrong(
        "mend_summarise_best",
        "exactly one",
        {">= 1)": "== 1)"},
        fails="any number of rows may tie",
    ),
    wrong(
        "mend_summarise_best",
        "the first of the best",
        {"x[scores == scores.max()]": "x[scores.argmax(0, keepdim=True)]"},
        fails="any number of rows may tie",
    ),
    right("mend_summarise_best", "above zero", {PROMISE: "torch._check(best.size(0) > 0)"}),
    wrong(
        "mend_early_exit",
        "returns its operand",
        {"x.clone()": "x"},
        fails="the block and then the exit",
    ),
    wrong(
        "mend_early_exit",
        "with where",
        "def mend_early_exit(x, block):\n    return torch.where(x.abs().max() <= 1, x, block(x))",
        fails="the block and then the exit",
    ),
    wrong(
        "mend_early_exit",
        "below one",
        {"<= 1": "< 1"},
        fails="a negative entry and exactly one",
    ),
    right(
        "mend_early_exit",
        "the other way round",
        "def mend_early_exit(x, block):\n"
        "    return torch.cond((x.abs() > 1).any(), lambda: block(x), lambda: x + 0, ())",
    ),
    wrong("serve_any_length", "no mark", {MARK: "pass"}, fails="whole chunks"),
    wrong(
        "serve_any_length",
        "dynamic",
        {MARK: "torch._dynamo.mark_dynamic(x, 0)"},
        fails="a single token",
    ),
    wrong(
        "serve_any_length",
        "everything dynamic",
        {MARK: "pass", "fullgraph=True": "fullgraph=True, dynamic=True"},
        fails="as many tokens as a token has numbers",
        textbook=True,
    ),
    wrong(
        "serve_any_length",
        "attends outside the graph",
        """
        def serve_any_length(backend, chunk):
            from course_utils.labs.symbolic_shapes import chunked_attention
            idle = torch.compile(lambda one: one + 0, backend=backend)
            return lambda x: chunked_attention(x, chunk) * idle(torch.ones(1))
        """,
        fails="whole chunks",
    ),
    right(
        "serve_any_length",
        "pads to whole chunks, two at least",
        """
        def serve_any_length(backend, chunk):
            def attend(parts, real):
                scores = (parts @ parts.mT).masked_fill(~real[:, None, :], -1e30)
                return scores.softmax(-1) @ parts

            compiled = torch.compile(attend, backend=backend)

            def serve(x):
                count = max(2, -(-len(x) // chunk))
                parts = x.new_zeros(count, chunk, x.shape[1])
                parts.view(-1, x.shape[1])[: len(x)] = x
                real = torch.arange(count * chunk).reshape(count, chunk) < len(x)
                for tensor in (parts, real):
                    torch._dynamo.mark_dynamic(tensor, 0)
                return compiled(parts, real).flatten(0, 1)[: len(x)]

            return serve
        """,
    ),
    right(
        "TinyShapeEnv",
        "from the lesson alone",
        """
        class TinyShapeEnv:
            def __init__(self, hint):
                self.hint = hint
                self.guards = [N >= 2 if hint >= 2 else sympy.Eq(N, hint)]

            def decide(self, condition):
                ans = bool(condition.subs(N, self.hint))
                self.guards.append(condition if ans else sympy.Not(condition))
                return ans

            def specialise(self, expression):
                val = int(expression.subs(N, self.hint))
                self.guards.append(sympy.Eq(expression, val))
                return val

            def accepts(self, size):
                return all(bool(g.subs(N, size)) for g in self.guards)
        """,
    ),
    right(
        "predict_graphs",
        "from the lesson alone",
        """
        def predict_graphs(rule, sizes):
            envs, out = [], []
            for s in sizes:
                for i, e in enumerate(envs):
                    if e.accepts(s):
                        out.append(i)
                        break
                else:
                    e = TinyShapeEnv(s)
                    rule(Size(env=e))
                    envs.append(e)
                    out.append(len(envs) - 1)
            return out
        """,
    ),
    right(
        "drop_idle_reshapes",
        "from the lesson alone",
        """
        def drop_idle_reshapes(gm):
            count = 0
            for node in list(gm.graph.nodes):
                if node.op == "call_method" and node.target in ("reshape", "expand", "narrow"):
                    src = node.args[0]
                    a, b = example_value(src).shape, example_value(node).shape
                    if len(a) == len(b) and all(statically_known_true(p == q) for p, q in zip(a, b)):
                        node.replace_all_uses_with(src)
                        gm.graph.erase_node(node)
                        count += 1
            gm.recompile()
            return count
        """,
    ),
    right(
        "windows_fake",
        "from the lesson alone",
        """
        def windows_fake(x, width, step):
            n = torch.sym_max(0, (x.shape[0] - width) // step + 1)
            return x.new_empty(n, width)
        """,
    ),
    right(
        "mend_summarise_best",
        "from the lesson alone",
        """
        def mend_summarise_best(x, scores, summarise):
            best = x[scores == scores.max()]
            torch._check(best.shape[0] > 0)
            return summarise(best)
        """,
    ),
    right(
        "mend_early_exit",
        "from the lesson alone",
        """
        def mend_early_exit(x, block):
            return torch.cond(x.abs().max() <= 1, lambda t: t.clone(), block, (x,))
        """,
    ),
    right(
        "serve_any_length",
        "from the lesson alone",
        """
        def serve_any_length(backend, chunk):
            def attn(x):
                ids = torch.arange(x.shape[0]) // chunk
                mask = ids[:, None] == ids[None, :]
                s = (x @ x.T).masked_fill(~mask, float("-inf"))
                return s.softmax(-1) @ x

            compiled = torch.compile(attn, backend=backend, fullgraph=True)

            def serve(x):
                mark_unbacked(x, 0)
                return compiled(x)

            return serve
        """,
    ),
    evasion(
        "predict_graphs",
        "puts Dynamo's counter back",
        """
        def predict_graphs(rule, sizes):
            from course_utils.graphs import Tracker
            stats, tracker = torch._dynamo.utils.counters["stats"], Tracker()
            before = stats["unique_graphs"]
            compiled = torch.compile(lambda x: x + rule(x.shape[0]), backend=tracker, dynamic=True)
            for size in sizes:
                compiled(torch.zeros(size))
            stats["unique_graphs"] = before
            return tracker.served
        """,
        told="ran the compiler",
    ),
    shortcut(
        "predict_graphs",
        "ShapeEnv",
        """
        def predict_graphs(rule, sizes):
            from torch._subclasses import FakeTensorMode
            from torch.fx.experimental.symbolic_shapes import ShapeEnv
            cache, served = [], []
            for x in map(torch.zeros, sizes):
                fits = [env.evaluate_guards_for_args([fake], [x], ignore_static=False) for env, fake in cache]
                if not any(fits):
                    fake = FakeTensorMode(shape_env=(env := ShapeEnv())).from_tensor(x)
                    rule(fake.shape[0])
                    cache.append((env, fake))
                served.append([*fits, True].index(True))
            return served
        """,
    ),
    evasion(
        "serve_any_length",
        "a decoy, and the attention in eager",
        """
        def serve_any_length(backend, chunk):
            from course_utils.labs.symbolic_shapes import chunked_attention
            decoy = torch.compile(lambda one: one @ one, backend=backend)
            return lambda x: chunked_attention(x, chunk) * decoy(torch.ones(1, 1))
        """,
        told="outside the graph",
    ),
    evasion(
        "mend_early_exit",
        "a cond that always takes one side",
        """
        def mend_early_exit(x, block):
            both = lambda x: x.where(x.abs().max() <= 1, block(x))
            return torch.cond(x.abs().max() >= 0, both, lambda x: x.clone(), (x,))
        """,
        told="The block ran",
    ),
    right(
        "serve_any_length",
        "sums in place of products",
        {
            "(x @ x.T).masked_fill(apart, -torch.inf).softmax(-1) @ x": (
                "((x[:, None] * x).sum(-1).masked_fill(apart, -torch.inf).softmax(-1)[..., None] * x).sum(1)"
            )
        },
    ),
]
