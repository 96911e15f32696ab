"""`CompilerBackend`: the passes of labs 10 to 14 together, under the real `torch.compile`."""

import copy
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from hypothesis import HealthCheck, assume, given, reject, settings
from hypothesis import strategies as st
from torch import nn

from course_utils.fuzzer.program_writer import programs
from course_utils.fuzzer.programs import SUBJECTS
from course_utils.graphs import compare
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.ranks import can_run_ranks, run_on_ranks
from course_utils.serving.decoder import Decoder, Design, shard
from course_utils.serving.kernels import write_cache
from course_utils.serving.tasks import COMPUTE, Machine
from course_utils.torch_private import fresh_compiler
from solutions import CompilerBackend
from solutions.compiler.backend import DEFAULTS

pytestmark = pytest.mark.slow

with_ranks = pytest.mark.skipif(not can_run_ranks(), reason="needs fork and gloo")
either_way = pytest.mark.parametrize("freezing", [False, True], ids=["plain", "frozen"])

# Two layers have five norms and four writes to the cache. Five tables come from sizes alone.
COMMON = {"fuse_norms": 5, "write_in_place": 4, "fold_constants": 5, "remove_redundant": 20}
DENSE = COMMON | {"remove_noops": 30, "sink_views": 4, "fuse_swiglu": 2}
# In each layer, two products are grouped, three ops are passed, and one pair cancels.
MIXTURE = COMMON | {"remove_noops": 20, "sink_views": 2, "fuse_swiglu": 6, "group_experts": 12}
MIXTURE |= {"fuse_grouped_swiglu": 2, "fuse_experts": 2}
INT8 = DENSE | {"remove_noops": 24, "remove_redundant": 23}
INT8 |= {"lift_quantize": 2, "combine_quantize": 2, "fuse_int8_products": 6}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with fresh_compiler(), torch.no_grad():
        yield


def merged(groups, freezing):
    """Each group of linear layers also leaves a cat to fold."""
    return {"fold_constants": 5 + groups, "merge_linears": groups} if freezing else {}


def fired(model, eager, prompts, **settings):
    """Run the prompts in turn, as a server would, and return each graph's counts."""
    backend = CompilerBackend(**{"generate_kernels": False} | settings)
    compiled, counts = torch.compile(model, backend=backend, fullgraph=True), []
    for prompt in prompts:
        before = backend.rewrites
        torch.testing.assert_close(compiled(*prompt), eager(*prompt))
        counts.append(dict(backend.rewrites - before))
    return counts


@either_way
@pytest.mark.parametrize(
    ("design", "expected", "groups"),
    [
        (Design(), DENSE, 4),
        (Design(experts=3, batch=2), MIXTURE, 2),
        (Design(quantized=True), INT8, 2),
    ],
    ids=["dense", "mixture", "int8"],
)
def test_each_pass_fires_on_one_rank(design, expected, groups, freezing):
    # In float32, rounding could tip a value into the next int8 step.
    model = Decoder(design).to(torch.float64 if design.quantized else torch.float32)
    eager = copy.deepcopy(model)
    counts = fired(model, eager, [model.prompt(6), model.prompt(6, start=6)], freezing=freezing)
    assert counts == [expected | merged(groups, freezing), {}]
    torch.testing.assert_close(dict(model.named_buffers()), dict(eager.named_buffers()))


@with_ranks
@pytest.mark.parametrize(
    ("design", "expected", "groups", "sums", "freezing"),
    [(Design(), DENSE, 4, 4, False), (Design(experts=3), MIXTURE, 2, 2, True)],
    ids=["dense", "frozen mixture"],
)
def test_each_pass_fires_on_two_ranks(design, expected, groups, sums, freezing):
    model = Decoder(design)
    prompts = [model.prompt(6), model.prompt(1, start=6), model.prompt(1, start=7)]
    settings = {"freezing": freezing, "sequence_parallelism": True}
    results = run_on_ranks(lambda r: fired(shard(model, r, 2), model, prompts, **settings), 2, 240)
    expected = expected | merged(groups, freezing)
    six_rows = {"shard_norms": 1, "shard_add_norms": sums, "keep_residual_sharded": 4}
    one_row = {"fuse_matmul_all_reduce": sums}
    assert results == 2 * [[expected | six_rows, expected | one_row, {}]]


class TwoRequests(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.first, self.second = copy.deepcopy(model), copy.deepcopy(model)

    def forward(self, tokens, positions):
        return self.first(tokens, positions), self.second(tokens.flip(1), positions)


@with_ranks
def test_two_requests_overlap_on_two_ranks():
    model = Decoder(Design(layers=1))
    prompts = [model.prompt(4), model.prompt(4, start=4)]

    def one_rank(rank):
        pair = TwoRequests(shard(model, rank, 2))
        settings = {"freezing": True, "machine": Machine(handover=2e-6)}
        return fired(pair, TwoRequests(model), prompts, **settings)[0]["schedule_lanes"]

    # Each request has two fused products, and the embedding's all-reduce with its wait.
    assert run_on_ranks(one_rank, seconds=240) == [8, 8]


@with_ranks
def test_collectives_as_torch_spells_them():
    def program(x, w):
        return funcol.all_reduce(x @ w, "sum", torch.distributed.group.WORLD) + 1

    def one_rank(rank):
        inputs = torch.full((3, 4), rank + 1.0), torch.eye(4)
        return fired(program, lambda x, w: torch.full((3, 4), 4.0), [inputs])[0]

    assert run_on_ranks(one_rank, seconds=240) == 2 * [{"fuse_matmul_all_reduce": 1}]


def test_writes_keep_their_place_on_two_compute_lanes():
    def program(cache, other, w):
        before = (cache @ w) @ w
        write_cache(other, (other @ w)[:2], torch.arange(2))
        write_cache(cache, other[:2], torch.arange(2))
        return before, (cache @ w) @ w, (other @ w) @ w

    backend = CompilerBackend(machine=Machine(lanes=(COMPUTE, COMPUTE), handover=0))
    inputs = [torch.randn(128, 128) / 12 for _ in range(3)]
    assert compare(program, torch.compile(program, backend=backend), inputs) is None
    assert backend.rewrites["schedule_lanes"] > 0
    assert "clone" not in backend.stages[0][-1].code


def test_every_switch_off_leaves_the_graph_alone():
    model = Decoder(Design(layers=1))
    off = dict.fromkeys(DEFAULTS, False)
    assert fired(model, copy.deepcopy(model), [model.prompt()], **off) == [{}]


def test_a_pass_that_is_off_starves_the_next():
    model = Decoder(Design(layers=1, experts=3))
    (counts,) = fired(model, copy.deepcopy(model), [model.prompt()], grouped_swiglu=False)
    assert counts["group_experts"] == 6
    assert "fuse_experts" not in counts


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"freeze": True}, ValueError, "'freeze'.*freezing, peephole"),
        ({"freezing": "no"}, TypeError, "freezing.*True.*'no'"),
        ({"machine": {"flops": 1}}, TypeError, "machine.*Machine"),
    ],
)
def test_a_bad_setting_is_a_clear_error(settings, error, message):
    with pytest.raises(error, match=message):
        CompilerBackend(**settings)


def test_options_of_torch_compile_are_not_ignored():
    compiled = torch.compile(torch.sin, backend=CompilerBackend(), options={"freezing": True})
    with pytest.raises(Exception, match=r"CompilerBackend.*options"):
        compiled(torch.ones(2))


def test_a_frozen_graph_serves_another_model_with_its_own_weights():
    backend, x = CompilerBackend(freezing=True), torch.randn(2, 4)
    for _ in range(2):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
        model[1].running_mean.normal_()
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))
    assert len(backend.stages) == 1


def test_without_freezing_new_weights_count():
    model, x = nn.Linear(4, 4), torch.randn(2, 4)
    compiled = torch.compile(lambda x: model(x), backend=CompilerBackend())
    compiled(x)
    model.weight.mul_(2)
    torch.testing.assert_close(compiled(x), model(x))


def test_with_gradients_the_graph_runs_as_it_is():
    model, backend = nn.Linear(4, 4), CompilerBackend(freezing=True)

    def program(model, x):
        return nn.functional.silu(model(x)) * x

    with torch.enable_grad():
        compiled = torch.compile(program, backend=backend)
        assert compare(program, compiled, [model, torch.randn(2, 4)]) is None
    assert not backend.stages


def test_graph_breaks_and_inference_mode():
    model, backend = Decoder(Design(layers=1, experts=3)), CompilerBackend(freezing=True)
    eager, prompt = copy.deepcopy(model), model.prompt()
    with torch.inference_mode():
        torch.testing.assert_close(torch.compile(model, backend=backend)(*prompt), eager(*prompt))
    assert len(backend.stages) > 1  # without fullgraph, Dynamo stops at the experts' counts


def test_a_buffer_that_another_graph_writes_is_not_frozen():
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4))

        def forward(self, x):
            return self.total.copy_(x.sum(0)) * 1 if len(x) > 1 else x + self.total * 2

    prompts = [[torch.randn(rows, 4)] for rows in (3, 1, 3, 1)]
    assert len(fired(Remembering(), Remembering(), prompts, freezing=True)) == 4


def test_inputs_that_overlap_and_are_written():
    layer, ours, theirs = nn.Linear(4, 4), torch.ones(4, 4), torch.ones(4, 4)

    def program(row, column):
        row.add_(1)
        return layer(column)

    compiled = torch.compile(program, backend=CompilerBackend(freezing=True))
    torch.testing.assert_close(compiled(ours[0], ours[:, 0]), program(theirs[0], theirs[:, 0]))


def test_a_graph_of_sizes_alone():
    compiled = torch.compile(lambda x: len(x) * 2, backend=CompilerBackend(), dynamic=True)
    assert [compiled(torch.ones(n)) for n in (3, 4)] == [6, 8]


def test_a_write_on_another_lane_than_what_it_overwrites():
    def program(x, w):
        y = x @ w
        far = y @ w @ w @ w
        write_cache(y, x[:1] + 9, torch.arange(1))
        return far, y

    backend = CompilerBackend(machine=Machine(lanes=(COMPUTE, COMPUTE), handover=0))
    inputs = [torch.randn(128, 128) / 12 for _ in range(2)]
    assert compare(program, torch.compile(program, backend=backend), inputs) is None


def test_a_cache_that_is_written_on_one_of_two_lanes():
    def program(cache, x, w):
        cache[torch.arange(2)] = (x @ w @ w)[:2]
        return cache @ w, x @ x @ x

    backend = CompilerBackend(machine=Machine(lanes=(COMPUTE, COMPUTE), handover=0))
    inputs = [torch.randn(128, 128) / 12 for _ in range(3)]
    assert compare(program, torch.compile(program, backend=backend), inputs) is None
    assert backend.rewrites["schedule_lanes"] > 0 == backend.rewrites["write_in_place"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_strides_are_eagers_at_every_size(dtype):
    def program(x):
        return by_pointer(gated(x.t()).t().contiguous()), gated(x.t())

    compiled = torch.compile(program, backend=CompilerBackend(), dynamic=True)
    for x in (torch.randn(3, 5, dtype=dtype), torch.randn(6, 4, dtype=dtype)):
        torch.testing.assert_close(compiled(x), program(x), check_stride=True)


def gated(x):
    return nn.functional.silu(x) * x


@torch.library.custom_op("tests::by_pointer", mutates_args=())
def by_pointer(x: torch.Tensor) -> torch.Tensor:
    """As a kernel in C would, it takes its operand for contiguous."""
    return x.as_strided(x.shape, (x.shape[1], 1)) * 2


by_pointer.register_fake(lambda x: x.new_empty(x.shape))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def constant_result(self, x):
        return self.a.weight * 2, x.sin()

    def strides_that_a_fusion_changes(self, x):
        return nn.functional.silu(x.t()) * x.t()

    def a_read_by_strides(self, x):
        return self.a(x).as_strided((4,), (5,)).sin() + self.b(x).sum(0)

    def a_view_as_another_dtype(self, x):
        return (nn.functional.silu(x.t()) * x.t()).t().view(torch.int16)[:, 1::2] // 2**14

    def pairs_as_complex_numbers(self, x):
        fused, merged = gated(x.t()).t(), self.b(x)[:, 2:]
        turned = torch.view_as_complex(fused.view(4, 2, 2)) * torch.view_as_complex(merged)[:, None]
        return torch.view_as_real(turned), self.a(x).sin()

    def a_complex_view_that_is_returned(self, x):
        fused = gated(x.t()).t()
        return fused, torch.view_as_complex(fused.view(4, 2, 2))

    def attention_needs_whole_rows(self, x):
        q = gated(x.t()).t()[None, None]
        return nn.functional.scaled_dot_product_attention(q, q, q)

    def a_draw_fills_memory_in_order(self, x):
        return torch.rand_like(gated(x.t()))

    def a_write_to_a_view_of_a_fused_result(self, x):
        y = gated(x.t())
        write_cache(y.t(), x[:1] + 9, torch.arange(1))
        return y + 1

    def a_write_to_a_view_of_a_merged_layer(self, x):
        y = self.b(x)
        write_cache(y.view(2, 2, 4).transpose(0, 1), x[:2, None] + 9, torch.arange(1))
        return y + self.a(x)

    def results_that_share_memory(self, x):
        y, table = gated(x.t()), self.a.weight * 2
        return y, y.t().view(-1), table, table[1].expand(2, 4)

    def a_norm_of_one_number(self, x):
        x = x.sum()
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5) * x.cos()

    def a_kernel_that_reads_the_pointer(self, x):
        return by_pointer(self.a(x).contiguous()) + by_pointer(self.b(x).contiguous())

    def a_kernel_that_reads_a_fused_result(self, x):
        return by_pointer(gated(x.t()).t().contiguous()).t()

    def products_that_ignore_an_operand(self, x):
        nan, row = torch.full_like(x, torch.nan), x[:1]
        plain = torch.addmm(nan[:1], row, x, beta=0), torch.addmv(nan[0], x, x[0], beta=0)
        batched = torch.baddbmm(nan[None], x[None], x[None], beta=0)
        return (
            *plain,
            batched,
            torch.addr(nan, x[0], x[1], beta=0),
            torch.addmm(row, row, x, beta=2),
        )

    def results_that_outlive_their_neighbours(self, x):
        first = (x @ x).sin()
        second = torch.cat([first.t() @ x, first]).exp()[2:6] @ first.t().reshape(4, 4)
        return (second.cos() @ second.t().reshape(16).view(4, 4) + first)[1:]

    def a_weight_that_is_wider_than_its_norm(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.5) * self.a.bias.double()

    def both_zeros(self, x):
        return 1 / (x * 0.0), 1 / (x * -0.0)

    def noise(self, x):
        return x + torch.rand_like(self.a.weight) - torch.rand_like(self.a.weight)


@pytest.mark.parametrize(
    "on", ["generate_kernels dynamic", "freezing", "freezing generate_kernels"]
)
@pytest.mark.parametrize("name", [name for name in vars(Awkward) if not name.startswith("_")])
def test_awkward_programs(name, on):
    program, x = getattr(Awkward(), name), torch.randn(4, 4)
    backend = CompilerBackend(**{name: name in on for name in ("freezing", "generate_kernels")})
    compiled = torch.compile(program, backend=backend, fullgraph=True, dynamic="dynamic" in on)
    for _ in range(2):
        assert compare(program, compiled, [x]) is None
        for ours, theirs in zip(_tensors(compiled(x)), _tensors(program(x)), strict=True):
            assert ours.stride() == theirs.stride()
            ours.zero_()


def _tensors(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("design", [Design(), Design(experts=3, batch=2)], ids=["dense", "mixture"])
def test_generated_kernels_serve_a_sequence(design):
    model = Decoder(design)
    prompts = [model.prompt(3), *(model.prompt(1, start=at) for at in (3, 4, 5))]
    counts = fired(model, copy.deepcopy(model), prompts, freezing=True, generate_kernels=True)
    assert "fuse_norms" not in counts[0] and counts[0]["generate_kernels"] > 10
    assert ("fuse_swiglu" in counts[0]) == ("fuse_experts" in counts[0]) == bool(design.experts)
    assert counts[1] and counts[2:] == [{}, {}]


def test_results_are_the_callers_own_in_every_thread_and_mode():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
    compiled = torch.compile(model, backend=CompilerBackend(freezing=True, generate_kernels=True))
    inputs = torch.randn(400, 2, 8).unbind()
    with torch.inference_mode():
        compiled(inputs[0])
    compiled(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad(compiled), inputs))
    torch.testing.assert_close(results, list(map(model, inputs)))


def test_without_kernels_large_frozen_weights_are_packed_for_onednn():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 300, bias=False), nn.Linear(300, 2))
    prompts = [[torch.randn(256, 3).T], [torch.randn(2, 1, 256)]]
    counts = fired(model, model, prompts, freezing=True)
    assert [each["pack_weights"] for each in counts] == [2, 2]


def products_and_pointers(w):
    """What only the whole backend can get wrong: strides across passes, and its decompositions."""
    w.tensor("x", (w.pick(4, 1), 4))
    for name in "mn":
        w.input(name, "nn.Parameter(torch.randn(4, 4), requires_grad=False)")
    w.input("c", w.pick("torch.randn(4)", "torch.full((4,), torch.nan)"))
    for name, weight in zip("ab", "mn", strict=True):
        scaled = f"torch.addmm(c, x, {weight}, beta={w.pick(0, 1, 2)})"
        w.line(f"{name} = {w.pick(f'x @ {weight}', scaled, f'F.silu(x.T).T * (x @ {weight})')}")
    read = "torch.ops.tests.by_pointer({}.contiguous())"
    return w.finish(*(w.pick(read, read, "{}.sin()").format(name) for name in "ab"))


FAMILIES = [
    f for kind, some in SUBJECTS.values() if kind in ("lowered", "decomposed") for f in some
]


@pytest.mark.parametrize(
    "families", [[products_and_pointers], FAMILIES], ids=["own", "the fuzzer's"]
)
@settings(
    max_examples=int(os.getenv("PROGRAMS", "15")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data(), generate_kernels=st.booleans())
def test_generated_programs(families, data, generate_kernels):
    program, inputs = data.draw(programs(families)).load()
    try:
        program(*copy.deepcopy(inputs))
    except (RuntimeError, IndexError, TypeError, ValueError):
        reject()
    backend = CompilerBackend(freezing=True, generate_kernels=generate_kernels)
    with fresh_compiler(), empty_kernel_folder():
        assume(compare(program, torch.compile(program, backend="aot_eager"), inputs) is None)
        assert compare(program, torch.compile(program, backend=backend), inputs) is None
