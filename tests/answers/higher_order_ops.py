from tests.answers import right, shortcut, wrong

BELOW = "with below_autograd():\n            "
MODES = "(RecordingMode, ReplayingMode)"
RULES = "run_eagerly, run_fake, run_functional, run_traced, run_autograd"

ANSWERS = [
    wrong(
        "run_eagerly",
        "detaches its copies",
        {"result.clone()": "result.detach().clone()"},
        fails="an operand and a view of one",
    ),
    wrong(
        "run_traced",
        "runs the bare subgraph",
        {"track_tensor_tree(op(subgraph, *operands)": "track_tensor_tree(subgraph(*operands)"},
        fails="a subgraph that returns its input",
    ),
    wrong(
        "Deferred",
        "marks one at a time",
        {
            "ctx.mark_non_differentiable(*untracked)": "for t in untracked: ctx.mark_non_differentiable(t)"
        },
        fails="two results need no gradient",
    ),
    wrong(
        "run_autograd",
        "goes by the operands",
        {"if tracked else None": "if learnable else None"},
        fails="no result needs a gradient",
    ),
    wrong(
        "run_eagerly",
        "just runs it",
        "def run_eagerly(op, subgraph, *operands): return subgraph(*operands)",
        fails="an operand and a view of one",
        textbook=True,
    ),
    wrong(
        "run_eagerly",
        "operands only",
        {"taken.add(storage_id(result))": "pass"},
        fails="one result is a view of another",
    ),
    wrong(
        "run_eagerly",
        "by address",
        "def run_eagerly(op, subgraph, *operands): return tuple(r.clone() if any(torch.is_tensor(t) and t.data_ptr() == r.data_ptr() for t in operands) else r for r in subgraph(*operands))",
        fails="an operand and a view of one",
    ),
    wrong(
        "run_eagerly",
        "every operand is a tensor",
        {" if isinstance(value, Tensor)": ""},
        fails="an integer operand and a new tensor",
    ),
    right(
        "run_eagerly",
        "looks back at all before it",
        """
        def run_eagerly(op, subgraph, *operands):
            outs = subgraph(*operands)
            earlier = lambda i: [t.untyped_storage() for t in (*operands, *outs[:i]) if torch.is_tensor(t)]
            return tuple(t.clone() if any(s is t.untyped_storage() for s in earlier(i)) else t for i, t in enumerate(outs))
        """,
    ),
    wrong(
        "run_fake",
        "aliases stay",
        {"run_eagerly(op, subgraph, *operands)": "subgraph(*operands)"},
        fails="an operand and a view of one",
        textbook=True,
    ),
    wrong(
        "run_fake",
        "outside the mode",
        {"with mode:": "if True:"},
        fails="an integer operand and a new tensor",
    ),
    wrong(
        "run_fake",
        "like the first operand",
        "def run_fake(op, mode, subgraph, *operands): return (torch.empty_like(operands[0]),)",
        fails="two new results",
    ),
    right(
        "run_fake",
        "clones all",
        "def run_fake(op, mode, subgraph, *operands):\n    with mode: return tuple(map(torch.clone, subgraph(*operands)))",
    ),
    wrong(
        "run_functional",
        "inlines",
        {"op(subgraph, *plain)": "subgraph(*plain)"},
        fails="a call between other ops",
    ),
    wrong(
        "run_functional",
        "results stay plain",
        {"ctx.wrap_tensors(op(subgraph, *plain))": "op(subgraph, *plain)"},
        fails="a call between other ops",
    ),
    wrong(
        "run_functional",
        "unwraps by hand",
        {
            "ctx.unwrap_tensors(operands)": "[torch._from_functional_tensor(t.elem) if torch.is_tensor(t) else t for t in operands]"
        },
        fails="under torch func",
    ),
    right(
        "run_functional",
        "one by one",
        """
        def run_functional(op, ctx, subgraph, *operands):
            values = [ctx.unwrap_tensors(value) for value in operands]
            with ctx.redispatch_to_next():
                results = op(subgraph, *values)
            return tuple(ctx.wrap_tensors(result) for result in results)
        """,
    ),
    wrong(
        "run_traced",
        "no placements",
        {'proxy.node.meta["placements"] = ': ""},
        fails="one node between other ops",
    ),
    wrong(
        "run_traced",
        "one name for all",
        {'tracer.get_fresh_qualname("subgraph")': '"subgraph"'},
        fails="two subgraphs and one of them twice",
    ),
    wrong(
        "run_traced",
        "results are not tied",
        {
            "track_tensor_tree(op(subgraph, *operands), proxy, constant=None, tracer=tracer)": "op(subgraph, *operands)"
        },
        fails="one node between other ops",
    ),
    wrong(
        "run_traced",
        "sizes become numbers",
        {
            "*map(tracer.unwrap_proxy, operands)": "*(tracer.unwrap_proxy(v) if isinstance(v, Tensor) else int(v) for v in operands)"
        },
        fails="a symbolic size as an operand",
    ),
    right(
        "run_traced",
        "names the subgraph by its id",
        """
        def run_traced(op, mode, subgraph, *operands):
            results = op(subgraph, *operands)
            setattr(mode.tracer.root, f"body_{id(subgraph)}", subgraph)
            node = mode.tracer.create_proxy("call_function", op, (subgraph, *[mode.tracer.unwrap_proxy(v) for v in operands]), {}, name="region")
            node.node.meta.update(placements=subgraph.meta["placements"])
            track_tensor_tree(results, node, constant=None, tracer=mode.tracer)
            return results
        """,
    ),
    wrong(
        "Deferred",
        "all results and operands",
        {
            "grads[index].contiguous() for index in ctx.halves.tracked": "grad for grad in grads",
            "*for_operands": "*gradients",
        },
        fails="the first result needs no gradient",
        textbook=True,
    ),
    wrong(
        "Deferred",
        "tangents as they come",
        {".contiguous() for": " for"},
        fails="a tangent that arrives transposed",
    ),
    wrong(
        "Deferred",
        "every result is tracked",
        {"if i not in halves.tracked": "if False"},
        fails="the first result needs no gradient",
    ),
    wrong(
        "Deferred",
        "gradients in a row",
        {"*for_operands": "*gradients, *[None] * (ctx.operand_count - len(gradients))"},
        fails="operands that get no gradient",
    ),
    wrong(
        "Deferred",
        "keeps tensors on ctx",
        {
            "save_values_for_backward(ctx, [*operands, *activations])": "ctx.kept = [*operands, *activations]",
            "saved_values(ctx)": "ctx.kept",
        },
        fails="autograd knows what is saved",
    ),
    wrong(
        "Deferred",
        "through autograd again",
        {f"{BELOW}gradients": "gradients"},
        fails="one result and one activation",
    ),
    right(
        "Deferred",
        "saves by hand",
        """
        class Deferred(torch.autograd.Function):
            @staticmethod
            def forward(ctx, op, halves, *operands):
                with below_autograd():
                    everything = op(halves.forward, *operands)
                kept = operands + everything[halves.results:]
                ctx.save_for_backward(*[v if torch.is_tensor(v) else None for v in kept])
                ctx.rest = op, halves, [None if torch.is_tensor(v) else v for v in kept]
                ctx.mark_non_differentiable(*[everything[i] for i in set(range(halves.results)) - set(halves.tracked)])
                return everything[:halves.results]

            @staticmethod
            def backward(ctx, *grads):
                op, halves, numbers = ctx.rest
                kept = [n if t is None else t for t, n in zip(ctx.saved_tensors, numbers)]
                with below_autograd():
                    found = list(op(halves.backward, *kept, *[g.contiguous() for i, g in enumerate(grads) if i in halves.tracked]))
                return tuple(found.pop(0) if i - 2 in halves.learnable else None for i in range(len(ctx.needs_input_grad)))
        """,
    ),
    wrong(
        "run_autograd",
        "always inlines",
        {"not inlining_is_deferred()": "True"},
        fails="two calls when deferred",
        textbook=True,
    ),
    wrong(
        "run_autograd",
        "always defers",
        {"not inlining_is_deferred()": "False"},
        fails="inlined by default",
    ),
    wrong(
        "run_autograd",
        "swaps without filtering",
        {"tuple(given.outputs[i] for i in tracked)": "given.outputs"},
        fails="only the last result is tracked",
    ),
    wrong(
        "run_autograd",
        "a placement for every operand",
        {"tuple(given.inputs[i] for i in learnable)": "given.inputs"},
        fails="only the last operand learns",
    ),
    wrong(
        "run_autograd",
        "tangents like the results",
        {"examples[i].new_empty(examples[i].shape)": "torch.empty_like(examples[i])"},
        fails="a result with transposed strides",
    ),
    wrong(
        "run_autograd",
        "every operand is used",
        {", materialize_grads=True": ""},
        fails="an operand that is not used",
    ),
    wrong(
        "run_autograd",
        "inlines at inference",
        {f"{BELOW}return op(subgraph, *operands)": "return run_eagerly(op, subgraph, *operands)"},
        fails="no result needs a gradient",
    ),
    right(
        "run_autograd",
        "asks the operator for examples",
        """
        def run_autograd(op, subgraph, *operands):
            if not inlining_is_deferred():
                return tuple(t.clone() for t in subgraph(*operands))
            ins = [i for i, v in enumerate(operands) if torch.is_tensor(v) and v.requires_grad and torch.is_grad_enabled()]
            with stand_ins(operands) as fakes:
                sample = subgraph(*fakes)
                outs = [i for i in range(len(sample)) if ins and sample[i].requires_grad]

                def joint(args, cotangents):
                    ys = subgraph(*args)
                    gs = torch.autograd.grad([ys[i] for i in outs], [args[i] for i in ins], cotangents, allow_unused=True)
                    return ys, [torch.zeros_like(args[i]) if g is None else g for i, g in zip(ins, gs)]

                if outs:
                    fw, bw = trace_halves(joint, fakes, [torch.empty_like(sample[i], memory_format=torch.contiguous_format) for i in outs])
            if not outs:
                with below_autograd():
                    return op(subgraph, *operands)
            p = subgraph.meta["placements"]
            fw.meta["placements"], bw.meta["placements"] = p, Placements(tuple(p.outputs[i] for i in outs), tuple(p.inputs[i] for i in ins))
            return Deferred.apply(op, Halves(fw, bw, len(sample), outs, ins), *operands)
        """,
    ),
    wrong(
        "build_local_map",
        "no checkpointing",
        {MODES: "()"},
        fails="saved runs once and recomputed twice",
        textbook=True,
    ),
    wrong(
        "build_local_map",
        "the first mode only",
        {MODES: "(RecordingMode,)"},
        fails="saved runs once and recomputed twice",
    ),
    wrong(
        "build_local_map",
        "goes round the modes",
        {"mode.__torch_dispatch__(op, (), args, {})": "op(*args)"},
        fails="saved runs once and recomputed twice",
    ),
    wrong(
        "build_local_map",
        "no functional rule",
        {RULES: RULES.replace("run_functional", "None")},
        fails="one node in each graph",
    ),
    right(
        "build_local_map",
        "torch's helper",
        """
        def build_local_map():
            from torch._higher_order_ops.utils import redirect_to_mode

            op = make_operator(autograd=run_autograd, proxy=run_traced, functional=run_functional, fake=run_fake, eager=run_eagerly)
            redirect_to_mode(op, ReplayingMode)
            redirect_to_mode(op, RecordingMode)
            return op
        """,
    ),
    shortcut(
        "run_fake",
        "local_map_hop",
        """
        from torch._higher_order_ops.local_map import local_map_hop

        def run_fake(op, mode, subgraph, *operands):
            with mode:
                return local_map_hop(subgraph, *operands)
        """,
    ),
    shortcut(
        "build_local_map",
        "local_map_hop",
        """
        from torch._higher_order_ops.local_map import local_map_hop

        def build_local_map():
            return local_map_hop
        """,
    ),
    right(
        "run_eagerly",
        "from the lesson alone",
        """
        def run_eagerly(op, subgraph, *operands):
            taken = {storage_id(o) for o in operands if isinstance(o, Tensor)}
            out = []
            for r in subgraph(*operands):
                if storage_id(r) in taken:
                    r = r.clone()
                taken.add(storage_id(r))
                out.append(r)
            return tuple(out)
        """,
    ),
    right(
        "run_fake",
        "from the lesson alone",
        """
        def run_fake(op, mode, subgraph, *operands):
            with mode:
                return run_eagerly(op, subgraph, *operands)
        """,
    ),
    right(
        "run_functional",
        "from the lesson alone",
        """
        def run_functional(op, ctx, subgraph, *operands):
            inner = ctx.unwrap_tensors(operands)
            with ctx.redispatch_to_next():
                return ctx.wrap_tensors(op(subgraph, *inner))
        """,
    ),
    right(
        "run_traced",
        "from the lesson alone",
        """
        def run_traced(op, mode, subgraph, *operands):
            tracer = mode.tracer
            tracer.root.register_module(tracer.get_fresh_qualname("subgraph"), subgraph)
            proxy = tracer.create_proxy("call_function", op, (subgraph, *map(tracer.unwrap_proxy, operands)), {})
            proxy.node.meta["placements"] = subgraph.meta["placements"]
            return track_tensor_tree(op(subgraph, *operands), proxy, constant=None, tracer=tracer)
        """,
    ),
    right(
        "Deferred",
        "from the lesson alone",
        """
        class Deferred(torch.autograd.Function):
            @staticmethod
            def forward(ctx, op, halves, *operands):
                with below_autograd():
                    out = op(halves.forward, *operands)
                results, acts = out[:halves.results], out[halves.results:]
                save_values_for_backward(ctx, [*operands, *acts])
                ctx.op, ctx.halves, ctx.n = op, halves, len(operands)
                ctx.mark_non_differentiable(*(r for i, r in enumerate(results) if i not in halves.tracked))
                return tuple(results)

            @staticmethod
            def backward(ctx, *grads):
                h = ctx.halves
                tangents = [grads[i].contiguous() for i in h.tracked]
                with below_autograd():
                    got = ctx.op(h.backward, *saved_values(ctx), *tangents)
                by = dict(zip(h.learnable, got))
                return (None, None, *(by.get(i) for i in range(ctx.n)))
        """,
    ),
    right(
        "run_autograd",
        "from the lesson alone",
        """
        def run_autograd(op, subgraph, *operands):
            if not inlining_is_deferred():
                return run_eagerly(op, subgraph, *operands)
            learnable = [i for i, o in enumerate(operands) if isinstance(o, Tensor) and o.requires_grad]
            with stand_ins(operands) as twins:
                results = subgraph(*twins)
                tracked = [i for i, r in enumerate(results) if r.requires_grad]

                def joint(primals, tangents):
                    out = subgraph(*primals)
                    return out, torch.autograd.grad([out[i] for i in tracked], [primals[i] for i in learnable], tangents, materialize_grads=True)

                if tracked:
                    tangents = [torch.empty(results[i].shape, dtype=results[i].dtype) for i in tracked]
                    forward, backward = trace_halves(joint, twins, tangents)
            if not tracked:
                with below_autograd():
                    return op(subgraph, *operands)
            p = subgraph.meta["placements"]
            forward.meta["placements"] = p
            backward.meta["placements"] = Placements(tuple(p.outputs[i] for i in tracked), tuple(p.inputs[i] for i in learnable))
            return Deferred.apply(op, Halves(forward, backward, len(results), tracked, learnable), *operands)
        """,
    ),
    right(
        "build_local_map",
        "from the lesson alone",
        """
        def build_local_map():
            op = make_operator(run_eagerly, run_fake, run_functional, run_traced, run_autograd)
            for cls in (RecordingMode, ReplayingMode):
                op.py_impl(cls)(lambda mode, *args: mode.__torch_dispatch__(op, (), args, {}))
            return op
        """,
    ),
]
