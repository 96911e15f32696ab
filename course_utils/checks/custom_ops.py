"""Visible cases of lab 05."""

import itertools
import random

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from course_utils.graphs import compare, example_value, storage_id
from course_utils.harness.expect import (
    expect,
    expect_close,
    expect_equal,
    expect_error,
    expect_rounded_once,
    expect_same_behaviour,
    require,
)
from course_utils.harness.inputs import learnable, matrix, wide
from course_utils.harness.labs import Judge, Lab, Numbers, Program
from course_utils.torch_private import FakeTensorMode, fresh_compiler, tree_leaves

WIDTH = 24
CALLED_ON = "The op is called on what this returns:"
LAB = Lab(
    "05_custom_ops",
    makers={
        "x": lambda: 2 * torch.randn(random.randint(40, 60), WIDTH),
        "bias": lambda: torch.randn(WIDTH),
        "a": learnable,
    },
)
saved_bytes = LAB.exercise("saved_bytes", points=4)
kernel = LAB.exercise("fused_bias_gelu", points=4)
fake = LAB.exercise("bias_gelu_fake", points=4)
gradient = LAB.exercise("BiasGeluGradient", points=6)
expose_fake = LAB.exercise("expose_fake", points=2)
LAB.question("why_the_builtin_wins", points=2)


# saved_bytes


def holds(multiple: float) -> Judge:
    """The program saves this many times the bytes of its first input."""

    def try_on(answer, program: Program) -> Numbers:
        found = answer(program.function, *program.args)
        expect_equal(found, round(multiple * program.args[0].nbytes), "the number of bytes")
        return {"bytes": int(found)}

    return Judge(try_on, kind="some") if multiple else Judge(try_on, pays_after="some")


@saved_bytes.case(holds(2))
def an_input_and_an_intermediate(a):
    """Each sine saves its argument, and the first of those is the input."""
    return a.sin().sin()


@saved_bytes.case(holds(1), weight=2)
def one_storage_saved_three_times(a):
    """`exp` saves its result, and the product saves two views of it."""
    e = a.exp()
    return e[0] * e.T[1]


@saved_bytes.case(holds(1), weight=2)
def a_slice_keeps_its_whole_storage(a):
    """The size of a tensor is not the size of its storage."""
    return (a + 1)[0].sin()


@saved_bytes.case(holds(1.5))
def two_dtypes(a):
    """Not every element has four bytes."""
    return a.sin().half().sin()


@saved_bytes.case(holds(300), weight=2)
def storages_that_are_freed_at_once(a):
    """All 300 count. Once a storage is freed, the next may get its address and its id."""
    for _ in range(300):
        (a + 1).sin()


@saved_bytes.case(holds(0))
def nothing_to_save(a):
    """The derivative of a sum needs no values."""
    return (a + a).sum()


# The kernel, its fake and its gradient: each case's function makes the arguments.


def in_float64(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x.double() + bias.double())


def oracle(x: Tensor, bias: Tensor) -> Tensor:
    return in_float64(x, bias).to(torch.result_type(x, bias)).contiguous()


_serial = itertools.count()


def oracle_op():
    """A new op with a right kernel, on which one part of a student's work is tried alone."""
    return torch.library.custom_op(f"course_cases::op{next(_serial)}", oracle, mutates_args=())


def expect_accurate(actual: Tensor, exact: Tensor, dtype: torch.dtype, what: str) -> None:
    expect_close(actual, exact.to(dtype), what)
    if dtype.itemsize == 2 and actual.numel() > 200:
        expect_rounded_once(actual, exact, what)


def _computes(answer, program: Program) -> None:
    x, bias = program.function(*program.args)
    originals = x.clone(), bias.clone()
    result = answer(x, bias)
    expect_close((x, bias), originals, "Afterwards, an input")
    expect_accurate(result, in_float64(x, bias), torch.result_type(x, bias), "The result")
    expect(result.is_contiguous(), "The result is not contiguous.")


def _describes(answer, program: Program) -> None:
    x, bias = program.function(*program.args)
    real = oracle(x, bias)
    with FakeTensorMode() as mode:
        result = answer(mode.from_tensor(x), mode.from_tensor(bias))
    require(isinstance(result, Tensor), f"Expected a tensor, got a {type(result).__name__}.")
    expect_equal((result.shape, result.dtype), (real.shape, real.dtype), "the shape and dtype")
    expect(result.is_contiguous(), "The real result is contiguous, and the fake one is not.")
    op = oracle_op()
    op.register_fake(answer)
    torch.library.opcheck(op, (x, bias), test_utils="test_faketensor")


def differentiable(formula):
    op = oracle_op()
    op.register_fake(oracle)

    def backward(ctx, grad):
        # Autograd would sum a gradient of too large a shape by itself, and hide the mistake.
        found = formula.backward(ctx, grad)
        for gradient, shape in zip(found, (grad.shape, grad.shape[-1:]), strict=False):
            if gradient is not None:
                expect_equal(tuple(gradient.shape), tuple(shape), "the shape of a gradient")
        return found

    op.register_autograd(backward, setup_context=formula.setup_context)
    return op


def _differentiates(formula, program: Program) -> None:
    inputs = [t.detach().requires_grad_() for t in program.function(*program.args)]
    result = differentiable(formula)(*inputs)
    upstream = torch.randn_like(result)
    found = torch.autograd.grad(result, inputs, upstream)
    wide = [t.detach().double().requires_grad_() for t in inputs]
    exact = torch.autograd.grad(in_float64(*wide), wide, upstream.double())
    for name, actual, expected in zip(("x", "the bias"), found, exact, strict=True):
        expect_accurate(actual, expected, actual.dtype, f"The gradient of {name}")


def _refuses(answer, program: Program) -> None:
    expect_error(ValueError, answer, *program.function(*program.args))


computes = Judge(_computes, kind="work", caption=CALLED_ON)
describes = Judge(_describes, kind="work", caption=CALLED_ON)
differentiates = Judge(_differentiates, kind="work", caption=CALLED_ON)
refuses = Judge(_refuses, pays_after="work", caption=CALLED_ON)


@kernel.case(computes)
@fake.case(describes)
@gradient.case(differentiates)
def a_matrix(x, bias):
    """The plainest call. GELU here is the exact one, not the tanh approximation."""
    return x.clamp(-2, 2), bias.clamp(-0.7, 0.7)


@kernel.case(computes, x=wide(2, 3, WIDTH, dtype=torch.float64))
@gradient.case(differentiates, weight=2, x=wide(2, 3, WIDTH, dtype=torch.float64))
def three_dimensions_in_float64(x, bias):
    """The bias is shared by every leading dimension, and float64 must not be narrowed."""
    return x, bias.double()


@kernel.case(computes)
@gradient.case(differentiates, weight=2)
def a_single_row(x, bias):
    """There is no leading dimension. In a gradient, `sum(dim=())` would sum over the only one."""
    return x[0], bias


@kernel.case(computes, weight=2)
@fake.case(describes, weight=3)
@gradient.case(differentiates)
def mixed_dtypes(x, bias):
    """The result has the wider of the two dtypes, and nothing is narrowed before the end."""
    return x.bfloat16(), bias


@kernel.case(computes, weight=2)
@fake.case(describes)
@gradient.case(differentiates, weight=2)
def half_precision(x, bias):
    """Widen before you add, and round once, at the end."""
    return x.bfloat16(), bias.bfloat16()


@kernel.case(computes)
@gradient.case(differentiates)
def the_negative_tail_in_half_precision(x, bias):
    """Here even the rounding of `x + bias` shows. Widen before you add."""
    return (-2.5 - x.abs() / 4).bfloat16(), (bias / 8).bfloat16()


@kernel.case(computes)
@gradient.case(differentiates)
def a_float64_bias(x, bias):
    """The dtype to work in depends on both arguments."""
    return x, bias.double()


@kernel.case(computes, weight=2, x=wide(WIDTH, 7))
@fake.case(describes, weight=2, x=wide(WIDTH, 7))
@gradient.case(differentiates, x=wide(WIDTH, 7))
def a_transposed_input(x, bias):
    """Element-wise ops and `empty_like` copy the layout of their input."""
    return x.T, bias


@kernel.case(computes)
@fake.case(describes)
@gradient.case(differentiates)
def no_columns(x, bias):
    """`reshape(-1, 0)` cannot work out what -1 stands for."""
    return x[:, :0], bias[:0]


@kernel.case(refuses, weight=2)
@fake.case(refuses, weight=2)
def a_bias_that_would_broadcast(x, bias):
    """`+` takes a bias of length 1. The op does not."""
    return x, bias[:1]


@kernel.case(refuses)
@fake.case(refuses)
def a_bias_with_two_dimensions(x, bias):
    """Check the number of dimensions as well as the length."""
    return x, bias[None]


@kernel.case(refuses)
@fake.case(refuses)
def an_input_with_no_dimensions(x, bias):
    """There is no `x.shape[-1]` to look at."""
    return x[0, 0], bias


@kernel.case(refuses)
@fake.case(refuses)
def neither_has_a_dimension(x, bias):
    """Their shapes agree, and still the bias is no vector."""
    return x[0, 0], bias[0]


@fake.case()
def symbolic_sizes(bias_gelu_fake, x, bias):
    """`int(size)` or `len(x)` would turn a symbol into one fixed number."""
    traced = make_fx(lambda x, bias: bias_gelu_fake(x, bias), tracing_mode="symbolic")(x, bias)
    results = traced.graph.output_node().all_input_nodes
    require(len(results) == 1, "Expected a tensor.")
    sizes = example_value(results[0]).shape
    expect(not any(map(is_concrete_int, sizes)), f"The result's sizes have become {tuple(sizes)}.")


@fake.case()
def another_device(bias_gelu_fake, x, bias):
    """`torch.empty` makes a tensor on the default device."""
    result = bias_gelu_fake(x.to("meta"), bias.to("meta"))
    expect_equal(result.device.type, "meta", "the result's device")


@gradient.case(weight=3)
def only_the_inputs_are_saved(BiasGeluGradient, x, bias):
    """Recompute the rest. A tensor kept as an attribute of `ctx` is saved too, only unsafely."""
    op = differentiable(BiasGeluGradient)
    result = op(x.requires_grad_(), bias.requires_grad_())
    saved, attributes = result.grad_fn.saved_tensors, tree_leaves(vars(result.grad_fn))
    expect(not any(map(torch.is_tensor, attributes)), "A tensor is kept as an attribute of ctx.")
    expect_equal(len(saved), 2, "the number of tensors saved")
    expect({*map(storage_id, saved)} == {*map(storage_id, (x, bias))}, "They are not the inputs.")
    expect_same_behaviour(oracle, op, [x, bias], "The op")


@gradient.case()
def gradcheck_and_a_compiled_network(BiasGeluGradient, x, bias):
    """`backward` is traced with fake tensors, so it cannot look at values."""
    op = differentiable(BiasGeluGradient)
    inputs = [x[:2].double().requires_grad_(), bias.double().requires_grad_()]
    expect(torch.autograd.gradcheck(op, inputs, raise_exception=False), "gradcheck fails.")
    compiled = torch.compile(lambda x, b: op(x, b) @ x.T, backend="aot_eager", fullgraph=True)
    expect_same_behaviour(lambda x, b: oracle(x, b) @ x.T, compiled, inputs, "Compiled, it")


# The fake kernel to expose


def scale_columns(x: Tensor, factors: Tensor) -> Tensor:
    return (x * factors).contiguous()


def lying_fake(x: Tensor, factors: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def compiled_differently(program, fake_kernel, x: Tensor) -> str | None:
    """How `program(scale, x)` differs from eager when compiled, if `scale` has this fake kernel."""
    name = f"course_cases::scale{next(_serial)}"
    scale = torch.library.custom_op(name, scale_columns, mutates_args=())
    scale.register_fake(fake_kernel)
    with fresh_compiler():
        compiled = torch.compile(program, backend="aot_eager", fullgraph=True)
        return compare(program, compiled, [lambda a, b: scale(a, b), x])


@expose_fake.case(x=matrix)
def the_lie_changes_the_result(expose_fake, x):
    """The real kernel runs either way. What does the compiler decide from the fake's result?"""
    fakes = scale_columns, lying_fake, scale_columns
    before, with_the_lie, after = (compiled_differently(expose_fake, fake, x) for fake in fakes)
    found = before or after
    require(found is None, f"Even with a truthful fake kernel, the compiled program {found}.")
    expect(
        with_the_lie, "Either the fake kernel told the truth here, or nothing depended on its lie."
    )
