"""The kernels, the simulated ranks and the graph tools of labs 10 to 14."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from course_utils.graphs import compare, find_calls
from course_utils.judges.schedules import expect_feasible, expect_no_idling, expect_no_race
from course_utils.labs.multistream import sketch
from course_utils.ranks import can_run_ranks, run_on_ranks
from course_utils.serving import collectives, experts, kernels
from course_utils.serving.decoder import Decoder, Design, shard
from course_utils.serving.lanes import wait_event
from course_utils.serving.simulation import Traffic, simulate_ranks
from course_utils.serving.tasks import COMPUTE, LINK, Machine, Task
from course_utils.torch_private import fresh_compiler
from solutions import CompilerBackend
from solutions.multistream import critical_ranks, insert_events, list_schedule, missing_waits
from tests.support.programs import function_of, seeded

# Each takes 4 by 4 matrices a and b, and gives one.
EXPRESSIONS = [
    "a + b",
    "a * 0.0",
    "a * -0.0",
    "a.t()",
    "a.clone()",
    "a.t().contiguous()",
    "a.double().float()",
    "(a.reshape(2, 2, 4).sin() * b[0]).reshape(4, 4)",
    "F.silu(a) * b",
    "a * torch.rsqrt(a.pow(2).mean(-1, keepdim=True) + 0.5) * w[0]",
    "w[1] * ((s := a + b) * torch.rsqrt(s.pow(2).mean(-1, keepdim=True) + 0.5)) + s",
    "F.linear(a, w) * F.linear(a, v)",
    "F.linear(a, v, w[0])",
    "a * torch.arange(4).cos()",
    "w * 2",
    "torch.ones(4, 4)",
    "torch.cat([p.tanh() @ m for p, m in zip(a.split([1, 3]), (v, w))])",
    "torch.cat([a, b]).split([4, 4])[1]",
    "k.dequantize(k.quantize(x.t(), 0.1, 0), 0.1, 0, torch.float32)",
]
# A draw goes into x, where it stays in use: aot_autograd drops an unused one before any pass runs.
WRITES = [
    "x.add_(torch.rand(4, 4))",
    "k.write_cache(cache, a[:2] + 1, torch.arange(2))",
    "cache.copy_(b + 0)",
]
names = st.sampled_from(["x", "cache", "a", "b"])
statements = st.one_of(
    st.builds("a, b = {}, a".format, st.sampled_from(EXPRESSIONS)),
    st.builds("b = {}".format, st.sampled_from(EXPRESSIONS) | names),
    st.sampled_from(WRITES),
)


@pytest.mark.slow
@settings(seeded, max_examples=25)
@given(st.lists(statements, min_size=2, max_size=7), st.booleans(), st.booleans())
def test_the_backend_keeps_the_behaviour_of_generated_programs(lines, freezing, two_lanes):
    torch.manual_seed(0)
    weights = {name: nn.Parameter(torch.randn(4, 4) / 2) for name in "vw"}
    lines = ["a, b = x, x.cos()", *lines, "return a, b"]
    program = function_of("x, cache", lines, k=kernels, **weights)
    machine = Machine(lanes=(COMPUTE,) * (1 + two_lanes), handover=0)
    backend = CompilerBackend(freezing=freezing, machine=machine)
    with fresh_compiler(), torch.no_grad():
        compiled = torch.compile(program, backend=backend, fullgraph=True)
        assert compare(program, compiled, [torch.randn(4, 4), torch.randn(4, 4)]) is None


@st.composite
def needs_by_index(draw):
    count = draw(st.integers(1, 12))
    return [draw(st.sets(st.sampled_from(range(i)), max_size=3)) if i else () for i in range(count)]


@seeded
@given(needs_by_index(), st.randoms())
def test_a_schedule_is_feasible_and_within_the_greedy_bound(needs, random):
    kinds = COMPUTE, LINK
    tasks = {i: Task(random.randint(0, 5), n, random.choice(kinds)) for i, n in enumerate(needs)}
    lanes = [*kinds, random.choice(kinds)]
    slots = list_schedule(tasks, lanes)
    expect_feasible(slots, tasks, lanes)
    expect_no_idling(slots, tasks, lanes)
    end = max(slot.end for slot in slots)
    assert max(critical_ranks(tasks).values()) <= end <= sum(t.seconds for t in tasks.values())


@seeded
@given(needs_by_index(), st.randoms())
def test_events_cover_every_need_and_on_two_lanes_none_is_spare(needs, random):
    lines = [
        f"lane {random.randrange(2)}: t{i}({', '.join(f't{j}' for j in earlier)})"
        for i, earlier in enumerate(needs)
    ]
    gm, needed = sketch("\n".join(lines))
    insert_events(gm, needed)
    expect_no_race(gm, needed)
    assert not missing_waits(gm, needed)
    if waits := find_calls(gm, wait_event):
        gm.graph.erase_node(random.choice(waits))
        assert missing_waits(gm, needed)


@pytest.mark.parametrize(
    ("text", "message"),
    [("lane 0: a", "line 'lane 0: a'"), ("lane 0: b(a)", "b needs a")],
)
def test_a_bad_sketch_names_its_fault(text, message):
    with pytest.raises(ValueError, match=message):
        sketch(text)


def test_each_fake_kernel_describes_its_real_one():
    torch.manual_seed(0)
    x, w, chosen = torch.randn(4, 4).t(), torch.randn(4), torch.rand(4, 3).topk(2).indices
    q, shares = kernels.quantize(x, 0.1, 0), torch.rand(4, 2)
    rows, order, counts = experts.dispatch(x, chosen, 3)
    gate_up, down = list(torch.randn(3, 4, 6)), list(torch.randn(3, 3, 5))
    for op, *args in [
        (kernels.rms_norm, x, w, 0.1),
        (kernels.add_rms_norm, x, x + 1, w, 0.1),
        (kernels.swiglu, x, x + 1),
        (kernels.write_cache, x + 1, x[:2], torch.arange(2)),
        (kernels.quantize, x, 0.1, 0),
        (kernels.dequantize, q.t(), 0.1, 0, torch.float16),
        (kernels.int8_matmul, q.t(), q, 0.1, torch.float32),
        (experts.dispatch, x, chosen, 3),
        (experts.combine, rows, order, shares),
        (experts.grouped_mm, rows, gate_up, counts),
        (experts.grouped_swiglu, rows, gate_up, counts),
        (experts.fused_experts, x, chosen, shares, gate_up, down),
    ]:
        results = torch.library.opcheck(op, args, test_utils=("test_schema", "test_faketensor"))
        assert set(results.values()) == {"SUCCESS"}


def test_counts_that_do_not_fit_are_an_error():
    with pytest.raises(ValueError, match=r"\[1, 1\].*3 rows.*2 matrices"):
        experts.grouped_mm(torch.ones(3, 2), [torch.ones(2, 2)] * 2, torch.tensor([1, 1]))


@pytest.mark.parametrize("design", [Design(), Design(experts=3, batch=2)], ids=["dense", "mixture"])
def test_the_decoder_gives_the_same_logits_token_by_token(design):
    torch.manual_seed(0)
    model = Decoder(design)
    tokens, positions = model.prompt(5)
    steps = [model(tokens[:, [i]], positions[[i]]) for i in range(5)]
    whole = model(tokens, positions).view(design.batch, 5, -1)
    torch.testing.assert_close(torch.stack(steps, dim=1), whole)


def test_a_decoder_that_the_ranks_do_not_divide_is_refused():
    with pytest.raises(ValueError, match=r"shared.*3 ranks"):
        shard(Decoder(), 0, 3)


def every_collective(rank):
    x = (torch.arange(18.0).view(3, 6) * (rank + 1) - 20 * rank).t()
    sizes = [[1, 2, 3], [0, 6, 0], [2, 2, 2]]
    return [
        collectives.all_reduce(x),
        collectives.all_reduce(x, "max"),
        collectives.reduce_scatter(x, 3),
        collectives.all_gather(x, 3),
        collectives.own_rows(x, 3),
        collectives.all_to_all(x, sizes[rank], [row[rank] for row in sizes]),
        collectives.matmul_all_reduce(x, x.t(), collectives.WORLD),
    ]


@pytest.mark.skipif(not can_run_ranks(), reason="needs fork and gloo")
def test_simulated_ranks_agree_with_real_ones():
    def metered(rank):
        with Traffic(rank, 3) as traffic:
            return every_collective(rank), round(traffic.sent)

    results, sent = zip(*run_on_ranks(metered, ranks=3), strict=True)
    torch.testing.assert_close(simulate_ranks(every_collective, 3), (results, sent))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rank: rank or collectives.all_reduce(torch.ones(2)), "while rank 1 has finished"),
        (
            lambda rank: collectives.all_reduce(torch.ones(2 + rank)),
            r"\(2,\) values.*\(3,\)",
        ),
        (lambda rank: collectives.reduce_scatter(torch.ones(3), 2), "3 rows.*scattered"),
        (lambda rank: collectives.all_to_all(torch.ones(2), [1, 1], [2, 0]), "and is sent"),
    ],
)
def test_what_would_hang_real_ranks_is_an_error(function, message):
    with pytest.raises(RuntimeError, match=message):
        simulate_ranks(function)


def test_a_simulated_result_is_not_there_before_its_wait():
    def hasty(rank):
        started = collectives.ALL_REDUCE(torch.ones(1), "sum", collectives.WORLD)
        return started.item(), collectives.WAIT(started).item()

    early, late = simulate_ranks(hasty)[0][0]
    assert early != late == 2
