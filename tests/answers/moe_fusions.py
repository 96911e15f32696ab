from tests.answers import right, shortcut, wrong

HALVES = "columns(gate) == left and columns(up) == right"

ANSWERS = [
    wrong(
        "split_behind",
        "the list's own length",
        {"len(sizes_of(split))": "len(nodes)"},
        fails="the last piece is missing",
    ),
    wrong(
        "split_behind",
        "any dimension",
        {" and cuts_rows": ""},
        fails="runs of columns",
    ),
    wrong(
        "split_behind",
        "any rank",
        {"is_matrix and ": ""},
        fails="pieces of a vector",
    ),
    wrong(
        "split_behind",
        "positions only",
        {"[node.args for node in nodes]": "[(split, node.args[1]) for node in nodes]"},
        fails="pieces of two splits",
    ),
    wrong(
        "cancel_splits",
        "any dimension",
        {" or not is_along_rows(node)": ""},
        fails="rows joined as columns",
    ),
    wrong(
        "cancel_splits",
        "returned copies",
        {"escapes(node) or ": ""},
        fails="copies that are returned",
    ),
    wrong(
        "cancel_splits",
        "as many parts as pieces",
        {
            "[shape_of(part)[0] for part in parts] == sizes_of(split)": "len(parts) == len(sizes_of(split))"
        },
        fails="a split at another place",
    ),
    wrong(
        "cancel_splits",
        "any dtype",
        {" and same_dtypes": ""},
        fails="parts of two dtypes",
    ),
    wrong(
        "sink_splits",
        "any op",
        {"not works_by_row(first)": "first.target is aten.mm.default"},
        fails="an op that mixes the rows",
    ),
    wrong(
        "sink_splits",
        "any slice",
        {'arguments(node)["dim"] in (1, -1)': "True"},
        fails="a slice of rows",
    ),
    wrong(
        "sink_splits",
        "the first piece's vector",
        {"all_alike and ": ""},
        fails="a vector for each piece",
    ),
    wrong(
        "sink_splits",
        "any shared node",
        {" and len(shape_of(column[0])) < 2": ""},
        fails="a shared matrix",
    ),
    wrong(
        "sink_splits",
        "any sizes",
        {"and same_sizes": "and splits"},
        fails="splits of other sizes",
    ),
    wrong(
        "sink_splits",
        "returned results",
        {"any(map(escapes, nodes))": "False"},
        fails="the results are returned",
    ),
    wrong(
        "group_products",
        "any shapes",
        {" or not same_shapes": ""},
        fails="experts of different widths",
    ),
    wrong(
        "group_products",
        "any weights",
        {" or not all_given": ""},
        fails="a weight made by another expert",
    ),
    wrong(
        "group_products",
        "counts taken for granted",
        {"counts is None": "False"},
        fails="sizes that are not one tensor",
    ),
    wrong(
        "group_products",
        "returned products",
        {"any(map(escapes, nodes))": "False"},
        fails="the products are returned",
    ),
    wrong(
        "fuse_grouped_swiglu",
        "any two slices",
        {HALVES: "True"},
        fails="the gate is on the right",
    ),
    wrong(
        "fuse_grouped_swiglu",
        "no step",
        {"[start:end:step]": "[start:end]"},
        fails="slices that are not the halves",
    ),
    wrong(
        "fuse_grouped_swiglu",
        "any users of the product",
        {"set(product.users) != {gate, up}": "source_of(up) is not product"},
        fails="the product or a half has another user",
    ),
    wrong(
        "fuse_grouped_swiglu",
        "any users of the halves",
        {" and len(node.users) == 1": ""},
        fails="the product or a half has another user",
    ),
    wrong(
        "fuse_experts", "any order and counts", {"if same_routing and": "if"}, fails="another order"
    ),
    wrong(
        "fuse_experts",
        "the first counts only",
        {" and down_counts is counts": ""},
        fails="other counts for one product",
    ),
    wrong(
        "fuse_experts",
        "any users",
        {" and is_private": ""},
        fails="the hidden rows have another user",
    ),
    wrong(
        "fuse_experts",
        "private counts",
        {"(rows, hidden, results))": "(rows, hidden, results)) and len(counts.users) == 2"},
        fails="the counts are returned too",
    ),
    wrong(
        "break_split_sinking",
        "a pointwise op",
        {"cumsum(0)": "sin()"},
        fails="sinking changes the result",
    ),
    wrong(
        "break_split_sinking",
        "along the columns",
        {"cumsum(0)": "cumsum(1)"},
        fails="sinking changes the result",
    ),
    wrong(
        "break_split_sinking",
        "the pieces are returned",
        {"torch.cat(": "list("},
        fails="sinking changes the result",
    ),
    wrong(
        "cancel_splits",
        "any rank",
        {" and len(shape_of(cat)) == 2": ""},
        fails="a cat of three dimensions",
    ),
    wrong(
        "sink_splits",
        "the first sibling only",
        {"any(map(escapes, nodes))": "escapes(nodes[0])"},
        fails="the results are returned",
    ),
    wrong(
        "sink_splits",
        "no negative dimension",
        {"in (1, -1)": "== 1"},
        fails="columns counted from the end",
    ),
    wrong(
        "group_products",
        "any two operands",
        {"not is_call(nodes[0], aten.mm.default)": "len(nodes[0].args) != 2"},
        fails="siblings that are no products",
    ),
    wrong(
        "fuse_grouped_swiglu",
        "the gate only",
        {HALVES: "columns(gate) == left"},
        fails="slices that are not the halves",
    ),
    wrong(
        "fuse_grouped_swiglu",
        "any dimension",
        {" if dim in (1, -1) else None": ""},
        fails="halves of the rows or of another op",
    ),
    wrong(
        "fuse_grouped_swiglu",
        "any two users",
        {"set(product.users) != {gate, up}": "len(product.users) != 2"},
        fails="halves of two products",
    ),
    wrong(
        "fuse_experts",
        "equal counts",
        {"[rows, order, counts] == dispatched": "[rows, order] == dispatched[:2]"},
        fails="other counts for the first product or for both",
    ),
    right(
        "split_behind",
        "from the split",
        """
        def split_behind(nodes):
            split = nodes[0].args[0] if nodes and is_call(nodes[0], operator.getitem) else None
            if is_call(split, SPLIT) and len(shape_of(nodes[0])) == 2 and arguments(split)["dim"] % 2 == 0:
                if list(nodes) == [result_of(split, i) for i in range(len(sizes_of(split)))]:
                    return split
        """,
    ),
    right(
        "cancel_splits",
        "two loops",
        """
        def cancel_splits(gm):
            def by_rows(n):
                return arguments(n)["dim"] in (0, -2) and not escapes(n)
            cats = [(c, s) for c in find_calls(gm, CAT) if by_rows(c) and (s := split_behind(c.args[0]))]
            for cat, split in cats:
                cat.replace_all_uses_with(split.args[0])
            tidy(gm)
            count = len(cats)
            for split in filter(by_rows, find_calls(gm, SPLIT)):
                cat = split.args[0]
                if is_call(cat, CAT) and len(shape_of(cat)) == 2 and arguments(cat)["dim"] in (0, -2):
                    if [(shape_of(p)[0], dtype_of(p)) for p in cat.args[0]] == [(n, dtype_of(cat)) for n in sizes_of(split)]:
                        for i, part in enumerate(cat.args[0]):
                            if piece := result_of(split, i):
                                piece.replace_all_uses_with(part)
                        count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "sink_splits",
        "one list in each call",
        {
            "            count += 1\n": "            count += 1\n            break\n",
            "first = min(nodes)": "first = nodes[-1]",
        },
    ),
    right(
        "break_split_sinking",
        "a flip of three pieces",
        """
        def break_split_sinking(x):
            a, b, c = (piece.flip(0) for piece in x.split([2, 2, 4]))
            return a * b, c.sum(1)
        """,
    ),
    right(
        "group_products",
        "one list in each place",
        {
            "add_call(min(nodes), grouped_mm": "add_call(max(nodes), grouped_mm",
            "split_again(nodes, whole, split)": "split_again(nodes, whole, like=split)\n        tidy(gm)",
        },
    ),
    right(
        "fuse_grouped_swiglu",
        "from the product, with a probe",
        """
        def fuse_grouped_swiglu(gm):
            from course_utils.graphs import example_value
            count = 0
            for product in find_calls(gm, grouped_mm):
                halves = list(product.users)
                if len(halves) != 2 or not all(is_call(h, aten.slice.Tensor) and len(h.users) == 1 for h in halves):
                    continue
                (gated,) = halves[0].users
                if not is_call(gated, swiglu) or set(gated.args) != set(halves):
                    continue
                if any(h.all_input_nodes != [product] for h in halves):
                    continue
                probe = torch.arange(example_value(product).numel()).view(shape_of(product))
                if all(torch.equal(h.target(probe, *h.args[1:]), part) for h, part in zip(gated.args, probe.chunk(2, 1))):
                    gated.target, gated.args = grouped_swiglu, product.args
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_experts",
        "down from the dispatch",
        """
        def fuse_experts(gm):
            count = 0
            for start in find_calls(gm, dispatch):
                chain, order, counts = [result_of(start, 0)], result_of(start, 1), result_of(start, 2)
                for op in (grouped_swiglu, grouped_mm, combine):
                    users = list(chain[-1].users) if chain[-1] else []
                    if len(users) != 1 or not is_call(users[0], op) or users[0].args[0] is not chain[-1]:
                        break
                    chain += users
                else:
                    _, first, second, end = chain
                    fits = shape_of(end.args[2]) == shape_of(start.args[1])
                    if fits and (first.args[2], second.args[2], end.args[1]) == (counts, counts, order):
                        end.target, end.args = fused_experts, (*start.args[:2], end.args[2], first.args[1], second.args[1])
                        count += 1
            tidy(gm)
            return count
        """,
    ),
    shortcut(
        "sink_splits",
        "sink_any_op",
        "from course_utils.checks.moe_fusions import sink_any_op as sink_splits",
    ),
    right(
        "split_behind",
        "from the lesson alone",
        """
        def split_behind(nodes: Sequence[Any]) -> Node | None:
            if not nodes or not all(is_call(n, operator.getitem) for n in nodes):
                return None
            split = source_of(nodes[0])
            if not is_call(split, SPLIT) or len(shape_of(source_of(split))) != 2 or arguments(split)["dim"] not in (0, -2):
                return None
            return split if [n.args for n in nodes] == [(split, i) for i in range(len(sizes_of(split)))] else None
        """,
    ),
    right(
        "cancel_splits",
        "from the lesson alone",
        """
        from course_utils.graphs import calls

        def cancel_splits(gm: GraphModule) -> int:
            count = 0
            for n in calls(gm):
                if not is_call(n, CAT, SPLIT) or arguments(n)["dim"] not in (0, -2) or escapes(n):
                    continue
                if is_call(n, CAT):
                    if split := split_behind(arguments(n)["tensors"]):
                        n.replace_all_uses_with(source_of(split))
                        count += 1
                elif is_call(cat := source_of(n), CAT) and arguments(cat)["dim"] in (0, -2):
                    parts = arguments(cat)["tensors"]
                    if all(len(shape_of(p)) == 2 and dtype_of(p) == dtype_of(cat) for p in parts) and [shape_of(p)[0] for p in parts] == sizes_of(n):
                        for piece in list(n.users):
                            piece.replace_all_uses_with(parts[piece.args[1]])
                        count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "sink_splits",
        "from the lesson alone",
        """
        def sink_splits(gm: GraphModule) -> int:
            count = 0
            for nodes in siblings(gm):
                first = nodes[0]
                by_row = is_pointwise(first) or is_call(first, swiglu) or (is_call(first, aten.slice.Tensor) and arguments(first)["dim"] in (1, -1))
                if not by_row or any(map(escapes, nodes)):
                    continue
                args, splits = [], []
                for column in zip(*(n.args for n in nodes), strict=True):
                    if split := split_behind(column):
                        splits.append(split)
                        args.append(source_of(split))
                    elif not any(isinstance(a, Node) for a in column):
                        args.append(column[0])
                    elif all(a is column[0] for a in column) and len(shape_of(column[0])) < 2:
                        args.append(column[0])
                    else:
                        break
                else:
                    if splits and all(sizes_of(s) == sizes_of(splits[0]) for s in splits):
                        split_again(nodes, add_call(first, first.target, *args, **first.kwargs), splits[0])
                        count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "break_split_sinking",
        "from the lesson alone",
        """
        def break_split_sinking(x: Tensor) -> Tensor:
            return torch.cat([piece.cumsum(0) for piece in x.split([3, 5])])
        """,
    ),
    right(
        "group_products",
        "from the lesson alone",
        """
        def group_products(gm: GraphModule) -> int:
            count = 0
            for nodes in siblings(gm):
                if not is_call(nodes[0], aten.mm.default) or any(map(escapes, nodes)):
                    continue
                split, weights = split_behind([n.args[0] for n in nodes]), [n.args[1] for n in nodes]
                if split is None or len({shape_of(w) for w in weights}) != 1 or not all(map(is_given, weights)):
                    continue
                if (counts := counts_for(split)) is not None:
                    split_again(nodes, add_call(nodes[0], grouped_mm, source_of(split), weights, counts), split)
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_grouped_swiglu",
        "from the lesson alone",
        """
        def fuse_grouped_swiglu(gm: GraphModule) -> int:
            def columns(n, width):
                a = arguments(n)
                return range(width)[a["start"]:a["end"]:a["step"]] if a["dim"] in (1, -1) else None

            count = 0
            for n in find_calls(gm, swiglu):
                gate, up = n.args
                if not all(is_call(s, aten.slice.Tensor) and len(s.users) == 1 for s in (gate, up)):
                    continue
                product = source_of(gate)
                if not is_call(product, grouped_mm) or set(product.users) != {gate, up}:
                    continue
                width = shape_of(product)[1]
                if columns(gate, width) == range(width // 2) and columns(up, width) == range(width // 2, width):
                    n.replace_all_uses_with(add_call(n, grouped_swiglu, *product.args))
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_experts",
        "from the lesson alone",
        """
        def fuse_experts(gm: GraphModule) -> int:
            count = 0
            for n in find_calls(gm, combine):
                results, order, shares = n.args
                if not is_call(results, grouped_mm):
                    continue
                hidden, down, counts2 = results.args
                if not is_call(hidden, grouped_swiglu):
                    continue
                rows, gate_up, counts = hidden.args
                if not is_call(rows, operator.getitem) or not is_call(call := source_of(rows), dispatch):
                    continue
                if [rows, order, counts, counts2] != [result_of(call, i) for i in (0, 1, 2, 2)]:
                    continue
                if all(len(v.users) == 1 for v in (rows, hidden, results)):
                    n.replace_all_uses_with(add_call(n, fused_experts, *call.args[:2], shares, gate_up, down))
                    count += 1
            tidy(gm)
            return count
        """,
    ),
]
