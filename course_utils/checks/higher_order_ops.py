"""Visible cases of lab 09."""

import contextlib
from functools import partial

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from course_utils.graphs import calls, op_name, storage_id
from course_utils.harness.expect import (
    Failure,
    expect,
    expect_close,
    expect_equal,
    expect_same_behaviour,
    require,
)
from course_utils.harness.inputs import learnable, matrix
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.labs.higher_order_ops import (
    Halves,
    Placements,
    defer_inlining,
    make_operator,
    subgraph_of,
)
from course_utils.requirements import Requirement
from course_utils.torch_private import (
    FakeTensorMode,
    FunctionalTensor,
    aot_autograd,
    aot_function,
    dispatch_functionalize,
    is_functional_tensor,
    make_boxed_func,
)

LAB = Lab(
    "09_higher_order_ops",
    makers={"x": learnable, "w": learnable, "data": matrix, "n": lambda: 2},
    requires=(Requirement.LOOPBACK,),
)
run_eagerly = LAB.exercise("run_eagerly", points=2)
run_fake = LAB.exercise(
    "run_fake", points=1, forbids=("torch._higher_order_ops.local_map:local_map_hop",)
)
run_functional = LAB.exercise("run_functional", points=2)
run_traced = LAB.exercise("run_traced", points=3)
deferred = LAB.exercise("Deferred", points=4)
run_autograd = LAB.exercise("run_autograd", points=4)
build_local_map = LAB.exercise("build_local_map", points=4)
LAB.question("why_swapping_is_not_enough", points=2)

THE_SUBGRAPH = "The subgraph:"


def placed(program: Program) -> GraphModule:
    """The program as a subgraph, whose placements are "in 0", "in 1" and so on, and "out 0"."""
    results = len(program.function(*program.args))
    inputs = tuple(f"in {index}" for index in range(len(program.args)))
    outputs = tuple(f"out {index}" for index in range(results))
    return subgraph_of(program.function, Placements(inputs, outputs))


def on_a_subgraph(try_on, **roles) -> Judge:
    return Judge(try_on, caption=THE_SUBGRAPH, prepare=placed, **roles)


class Spy:
    """An eager rule that notes what reaches it."""

    def __init__(self):
        self.subgraphs, self.operands = [], []

    def __call__(self, op, subgraph, *operands):
        self.subgraphs.append(subgraph)
        self.operands.append(operands)
        return copied(subgraph)(*operands)


def on_fakes(op, mode, subgraph, *operands):
    """As much of a fake rule as the cases of other rules need."""
    return subgraph(*operands)


def inlined(subgraph, *operands):
    return copied(subgraph)(*operands)


def copied(function):
    """The function, with each of its results in memory of its own."""
    return lambda *operands: tuple(result.clone() for result in function(*operands))


def layout(results, operands) -> list:
    """Each result's shape, strides and dtype, and the first tensor whose memory it has."""
    require(isinstance(results, tuple), f"Expected a tuple, got a {type(results).__name__}.")
    storages = [storage_id(t) for t in (*operands, *results) if isinstance(t, Tensor)]
    return [(t.shape, t.stride(), t.dtype, storages.index(storage_id(t))) for t in results]


# run_eagerly and run_fake


def _runs(answer, program: Program) -> None:
    op, subgraph = make_operator(eager=answer), program.prepared
    layout(op(subgraph, *program.args), program.args)
    rule = partial(answer, op, subgraph)
    expect_same_behaviour(copied(program.function), rule, program.args, "Your rule")


def _describes(answer, program: Program) -> None:
    op, mode = make_operator(fake=answer), FakeTensorMode()
    twins = [mode.from_tensor(v) if isinstance(v, Tensor) else v for v in program.args]
    results = op(program.prepared, *twins)
    found = layout(results, twins)
    expect(all(getattr(t, "fake_mode", None) is mode for t in results), "A result is not fake.")
    real = layout(copied(program.function)(*program.args), program.args)
    expect_equal([t[:3] for t in found], [t[:3] for t in real], "each (shape, strides, dtype)")
    expect(found == real, "A result shares memory with an operand or with another result.")


runs, describes = on_a_subgraph(_runs), on_a_subgraph(_describes)


@run_eagerly.case(runs)
@run_fake.case(describes)
def two_new_results(x, w):
    """A subgraph is a module, and is called like one."""
    return (x @ w).tanh(), x.sum(0) > 0


@run_eagerly.case(runs, weight=2)
@run_fake.case(describes, weight=2)
def an_operand_and_a_view_of_one(x, w):
    """A view is another tensor on the same storage, and may start anywhere in it."""
    return x, w[1:].t()


@run_eagerly.case(runs, weight=2)
@run_fake.case(describes)
def one_result_is_a_view_of_another(x):
    """The results must not share memory with each other either."""
    y = x.exp()
    return y, y[1]


@run_eagerly.case(runs)
@run_fake.case(describes, weight=2)
def an_integer_operand_and_a_new_tensor(x, n):
    """An integer has no storage. And outside the fake mode, a new tensor is a real one."""
    return x[:n] * 2, torch.arange(n)


# run_functional

SCALE = subgraph_of(lambda a, b: (a * b, a.sum()), Placements(("a", "b"), ("product", "sum")))
SHIFT = subgraph_of(lambda a: (a + 1,), Placements(("c",), ("shifted",)))


def _is_wrapped(value) -> bool:
    by_torch_func = isinstance(value, Tensor) and is_functional_tensor(value)
    return by_torch_func or isinstance(value, FunctionalTensor)


def expect_functional(answer, program, data: Tensor, functionalise=dispatch_functionalize) -> None:
    """`program(op, data)` calls the operator once. SCALE(a, b) is (a * b, a.sum())."""
    spy = Spy()
    op = make_operator(eager=spy, functional=answer)

    def watched(*args):
        results = op(*args)
        expect_equal(len(spy.subgraphs), 1, "the number of calls that reach the eager rule")
        expect(not any(map(_is_wrapped, spy.operands[0])), "The eager rule got a wrapped tensor.")
        expect(all(map(_is_wrapped, results)), "A result is not wrapped.")
        return results

    found = functionalise(lambda data: program(watched, data))(data.clone())
    expect_close(found, program(inlined, data.clone()), "The result")


@run_functional.case()
def a_call_between_other_ops(run_functional, data):
    """The operator stays one call. Only its operands and results change their form."""
    expect_functional(run_functional, lambda op, a: op(SCALE, a, a + 1)[0] + 1, data)


@run_functional.case()
def writes_before_and_after(run_functional, data):
    """`unwrap_tensors` brings an operand up to date with the writes to its views."""

    def program(op, a):
        b = a.clone()
        b[0].add_(1)
        product, total = op(SCALE, b, 3)
        product[1].zero_()
        return product + total

    expect_functional(run_functional, program, data)


@run_functional.case()
def under_torch_func(run_functional, data):
    """torch has three kinds of functionalisation. The methods of `ctx` suit whichever is on."""
    program = lambda op, a: op(SCALE, a, a + 1)[0] + 1  # noqa: E731
    expect_functional(run_functional, program, data, torch.func.functionalize)


# run_traced


def nodes_of(op, gm: GraphModule) -> list:
    return [node for node in calls(gm) if node.target is op]


def expect_traced(answer, program, data: Tensor, subgraphs, others=(), mode="real") -> None:
    """The trace of `program(op, data)` has a node for each subgraph, and these other calls."""
    op = make_operator(eager=Spy(), fake=on_fakes, proxy=answer)
    gm = make_fx(lambda data: program(op, data), tracing_mode=mode)(data)
    rest = [op_name(node) for node in calls(gm) if node.target is not op]
    expect_equal([name for name in rest if name != "getitem"], list(others), "the other calls")
    placements = [node.meta.get("placements") for node in nodes_of(op, gm)]
    wanted = [subgraph.meta["placements"] for subgraph in subgraphs]
    expect_equal(placements, wanted, "the placements of the operator's nodes")
    fresh = torch.randn(9, 9) if mode == "symbolic" else torch.randn_like(data)
    expect_close(gm(fresh), program(inlined, fresh), "On new inputs, the graph's result")


@run_traced.case(weight=2)
def one_node_between_other_ops(run_traced, data):
    """The node's arguments are proxies, and its results must be tied to the node in turn."""
    program = lambda op, a: op(SCALE, a, a.sin())[0].exp()  # noqa: E731
    expect_traced(run_traced, program, data, [SCALE], others=["sin", "exp"])


@run_traced.case(weight=2)
def two_subgraphs_and_one_of_them_twice(run_traced, data):
    """Each subgraph needs a name of its own on the root module."""
    program = lambda op, a: op(SHIFT, op(SCALE, *op(SHIFT, a), a)[1])  # noqa: E731
    expect_traced(run_traced, program, data, [SHIFT, SCALE, SHIFT])


@run_traced.case(weight=2)
def a_subgraph_that_returns_its_input(run_traced, data):
    """The bare subgraph would hand you `a` itself, and the table would lose a's own node."""
    same = subgraph_of(lambda a: (a,), Placements(("in",), ("out",)))
    program = lambda op, a: op(same, a)[0].add_(1) * a  # noqa: E731
    expect_traced(run_traced, program, data, [same], others=["add_", "mul"])


@run_traced.case()
def an_integer_operand(run_traced, data):
    """`unwrap_proxy` leaves a plain number as it is."""
    expect_traced(run_traced, lambda op, a: op(SCALE, a, 3), data, [SCALE])


@run_traced.case(weight=2)
def a_symbolic_size_as_an_operand(run_traced, data):
    """A SymInt is no tensor, but it has a proxy too."""
    program = lambda op, a: op(SCALE, a, a.shape[0])  # noqa: E731
    expect_traced(run_traced, program, data, [SCALE], others=["sym_size"], mode="symbolic")


# Deferred


def _not_again(op, subgraph, *operands):
    raise Failure("Your call reached the autograd rule, which would call Deferred again.")


def expect_deferred(
    answer, halves: Halves, function, *operands, then=lambda results: results
) -> None:
    """Through `halves`, it behaves as `function` does. `then` is applied to the results of both."""
    spy = Spy()
    op = make_operator(eager=spy, autograd=_not_again)
    expect_same_behaviour(
        lambda *operands: then(function(*operands)),
        lambda *operands: then(answer.apply(op, halves, *operands)),
        operands,
        "Deferred",
    )
    both = spy.subgraphs == [halves.forward, halves.backward]
    expect(both, "The operator should be called once with each half.")


SINE = Halves(
    forward=subgraph_of(lambda x, w: ((x @ w).sin(), x @ w)),
    backward=subgraph_of(lambda x, w, h, g: (g * h.cos() @ w.t(), x.t() @ (g * h.cos()))),
    results=1,
    tracked=[0],
    learnable=[0, 1],
)


@deferred.case(weight=2)
def one_result_and_one_activation(Deferred, x, w):
    """The caller gets the results alone. Backward gets operands, activations and tangents."""
    expect_deferred(Deferred, SINE, lambda x, w: ((x @ w).sin(),), x, w)


@deferred.case(weight=3)
def the_first_result_needs_no_gradient(Deferred, x):
    """Autograd gives a gradient for every result, and the half takes only the tracked ones."""
    forward = subgraph_of(lambda x: (x.sign(), x.sin()))
    backward = subgraph_of(lambda x, g: (g * x.cos(),))
    halves = Halves(forward, backward, results=2, tracked=[1], learnable=[0])
    expect_deferred(Deferred, halves, lambda x: (x.detach().sign(), x.sin()), x)


@deferred.case()
def two_results_need_no_gradient(Deferred, x):
    """A second call of `mark_non_differentiable` undoes the first."""
    forward = subgraph_of(lambda x: (x.sign(), x.sin(), x.floor()))
    halves = Halves(forward, subgraph_of(lambda x, g: (g * x.cos(),)), 3, [1], [0])
    function = lambda x: (x.detach().sign(), x.sin(), x.detach().floor())  # noqa: E731
    expect_deferred(Deferred, halves, function, x)


@deferred.case(weight=3)
def operands_that_get_no_gradient(Deferred, n, data, x):
    """`ctx.save_for_backward` takes no integer. And whose gradient is the half's only result?"""
    forward = subgraph_of(lambda n, data, x: (n * data * x,))
    backward = subgraph_of(lambda n, data, x, g: (n * data * g,))
    halves = Halves(forward, backward, results=1, tracked=[0], learnable=[2])
    expect_deferred(Deferred, halves, forward, n, data, x)


@deferred.case(weight=3)
def a_tangent_that_arrives_transposed(Deferred, x):
    """The caller decides a tangent's strides, long after the half was traced."""
    forward = subgraph_of(lambda x: (x.view(2, -1) * 2,))
    backward = subgraph_of(lambda x, g: (g.view(x.shape) * 2,))
    halves = Halves(forward, backward, results=1, tracked=[0], learnable=[0])
    expect_deferred(Deferred, halves, forward, x, then=lambda results: results[0].t())


@deferred.case(weight=2)
def autograd_knows_what_is_saved(Deferred, x, w):
    """A tensor kept as an attribute of `ctx` is hidden from checkpointing, which cannot free it."""
    seen = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        Deferred.apply(make_operator(eager=Spy()), SINE, x, w)
    expect_equal(len(seen), 3, "the number of tensors saved")


# run_autograd


def swapped(tracked: list[int], learnable: list[int]) -> Placements:
    return Placements(tuple(f"out {i}" for i in tracked), tuple(f"in {i}" for i in learnable))


def _through_autograd(answer, program: Program) -> list[GraphModule]:
    """Compare the operator with the program, and return the subgraphs that were run."""
    spy = Spy()
    op = partial(make_operator(spy, on_fakes, autograd=answer), program.prepared)
    expect_same_behaviour(copied(program.function), op, program.args, "The operator")
    return spy.subgraphs


def _inlines(answer, program: Program) -> None:
    expect(not _through_autograd(answer, program), "The operator was called again, not inlined.")


def defers(tracked: list[int], learnable: list[int]) -> Judge:
    def try_on(answer, program: Program) -> None:
        with defer_inlining():
            ran = _through_autograd(answer, program)
        expect(tracked or ran == [program.prepared], "Call it once, with the subgraph as it is.")
        found = [half.meta.get("placements") for half in ran]
        wanted = [program.prepared.meta["placements"]]
        wanted += [swapped(tracked, learnable)] if tracked else []
        expect_equal(found, wanted, "the placements of the subgraphs that ran")

    judge = partial(Judge, try_on, caption="Under defer_inlining(), the subgraph:", prepare=placed)
    return judge(kind="defer") if tracked else judge(pays_after="defer")


@run_autograd.case(on_a_subgraph(_inlines, pays_after="defer"))
def inlined_by_default(x, w):
    """Run the subgraph where autograd can see its ops. Its results still get their own memory."""
    return (x @ w).sin(), x


@run_autograd.case(defers([0], [0, 1]), weight=2)
def two_calls_when_deferred(x, w):
    """For the backward half, the two lists of placements change places."""
    return ((x @ w).sigmoid(),)


@run_autograd.case(defers([2], [0]), weight=3)
def only_the_last_result_is_tracked(x):
    """`torch.autograd.grad` refuses a result that needs no gradient, and it gets no placement."""
    return x > 0, x.detach() * 2, x.exp()


@run_autograd.case(defers([0], [2]), weight=3)
def only_the_last_operand_learns(n, data, x):
    """An integer has no `requires_grad`. Only an operand that learns has a gradient to place."""
    return ((data * x)[:n].sin(),)


@run_autograd.case(defers([0], [0, 1]), weight=2)
def an_operand_that_is_not_used(x, w):
    """The backward half has to return a tensor for w all the same."""
    return (x.sin(),)


@run_autograd.case(defers([0], [0]), weight=2)
def a_result_with_transposed_strides(x):
    """Trace on contiguous tangents, as `Deferred` will give. `empty_like` copies strides."""
    return (x.view(2, -1).t() * 2,)


@run_autograd.case(defers([0, 1], [0]))
def a_result_that_is_an_operand(x):
    """Its tangent is simply one of the terms of x's gradient."""
    return x, x.sin()


@run_autograd.case(defers([], []), weight=2)
def no_result_needs_a_gradient(x):
    """There is no backward half to make, although x learns. The operator is still called once."""
    return (x > 0,)


# build_local_map


def _two_nodes(op, graphs: list[GraphModule], program: Program, backward: Placements) -> None:
    found = [node.meta.get("placements") for gm in graphs for node in nodes_of(op, gm)]
    wanted = [program.prepared.meta["placements"], backward]
    expect_equal(found, wanted, "the placements of the operator's nodes")


def _compiler(graphs: list[GraphModule]):
    def keep(gm, _):
        graphs.append(gm)
        return make_boxed_func(gm)

    return keep


def with_aot_function(function, graphs):
    return aot_function(function, _compiler(graphs))


def with_compile(function, graphs, dynamic=False):
    backend = aot_autograd(fw_compiler=_compiler(graphs))
    whole = torch.compiler.allow_in_graph(function)
    return torch.compile(
        lambda *args: whole(*args), backend=backend, fullgraph=True, dynamic=dynamic
    )


def compiles(compiler, backward: Placements | None, caption: str) -> Judge:
    """With `backward`, inlining is deferred and these are the backward node's placements."""

    def try_on(answer, program: Program) -> None:
        op, subgraph = answer(), program.prepared
        graphs: list[GraphModule] = []
        compiled = compiler(lambda *operands: op(subgraph, *operands), graphs)
        with defer_inlining() if backward else contextlib.nullcontext():
            expect_same_behaviour(
                copied(program.function), compiled, program.args, "The compiled call"
            )
        if backward:
            _two_nodes(op, graphs, program, backward)
        else:
            expect(not any(nodes_of(op, gm) for gm in graphs), "The operator was not inlined.")

    return Judge(try_on, caption=caption, prepare=placed)


@build_local_map.case(compiles(with_compile, None, "Under torch.compile, the subgraph:"))
def compiled_and_inlined(x, w):
    """Hand `make_operator` all five of your rules, each under its own keyword."""
    return ((x @ w).sin(),)


DEFERRED = "Under defer_inlining() and {}, the subgraph:"


@build_local_map.case(
    compiles(with_aot_function, swapped([1], [0, 1]), DEFERRED.format("aot_function"))
)
def one_node_in_each_graph(x, w):
    """This needs all five rules at once. Do their own checks pass?"""
    return x > 0, (x @ w).sigmoid()


@build_local_map.case(
    compiles(with_compile, swapped([0, 1], [1]), DEFERRED.format("torch.compile"))
)
def compiled_with_an_integer_and_an_alias(n, x):
    """This needs all five rules at once. Do their own checks pass?"""
    return x[:n].exp(), x


@build_local_map.case()
def a_size_that_changes_under_aot_eager(build_local_map, x):
    """The second operand is a SymInt while compiling. No rule may treat it as a plain number."""
    op = build_local_map()
    scale = torch.compiler.allow_in_graph(lambda x, rows: op(SCALE, x, rows))
    compiled = torch.compile(lambda x: scale(x, x.shape[0]), backend="aot_eager", dynamic=True)
    with defer_inlining():
        for given in (x, torch.randn(11, 11, requires_grad=True)):
            expect_same_behaviour(
                lambda x: SCALE(x, len(x)), compiled, [given], "The compiled call"
            )


_TICKS: list[None] = []


@torch.library.custom_op("course_cases::tick", mutates_args=())
def tick(x: Tensor) -> Tensor:
    """A copy that counts how often it really runs."""
    _TICKS.append(None)
    return x.clone()


tick.register_fake(torch.empty_like)
tick.register_autograd(lambda ctx, grad: grad)
TICKING = subgraph_of(
    lambda x: (torch.ops.course_cases.tick.default(x).sin(),), Placements(("in",), ("out",))
)


def forward_runs(op, policy: CheckpointPolicy, x: Tensor) -> int:
    """How often one checkpointed step runs the forward half, with this policy for the operator."""

    def choose(ctx, func, *args, **kwargs):
        return policy if func is op else CheckpointPolicy.PREFER_RECOMPUTE

    def region(x):
        return op(TICKING, x.cos())[0].exp()

    contexts = partial(create_selective_checkpoint_contexts, choose)
    step = partial(checkpoint, region, use_reentrant=False, context_fn=contexts)
    _TICKS.clear()
    with defer_inlining():
        expect_same_behaviour(lambda x: x.cos().sin().exp(), step, [x], "The checkpointed region")
    return len(_TICKS)


@build_local_map.case(weight=4)
def saved_runs_once_and_recomputed_twice(build_local_map, x):
    """Both modes must get to see the call: one to store its results, and one to hand them back."""
    op = build_local_map()
    expect_equal(forward_runs(op, CheckpointPolicy.MUST_SAVE, x), 1, "the runs with MUST_SAVE")
    expect_equal(
        forward_runs(op, CheckpointPolicy.MUST_RECOMPUTE, x), 2, "the runs with MUST_RECOMPUTE"
    )
