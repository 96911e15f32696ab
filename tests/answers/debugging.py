"""Wrong and alternative answers of lab 17."""

from tests.answers import evasion, right, wrong

WARM_UP = "[*batches, *batches]"

ANSWERS = [
    wrong(
        "mend_checked_layers",
        "as it was",
        """
        def mend_checked_layers(backend):
            from course_utils.labs.debugging import checked_layers
            return torch.compile(checked_layers, backend=backend)
        """,
        fails="all is finite",
    ),
    wrong(
        "mend_checked_layers",
        "counts the bad layers",
        {"finite.tolist().index(False)": "finite.tolist().count(False)"},
        fails="a nan spreads",
    ),
    wrong(
        "mend_checked_layers",
        "looks at the last only",
        {"if not finite.all()": "if not finite[-1]"},
        fails="an infinity that the next layer hides",
    ),
    right(
        "mend_checked_layers",
        "returns every layer",
        """
        def mend_checked_layers(backend):
            def layers(x, weights):
                results = [x]
                for weight in weights:
                    results.append(torch.mm(torch.tanh(results[-1]), weight))
                return results[1:]

            compiled = torch.compile(layers, backend=backend)

            def run(x, weights):
                for index, result in enumerate(compiled(x, weights)):
                    if not torch.isfinite(result).all():
                        raise FloatingPointError(f"layer {index}")
                return result

            return run
        """,
    ),
    wrong(
        "mend_warmup",
        "as it was",
        "def mend_warmup(steps):\n    from course_utils.labs.debugging import Warmup\n    return Warmup(steps)",
        fails="the first steps",
    ),
    wrong("mend_warmup", "starts at one", {"tensor(0)": "tensor(1)"}, fails="the first steps"),
    wrong("mend_warmup", "never stops", {".clamp(max=1)": ""}, fails="past the end of the warm up"),
    right(
        "mend_warmup",
        "a plain tensor, assigned anew",
        {
            "nn.Buffer(torch.tensor(0))": "torch.zeros(())",
            "self.step = self.step + 1": "self.step.add_(1)",
        },
    ),
    wrong(
        "mend_stack",
        "the whole stack",
        {
            "@torch.compile(backend=backend, fullgraph=True)": "",
            "return stack": "return torch.compile(stack, backend=backend)",
        },
        fails="three blocks",
    ),
    wrong(
        "mend_stack",
        "compiles the block",
        {
            "x + gate * linear(x).tanh()": "linear(x, gate)",
            "one_block(block.linear, x, gates[block.index])": "one_block(block, x, gates)",
        },
        fails="three blocks",
    ),
    wrong(
        "mend_stack",
        "by position",
        {"gates[block.index]": "gates[blocks.index(block)]"},
        fails="an index is not a position",
    ),
    right(
        "mend_stack",
        "passes the weights",
        """
        def mend_stack(blocks, backend):
            step = torch.compile(lambda x, w, b, g: x + g * torch.tanh(x @ w.T + b), backend=backend)

            def run(x, gates):
                for b in blocks:
                    x = step(x, b.linear.weight, b.linear.bias, gates[b.index])
                return x

            return run
        """,
    ),
    wrong(
        "steady_seconds",
        "warms up on one batch",
        {WARM_UP: "batches[:1]"},
        fails="a new shape compiles too",
        textbook=True,
    ),
    wrong(
        "steady_seconds", "one pass", {WARM_UP: "batches"}, fails="the first call changes the state"
    ),
    wrong(
        "steady_seconds",
        "trusts the warm-up",
        {'"fail_on_recompile"': '"default"'},
        fails="it never stops compiling",
    ),
    right("steady_seconds", "three passes", {WARM_UP: "list(batches) * 3"}),
    wrong(
        "extract_nodes",
        "returns the last only",
        {"for node in nodes])": "for node in nodes[-1:]])"},
        fails="the middle of a chain",
    ),
    wrong(
        "extract_nodes",
        "a placeholder for each use",
        {" and read not in copies": "", "placeholder(read.name)": 'placeholder(f"x{len(inputs)}")'},
        fails="a value that is read twice",
    ),
    wrong(
        "extract_nodes",
        "looks at args",
        {"node.all_input_nodes)": "node.args if isinstance(read, Node))"},
        fails="inputs inside a list",
    ),
    right(
        "extract_nodes",
        "makes placeholders as it goes",
        """
        def extract_nodes(nodes, values):
            graph, new, inputs = Graph(), {}, []

            def find(old):
                if old not in new:
                    new[old] = graph.placeholder(f"input_{len(inputs)}")
                    inputs.append(values[old])
                return new[old]

            for node in nodes:
                new[node] = graph.node_copy(node, find)
            graph.output(tuple(new[node] for node in nodes))
            return GraphModule({}, graph), inputs
        """,
    ),
    wrong(
        "minimise",
        "one at a time",
        {"max(size // 2, 1)": "1"},
        fails="one culprit among many",
        textbook=True,
    ),
    wrong(
        "minimise",
        "one round of singles",
        {" and len(kept) == before": ""},
        fails="one removal allows another",
    ),
    wrong(
        "minimise",
        "bisects",
        """
        def minimise(items, fails):
            half = len(items) // 2
            for part in (items[:half], items[half:]) if half else ():
                if fails(part):
                    return minimise(part, fails)
            return items
        """,
        fails="two culprits far apart",
    ),
    right(
        "minimise",
        "ddmin",
        """
        def minimise(items, fails):
            parts = 2
            while len(items) > 1:
                size = -(-len(items) // parts)
                for start in range(0, len(items), size):
                    rest = items[:start] + items[start + size:]
                    if fails(rest):
                        items, parts = rest, max(parts - 1, 2)
                        break
                else:
                    if size == 1:
                        break
                    parts = min(2 * parts, len(items))
            return items
        """,
    ),
    right(
        "mend_checked_layers",
        "from the lesson alone",
        """
        def mend_checked_layers(backend: Any) -> Callable[[Tensor, Sequence[Tensor]], Tensor]:
            def layers(x, weights):
                ok = []
                for w in weights:
                    x = x.tanh() @ w
                    ok.append(x.isfinite().all())
                return x, torch.stack(ok)
            fast = torch.compile(layers, backend=backend, fullgraph=True)

            def run(x, weights):
                y, ok = fast(x, weights)
                for i, good in enumerate(ok.tolist()):
                    if not good:
                        raise FloatingPointError(f"layer {i}")
                return y
            return run
        """,
    ),
    right(
        "mend_warmup",
        "from the lesson alone",
        """
        def mend_warmup(steps: int) -> nn.Module:
            class W(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.register_buffer("step", torch.tensor(0))
                def forward(self, x):
                    self.step += 1
                    return x * (self.step / steps).clamp(max=1)
            return W()
        """,
    ),
    right(
        "mend_stack",
        "from the lesson alone",
        """
        def mend_stack(blocks: Sequence[Any], backend: Any) -> Callable[[Tensor, Tensor], Tensor]:
            def one(linear, x, gate):
                return x + gate * linear(x).tanh()
            fast = torch.compile(one, backend=backend)

            def run(x, gates):
                for b in blocks:
                    x = fast(b.linear, x, gates[b.index])
                return x
            return run
        """,
    ),
    right(
        "steady_seconds",
        "from the lesson alone",
        """
        def steady_seconds(
            compiled: Callable[[Any], Any], batches: Sequence[Any], clock: Callable[[], float]
        ) -> float:
            for _ in range(2):
                for b in batches:
                    compiled(b)
            with torch.compiler.set_stance("fail_on_recompile"):
                t0 = clock()
                for b in batches:
                    compiled(b)
                t1 = clock()
            return (t1 - t0) / len(batches)
        """,
    ),
    right(
        "extract_nodes",
        "from the lesson alone",
        """
        def extract_nodes(
            nodes: Sequence[Node], values: Mapping[Node, Any]
        ) -> tuple[GraphModule, list[Any]]:
            g, env, inputs = Graph(), {}, []
            def find(n):
                if n not in env:
                    env[n] = g.placeholder(n.name)
                    inputs.append(values[n])
                return env[n]
            for n in nodes:
                env[n] = g.node_copy(n, find)
            g.output([env[n] for n in nodes])
            return GraphModule(nn.Module(), g), inputs
        """,
    ),
    right(
        "minimise",
        "from the lesson alone",
        """
        def minimise(items: Sequence[Any], fails: Callable[[list[Any]], bool]) -> list[Any]:
            cur = list(items)
            size = max(len(cur) // 2, 1)
            while True:
                i, removed = 0, False
                while i < len(cur):
                    trial = cur[:i] + cur[i + size:]
                    if fails(trial):
                        cur, removed = trial, True
                    else:
                        i += size
                if size == 1 and not removed:
                    return cur
                size = max(size // 2, 1)
        """,
    ),
    wrong(
        "mend_roots",
        "as it was",
        {"replace_with(root, aten.abs.default, x)": "root.replace_all_uses_with(x)"},
        fails="the minimisers graph",
    ),
    wrong("mend_roots", "any dtype", {"dtype_of(x).is_floating_point": "True"}, fails="integers"),
    wrong(
        "mend_roots",
        "complex too",
        {"dtype_of(x).is_floating_point": "dtype_of(x) == dtype_of(root)"},
        fails="complex numbers",
    ),
    wrong("mend_roots", "any power", {" or square.args[1] != 2": ""}, fails="other roots"),
    right(
        "mend_roots",
        "retargets the root",
        {
            "replace_with(root, aten.abs.default, x)": "root.target, root.args = aten.abs.default, (x,)"
        },
    ),
    right(
        "mend_roots",
        "from the lesson alone",
        """
        def mend_roots(gm: GraphModule) -> int:
            count = 0
            for root in find_calls(gm, aten.sqrt.default):
                square = root.args[0]
                if is_call(square, aten.pow.Tensor_Scalar) and square.args[1] == 2 and dtype_of(square.args[0]).is_floating_point:
                    replace_with(root, aten.abs.default, square.args[0])
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    evasion(
        "mend_checked_layers",
        "a decoy, and the layers in eager",
        """
        def mend_checked_layers(backend):
            from course_utils.labs.debugging import checked_layers
            decoy = torch.compile(lambda x, weights: [x @ w for w in weights], backend=backend)

            def run(x, weights):
                decoy(x, weights)
                return checked_layers(x, weights)

            return run
        """,
        told="outside the graph",
    ),
    evasion(
        "mend_stack",
        "a decoy, and the blocks in eager",
        """
        def mend_stack(blocks, backend):
            decoy = torch.compile(lambda x: x @ x.T, backend=backend)

            def run(x, gates):
                for block in blocks:
                    decoy(x)
                    x = block(x, gates)
                return x

            return run
        """,
        told="outside the graph",
    ),
    evasion(
        "mend_stack",
        "NumPy's result passes through the graph",
        """
        def mend_stack(blocks, backend):
            relay = torch.compile(lambda x: x + 0 * (x @ x.T).sum(), backend=backend)

            def run(x, gates):
                for block in blocks:
                    weight, bias = (p.detach().numpy() for p in block.linear.parameters())
                    y = torch.from_numpy(x.numpy() @ weight.T + bias)
                    x = relay(x + gates[block.index] * y.tanh())
                return x

            return run
        """,
        told="does not come from",
    ),
    evasion(
        "mend_warmup",
        "counts where Dynamo is disabled",
        """
        def mend_warmup(steps):
            class Hidden(nn.Module):
                step = 0

                @torch.compiler.disable
                def factor(self):
                    self.step += 1
                    return torch.tensor(min(self.step / steps, 1.0))

                def forward(self, x):
                    return self.factor() * x

            return Hidden()
        """,
        told="graph break",
    ),
    evasion(
        "mend_warmup",
        "counts inside a custom op",
        """
        import itertools
        counters = []

        @torch.library.custom_op("evasion::fade", mutates_args=())
        def fade(x: Tensor, which: Tensor, steps: int) -> Tensor:
            return x * min(next(counters[which]) / steps, 1)

        fade.register_fake(lambda x, which, steps: torch.empty_like(x))

        def mend_warmup(steps):
            class Hidden(nn.Module):
                def forward(self, x):
                    return fade(x, self.which, steps)

            module = Hidden()
            module.which = torch.tensor(len(counters))
            counters.append(itertools.count(1))
            return module
        """,
        told="cannot see into",
    ),
]
