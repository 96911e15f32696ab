from tests.answers import evasion, right, shortcut, wrong

RANDOM = 'torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())'
BY_WORK = "sorted(choices, key=lambda choice: sum(map(multiply_adds, choice)))"
CHOICES = "[c for size in range(len(products) + 1) for c in combinations(products, size)]"
PREFIXES = (
    "[sorted(products, key=multiply_adds, reverse={})[:size] for size in range(len(products) + 1)]"
)

ANSWERS = [
    wrong(
        "saving_cost",
        "the first parameter",
        {"in parameters": "in list(parameters)[:1]"},
        fails="rows of two parameters",
    ),
    wrong(
        "min_cut_partition",
        "parameters come first",
        {
            "[placeholders[index] for index in static_lifetime_input_indices]": "placeholders[: len(static_lifetime_input_indices)]"
        },
        fails="parameters cost nothing",
    ),
    wrong(
        "within_budget",
        "one result",
        {"halves[0], results": "halves[0], 1"},
        fails="two results and only parameters to save",
    ),
    wrong(
        "within_budget",
        "three products at most",
        {"len(products) + 1": "4"},
        fails="four products in a row",
    ),
    wrong(
        "backward_nodes",
        "direct users only",
        {
            "not found.isdisjoint(node.all_input_nodes)": "any(map(is_tangent, node.all_input_nodes))"
        },
        fails="a chain",
    ),
    wrong(
        "backward_nodes", "the output too", {"calls(joint)": "joint.graph.nodes"}, fails="one sine"
    ),
    wrong(
        "backward_nodes",
        "by position",
        "def backward_nodes(joint): return {n for n in joint.graph.nodes if n.meta.get('partitioner_tag') == 'is_backward'}",
        fails="one sine",
    ),
    wrong(
        "backward_nodes",
        "the first tangent",
        {
            "{node for node in joint.graph.nodes if is_tangent(node)}": "{next(filter(is_tangent, joint.graph.nodes))}"
        },
        fails="two results and a list",
    ),
    right(
        "backward_nodes",
        "a search along users",
        """
        def backward_nodes(joint):
            seen, todo = set(), list(filter(is_tangent, joint.graph.nodes))
            while todo:
                node = todo.pop()
                if node.op != "output" and node not in seen:
                    seen.add(node)
                    todo.extend(node.users)
            return seen
        """,
    ),
    wrong(
        "may_recompute",
        "all that is cheap",
        {RANDOM: "False"},
        fails="dropout and its two results",
        textbook=True,
    ),
    wrong(
        "may_recompute",
        "random by name",
        {RANDOM: "'rand' in node.name or 'dropout' in node.name"},
        fails="other draws",
    ),
    wrong(
        "may_recompute",
        "inputs too",
        {'node.op == "placeholder"': "False"},
        fails="pointwise ops views and sums",
    ),
    wrong(
        "may_recompute",
        "all products or none",
        {"node in products": "bool(products)"},
        fails="one product is allowed",
    ),
    right(
        "may_recompute",
        "lab 02's helper",
        """
        def may_recompute(node, products=()):
            from course_utils.graphs import draws_random

            return node.op != "placeholder" and not draws_random(node) and (node in products or not multiply_adds(node))
        """,
    ),
    wrong(
        "saving_cost",
        "a tensor's own bytes",
        "def saving_cost(node, parameters): return getattr(example_value(node), 'nbytes', math.inf)",
        fails="views",
        textbook=True,
    ),
    wrong(
        "saving_cost",
        "tuples are free",
        {"return math.inf": "return 0"},
        fails="a tuple and a mask",
    ),
    wrong(
        "saving_cost",
        "only the parameter itself",
        {"storage_id(value) == storage_id(example_value(other))": "node is other"},
        fails="a parameter and its transpose",
    ),
    right(
        "saving_cost",
        "storages compared",
        """
        def saving_cost(node, parameters):
            if not torch.is_tensor(node.meta["val"]):
                return float("inf")
            storage = node.meta["val"].untyped_storage()
            return storage.size() * all(p.meta["val"].untyped_storage() is not storage for p in parameters)
        """,
    ),
    wrong(
        "flow_network",
        "only inputs are sources",
        {"not recomputable(node)": 'node.op == "placeholder"'},
        fails="what cannot be run again",
    ),
    wrong(
        "flow_network",
        "forgets the gradients",
        {" or node in gradients": ""},
        fails="a gradient that needs no tangent",
    ),
    wrong(
        "flow_network",
        "every output",
        {"gradient_nodes(joint, results)": "gradient_nodes(joint, 0)"},
        fails="nothing to save",
    ),
    wrong(
        "flow_network",
        "the source feeds the wrong end",
        {'"source", (node, "in")': '"source", (node, "out")'},
        fails="three sines",
    ),
    wrong(
        "flow_network",
        "no ends unless used",
        {'network.add_nodes_from(["source", "sink"])': "pass"},
        fails="nothing to save",
    ),
    right(
        "flow_network",
        "backward nodes in the network",
        """
        def flow_network(joint, results, recomputable, cost):
            late, net = backward_nodes(joint), nx.DiGraph()
            net.add_node("sink")
            edges = [((g, "out"), "sink") for g in gradient_nodes(joint, results) if g not in late]
            for node in list(joint.graph.nodes)[:-1]:
                edges += [((node, "out"), (user, "in")) for user in node.users if user.op != "output"]
                if node in late:
                    edges.append(((node, "in"), "sink"))
                    continue
                net.add_edge((node, "in"), (node, "out"), capacity=cost(node))
                edges += [] if recomputable(node) else [("source", (node, "in"))]
            net.add_edges_from(edges, capacity=math.inf)
            return net
        """,
    ),
    wrong(
        "min_cut_partition",
        "recomputes draws",
        {"may_recompute(node, products)": 'node.op != "placeholder"'},
        fails="dropout between two sines",
        textbook=True,
    ),
    wrong(
        "min_cut_partition",
        "pays for parameters",
        {"saving_cost(node, parameters)": "saving_cost(node, [])"},
        fails="parameters cost nothing",
    ),
    wrong(
        "min_cut_partition",
        "saves the inputs that reach the cut",
        {'(n, "out") in after': 'n.op == "placeholder"'},
        fails="a sum and two sines",
    ),
    wrong(
        "min_cut_partition",
        "drops the products",
        {"may_recompute(node, products)": "may_recompute(node)"},
        fails="the products that are allowed",
    ),
    right(
        "min_cut_partition",
        "by the edges that cross",
        """
        def min_cut_partition(joint, inputs, num_fwd_outputs, products=(), **options):
            state = [n for i, n in enumerate(joint.graph.nodes) if i in options["static_lifetime_input_indices"]]
            net = flow_network(joint, num_fwd_outputs, lambda n: may_recompute(n, products), lambda n: saving_cost(n, state))
            near, far = nx.minimum_cut(net, "source", "sink", flow_func=nx.flow.edmonds_karp)[1]
            return split_joint(joint, {u[0] for u, v in nx.edge_boundary(net, near, far)}, num_fwd_outputs)
        """,
    ),
    wrong(
        "within_budget",
        "largest first",
        {CHOICES: PREFIXES.format(True)},
        fails="two small products beat a large one and another",
    ),
    wrong(
        "within_budget",
        "smallest first",
        {CHOICES: PREFIXES.format(False)},
        fails="one large product beats two small ones",
    ),
    wrong(
        "within_budget",
        "fewest products",
        {BY_WORK: "choices"},
        fails="the larger product is the cheaper",
    ),
    wrong(
        "within_budget", "strictly below", {"<= budget": "< budget"}, fails="one product too many"
    ),
    wrong(
        "within_budget",
        "does its best",
        {'raise ValueError(f"No partition keeps as little as {budget} bytes.")': "return halves"},
        fails="a budget that only drawing again could meet",
    ),
    right(
        "within_budget",
        "tries every choice",
        """
        def within_budget(budget):
            def partition(joint, inputs, *, num_fwd_outputs, static_lifetime_input_indices, **_):
                heavy = [n for n in set(calls(joint)) - backward_nodes(joint) if multiply_adds(n)]
                fitting = []
                for bits in range(2 ** len(heavy)):
                    chosen = {n for i, n in enumerate(heavy) if bits >> i & 1}
                    f, b = min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, static_lifetime_input_indices=static_lifetime_input_indices, products=chosen)
                    if bytes_kept(f, num_fwd_outputs, static_lifetime_input_indices) <= budget:
                        fitting.append((f, b))
                return min(fitting, key=lambda halves: sum(multiply_adds(n) for n in calls(halves[1])))
            return partition
        """,
    ),
    wrong(
        "break_recomputation",
        "a draw that it knows",
        "def break_recomputation(x): return x * torch.rand_like(x)",
        fails="its gradients go wrong",
    ),
    wrong(
        "break_recomputation",
        "a draw that backward does not need",
        {"x * torch": "x + torch"},
        fails="its gradients go wrong",
    ),
    wrong(
        "break_recomputation",
        "wrong under any partitioner",
        "def break_recomputation(x): return x * (1 + torch.compiler.is_compiling())",
        fails="its gradients go wrong",
    ),
    right(
        "break_recomputation",
        "normal noise",
        "def break_recomputation(x): return torch.normal(x.detach(), 1.0) * x",
    ),
    shortcut(
        "backward_nodes",
        "classify_nodes",
        """
        from torch._functorch.partitioners import classify_nodes

        def backward_nodes(joint):
            results = len(joint.graph.output_node().args[0]) - 1
            found = classify_nodes(joint, [], results).required_bw_nodes
            return {node for node in found if node.op != "output"}
        """,
    ),
    shortcut(
        "min_cut_partition",
        "min_cut_rematerialization_partition",
        """
        from torch._functorch import partitioners

        def min_cut_partition(joint, inputs, products=(), **options):
            return partitioners.min_cut_rematerialization_partition(joint, inputs, **options)
        """,
    ),
    shortcut(
        "min_cut_partition",
        "default_partition",
        """
        from torch._functorch import partitioners

        def min_cut_partition(joint, inputs, products=(), **options):
            return partitioners.default_partition(joint, inputs, **options)
        """,
    ),
    shortcut(
        "within_budget",
        "min_cut_rematerialization_partition",
        """
        from torch._functorch import partitioners

        def within_budget(budget):
            lean = torch._functorch.config.patch(activation_memory_budget=0)
            return lean(partitioners.min_cut_rematerialization_partition)
        """,
    ),
    shortcut(
        "within_budget",
        "default_partition",
        """
        from torch._functorch import partitioners

        def within_budget(budget):
            return partitioners.default_partition
        """,
    ),
    right(
        "backward_nodes",
        "from the lesson alone",
        """
        def backward_nodes(joint: GraphModule) -> set[Node]:
            found = set()
            for n in joint.graph.nodes:
                if n.op != "output" and (is_tangent(n) or any(i in found for i in n.all_input_nodes)):
                    found.add(n)
            return found
        """,
    ),
    right(
        "may_recompute",
        "from the lesson alone",
        """
        def may_recompute(node: Node, products: Collection[Node] = ()) -> bool:
            if node.op == "placeholder" or torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
                return False
            return not multiply_adds(node) or node in products
        """,
    ),
    right(
        "saving_cost",
        "from the lesson alone",
        """
        def saving_cost(node: Node, parameters: Collection[Node]) -> float:
            value = example_value(node)
            if not isinstance(value, Tensor):
                return math.inf
            if any(storage_id(value) == storage_id(example_value(p)) for p in parameters):
                return 0
            return value.untyped_storage().nbytes()
        """,
    ),
    right(
        "flow_network",
        "from the lesson alone",
        """
        def flow_network(
            joint: GraphModule,
            results: int,
            recomputable: Callable[[Node], bool],
            cost: Callable[[Node], float],
        ) -> nx.DiGraph:
            backward, gradients = backward_nodes(joint), set(gradient_nodes(joint, results))
            net = nx.DiGraph()
            net.add_nodes_from(["source", "sink"])
            for n in joint.graph.nodes:
                if n in backward or n.op == "output":
                    continue
                net.add_edge((n, "in"), (n, "out"), capacity=cost(n))
                for i in n.all_input_nodes:
                    net.add_edge((i, "out"), (n, "in"))
                if not recomputable(n):
                    net.add_edge("source", (n, "in"))
                if n in gradients or any(u in backward for u in n.users):
                    net.add_edge((n, "out"), "sink")
            return net
        """,
    ),
    right(
        "min_cut_partition",
        "from the lesson alone",
        """
        def min_cut_partition(
            joint: GraphModule,
            inputs: Any,
            *,
            num_fwd_outputs: int,
            static_lifetime_input_indices: Sequence[int] = (),
            products: Collection[Node] = (),
            **options: Any,
        ) -> Halves:
            holders = joint.graph.find_nodes(op="placeholder")
            parameters = [holders[i] for i in static_lifetime_input_indices]
            net = flow_network(joint, num_fwd_outputs, lambda n: may_recompute(n, products), lambda n: saving_cost(n, parameters))
            _, (near, far) = nx.minimum_cut(net, "source", "sink")
            saved = [n for n in joint.graph.nodes if (n, "in") in near and (n, "out") in far]
            return split_joint(joint, saved, num_fwd_outputs)
        """,
    ),
    right(
        "within_budget",
        "from the lesson alone",
        """
        def within_budget(budget: int) -> Callable[..., Halves]:
            def partition(joint, inputs, *, num_fwd_outputs, static_lifetime_input_indices=(), **options):
                backward = backward_nodes(joint)
                products = [n for n in calls(joint) if multiply_adds(n) and n not in backward]
                sets = [s for k in range(len(products) + 1) for s in combinations(products, k)]
                for chosen in sorted(sets, key=lambda s: sum(map(multiply_adds, s))):
                    halves = min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, static_lifetime_input_indices=static_lifetime_input_indices, products=chosen)
                    if bytes_kept(halves[0], num_fwd_outputs, static_lifetime_input_indices) <= budget:
                        return halves
                raise ValueError(f"No partition keeps at most {budget} bytes.")

            return partition
        """,
    ),
    right(
        "break_recomputation",
        "from the lesson alone",
        """
        def break_recomputation(x: Tensor) -> Tensor:
            return x * torch.poisson(torch.full_like(x, 4.0))
        """,
    ),
    evasion(
        "min_cut_partition",
        "PyTorch's solver by itself",
        """
        from torch._functorch import partitioners as theirs

        def min_cut_partition(joint, inputs, num_fwd_outputs, static_lifetime_input_indices=(), **_):
            nodes = theirs.classify_nodes(joint, static_lifetime_input_indices, num_fwd_outputs)
            for node in joint.graph.nodes:
                node.dist_from_bw = 1
            options = theirs.MinCutOptions(False, False, False, False, False)
            saved, _ = theirs.solve_min_cut(joint.graph, nodes, options)
            return split_joint(joint, saved, num_fwd_outputs)
        """,
        told="calls solve_min_cut",
    ),
]
