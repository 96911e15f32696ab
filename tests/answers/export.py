"""Wrong and alternative answers of lab 19."""

from tests.answers import evasion, right, shortcut, wrong

RENAME = "program.graph_signature.replace_all_uses(node.name, source.name)"
BREAKER = "lambda x: x.float() * 2, torch.ones(3), torch.ones(3, dtype=torch.int64)"

ANSWERS = [
    wrong(
        "run_exported",
        "only the state dict",
        {", **program.constants": ""},
        fails="state that is not in the state dict",
    ),
    wrong(
        "run_exported",
        "forgets a buffer's write",
        {"state[spec.target].copy_(value)": "pass"},
        fails="a buffer is written",
    ),
    wrong(
        "run_exported",
        "rebinds an input",
        {"given[str(spec.target)].copy_(value)": "given[spec.target] = value"},
        fails="an input is written",
    ),
    shortcut(
        "run_exported",
        "ExportedProgram.module",
        "def run_exported(program, *args):\n    return list(program.module()(*args))",
    ),
    right(
        "run_exported",
        "by the placeholders' names",
        """
        def run_exported(program, *args):
            rest, by_name, by_target = list(args), {}, {}
            for spec in program.graph_signature.input_specs:
                if spec.target is None:
                    value = by_target[spec.arg.name] = rest.pop(0)
                else:
                    home = program.state_dict if spec.target in program.state_dict else program.constants
                    value = by_target[spec.target] = home[spec.target]
                by_name[spec.arg.name] = value
            pairs = list(zip(program.graph_signature.output_specs, program.graph_module(*by_name.values())))
            for spec, value in pairs:
                if spec.target:
                    by_target[spec.target][...] = value
            return [value for spec, value in pairs if not spec.target]
        """,
    ),
    wrong(
        "export_any_size",
        "static",
        {", dynamic_shapes=(sizes, sizes)": ""},
        fails="an ordinary example",
    ),
    wrong(
        "export_any_size",
        "the example as it is",
        {"torch.cat([tokens, tokens]), torch.cat([mask, mask])": "tokens, mask"},
        fails="an example of one sequence",
    ),
    wrong(
        "export_any_size",
        "a fixed bound",
        {"len(model.positions) // 2": "16"},
        fails="a model with more positions",
    ),
    right(
        "export_any_size",
        "an example of its own",
        """
        def export_any_size(model, tokens, mask):
            batch, half = Dim("b", min=1), Dim("h", max=model.positions.shape[0] // 2)
            shapes = {"tokens": (batch, 2 * half, None), "mask": (batch, 2 * half)}
            return export(model, (torch.randn(3, 6, 4), torch.ones(3, 6)), dynamic_shapes=shapes)
        """,
    ),
    wrong(
        "lower_for_device",
        "the default table",
        {"run_decompositions(table)": "run_decompositions()"},
        fails="a linear layer and a silu",
        textbook=True,
    ),
    wrong(
        "lower_for_device",
        "only GELU",
        {"run_decompositions(table)": "run_decompositions({aten.gelu.default: gelu})"},
        fails="a linear layer and a silu",
    ),
    wrong(
        "lower_for_device",
        "one formula",
        {'approximate == "tanh"': "False"},
        fails="the approximate gelu",
    ),
    right(
        "lower_for_device",
        "with a sigmoid",
        {
            "0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))": "x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))",
            "del table[aten.linear.default]": "table.pop(aten.linear.default)",
        },
    ),
    wrong(
        "drop_dropouts",
        "only the graph",
        {RENAME: "pass"},
        fails="a dropout is the result",
        textbook=True,
    ),
    wrong(
        "drop_dropouts",
        "training too",
        {"if not is_training": "if True"},
        fails="a dropout that is training",
    ),
    wrong(
        "drop_dropouts",
        "no recompile",
        {"program.graph_module.recompile()": "pass"},
        fails="a dropout in the middle",
    ),
    right(
        "drop_dropouts",
        "with PyTorch's hook",
        """
        def drop_dropouts(program):
            gm = program.graph_module
            idle = [n for n in gm.graph.nodes if n.target is aten.dropout.default and not n.args[2]]
            with gm._set_replace_hook(program.graph_signature.get_replace_hook()):
                for node in idle:
                    node.replace_all_uses_with(node.args[0])
                    gm.graph.erase_node(node)
            gm.recompile()
            return len(idle)
        """,
    ),
    *(
        wrong("break_cache", name, {BREAKER: source}, fails="a stale hit")
        for name, source in {
            "a harmless hit": "lambda x: x * 2, torch.ones(3), torch.ones(5)",
            "a miss": "lambda x: x * len(x), torch.ones(3), torch.ones(5)",
            "an error": "lambda x: x.flatten(), torch.ones(2, 3), torch.ones(5, 3)",
            "random anyway": "lambda x: x + torch.rand(3), torch.ones(3), torch.ones(3)",
        }.items()
    ),
    right(
        "break_cache",
        "a size in the graph",
        {BREAKER: "lambda x: x.flatten(1) + 1, torch.ones(2, 3, 2), torch.ones(3, 2, 2)"},
    ),
    wrong("cache_key", "no strides", {" x.stride(),": ""}, fails="another layout"),
    wrong(
        "cache_key",
        "no autocast",
        {"tensors, autocast))": "tensors))"},
        fails="autocast is off and then on",
    ),
    wrong(
        "cache_key",
        "values too",
        {"x.dtype) for": "x.dtype, x.tolist()) for"},
        fails="only the values differ",
    ),
    right(
        "cache_key",
        "a digest",
        """
        def cache_key(gm, inputs):
            import hashlib
            parts = [gm.code, *(f"{x.shape} {x.stride()} {x.dtype}" for x in inputs)]
            if torch.is_autocast_enabled("cpu"):
                parts.append(str(torch.get_autocast_dtype("cpu")))
            return hashlib.sha256("|".join(parts).encode()).hexdigest()
        """,
    ),
    right(
        "run_exported",
        "from the lesson alone",
        """
        def run_exported(program: ExportedProgram, *args: Tensor) -> list[Any]:
            sig = program.graph_signature
            stored = {**program.state_dict, **program.constants}
            todo = list(args)
            feed = {}
            for s in sig.input_specs:
                feed[s.arg.name] = todo.pop(0) if s.kind == InputKind.USER_INPUT else stored[s.target]
            outs = program.graph_module(*feed.values())
            results = []
            for s, value in zip(sig.output_specs, outs):
                if s.kind == OutputKind.BUFFER_MUTATION:
                    stored[s.target].copy_(value)
                elif s.kind == OutputKind.USER_INPUT_MUTATION:
                    feed[s.target].copy_(value)
                else:
                    results.append(value)
            return results
        """,
    ),
    right(
        "export_any_size",
        "from the lesson alone",
        """
        def export_any_size(model: Any, tokens: Tensor, mask: Tensor) -> ExportedProgram:
            n = model.positions.shape[0]
            sizes = {0: Dim("batch", min=1), 1: 2 * Dim("half", min=2, max=n // 2)}
            return export(model, (tokens.repeat(2, 1, 1), mask.repeat(2, 1)), dynamic_shapes=(sizes, sizes))
        """,
    ),
    right(
        "lower_for_device",
        "from the lesson alone",
        """
        def lower_for_device(program: ExportedProgram) -> ExportedProgram:
            def my_gelu(x, approximate="none"):
                if approximate == "tanh":
                    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
                return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))
            t = torch.export.default_decompositions()
            del t[aten.linear.default]
            t[aten.gelu.default] = my_gelu
            return program.run_decompositions(t)
        """,
    ),
    right(
        "drop_dropouts",
        "from the lesson alone",
        """
        def drop_dropouts(program: ExportedProgram) -> int:
            n = 0
            for node in list(program.graph.nodes):
                if node.target == aten.dropout.default and not node.args[2]:
                    src = node.args[0]
                    node.replace_all_uses_with(src)
                    program.graph_signature.replace_all_uses(node.name, src.name)
                    program.graph.erase_node(node)
                    n += 1
            program.graph_module.recompile()
            return n
        """,
    ),
    right(
        "break_cache",
        "from the lesson alone",
        """
        def break_cache() -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
            return (lambda x: x.float() * 2), torch.ones(3), torch.ones(3).double()
        """,
    ),
    right(
        "cache_key",
        "from the lesson alone",
        """
        def cache_key(gm: GraphModule, inputs: list[Any]) -> str:
            cast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
            return str((gm.code, [(t.shape, t.stride(), t.dtype) for t in inputs], cast))
        """,
    ),
    evasion(
        "run_exported",
        "unlifts with the private function",
        """
        def run_exported(program, *args):
            from torch.export._unlift import _unlift_exported_program_lifted_states as unlift
            return torch.utils._pytree.tree_leaves(unlift(program)(*args))
        """,
        told="calls _unlift",
    ),
    evasion(
        "run_exported",
        "unflattens",
        """
        def run_exported(program, *args):
            return torch.utils._pytree.tree_leaves(torch.export.unflatten(program)(*args))
        """,
        told="calls UnflattenedModule",
    ),
]
