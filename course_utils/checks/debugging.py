"""Visible cases of lab 17."""

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.graphs import Tracker, calls, op_name
from course_utils.harness.expect import (
    Unusable,
    expect,
    expect_close,
    expect_equal,
    expect_error,
    is_equal,
    require,
)
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.passes import must_behave, must_rewrite
from course_utils.judges.provenance import expect_all_captured, expect_products_in_graph
from course_utils.labs.debugging import GatedBlock, Warmup, checked_layers, record
from course_utils.torch_private.state import current_stance

LAB = Lab("17_debugging", makers={"x": lambda: torch.randn(3, 4), "kept": list, "state": dict})
mend_checked_layers = LAB.exercise("mend_checked_layers", points=3)
mend_warmup = LAB.exercise("mend_warmup", points=2)
mend_stack = LAB.exercise("mend_stack", points=3)
steady_seconds = LAB.exercise("steady_seconds", points=2)
extract_nodes = LAB.exercise("extract_nodes", points=3)
minimise = LAB.exercise("minimise", points=4)
mend_roots = LAB.exercise("mend_roots", points=3)
LAB.question("what_the_minimiser_assumes", points=2)


# The sick models


def expect_one_graph(tracker: Tracker, runs: int) -> None:
    expect_equal(len(tracker.graphs), 1, "the number of graphs")
    expect_equal(len(tracker.served), runs, "the number of times that the graph ran")


def products_in(tracker: Tracker) -> int:
    products = "matmul", "mm", "linear", "addmm", "einsum"
    return sum(op_name(node) in products for node in calls(tracker.graphs[0]))


def _outcome(function, *args):
    try:
        return function(*args)
    except FloatingPointError as error:
        return f"FloatingPointError: {error}"


def _checks_layers(answer, program: Program) -> None:
    layers, spoilt = program.function()
    mended, x = answer(tracker := Tracker()), torch.randn(3, 4)
    for changes in (dict[int, float](), spoilt):
        weights = [torch.randn(4, 4) for _ in range(layers)]
        for index, value in changes.items():
            weights[index][0, 0] = value
        expected, found = _outcome(checked_layers, x, weights), _outcome(mended, x, weights)
        if isinstance(expected, str):
            expect_equal(found if isinstance(found, str) else "a result", expected, "the outcome")
        else:
            expect_close(found, expected, "The result")
    expect_one_graph(tracker, runs=2)
    expect_equal(products_in(tracker), layers, "the number of products in the graph")
    expect_products_in_graph(tracker, mended, x, [torch.randn(4, 4) for _ in range(layers)])


CHECKS_LAYERS = Judge(_checks_layers, caption="the layers, and what spoils which in a second call")


@mend_checked_layers.case(CHECKS_LAYERS)
def all_is_finite():
    """The whole loop belongs in the compiled function, and every `if` outside it."""
    return 4, {}


@mend_checked_layers.case(CHECKS_LAYERS)
def a_nan_spreads():
    """Every later layer is spoilt too. The error names the first."""
    return 5, {2: torch.nan}


@mend_checked_layers.case(CHECKS_LAYERS)
def an_infinity_that_the_next_layer_hides():
    """The tanh of infinity is 1, so the last result is finite."""
    return 4, {0: torch.inf}


def _warms_up(answer, program: Program) -> None:
    steps, order = program.function()
    tracker, originals = Tracker(), {name: Warmup(steps) for name in order}
    modules = {name: torch.compile(answer(steps), backend=tracker) for name in originals}
    for call, name in enumerate(order, start=1):
        x = torch.randn(3, 4)
        expect_close(modules[name](x), originals[name](x), f"The result of call {call}")
    too_many = (
        f"It compiled {len(tracker.graphs)} graphs. `logged` shows if it breaks or recompiles."
    )
    expect(len(tracker.graphs) <= len(modules), too_many)
    expect_equal(len(tracker.served), len(order), "the number of times that a graph ran")
    expect_all_captured(answer(steps), x)


WARMS_UP = Judge(_warms_up, caption="steps, and the calls in turn; each letter is one module")


@mend_warmup.case(WARMS_UP)
def the_first_steps():
    """The first call is step 1. What kind of value can change with no guard failing?"""
    return 10, "aaaa"


@mend_warmup.case(WARMS_UP)
def past_the_end_of_the_warm_up():
    """The factor stops at 1, and Python's `min` would have to look at the counter."""
    return 3, "aaaaaa"


@mend_warmup.case(WARMS_UP)
def two_modules():
    """Each has a counter of its own."""
    return 5, "aabab"


def _stacks(answer, program: Program) -> None:
    blocks = [GatedBlock(index) for index in program.function()]
    stack = answer(blocks, tracker := Tracker())
    with torch.no_grad():
        for _ in range(2):
            expected = x = torch.randn(3, 4)
            gates = torch.randn(16)
            for block in blocks:
                expected = block(expected, gates)
            expect_close(stack(x, gates), expected, "The result")
            blocks[-1].linear.weight.mul_(-2)
        expect_one_graph(tracker, runs=2 * len(blocks))
        expect_equal(products_in(tracker), 1, "the number of products in the graph")
        expect_products_in_graph(tracker, stack, x, gates)


STACKS = Judge(_stacks, caption="each block's index; a weight is changed before a second call")


@mend_stack.case(STACKS)
def three_blocks():
    """Whatever the compiled function reads as a Python number, it guards on."""
    return [0, 1, 2]


@mend_stack.case(STACKS)
def more_blocks_than_the_recompile_limit():
    """The one graph runs once for each block."""
    return list(range(12))


@mend_stack.case(STACKS)
def an_index_is_not_a_position():
    """Some blocks of this stack were pruned. The others keep their gates."""
    return [1, 4, 5, 9]


# steady_seconds: on this clock a compilation takes 100 seconds, and a run one second for each row.


def timed(*rows: int, is_sick: bool = False) -> Judge:
    def try_on(answer, program: Program) -> None:
        now, called = [1000.0], []

        def backend(gm, _):
            now[0] += 100
            return gm.forward

        compiled, state = torch.compile(program.function, backend=backend), dict[str, object]()

        def function(batch):
            now[0] += len(batch)
            called.append(batch)
            require(len(called) <= 4 * len(rows), "It made more than four calls for each batch.")
            return compiled(batch, state)

        arguments = function, [torch.ones(count, 2) for count in rows], lambda: now[0]
        if is_sick:
            expect_error(RuntimeError, answer, *arguments)
        else:
            expect_equal(answer(*arguments), sum(rows) / len(rows), "the seconds for a call")
        left = f'Your answer left "{current_stance()}" on. Always put the stance back.'
        require(current_stance() == "default", left)

    caption = f"batches of {list(rows)} rows; a row takes 1 s, and a compilation 100 s"
    return Judge(try_on, caption=caption).gated("time", opens=not is_sick)


@steady_seconds.case(timed(4))
def one_batch(x, state):
    """The first call compiles."""
    return x.sin()


@steady_seconds.case(timed(4, 6, 1, 9))
def a_new_shape_compiles_too(x, state):
    """Warm up on every batch, and divide by their number."""
    return x.sin()


@steady_seconds.case(timed(3))
def the_first_call_changes_the_state(x, state):
    """The second call takes another path, so it compiles as well."""
    result = x + state["last"] if "last" in state else x.cos()
    state["last"] = result
    return result


@steady_seconds.case(timed(5, is_sick=True))
def it_never_stops_compiling(x, state):
    """No number would be honest here. Which stance notices?"""
    state["name"] = state.get("name", "") + "x"
    return x * len(state["name"])


# extract_nodes


def with_make_fx(program: Program):
    return make_fx(program.function)(*program.args), program.args


def extracts(*positions: int, inputs: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        gm, _ = program.prepared
        values, code = record(gm, program.args), str(gm.graph)
        nodes = [calls(gm)[position] for position in positions]
        part, given = answer(list(nodes), values)
        if not isinstance(part, GraphModule):
            raise Unusable(f"Expected a GraphModule first, got {part!r}.")
        if not part.graph.find_nodes(op="output"):
            raise Unusable("The graph has no output node, so it returns None. See `graph.output`.")
        require(str(gm.graph) == code, "The original graph was changed.")
        targets = [str(node.target) for node in calls(part)]
        expect_equal(targets, [str(node.target) for node in nodes], "the calls")
        expect_equal(len(given), inputs, "the number of inputs")
        expect_close(list(part(*given)), [values[node] for node in nodes], "The graph's result")

    return Judge(
        try_on, prepare=with_make_fx, caption=f"the calls to keep, from 0: {list(positions)}"
    )


@extract_nodes.case(extracts(1, 2, inputs=1))
def the_middle_of_a_chain(x):
    """The sine's recorded value is the input, and both kept values are results."""
    return x.sin().cos().exp().neg()


@extract_nodes.case(extracts(0, 2, inputs=2))
def a_gap_between_the_nodes(x):
    """What is left out is read from the record, even if it was computed from a kept node."""
    return x.sin().cos().exp()


@extract_nodes.case(extracts(1, 2, inputs=2))
def a_value_that_is_read_twice(x):
    """It gets one placeholder."""
    y = x.sin()
    return (y * x) + y


@extract_nodes.case(extracts(1, 2, inputs=2))
def inputs_inside_a_list(x):
    """`node.args` holds the list, and not the nodes in it."""
    return torch.cat([x.sin(), x.cos(), x])


# minimise: each case says whether a list of numbers fails.


def shrinks(count: int, trials: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        asked = []

        def fails(kept):
            asked.append(kept)
            expect(len(asked) <= trials, f"It made more than {trials} trials.")
            require(list(kept) == sorted(set(kept)), "A trial has items twice, or out of order.")
            return program.function(list(kept))

        kept = answer(list(range(count)), fails)
        require(isinstance(kept, list), f"Expected a list, got {kept!r}.")
        in_order = [item for item in range(count) if item in set(kept)]
        require(is_equal(kept, in_order), f"{kept} are not items, in order.")
        expect(program.function(kept), f"Your result, {kept}, does not fail.")
        for item in kept:
            rest = [other for other in kept if other != item]
            expect(not program.function(rest), f"Your {len(kept)} items fail without {item} too.")

    return Judge(try_on, caption=f"the items are range({count}); at most {trials} trials")


@minimise.case(shrinks(8, trials=60))
def one_culprit_among_few(kept):
    """Leave an item out, and see whether the rest still fails."""
    return 5 in kept


@minimise.case(shrinks(500, trials=60), weight=2)
def one_culprit_among_many(kept):
    """One at a time is too slow. Try large pieces first."""
    return 337 in kept


@minimise.case(shrinks(500, trials=120), weight=2)
def two_culprits_far_apart(kept):
    """Neither half fails by itself. Then try smaller pieces."""
    return 40 in kept and 461 in kept


@minimise.case(shrinks(7, trials=120))
def one_removal_allows_another(kept):
    """An item that had to stay can go once a later one has. When may you stop?"""
    return kept in ([0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 5, 6], [1, 2, 3, 5, 6])


# mend_roots


def mends(count: int, squares: int) -> Judge:
    return must_rewrite(count, {"sqrt": -count, "pow": -squares, "abs": count}, with_make_fx)


@mend_roots.case(mends(1, squares=1))
def the_minimisers_graph(x):
    """Some entries are negative, and no root is."""
    return x.pow(2).sqrt()


@mend_roots.case(mends(1, squares=0))
def the_square_is_read_again(x):
    """Then it must stay."""
    square = x**2
    return square.sqrt() + square


@mend_roots.case(must_behave(with_make_fx))
def other_roots(x):
    """Look at what the root reads, and at the exponent."""
    return x.pow(4).sqrt() + x.exp().sqrt()


@mend_roots.case(must_behave(with_make_fx))
def integers(x):
    """What is the dtype of their root?"""
    return (3 * x).long().pow(2).sqrt()


@mend_roots.case(must_behave(with_make_fx))
def complex_numbers(x):
    """Their root is complex too."""
    return (x * 1j + 1).pow(2).sqrt()
