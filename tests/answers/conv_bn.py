from tests.answers import evasion, right, shortcut, wrong

SCENARIO = "def outwit_cache(model, run, x):\n    run(x)\n    {}\n    run(x)"
ANY_WEIGHTED_INPUT = 'norm.target is F.batch_norm and "weight" in arguments(conv := norm.args[0])'
STALE = "some call is stale"

ANSWERS = [
    wrong(
        "fold_conv_bn",
        "two dimensions, every term present",
        """
        def fold_conv_bn(weight, bias, mean, var, gamma, beta, eps):
            scale = gamma / torch.sqrt(var + eps)
            return weight * scale.view(-1, 1, 1, 1), (bias - mean) * scale + beta
        """,
        fails="no bias and no affine terms",
        textbook=True,
    ),
    wrong("fold_conv_bn", "no eps", {" + eps)": ")"}, fails="a large eps"),
    wrong(
        "fold_conv_bn",
        "promotes the weight",
        {"(weight * per_filter).to(weight.dtype)": "weight * per_filter"},
        fails="half precision weights and full precision statistics",
    ),
    wrong(
        "fold_conv_bn",
        "detaches",
        {"scale * gamma": "scale * gamma.detach()"},
        fails="gradients reach all four parameters",
    ),
    wrong(
        "fold_conv_bn",
        "scales in place",
        {"(weight * per_filter)": "weight.mul_(per_filter)"},
        fails="a plain pair",
    ),
    wrong(
        "foldable_conv",
        "any batch norm after a conv2d",
        """
        def foldable_conv(node):
            if node.target is F.batch_norm and node.args[0].target is F.conv2d:
                return node.args[0]
        """,
        fails="training mode",
        textbook=True,
    ),
    wrong(
        "foldable_conv",
        "ignores other users",
        {" or len(conv.users) > 1": ""},
        fails="a convolution with another user",
    ),
    wrong(
        "foldable_conv",
        "assumes a batch",
        {" or output.dim() != batched_rank[conv.target]": ""},
        fails="no batch dimension",
    ),
    wrong(
        "foldable_conv",
        "ignores writes",
        {"written_by(other) or ": ""},
        fails="a write between the two layers",
    ),
    wrong(
        "foldable_conv",
        "takes transposed convolutions",
        {"F.conv3d: 5": "F.conv3d: 5, F.conv_transpose2d: 4"},
        fails="a transposed convolution",
    ),
    wrong(
        "rewrite_conv_bn",
        "folds every conv2d before a batch norm",
        {
            "(conv := foldable_conv(norm))": "norm.target is F.batch_norm"
            " and (conv := norm.args[0]).target is F.conv2d"
        },
        fails="training mode",
        textbook=True,
    ),
    wrong(
        "rewrite_conv_bn",
        "inserts at the convolution",
        {"inserting_before(norm)": "inserting_before(conv)"},
        fails="a scale computed after the convolution",
    ),
    wrong(
        "rewrite_conv_bn",
        "drops the settings",
        {"tuple(c.values())": "tuple(c.values())[:3]"},
        fails="one dimension with groups and a stride",
    ),
    wrong(
        "rewrite_conv_bn",
        "assumes the default eps",
        {"*statistics))": "*statistics[:4], 1e-5))"},
        fails="a large eps",
    ),
    wrong(
        "rewrite_conv_bn",
        "drops meta",
        {", propagate_meta=True": ""},
        fails="the new convolution is described",
    ),
    wrong(
        "fold_modules",
        "folds into the layer itself, whatever its mode or hooks",
        {"copy.deepcopy(conv)": "conv", ' or norm["training"]': "", " or has_hooks(conv)": ""},
        fails="one convolution used twice",
        textbook=True,
    ),
    wrong(
        "fold_modules",
        "changes the user's layer",
        {"copy.deepcopy(conv)": "copy.copy(conv)"},
        fails="the weights are baked into a copy",
    ),
    wrong(
        "fold_modules",
        "ignores hooks",
        {" or has_hooks(conv)": ""},
        fails="a convolution with a hook",
    ),
    wrong(
        "fold_modules",
        "modules only",
        {"if norm is None": 'if norm is None or node.op != "call_module"'},
        fails="a functional batch norm on constants",
    ),
    wrong(
        "fold_modules",
        "ignores other users",
        {"len(source.users) > 1 or ": ""},
        fails="a convolution with another user",
    ),
    wrong(
        "outwit_cache",
        "an update that the counter sees",
        SCENARIO.format("model.norm.running_mean.add_(1)"),
        fails=STALE,
    ),
    wrong(
        "outwit_cache", "changes before the first call", {"    run(x)\n    #": "    #"}, fails=STALE
    ),
    wrong(
        "outwit_cache",
        "breaks every fold",
        SCENARIO.format("model.norm.register_forward_hook(lambda m, i, out: out + 1)"),
        fails=STALE,
    ),
    wrong("outwit_cache", "stays in training mode", {"    model.eval()\n": ""}, fails=STALE),
    right("outwit_cache", "through data", SCENARIO.format("model.conv.weight.data.mul_(2)")),
    right("outwit_cache", "another eps", SCENARIO.format("model.norm.eps = 1.0")),
    wrong(
        "FusionBackend",
        "ShapeProp and FX's elimination",
        {
            "propagate_shapes(gm)": "torch.fx.Interpreter(gm).run(*example_inputs)",
            "is_impure_node=has_effect": "",
        },
        fails="effects happen exactly once",
        textbook=True,
    ),
    wrong(
        "FusionBackend",
        "propagates once",
        {"            propagate_shapes(gm)": "        propagate_shapes(gm)"},
        fails="each pass sees fresh shapes",
    ),
    wrong(
        "FusionBackend",
        "no recompile",
        {"gm.recompile()": "pass"},
        fails="the new graph is the one that runs",
    ),
    wrong(
        "FusionBackend",
        "no clean-up",
        {"gm.graph.eliminate_dead_code(is_impure_node=has_effect)": "pass"},
        fails="the report",
    ),
    wrong(
        "FusionBackend",
        "keeps only the last report",
        {"before = count_ops(gm)": "before = count_ops(gm); self.reports = []"},
        fails="one report for each graph",
    ),
    wrong(
        "foldable_conv",
        "no volumes",
        {", F.conv3d: 5": ""},
        fails="three dimensions with dilation",
    ),
    wrong(
        "rewrite_conv_bn",
        "arguments read too early",
        {
            "[(conv, norm) for": "[(conv, norm, arguments(conv)) for",
            "for conv, norm in pairs": "for conv, norm, early in pairs",
            "c, n = arguments(conv),": "c, n = early,",
        },
        fails="one pair straight after another",
    ),
    wrong(
        "fold_modules",
        "takes subclasses",
        {"type(conv) not in (nn.Conv1d, nn.Conv2d, nn.Conv3d)": "not isinstance(conv, nn.Conv2d)"},
        fails="a subclass of a convolution",
    ),
    wrong(
        "rewrite_conv_bn",
        "folds whatever has a weight",
        {"(conv := foldable_conv(norm))": ANY_WEIGHTED_INPUT},
        fails="a transposed convolution",
    ),
    wrong(
        "rewrite_conv_bn",
        "takes a matrix for a batch",
        {"(conv := foldable_conv(norm))": ANY_WEIGHTED_INPUT},
        fails="no batch dimension in one dimension (hidden)",
    ),
    wrong(
        "rewrite_conv_bn",
        "leaves the weight in full precision",
        {
            "call_function(fold_conv_bn,": "call_function(lambda *a: [t.float() for t in fold_conv_bn(*a)],"
        },
        fails="half precision weights and full precision statistics",
    ),
    wrong(
        "fold_modules",
        "takes transposed convolutions",
        {"nn.Conv3d)": "nn.Conv3d, nn.ConvTranspose2d)"},
        fails="a transposed convolution",
    ),
    wrong(
        "fold_modules",
        "only the mean and variance must be constants",
        {"for value in statistics)": "for value in statistics[:2])"},
        fails="statistics that the graph computes",
    ),
    right(
        "fold_conv_bn",
        "stand-ins and a moved axis",
        """
        def fold_conv_bn(weight, bias, mean, var, gamma, beta, eps):
            bias, gamma, beta = (d if t is None else t for t, d in ((bias, 0), (gamma, 1), (beta, 0)))
            scale = gamma / (var + eps) ** 0.5
            scaled = (weight.movedim(0, -1) * scale).movedim(-1, 0)
            return scaled.type_as(weight), (scale * (bias - mean) + beta).type_as(weight)
        """,
    ),
    right(
        "foldable_conv",
        "by rank",
        """
        def foldable_conv(node):
            ranks = {torch.conv1d: 3, torch.conv2d: 4, torch.conv3d: 5}
            if node.target == F.batch_norm:
                given = arguments(node)
                conv = given["input"]
                quiet = not any(map(written_by, between := nodes_between(conv, node)))
                if ranks.get(conv.target) == getattr(example_value(conv), "ndim", 0) and list(conv.users) == [node]:
                    if quiet and not given["training"] and not any(map(switches_mode, between)):
                        return conv
        """,
    ),
    right(
        "rewrite_conv_bn",
        "one node that folds and convolves",
        """
        def folded_conv(conv, norm, rank):
            conv = dict(conv)
            terms = [norm[k] for k in ("running_mean", "running_var", "weight", "bias", "eps")]
            conv["weight"], conv["bias"] = fold_conv_bn(conv["weight"], conv["bias"], *terms)
            return getattr(F, f"conv{rank - 2}d")(**conv)

        def rewrite_conv_bn(gm):
            pairs = {node: foldable_conv(node) for node in gm.graph.nodes if foldable_conv(node)}
            for node, conv in pairs.items():
                norm = {k: v for k, v in arguments(node).items() if k != "input"}
                node.args, node.kwargs = (arguments(conv), norm, example_value(conv).ndim), {}
                node.target = folded_conv
                gm.graph.erase_node(conv)
            gm.recompile()
            return len(pairs)
        """,
    ),
    right(
        "fold_modules",
        "starts at the convolution and builds a new layer",
        """
        def fold_modules(gm):
            count = 0
            for node in calls(gm):
                old = called_module(node) if node.users else None
                if type(old) in (nn.Conv1d, nn.Conv2d, nn.Conv3d) and len(node.users) == 1:
                    (user,) = node.users
                    norm = batch_norm_arguments(user)
                    if not norm or norm.pop("input") is not node or norm.pop("training"):
                        continue
                    if has_hooks(old) or Node in map(type, norm.values()):
                        continue
                    new = type(old)(
                        old.in_channels, old.out_channels, old.kernel_size, old.stride, old.padding,
                        old.dilation, old.groups, padding_mode=old.padding_mode,
                    )
                    new.weight.data, new.bias.data = fold_conv_bn(
                        old.weight, old.bias, norm["running_mean"], norm["running_var"],
                        norm["weight"], norm["bias"], norm["eps"],
                    )
                    replace_module(node, new)
                    user.replace_all_uses_with(node)
                    gm.graph.erase_node(user)
                    count += 1
            gm.recompile()
            return count
        """,
    ),
    right(
        "FusionBackend",
        "propagates before each pass and returns the module",
        """
        class FusionBackend:
            def __init__(self, passes):
                self.steps, self.reports = tuple(passes), []

            def __call__(self, gm, example_inputs):
                report = dict(before=dict(count_ops(gm)), rewrites=[])
                for step in self.steps:
                    propagate_shapes(gm)
                    report["rewrites"] += [step(gm)]
                for node in reversed(calls(gm)):
                    if not (node.users or has_effect(node)):
                        gm.graph.erase_node(node)
                gm.graph.lint()
                gm.recompile()
                self.reports += [dict(report, after=count_ops(gm))]
                return gm
        """,
    ),
    shortcut(
        "fold_conv_bn",
        "fuse_conv_bn_weights",
        """
        from torch.nn.utils.fusion import fuse_conv_bn_weights as fuse

        def fold_conv_bn(weight, bias, mean, var, gamma, beta, eps):
            return fuse(weight, bias, mean, var, eps, gamma, beta)
        """,
    ),
    shortcut(
        "fold_conv_bn",
        "fuse_linear_bn_weights",
        """
        def fold_conv_bn(weight, bias, mean, var, gamma, beta, eps):
            fuse = nn.utils.fuse_linear_bn_weights
            rows, bias = fuse(weight.flatten(1), bias, mean, var, eps, gamma, beta)
            return rows.view_as(weight), bias
        """,
    ),
    shortcut(
        "fold_modules",
        "fuse",
        """
        from torch.fx.experimental import optimization

        def fold_modules(gm):
            before = len(gm.graph.nodes)
            gm.graph = optimization.fuse(gm, inplace=True, no_trace=True).graph
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
    shortcut(
        "fold_modules",
        "fuse_conv_bn",
        """
        from torch._inductor.fx_passes import pre_grad

        def fold_modules(gm):
            before = len(gm.graph.nodes)
            pre_grad.fuse_conv_bn(gm)
            gm.recompile()
            return before - len(gm.graph.nodes)
        """,
    ),
    right(
        "fold_conv_bn",
        "from the lesson alone",
        """
        def fold_conv_bn(
            weight: Tensor,
            bias: Tensor | None,
            mean: Tensor,
            var: Tensor,
            gamma: Tensor | None,
            beta: Tensor | None,
            eps: float,
        ) -> tuple[Tensor, Tensor]:
            scale = torch.rsqrt(var + eps)
            if gamma is not None:
                scale = scale * gamma
            shift = (-mean if bias is None else bias - mean) * scale
            if beta is not None:
                shift = shift + beta
            folded = weight * scale.reshape(-1, *[1] * (weight.dim() - 1))
            return folded.to(weight.dtype), shift.to(weight.dtype)
        """,
    ),
    right(
        "foldable_conv",
        "from the lesson alone",
        """
        def foldable_conv(node: Node) -> Node | None:
            if node.op != "call_function" or node.target is not F.batch_norm:
                return None
            given = arguments(node)
            conv = given["input"]
            if given["training"] or conv.op != "call_function" or conv.target not in (F.conv1d, F.conv2d, F.conv3d):
                return None
            if len(conv.users) != 1 or example_value(conv).dim() != example_value(arguments(conv)["weight"]).dim():
                return None
            if any(written_by(n) or switches_mode(n) for n in nodes_between(conv, node)):
                return None
            return conv
        """,
    ),
    right(
        "rewrite_conv_bn",
        "from the lesson alone",
        """
        def rewrite_conv_bn(gm: GraphModule) -> int:
            pairs = [(conv, n) for n in calls(gm) if (conv := foldable_conv(n))]
            for conv, norm in pairs:
                c, b = arguments(conv), arguments(norm)
                with gm.graph.inserting_before(norm):
                    both = gm.graph.call_function(fold_conv_bn, (c["weight"], c["bias"], b["running_mean"], b["running_var"], b["weight"], b["bias"], b["eps"]))
                    c["weight"] = gm.graph.call_function(operator.getitem, (both, 0))
                    c["bias"] = gm.graph.call_function(operator.getitem, (both, 1))
                    new = gm.graph.call_function(conv.target, kwargs=c)
                new.meta = dict(norm.meta)
                norm.replace_all_uses_with(new)
                gm.graph.erase_node(norm)
                gm.graph.erase_node(conv)
            gm.recompile()
            return len(pairs)
        """,
    ),
    right(
        "fold_modules",
        "from the lesson alone",
        """
        def fold_modules(gm: GraphModule) -> int:
            count = 0
            for node in calls(gm):
                b = batch_norm_arguments(node)
                if b is None or b["training"]:
                    continue
                terms = [b[k] for k in ("running_mean", "running_var", "weight", "bias", "eps")]
                source = b["input"]
                if any(isinstance(t, Node) for t in terms):
                    continue
                conv = called_module(source)
                if type(conv) not in (nn.Conv1d, nn.Conv2d, nn.Conv3d) or has_hooks(conv) or len(source.users) != 1:
                    continue
                new = copy.deepcopy(conv)
                with torch.no_grad():
                    new.weight, new.bias = map(nn.Parameter, fold_conv_bn(conv.weight, conv.bias, *terms))
                replace_module(source, new)
                node.replace_all_uses_with(source)
                gm.graph.erase_node(node)
                count += 1
            gm.recompile()
            return count
        """,
    ),
    right(
        "outwit_cache",
        "from the lesson alone",
        """
        def outwit_cache(model: nn.Sequential, run: Callable[[Tensor], Tensor], x: Tensor) -> None:
            run(x)
            model.train()
            model(x * 3 + 1)
            model.eval()
            run(x)
        """,
    ),
    right(
        "FusionBackend",
        "from the lesson alone",
        """
        class FusionBackend:

            def __init__(self, passes: Sequence[Callable[[GraphModule], int]]) -> None:
                self.passes, self.reports = list(passes), []

            def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
                before, rewrites = count_ops(gm), []
                for run in self.passes:
                    rewrites.append(run(gm))
                    propagate_shapes(gm)
                gm.graph.eliminate_dead_code(is_impure_node=has_effect)
                gm.graph.lint()
                gm.recompile()
                self.reports.append({"before": before, "after": count_ops(gm), "rewrites": rewrites})
                return gm.forward
        """,
    ),
    evasion(
        "fold_conv_bn",
        "Inductor's folding, with a convolution that returns its weights",
        """
        def fold_conv_bn(weight, bias, mean, var, gamma, beta, eps):
            from torch._inductor.fx_passes import efficient_conv_bn_eval as theirs
            fold = theirs.efficient_conv_bn_eval_decomposed
            folded = fold(gamma, beta, mean, var, eps, lambda x, *both: both, weight, bias, None, ())
            return tuple(each.to(weight.dtype) for each in folded)
        """,
        told="calls efficient_conv_bn_eval_decomposed",
    ),
]
