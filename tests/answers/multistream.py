from tests.answers import right, wrong

PRIORITY = "(slot.start, -ranks[slot.task])"
LATEST_FIRST = "sorted(needs[node], key=position.__getitem__, reverse=True)"

ANSWERS = [
    wrong(
        "predict_seconds",
        "a sum of the times",
        {"busiest = max(": "busiest = (lambda *times: sum(times))("},
        fails="a product is bound by its arithmetic",
    ),
    wrong(
        "predict_seconds",
        "latency for all",
        {"if sent else 0": "if True else 0"},
        fails="a pointwise op",
    ),
    wrong("predict_seconds", "views cost", {"is_view(node) or ": ""}, fails="two results"),
    wrong(
        "predict_seconds",
        "paid at the start too",
        {" or is_call(node, *COLLECTIVES)": ""},
        fails="a collective is paid at its wait",
    ),
    wrong(
        "critical_ranks",
        "a sum of the branches",
        {"max(after[need], ranks[name])": "after[need] + ranks[name]"},
        fails="two branches and a task on its own",
    ),
    wrong(
        "critical_ranks",
        "the last branch seen",
        {"max(after[need], ranks[name])": "ranks[name]"},
        fails="two branches and a task on its own",
    ),
    wrong(
        "critical_ranks",
        "recursion",
        """
        def critical_ranks(tasks):
            def rank(name):
                return tasks[name].seconds + max((rank(u) for u in tasks if name in tasks[u].needs), default=0)
            return {name: rank(name) for name in tasks}
        """,
        fails="three thousand steps",
    ),
    wrong(
        "list_schedule",
        "first come first served",
        {PRIORITY: "slot.start"},
        fails="the urgent task is listed last",
    ),
    wrong(
        "list_schedule",
        "longest first",
        {PRIORITY: "(slot.start, -tasks[slot.task].seconds)"},
        fails="the urgent task is listed last",
    ),
    wrong(
        "list_schedule",
        "rank before start",
        {PRIORITY: "(-ranks[slot.task], slot.start)"},
        fails="a low rank fills a gap",
    ),
    wrong(
        "list_schedule",
        "one lane of each kind",
        {"if kind == task.kind": "if lane == lanes.index(task.kind)"},
        fails="two compute lanes and a task of no length",
    ),
    wrong(
        "list_schedule",
        "needs need not end",
        {"slots[need].end": "slots[need].start"},
        fails="a transfer beside other work",
    ),
    wrong("choose_schedule", "any gain", {"0.95 * now": "now"}, fails="a gain of two percent"),
    wrong(
        "choose_schedule",
        "free handovers",
        {" + handovers * handover": ""},
        fails="a gain that the handovers eat up",
    ),
    wrong(
        "choose_schedule",
        "a handover for each pair",
        {"handovers += 1": "handovers += sum(lane[need] != lane[name] for need in task.needs)"},
        fails="two needs are one handover",
    ),
    wrong(
        "choose_schedule",
        "the last slot's end",
        {"max((slot.end for slot in slots), default=0)": "slots[-1].end"},
        fails="the longest task is not the last",
    ),
    wrong(
        "insert_events",
        "textbook",
        {
            LATEST_FIRST: "[n for n in node.all_input_nodes if n in position]",
            "position[need] <= seen.get(pair, -1)": "False",
        },
        fails="a need that is no input",
        textbook=True,
    ),
    wrong(
        "insert_events",
        "in the order listed",
        {LATEST_FIRST: "needs[node]"},
        fails="two needs on one lane",
    ),
    wrong(
        "insert_events",
        "one note for each lane",
        {"seen.get(pair, -1)": "seen.get(pair[1], -1)", "seen[pair] =": "seen[pair[1]] ="},
        fails="three lanes",
    ),
    wrong(
        "insert_events",
        "one wait for each pair of lanes",
        {"position[need] <= seen.get(pair, -1)": "pair in seen"},
        fails="the decoder with its products on a lane",
    ),
    wrong(
        "insert_events",
        "no record",
        {"add_record(need, need.name)": "pass"},
        fails="there and back",
    ),
    wrong(
        "missing_waits",
        "the lane's own set",
        {"defaultdict(frozenset)": "defaultdict(set)"},
        fails="the record comes too early",
    ),
    wrong(
        "missing_waits",
        "own calls only",
        {
            "told[node.args[0]] = ended[lane]": "told[node.args[0]] = frozenset(n for n in ended[lane] if lane_of(n) == lane)"
        },
        fails="news is passed on by a third lane",
    ),
    wrong(
        "missing_waits",
        "a wait forgets",
        {"ended[lane] |= told": "ended[lane] = told"},
        fails="news is passed on by a third lane",
    ),
    wrong(
        "missing_waits",
        "inputs only",
        {"for need in needs[node]": "for need in node.all_input_nodes"},
        fails="no events at all",
    ),
    wrong(
        "run_lanes",
        "no waiting",
        {"events[node.args[0]].wait()": "pass"},
        fails="two lanes wait for a slow call",
    ),
    wrong(
        "run_lanes", "errors are lost", {"raise errors[0]": "pass"}, fails="a call raises an error"
    ),
    wrong(
        "run_lanes",
        "on after an error",
        {"if errors:\n                    return": "pass"},
        fails="a call raises an error",
    ),
    wrong(
        "run_lanes", "no joining", {"thread.join()": "pass"}, fails="both lanes run to their ends"
    ),
    wrong(
        "run_lanes",
        "all on one thread",
        "def run_lanes(gm, execute): [execute(node) for node in calls(gm)]",
        fails="the lanes run at the same time",
    ),
    wrong(
        "predict_seconds",
        "latency on the link only",
        {
            "sent / machine.link)": "sent and machine.latency + sent / machine.link)",
            " + (machine.latency if sent else 0)": "",
        },
        fails="a gather on a fast link",
    ),
    wrong(
        "choose_schedule",
        "kinds for lanes",
        {"lane[need] != lane[name]": "tasks[need].kind != tasks[name].kind"},
        fails="a handover between two compute lanes",
    ),
    wrong(
        "insert_events",
        "a record for each wait",
        {"if need not in recorded": "if True"},
        fails="three lanes",
    ),
    wrong(
        "missing_waits",
        "an event is used up",
        {"|= told[node.args[0]]": "|= told.pop(node.args[0], frozenset())"},
        fails="two waits in a row and one event for two lanes",
    ),
    wrong(
        "run_lanes",
        "the last thread is joined",
        {"thread.join()": "threads[-1].join()"},
        fails="the first lane ends last",
    ),
    right(
        "predict_seconds",
        "term by term",
        """
        def predict_seconds(node, machine):
            if node.target in COLLECTIVES or is_view(node):
                return 0
            amounts = flops_of(node), sum(bytes_of(n) for n in {node, *node.all_input_nodes}), bytes_sent(node, machine.ranks)
            rates = machine.flops, machine.memory, machine.link
            return max(a * (1 / r) for a, r in zip(amounts, rates)) + machine.latency * (amounts[2] > 0) + machine.launch
        """,
    ),
    right(
        "critical_ranks",
        "with lists of users",
        """
        def critical_ranks(tasks):
            users, ranks = defaultdict(list), defaultdict(float)
            for name, task in tasks.items():
                for need in task.needs:
                    users[need].append(name)
            for name in list(tasks)[::-1]:
                ranks[name] = max([0] + [ranks[user] for user in users[name]]) + tasks[name].seconds
            return ranks
        """,
    ),
    right(
        "list_schedule",
        "a clock that jumps, and the last lane first",
        """
        def list_schedule(tasks, lanes):
            if any(task.kind not in lanes for task in tasks.values()):
                raise ValueError(f"No lane among {lanes} for {[t.kind for t in tasks.values()]}")
            ranks, now, slots, ends = critical_ranks(tasks), 0, [], {}
            while len(slots) < len(tasks):
                idle = {kind: lane for lane, kind in enumerate(lanes) if all(s.end <= now for s in slots if s.lane == lane)}
                ready = [n for n, t in tasks.items() if n not in ends and t.kind in idle and all(ends.get(m, 1e99) <= now for m in t.needs)]
                if ready:
                    name = max(reversed(ready), key=ranks.get)
                    ends[name] = now + tasks[name].seconds
                    slots.append(Slot(name, idle[tasks[name].kind], now, ends[name]))
                else:
                    now = min(end for end in ends.values() if end > now)
            return slots
        """,
    ),
    right(
        "choose_schedule",
        "with running totals",
        """
        def choose_schedule(tasks, slots, handover):
            from itertools import accumulate
            times = [0, *accumulate(task.seconds for task in tasks.values())]
            crossing = {s.task for s in slots for other in slots if other.task in tasks[s.task].needs and other.lane != s.lane}
            if (max(s.end for s in slots) + len(crossing) * handover) / times[-1] < 0.95:
                return slots
            return [Slot(name, 0, times[i], times[i + 1]) for i, name in enumerate(tasks)]
        """,
    ),
    right(
        "insert_events",
        "an event for each wait, and news passed on",
        """
        def insert_events(gm, needs):
            known, upto, count = defaultdict(set), {}, 0
            for node in calls(gm):
                mine = known[lane_of(node)]
                while late := [need for need in needs[node] if need not in mine]:
                    add_record(max(late), f"event {count}")
                    add_wait(node, f"event {count}")
                    mine |= upto[max(late)]
                    count += 1
                mine.add(node)
                upto[node] = set(mine)
            tidy(gm)
            return count
        """,
    ),
    right(
        "missing_waits",
        "paths in a graph",
        """
        def missing_waits(gm, needs):
            import networkx as nx
            order, last, records = nx.DiGraph(), {}, {}
            for node in calls(gm):
                order.add_edge(last.get(lane_of(node), "start"), node)
                last[lane_of(node)] = node
                if is_call(node, record_event):
                    records[node.args] = node
                if is_call(node, wait_event):
                    order.add_edge(records[node.args], node)
            return {(a, b) for b in needs for a in needs[b] if not nx.has_path(order, a, b)}
        """,
    ),
    right(
        "run_lanes",
        "a pool and futures",
        """
        def run_lanes(gm, execute):
            from concurrent.futures import Future, ThreadPoolExecutor
            events = {n.args: Future() for n in calls(gm) if is_call(n, record_event)}
            def run(nodes):
                try:
                    for node in nodes:
                        if is_call(node, record_event):
                            events[node.args].set_result(None)
                        elif is_call(node, wait_event):
                            events[node.args].result()
                        else:
                            execute(node)
                except Exception as error:
                    for node in nodes:
                        if is_call(node, record_event) and not events[node.args].done():
                            events[node.args].set_exception(error)
                    raise
            lanes = [[n for n in calls(gm) if lane_of(n) == lane] for lane in {lane_of(n) for n in calls(gm)}]
            with ThreadPoolExecutor(len(lanes)) as pool:
                list(pool.map(run, lanes))
        """,
    ),
    right(
        "predict_seconds",
        "from the lesson alone",
        """
        def predict_seconds(node: Node, machine: Machine) -> float:
            if is_view(node) or is_call(node, *COLLECTIVES):
                return 0.0
            sent = bytes_sent(node, machine.ranks)
            moved = bytes_of(node) + sum(map(bytes_of, node.all_input_nodes))
            return machine.launch + (machine.latency if sent else 0) + max(flops_of(node) / machine.flops, moved / machine.memory, sent / machine.link)
        """,
    ),
    right(
        "critical_ranks",
        "from the lesson alone",
        """
        def critical_ranks(tasks: Tasks) -> dict[Any, float]:
            after, ranks = defaultdict(float), {}
            for name, task in reversed(tasks.items()):
                ranks[name] = task.seconds + after[name]
                for need in task.needs:
                    after[need] = max(after[need], ranks[name])
            return ranks
        """,
    ),
    right(
        "list_schedule",
        "from the lesson alone",
        """
        def list_schedule(tasks: Tasks, lanes: Sequence[str]) -> list[Slot]:
            if any(t.kind not in lanes for t in tasks.values()):
                raise ValueError("no lane")
            ranks, free, done = critical_ranks(tasks), [0.0] * len(lanes), {}
            while len(done) < len(tasks):
                options = []
                for name, t in tasks.items():
                    if name not in done and all(n in done for n in t.needs):
                        for lane, kind in enumerate(lanes):
                            if kind == t.kind:
                                start = max([free[lane], *(done[n].end for n in t.needs)])
                                options.append(Slot(name, lane, start, start + t.seconds))
                best = min(options, key=lambda s: (s.start, -ranks[s.task]))
                done[best.task], free[best.lane] = best, best.end
            return list(done.values())
        """,
    ),
    right(
        "choose_schedule",
        "from the lesson alone",
        """
        def choose_schedule(tasks: Tasks, slots: Sequence[Slot], handover: float) -> list[Slot]:
            lane = {s.task: s.lane for s in slots}
            crossing = sum(any(lane[n] != lane[k] for n in t.needs) for k, t in tasks.items())
            if max((s.end for s in slots), default=0) + handover * crossing < 0.95 * sum(t.seconds for t in tasks.values()):
                return list(slots)
            out, now = [], 0.0
            for k, t in tasks.items():
                out.append(Slot(k, 0, now, now + t.seconds))
                now += t.seconds
            return out
        """,
    ),
    right(
        "insert_events",
        "from the lesson alone",
        """
        def insert_events(gm: GraphModule, needs: Needs) -> int:
            place = {n: i for i, n in enumerate(calls(gm))}
            waited, recorded, count = {}, set(), 0
            for call in place:
                for need in sorted(needs[call], key=place.get, reverse=True):
                    pair = lane_of(call), lane_of(need)
                    if pair[0] == pair[1] or waited.get(pair, -1) >= place[need]:
                        continue
                    if need not in recorded:
                        add_record(need, need.name)
                        recorded.add(need)
                    add_wait(call, need.name)
                    waited[pair] = place[need]
                    count += 1
            tidy(gm)
            return count
        """,
    ),
    right(
        "missing_waits",
        "from the lesson alone",
        """
        def missing_waits(gm: GraphModule, needs: Needs) -> set[tuple[Node, Node]]:
            known, events, missing = defaultdict(set), {}, set()
            for n in calls(gm):
                mine = known[lane_of(n)]
                if is_call(n, record_event):
                    events[n.args[0]] = set(mine)
                elif is_call(n, wait_event):
                    mine |= events[n.args[0]]
                else:
                    missing |= {(need, n) for need in needs[n] if need not in mine}
                    mine.add(n)
            return missing
        """,
    ),
    right(
        "run_lanes",
        "from the lesson alone",
        """
        from course_utils.graphs import find_calls

        def run_lanes(gm: GraphModule, execute: Callable[[Node], object]) -> None:
            lanes, errors = defaultdict(list), []
            for n in calls(gm):
                lanes[lane_of(n)].append(n)
            events = {n.args[0]: threading.Event() for n in find_calls(gm, record_event)}
            def work(nodes):
                try:
                    for n in nodes:
                        if errors:
                            return
                        if is_call(n, record_event):
                            events[n.args[0]].set()
                        elif is_call(n, wait_event):
                            events[n.args[0]].wait()
                        else:
                            execute(n)
                except Exception as e:
                    errors.append(e)
                    for event in events.values():
                        event.set()
            threads = [threading.Thread(target=work, args=[ns]) for ns in lanes.values()]
            for t in threads:
                t.start()
            for t in threads:
                t.join()
            if errors:
                raise errors[0]
        """,
    ),
]
