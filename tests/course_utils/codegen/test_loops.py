"""Generated loops, through `CompilerBackend`: dtypes, views, reductions, writes and sizes."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import inductor_prims

from course_utils import find_miscompile
from course_utils.compiler.notices import NotCompiled
from course_utils.graphs import compare
from course_utils.torch_private import FakeTensorMode
from solutions import CompilerBackend

pytestmark = pytest.mark.slow


def compiled(program, **options):
    return torch.compile(program, backend=CompilerBackend(), fullgraph=True, **options)


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_widened_and_rounded_exactly_as_in_eager(half):
    def program(every, wide):
        return every.float(), wide.to(half), wide.to(half).float(), every * 3 + every

    every = torch.arange(-(2**15), 2**15).short().view(half)
    between = (every.float()[1:].double() + every.float()[:-1]).div(2).float()  # ties
    wide = torch.cat([between, between.nextafter(torch.tensor(0.0)), between * 1.0001])
    found, expected = compiled(program)(every, wide), program(every, wide)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_integers_wrap_and_divide_as_in_eager():
    def program(small, large):
        sums = small + small, small * 77, -large, large * 3, small.sum(0), large.amin(1)
        sums += small.mean(0, dtype=torch.float32), torch.full((2,), 2.0**40 + 1, dtype=torch.long)
        return *sums, small // 7, small % 7, large.abs(), (small > 100) | (large < 0), small.float()

    small = torch.arange(-128, 128, dtype=torch.int8).view(16, 16)
    large = small.long() * 2**56
    torch.testing.assert_close(
        compiled(program)(small, large), program(small, large), rtol=0, atol=0
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_over_any_dimensions(dynamic, programs):
    def program(x):
        sums = x.sum(0), x.mean((0, 2)), x.amax(1), x.transpose(0, 2).amin((1, 2)), x.var(1)
        return *sums, x.softmax(0), x.log_softmax(1), (x > 3).any(0), F.layer_norm(x, x.shape[1:])

    fast = compiled(program, dynamic=dynamic)
    for shape in [(5, 70, 131), *[(3, 2, 1100), (40, 9, 2)] * dynamic]:
        x = torch.randn(shape)
        x[1, 1, 1] = math.nan
        assert compare(program, fast, [x]) is None
    assert len(programs) == 1


@pytest.mark.parametrize("function", [torch.expm1, torch.log1p])
def test_a_function_keeps_its_digits_near_zero(function):
    sizes = torch.cat([torch.logspace(-40, 2, 20_000), torch.tensor([0, 1, math.inf, math.nan])])
    x = torch.cat([sizes, -sizes])
    exact = function(x.double()).float()
    found = compiled(lambda x: function(x))(x)
    torch.testing.assert_close(found, exact, rtol=6e-7, atol=0, equal_nan=True)


def test_sizes_that_are_worked_out_in_floats():
    def program(x):
        return F.interpolate(x, scale_factor=1.5).sin() + 1

    backend = CompilerBackend()
    fast = torch.compile(program, backend=backend, dynamic=True)
    with pytest.warns(NotCompiled, match="float64"):
        for size in (5, 8):
            assert compare(program, fast, [torch.randn(2, 3, size, 7)]) is None
    assert len(backend.stages) == 1 and backend.rewrites["generate_kernels"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_transposes_parts_and_products_of_many_rows_or_one(dynamic):
    def program(x, y):
        parts = torch.cat([x[:, :9].sin(), y.T, x], 1)
        return x.T.contiguous(), parts[:, :30] + parts[:, -30:], x @ y[:, :70], y[:1] @ x

    inputs = [torch.randn(1100, 150), torch.randn(150, 1100)]
    assert compare(program, compiled(program, dynamic=dynamic), inputs) is None


def test_a_long_sum_does_not_drift():
    x = torch.full((2, 3_000_000), 0.1)
    torch.testing.assert_close(compiled(lambda x: x.sum(1))(x), x.double().sum(1).float())


def test_views_cat_and_indexing_fuse_into_one_kernel(programs):
    def program(table, tokens, cos):
        x = table[tokens].view(2, 5, 4, 8).transpose(1, 2)
        return (x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1)).transpose(1, 2).reshape(10, 32)

    inputs = [torch.randn(9, 32), torch.randint(-9, 9, (2, 5)), torch.randn(5, 8)]
    assert compare(program, compiled(program), inputs) is None
    assert [len(each.steps) for each in programs] == [1]


def test_a_part_of_a_cat_that_is_never_read_is_never_computed():
    def program(table, good, bad):
        return torch.cat([table[good], table[bad]])[1] + 0.5

    def padded(table, good, bad):
        return F.pad(table[good], (0, 0, 10**6, 0))[0] + 0.5

    inputs = [torch.randn(4, 3), torch.tensor([3, 1]), torch.tensor([0])]
    for each in (program, padded):
        assert compare(each, compiled(each), inputs) is None


def test_what_a_training_step_keeps_of_a_norm_and_a_multiply_add_are_generated():
    def program(x, weight):
        y, mean, scale = torch.native_layer_norm(x, [6], weight, None, 1e-5)
        return inductor_prims.fma(y, scale, mean), mean, scale

    assert compare(program, compiled(program), [torch.randn(2, 3, 6), torch.randn(6)]) is None


def test_fake_tensors_never_reach_a_kernel():
    with FakeTensorMode():
        x = torch.empty(300, 300)
    assert compiled(lambda x: x.sin() @ x)(x).shape == (300, 300)


@pytest.mark.parametrize("bad", [4, -1, 2**40])
def test_an_index_out_of_range_is_an_error_and_nothing_else_is_harmed(bad):
    table, look_up = torch.randn(4, 3), compiled(lambda table, at: F.embedding(at, table) * 2)
    with pytest.raises(IndexError, match=f"{bad} .* 4"):
        look_up(table, torch.tensor([0, bad]))
    assert torch.equal(look_up(table, torch.tensor([3, 1])), table[[3, 1]] * 2)

    for needs_no_index in (table[:1], table[:1].expand(4, 3)):
        with pytest.raises(IndexError):
            look_up(needs_no_index, torch.tensor([0, bad]))
    with pytest.raises(IndexError):
        compiled(lambda at: torch.full((4,), 2.0).gather(0, at) + 1)(torch.tensor([bad]))

    def write(cache, at):
        cache[at] = 7.0

    for cache in (torch.zeros(4, 3), torch.zeros(1, 3)):
        with pytest.raises(IndexError):
            compiled(write)(cache, torch.tensor([abs(bad) + 4]))
        assert not cache.any()


@pytest.mark.parametrize("form", ["index_copy_", "a slice", "one row"])
def test_a_cache_is_written_in_place_between_the_kernels(form, programs):
    def program(cache, x, at):
        if form == "index_copy_":
            cache.index_copy_(1, at, x.sin())
        else:
            cache[:, slice(3, 4) if form == "a slice" else 3] = (
                x.sin() if form == "a slice" else x[:, 0]
            )
        return (x @ cache.mT).softmax(-1)

    inputs = [torch.randn(2, 500, 8), torch.randn(2, 1, 8), torch.tensor([3])]
    assert compare(program, compiled(program), inputs) is None
    (only,) = programs
    assert only.arena_bytes() < inputs[0].nbytes / 3


def test_what_is_left_to_aten_is_said_once():
    def program(x):
        return x.sin().sort().values.cos().sort().values + x.double().exp().float()

    x = torch.randn(9)
    with pytest.warns(NotCompiled) as said:
        for _ in range(2):
            torch.compiler.reset()
            assert compare(program, compiled(program), [x]) is None
    (message,) = (str(each.message) for each in said if each.category is NotCompiled)
    assert message.count("aten.sort") == 1 and "aten.exp" in message and "float64" in message


@pytest.mark.parametrize("freezing", [False, True])
def test_the_fuzzer_finds_nothing_in_the_whole_compiler(freezing):
    backend, count = CompilerBackend(freezing=freezing), int(os.getenv("PROGRAMS", "8"))
    finding = find_miscompile(
        backend, 10**5, seed=int(freezing), graph="whole", most_programs=count
    )
    assert not finding and finding.tried == count and backend.rewrites["generate_kernels"]


def test_the_fuzzer_finds_a_compiler_that_keeps_old_weights():
    def stale(gm, inputs):
        kept = {n: x.clone() for n, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}
        return lambda *given: gm(*(kept.get(n, x) for n, x in enumerate(given)))

    assert "nn.Conv2d" in find_miscompile(stale, 300, graph="whole", shrinking_seconds=0).script
