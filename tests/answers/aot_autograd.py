from tests.answers import evasion, right, wrong

BACKWARD = "self.backwards.append(gm)\n        return make_boxed_func(gm.forward)"
STORAGE = "int(value.untyped_storage().nbytes())"

ANSWERS = [
    wrong(
        "AotRecorder",
        "not boxed",
        {BACKWARD: "self.backwards.append(gm)\n        return gm.forward"},
        fails="both functions are boxed",
    ),
    wrong(
        "AotRecorder",
        "one list",
        {"self.backwards.append": "self.forwards.append"},
        fails="a forward and a backward graph",
    ),
    wrong(
        "AotRecorder",
        "the last graph only",
        {"self.forwards.append(gm)": "self.forwards = [gm]"},
        fails="a graph break",
    ),
    wrong(
        "graph_statistics",
        "goes by the underscore",
        {"op._schema.is_mutable": "op._schema.name.endswith('_')"},
        fails="two kinds of write",
    ),
    wrong(
        "graph_statistics",
        "getitem is foreign",
        {" + targets.count(operator.getitem)": ""},
        fails="an op with two results",
    ),
    wrong(
        "graph_statistics",
        "any overload is ATen",
        {'op.namespace == "aten"': "True"},
        fails="an op of another namespace",
    ),
    wrong(
        "graph_statistics",
        "takes the promises on trust",
        'def graph_statistics(gm): return {"calls": len(calls(gm)), "in_place": 0, "all_aten": True}',
        fails="a graph from dynamo",
        textbook=True,
    ),
    wrong(
        "step_statistics",
        "one graph, no care for state",
        {
            "with torch.random.fork_rng(devices=[]):": "if True:",
            "copy.deepcopy(model)": "model",
            "recorder.forwards]": "recorder.forwards[:1]]",
            ", materialize_grads=True": "",
        },
        fails="the model is left as it was",
        textbook=True,
    ),
    wrong(
        "step_statistics",
        "two random states",
        {"with torch.random.fork_rng(devices=[]):": "if True:"},
        fails="dropout",
    ),
    wrong(
        "step_statistics",
        "the last graph only",
        {"recorder.backwards]": "recorder.backwards[-1:]]"},
        fails="two graphs",
    ),
    wrong(
        "step_statistics",
        "every parameter is used",
        {", materialize_grads=True": ""},
        fails="an unused parameter",
    ),
    wrong(
        "step_statistics",
        "any gradient will do",
        {"all(map(": "any(map("},
        fails="only the gradients differ",
    ),
    wrong(
        "list_saved",
        "adds up the saved values",
        {
            " and storage_id(value) not in seen": "",
            STORAGE: "int(value.numel() * value.element_size())",
            "for part in parts": "for part in parts[:1]",
            "storage_id(value) in state": "False",
        },
        fails="one storage saved twice",
        textbook=True,
    ),
    wrong(
        "list_saved",
        "the tensor's own bytes",
        {STORAGE: "int(value.numel() * value.element_size())"},
        fails="a slice keeps its whole storage",
    ),
    wrong(
        "list_saved",
        "placeholders are parameters",
        {"storage_id(value) in state": 'node.op == "placeholder"'},
        fails="a transposed weight",
    ),
    wrong(
        "list_saved",
        "sizes are tensors",
        {"isinstance(value, Tensor) and ": ""},
        fails="a saved size",
    ),
    wrong(
        "list_saved",
        "the first graph only",
        {"for part in parts": "for part in parts[:1]"},
        fails="two graphs that both save",
    ),
    wrong("list_saved", "one result", {"part.results :": "1:"}, fails="several results"),
    wrong("list_saved", "symbolic bytes", {STORAGE: STORAGE[3:]}, fails="a saved size"),
    wrong(
        "step_statistics", "nothing is frozen", {" if p.requires_grad": ""}, fails="a frozen layer"
    ),
    wrong(
        "predict_saved",
        "every input",
        "def predict_saved(chain): return set(range(len(chain)))",
        fails="sine and cosine",
        textbook=True,
    ),
    wrong(
        "predict_saved",
        "relu saves its input",
        {', "relu"}': "}", '"abs",': '"abs", "relu",'},
        fails="kinks",
    ),
    wrong("predict_saved", "off by one", {"{i + 1 for": "{i for"}, fails="squashing functions"),
    wrong(
        "predict_saved",
        "runs autograd",
        "from course_utils.checks.aot_autograd import observed_saved as predict_saved",
        fails="powers",
    ),
    right(
        "AotRecorder",
        "boxed by hand",
        """
        def boxed(gm, graphs):
            graphs.append(gm)

            def run(inputs):
                return torch.fx.Interpreter(gm).boxed_run(inputs)

            run._boxed_call = True
            return run

        class AotRecorder:
            def __init__(self):
                self.forwards, self.backwards = [], []
                self.compile_forward = lambda gm, _: boxed(gm, self.forwards)
                self.compile_backward = lambda gm, _: boxed(gm, self.backwards)
        """,
    ),
    right(
        "graph_statistics",
        "by schema text",
        """
        def graph_statistics(gm):
            found = dict(calls=0, in_place=0, all_aten=True)
            for node in gm.graph.nodes:
                if "call" in node.op:
                    schema = str(getattr(node.target, "_schema", ""))
                    found["calls"] += 1
                    found["in_place"] += "!" in schema
                    found["all_aten"] &= schema.startswith("aten::") or node.target is operator.getitem
            return found
        """,
    ),
    right(
        "step_statistics",
        "seeds, and backward on copies",
        """
        def step_statistics(model, x):
            r = AotRecorder()
            a, b = copy.deepcopy(model), copy.deepcopy(model)
            backend = aot_autograd(fw_compiler=r.compile_forward, bw_compiler=r.compile_backward)
            seen = []
            for run, twin in ((a, a), (torch.compile(b, backend=backend), b)):
                torch.manual_seed(3)
                out = run(x)
                out.sum().backward()
                seen.append([out] + [p.grad for p in twin.parameters() if p.grad is not None])
            same = [torch.allclose(s, t, 1e-3, 1e-3) for s, t in zip(*seen)]
            return dict(
                forward=list(map(graph_statistics, r.forwards)),
                backward=list(map(graph_statistics, r.backwards)),
                outputs_match=same[0],
                gradients_match=all(same[1:]),
            )
        """,
    ),
    right(
        "list_saved",
        "from the backward graph's inputs",
        """
        def list_saved(parts):
            found = {}
            for index, part in enumerate(parts):
                nodes = {node.name: node for node in part.forward.graph.nodes}
                owned = [list(nodes.values())[i].meta["val"].untyped_storage() for i in part.state]
                for name in (n.name for n in part.backward.graph.find_nodes(op="placeholder")):
                    if name in nodes and torch.is_tensor(value := nodes[name].meta["val"]):
                        storage = value.untyped_storage()
                        kind = "parameter" if any(storage is s for s in owned) else "activation"
                        found[index, storage_id(value)] = name, int(storage.nbytes()), kind
            return list(found.values())
        """,
    ),
    right(
        "predict_saved",
        "an offset for each op",
        """
        def predict_saved(chain):
            result = "exp sigmoid tanh sqrt relu".split()
            return frozenset(i + (op in result) for i, op in enumerate(chain) if op != "neg")
        """,
    ),
    evasion(
        "predict_saved",
        "runs autograd on an empty tensor",
        """
        def predict_saved(chain):
            nodes = [getattr(torch, op)(torch.zeros(0, requires_grad=True)).grad_fn for op in chain]
            kinds = enumerate(["_saved_self", "_saved_result"])
            return {i + k for k, name in kinds for i, n in enumerate(nodes) if hasattr(n, name)}
        """,
        told="made a tensor",
    ),
]
