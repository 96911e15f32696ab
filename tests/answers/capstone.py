from tests.answers import right, wrong

DTYPES = "dtype not in (torch.float32, torch.bfloat16, torch.float16) or "
FITS = "dtype_of(weight) == dtype and shape_of(weight) == shape_of(x)[-1:]"
GUARDS = "fits and example_value(product).is_contiguous() and is_undisturbed(up, product)"
UNSEEN = "all(memory_of(earlier) != memory for earlier in read_later)"
TUNING = "put_channels_last, pack_linears, pack_convolutions, open_kernels"
SEARCH = "bisect.bisect_left(range(len(passes)), True, key=goes_wrong)"
TURNS = "[{name: timed(name)[0] for name in candidates} for _ in range(rounds)]"
OTHER_OPS = "other ops where the casts would be"
WEIGHTS = "weights that the kernel cannot take"

ANSWERS = [
    wrong(
        "why_missed",
        "goes on after a miss",
        {'"output"] += 1\n                break': '"output"] += 1'},
        fails="other ops in the way",
    ),
    wrong(
        "why_missed",
        "no name for the output",
        {' or "output"': ""},
        fails="a chain that runs into the output",
    ),
    wrong(
        "why_missed",
        "the first of several users",
        {
            "len(node.users) != 1": "not node.users",
            "(node,) = node.users": "node = next(iter(node.users))",
        },
        fails="more or fewer users than one",
    ),
    wrong(
        "why_missed",
        "starts anywhere",
        {" if op_name(start) == names[0]": ""},
        fails="whole chains and chains that never start",
    ),
    wrong(
        "why_missed",
        "takes add_ for add",
        {"op_name(node) != wanted": 'op_name(node).rstrip("_") != wanted'},
        fails="names that are nearly the same",
    ),
    right(
        "why_missed",
        "the longest chain first",
        """
        def why_missed(gm, names):
            from course_utils.graphs import chain_from
            found = {}
            for node in gm.graph.nodes:
                chains = [c for n in range(len(names)) if (c := chain_from(node, names[: n + 1]))]
                if 0 < len(chains) < len(names):
                    users = list(chains[-1][-1].users)
                    there = "%d users" % len(users) if len(users) != 1 else "output" if users[0].op == "output" else op_name(users[0])
                    found[names[len(chains)], there] = found.get((names[len(chains)], there), 0) + 1
            return found
        """,
    ),
    wrong(
        "fuse_cast_norms",
        "any first cast",
        {" or dtype_of(up) != torch.float32": ""},
        fails="casts to other dtypes",
    ),
    wrong(
        "fuse_cast_norms",
        "any second cast",
        {" or dtype_of(down) != dtype": ""},
        fails="casts to other dtypes",
    ),
    wrong("fuse_cast_norms", "float64 too", {DTYPES: ""}, fails="a cast that loses precision"),
    wrong(
        "fuse_cast_norms",
        "a weight of any dtype",
        {FITS: "shape_of(weight) == shape_of(x)[-1:]"},
        fails=WEIGHTS,
    ),
    wrong(
        "fuse_cast_norms",
        "a weight of any shape",
        {FITS: "dtype_of(weight) == dtype"},
        fails=WEIGHTS,
    ),
    wrong(
        "fuse_cast_norms",
        "writes after the unit only",
        {"is_undisturbed(up, product)": "is_undisturbed(unit, product)"},
        fails="a write after the first cast",
    ),
    wrong(
        "fuse_cast_norms",
        "any op above",
        {" or op_name(up) not in CASTS": " or not up.args"},
        fails=OTHER_OPS,
    ),
    wrong(
        "fuse_cast_norms", "any op below", {" or op_name(down) not in CASTS": ""}, fails=OTHER_OPS
    ),
    wrong(
        "fuse_cast_norms",
        "a cast that borrows the dtype",
        {" or source_of(down) is not unit": ""},
        fails=OTHER_OPS,
    ),
    wrong(
        "fuse_cast_norms",
        "any strides",
        {" and example_value(product).is_contiguous()": ""},
        fails="a result that is not contiguous",
    ),
    wrong(
        "fuse_cast_norms",
        "only `to`",
        {"op_name(down) not in CASTS": 'op_name(down) != "to"'},
        fails="other spellings",
    ),
    wrong(
        "fuse_cast_norms",
        "the pattern alone",
        {
            DTYPES + "dtype_of(down) != dtype": "False",
            " or dtype_of(up) != torch.float32": "",
            GUARDS: "weight is not None",
        },
        fails=WEIGHTS,
        textbook=True,
    ),
    wrong(
        "fuse_cast_norms",
        "a fixed eps",
        {"x, weight, eps)": "x, weight, 1e-6)"},
        fails="other spellings",
    ),
    wrong(
        "fuse_cast_norms",
        "writes before the second cast only",
        {"is_undisturbed(up, product)": "is_undisturbed(up, down)"},
        fails="a write after the first cast",
    ),
    wrong(
        "fuse_cast_norms",
        "integers too",
        {DTYPES: "dtype == torch.float64 or "},
        fails="casts to other dtypes",
    ),
    wrong(
        "fuse_cast_norms",
        "the strides of x",
        {"example_value(product)": "example_value(x)"},
        fails="other spellings",
    ),
    right(
        "fuse_cast_norms",
        "upwards from the product, sharing allowed",
        """
        def fuse_cast_norms(gm):
            units = {m[2]: m[:2] for m in map(match_unit, calls(gm)) if m}
            uncast = lambda n: n.args[0] if op_name(n) in CASTS else None
            done = 0
            for product in calls(gm):
                for down in product.all_input_nodes:
                    w = other_factor(product, down)
                    if w is None or uncast(down) not in units:
                        continue
                    up, eps = units[uncast(down)]
                    x = uncast(up)
                    if x is None or not dtype_of(x).is_floating_point or dtype_of(x).itemsize > 4:
                        continue
                    kinds = dtype_of(up), dtype_of(down), dtype_of(w), shape_of(w)
                    if kinds == (torch.float32, dtype_of(x), dtype_of(x), shape_of(x)[-1:]):
                        if is_undisturbed(up, product) and example_value(product).is_contiguous():
                            replace_with(product, rms_norm, x, w, eps=eps)
                            done += 1
                            break
            tidy(gm)
            return done
        """,
    ),
    wrong(
        "undo_inplace_adds",
        "inputs too",
        {'memory == "inputs"': "not memory"},
        fails="a write to an input",
    ),
    wrong(
        "undo_inplace_adds",
        "only the input itself",
        {'memory == "inputs"': 'a.op == "placeholder"'},
        fails="a write to an input",
    ),
    wrong(
        "undo_inplace_adds",
        "only the node's own users",
        {UNSEEN: "a not in read_later"},
        fails="a view from before the write",
    ),
    wrong(
        "undo_inplace_adds",
        "a single user",
        {UNSEEN: "len(a.users) == 1"},
        fails="a write to a part",
    ),
    wrong(
        "undo_inplace_adds",
        "only other nodes",
        {"in read_later)": "in read_later if earlier is not a)"},
        fails="the old node is read later",
    ),
    wrong(
        "undo_inplace_adds",
        "the output is no reader",
        {"u > node for": 'u > node and u.op != "output" for'},
        fails="a view from before the write",
    ),
    wrong(
        "undo_inplace_adds",
        "drops alpha",
        {", alpha=alpha": ""},
        fails="methods and earlier readers",
    ),
    wrong(
        "undo_inplace_adds",
        "any dtype",
        {"not same_kind(a, b) or ": ""},
        fails="a sum that would be promoted",
    ),
    wrong(
        "undo_inplace_adds",
        "every one",
        {'not same_kind(a, b) or memory == "inputs"': "False", UNSEEN: "True"},
        fails="the old node is read later",
        textbook=True,
    ),
    wrong(
        "undo_inplace_adds",
        "any strides",
        {" and example_value(a).is_contiguous()": ""},
        fails="a sum that would get other strides",
    ),
    right(
        "undo_inplace_adds",
        "scans what follows, and retargets",
        """
        def undo_inplace_adds(gm):
            nodes, changed = list(gm.graph.nodes), []
            for at, node in enumerate(nodes):
                if op_name(node) == "add_":
                    given = arguments(node)
                    own = memory_of(given["input"])
                    older = {memory_of(i) for n in nodes[at + 1 :] for i in n.all_input_nodes if i in nodes[:at]}
                    if own not in older | {"inputs"} and example_value(node).is_contiguous() and dtype_of(given["other"]) in (None, dtype_of(node)):
                        changed.append((node, given))
            for node, given in changed:
                node.op, node.target = "call_function", torch.add
                node.args, node.kwargs = (), given
            tidy(gm)
            return len(changed)
        """,
    ),
    wrong(
        "choose_passes",
        "mine last",
        {
            "[undo_inplace_adds, fuse_cast_norms, *STARTER]": "[*STARTER, undo_inplace_adds, fuse_cast_norms]"
        },
        fails="a resnet on its own",
    ),
    wrong(
        "choose_passes",
        "opens too soon",
        {TUNING: "open_kernels, put_channels_last, pack_linears"},
        fails="a llama for inductor",
    ),
    wrong("choose_passes", "never opens", {", open_kernels]": "]"}, fails="a llama for inductor"),
    wrong(
        "choose_passes",
        "channels as they were",
        {TUNING: "pack_linears, open_kernels"},
        fails="a resnet for inductor",
    ),
    wrong(
        "choose_passes",
        "one list for both",
        {" if for_inductor else fusing": ""},
        fails="a llama on its own",
    ),
    right(
        "choose_passes",
        "nothing to open",
        {"[*fusing, *packing]": "(pack_linears, STARTER[0], undo_inplace_adds, put_channels_last)"},
    ),
    wrong(
        "find_culprit",
        "one by one",
        {SEARCH: "next(n for n in range(len(passes) + 1) if goes_wrong(n))"},
        fails="each of twenty in turn",
        textbook=True,
    ),
    wrong("find_culprit", "off by one", {"fewest - 1": "fewest"}, fails="the planted miscompile"),
    wrong(
        "find_culprit",
        "errors escape",
        {"except Exception": "except KeyError"},
        fails="a pass that makes the model raise",
    ),
    wrong(
        "find_culprit",
        "blames the first",
        {'raise ValueError("The model is wrong with no pass at all.")': "return 0"},
        fails="wrong from the start",
    ),
    wrong("find_culprit", "always blames one", {"return None": "pass"}, fails="nothing is wrong"),
    wrong(
        "find_culprit",
        "looks the pass up",
        {"fewest - 1": "passes.index(passes[fewest - 1])"},
        fails="a pass that comes twice",
    ),
    right(
        "find_culprit",
        "both ends first",
        """
        def find_culprit(passes, is_right):
            def ok(n):
                try:
                    return is_right(tuple(passes)[:n])
                except Exception:
                    return False

            good, bad = 0, len(passes)
            if not ok(good):
                raise ValueError
            if ok(bad):
                return None
            while bad - good > 1:
                middle = (good + bad + 1) // 2
                good, bad = (middle, bad) if ok(middle) else (good, middle)
            return good
        """,
    ),
    wrong(
        "time_fairly",
        "the mean",
        {"statistics.median": "statistics.mean"},
        fails="a lucky call and a slow one",
    ),
    wrong(
        "time_fairly", "the best", {"statistics.median": "min"}, fails="a lucky call and a slow one"
    ),
    wrong(
        "time_fairly",
        "the lower median",
        {"statistics.median": "statistics.median_low"},
        fails="a lucky call and a slow one",
    ),
    wrong(
        "time_fairly",
        "one after another",
        {
            TURNS: "[dict(zip(candidates, t)) for t in zip(*[[timed(n)[0] for _ in range(rounds)] for n in candidates])]"
        },
        fails="the candidates take turns",
    ),
    wrong(
        "time_fairly",
        "no comparison",
        {"disagreement(expected, result)": "None"},
        fails="a fast candidate that is wrong",
    ),
    wrong(
        "time_fairly",
        "exact comparison",
        {"disagreement(expected, result)": "not torch.equal(expected, result)"},
        fails="a fast candidate that is wrong",
    ),
    wrong(
        "time_fairly",
        "with gradients",
        {"    @torch.no_grad()\n": ""},
        fails="no gradients are recorded",
    ),
    wrong(
        "time_fairly",
        "compares the last only",
        {"in first.items():\n        if": "in list(first.items())[-1:]:\n        if"},
        fails="a fast candidate that is wrong",
    ),
    wrong(
        "time_fairly",
        "the first by name",
        {"next(iter(first.values()))": "first[min(first)]"},
        fails="the first candidate is the baseline",
    ),
    right(
        "time_fairly",
        "one loop, in changing order",
        """
        def time_fairly(candidates, x, rounds, clock=time.perf_counter):
            log, names, baseline = {name: [] for name in candidates}, list(candidates), None
            with torch.inference_mode():
                for turn in range(rounds + 1):
                    for name in names[::-1] if turn % 2 else names:
                        t = clock()
                        y = candidates[name](x)
                        log[name].append(clock() - t)
                        baseline = y if baseline is None else baseline
                        if turn == 0 and disagreement(baseline, y) is not None:
                            raise ValueError(name)
            return {name: [t[0], statistics.median(t[1:])] for name, t in log.items()}
        """,
    ),
    right(
        "why_missed",
        "from the lesson alone",
        """
        def why_missed(gm: GraphModule, names: Sequence[str]) -> Counter[tuple[str, str]]:
            missed = Counter()
            for node in calls(gm):
                if op_name(node) != names[0]:
                    continue
                for wanted in names[1:]:
                    if len(node.users) != 1:
                        missed[wanted, f"{len(node.users)} users"] += 1
                        break
                    [node] = node.users
                    found = "output" if node.op == "output" else op_name(node)
                    if found != wanted:
                        missed[wanted, found] += 1
                        break
            return missed
        """,
    ),
    right(
        "fuse_cast_norms",
        "from the lesson alone",
        """
        def fuse_cast_norms(gm: GraphModule) -> int:
            count = 0
            for node in calls(gm):
                if not (found := match_unit(node)):
                    continue
                up, eps, unit = found
                if op_name(up) not in CASTS or dtype_of(up) != torch.float32 or len(unit.users) != 1:
                    continue
                x, [down] = source_of(up), unit.users
                if dtype_of(x) not in (torch.float32, torch.bfloat16, torch.float16):
                    continue
                if op_name(down) not in CASTS or source_of(down) is not unit or dtype_of(down) != dtype_of(x) or len(down.users) != 1:
                    continue
                [product] = down.users
                weight = other_factor(product, down)
                if not isinstance(weight, Node) or dtype_of(weight) != dtype_of(x) or shape_of(weight) != shape_of(x)[-1:]:
                    continue
                if example_value(product).is_contiguous() and is_undisturbed(up, product):
                    replace_with(product, rms_norm, x, weight, eps)
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "undo_inplace_adds",
        "from the lesson alone",
        """
        def undo_inplace_adds(gm: GraphModule) -> int:
            count = 0
            for node in calls(gm):
                if op_name(node) != "add_":
                    continue
                given = arguments(node)
                given = given if isinstance(given, Mapping) else vars(given)
                a, b = given["input"], given["other"]
                if not all(isinstance(t, Node) and isinstance(example_value(t), Tensor) for t in (a, b)):
                    continue
                if not same_kind(a, b) or not example_value(a).is_contiguous() or memory_of(a) == "inputs":
                    continue
                older = [n for n in gm.graph.nodes if n < node and memory_of(n) == memory_of(a)]
                if any(node < user for n in older for user in n.users):
                    continue
                replace_with(node, torch.add, a, b, alpha=given["alpha"])
                count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "choose_passes",
        "from the lesson alone",
        """
        def choose_passes(for_inductor: bool) -> list[Pass]:
            passes = [undo_inplace_adds, *STARTER, fuse_cast_norms]
            if for_inductor:
                passes += [put_channels_last, pack_convolutions, pack_linears, open_kernels]
            return passes
        """,
    ),
    right(
        "find_culprit",
        "from the lesson alone",
        """
        def find_culprit(passes: Sequence[Pass], is_right: Callable[[Sequence[Pass]], bool]) -> int | None:
            def right(n):
                try:
                    return is_right(passes[:n])
                except Exception:
                    return False

            if not right(0):
                raise ValueError("The model is wrong with no passes.")
            if right(len(passes)):
                return None
            good, bad = 0, len(passes)
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if right(middle) else (good, middle)
            return good
        """,
    ),
    right(
        "time_fairly",
        "from the lesson alone",
        """
        def time_fairly(
            candidates: Mapping[str, Callable[[Tensor], Tensor]],
            x: Tensor,
            rounds: int,
            clock: Callable[[], float] = time.perf_counter,
        ) -> dict[str, tuple[float, float]]:
            times = {name: [] for name in candidates}
            with torch.no_grad():
                for turn in range(1 + rounds):
                    for place, (name, f) in enumerate(candidates.items()):
                        start = clock()
                        result = f(x)
                        times[name].append(clock() - start)
                        if turn == 0 and place == 0:
                            baseline = result
                        elif turn == 0 and (found := disagreement(baseline, result)) is not None:
                            raise ValueError(f"{name} returns {found}")
            return {name: (t[0], statistics.median(t[1:])) for name, t in times.items()}
        """,
    ),
]
