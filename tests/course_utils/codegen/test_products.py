"""Generated products, convolutions and attention, and whole models that are made of them."""

import copy
import gc
import math
import shutil
import subprocess
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

from course_utils.capstone.models import small_resnet
from course_utils.codegen import building, program, tiles
from course_utils.codegen.tiles import Tile
from course_utils.models import TinyTransformer
from solutions import CompilerBackend
from solutions.products import write_tile

pytestmark = pytest.mark.slow

# The tiles of each processor are plain C, so any machine can run them.
PROCESSORS = {"SSE": (16, 4), "AVX2": (16, 8), "AVX-512": (32, 16), "Arm": (32, 4)}


def compiled(model, freezing=True, **options):
    return torch.compile(
        model, backend=CompilerBackend(freezing=freezing), fullgraph=True, **options
    )


def assert_as_exact_as_eager(model, fast, *inputs):
    """The distance from float64 is within twice eager's own."""
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    exact = (copy.deepcopy(model).double() if isinstance(model, nn.Module) else model)(*wide)
    for ours, eagers, right in zip(fast(*inputs), model(*inputs), exact, strict=True):
        assert (ours.dtype, ours.shape) == (eagers.dtype, eagers.shape)
        assert (ours - right).norm() <= 2 * (eagers - right).norm() + 1e-7 * right.norm()


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("processor", PROCESSORS)
def test_products_and_attention_of_every_height_on_each_processors_tile(
    processor, dtype, monkeypatch
):
    class Model(Each):
        def forward(self, x):
            heads = self[1](x).view(1, -1, 2, 48).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(heads, heads.sin(), heads, is_causal=True)
            return *super().forward(x), mixed

    monkeypatch.setattr(tiles, "registers", lambda: PROCESSORS[processor])
    model = Model([nn.Linear(700, 150), nn.Linear(700, 96)]).to(dtype)
    fast = compiled(model, dynamic=True)
    for rows in (*range(2, 10), 17, 300):
        assert_as_exact_as_eager(model, fast, torch.randn(rows, 700, dtype=dtype))


@pytest.mark.parametrize("freezing", [False, True])
def test_convolutions(freezing, programs):
    model = Each(
        [
            nn.Conv2d(24, 40, 3, padding=1),
            nn.Conv2d(24, 7, (1, 5), stride=(2, 3), padding=(0, 3), bias=False),
            nn.Conv2d(24, 36, 3, dilation=2, groups=3),
            nn.Conv2d(24, 24, 7, padding=3, groups=24),
            nn.Conv2d(24, 48, 3, stride=2, groups=24),
            nn.Sequential(
                nn.Conv2d(24, 200, 1), nn.Conv2d(200, 1, 3, padding=2, padding_mode="reflect")
            ),
            nn.Sequential(
                nn.GroupNorm(3, 24), nn.Flatten(2), nn.Conv1d(24, 8, 4, stride=2, padding=1)
            ),
            nn.Sequential(nn.Unflatten(1, (1, 24)), nn.Conv3d(1, 5, 3, padding=1)),
            nn.Sequential(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2)),
            *(nn.AvgPool2d(3, 2, 1, *options) for options in product([False, True], repeat=2)),
        ]
    )
    assert_as_exact_as_eager(model, compiled(model, freezing), torch.randn(2, 24, 14, 11))
    assert len(programs) == 1


@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (2, 300), (50, 50), (61, 530), (300, 7)])
def test_attention_under_masks(queries, keys):
    def model(q, k, v, bias):
        seen = bias > 0
        seen[0] = False  # this query sees nothing
        attend = partial(F.scaled_dot_product_attention, q, k, v, enable_gqa=True)
        by_keys = attend(attn_mask=bias[-1:] * 3, scale=2.0)
        return attend(), attend(is_causal=True), attend(attn_mask=seen), by_keys

    q, k, v = torch.randn(2, 4, queries, 24), *torch.randn(2, 2, 2, keys, 24)
    assert_as_exact_as_eager(model, compiled(model), q, k, v, torch.randn(queries, keys))


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_torchs_own_transformer_layer(norm_first, activation, programs):
    options = {"batch_first": True, "norm_first": norm_first, "activation": activation}
    layer = nn.TransformerEncoderLayer(16, 2, 24, **options).eval()

    def model(x, padding, future):
        by_itself = layer.self_attn(x, x, x, need_weights=False)[0]
        return (
            layer(x),
            layer(x, future),
            layer(x, None, padding),
            layer(x, future, padding),
            by_itself,
        )

    x, padding = torch.randn(3, 5, 16), torch.arange(5) >= torch.tensor([[5], [2], [0]])
    inputs = x, padding, torch.ones(5, 5, dtype=torch.bool).triu(1)
    torch.testing.assert_close(compiled(model)(*inputs), model(*inputs), equal_nan=True)
    assert len(programs) == 1


def test_nan_and_infinity_pass_through_products_as_in_eager():
    def model(x, w):
        return x @ w, F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)[
            ..., -1, :
        ]

    x, w = torch.randn(9, 20), torch.randn(20, 19)
    x[4, 3], w[2, 18] = math.nan, math.inf
    torch.testing.assert_close(compiled(model)(x, w), model(x, w), equal_nan=True)


def test_what_follows_a_product_is_its_epilogue(programs):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)

        def forward(self, x):
            return [x + self.down(F.silu(self.gate(x)) * self.up(x)).relu()]

    model = Gated()
    assert_as_exact_as_eager(model, compiled(model), torch.randn(2, 10, 64))
    assert [len(each.steps) for each in programs] == [3]


@pytest.mark.parametrize(
    ("make", "x"),
    [(TinyTransformer, torch.arange(200).view(2, 100)), (small_resnet, torch.ones(2, 3, 64, 64))],
    ids=["transformer", "resnet"],
)
def test_a_model_is_one_call_of_c_in_little_more_memory_than_is_live(make, x, programs):
    model = make().eval()
    assert_as_exact_as_eager(model, compiled(model), x)
    (only,) = programs
    assert only.arena_bytes() <= 1.2 * only.most_live_bytes()


def test_graphs_for_other_sizes_share_one_packed_copy_which_goes_with_the_model():
    def packed():
        return sum(tensor.nbytes for tensor in program._prepared.values())

    gc.collect()
    model, before = nn.Sequential(nn.Linear(192, 384, False), nn.Linear(384, 192, False)), packed()
    fast = compiled(model)
    for rows in (1, 30, 31):
        fast(torch.randn(rows, 192))
    assert packed() - before == sum(weight.nbytes for weight in model.parameters())
    del model, fast
    torch.compiler.reset()
    gc.collect()
    assert packed() == before


def test_the_packed_copy_of_weights_that_have_changed_goes_at_once():
    model, x = nn.Linear(192, 384), torch.randn(3, 192)
    fast, counts = compiled(model), set()
    gc.collect()
    for _ in range(3):
        model.weight.neg_()
        fast(x)
        counts.add(len(program._prepared))
    assert len(counts) == 1


@pytest.mark.filterwarnings("ignore::course_utils.compiler.notices.NotCompiled")
def test_a_growing_cache_takes_three_graphs_at_most():
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    model = LlamaForCausalLM(
        LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    ).eval()
    backend, results = CompilerBackend(freezing=True), []
    for run in (model, torch.compile(model, backend=backend, fullgraph=True)):
        cache, steps = DynamicCache(), torch.arange(25)[None].split([5] + [1] * 20, 1)
        results.append([run(tokens.clone(), past_key_values=cache).logits for tokens in steps])
    torch.testing.assert_close(*results)
    assert len(backend.stages) == 3 and backend.stages[-1][-1].rewrites > 20


@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "clang"])
def test_other_compilers_accept_the_c(compiler, programs, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"there is no {compiler}")
    model = TinyTransformer().bfloat16()
    compiled(lambda x: F.scaled_dot_product_attention(*[model(x)[None]] * 3))(torch.arange(9)[None])
    kernels = list({step.name: step for step in programs[0].steps}.values())
    tile = Tile(6, 4, 4, torch.bfloat16)
    multiply = building._tile_source(tile, write_tile), building._tile_options(tile)
    for source, options in ((building._source(kernels), []), multiply):
        command = [
            compiler,
            "-xc",
            "-",
            "-c",
            "-O2",
            "-fopenmp-simd",
            "-o",
            tmp_path / "o",
            *options,
        ]
        subprocess.run(command, input=source, text=True, check=True)
