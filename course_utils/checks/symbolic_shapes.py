"""Visible cases of lab 18."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from course_utils.graphs import Tracker, calls, example_value, op_name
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
from course_utils.judges.provenance import expect_products_in_graph, without_the_compiler
from course_utils.labs.symbolic_shapes import (
    Size,
    chunked_attention,
    early_exit,
    graphs_serving,
    summarise_best,
    windows,
)
from course_utils.torch_private import (
    FakeTensorMode,
    fake_mode_of,
    maybe_mark_dynamic,
    sizes_accepted,
)

LAB = Lab("18_symbolic_shapes", makers={"n": int, "x": lambda: torch.randn(4, 4), "rows": int})
tiny_shape_env = LAB.exercise("TinyShapeEnv", points=4)
predict_graphs = LAB.exercise(
    "predict_graphs",
    points=2,
    forbids=(
        "course_utils.labs.symbolic_shapes:graphs_serving",
        "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    ),
)
drop_idle_reshapes = LAB.exercise("drop_idle_reshapes", points=4)
windows_fake = LAB.exercise("windows_fake", points=3)
mend_summarise_best = LAB.exercise("mend_summarise_best", points=2)
mend_early_exit = LAB.exercise("mend_early_exit", points=2)
serve_any_length = LAB.exercise("serve_any_length", points=3)
LAB.question("what_one_graph_costs", points=2)

SIZES = range(26)


# TinyShapeEnv and predict_graphs: each case is a rule, which makes a number from a size.


def traced_at(*hints: int) -> Judge:
    def prepare(program: Program) -> list[list[int]]:
        add = lambda x: x + program.function(x.shape[0])  # noqa: E731
        return [sizes_accepted(add, hint, SIZES) for hint in hints]

    def try_on(answer, program: Program) -> None:
        envs = [answer(hint) for hint in hints]  # all at once, since they must share nothing
        results = [program.function(Size(env)) for env in envs]
        for hint, env, result, by_dynamo in zip(
            hints, envs, results, program.prepared, strict=True
        ):
            if not isinstance(result, Size):
                expect_equal(result, program.function(hint), f"the result for a hint of {hint}")
            accepted = [size for size in SIZES if env.accepts(size)]
            sizes = f"of the sizes up to {SIZES[-1]}, Dynamo's graph accepts {by_dynamo}"
            expect(accepted == by_dynamo, f"With a hint of {hint}, {sizes}. Yours: {accepted}.")

    return Judge(
        try_on, prepare=prepare, caption=f"traced with n = {' and '.join(map(str, hints))}"
    )


@tiny_shape_env.case(traced_at(12))
def a_branch_that_is_taken(n):
    """The graph is good wherever the `if` goes the same way."""
    return 1 if n > 8 else 2


@tiny_shape_env.case(traced_at(12, 5))
def a_branch_that_is_not_taken(n):
    """A condition that was false must stay false. And each environment has guards of its own."""
    return 1 if n >= 10 else 2


@tiny_shape_env.case(traced_at(10))
def a_loop_over_part_of_the_size(n):
    """`range` needs a number. Which sizes give it the same one?"""
    total = 0
    for step in range(n // 4):
        total += step
    return total


@tiny_shape_env.case(traced_at(13))
def several_guards(n):
    """Every time round asks a new question, and all the answers must stay."""
    halvings = 0
    while n > 4:
        n, halvings = n // 2, halvings + 1
    return halvings


@tiny_shape_env.case(traced_at(7, 2))
def a_symbol_is_at_least_two(n):
    """Arithmetic asks nothing. Even so, two sizes are never served."""
    return 2 * n + 1


@tiny_shape_env.case(traced_at(1, 0))
def a_hint_of_zero_or_one(n):
    """Such a size never becomes a symbol."""
    return 1 if n < 8 else 2


def called_with(*sizes: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        with without_the_compiler():
            predicted = answer(program.function, list(sizes))
        expect_equal(predicted, program.prepared, "the graphs' numbers")

    prepare = lambda program: graphs_serving(program.function, sizes)  # noqa: E731
    return Judge(try_on, prepare=prepare, caption=f"called with n = {list(sizes)}")


@predict_graphs.case(called_with(12, 20, 5, 6))
def two_sides_of_a_branch(n):
    """A graph is traced only when none so far accepts the size."""
    return 1 if n > 8 else 2


@predict_graphs.case(called_with(4, 5, 7, 6, 11, 9))
def back_to_an_earlier_graph(n):
    """Every graph in the cache is tried, and keeps its number."""
    return [3, 5, 7][n % 3]


@predict_graphs.case(called_with(1, 6, 0, 9, 1, 2))
def one_result_by_several_ways(n):
    """Sizes share a graph if they pass its guards, and not if they get the same result."""
    return 1 if n > 8 or n < 4 else 1 + 0 * n


# drop_idle_reshapes: the first dimension of x is dynamic, and is 4 when the program is traced.


def drops(count: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        seen = []

        def backend(lazy, inputs):
            gm = GraphModule(lazy, lazy.graph)  # Dynamo's own would hide a missing recompile()
            mode = fake_mode_of(map(example_value, gm.graph.nodes))
            guards, nodes = mode.shape_env.guards, len(calls(gm))
            known, said = len(guards), answer(gm)
            added = [guard.expr for guard in guards[known:]]
            seen.append((gm, said, nodes - len(calls(gm)), added))
            return gm.forward

        compiled = torch.compile(program.function, backend=backend, fullgraph=True)
        maybe_mark_dynamic(first := program.inputs["x"], 0)
        for x in (first, torch.cat([first, first[:2] + 1])):
            result = compiled(x)
            gm, said, removed, added = seen[0]
            expect(
                not added, f"Your pass added the guard {added[:1]}, so other sizes compile again."
            )
            expect_close(result, program.function(x), f"For {len(x)} rows, the graph's result")
            expect_rewrites(removed, count, "the number of nodes removed")
            require(is_equal(said, removed), f"It removed {removed} nodes, and returned {said!r}.")
            expect_recompiled(gm)

    judge = Judge(try_on, caption="x has 4 rows when it is traced, as a symbol")
    return judge.gated("drop", opens=bool(count))


@drop_idle_reshapes.case(drops(1))
def a_reshape_to_the_same_shape(x):
    """Both shapes are the same symbol by 4."""
    return x.reshape(x.shape[0], -1).sin()


@drop_idle_reshapes.case(drops(2))
def an_expand_and_a_narrow(x):
    """There are three methods to look for, and one may follow another."""
    return x.cos().expand(-1, 4).narrow(0, 0, x.shape[0]) + 1


@drop_idle_reshapes.case(drops(1))
def a_size_that_depends_on_the_data(x):
    """A symbol with no hint still equals itself."""
    return x[x > 0].reshape(-1).sum()


@drop_idle_reshapes.case(drops(0), weight=2)
def equal_only_for_this_call(x):
    """The hints are equal and the formulas are not. What does `if a == b` do to two SymInts?"""
    return x.narrow(0, 0, 4).sin()


@drop_idle_reshapes.case(drops(0), weight=2)
def a_question_that_no_hint_can_answer(x):
    """Nobody knows how many rows are chosen. An optimisation that cannot know must decline."""
    return x[x[:, 0] >= x[:, 0].median()].reshape(4, -1).sum(1)


@drop_idle_reshapes.case(drops(0))
def one_more_dimension(x):
    """One shape begins like the other, and is longer."""
    return x.reshape(-1, 4, 1).sin()


@drop_idle_reshapes.case(drops(0))
def another_method_that_keeps_the_shape(x):
    """An equal shape shows that nothing was done only for those three methods."""
    return x.flip(0).sin()


# windows_fake: each case gives the vector that is traced, a width and a step.


def _describes(answer, program: Program) -> None:
    example, width, step = program.function()
    env = ShapeEnv()
    with FakeTensorMode(shape_env=env) as mode:
        x = mode.from_tensor(example)
        length, result = x.shape[0], answer(x, width, step)
    require(isinstance(result, Tensor), f"Expected a tensor, got {result!r}.")
    guards = [guard.expr for guard in env.guards]
    expect(not guards, f"Your fake kernel added the guard {guards[:1]}.")
    expect_equal(result.dtype, example.dtype, "the dtype")
    for size in range(2, 40) if isinstance(length, torch.SymInt) else [length]:
        claimed = tuple(_at(each, size) for each in result.shape)
        real = tuple(windows(torch.zeros(size), width, step).shape)
        expect_equal(claimed, real, f"the shape for a length of {size}")


def _at(size: int | torch.SymInt, length: int) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    formula = size.node.expr
    return int(formula.subs(dict.fromkeys(formula.free_symbols, length)))


DESCRIBES = Judge(_describes, caption="x, width and step")


@windows_fake.case(DESCRIBES)
def windows_that_overlap():
    """`range` and `len` want a plain number. Can the count be a formula?"""
    return torch.zeros(12), 2, 1


@windows_fake.case(DESCRIBES)
def a_remainder_at_the_end():
    """A window that does not fit is left out, and the dtype is that of x. If there is a guard,
    see the next case."""
    return torch.zeros(14, dtype=torch.float64), 3, 4


@windows_fake.case(DESCRIBES, weight=2)
def a_later_vector_may_be_too_short():
    """The count is never below 0. What does Python's `max` do with a SymInt?"""
    return torch.zeros(20), 9, 2


@windows_fake.case(DESCRIBES)
def the_traced_vector_is_too_short():
    """No window fits this time, and some will the next."""
    return torch.zeros(3), 9, 2


@windows_fake.case(DESCRIBES)
def a_length_of_one():
    """Here the length is a plain integer."""
    return torch.zeros(1), 4, 1


# The programs to fix


def expect_one_graph(answer, original, arguments: list[tuple]) -> tuple[Callable, GraphModule]:
    """The first dimension of each tensor is dynamic."""
    answer(*arguments[0])  # in eager mode first, where an error is easier to read
    compiled = torch.compile(answer, backend=(tracker := Tracker()), fullgraph=True)
    for args in arguments:
        for tensor in (arg for arg in args if isinstance(arg, Tensor)):
            maybe_mark_dynamic(tensor, 0)
        expect_close(compiled(*args), original(*args), "The compiled function's result")
    expect_equal(len(tracker.graphs), 1, "the number of graphs")
    return compiled, tracker.graphs[0]


def best_of(*ties: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        arguments = []
        for rows, tied in enumerate(ties, start=5):
            scores = torch.rand(rows)
            scores[torch.randperm(rows)[:tied]] = 2
            arguments.append((torch.randn(rows, 3), scores, program.function))
        expect_one_graph(answer, summarise_best, arguments)

    counts = " and ".join(map(str, ties))
    return Judge(
        try_on, caption=f"summarise(rows), where x has 5 rows and then more; {counts} are best"
    )


@mend_summarise_best.case(best_of(1, 1))
def a_summary_that_refuses_no_rows(rows):
    """Tracing reaches an `if` on the number of rows. What do you know that settles it?"""
    if rows.shape[0] == 0:
        raise ValueError("There is nothing to summarise.")
    return rows.sum(0)


@mend_summarise_best.case(best_of(3, 1, 7))
def any_number_of_rows_may_tie(rows):
    """A promise is tested when the graph runs. Is yours true when several rows tie, or all?"""
    return rows.sum(0) * 2 if rows.shape[0] > 0 else rows.new_zeros(3)


def _has_the_block(module: torch.nn.Module) -> bool:
    """Every case's block has a tanh."""
    return isinstance(module, GraphModule) and "tanh" in map(op_name, calls(module))


def skips(*scales: float) -> Judge:
    def try_on(answer, program: Program) -> None:
        inputs = (torch.rand(5 + index, 4) for index in range(len(scales)))
        arguments = [
            (s * x / x.max(), program.function) for x, s in zip(inputs, scales, strict=True)
        ]
        compiled, gm = expect_one_graph(answer, early_exit, arguments)
        require(not _has_the_block(gm), "The block is in the main graph, so it runs for every x.")
        ran: list[torch.nn.Module] = []
        for branch in filter(_has_the_block, gm.modules()):
            branch.register_forward_pre_hook(lambda branch, _: ran.append(branch))
        for args, scale in zip(arguments, scales, strict=True):
            ran.clear()
            compiled(*args)
            needless = ran and abs(scale) <= 1
            require(not needless, f"The block ran for an x whose extreme entry is {scale}.")

    return Judge(
        try_on, caption=f"block(x), where the extreme entry of x is {list(scales)} in turn"
    )


@mend_early_exit.case(skips(3, 0.5))
def the_block_and_then_the_exit(x):
    """One graph holds both branches. Read what the error says of a branch that returns x itself."""
    return x.tanh() * 3


@mend_early_exit.case(skips(0.5, -4, 1))
def a_negative_entry_and_exactly_one(x):
    """The condition is the original's."""
    return (x + x.mean()).tanh()


def _serves(answer, program: Program) -> None:
    chunk, lengths = program.function()
    serve = answer(tracker := Tracker(), chunk)
    inputs = [torch.randn(length, 4) for length in lengths]
    for count, x in enumerate(inputs, start=1):
        expect_close(serve(x), chunked_attention(x, chunk), f"For {len(x)} tokens, the result")
        graphs = f"{len(tracker.graphs)} graphs after the lengths {lengths[:count]}"
        expect(len(tracker.graphs) == 1, f"The backend was given {graphs}.")
        require(len(tracker.served) == count, "Each call must run the graph, once.")
    for x in inputs:
        expect_products_in_graph(tracker, serve, x)


SERVES = Judge(_serves, caption="the chunk, and the lengths in turn; a token has 4 numbers")


@serve_any_length.case(SERVES)
def whole_chunks():
    """A Python loop is unrolled, so its graph is for one length. So is a first graph, unmarked."""
    return 3, [9, 6, 15]


@serve_any_length.case(SERVES)
def a_short_last_chunk():
    """Its tokens attend to each other, and to no padding."""
    return 3, [7, 12, 2, 11]


@serve_any_length.case(SERVES)
def as_many_tokens_as_a_token_has_numbers():
    """Under `dynamic=True`, two sizes that are equal in the first call share a symbol."""
    return 2, [4, 7, 4]


@serve_any_length.case(SERVES, weight=2)
def a_single_token():
    """A dynamic size is at least 2. Which kind of size has no such guard?"""
    return 3, [8, 1, 5]
