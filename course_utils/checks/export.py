"""Visible cases of lab 19."""

import copy
import io

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram, export

from course_utils.graphs import aten, calls, capture, find_calls
from course_utils.graphs.behaviour import mismatch
from course_utils.harness.expect import (
    expect,
    expect_close,
    expect_equal,
    expect_rewrites,
    is_equal,
    require,
)
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.passes import expect_recompiled
from course_utils.labs.export import CachingBackend, PairedTokens, after_a_restart, code_as_key
from course_utils.torch_private import tree_leaves

LAB = Lab(
    "19_export",
    makers={
        "x": lambda: torch.randn(3, 4),
        "y": lambda: torch.randn(3, 4),
        "self": lambda: Parts(),
    },
)
run_exported = LAB.exercise(
    "run_exported", points=4, forbids=("torch.export:ExportedProgram.module",)
)
export_any_size = LAB.exercise("export_any_size", points=4)
lower_for_device = LAB.exercise("lower_for_device", points=3)
drop_dropouts = LAB.exercise("drop_dropouts", points=4)
break_cache = LAB.exercise("break_cache", points=2)
cache_key = LAB.exercise("cache_key", points=3)
LAB.question("why_export_refuses", points=2)


class Parts(nn.Module):
    """A case's function is the `forward` of one of these."""

    def __init__(self) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.LayerNorm(4)
        self.total = nn.Buffer(torch.randn(4))
        self.unsaved = nn.Buffer(torch.randn(4), persistent=False)
        self.plain = torch.randn(4)


def _model_and_inputs(program: Program) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """Copies, with the case's function as the model's `forward`."""
    model, *inputs = copy.deepcopy(program.args)
    model.__class__ = type("Model", (Parts,), {"forward": program.function})
    return model, tuple(inputs)


def _exported(program: Program) -> ExportedProgram:
    return export(*_model_and_inputs(program))


def _expect_a_program(found: object) -> None:
    require(isinstance(found, ExportedProgram), f"Expected an ExportedProgram, got {found!r}.")


# run_exported


@torch.no_grad()
def _runs(answer, program: Program) -> None:
    (model, eager_inputs), (_, inputs) = _model_and_inputs(program), _model_and_inputs(program)
    for call in (1, 2):
        expected, found = tree_leaves(model(*eager_inputs)), answer(program.prepared, *inputs)
        require(isinstance(found, list | tuple), f"Expected a list, got {found!r}.")
        expect_close(list(found), expected, f"In call {call}, the list of results")
        expect_close(inputs, eager_inputs, f"After call {call}, the caller's input")


RUNS = Judge(
    _runs,
    prepare=lambda program: _exported(program).run_decompositions({}),
    caption="a module's forward; total and unsaved are buffers, and plain is just an attribute",
)


@run_exported.case(RUNS)
def parameters_and_two_inputs(self, x, y):
    """The graph takes one value for each input spec, in their order."""
    return self.linear(x) - y, x.sum()


@run_exported.case(RUNS)
def state_that_is_not_in_the_state_dict(self, x):
    """Where does the program keep the rest?"""
    return x * self.unsaved + self.plain


@run_exported.case(RUNS)
def a_buffer_is_written(self, x):
    """The graph returns the buffer's new value. That is no result, and the next call needs it."""
    self.total.add_(x.sum(0))
    return x - self.total


@run_exported.case(RUNS)
def an_input_is_written(self, x, y):
    """The caller must find the change in their own tensor."""
    y.mul_(2)
    return x + y


# export_any_size


@torch.no_grad()
def _exports(answer, program: Program) -> None:
    positions, (batch, length) = program.function()
    model = PairedTokens(positions)
    _expect_a_program(
        found := answer(model, torch.randn(batch, length, 4), torch.ones(batch, length))
    )
    module, longest = found.module(), positions // 2 * 2
    for size in ((batch, length), (1, 4), (70, 6), (2, longest)):
        inputs = torch.randn(*size, 4), torch.rand(size)
        try:
            result = module(*inputs)
        except (AssertionError, RuntimeError) as error:
            expect(False, f"Your program refuses a batch and a length of {size}: {error}")
        expect_close(result, model(*inputs), f"For a batch and a length of {size}, the result")


EXPORTS = Judge(_exports, caption="the model's positions, and the example's batch and length")


@export_any_size.case(EXPORTS)
def an_ordinary_example():
    """Both inputs have both sizes. An even length is twice some other size."""
    return 32, (3, 8)


@export_any_size.case(EXPORTS)
def an_example_of_one_sequence():
    """A size of 1 never becomes a symbol. You need not export the example as it is given."""
    return 32, (1, 8)


@export_any_size.case(EXPORTS)
def a_model_with_more_positions():
    """The upper bound is the model's."""
    return 51, (2, 10)


# lower_for_device


def _lowers(answer, program: Program) -> None:
    model, inputs = _model_and_inputs(program)
    layers = len(find_calls(program.prepared.graph_module, aten.linear.default))
    _expect_a_program(found := answer(program.prepared))
    ops = [node.target for node in calls(found.graph_module) if hasattr(node.target, "tags")]
    for op in ops:
        is_core = torch.Tag.core in op.tags and op is not aten.gelu.default
        expect(is_core or op is aten.linear.default, f"The device has no {op}.")
    expect_equal(ops.count(aten.linear.default), layers, "the number of linear layers")
    error = (found.module()(*inputs) - model(*inputs)).abs().max().item()
    expect(error < 2e-5, f"The result is off by {error:.1g}.")


LOWERS = Judge(_lowers, prepare=_exported, caption="a module's forward")


@lower_for_device.case(LOWERS)
def a_linear_layer_and_a_silu(self, x):
    """Begin with the default table. An operator that has no entry in it stays whole."""
    return F.silu(self.linear(x))


@lower_for_device.case(LOWERS)
def the_exact_gelu(self, x):
    """GELU is a core operator, so the default table has no entry for it."""
    return F.gelu(self.norm(x))


@lower_for_device.case(LOWERS)
def the_approximate_gelu(self, x):
    """It is the same operator, with an argument."""
    return F.gelu(self.linear(3 * x), approximate="tanh") + F.gelu(2 * x, approximate="tanh")


# drop_dropouts


def drops(count: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        exported, (model, inputs) = program.prepared, _model_and_inputs(program)
        gm, before = exported.graph_module, len(calls(exported.graph_module))
        said = answer(exported)
        expect_rewrites(before - len(calls(gm)), count, "the number of nodes removed")
        require(is_equal(said, count), f"It removed {count} nodes, and returned {said!r}.")
        expect_recompiled(gm)
        torch.export.save(exported, saved := io.BytesIO())
        saved.seek(0)
        results = []
        for module in (model, torch.export.load(saved).module()):
            torch.manual_seed(program.seed)
            results.append(module(*inputs))
        expect_close(results[1], results[0], "Saved and loaded, the program's result")

    judge = Judge(try_on, prepare=_exported, caption="a module's forward")
    return judge.gated("drop", opens=bool(count))


@drop_dropouts.case(drops(1))
def a_dropout_in_the_middle(self, x):
    """This much is an ordinary FX pass."""
    return self.linear(F.dropout(x.sin(), 0.3, training=False))


@drop_dropouts.case(drops(1), weight=2)
def a_dropout_is_the_result(self, x):
    """The signature names each result's node. What does it name now?"""
    return F.dropout(self.linear(x), 0.3, training=False)


@drop_dropouts.case(drops(2), weight=2)
def two_in_a_row_before_a_second_result(self, x):
    """When you come to the second, its input has changed."""
    y = F.dropout(F.dropout(x.exp(), 0.1, training=False), 0.2, training=False)
    return x.cos(), y


@drop_dropouts.case(drops(0))
def a_dropout_that_is_training(self, x):
    """This one does something. Read the node's arguments."""
    return F.dropout(x, 0.5, training=True) + 1


# The cache


@break_cache.case()
def a_stale_hit(break_cache):
    """Which calls leave no operator behind when they are traced on one input, and do on another?"""
    program, first, second = break_cache()
    stale = CachingBackend(code_as_key)
    for x in (first, second):
        fresh = after_a_restart(CachingBackend(code_as_key), program, x.clone())
        require(not mismatch(program(x.clone()), fresh), "It differs even with an empty cache.")
    after_a_restart(stale, program, first.clone())
    result = after_a_restart(stale, program, second.clone())
    expect(stale.hits == 1, "The two inputs give different code, so the cache is missed.")
    expect(mismatch(program(second.clone()), result), "The cached graph is right for both inputs.")


def keyed(same: bool) -> Judge:
    """Each case also has a pair of the other kind, since hits alone are free, and so are misses."""

    def prepare(program: Program) -> list:
        trials = list(program.function())
        function, x, dtype = trials[0]
        trials.append(((lambda x: -x) if same else function, x, dtype))
        return [(capture(function, x), dtype) for function, x, dtype in trials]

    def try_on(answer, program: Program) -> None:
        keys = []
        for (gm, inputs), dtype in program.prepared:
            with torch.autocast("cpu", dtype or torch.bfloat16, enabled=dtype is not None):
                keys.append(answer(gm, inputs))
        require(all(type(key) is str for key in keys), f"Expected a string, got {keys[0]!r}.")
        control = keys.pop()
        if same:
            require(control != keys[0], "Two different programs get the same key.")
            expect(len(set(keys)) == 1, "The keys differ, so the cache is missed for nothing.")
        else:
            require(control == keys[0], "Captured twice, one program gets two keys.")
            expect(len(set(keys)) == len(keys), "Two of the keys are equal: a stale hit.")

    caption = "for each compilation: the program, its input, and autocast's dtype"
    return Judge(try_on, prepare=prepare, caption=caption)


@cache_key.case(keyed(same=True))
def only_the_values_differ():
    """The two graphs and the two inputs are different objects, as after a restart."""
    return [(lambda x: x.sin(), torch.randn(3, 4), None) for _ in range(2)]


@cache_key.case(keyed(same=False))
def another_constant_in_the_code():
    """The code still belongs in the key."""
    return (lambda x: x + 1, torch.ones(3), None), (lambda x: x + 1.5, torch.ones(3), None)


@cache_key.case(keyed(same=False))
def another_dtype_or_shape():
    """Tracing drops a needless cast, and writes sizes into the graph."""
    inputs = torch.ones(3, 4), torch.ones(3, 4).double(), torch.ones(5, 4)
    return [(lambda x: x.float().flatten(), x, None) for x in inputs]


@cache_key.case(keyed(same=False))
def another_layout():
    """`reshape` is traced as a view or as a copy. What does that depend on?"""
    return [(lambda x: x.reshape(-1), x, None) for x in (torch.ones(4, 4), torch.ones(4, 4).T)]


@cache_key.case(keyed(same=False))
def autocast_is_off_and_then_on():
    """Neither the code nor the inputs show it."""
    dtypes = None, torch.bfloat16, torch.float16
    return [(lambda x: x @ x, torch.ones(4, 4), dtype) for dtype in dtypes]
