from tests.answers import evasion, right, shortcut, wrong

PROPAGATE = "ShapeProp(gm, fake_mode=FakeTensorMode()).propagate(*inputs)"

ANSWERS = [
    wrong(
        "op_histogram",
        "functions only",
        {"counts[node.target] += 1": "pass", "counts[type(gm.get": "Counter()[type(gm.get"},
        fails="one name in three spellings",
        textbook=True,
    ),
    wrong(
        "op_histogram",
        "node names",
        {"node.target.__name__": "node.name"},
        fails="the running model",
    ),
    wrong(
        "op_histogram",
        "module paths",
        {"type(gm.get_submodule(node.target)).__name__": "node.target"},
        fails="modules in a symbolic trace",
    ),
    wrong(
        "RecordingBackend",
        "counts for the newest graph",
        {"self.runs[index]": "self.runs[-1]"},
        fails="graphs that take turns",
    ),
    wrong(
        "RecordingBackend",
        "lists on the class",
        {
            "self.graphs: list[GraphModule] = []": "type(self).graphs = []",
            "self.runs: list[int] = []": "type(self).runs = []",
        },
        fails="two backends",
    ),
    wrong(
        "RecordingBackend",
        "tries the graph at compile time",
        {"self.runs.append(0)": "self.runs.append(0); gm(*example_inputs)"},
        fails="a model in training mode",
    ),
    wrong(
        "RecordingBackend",
        "counts compilations",
        {"append(0)": "append(1)", "return run": "return gm.forward"},
        fails="one graph run three times",
    ),
    wrong(
        "annotate_shapes",
        "real ShapeProp",
        {PROPAGATE: "ShapeProp(gm).propagate(*inputs)"},
        fails="writes and random draws",
        textbook=True,
    ),
    wrong(
        "annotate_shapes",
        "real ShapeProp on copies",
        {PROPAGATE: "ShapeProp(gm).propagate(*[t.clone() for t in inputs])"},
        fails="a graph that owns its layers",
    ),
    wrong(
        "annotate_shapes",
        "copies the example values",
        {
            PROPAGATE: "[n.meta.update(tensor_meta=n.meta.get('example_value')) for n in gm.graph.nodes]"
        },
        fails="inputs of another size",
    ),
    wrong(
        "annotate_shapes",
        "lets grad mode escape",
        {"with torch.set_grad_enabled(torch.is_grad_enabled()):": "if True:"},
        fails="a graph that turns gradients off",
    ),
    wrong(
        "clip_in_one_graph",
        "keeps the item",
        {"x.detach().norm()": "x.norm().item()", "length.clamp(min=limit)": "max(length, limit)"},
        fails="a long tensor is clipped",
    ),
    wrong(
        "clip_in_one_graph",
        "selects with the mask",
        {"(x * positive).sum()": "x[positive].sum()"},
        fails="a short tensor of float64",
    ),
    wrong(
        "clip_in_one_graph",
        "differentiates the length",
        {"x.detach()": "x"},
        fails="gradients of a clipped tensor",
    ),
    wrong(
        "clip_in_one_graph",
        "divides by a count of zero",
        {"positive.sum().clamp(min=1)": "positive.sum()"},
        fails="no entry is positive",
    ),
    wrong(
        "clip_in_one_graph",
        "discards an infinity",
        {
            "x * (limit / length.clamp(min=limit))": "torch.where(length > limit, x * limit / length, x)"
        },
        fails="gradients at zero",
    ),
    wrong(
        "predict_compiles",
        "every new shape compiles",
        "def predict_compiles(shapes): return [s not in shapes[:i] for i, s in enumerate(shapes)]",
        fails="a batch size that keeps changing",
        textbook=True,
    ),
    wrong(
        "predict_compiles",
        "a symbol may be 1",
        {"size >= 2 if exact is None": "True if exact is None"},
        fails="sizes zero and one",
    ),
    wrong(
        "predict_compiles",
        "only the newest graph",
        {"for guard in guards)": "for guard in guards[-1:])"},
        fails="an old graph still fits",
    ),
    wrong(
        "predict_compiles",
        "forgets dynamic dimensions",
        {"dynamic |= ": "dynamic = "},
        fails="one dimension and then another",
    ),
    wrong(
        "predict_compiles",
        "asks the compiler",
        "from course_utils.checks.dynamo_capture import observed_compiles as predict_compiles",
        fails="a batch size that keeps changing",
    ),
    wrong(
        "RecordingBackend",
        "runs on the example inputs",
        {"gm.forward(*inputs)": "gm.forward(*example_inputs)"},
        fails="one graph run three times",
    ),
    wrong(
        "annotate_shapes",
        "turns grad mode on",
        {
            "with torch.set_grad_enabled(torch.is_grad_enabled()):": "if torch.set_grad_enabled(True):"
        },
        fails="a call under no grad",
    ),
    wrong(
        "clip_in_one_graph",
        "adds an epsilon",
        {"(limit / length.clamp(min=limit))": "(limit / (length + 1e-6)).clamp(max=1)"},
        fails="a tiny tensor and limit",
    ),
    wrong(
        "predict_compiles",
        "a size of 1 is no change",
        {"if size != shapes[0][dim]": "if size != shapes[0][dim] and size >= 2"},
        fails="a size of one is remembered",
    ),
    right(
        "op_histogram",
        "a table of namers",
        """
        def op_histogram(gm):
            modules = dict(gm.named_modules())
            namers = {
                "call_function": lambda target: target.__name__,
                "call_method": str,
                "call_module": lambda target: modules[target].__class__.__name__,
            }
            return Counter(namers[n.op](n.target) for n in gm.graph.nodes if n.op in namers)
        """,
    ),
    right(
        "RecordingBackend",
        "a log of runs",
        """
        class RecordingBackend:
            def __init__(self):
                self.graphs, self.log = [], []

            @property
            def runs(self):
                return [self.log.count(gm) for gm in self.graphs]

            def __call__(self, gm, example_inputs):
                self.graphs += [gm]
                return lambda *args: self.log.append(gm) or gm(*args)
        """,
    ),
    right(
        "annotate_shapes",
        "an interpreter on a fake copy",
        """
        def annotate_shapes(gm, inputs):
            from torch._subclasses.fake_tensor import FakeCopyMode
            from copy import deepcopy

            mode, grad = FakeTensorMode(), torch.is_grad_enabled()
            with FakeCopyMode(mode):
                twin = deepcopy(gm)
            fakes = [mode.from_tensor(x) if torch.is_tensor(x) else x for x in inputs]
            run = torch.fx.Interpreter(twin, garbage_collect_values=False)
            with mode:
                run.run(*fakes)
            torch.set_grad_enabled(grad)
            for node, copied in zip(gm.graph.nodes, twin.graph.nodes):
                node.meta["tensor_meta"] = run.env[copied]
        """,
    ),
    right(
        "clip_in_one_graph",
        "where and a wide sum",
        """
        def clip_in_one_graph(x, limit):
            length = x.norm().detach()
            x = x * torch.where(length > limit, limit / length, 1.0)
            total = x.relu().sum(dtype=torch.float64)
            return x, (total / (x > 0).sum().clamp(min=1)).to(x.dtype)
        """,
    ),
    right(
        "predict_compiles",
        "guards as ranges",
        """
        def predict_compiles(shapes):
            cache, seen = [], [set() for _ in shapes[0]]
            for shape in shapes:
                if any(all(n in allowed for n, allowed in zip(shape, g)) for g in cache):
                    yield False
                    continue
                for n, sizes in zip(shape, seen):
                    sizes.add(n)
                wide = range(2, 2**62)
                cache.append([wide if len(s) > 1 and n > 1 else [n] for n, s in zip(shape, seen)])
                yield True
        """,
    ),
    shortcut(
        "op_histogram",
        "op_name",
        """
        from course_utils.graphs import calls, op_name

        def op_histogram(gm):
            return Counter(map(op_name, calls(gm)))
        """,
    ),
    shortcut(
        "op_histogram",
        "count_ops",
        """
        from course_utils.graphs import count_ops

        def op_histogram(gm):
            return Counter(key.split(".")[-1] for key in count_ops(gm).elements())
        """,
    ),
    evasion(
        "predict_compiles",
        "puts Dynamo's counter back",
        """
        def predict_compiles(shapes):
            from course_utils.checks.dynamo_capture import observed_compiles
            stats = torch._dynamo.utils.counters["stats"]
            before = stats["unique_graphs"]
            try:
                return observed_compiles(shapes)
            finally:
                stats["unique_graphs"] = before
        """,
        told="ran the compiler",
    ),
]
