"""What the driver and its stages promise holds for every compiler that is built on them."""

from functools import partial

import pytest
import torch
from torch import nn

from course_utils.capstone.backend import Backend
from course_utils.compiler.driver import Compiler
from course_utils.graphs import add_call, aten, calls, op_name, tidy
from course_utils.graphs.passes import NamedPass, Phase
from course_utils.loops.backend import through_autograd
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.requirements import Requirement
from course_utils.serving.lowering import inference_backend
from course_utils.torch_private import default_partition, fresh_compiler, make_boxed_func
from solutions import CompilerBackend
from solutions.backend_pipeline import remove_redundant
from solutions.loop_codegen import generate_kernels
from solutions.tracer import tiny_compile

pytestmark = pytest.mark.slow

students = partial(
    through_autograd, inference_passes=[remove_redundant], code_generator=generate_kernels
)


def behind_dynamo(backend):
    return partial(torch.compile, backend=backend)


WITH_KERNELS = {
    "reference": behind_dynamo(CompilerBackend(generate_kernels=True)),
    "reference, frozen": behind_dynamo(CompilerBackend(generate_kernels=True, freezing=True)),
    "a student's": behind_dynamo(students),
    "a student's, frozen": behind_dynamo(partial(students, freezing=True)),
    "a student's, with their tracer": lambda program: tiny_compile(program, students),
}
COMPILERS = WITH_KERNELS | {
    "lab 11": behind_dynamo(inference_backend(lambda gm, _: make_boxed_func(gm))),
    "lab 16": behind_dynamo(Backend([NamedPass("repeats", remove_redundant)])),
}
each_compiler = pytest.mark.parametrize("compile", COMPILERS.values(), ids=COMPILERS)
with_kernels = pytest.mark.parametrize("compile", WITH_KERNELS.values(), ids=WITH_KERNELS)


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with fresh_compiler(), torch.no_grad(), empty_kernel_folder():
        yield


@each_compiler
@pytest.mark.parametrize("shared_first", [False, True])
def test_a_write_is_seen_through_another_input(compile, shared_first):
    def program(a, b):
        a[0].add_(1)
        return b * 2

    compiled = compile(program)
    for is_shared in (shared_first, not shared_first, shared_first):
        a = torch.zeros(2, 3)
        b = a[0] if is_shared else torch.zeros(3)
        assert compiled(a, b).tolist() == [2.0 * is_shared] * 3 and a[0, 0] == 1


def test_caches_that_are_cut_from_one_tensor_are_compiled():
    def program(keys, values, x):
        keys.copy_(x)
        return values + x.sin() * x.sin()

    backend, cache, x = CompilerBackend(), torch.zeros(3, 4), torch.ones(4)
    compiled = torch.compile(program, backend=backend)
    for keys, values in ((0, 1), (2, 0), (1, 1)):
        theirs = cache.zero_().clone()
        result = compiled(cache[keys], cache[values], x)
        expected = program(theirs[keys], theirs[values], x)
        torch.testing.assert_close((result, cache), (expected, theirs))
    assert backend.rewrites["remove_redundant"] == 1


@each_compiler
def test_a_result_has_eagers_strides_and_memory_of_its_own(compile):
    def program(x):
        return x.t().sin(), x.t().sin(), (x @ x).cos()

    x, compiled = torch.randn(4, 4), compile(program)
    first, second = compiled(x), compiled(x + 1)
    torch.testing.assert_close((first, second), (program(x), program(x + 1)), check_stride=True)
    assert len({each.data_ptr() for each in (*first, *second)}) == 6


_inner = []


@torch.library.custom_op("tests::call_back", mutates_args=())
def call_back(x: torch.Tensor) -> torch.Tensor:
    return _inner.pop()(x) if _inner else x.clone()


call_back.register_fake(torch.empty_like)


@with_kernels
def test_a_call_from_inside_a_call_has_other_memory(compile):
    def program(x):
        h = x @ x
        return h + torch.ops.tests.call_back(h.sin() * 2)

    x, results = torch.randn(3, 3), []
    for function in (program, compile(program)):
        function(x)
        _inner.append(function)
        results.append(function(x))
    torch.testing.assert_close(*results)


@with_kernels
def test_a_weight_may_move_in_memory(compile):
    model = nn.Sequential(nn.Linear(8, 4096), nn.RMSNorm(4096, 1e-6), nn.Linear(4096, 2))
    x, compiled = torch.randn(2, 8), compile(model)
    compiled(x)
    model.share_memory()
    litter = [torch.full((4096,), 1e9) for _ in range(50)]
    torch.testing.assert_close(compiled(x), model(x))
    del litter


@pytest.mark.skipif(not Requirement.ONEDNN.is_met, reason="needs oneDNN")
@pytest.mark.parametrize("name", [name for name in WITH_KERNELS if "student" in name])
def test_a_students_graph_is_replayed_and_frozen_weights_are_packed(name):
    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4), nn.Tanh())
    x, compiled = torch.randn(2, 256), WITH_KERNELS[name](model)
    compiled(x)
    with torch.profiler.profile() as profile:
        result = compiled(x)
    torch.testing.assert_close(result, model(x))
    products = [event for event in profile.events() if event.name == "aten::addmm"]
    packed = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert (len(products), len(packed)) == ((1, 1) if "frozen" in name else (2, 0))
    # A product that is replayed is handed its memory, so it has one operand more than in eager.
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(x)
    shapes = [event.input_shapes for event in profile.events() if event.name == "aten::addmm"]
    assert shapes[-1][-1] == [2, 4]


def noting(seen, phase):
    def look(gm):
        seen.append(set(map(op_name, calls(gm))))
        return 1

    return NamedPass(phase.name, look, phase=phase)


@pytest.mark.parametrize(
    ("trains", "partitioner", "phases"),
    [
        (False, None, ["CAPTURED", "LOWERED", "FROZEN", "FINAL"]),
        (True, None, ["CAPTURED"]),
        (True, default_partition, ["CAPTURED", "FINAL", "FINAL"]),
    ],
)
def test_each_pass_gets_the_graph_of_its_phase(trains, partitioner, phases):
    layer, seen = nn.Linear(3, 3), []
    passes = [noting(seen, phase) for phase in reversed(Phase)]
    compiler = Compiler(passes, lambda gm: gm, partitioner=partitioner, freezing=True)
    with torch.set_grad_enabled(trains):
        result = torch.compile(lambda x: layer(x), backend=compiler)(torch.ones(2, 3))
        if trains:
            result.sum().backward()
    assert [stage.name for stage in compiler.stages[0] if stage.rewrites] == phases
    assert seen[0] == {"linear"}
    assert trains or seen[1:3] == [{"permute", "addmm"}, {"addmm"}]


def test_the_record_has_what_a_pass_made_and_erased():
    def sine_to_cosine(gm):
        (old,) = calls(gm)
        old.replace_all_uses_with(add_call(old, aten.cos.default, *old.args))
        tidy(gm)
        return 1

    compiler = Compiler([NamedPass("swap", sine_to_cosine)], lambda gm: gm)
    torch.compile(lambda x: x.sin(), backend=compiler)(torch.ones(2))
    (stage,) = (stage for stage in compiler.stages[0] if stage.rewrites)
    assert (stage.name, stage.created, stage.erased) == ("swap", {"cos_default"}, {"sin"})
    assert "cos" in stage.code and +compiler.rewrites == {"swap": 1}
