"""Piecewise compilation, with lab 23's references, on models that it was not written for."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from course_utils.capstone.models import small_llama
from course_utils.compiler.notices import NotCompiled, forget_what_was_said
from course_utils.compiler.piecewise import compile_in_pieces, is_attention
from course_utils.graphs import Tracker, calls, compare
from course_utils.torch_private import fresh_compiler
from solutions import CompilerBackend
from solutions.decoding import choose_cuts, piece_key

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    forget_what_was_said()
    with fresh_compiler(), torch.no_grad():
        yield


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def heads():
    return torch.randn(1, 2, 4, 4)


def in_pieces(backend, cuts=choose_cuts):
    return partial(compile_in_pieces, backend, choose_cuts=cuts, piece_key=piece_key)


def lowering():
    """All the reference's passes, without the time that a C compiler takes."""
    return CompilerBackend(piecewise=True, generate_kernels=False)


def test_a_model_from_transformers_decodes_on_three_pieces_each_with_its_own_weights():
    hf = pytest.importorskip("transformers")
    model, backend = small_llama(layers=4).model, CompilerBackend(piecewise=True, freezing=True)
    fast = torch.compile(model, backend=backend, fullgraph=True)
    caches = [hf.StaticCache(config=model.config, max_cache_len=8) for _ in range(2)]
    for cache in caches:
        model(torch.tensor([[1, 2]]), past_key_values=cache, use_cache=True)
    for token in torch.randint(64, (3, 1, 1)):
        found, expected = (
            run(token, past_key_values=cache, use_cache=True).logits
            for run, cache in zip((fast, model), caches, strict=True)
        )
        torch.testing.assert_close(found, expected)
        model.model.layers[2].mlp.up_proj.weight.neg_()
    assert len(backend.stages) == 3


def writes_through_a_view_made_earlier(x, cache):
    first = cache[:1]
    y = attend(x)
    cache.add_(y)
    first.mul_(attend(y + first))
    return attend(cache), first


def writes_to_what_an_earlier_piece_made(x, cache):
    total, ones = x.exp(), torch.ones(4)
    flat = total.view(-1)
    for _ in range(3):
        x = attend(x + ones)
        total.add_(x)
        ones.add_(1)
    return flat, total, x.transpose(1, 2), cache[1]


def has_two_names_for_a_tensor_in_one_layer(x, cache):
    other = x.float()
    for _ in range(3):
        x, other = attend(x - 2 * other), x.sin()
    return x + other


def changes_a_shape_in_place(x, cache):
    y = x.exp()
    z = attend(x)
    y.transpose_(2, 3)
    return attend(z + y) + y


def draws(x, cache):
    for _ in range(3):
        x = attend(x + torch.rand_like(x))
    return x.sin()


def switches_modes(x, cache):
    with torch.no_grad():
        x = attend(attend(x) @ cache[:1])
    with torch.autocast("cpu"):
        x = attend(x @ x) @ x
    return attend(x.float() @ cache[1:2]).sin()


def branches_in_a_subgraph(x, cache):
    for branch in (lambda x: x.sin(), lambda x: x.cos(), lambda x: x.exp()):
        x = attend(torch.cond(x.sum() > -99, branch, lambda x: x.neg(), [x]))
    return x + 1


@pytest.mark.parametrize(
    "program",
    [
        writes_through_a_view_made_earlier,
        writes_to_what_an_earlier_piece_made,
        has_two_names_for_a_tensor_in_one_layer,
        changes_a_shape_in_place,
        draws,
        switches_modes,
        branches_in_a_subgraph,
    ],
)
def test_it_behaves_as_eager(program):
    fast = torch.compile(program, backend=(backend := lowering()), fullgraph=True)
    with torch.set_grad_enabled(program is switches_modes):
        for _ in range(2):
            assert compare(program, fast, [heads(), torch.randn(2, 2, 4, 4)]) is None
    assert len(backend.stages) > 1


def test_a_cut_between_aliases_costs_speed_and_not_the_result():
    program = writes_through_a_view_made_earlier
    backend = in_pieces(CompilerBackend(), lambda gm: list(filter(is_attention, calls(gm))))
    with pytest.warns(NotCompiled, match="two inputs share"):
        fast = torch.compile(program, backend=backend)
        assert compare(program, fast, [heads(), torch.randn(2, 2, 4, 4)]) is None


def test_a_piece_is_compiled_again_if_the_one_before_it_gives_other_strides():
    strides, transposes = [], iter([False, True, False])

    def backend(piece, inputs):
        if any(map(is_attention, calls(piece))):
            return lambda x: [attend(x).mT.contiguous().mT if next(transposes) else attend(x)]
        strides.append(inputs[0].stride())
        return piece.forward

    fast = torch.compile(lambda x: attend(x).exp(), backend=in_pieces(backend))
    for _ in range(3):
        fast(heads())
    assert len(strides) == len(set(strides)) == 2


class Layers(nn.Module):
    def __init__(self, context=nullcontext):
        super().__init__()
        self.layers, self.context = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), context

    def forward(self, x):
        with self.context():
            for layer in self.layers:
                x = attend(layer(x))
        return x.sin()


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (Layers, {"dynamic": True}, "symbolic"),
        (lambda: lambda x: attend(x)[x > 0].exp(), {}, "symbolic"),
        (lambda: Layers(torch.enable_grad), {}, "gradients"),
        (lambda: Layers(partial(sdpa_kernel, SDPBackend.MATH)), {}, "one piece to the next"),
        (lambda: nn.Linear(4, 4), {}, "no attention"),
    ],
)
def test_what_cannot_be_cut_is_compiled_whole_and_it_says_why(model, settings, reason):
    model, tracker, x = model(), Tracker(), heads()
    fast = torch.compile(model, backend=in_pieces(tracker), fullgraph=True, **settings)
    with pytest.warns(NotCompiled, match=reason):
        torch.testing.assert_close(fast(x), model(x))
    assert len(tracker.graphs) == 1


def test_each_size_and_mode_gets_pieces_of_its_own():
    model, backend = Layers(), lowering()
    fast = torch.compile(copy.deepcopy(model), backend=backend, dynamic=False)
    with warnings.catch_warnings(action="error", category=NotCompiled):
        for batch, mode in [
            (1, nullcontext()),
            (2, torch.inference_mode()),
            (2, torch.autocast("cpu")),
        ]:
            with mode:
                x = torch.randn(batch, 2, 4, 4)
                torch.testing.assert_close(fast(x), model(x))
    assert len(backend.stages) == 2 + 2 + 3  # under autocast, the first layer gets another dtype
