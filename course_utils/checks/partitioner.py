"""Visible cases of lab 08."""

import math
from functools import partial

import networkx as nx
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from course_utils.graphs import Partition, calls, compare, example_value, op_name, partitions
from course_utils.graphs.capture import partitioning_backend
from course_utils.harness.expect import (
    Failure,
    expect,
    expect_equal,
    expect_same_behaviour,
    require,
)
from course_utils.harness.inputs import images
from course_utils.harness.labs import Judge, Lab, Numbers, Program
from course_utils.labs.partitioner import costs, is_tangent, split_joint
from course_utils.models import GatedBlock
from course_utils.torch_private import BackendCompilerFailed, default_partition, fresh_compiler


def weight(columns: int, rows: int = 8):
    return lambda: nn.Parameter(torch.randn(rows, columns) / rows)


def batch(*shape: int):
    return lambda: torch.randn(shape, requires_grad=True)


IN_TORCH = "torch._functorch.partitioners"
PARTITIONERS = f"{IN_TORCH}:min_cut_rematerialization_partition", f"{IN_TORCH}:default_partition"

LAB = Lab(
    "08_partitioner",
    makers={"x": batch(4, 8), "y": batch(4, 8), "w": weight(8), "block": partial(GatedBlock, 8)},
)
backward_nodes = LAB.exercise("backward_nodes", points=2, forbids=(f"{IN_TORCH}:classify_nodes",))
may_recompute = LAB.exercise("may_recompute", points=2)
saving_cost = LAB.exercise("saving_cost", points=2)
flow_network = LAB.exercise("flow_network", points=4)
min_cut_partition = LAB.exercise("min_cut_partition", points=4, forbids=PARTITIONERS)
within_budget = LAB.exercise("within_budget", points=4, forbids=PARTITIONERS)
break_recomputation = LAB.exercise("break_recomputation", points=2)
LAB.question("what_the_cut_ignores", points=2)


def traced(program: Program) -> Partition:
    return partitions(program.function, *program.args)[0]


def _names(nodes) -> list[str]:
    return sorted(node.name for node in nodes)


# backward_nodes


def early(*names: str) -> Judge:
    """Every call is in the answer, but for those of these ops that need no tangent."""

    def try_on(answer, program: Program) -> None:
        joint = program.prepared.joint
        found = answer(joint)
        require(
            isinstance(found, set | frozenset), f"Expected a set, got a {type(found).__name__}."
        )
        inputs = [node for node in found if not node.op.startswith("call_")]
        expect_equal(
            _names(inputs), _names(filter(is_tangent, joint.graph.nodes)), "its inputs and outputs"
        )
        left = sorted(op_name(node) for node in calls(joint) if node not in found)
        expect_equal(left, sorted(names), "the calls that are left out")

    return Judge(try_on, prepare=traced)


@backward_nodes.case(early("sin", "cos"))
def one_sine(x):
    """The cosine comes from the derivative, and needs no tangent. The output node is no call."""
    return x.sin()


@backward_nodes.case(early("sin", "sin", "sin", "cos", "cos", "cos"), weight=2)
def a_chain(x):
    """Most of these products use a tangent only through other nodes."""
    return x.sin().sin().sin()


@backward_nodes.case(early("slice", "slice", "neg", "cat", "sum"), weight=2)
def two_results_and_a_list(x):
    """There is a tangent for each result. `all_input_nodes` also looks inside lists."""
    return torch.cat([x[:1], -x[1:]]), x.sum()


# may_recompute


def bans(*names: str, products: bool = False) -> Judge:
    """In the forward pass the inputs and these ops are refused, and no others."""

    def try_on(answer, program: Program) -> None:
        part = program.prepared
        forward = {node.name for node in part.forward.graph.nodes if node.op != "output"}
        nodes = [node for node in part.joint.graph.nodes if node.name in forward]
        first = [node for node in nodes if op_name(node) == "mm"][:1]
        said = {node: answer(node, first) if products else answer(node) for node in nodes}
        inputs = [node for node in nodes if node.op == "placeholder"]
        expect(not any(said[node] for node in inputs), "You allow an input to be computed again.")
        refused = sorted(op_name(node) for node in nodes if not said[node] and node not in inputs)
        expect_equal(refused, sorted(names), "the calls that you refuse")

    caption = "`products` holds the first matrix product." * products
    return Judge(try_on, caption=caption, prepare=traced)


@may_recompute.case(bans())
def pointwise_ops_views_and_sums(x):
    """All of these are cheap, and give the same result every time."""
    return (x.sin().t() * x.sum()).exp()


@may_recompute.case(bans("mm", "convolution"), x=images, conv=lambda: nn.Conv2d(3, 8, 1))
def products_and_convolutions(x, conv, w):
    """`multiply_adds(node)` is 0 for everything but these."""
    return conv(x).mean((2, 3)) @ w


@may_recompute.case(bans("native_dropout"), weight=2)
def dropout_and_its_two_results(x):
    """The draw is refused. A `getitem` draws nothing itself, and its target has no `tags`."""
    return F.dropout(x).sin()


@may_recompute.case(bans("bernoulli", "randn_like", "normal"), weight=3)
def other_draws(x):
    """Go by the op's tags, not by its name."""
    p = x.detach().sigmoid()
    return x * torch.bernoulli(p) * torch.randn_like(x) * torch.normal(p, 1.0)


@may_recompute.case(bans("mm", "native_dropout", products=True), weight=2)
def one_product_is_allowed(x, w):
    """`products` lifts the ban on its own nodes, and on nothing else."""
    return F.dropout(x @ w).sin() @ w


# saving_cost


def weighs(**multiples: float) -> Judge:
    """The costs of the nodes with these names, as multiples of the first input's bytes."""

    def try_on(answer, program: Program) -> None:
        part, unit = program.prepared, program.args[0].nbytes
        nodes = {node.name: node for node in part.joint.graph.nodes}
        inputs = part.joint.graph.find_nodes(op="placeholder")
        for name, multiple in multiples.items():
            found = answer(nodes[name], [inputs[index] for index in part.state])
            expect_equal(found, multiple * unit, f"the cost of the node {name}")

    return Judge(try_on, prepare=traced)


@saving_cost.case(weighs(primals_1=1, sin=1, sum_1=1 / 8, _to_copy=2))
def tensors_of_their_own(x):
    """Count bytes, not elements. An input that is no parameter costs as much as any tensor."""
    return x.sin().sum(1) + x.double().sum()


@saving_cost.case(weighs(slice_1=1, expand=1 / 8), weight=2)
def views(x):
    """A view keeps the whole of its storage alive, and no more than that."""
    return x.exp()[:1].sin(), x.sum(1, keepdim=True).expand(4, 100).sin()


@saving_cost.case(weighs(native_dropout=math.inf, getitem=1, getitem_1=1 / 4))
def a_tuple_and_a_mask(x):
    """Only tensors can be saved. An infinite cost moves the cut to the `getitem`s."""
    return F.dropout(x)


@saving_cost.case(weighs(primals_1=1, select=0, select_1=0, add=1 / 4), a=weight(8), b=weight(8))
def rows_of_two_parameters(x, a, b):
    """Any of the parameters may be the one."""
    return x.sum() + (a[0] + b[0]).sin()


@saving_cost.case(weighs(primals_1=0, t=0, mul=2, mm=1), weight=2)
def a_parameter_and_its_transpose(x, w):
    """A parameter stays in memory in any case, and so does a view of it. Its double does not."""
    return x @ (w.t() * 2)


# flow_network


class IgnoresItsTangent(torch.autograd.Function):
    """Its gradient is the cosine of x, whatever the gradient of its result."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, _):
        return ctx.saved_tensors[0].cos()


def cuts_at(multiple: float, refused=("native_dropout", "mm")) -> Judge:
    """A minimum cut costs this many times the first input's bytes."""

    def recomputable(node) -> bool:
        return node.op != "placeholder" and op_name(node) not in refused

    def cost(node) -> float:
        return getattr(example_value(node), "nbytes", math.inf)

    def try_on(answer, program: Program) -> Numbers:
        part = program.prepared
        network = answer(part.joint, part.results, recomputable, cost)
        require(
            isinstance(network, nx.DiGraph), f"Expected a DiGraph, got a {type(network).__name__}."
        )
        expect("source" in network and "sink" in network, 'It needs a "source" and a "sink".')
        try:
            value, (before, after) = nx.minimum_cut(network, "source", "sink")
        except nx.NetworkXUnbounded:
            raise Failure("Some path from source to sink has no edge that can be cut.") from None
        expect_equal(value, multiple * program.args[0].nbytes, "the bytes of a minimum cut")
        nodes = part.joint.graph.nodes
        saved = [node for node in nodes if (node, "in") in before and (node, "out") in after]
        named = sum(map(cost, saved)) == value
        require(named, 'The edges that are cut must go from (node, "in") to (node, "out").')
        return {"bytes": value}

    caption = f"A node costs its own bytes. Not recomputable: the inputs, {', '.join(refused)}."
    judge = partial(Judge, try_on, caption=caption, prepare=traced)
    return judge(kind="cut") if multiple else judge(pays_after="cut")


@flow_network.case(cuts_at(1))
def three_sines(x):
    """All three cosines can be made again from x alone."""
    return x.sin().sin().sin()


@flow_network.case(cuts_at(1), weight=2)
def a_sum_in_place_of_its_terms(x, y):
    """The best cut is neither at the inputs nor at the values that backward reads."""
    return (x + y).sin().sin()


@flow_network.case(cuts_at(1), weight=2)
def one_value_with_several_users(x):
    """A tensor is saved once, however many nodes read it."""
    return x * x.sin() * x.cos()


@flow_network.case(cuts_at(1.25), weight=3)
def what_cannot_be_run_again(x):
    """Saving x is no help beyond the dropout. Its mask and its result both have to be saved."""
    return F.dropout(x).sin()


@flow_network.case(cuts_at(0))
def nothing_to_save(x):
    """Backward needs no value at all here. Being a result is no reason to be saved."""
    return -x + 1


@flow_network.case(cuts_at(1), weight=2)
def a_gradient_that_needs_no_tangent(x):
    """No backward node reads this gradient, yet the backward graph has to return it."""
    return IgnoresItsTangent.apply(x)


def _leaves_out_the_output(answer, program: Program) -> None:
    part = program.prepared
    network = answer(part.joint, part.results, lambda node: False, lambda node: 1)
    expect((part.joint.graph.output_node(), "in") not in network, "It has the output node.")


@flow_network.case(Judge(_leaves_out_the_output, pays_after="cut", prepare=traced))
def the_output_is_no_forward_node(x):
    """It is not among the backward nodes either. It has no value that could be saved."""
    return x.sin()


# min_cut_partition and within_budget


def compiled_with(partitioner, program: Program) -> Partition:
    """Train one step through the partitioner, compare it with eager, and return the partition."""
    found: list[Partition] = []
    compiled = torch.compile(program.function, backend=partitioning_backend(partitioner, found))
    expect_same_behaviour(program.function, compiled, program.args, "The compiled program")
    return found[0]


def keeps(multiple: float) -> Judge:
    """The partition keeps this many times the first input's bytes, and repeats no product."""

    def try_on(answer, program: Program) -> Numbers:
        kept, repeated = costs(compiled_with(answer, program))
        expect(repeated == 0, f"The backward pass does {repeated} multiply-adds a second time.")
        expect_equal(kept, round(multiple * program.args[0].nbytes), "the bytes kept")
        return {"bytes": kept}

    return Judge(try_on, kind="cut")


@min_cut_partition.case(keeps(1))
def a_sum_and_two_sines(x, y):
    """A node to save has its "in" on the source's side and its "out" on the sink's."""
    return (x + y).sin().sin()


@min_cut_partition.case(keeps(2.25), weight=3)
def dropout_between_two_sines(x):
    """The backward pass must use the very mask that the forward pass drew."""
    return F.dropout(x.sin()).sin()


@min_cut_partition.case(keeps(0), weight=2, a=weight(8), b=weight(8))
def parameters_cost_nothing(x, a, b):
    """Two parameters are cheaper than a small sum. They need not be the first inputs."""
    return x.sum() + (a[0] + b[0]).sin()


@min_cut_partition.case(keeps(9), weight=2)
def a_gated_block(x, block):
    """The input and the two wide products are saved. All the rest can be made from them."""
    return block(x)


@min_cut_partition.case(keeps(1))
def a_constant_in_the_graph(x):
    """A `get_attr` node is no input. The backward half can fetch it again."""
    return (x * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8])).sin()


@min_cut_partition.case(x=batch(4, 8))
def the_products_that_are_allowed(min_cut_partition, x, w):
    """Hand `products` on to `may_recompute`."""

    def allowing_all(joint, inputs, **options):
        products = [node for node in calls(joint) if op_name(node) == "mm"]
        return min_cut_partition(joint, inputs, products=products, **options)

    [part] = partitions(lambda x, w: (x @ w).sin(), x, w, partitioner=allowing_all)
    expect_equal(costs(part), (x.nbytes, 4 * 8 * 8), "(bytes kept, multiply-adds repeated)")


def meets(budget: float, work: int) -> Judge:
    """The budget is a multiple of the first input's bytes."""

    def try_on(answer, program: Program) -> Numbers:
        allowed = round(budget * program.args[0].nbytes)
        kept, repeated = costs(compiled_with(answer(allowed), program))
        expect(kept <= allowed, f"It keeps {kept} bytes, with a budget of {allowed}.")
        expect_equal(repeated, work, "the multiply-adds done a second time")
        return {"multiply-adds": repeated}

    judge = partial(Judge, try_on, caption=f"The budget is {budget:g} times the bytes of x.")
    return judge(kind="trade") if work else judge(pays_after="trade")


BRANCHES = {"a": weight(16), "b": weight(24), "c": weight(32)}


@within_budget.case(meets(1, 256))
def one_product_too_many(x, w):
    """There is room for x alone, so the product is done again. A budget may be met exactly."""
    return (x @ w).sin()


@within_budget.case(meets(10, 0), **BRANCHES)
def room_for_everything(x, a, b, c):
    """Repeat nothing unless you have to."""
    return sum((x @ w).sin().sum() for w in (a, b, c))


@within_budget.case(meets(5, 5 * 256), weight=2, **BRANCHES)
def two_small_products_beat_a_large_one_and_another(x, a, b, c):
    """The products hold 2, 3 and 4 units, and 5 must go. Largest first does too much."""
    return sum((x @ w).sin().sum() for w in (a, b, c))


@within_budget.case(meets(6, 4 * 256), weight=2, **BRANCHES)
def one_large_product_beats_two_small_ones(x, a, b, c):
    """The products hold 2, 3 and 4 units, and 4 must go. Smallest first does too much."""
    return sum((x @ w).sin().sum() for w in (a, b, c))


@within_budget.case(meets(4.25, 192), weight=2, y=batch(4, 2), a=weight(16), b=weight(24, rows=2))
def the_larger_product_is_the_cheaper(x, y, a, b):
    """The second product frees more bytes for less work, because its inner dimension is short."""
    return (x @ a).sin().sum() + (y @ b).sin().sum()


@within_budget.case(meets(0, 0), a=weight(8), b=weight(8))
def two_results_and_only_parameters_to_save(x, a, b):
    """Both the cut and `bytes_kept` need to hear of the results and the parameters."""
    return (a + b).sin(), x + 1


@within_budget.case(meets(1, 4 * 256))
def four_products_in_a_row(x, w):
    """Here every one of the products has to be allowed."""
    return ((((x @ w).sin() @ w).sin() @ w).sin() @ w).sin()


def _refuses(answer, program: Program) -> None:
    try:
        partitions(program.function, *program.args, partitioner=answer(program.args[0].nbytes))
    except BackendCompilerFailed as error:
        if isinstance(error.inner_exception, ValueError):
            return
        raise
    raise Failure("Expected a ValueError, and it returned a partition.")


@within_budget.case(
    Judge(_refuses, pays_after="trade", caption="The budget is the bytes of x."), weight=2
)
def a_budget_that_only_drawing_again_could_meet(x, w):
    """The mask and the result of the dropout must be saved, whatever the budget."""
    return F.dropout(x @ w).sin()


# The partitioner to break


def save_inputs_and_draws(joint, inputs, *, num_fwd_outputs, **options):
    """Save the inputs and whatever is random. Compute everything else again."""
    saved = [node for node in joint.graph.find_nodes(op="placeholder") if not is_tangent(node)]
    for node in calls(joint):
        if "rand" in op_name(node):
            saved.append(node)
        elif op_name(node) == "native_dropout":
            saved += node.users
    return split_joint(joint, saved, num_fwd_outputs)


def difference_under(partitioner, program, x: Tensor) -> str | None:
    with fresh_compiler():
        backend = partitioning_backend(partitioner, [])
        return compare(program, torch.compile(program, backend=backend, fullgraph=True), [x])


@break_recomputation.case(x=batch(8, 8))
def its_gradients_go_wrong(break_recomputation, x):
    """Which draws does it miss? And does the gradient depend on what you drew?"""
    found = difference_under(default_partition, break_recomputation, x)
    require(found is None, f"Even with the default partitioner, it {found}. That proves nothing.")
    found = difference_under(save_inputs_and_draws, break_recomputation, x)
    expect(found is not None, "The careless partitioner gives the right gradients.")
