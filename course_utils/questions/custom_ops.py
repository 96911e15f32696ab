"""Questions on lab 05."""

import random
import textwrap
from collections import Counter

import torch
from torch import Tensor

from course_utils.graphs import calls, op_name, partitions
from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import POINTWISE, listed, saved_by, total_bytes


@question(minutes=4)
def what_a_custom_op_saves(rng: random.Random) -> Question:
    kept = rng.choice(("*inputs", "output", "*inputs, output"))
    definition = f"""
        @torch.library.custom_op("paper::shifted_exp", mutates_args=())
        def shifted_exp(t: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
            return (t + shift).exp()

        def setup_context(ctx, inputs, output):
            ctx.save_for_backward({kept})

        shifted_exp.register_autograd(backward, setup_context=setup_context)
    """
    rows, columns = rng.choice((2, 3, 4, 10)), rng.choice((5, 10))
    lines = [
        textwrap.dedent(definition),
        f"x = torch.randn({rows}, {columns}, requires_grad=True)",
        f"bias = torch.randn({columns}, requires_grad=True)",
        f"h = x.{rng.choice(POINTWISE)}()",
        "y = shifted_exp(h, bias)",
        f"z = y.{rng.choice(POINTWISE)}()",
    ]
    saved, account = saved_by(lines, backward=lambda ctx, grad: None)
    total, working = total_bytes(saved)
    return Question(
        "How many bytes does autograd save while this runs in eager mode? Count each storage "
        "once, those of `x` and `bias` too if they are saved. The op's `backward` is not shown. "
        "Torch's own element-wise functions follow lab 04's rule of thumb. Give a number.",
        "\n".join(lines),
        answer=str(total),
        why=f"{account}. Nothing inside the kernel is saved. So {working}.",
    )


def _properties(tensor: Tensor) -> dict[str, object]:
    layout = "contiguous" if tensor.is_contiguous() else "not contiguous"
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"shape": tuple(tensor.shape), "dtype": dtype, "layout": layout}


@question(minutes=3)
def where_a_fake_kernel_lies(rng: random.Random) -> Question:
    fakes = (
        "torch.empty_like(x)",
        "torch.empty_like(x, dtype=y.dtype)",
        "x.new_empty(x.shape)",
        "y.new_empty(x.shape)",
    )
    left, right = rng.choices(("bfloat16", "float32", "float64"), k=2)
    shape, swap = rng.choice((("4, 3", ""), ("3, 4", ".T"), ("3, 4", ".T")))
    program = f"""
        def kernel(x, y):
            return (x {rng.choice("+*")} y).contiguous()

        def fake_kernel(x, y):
            return {rng.choice(fakes)}

        x = torch.ones({shape}, dtype=torch.{left}){swap}
        y = torch.ones({rng.choice(("3", "4, 1", "2, 1, 3", "1, 4, 3"))}, dtype=torch.{right})
    """
    names = run(program)
    real, fake = (_properties(names[f](names["x"], names["y"])) for f in ("kernel", "fake_kernel"))
    return Question(
        "A custom op has this kernel and this fake kernel, and is called with `x` and `y`. Which "
        "of the result's shape, dtype and layout does the fake kernel get wrong? Take the layout "
        "to be only whether a tensor is contiguous, as `t.new_empty(...)` is, with the dtype of "
        "`t`. List those words, or write none.",
        program,
        answer=listed(key for key in real if real[key] != fake[key]),
        why=f"The kernel gives {listed(real.values())}. The fake claims {listed(fake.values())}.",
    )


_FUNCTIONS_AND_GRADIENTS = (
    ("x * x + 1", "grad * x * 2"),
    ("x.sin() + 1", "grad * x.cos()"),
    ("x * x * x", "grad * 3 * x * x"),
    ("x.exp() + x", "grad * (x.exp() + 1)"),
    ("x.sin() + x * x", "grad * (x.cos() + x * 2)"),
)


@question(minutes=3)
def what_the_compiler_sees_of_an_op(rng: random.Random) -> Question:
    kernel, gradient = rng.choice(_FUNCTIONS_AND_GRADIENTS)
    result = "x"
    for step in rng.choices(("op({})", "op({})", "op({} * 2)", "op({} + 1)"), k=rng.choice((2, 3))):
        result = step.format(result)
    program = f"""
        @torch.library.custom_op("paper::op", mutates_args=())
        def op(x: torch.Tensor) -> torch.Tensor:
            return {kernel}

        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return {gradient}

        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(inputs[0])

        op.register_fake(lambda x: torch.empty_like(x))
        op.register_autograd(backward, setup_context=setup_context)

        def f(x):
            return {result}
    """
    [part] = partitions(run(program)["f"], torch.rand(3, requires_grad=True))
    halves = [Counter(map(op_name, calls(half))) for half in (part.forward, part.backward)]
    forward, backward = (listed(f"{n} of `{op}`" for op, n in half.items()) for half in halves)
    return Question(
        "`f` goes through `aot_autograd` with the default partitioner, and `x` requires a "
        "gradient. Each of torch's own operations is one node. The gradient of `t * 2` takes one "
        "node, and that of `t + 1` takes none. The partitioner moves no operation from one pass "
        "to the other. How many call nodes does the forward graph have, "
        "and how many the backward graph? Give the two numbers in that order.",
        program,
        answer=listed(half.total() for half in halves),
        why=f"The kernel is hidden, so the forward graph has {forward}. `backward` is traced for "
        f"each use of the op, so the backward graph has {backward}.",
    )
