"""What a stranger's program does, and no lesson's: every compiler still gives eager's result."""

import copy
import os
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Protocol, runtime_checkable

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn

from course_utils.compiler import guards
from course_utils.compiler.notices import NotCompiled, forget_what_was_said
from course_utils.graphs import compare
from course_utils.loops import libraries
from course_utils.loops.backend import through_autograd
from course_utils.torch_private import fresh_compiler
from course_utils.tracing.fallback import with_dynamo_behind
from solutions import CompilerBackend
from solutions.backend_pipeline import remove_noops
from solutions.loop_codegen import generate_kernels
from solutions.tracer import tiny_compile
from tests.support.messages import mentions

pytestmark = pytest.mark.slow


class Students:
    """An assembled compiler's backend, which notes the kernels that it makes."""

    def __init__(self, freezing=False):
        self.freezing, self.kernels = freezing, []

    def __call__(self, gm, inputs):
        def generate(gm):
            self.kernels.append(generate_kernels(gm))
            return self.kernels[-1]

        options = {"inference_passes": [remove_noops], "code_generator": generate}
        return through_autograd(gm, inputs, **options, freezing=self.freezing)


def tiny(program, backend=None):
    return with_dynamo_behind(tiny_compile, program, backend or Students())


BEHIND_DYNAMO = {
    "served": lambda program: torch.compile(program, backend=CompilerBackend()),
    "backend": lambda program: torch.compile(program, backend=Students()),
}
FROZEN = {
    "frozen": lambda program: torch.compile(program, backend=CompilerBackend(freezing=True)),
    "tiny, frozen": lambda program: tiny(program, Students(freezing=True)),
}
ALL = BEHIND_DYNAMO | {"tiny": tiny}


def each_of(compilers):
    return pytest.mark.parametrize("compile", compilers.values(), ids=compilers)


@pytest.fixture(autouse=True)
def said():
    """All that the compilers say."""
    torch.manual_seed(0)
    forget_what_was_said()
    with fresh_compiler(), torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: " ".join(str(each.message) for each in caught if each.category is NotCompiled)


def train_a_step(model):
    with torch.enable_grad():
        model(torch.ones(1, 256)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()


@each_of(FROZEN)
def test_frozen_weights_follow_each_change(compile):
    def make():
        return nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 2))

    changes = [
        lambda: model.load_state_dict(make().state_dict()),
        lambda: model.load_state_dict(make().state_dict(), assign=True),
        lambda: train_a_step(model),
        lambda: model[0].weight[100].add_(1),
        lambda: model[0].weight.data.normal_(std=0.1),
        lambda: setattr(model[0].weight, "data", torch.randn(256, 256) / 16),
    ]
    model, x = make(), torch.randn(3, 256)
    fast = compile(model)
    for change in [lambda: None, *changes]:
        change()
        torch.testing.assert_close(fast(x), model(x))


@each_of(FROZEN)
def test_weights_that_were_made_in_inference_mode(compile):
    with torch.inference_mode():
        model, x = nn.Linear(256, 256), torch.randn(3, 256)
        fast = compile(model)
        for _ in range(2):
            torch.testing.assert_close(fast(x), model(x))
            model.weight.neg_()


def test_repeated_blocks_are_one_graph():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(12)))
    eager, backend, x = copy.deepcopy(model), CompilerBackend(freezing=True), torch.randn(5, 32)
    blocks = [torch.compile(block, backend=backend, fullgraph=True) for block in model]
    for _ in range(2):
        torch.testing.assert_close(nn.Sequential(*blocks)(x), eager(x))
    assert len(backend.stages) == 1


@each_of(ALL)
def test_memory_that_is_not_what_its_elements_are(compile):
    def program(z, negated, mask):
        return (
            z.conj().imag * 2,
            negated * 2,
            torch.ones(3) * mask,
            mask.view(torch.uint8).view(bool) + 0.0,
        )

    z, mask = (
        torch.tensor([1 + 2j, 3 - 4j]),
        torch.tensor([255, 0, 1], dtype=torch.uint8).view(bool),
    )
    fast = compile(program)
    for negated in (z.conj().imag, z.imag, z.conj().imag):
        found = [each.tolist() for each in fast(z, negated, mask)]
        assert found == [[-4, 8], (negated * 2).tolist(), [1, 0, 1], [1, 0, 1]]


@each_of(ALL)
@pytest.mark.parametrize("plain_first", [False, True])
def test_a_tangent_and_a_batch_are_kept(compile, plain_first, said):
    x, fast = torch.randn(4, 3), compile(lambda x: x.sin() * 2)
    if plain_first:
        fast(x)
    with forward_ad.dual_level():
        result = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, torch.ones(4, 3))))
    torch.testing.assert_close(tuple(result), (x.sin() * 2, x.cos() * 2))
    assert mentions(said(), "uncompiled", "forward-mode")
    torch.testing.assert_close(torch.vmap(fast)(x), x.sin() * 2)
    torch.testing.assert_close(fast(x), x.sin() * 2)


@each_of(ALL)
def test_a_norm_far_from_zero(compile):
    fast = compile(lambda x: F.layer_norm(x, (768,)))
    assert not fast(torch.full((2, 768), 1000.1)).any()
    x = torch.randn(2, 768) + 1000
    torch.testing.assert_close(fast(x), F.layer_norm(x.double(), (768,)).float(), atol=2e-4, rtol=0)


@each_of(BEHIND_DYNAMO)
@pytest.mark.parametrize("mark", ["mark_dynamic", "mark_unbacked"])
def test_a_size_that_is_marked(compile, mark, said):
    def program(x, w):
        return (x @ w).softmax(-1) * x.shape[0], x.sum(0)

    fast, w = compile(program), torch.randn(6, 5)
    for rows in (4, 9, 2):
        getattr(torch._dynamo.decorators, mark)(x := torch.randn(rows, 6), 0)
        torch.testing.assert_close(fast(x, w), program(x, w))
    assert not said()


@each_of(ALL)
def test_a_dtype_that_gets_no_kernels_is_named(compile, said):
    x = torch.randn(3, dtype=torch.float64)
    assert torch.equal(compile(lambda x: x * x)(x), x * x)
    assert said().count("float64") == 1


def test_what_needs_gradients_is_not_served_in_silence(said):
    with torch.enable_grad():
        BEHIND_DYNAMO["served"](lambda x: x.sin())(torch.ones(2, requires_grad=True))
    assert mentions(said(), "gradients", "no_grad")


@each_of(ALL)
def test_one_tensor_as_two_inputs_at_first(compile):
    fast, (x, y) = compile(lambda a, b: a.sin() * b.sin()), torch.randn(2, 3)
    for a, b in ((x, x), (x, y)):
        torch.testing.assert_close(fast(a, b), a.sin() * b.sin())


def test_past_its_limit_a_compiler_for_fixed_sizes_says_so(said, monkeypatch):
    monkeypatch.setattr(guards, "MAX_SIZES", 2)
    backend = Students()
    fast = torch.compile(lambda x: x.sin() * 2, backend=backend, dynamic=True)
    for size in (2, 3, 4, 5, 2):
        torch.testing.assert_close(fast(x := torch.randn(size)), x.sin() * 2)
    assert backend.kernels == [1, 1] and said().count("uncompiled") == 1


@each_of(ALL)
@pytest.mark.parametrize("first", [lambda x: (x, x), lambda x: (x, x[:]), lambda x: (x[:2], x[2:])])
def test_views_of_inputs_that_shared_memory_at_first(compile, first):
    fast, (x, y) = compile(lambda a, b: (a[0], b[0], a + b)), torch.randn(2, 4, 3)
    for a, b in (first(x), (first(x)[0], first(y.clone())[1])):
        torch.testing.assert_close(fast(a, b), (a[0], b[0], a + b))


@each_of(ALL)
@torch.enable_grad()
def test_a_leaf_that_the_program_makes_gets_its_gradient(compile):
    def program(x):
        w = torch.ones(3, requires_grad=True)
        return w, (w * x).sum()

    w, loss = compile(program)(x := torch.randn(3))
    loss.backward()
    assert torch.equal(w.grad, x)


@each_of(ALL)
@torch.enable_grad()
def test_a_view_from_before_a_break_is_written(compile):
    def program(x):
        b = torch.zeros(2, 3)
        v = b[0]
        print(end="")
        v.add_(x[0])
        return b * b + x

    assert compare(program, compile(program), [torch.randn(2, 3, requires_grad=True)]) is None


@runtime_checkable
class Scaled(Protocol):
    scale: float


class Options:
    pass


def test_the_tracer_asks_again_what_a_type_does_not_decide():
    fast = tiny(lambda x, o: x * 2 if isinstance(o, Scaled) else x + torch.ones(1))
    x, plain, scaled = torch.ones(1) * 5, Options(), Options()
    scaled.scale = 2
    assert [fast(x, each).item() for each in (plain, scaled, plain)] == [6, 10, 6]


def test_the_tracer_notices_the_default_device():
    fast = tiny(lambda: torch.ones(2) + 1)
    assert fast().is_cpu
    with torch.device("meta"):
        assert fast().is_meta
    torch.set_default_device("meta")
    try:
        assert fast().is_meta
    finally:
        torch.set_default_device(None)
    assert fast().is_cpu


@each_of(ALL | FROZEN)
def test_a_first_call_on_four_threads_at_once(compile):
    model, together = (
        nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()),
        threading.Barrier(4),
    )
    fast, inputs = compile(model), torch.randn(4, 2, 8).unbind()

    @torch.no_grad()
    def call(x):
        together.wait()
        return fast(x)

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(call, inputs)), list(map(model, inputs)))


def as_a_dict(x):
    return {"result": x.sin() * 2}


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: as_a_dict, "as_a_dict"),
        (lambda: partial(lambda m, x: m(x, x, x)[0], nn.MultiheadAttention(8, 2)), "partial"),
        (
            lambda: (lambda m: lambda x: m(x, x, x)[0])(nn.MultiheadAttention(8, 2)),
            "MultiheadAttention",
        ),
    ],
)
def test_dynamo_captures_what_the_tracer_cannot_follow(make, name, said):
    program, backend, x = make(), Students(), torch.randn(3, 2, 8)
    fast = tiny(program, backend)
    for _ in range(2):
        torch.testing.assert_close(fast(x), program(x))
    assert len(backend.kernels) == 1 and backend.kernels[0] > 0
    assert mentions(said(), "Dynamo", name) and said().count("Dynamo") == 1


def test_dynamo_takes_over_past_the_tracers_limit(said):
    backend = Students()
    fast = tiny(lambda x: x.sin() * 2, backend)
    for rows in range(1, 13):
        torch.testing.assert_close(fast(x := torch.randn(rows, 3)), x.sin() * 2)
    assert backend.kernels == [1] * 12 and said().count("Dynamo") == 1


@each_of(BEHIND_DYNAMO)
@pytest.mark.parametrize("left", [0, 0.5], ids=["emptied", "cut short"])
def test_a_damaged_library_is_built_again(compile, left):
    def program(x):
        return (x + x).sin()

    x = torch.randn(9, 9)
    with libraries.empty_kernel_folder() as first:
        compile(program)(x)
        torch.compiler.reset()
        with libraries.empty_kernel_folder() as folder:
            whole = {folder / path.name: path.read_bytes() for path in first.iterdir()}
            for path, content in whole.items():
                path.write_bytes(content[: int(left * len(content))])
            torch.testing.assert_close(compile(program)(x), program(x))
            assert {path: path.stat().st_size for path in folder.iterdir()} == {
                path: len(content) for path, content in whole.items()
            }


@each_of(BEHIND_DYNAMO)
def test_without_a_cache_folder(compile, tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setattr(libraries.platformdirs, "user_cache_path", lambda name: tmp_path / "a file")
    assert compile(lambda x: x * 2 + 1)(torch.ones(2)).tolist() == [3, 3]


def test_without_a_c_compiler_the_reference_says_so_and_runs(said, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert BEHIND_DYNAMO["served"](lambda x: x * 2)(torch.ones(2)).tolist() == [2, 2]
    assert mentions(said(), "no kernels", "no-such-compiler")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_can_call_what_its_parent_ran_on_two_threads():
    script = f"""
import os, signal, torch
from {__name__} import ALL
torch.set_num_threads(2)
x = torch.randn(300, 300)
functions = [compile(lambda x: (x * 2).sin()) for compile in ALL.values()]
results = [function(x).tolist() for function in functions]
if os.fork() == 0:
    signal.alarm(60)
    os._exit(results != [function(x).tolist() for function in functions])
print(os.wait()[1], results == [function(x).tolist() for function in functions])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["0", "True"], done.stderr
