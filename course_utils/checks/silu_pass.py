"""Visible cases of lab 02."""

import operator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import GraphModule, Node

from course_utils.graphs import calls, example_value, op_name
from course_utils.harness.expect import expect, expect_equal
from course_utils.harness.inputs import images, integers, learnable, matrix
from course_utils.harness.labs import Judge, Lab, Numbers, Program
from course_utils.harness.outcomes import Fault
from course_utils.judges.passes import (
    apply_pass,
    expect_miscompile,
    must_behave,
    must_keep_meta,
    must_match,
    must_rewrite,
    with_dynamo,
    with_symbolic_trace,
)
from course_utils.models import SmallCNN

LAB = Lab("02_silu_pass", makers={"x": matrix, "y": matrix})
match_silu = LAB.exercise("match_silu", points=4)
safe_to_fuse = LAB.exercise("safe_to_fuse", points=4)
rewrite_silu = LAB.exercise("rewrite_silu", points=6)
remove_dead_code = LAB.exercise(
    "remove_dead_code",
    points=4,
    forbids=("torch.fx:Graph.eliminate_dead_code()", "course_utils.graphs:tidy"),
)
break_squares = LAB.exercise("break_squares", points=2)
LAB.question("why_passes_decline", points=2)


def matches(count: int) -> Judge:
    def is_right(node: Node, match) -> bool:
        if not isinstance(match, tuple | list) or len(match) != 2:
            return False
        y, sigmoid = match
        return set(match) == set(node.all_input_nodes) and sigmoid.all_input_nodes == [y]

    return must_match(count, is_right)


def verdict(safe: bool) -> Judge:
    """For a program with one sigmoid and one product. A constant answer earns nothing."""

    def try_on(answer, program: Program) -> None:
        nodes = {op_name(node): node for node in calls(program.prepared[0])}
        sigmoid, product = nodes["sigmoid"], nodes["mul"]
        said = answer(sigmoid.all_input_nodes[0], sigmoid, product)
        expect(said is not None, "Expected True or False, got None.")
        expect_equal(bool(said), safe, "the verdict")

    return Judge(try_on, kind=str(safe), pays_after=str(not safe), prepare=with_dynamo)


def fuses(count: int, sigmoids: int | None = None, trace=with_dynamo) -> Judge:
    """`sigmoids` is how many sigmoids go; by default one for each product."""
    gone = count if sigmoids is None else sigmoids
    return must_rewrite(count, {"silu": count, "mul": -count, "sigmoid": -gone}, trace)


def removes(count: int) -> Judge:
    def try_on(answer, program: Program) -> Numbers:
        gm, inputs = program.prepared
        before = len(gm.graph.nodes)
        reported = apply_pass(answer, gm, inputs)
        left = ", ".join(node.name for node in calls(gm))
        erased = before - len(gm.graph.nodes)
        miscounted = f"Expected {count} node(s) to go, but {erased} did. Remaining: {left}."
        fault = Fault.NOT_REWRITTEN if erased < count else Fault.REWRITTEN_TOO_OFTEN
        expect(erased == count, miscounted, fault)
        expect_equal(reported, count, "the count returned")
        return {"removed": reported}

    return Judge(try_on, kind="rewrite", prepare=with_dynamo)


safe, unsafe, behaves = verdict(True), verdict(False), must_behave()


# Spellings


@match_silu.case(matches(2))
@rewrite_silu.case(fuses(2), y=learnable)
def either_order(y):
    """The plainest spelling, with the sigmoid on the right and then on the left."""
    return y * torch.sigmoid(y), torch.sigmoid(y) * y


@match_silu.case(matches(3))
@rewrite_silu.case(fuses(3))
def functions_and_methods(y):
    """A method call has the op `call_method`, and its target is a string."""
    a = torch.mul(y, F.sigmoid(y))
    b = y.mul(y.sigmoid())
    return a, b, torch.multiply(torch.special.expit(y), y)


@match_silu.case(matches(2))
@rewrite_silu.case(fuses(2))
def keyword_arguments(y):
    """An operand passed by keyword is not in `node.args`."""
    a = torch.mul(input=y, other=torch.sigmoid(input=y))
    return a, y.sigmoid().multiply(other=y)


@rewrite_silu.case(behaves, weight=2)
def unrelated_effects_survive(x, y):
    """Nothing uses the results of the first two lines. Did your clean-up take them?"""
    x.add_(1)
    F.dropout(x)
    return y * torch.sigmoid(y)


@match_silu.case(matches(2))
def a_sigmoid_of_a_sigmoid(x):
    """Both operands are sigmoids here, and only one of them plays the part of y."""
    y = torch.sigmoid(x)
    return y * torch.sigmoid(y), torch.sigmoid(y) * y


@match_silu.case(matches(1))
def numbers_as_operands(y):
    """An operand need not be a node."""
    return 2 * torch.sigmoid(y), y * 3, y * torch.sigmoid(y)


@match_silu.case(matches(0))
@rewrite_silu.case(behaves)
def operands_that_only_look_alike(y):
    """The sigmoid's input and the other operand must be the very same node."""
    return y[0] * torch.sigmoid(y[1])


@match_silu.case(matches(0))
@rewrite_silu.case(behaves)
def forms_that_write_in_place(x, y):
    """`sigmoid_` overwrites y before the product reads it, and `mul_` must go on writing x."""
    x.mul_(torch.sigmoid(x))
    return y * y.sigmoid_()


@match_silu.case(replace(matches(0), prepare=with_symbolic_trace), sigmoid=nn.Tanh)
def other_operations(y, sigmoid):
    """Check what both nodes call, and their `op`: the last is a layer, whose target is its name."""
    return y + torch.sigmoid(y), y * torch.tanh(y), y * sigmoid(input=y)


# Safety


@safe_to_fuse.case(safe)
def only_reads_between_the_halves(y):
    """Reading y, or taking a view of it, changes nothing."""
    s = torch.sigmoid(y)
    total = y.view(-1).sum()
    return y * s, total


@safe_to_fuse.case(safe, y=lambda: matrix().bfloat16())
def half_precision_and_a_random_draw(y):
    """Any floating-point dtype will do, and a draw changes neither half."""
    s = y.sigmoid()
    noise = torch.rand_like(y)
    return s * y, noise


@safe_to_fuse.case(safe)
@rewrite_silu.case(fuses(1))
def writes_before_and_after(y):
    """Only a write between the two halves makes them read different values."""
    y.add_(1)
    result = y * torch.sigmoid(y)
    y.add_(1)
    return result


@safe_to_fuse.case(safe)
@rewrite_silu.case(fuses(1))
def a_write_to_other_memory(y, x):
    """This write touches neither y nor the sigmoid. It must not stop the rewrite, or be lost."""
    t = x + 1
    s = torch.sigmoid(y)
    t.add_(1)
    return y * s, t


@safe_to_fuse.case(unsafe)
@rewrite_silu.case(behaves, weight=2)
def a_write_between_the_two_halves(y):
    """Which value of y did the sigmoid read, and which would a silu read?"""
    s = torch.sigmoid(y)
    y.add_(1)
    return y * s


@safe_to_fuse.case(unsafe)
@rewrite_silu.case(behaves, weight=2)
def a_write_through_a_view(x):
    """The write's target is another node than y. Is it other memory?"""
    y = x + 1
    row = y[0]
    s = torch.sigmoid(y)
    row.add_(1)
    return y * s


@safe_to_fuse.case(unsafe)
@rewrite_silu.case(behaves, weight=2)
def a_write_that_returns_nothing(x):
    """Ask for the memory of what a node writes to, not for the memory of its own result."""
    y = x + 1
    s = torch.sigmoid(y)
    y[0] = 5
    return y * s


@safe_to_fuse.case(unsafe)
@rewrite_silu.case(behaves, weight=2)
def a_write_to_the_sigmoid(y):
    """By the time of the product, is s still the sigmoid of y?"""
    s = torch.sigmoid(y)
    s.clamp_(max=0.3)
    return y * s


@safe_to_fuse.case(unsafe)
@rewrite_silu.case(behaves, weight=2)
def a_product_with_out(y):
    """This product does not only return its result. Who would fill the buffer?"""
    buffer = torch.zeros_like(y)
    top = buffer[:2]
    torch.mul(y, torch.sigmoid(y), out=buffer)
    return top + 1


@safe_to_fuse.case(unsafe)
@rewrite_silu.case(behaves, weight=2)
def a_sigmoid_with_out(x, y):
    """The sigmoid can have an `out=` too."""
    return y * torch.sigmoid(y, out=x)


@safe_to_fuse.case(unsafe, y=learnable)
@rewrite_silu.case(behaves, weight=2, y=learnable)
def a_change_of_grad_mode(y):
    """The values would agree. Through which factors does the gradient flow?"""
    with torch.no_grad():
        s = torch.sigmoid(y)
    return y * s


@safe_to_fuse.case(unsafe, y=integers)
@rewrite_silu.case(behaves, weight=2, y=integers)
def integer_input(y):
    """`sigmoid` promotes integers to floats. `silu` does not take them."""
    return y * torch.sigmoid(y)


# Surgery


@rewrite_silu.case(fuses(2), batch=images, model=lambda: SmallCNN().eval())
def the_running_model(batch, model):
    """Both products become `F.silu`, and both sigmoids go."""
    return model(batch)


@rewrite_silu.case(fuses(2))
def one_silu_after_another(y):
    """The first rewrite erases the node that was the second pattern's y."""
    z = y * torch.sigmoid(y)
    return z * torch.sigmoid(z)


@rewrite_silu.case(fuses(1, sigmoids=0), y=learnable)
def a_sigmoid_with_another_user(y):
    """The product is still rewritten, and the sigmoid stays for its other user."""
    s = torch.sigmoid(y)
    return y * s, s + 1


@rewrite_silu.case(must_keep_meta())
def the_new_node_is_described(y):
    """The next pass will ask the new node for its dtype and memory, as you asked the old one."""
    return y * torch.sigmoid(y)


# Dead code


@remove_dead_code.case(removes(3))
def a_chain_of_unused_values(x, y):
    """`exp` has a user, but only a dead one. Placeholders stay, used or not."""
    (x.exp() + y).sum()
    return x + 1


@remove_dead_code.case(removes(3), weight=2)
def a_write_that_nobody_reads(x):
    """The write has an effect, but on memory that no live node touches."""
    scratch = x.clone()
    scratch[0].zero_()
    return x + 1


@remove_dead_code.case(removes(1))
def an_argument_passed_by_keyword(x):
    """A node needs its `kwargs` as much as its `args`."""
    x.sin()
    return torch.add(x, other=x.exp())


@remove_dead_code.case(behaves, weight=2)
def writes_to_inputs(x, y):
    """The caller can see the inputs afterwards, returned or not."""
    x.add_(1)
    F.relu(y, inplace=True)
    return x.sum()


@remove_dead_code.case(behaves, weight=2)
def a_write_that_is_read_through_another_node(x):
    """No edge leads from the write to the output. They only share memory."""
    total = torch.zeros_like(x)
    total[0].add_(x[1].exp())
    return total


@remove_dead_code.case(behaves, weight=2)
def an_unused_random_draw(x):
    """Removing one draw changes every draw after it."""
    F.dropout(x)
    return x + torch.rand_like(x)


@remove_dead_code.case(behaves, weight=2, batch=images, norm=lambda: nn.BatchNorm2d(3))
def an_unused_batch_norm_in_training(batch, norm):
    """Its result is unused, but it updates three buffers."""
    norm(batch)
    return batch + 1


@remove_dead_code.case(removes(1), x=learnable)
def mode_switches_and_assertions(x):
    """Only the cosine is dead. `is_impure()` knows about the other unused nodes."""
    assert x.isfinite().all(), "x is not finite"
    with torch.no_grad():
        x.cos()
        frozen = x + 1
    return frozen * x


@remove_dead_code.case(removes(1))
def a_switch_that_is_not_impure(x):
    """Only the sine is dead. `is_impure()` does not know inference mode."""
    with torch.inference_mode():
        x.sin()
        return x + 1


# The pass to break


def looks_alike(a, b) -> bool:
    """Whether a and b are the same call on arguments that look alike."""
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return type(a) is type(b) and a == b
    if (a.op, a.target, a.kwargs) != (b.op, b.target, b.kwargs):
        return False
    return len(a.args) == len(b.args) and all(map(looks_alike, a.args, b.args))


def square_lookalikes(gm: GraphModule, same=looks_alike) -> int:
    """Rewrite `a * b` to `torch.square(a)` where a and b are the same floats."""
    count = 0
    for node in calls(gm):
        if node.target is operator.mul and same(*node.args):
            a = node.all_input_nodes[0]
            if example_value(a).is_floating_point():
                node.target, node.args = torch.square, (a,)
                count += 1
    gm.recompile()
    return count


def expect_miscompiled(program, x) -> None:
    correct = partial(square_lookalikes, same=operator.is_)
    expect_miscompile(program, x, square_lookalikes, correct)


@break_squares.case()
def the_pass_miscompiles_your_program(break_squares, x):
    """When do two calls with the same target and the same arguments give different results?"""
    expect_miscompiled(break_squares, x)
