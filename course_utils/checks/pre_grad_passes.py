"""Visible cases of lab 07."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from course_utils.graphs import arguments, calls, capture, op_name, spelling, written_by
from course_utils.harness.expect import (
    expect,
    expect_equal,
    expect_error,
    expect_rewrites,
    expect_same_behaviour,
)
from course_utils.harness.inputs import learnable, matrix
from course_utils.harness.labs import Judge, Lab, Numbers, Program
from course_utils.judges.passes import (
    apply_pass,
    expect_miscompile,
    must_behave,
    must_match,
    must_rewrite,
    with_dynamo,
    with_symbolic_trace,
)
from course_utils.labs.pre_grad_passes import SEEDED, Step


def tensor(*shape: int):
    return lambda: torch.randn(shape, requires_grad=True)


PRE_GRAD = "torch._inductor.fx_passes.pre_grad"

LAB = Lab(
    "07_pre_grad_passes",
    makers={
        "x": learnable,
        "y": learnable,
        "cube": tensor(3, 3, 3),
        "other": tensor(3, 3, 3),
        "linear": lambda: nn.Linear(3, 5),
        "identity": nn.Identity,
        "relu": nn.ReLU,
    },
)
replace_functions = LAB.exercise("replace_functions", points=3)
remove_identity = LAB.exercise(
    "remove_identity", points=2, forbids=(f"{PRE_GRAD}:remove_identity",)
)
sink_cat = LAB.exercise(
    "sink_cat_after_pointwise",
    points=4,
    forbids=(f"{PRE_GRAD}:sink_cat_after_pointwise", f"{__name__}:sink_carelessly"),
)
swapped_source = LAB.exercise("swapped_source", points=2)
fuse_permutes = LAB.exercise("fuse_permutes", points=4)
run_steps = LAB.exercise("run_steps", points=3)
break_sinking = LAB.exercise("break_sinking", points=2)
LAB.question("why_before_autograd", points=2)

behaves = must_behave()


# replace_functions


class Replacing(TorchFunctionMode):
    """While this mode is on, a call of one of the table's keys goes to its value."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return self.table.get(func, func)(*args, **(kwargs or {}))


def doubled(input):
    return 2 * input


def shifted(input, beta=1.0, threshold=20.0):
    return input + beta


def replaces(count: int, table, spared=(), **switch: bool) -> Judge:
    """The graph does what the program does under `Replacing`, without the `spared` keys."""

    def try_on(answer, program: Program) -> Numbers:
        gm, inputs = program.prepared

        def expected(*inputs):
            with Replacing({key: table[key] for key in table if key not in spared}):
                return program.function(*inputs)

        made = answer(gm, dict(table), **switch)
        expect_rewrites(made, count, "the number of calls changed")
        expect_same_behaviour(
            expected, gm.forward, inputs, "Beside the program under that table, yours"
        )
        return {"replaced": made}

    entries = ", ".join(f"{key.__name__}: {value.__name__}" for key, value in table.items())
    caption = f"The table: {{{entries}}}" + ", with fallback_random=True" * bool(switch)
    judge = Judge(try_on, caption=caption, prepare=with_dynamo)
    return replace(judge, kind="rewrite") if count else replace(judge, pays_after="rewrite")


def cosine(input):
    return input.cos()


@replace_functions.case(replaces(2, {torch.sin: doubled}))
def two_calls_and_a_method(x):
    """Only calls of the key itself change. A method's target is a string."""
    return torch.sin(x) + torch.sin(x + 1) + x.sin()


@replace_functions.case(replaces(1, {F.softplus: shifted}))
def the_arguments_stay(x):
    """Only the node's target changes. Keywords go to the replacement as they are."""
    return F.softplus(x, beta=3.0)


@replace_functions.case(replaces(2, {torch.sin: cosine, cosine: doubled, torch.tan: doubled}))
def a_replacement_is_not_replaced_again(x):
    """Look each node up once, in place of going through the graph once for each entry."""
    return torch.sin(x) + torch.tan(x)


@replace_functions.case(replaces(2, SEEDED))
def the_seeded_table(x):
    """Unless the switch is on, random functions are replaced like any others."""
    return F.dropout(x, 0.3) + torch.rand_like(x)


RANDOM: dict = {**SEEDED, torch.bernoulli: doubled}


@replace_functions.case(
    replaces(1, {**RANDOM, torch.sin: doubled}, spared=RANDOM, fallback_random=True), weight=3
)
def the_fallback_spares_every_draw_and_nothing_else(x):
    """Not every random function has "rand" in its name."""
    coins = torch.bernoulli(x.detach().sigmoid())
    return F.dropout(torch.sin(x)) + torch.rand_like(x) + coins


@replace_functions.case(replaces(0, SEEDED, spared=SEEDED), weight=3)
def an_argument_that_the_replacement_lacks(x):
    """`seeded_rand_like` takes no dtype. The rewritten graph would raise a TypeError."""
    return x + torch.rand_like(x, dtype=torch.float64)


# remove_identity


def drops(count: int) -> Judge:
    def try_on(answer, program: Program) -> Numbers:
        gm, inputs = program.prepared
        before = len(calls(gm))
        expect_rewrites(apply_pass(answer, gm, inputs), count)
        left = ", ".join(node.name for node in calls(gm)) or "nothing"
        expect(
            len(calls(gm)) == before - count, f"{count} call(s) should go. Remaining in gm: {left}."
        )
        return {"removed": count}

    return Judge(try_on, kind="rewrite", prepare=with_symbolic_trace)


@remove_identity.case(drops(1))
def an_identity_between_two_layers(x, identity, relu):
    """`transform()` returns a new module. The one that you were given has to change."""
    return relu(identity(x + 1))


@remove_identity.case(drops(3))
def one_layer_called_three_times(x, identity):
    """Count calls, not layers."""
    return identity(identity(x)) * identity(x.exp())


@remove_identity.case(drops(1))
def its_input_by_keyword(x, identity):
    """`args` is empty here."""
    return identity(input=x).sin()


def hooked_identity() -> nn.Identity:
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    return layer


@remove_identity.case(must_behave(with_symbolic_trace), weight=2, identity=hooked_identity)
def an_identity_with_a_hook(x, identity):
    """A forward hook adds 1 here. An empty layer is a favourite place to hang one."""
    return identity(x).sin()


def pre_hooked_identity() -> nn.Identity:
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0].abs())
    return layer


@remove_identity.case(must_behave(with_symbolic_trace), identity=pre_hooked_identity)
def a_hook_that_runs_first(x, identity):
    """There is more than one kind of hook, and `has_hooks` knows them all."""
    return identity(x) + x


class Doubling(nn.Identity):
    def forward(self, input: Tensor) -> Tensor:
        return 2 * input


def with_a_subclass(program: Program):
    gm, inputs = with_symbolic_trace(program)
    gm.identity = Doubling()
    return gm, inputs


@remove_identity.case(must_behave(with_a_subclass), weight=2)
def a_subclass_of_identity(x, identity):
    """After tracing, the layer is swapped for a subclass that doubles its input."""
    return identity(x).sin()


# sink_cat_after_pointwise


def sinks(count: int, trace=with_dynamo, **more: int) -> Judge:
    """`more` says how many more times each pointwise op runs: once for each piece, not once."""
    return must_rewrite(count, more, trace)


@sink_cat.case(sinks(1, relu=1))
def a_relu_straight_after_a_cat(x):
    """Each piece gets a relu of its own, and the cat's users get the cat."""
    return torch.cat([x, -x], 1).relu() + 1


@sink_cat.case(sinks(3, tanh=2, sigmoid=1, relu=1))
def other_spellings(x):
    """`op_name` and `arguments` read all of these. `dim` may be left out, or be called `axis`."""
    a = torch.tanh(torch.cat((x, -x, x)))
    b = torch.sigmoid(input=torch.concatenate([x, -x], axis=1))
    return a, b, F.relu(torch.concat(tensors=[x, -x], dim=-1))


@sink_cat.case(sinks(1, tanh=1), weight=2)
def through_views(x):
    """The views stay where they are, and the last of them takes over the op's users."""
    return torch.cat([x, -x]).view(2, -1).unsqueeze(0).reshape(-1, 4).flatten().squeeze().tanh()


@sink_cat.case(sinks(1, tanh=1), x=matrix)
def a_piece_is_written_after_the_cat(x):
    """The cat read the piece before the write. Where must its tanh go to read the same?"""
    y = x + 1
    joined = torch.cat([x, y])
    y.add_(1)
    return joined.tanh(), y


@sink_cat.case(behaves, weight=2)
def the_cat_has_another_user(x):
    """The sum needs the values from before the relu."""
    joined = torch.cat([x, -x])
    return joined.relu() + joined


@sink_cat.case(behaves, weight=2)
def a_view_has_another_user(x):
    """A view shows the cat's memory, so all its users would see the change."""
    flat = torch.cat([x, -x]).view(-1)
    return flat.relu(), flat


@sink_cat.case(behaves, weight=3, x=matrix)
def a_view_that_changes_the_dtype(x):
    """Not every `view` is about shape."""
    return torch.cat([x, -x]).view(torch.int32).tanh()


@sink_cat.case(behaves, weight=3)
def pieces_of_different_dtypes(x):
    """The cat widens its pieces. In which dtype was the tanh computed before, and in which now?"""
    return torch.cat([x.bfloat16(), x]).tanh()


@sink_cat.case(behaves, weight=3)
def grad_mode_changes_before_the_op(x):
    """The result needs no gradient here. Would it need one if the op ran where the cat is?"""
    joined = torch.cat([x, -x])
    with torch.no_grad():
        return joined.tanh()


@sink_cat.case(behaves, weight=2, x=matrix)
def a_cat_with_out(x):
    """The buffer must end up with the values from before the relu."""
    buffer = x.repeat(2, 1)
    return torch.cat([x, -x], out=buffer).relu(), buffer.sum()


@sink_cat.case(behaves, weight=2, x=matrix)
def an_op_with_out(x):
    """If the op goes, who writes to the buffer?"""
    buffer = x.repeat(2, 1)
    torch.tanh(torch.cat([x, -x]), out=buffer)
    return buffer.sum()


@sink_cat.case(must_behave(with_symbolic_trace))
def the_list_is_a_node(x):
    """In a symbolic trace the pieces can be one node, and no node has an example value."""
    return torch.cat(x.split(1)).relu()


@sink_cat.case(must_behave(with_symbolic_trace))
def dtypes_that_are_not_known(x):
    """No node of a symbolic trace has an example value. That does not make their dtypes equal."""
    return torch.cat([x.bfloat16(), x]).tanh()


# swapped_source


def swaps(count: int) -> Judge:
    return must_match(count, lambda node, source: source is node.all_input_nodes[0])


@swapped_source.case(swaps(4))
def permute_in_four_spellings(cube):
    """`arguments(node)["dims"]` is a sequence, however the dimensions were passed."""
    a, b = cube.permute(0, 2, 1), cube.permute((0, 2, 1))
    return a, b, cube.permute(dims=[0, 2, 1]), torch.permute(cube, (0, 2, 1))


@swapped_source.case(swaps(3), weight=2)
def negative_dimensions(cube):
    """-1 and 2 are the same dimension here, and one call may mix the two styles."""
    return cube.permute(0, -1, -2), cube.transpose(-1, -2), cube.transpose(1, -1)


@swapped_source.case(swaps(3), weight=2)
def transpose_and_mT(cube):
    """`op_name` knows `mT` too. The two dimensions of a transpose come in either order."""
    return cube.transpose(2, 1), torch.transpose(cube, dim0=1, dim1=2), cube.mT


@swapped_source.case(swaps(4), weight=2)
def a_matrix(x):
    """With two dimensions there is nothing in front of the last two."""
    return x.permute(1, 0), x.transpose(0, 1), x.t(), x.T


@swapped_source.case(swaps(0), weight=3, x=tensor(3), y=tensor(2, 2, 3, 3))
def other_orders(cube, x, y):
    """The dimensions in front must stay put, and a vector has nothing to swap."""
    a, b = cube.transpose(0, 1), cube.transpose(2, -1)
    return a, b, cube.permute(2, 0, 1), y.permute(1, 0, 3, 2), cube.T, x.t(), cube.real


# fuse_permutes


def leaves(count: int, *names: str, trace=with_dynamo) -> Judge:
    """After the pass, the graph calls these and nothing else, apart from `contiguous`."""

    def try_on(answer, program: Program) -> Numbers:
        gm, inputs = program.prepared
        expect_rewrites(apply_pass(answer, gm, inputs), count)
        left = [node for node in calls(gm) if op_name(node) != "contiguous"]
        found = ", ".join(map(spelling, left))
        right = sorted(map(op_name, left)) == sorted(names)
        expect(right, f"The graph should call {', '.join(names)}; it calls {found}.")
        return {"rewrites": count}

    return Judge(try_on, kind="rewrite", prepare=trace)


@fuse_permutes.case(leaves(1, "linear_then_swap"))
def a_linear_a_swap_and_a_copy(cube, linear):
    """One node stands for the linear and the swap. The `contiguous` stays."""
    return linear(cube).permute(0, 2, 1).contiguous()


@fuse_permutes.case(leaves(1, "swap_then_linear"))
def a_swap_and_a_linear(cube, linear):
    """The fused function takes the tensor from before the swap."""
    return linear(cube.transpose(1, 2))


@fuse_permutes.case(leaves(3, *["swap_then_matmul"] * 3), weight=2)
def swaps_on_either_side_of_a_product(cube, other):
    """One swap may feed several products, or both sides of one. It goes with its last user."""
    swapped = cube.mT
    return swapped @ other, torch.bmm(other, mat2=swapped), swapped.matmul(swapped)


@fuse_permutes.case(leaves(2, "linear_then_swap", "swap_then_linear"), x=tensor(3, 3))
def matrices_keywords_and_no_bias(x, linear):
    """`arguments` gives None for a bias that was left out."""
    a = F.linear(weight=linear.weight, input=x).t().contiguous()
    return a, F.linear(x.T, linear.weight)


@fuse_permutes.case(leaves(1, "transpose", "linear_then_swap"))
def a_swap_on_both_sides_of_a_linear(cube, linear):
    """A product is rewritten once, and the rule that saves a copy comes first."""
    return linear(cube.transpose(1, 2)).transpose(1, 2).contiguous()


@fuse_permutes.case(leaves(2, *["swap_then_matmul"] * 2), weight=2)
def one_product_inside_another(cube, other):
    """Your first new node lands between the second pair. What does `written_by` say of it?"""
    early = cube.mT
    return early @ (other @ other.mT)


@fuse_permutes.case(leaves(1, "transpose", "swap_then_linear", "exp"))
def a_swap_with_another_user(cube, linear):
    """The linear is fused all the same, and the swap stays for the exp."""
    swapped = cube.transpose(1, 2)
    return linear(swapped), swapped.exp()


@fuse_permutes.case(behaves, weight=4)
def a_view_needs_the_old_strides(cube, linear):
    """Swapped back, the original is contiguous again. Is yours?"""
    return linear(cube).permute(0, 2, 1).relu().mT.view(-1)


@fuse_permutes.case(behaves, weight=2)
def only_one_user_copies(cube, linear):
    """The swap's first user hides its strides, and the second does not."""
    swapped = linear(cube).mT
    return swapped.contiguous(), swapped.mT.view(-1)


@fuse_permutes.case(behaves, weight=2)
def grad_mode_changes_after_the_linear(cube, linear):
    """What lies between matters for a swap after the product too."""
    y = linear(cube)
    with torch.no_grad():
        swapped = y.mT
    return swapped.contiguous() + cube.sum()


@fuse_permutes.case(behaves)
def a_copy_made_without_gradients(cube, linear):
    """After the rewrite `contiguous` has nothing to copy, and hands on a tensor with a gradient."""
    swapped = linear(cube).mT
    with torch.no_grad():
        return swapped.contiguous()


@fuse_permutes.case(behaves, weight=3)
def the_linear_has_another_user(cube, linear):
    """The second result is the linear's own, not swapped."""
    y = linear(cube)
    return y.mT.contiguous(), y


@fuse_permutes.case(behaves, weight=3, x=tensor(3))
def a_weight_that_is_a_vector(cube, x):
    """This linear removes the last dimension, so the swap is of two others."""
    return F.linear(cube, x).mT.contiguous()


@fuse_permutes.case(behaves, weight=3)
def a_swap_made_without_gradients(cube, other):
    """A view made under `no_grad` passes no gradient back to its base."""
    with torch.no_grad():
        swapped = cube.mT
    return swapped @ other


@fuse_permutes.case(behaves, weight=3, x=matrix)
def a_write_that_swaps_back(x):
    """Some in-place ops change a view and leave its base alone."""
    swapped = x.exp().mT
    swapped.t_()
    return swapped @ x


@fuse_permutes.case(behaves, weight=2, x=matrix)
def a_product_with_out(x):
    """The fused function writes to no buffer."""
    buffer = torch.zeros_like(x)
    torch.matmul(x.mT, x, out=buffer)
    return buffer.sum()


# run_steps


def expect_run(answer, expected: str, steps, x: Tensor, settings=None, program=None, dynamic=False):
    """`steps` has the keywords of each step, by its name, which is one letter."""
    gm, inputs = capture(program or (lambda x: x + 1), x, dynamic=dynamic)
    ran = []

    def step(name: str) -> Step:
        def run(given: GraphModule) -> int:
            ran.append((name, given))
            return ord(name) % 3

        return Step(name, run, **steps[name])

    report = answer(gm, inputs, [step(name) for name in steps], settings or {})
    expect_equal("".join(name for name, _ in ran), expected, "the sequence of steps")
    expect(all(given is gm for _, given in ran), "A step was given another graph than gm.")
    expect_equal(report, {name: ord(name) % 3 for name in expected}, "the report")


@run_steps.case(x=matrix)
def steps_with_no_conditions(run_steps, x):
    """Each runs once, in the order given, and is in the report even if it returned 0."""
    expect_run(run_steps, "cab", {"c": {}, "a": {}, "b": {}}, x)


@run_steps.case(weight=2, x=matrix)
def a_step_waits_for_later_ones(run_steps, x):
    """Take the first step that waits for nothing, and then look from the start again."""
    steps = {"a": {"after": ("c",)}, "b": {"after": ("a", "z")}, "c": {}, "d": {}}
    expect_run(run_steps, "cabd", steps, x)


@run_steps.case(weight=2, x=matrix)
def the_order_holds_through_a_step_that_is_off(run_steps, x):
    """Switching one step off must not reorder the others. Order first, and then decide."""
    steps = {"a": {"after": ("b",)}, "b": {"after": ("c",), "setting": "fancy"}, "c": {}}
    expect_run(run_steps, "ca", steps, x)


@run_steps.case(x=matrix)
def on_off_and_missing_settings(run_steps, x):
    """A setting may be on, off or missing."""
    steps = {"a": {"setting": "on"}, "b": {"setting": "off"}, "c": {"setting": "missing"}}
    expect_run(run_steps, "a", steps, x, settings={"on": True, "off": False})


@run_steps.case(x=matrix)
def steps_for_one_device(run_steps, x):
    """Compare with `tensor.device.type`. In the second graph, not every input is a tensor."""
    steps = {"a": {"device": "cpu"}, "b": {"device": "meta"}, "c": {}}
    expect_run(run_steps, "bc", steps, x.to("meta"))
    expect_run(run_steps, "ac", steps, x, dynamic=True)


@run_steps.case(weight=2, x=matrix)
def steps_for_inference(run_steps, x):
    """Grad mode must be off now, and the graph must not switch it on again."""
    steps = {"a": {"inference_only": True}, "b": {}}

    def learns(x):
        with torch.enable_grad():
            return x + 1

    expect_run(run_steps, "b", steps, x)
    with torch.no_grad():
        expect_run(run_steps, "ab", steps, x)
        expect_run(run_steps, "b", steps, x, program=learns)


@run_steps.case(weight=2, x=matrix)
def steps_for_static_shapes(run_steps, x):
    """The inputs that you are handed are real. The placeholders' example values are symbolic."""
    steps = {"a": {"static_only": True}, "b": {}}
    expect_run(run_steps, "ab", steps, x)
    expect_run(run_steps, "b", steps, x, dynamic=True)


@run_steps.case(x=matrix)
def two_devices_and_a_plain_integer(run_steps, x):
    """Every tensor must be on the step's device. An integer need not be a size that varies."""
    gm = torch.fx.symbolic_trace(lambda x, n, y: (x + n, y))
    steps = [Step("a", lambda gm: 0, device="cpu"), Step("b", lambda gm: 0, static_only=True)]
    expect_equal(run_steps(gm, [x, 3, x.to("meta")], steps, {}), {"b": 0}, "the report")


@run_steps.case(x=matrix)
def steps_that_wait_for_each_other(run_steps, x):
    """Raise before running anything, so that the graph is not left half done."""
    ran = []
    steps = [Step("a", ran.append), Step("b", len, after=("c",)), Step("c", len, after=("b",))]
    expect_error(ValueError, run_steps, *capture(lambda x: x + 1, x), steps, {})
    expect(not ran, "A step ran before the error.")


# The pass to break


def sink_carelessly(gm: GraphModule) -> int:
    """Look up from each relu or tanh, past calls of `view`, for a cat with no other user."""
    count = 0
    for op in calls(gm):
        if op.target not in ("relu", "tanh", torch.relu, torch.tanh) or written_by(op):
            continue
        above = source = arguments(op)["input"]
        while above.target == "view" and len(above.users) == 1:
            above = above.args[0]
        if above.target is torch.cat and len(above.users) == 1 and not written_by(above):
            for piece in above.all_input_nodes:
                with gm.graph.inserting_before(above):
                    above.replace_input_with(
                        piece, gm.graph.create_node(op.op, op.target, (piece,))
                    )
            op.replace_all_uses_with(source)
            gm.graph.erase_node(op)
            count += 1
    gm.recompile()
    return count


def expect_miscompiled(program, x) -> None:
    """To decline is always correct, so that will do as the correct pass."""
    expect_miscompile(program, x, sink_carelessly, correct=lambda gm: 0)


# Some faults show only on large values, and a small matrix may happen to have none.
@break_sinking.case(x=lambda: torch.randn(32, 32))
def the_careless_pass_miscompiles_it(break_sinking, x):
    """When is the op applied to each piece not the op applied to the whole?"""
    expect_miscompiled(break_sinking, x)
