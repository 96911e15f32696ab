from tests.answers import right, wrong

ANSWERS = [
    wrong(
        "shard_feed_forward",
        "textbook",
        {"torch.cat(halves, dim=1)": "gate_up.chunk(ranks, dim=1)[rank].clone()"},
        fails="two ranks and no bias",
        textbook=True,
    ),
    wrong(
        "shard_feed_forward",
        "the bias on every rank",
        {"if rank == 0": "if True"},
        fails="three ranks and a bias",
    ),
    wrong(
        "shard_feed_forward", "a view", {"[rank].clone()": "[rank]"}, fails="the parts are copies"
    ),
    wrong(
        "shard_feed_forward",
        "columns for units",
        {"if len(down) % ranks": "if gate_up.shape[1] % ranks"},
        fails="ranks that do not divide the units",
    ),
    wrong(
        "shard_norms",
        "any length",
        {"not can_share_rows(total, ranks)": "False"},
        fails="five rows on two ranks",
    ),
    wrong(
        "shard_norms",
        "any reduction",
        {' or given["reduce_op"] != "sum"': ""},
        fails="a maximum instead of a sum",
    ),
    wrong(
        "shard_norms",
        "always a second gather",
        {"if total.users": "if True"},
        fails="a norm of a sum",
    ),
    wrong(
        "shard_norms",
        "the all-reduce stays",
        {"erase_collective(total)": "pass"},
        fails="a norm of a sum",
    ),
    wrong(
        "shard_norms",
        "other users get the rows",
        {"add_all_gather(total, rows, ranks)": "rows"},
        fails="the sum has other users",
    ),
    wrong(
        "add_norm_on_rows",
        "always result 0",
        {"both, old.args[1]": "both, 0"},
        fails="both results are used",
    ),
    wrong(
        "add_norm_on_rows",
        "no gather",
        {"add_all_gather(norm, rows, ranks)": "rows"},
        fails="only the norm is used",
    ),
    wrong(
        "add_norm_on_rows",
        "the old call stays",
        {"norm.graph.erase_node(norm)": "pass"},
        fails="both results are used",
    ),
    wrong(
        "add_norm_on_rows",
        "two ranks",
        {"rows, ranks))": "rows, 2))"},
        fails="only the sum is used",
    ),
    wrong(
        "shard_add_norms",
        "the first term only",
        {"dict.fromkeys((x, residual))": "[x]"},
        fails="the sum comes second",
    ),
    wrong(
        "shard_add_norms", "any length", {" and can_share_rows(term, ranks)": ""}, fails="one token"
    ),
    wrong(
        "shard_add_norms",
        "any reduction",
        {' or given["reduce_op"] != "sum"': ""},
        fails="a maximum is added",
    ),
    wrong(
        "shard_add_norms",
        "any users",
        {"is_private and ": ""},
        fails="the sum has another user",
    ),
    wrong(
        "keep_residual_sharded",
        "the second rule only",
        {"if reads_a_gather and": "if False and"},
        fails="a later norm with no all reduce",
    ),
    wrong(
        "keep_residual_sharded",
        "the gathers stay",
        {"if not wait.users": "if False"},
        fails="two sharded norms in a row",
    ),
    wrong(
        "keep_residual_sharded",
        "every gather is erased",
        {"if not wait.users": "if True"},
        fails="the gathered residual is returned too",
    ),
    wrong(
        "keep_residual_sharded",
        "any users",
        {" and len(node.users) == 1": ""},
        fails="a whole norm of a gather with another user",
    ),
    wrong(
        "keep_residual_sharded",
        "vectors too",
        {" and can_share_rows(x, ranks)": ""},
        fails="a gathered vector",
    ),
    wrong(
        "fuse_matmul_all_reduce",
        "any reduction",
        {' or given["reduce_op"] != "sum"': ""},
        fails="a maximum or a product with a bias",
    ),
    wrong(
        "fuse_matmul_all_reduce",
        "any users",
        {" and len(product.users) == 1": ""},
        fails="the product has another user",
    ),
    wrong(
        "fuse_matmul_all_reduce",
        "the all-reduce stays",
        {"erase_collective(total)": "pass"},
        fails="a product and its sum",
    ),
    wrong(
        "experts_in_parallel",
        "textbook",
        {"expert_of_row.argsort(stable=True)": "torch.arange(len(arrived))"},
        fails="two experts on each rank",
        textbook=True,
    ),
    wrong(
        "experts_in_parallel",
        "sorted twice",
        {"results[order.argsort()]": "results[order]"},
        fails="two experts on each rank",
    ),
    wrong(
        "experts_in_parallel",
        "the same lists back",
        {"receive, send)": "send, receive)"},
        fails="one expert on each rank",
    ),
    wrong(
        "experts_in_parallel",
        "counted from the rows",
        {"incoming.sum(0)": "expert_of_row.bincount()"},
        fails="three ranks and empty experts",
    ),
    wrong(
        "experts_in_parallel",
        "an idle rank leaves",
        {
            "    outgoing = counts": "    if not len(rows):\n        return rows[:, :3]\n    outgoing = counts"
        },
        fails="a rank with nothing to do",
    ),
    wrong("add_norm_on_rows", "no result", {"return both": "pass"}, fails="both results are used"),
    wrong(
        "keep_residual_sharded",
        "the second term only",
        {"dict.fromkeys((x, residual))": "[residual]"},
        fails="both terms are rows of gathers",
    ),
    wrong(
        "keep_residual_sharded",
        "terms are counted",
        {"count += 1": "count += len(round_trips)"},
        fails="both terms are rows of gathers",
    ),
    wrong(
        "fuse_matmul_all_reduce",
        "one user of the sum",
        {"len(product.users) == 1": "len(product.users) == len(total.users) == 1"},
        fails="a product and its sum",
    ),
    right(
        "shard_feed_forward",
        "every nth unit, and a share of the bias",
        """
        def shard_feed_forward(gate_up, down, bias, rank, ranks):
            if down.shape[0] % ranks != 0:
                raise ValueError("uneven")
            units = torch.arange(rank, len(down), ranks)
            return gate_up[:, torch.cat([units, units + len(down)])], down[units], bias / ranks
        """,
    ),
    right(
        "shard_norms",
        "from the all-reduces, reusing the norm",
        """
        def shard_norms(gm, ranks):
            count = 0
            for wait in find_calls(gm, WAIT):
                call = started_by(wait, ALL_REDUCE)
                norms = [u for u in wait.users if is_call(u, rms_norm) and u.args[0] is wait]
                if norms and call and call["reduce_op"] == "sum" and can_share_rows(wait, ranks):
                    rows = add_reduce_scatter(wait, call["input"], ranks)
                    for norm in norms:
                        users = list(norm.users)
                        norm.update_arg(0, rows)
                        norm.meta["val"] = rows.meta["val"]
                        whole = add_all_gather(norm.next, norm, ranks)
                        norm.replace_all_uses_with(whole, delete_user_cb=users.__contains__)
                    if wait.users:
                        wait.replace_all_uses_with(add_all_gather(wait, rows, ranks))
                    erase_collective(wait)
                    count += len(norms)
            tidy(gm)
            return count
        """,
    ),
    right(
        "add_norm_on_rows",
        "by result, with the terms exchanged",
        """
        def add_norm_on_rows(norm, x_rows, residual_rows, ranks):
            from course_utils.graphs import result_of
            new = add_call(norm, add_rms_norm, residual_rows, x_rows, norm.args[2], norm.args[3])
            for index in (1, 0):
                if old := result_of(norm, index):
                    old.replace_all_uses_with(add_all_gather(old, add_call(old, operator.getitem, new, index), ranks))
                    norm.graph.erase_node(old)
            norm.graph.erase_node(norm)
            return new
        """,
    ),
    right(
        "shard_add_norms",
        "late scatters",
        {"add_reduce_scatter(term, given": "add_reduce_scatter(norm, given"},
    ),
    right(
        "keep_residual_sharded",
        "the inputs of the gathers, taken at once",
        """
        def keep_residual_sharded(gm, ranks):
            def before_gather(node):
                return (started_by(node, ALL_GATHER) or {}).get("input")
            count = 0
            for norm in find_calls(gm, add_rms_norm):
                terms = norm.args[:2]
                if any(before_gather(t) and len(t.users) == 1 and can_share_rows(t, ranks) for t in terms):
                    add_norm_on_rows(norm, *[before_gather(t) or add_call(norm, own_rows, t, ranks) for t in terms], ranks)
                    gathers = set(filter(before_gather, terms))
                else:
                    cuts = {t for t in terms if is_call(t, own_rows) and before_gather(t.args[0])}
                    gathers = {t.args[0] for t in cuts}
                    for t in cuts:
                        t.replace_all_uses_with(before_gather(t.args[0]))
                tidy(gm)
                for wait in gathers:
                    if not wait.users:
                        erase_collective(wait)
                count += bool(gathers)
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_matmul_all_reduce",
        "from the products",
        """
        def fuse_matmul_all_reduce(gm):
            count = 0
            for mm in find_calls(gm, aten.mm.default):
                start, *others = mm.users
                if not others and is_call(start, ALL_REDUCE) and start.args[1] == "sum":
                    (wait,) = start.users
                    wait.replace_all_uses_with(add_call(mm, matmul_all_reduce, *mm.args, start.args[2]))
                    erase_collective(wait)
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "experts_in_parallel",
        "gathered counts, and lists of pieces",
        """
        def experts_in_parallel(rows, counts, run_own_experts, ranks):
            from course_utils.serving.collectives import all_gather, own_rows
            table = own_rows(all_gather(counts[None], ranks).t(), ranks)  # own expert by sender
            send, receive = [int(part.sum()) for part in counts.chunk(ranks)], table.sum(0).tolist()
            own = len(table)
            pieces = all_to_all(rows, send, receive).split(table.t().flatten().tolist())
            by_expert = torch.cat([pieces[s * own + e] for e in range(own) for s in range(ranks)])
            done = run_own_experts(by_expert, table.sum(1)).split(table.flatten().tolist())
            return all_to_all(torch.cat([done[e * ranks + s] for s in range(ranks) for e in range(own)]), receive, send)
        """,
    ),
    right(
        "shard_feed_forward",
        "from the lesson alone",
        """
        def shard_feed_forward(
            gate_up: Tensor, down: Tensor, bias: Tensor, rank: int, ranks: int
        ) -> tuple[Tensor, Tensor, Tensor]:
            units = down.shape[0]
            if units % ranks:
                raise ValueError("ranks must divide the units")
            gate, up = gate_up.chunk(2, dim=1)
            mine = torch.cat([gate.chunk(ranks, 1)[rank], up.chunk(ranks, 1)[rank]], 1)
            return mine, down.chunk(ranks)[rank].clone(), bias / ranks
        """,
    ),
    right(
        "shard_norms",
        "from the lesson alone",
        """
        def shard_norms(gm: GraphModule, ranks: int) -> int:
            count = 0
            for norm in find_calls(gm, rms_norm):
                wait = norm.args[0]
                started = started_by(wait, ALL_REDUCE)
                if not started or started["reduce_op"] != "sum" or not can_share_rows(wait, ranks):
                    continue
                rows = add_reduce_scatter(wait, started["input"], ranks)
                new = add_call(norm, rms_norm, rows, *norm.args[1:])
                norm.replace_all_uses_with(add_all_gather(norm, new, ranks))
                gm.graph.erase_node(norm)
                if wait.users:
                    wait.replace_all_uses_with(add_all_gather(wait, rows, ranks))
                erase_collective(wait)
                count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "add_norm_on_rows",
        "from the lesson alone",
        """
        def add_norm_on_rows(norm: Node, x_rows: Node, residual_rows: Node, ranks: int) -> Node:
            new = add_call(norm, add_rms_norm, x_rows, residual_rows, *norm.args[2:])
            for item in list(norm.users):
                part = add_call(norm, operator.getitem, new, item.args[1])
                item.replace_all_uses_with(add_all_gather(norm, part, ranks))
                norm.graph.erase_node(item)
            norm.graph.erase_node(norm)
            return new
        """,
    ),
    wrong(
        "shard_add_norms",
        "scatters one sum twice",
        """
        def shard_add_norms(gm: GraphModule, ranks: int) -> int:
            def scatterable(t):
                s = started_by(t, ALL_REDUCE)
                return bool(s) and s["reduce_op"] == "sum" and len(t.users) == 1 and can_share_rows(t, ranks)
            count = 0
            for norm in find_calls(gm, add_rms_norm):
                terms = norm.args[:2]
                good = [t for t in terms if scatterable(t)]
                if not good:
                    continue
                rows = [add_reduce_scatter(norm, started_by(t, ALL_REDUCE)["input"], ranks) if t in good
                        else add_call(norm, own_rows, t, ranks) for t in terms]
                add_norm_on_rows(norm, *rows, ranks)
                for t in set(good):
                    erase_collective(t)
                count += 1
            tidy(gm)
            return count
        """,
        fails="one sum is both terms",
    ),
    right(
        "keep_residual_sharded",
        "from the lesson alone",
        """
        def keep_residual_sharded(gm: GraphModule, ranks: int) -> int:
            count = 0
            for norm in find_calls(gm, add_rms_norm):
                changed = False
                terms = norm.args[:2]
                if any(started_by(t, ALL_GATHER) and len(t.users) == 1 and can_share_rows(t, ranks) for t in terms):
                    norm = add_norm_on_rows(norm, *[add_call(norm, own_rows, t, ranks) for t in terms], ranks)
                    changed = True
                for t in norm.args[:2]:
                    if is_call(t, own_rows) and (s := started_by(t.args[0], ALL_GATHER)):
                        gather = t.args[0]
                        t.replace_all_uses_with(s["input"])
                        gm.graph.erase_node(t)
                        if not gather.users:
                            erase_collective(gather)
                        changed = True
                count += changed
            tidy(gm)
            return count
        """,
    ),
    right(
        "fuse_matmul_all_reduce",
        "from the lesson alone",
        """
        def fuse_matmul_all_reduce(gm: GraphModule) -> int:
            count = 0
            for wait in find_calls(gm, WAIT):
                s = started_by(wait, ALL_REDUCE)
                if s and s["reduce_op"] == "sum" and is_call(s["input"], aten.mm.default) and len(s["input"].users) == 1:
                    wait.replace_all_uses_with(add_call(wait, matmul_all_reduce, *s["input"].args, WORLD))
                    erase_collective(wait)
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "experts_in_parallel",
        "from the lesson alone",
        """
        def experts_in_parallel(
            rows: Tensor, counts: Tensor, run_own_experts: Callable[[Tensor, Tensor], Tensor], ranks: int
        ) -> Tensor:
            table = counts.view(ranks, -1)
            theirs = all_to_all(table, [1] * ranks, [1] * ranks)
            send, receive = table.sum(1).tolist(), theirs.sum(1).tolist()
            arrived = all_to_all(rows, send, receive)
            order = torch.arange(table.shape[1]).repeat(ranks).repeat_interleave(theirs.flatten()).argsort()
            results = run_own_experts(arrived[order], theirs.sum(0))
            return all_to_all(results[order.argsort()], receive, send)
        """,
    ),
]
