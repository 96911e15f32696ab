"""Wrong and alternative answers to lab 23."""

from tests.answers import costly, right, wrong

SLICES = """
def cached_attention(q, k, v, cache, sequences, positions):
    cache.keys[sequences, positions], cache.values[sequences, positions] = k, v
    rows = []
    for row in range(len(q)):
        past = sequences[row].item(), slice(positions[row].item() + 1)
        keys, values = cache.keys[past].transpose(0, 1), cache.values[past].transpose(0, 1)
        rows.append(F.scaled_dot_product_attention(q[row, :, None], keys, values, enable_gqa=True))
    return torch.stack(rows).squeeze(2)
"""
ADDS_A_MASK = """
def cached_attention(q, k, v, cache, sequences, positions):
    cache.keys.index_put_((sequences, positions), k)
    cache.values.index_put_((sequences, positions), v)
    keys, values = (
        t.index_select(0, sequences).permute(0, 2, 1, 3).repeat_interleave(q.size(1) // k.size(1), 1)
        for t in (cache.keys, cache.values)
    )
    bias = torch.where(torch.arange(keys.size(2)) > positions[:, None], -torch.inf, 0.0)
    return F.scaled_dot_product_attention(q[:, :, None], keys, values, bias[:, None, None])[:, :, 0]
"""
BY_PAIRS = """
def choose_cuts(gm):
    from itertools import combinations
    nodes, cuts = list(gm.graph.nodes), []

    def is_safe(index):
        later = nodes[index + 1:]
        values = [example_value(n) for n in nodes[:index + 1] if set(n.users) & set(later)]
        if not all(isinstance(value, Tensor) for value in values):
            return False
        written = {storage_id(example_value(t)) for n in later for t in written_by(n)}
        return not any(a == b and a in written for a, b in combinations(map(storage_id, values), 2))

    for start in (index for index, node in enumerate(nodes) if is_attention(node)):
        cuts += [nodes[i] for i in range(start, len(nodes) - 2) if is_safe(i)][:1]
    return list(dict.fromkeys(cuts))
"""
AS_TEXT = """
def piece_key(piece, inputs):
    import copy
    graph = copy.deepcopy(piece.graph)
    for number, node in enumerate(graph.nodes):
        node.name = f"n{number}"
        if node.op == "placeholder":
            node.target = node.name
    shared = [[storage_id(a) == storage_id(b) for a in inputs] for b in inputs]
    kinds = [(type(t), t.size(), t.stride(), t.dtype, t.device, t.requires_grad) for t in inputs]
    return graph.python_code("self").src + str(shared) + str(kinds)
"""
OPS_AND_SHAPES = """
def piece_key(piece, inputs):
    return tuple(node.target for node in calls(piece)), tuple((t.shape, t.dtype) for t in inputs)
"""
BEST_OF_THREE = """
def plan_memory(sizes, lives):
    def in_order(key):
        offsets = {}
        for new in sorted(sizes, key=key):
            life, offset = lives[new], 0
            met = [b for b in offsets if max(life[0], lives[b][0]) <= min(life[-1], lives[b][-1])]
            for other in sorted(met, key=offsets.get):
                if offsets[other] < offset + sizes[new]:
                    offset = max(offset, offsets[other] + sizes[other])
            offsets[new] = offset
        return offsets

    keys = lambda b: -sizes[b], lambda b: lives[b].start, lambda b: -sizes[b] * len(lives[b])
    return min(map(in_order, keys), key=lambda plan: max(plan[b] + sizes[b] for b in sizes))
"""
POOLED = """
def plan_memory(sizes, lives):
    from course_utils.labs.buffers import pooled_by_size
    return pooled_by_size(sizes, lives)
"""
ON_DEMAND = """
def padded_replay(step, sizes, padding):
    recordings = {}

    def replayed(*inputs):
        rows = len(inputs[0])
        if rows > max(sizes):
            return step(*inputs)
        size = next(size for size in sorted(sizes) if size >= rows)
        padded = [torch.cat([x, row.expand(size - rows, *row.shape)]) for x, row in zip(inputs, padding)]
        if size in recordings:
            for memory, x in zip(recordings[size].inputs, padded):
                memory.copy_(x)
            recordings[size].replay()
        else:
            recordings[size] = Recording(step, *padded)
        return recordings[size].result[:rows].clone()

    return replayed
"""
LARGEST_FIRST = "key=lambda buffer: -sizes[buffer]"
NUMBERED = '{"node": numbers[operand]}'
REFILL = "memory[rows:size] = row"

ANSWERS = [
    wrong(
        "cached_attention", "slices", SLICES, fails="one graph for every position", textbook=True
    ),
    wrong(
        "cached_attention",
        "blind to itself",
        {"<= positions": "< positions"},
        fails="one token at a time",
    ),
    wrong("cached_attention", "no mask", {"values, seen,": "values,"}, fails="one token at a time"),
    wrong(
        "cached_attention",
        "row i is sequence i",
        {"keys[sequences].": "keys[: len(q)]."},
        fails="sequences of different lengths",
    ),
    wrong(
        "cached_attention",
        "as many heads",
        {", enable_gqa=True": ""},
        fails="heads that share keys",
    ),
    right("cached_attention", "adds a mask", ADDS_A_MASK),
    wrong(
        "choose_cuts",
        "straight after each",
        {"is_due and is_safe(node)": "is_due"},
        fails="inside autocast",
        textbook=True,
    ),
    wrong(
        "choose_cuts",
        "an empty piece",
        {"calls(gm)[:-1]": "calls(gm)"},
        fails="attention is the last call",
    ),
    wrong(
        "choose_cuts",
        "gives up at once",
        {"is_due or is_attention": "is_attention"},
        fails="several results",
    ),
    wrong(
        "choose_cuts",
        "no aliases",
        {"n > 1 and": "False and"},
        fails="a view of a cache that is written later",
    ),
    wrong(
        "choose_cuts", "any write bars", {"n > 1 and": ""}, fails="shared memory that does no harm"
    ),
    wrong(
        "choose_cuts",
        "past writes bar",
        {"last_write.get(place, cut) > cut": "place in last_write"},
        fails="shared memory that does no harm",
    ),
    right("choose_cuts", "by pairs", BY_PAIRS),
    wrong("piece_key", "ops and shapes", OPS_AND_SHAPES, fails="other wiring", textbook=True),
    wrong(
        "piece_key",
        "the code",
        "def piece_key(piece, inputs): return piece.code",
        fails="other operations",
    ),
    wrong(
        "piece_key",
        "bare numbers",
        {NUMBERED: "numbers[operand]"},
        fails="a number is not a node",
    ),
    wrong(
        "piece_key",
        "no keywords",
        {"(node.args, node.kwargs)": "node.args"},
        fails="other arguments",
    ),
    wrong(
        "piece_key",
        "equal constants",
        {NUMBERED: "str(numbers[operand])", "repr(operands)": "operands"},
        fails="constants that python calls equal",
    ),
    wrong("piece_key", "no strides", {"t.stride(), ": ""}, fails="other kinds of input"),
    wrong(
        "piece_key",
        "by address",
        {"storage_id(tensor)": "tensor.data_ptr()"},
        fails="inputs that share memory",
    ),
    right("piece_key", "as text", AS_TEXT),
    wrong(
        "plan_memory",
        "all at 0",
        "def plan_memory(sizes, lives): return dict.fromkeys(sizes, 0)",
        fails="a unet",
    ),
    wrong(
        "plan_memory",
        "frees a step early",
        {"life.start, life.stop))": "life.start, life.stop - 1))"},
        fails="thirty layers of a transformer",
    ),
    wrong(
        "plan_memory",
        "any gap will do",
        {"offset + size <= low": "offset < low"},
        fails="a densenet",
    ),
    wrong(
        "plan_memory",
        "unaligned",
        {"max(offset, high)": "max(offset, high + 1)"},
        fails="a mobilenet",
    ),
    costly("plan_memory", "the naive plan", POOLED, earns=(0, 0)),
    costly(
        "plan_memory",
        "as an allocator would",
        {LARGEST_FIRST: "key=lambda buffer: lives[buffer].start"},
        earns=(0.6, 0.85),
    ),
    right("plan_memory", "best of three", BEST_OF_THREE),
    wrong(
        "padded_replay",
        "no recording",
        "def padded_replay(step, sizes, padding): return step",
        fails="the same size again",
    ),
    wrong(
        "padded_replay",
        "a view of the result",
        {".clone()": ""},
        fails="results that the caller keeps",
    ),
    wrong("padded_replay", "stale rows", {REFILL: "pass"}, fails="fewer rows than last time"),
    wrong("padded_replay", "zeros", {REFILL: "memory[rows:size] = 0"}, fails="each row acts once"),
    wrong(
        "padded_replay",
        "copies in and replays",
        {REFILL: "pass", ".clone()": ""},
        fails="a batch that drains (hidden)",
        textbook=True,
    ),
    wrong(
        "padded_replay",
        "the first that fits",
        {
            "min((size for size in recordings if size >= rows), default=None)": "next((size for size in recordings if size >= rows), None)"
        },
        fails="the smallest size that fits",
    ),
    wrong(
        "padded_replay",
        "records and replays",
        ON_DEMAND.replace("*padded)\n", "*padded)\n            recordings[size].replay()\n"),
        fails="each row acts once",
    ),
    right("padded_replay", "on demand", ON_DEMAND),
]
