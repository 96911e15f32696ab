"""Visible cases of lab 23."""

import copy
from collections import Counter
from collections.abc import Hashable

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import GraphModule, Node, symbolic_trace
from torch.fx.experimental.symbolic_shapes import free_symbols

from course_utils.compiler.piecewise import is_attention
from course_utils.graphs import Tracker, calls, capture, example_value, op_name
from course_utils.harness.expect import expect, expect_close, expect_equal, is_equal, require
from course_utils.harness.inputs import matrix, normal
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.costs import by_cost
from course_utils.labs.buffers import (
    arena_bytes,
    densenet,
    flaw_in,
    mobilenet,
    pooled_by_size,
    transformer,
    unet,
)
from course_utils.labs.decoding import Cache
from course_utils.torch_private import fresh_compiler, tree_leaves

LAB = Lab(
    "23_decoding",
    makers={"x": normal(1, 2, 4, 4), "cache": normal(3, 2, 4, 4), "a": matrix, "b": matrix},
)
cached_attention = LAB.exercise("cached_attention", points=3)
choose_cuts = LAB.exercise("choose_cuts", points=4)
piece_key = LAB.exercise("piece_key", points=4)
plan_memory = LAB.exercise("plan_memory", points=5)
padded_replay = LAB.exercise("padded_replay", points=4)
LAB.question("what_limits_a_token", points=2)


# cached_attention

SEQUENCES, CAPACITY, HEADS, HEAD_SIZE = 3, 8, 6, 4


def _expect_decoding(attend, steps, key_heads: int, leftovers: float) -> None:
    """Against causal attention over whole sequences."""
    q = torch.randn(SEQUENCES, CAPACITY, HEADS, HEAD_SIZE)
    k, v = torch.randn(2, SEQUENCES, CAPACITY, key_heads, HEAD_SIZE)
    by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    whole = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
    cache = Cache(*k.shape)
    keys, values = (each.normal_().mul_(leftovers) for each in (cache.keys, cache.values))
    expected = keys.clone(), values.clone()
    for number, rows in enumerate(steps):
        where = tuple(map(torch.tensor, zip(*rows, strict=True)))
        result = attend(q[where], k[where], v[where], cache, *(each.clone() for each in where))
        expect_close(result, whole.transpose(1, 2)[where], f"In step {number}, the result")
        require(cache.keys is keys and cache.values is values, "The cache has new tensors.")
        expected[0][where], expected[1][where] = k[where], v[where]
        expect_close((keys, values), expected, f"After step {number}, the cache")


def decodes(key_heads: int = HEADS, leftovers: float = 0, compiled: bool = False) -> Judge:
    def try_on(answer, program: Program) -> None:
        if not compiled:
            return _expect_decoding(answer, program.function(), key_heads, leftovers)
        tracker = Tracker()
        with fresh_compiler():
            attend = torch.compile(answer, backend=tracker, fullgraph=True)
            _expect_decoding(attend, program.function(), key_heads, leftovers)
        expect_equal(len(tracker.graphs), 1, "the number of graphs")
        nodes = calls(tracker.graphs[0])
        values = tree_leaves([example_value(node) for node in nodes])
        is_fixed = not free_symbols(
            [v for v in values if isinstance(v, torch.Tensor | torch.SymInt)]
        )
        expect(is_fixed, "The graph has a size or a number that depends on a tensor's values.")
        expect_equal(sum(map(is_attention, nodes)), 1, "the number of calls of attention")

    return Judge(try_on, caption="The rows of each step, as (sequence, position):")


@cached_attention.case(decodes())
def one_token_at_a_time():
    """A row sees its own key, and the earlier ones. Which dimensions does attention take for T?"""
    return [[(0, position)] for position in range(CAPACITY)]


@cached_attention.case(decodes(leftovers=50))
def sequences_of_different_lengths():
    """Row i need not be of sequence i. And past its position, the cache need not hold zeros."""
    return [[(2, 0)], [(2, 1)], [(0, 0), (2, 2)], [(2, 3), (1, 0), (0, 1)]]


@cached_attention.case(decodes())
def a_prompt_in_one_step():
    """A row may need a key that comes in the same call, even in a later row."""
    return [[(1, 2), (1, 0), (1, 1)], [(0, 0), (1, 3), (0, 1)]]


@cached_attention.case(decodes(key_heads=2))
def heads_that_share_keys():
    """With six heads and two of keys, the first three share the first."""
    return [[(0, 0), (0, 1)], [(0, 2)]]


@cached_attention.case(decodes(compiled=True), weight=3)
def one_graph_for_every_position():
    """A position may decide which values count, but no shape, and nothing that Python does."""
    return [[(0, position), (2, position)] for position in range(4)]


# choose_cuts


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def cuts_after(**numbers: list[int]) -> Judge:
    """For an op's name, which of its calls end a piece, counting from 0."""

    def try_on(answer, program: Program) -> None:
        gm, by_name = program.prepared, dict[str, list[Node]]()
        for node in (nodes := calls(gm)):
            by_name.setdefault("attention" if is_attention(node) else op_name(node), []).append(
                node
            )
        expected = sorted(by_name[name][n] for name, some in numbers.items() for n in some)
        cuts = answer(gm)
        require(calls(gm) == nodes, "The graph has been changed.")
        are_calls = isinstance(cuts, list) and all(type(c) is Node and c in nodes for c in cuts)
        require(are_calls, "The result must be a list of the graph's calls.")
        expect_equal([cut.name for cut in cuts], [cut.name for cut in expected], "the cuts")

    return Judge(try_on, prepare=lambda program: capture(program.function, *program.args)[0])


@choose_cuts.case(cuts_after(attention=[0, 1]))
def two_blocks(x):
    """The residual and the result of attention both cross each cut, and that does no harm."""
    for _ in range(2):
        x = x + attend(x.tanh()).sin()
    return x


@choose_cuts.case(cuts_after(attention=[0]))
def attention_is_the_last_call(x):
    """No piece is empty."""
    return attend(attend(x).exp())


@choose_cuts.case(cuts_after(_exit_autocast=[0]), weight=2)
def inside_autocast(x):
    """Look at the graph: what does the call that leaves the block take as its argument?"""
    with torch.autocast("cpu", enabled=False):
        y = attend(x).exp()
        y = attend(y).sin()
    return y + x


@choose_cuts.case(cuts_after(add_=[0]), weight=2)
def a_view_of_a_cache_that_is_written_later(x, cache):
    """A piece that got both `first` and `cache` could not know that they are the same memory."""
    first = cache[:1]
    y = attend(x).exp()
    cache.add_(y)
    return first * 2


@choose_cuts.case(cuts_after(attention=[0, 1]))
def shared_memory_that_does_no_harm(x, cache):
    """Two names matter only if a write is still to come, and a write only if there are two."""
    cache.add_(1)
    first, total = cache[:1], x.exp()
    total.view(-1).mul_(2)
    y = attend(x) + first
    total.add_(attend(y))
    return total + cache + first


@choose_cuts.case(cuts_after(getitem=[1]), weight=2)
def several_results(x):
    """One obstacle may end where another begins. What is the value of the call of `sort`?"""
    y = x.exp()
    flipped = y.transpose(2, 3)
    mixed = attend(x)
    values, order = flipped.sort()
    return y.mul_(mixed) + values + order


# piece_key


def _twin(piece: GraphModule, inputs):
    """The same piece in another layer: other names, other tensors and other values."""
    graph, others = copy.deepcopy(piece.graph), copy.deepcopy(inputs)
    for node in graph.nodes:
        node.name = f"later_{node.name}"
        if node.op == "placeholder":
            node.target = node.name
    for tensor in others:
        tensor.detach().add_(1)
    return GraphModule(piece, graph), others


def _tells_apart(answer, program: Program) -> None:
    keys: list[Hashable] = []
    for function, *inputs in program.function(*program.args):
        piece = symbolic_trace(function)
        twin, code = _twin(piece, inputs), str(piece.graph)
        key = answer(piece, inputs)
        require(str(piece.graph) == code, "The piece has been changed.")
        require(_has_a_hash(key), "The key cannot be hashed. Is there a list or a slice in it?")
        is_shared = is_equal(answer(*twin), key)
        require(is_shared, "A copy of a piece, with other names and values, gets another key.")
        for number, other in enumerate(keys):
            expect(not is_equal(key, other), f"Pieces {number} and {len(keys)} get the same key.")
        keys.append(key)


def _has_a_hash(key: Hashable) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


tells_apart = Judge(_tells_apart, caption="No two of these pieces, from 0 on, may share a key:")


@piece_key.case(tells_apart)
def other_operations(a):
    """What a call calls is part of the piece. What a node is named is not."""
    return [(lambda x: torch.sin(x).neg(), a), (lambda x: torch.cos(x).neg(), a)]


@piece_key.case(tells_apart)
def other_wiring(a, b):
    """The same calls may take other operands, and a piece may return other results."""
    return [
        (lambda x, y: (x - y, x.exp()), a, b),
        (lambda x, y: (y - x, x.exp()), a, b),
        (lambda x, y: (y - x, x.exp())[::-1], a, b),
    ]


@piece_key.case(tells_apart)
def other_arguments(a):
    """A constant may be a keyword, or lie deep in a tuple."""
    return [
        (lambda x: x[:, 1:].sum(dim=0), a),
        (lambda x: x[:, 2:].sum(dim=0), a),
        (lambda x: x[:, 2:].sum(dim=1), a),
    ]


@piece_key.case(tells_apart, weight=2)
def constants_that_python_calls_equal(a):
    """What dtype does each give? And what is 1 / -0.0?"""

    def times(number):
        return lambda x: (x > 0) * number

    return [(times(number), a) for number in (0, 0.0, -0.0, False)]


@piece_key.case(tells_apart)
def a_number_is_not_a_node(a, b):
    """If your key has a number in a node's place, can it be told from a constant?"""
    return [(lambda x, y: x + y, a, b), (lambda x, y: x + 1, a, b), (lambda x, y: x + 2, a, b)]


@piece_key.case(tells_apart, weight=2)
def other_kinds_of_input(a):
    """Generated code has the layout written into it, and freezing takes only parameters."""
    kinds = a, a[:2], a.t(), a.double(), a.clone().requires_grad_(), nn.Parameter(a.clone(), False)
    return [(lambda x: x.exp(), kind) for kind in kinds]


@piece_key.case(tells_apart, weight=2)
def inputs_that_share_memory(a, b):
    """Two tensors may be different objects, with different first elements, on one storage."""
    return [(lambda x, y: x[0] + y, a[1:], other[:-1]) for other in (a, b)]


# plan_memory


def _bytes_of_the_arena(answer, program: Program) -> int:
    sizes, lives = program.prepared
    offsets = answer(dict(sizes), dict(lives))
    expect(not (flaw := flaw_in(sizes, lives, offsets)), flaw)
    return arena_bytes(sizes, offsets)


def plans(reference: int = 0) -> Judge:
    return by_cost(_bytes_of_the_arena, pooled_by_size, "bytes", reference, lambda p: p.function())


@plan_memory.case(plans(reference=2_228_224))
def thirty_layers_of_a_transformer():
    """A buffer is live in the step that writes it and in the last one that reads it."""
    return transformer(30, tokens=128, width=576, hidden=1536, key_width=192).for_inference()


@plan_memory.case(plans(reference=33_554_432), weight=2)
def a_unet():
    """Draw your plan. Which buffer made the arena grow, and what was in its way?"""
    return unet(side=256, channels=[32, 64, 128, 256]).for_inference()


@plan_memory.case(plans(reference=6_021_120))
def a_mobilenet():
    """A dead buffer's place can hold several smaller ones."""
    return mobilenet(side=112, stages=[(24, 2), (32, 3), (64, 4), (160, 3)]).for_inference()


@plan_memory.case(plans(reference=7_626_752))
def a_densenet():
    """Small buffers that live long can split the space that a large one needs."""
    return densenet(side=56, growth=32, blocks=[6, 12, 8]).for_inference()


@plan_memory.case(plans(reference=13_238_272))
def a_training_step():
    """Most of the forward pass stays live until the backward pass comes for it."""
    return transformer(3, tokens=128, width=576, hidden=1536, key_width=192).for_training()


# padded_replay

SPARE = 4  # the slot that padding may write to


def replays(writes: bool = False, keeps_results: bool = False) -> Judge:
    """The step notes its number of rows in Python, and in a tensor, which a replay writes too."""

    def try_on(answer, program: Program) -> None:
        sizes, counts = program.function()
        totals, expected = torch.zeros(SPARE + 1, 3), torch.zeros(SPARE, 3)
        rows_run, rows_in_python = torch.zeros((), dtype=torch.long), Counter[int]()

        def step(x, slots):
            rows_in_python[len(x)] += 1
            rows_run.fill_(len(x))
            if writes:
                totals.index_add_(0, slots, x.cos())
            return x.sin() + slots[:, None]

        replayed = answer(step, list(sizes), (torch.ones(3), torch.tensor(SPARE)))
        require(callable(replayed), "The result must be a function.")
        history = []
        for number, count in enumerate(counts):
            x, slots = torch.randn(count, 3), torch.randint(SPARE, (count,))
            given, right = (x.clone(), slots.clone()), x.sin() + slots[:, None]
            history.append((result := replayed(*given), right, given, (x, slots)))
            expect_close(result, right, f"The result of call {number}")
            size = min([size for size in sizes if size >= count], default=count)
            expect_equal(int(rows_run), size, f"the number of rows that ran in call {number}")
            expected.index_add_(0, slots, x.cos() * writes)
            expect_close(totals[:SPARE], expected, f"After call {number}, what the step writes to")
        for size in sizes:
            ran = rows_in_python[size]
            require(ran <= 1, f"The step's Python ran {ran} times on {size} rows.")
        for number, (result, right, given, originals) in enumerate(history):
            expect_close(given, originals, f"In the end, an input of call {number}")
            if keeps_results:
                expect_close(result, right, f"In the end, the result of call {number}")

    what = "adds the cosine of each row to its slot in a table" if writes else "writes to nothing"
    return Judge(try_on, caption=f"The sizes, and the rows of each call. The step {what}:")


@padded_replay.case(replays())
def the_same_size_again():
    """A replay reads the memory that it was recorded on, and that must not be the caller's."""
    return [4], [4, 4, 4]


@padded_replay.case(replays())
def the_smallest_size_that_fits():
    """The sizes come in any order, and the caller never sees a row of padding."""
    return [8, 1, 4], [3, 1, 5, 2, 8]


@padded_replay.case(replays())
def more_rows_than_any_size():
    """No recording can serve such a call."""
    return [2, 4], [3, 9, 5, 4]


@padded_replay.case(replays(keeps_results=True), weight=2)
def results_that_the_caller_keeps():
    """Whose memory is a slice of a recording's result?"""
    return [4], [3, 4, 3]


@padded_replay.case(replays(writes=True), weight=2)
def each_row_acts_once():
    """Recording runs the step too. And a row of zeros is a row like any other, for slot 0."""
    return [2, 4], [2, 2, 3, 3]


@padded_replay.case(replays(writes=True), weight=2)
def fewer_rows_than_last_time():
    """After a call with four rows, what is in the fourth during a call with three?"""
    return [4], [4, 3, 1]
