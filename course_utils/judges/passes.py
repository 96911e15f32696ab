"""Judges for graph passes: a case is either *must rewrite* or *must behave as before*."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node, symbolic_trace

from course_utils.graphs import Pass, capture, example_value
from course_utils.graphs.behaviour import difference, observe
from course_utils.graphs.meters import ops_run_on
from course_utils.harness.expect import (
    Failure,
    Miscompile,
    expect,
    expect_no_miscompile,
    expect_rewrites,
    require,
)
from course_utils.harness.labs import Judge, Numbers, Program
from course_utils.harness.outcomes import Fault

Tracer = Callable[[Program], tuple[GraphModule, list[Any]]]


def with_dynamo(program: Program) -> tuple[GraphModule, list[Any]]:
    return capture(program.function, *program.args)


def with_dynamic_shapes(program: Program) -> tuple[GraphModule, list[Any]]:
    return capture(program.function, *program.args, dynamic=True)


def with_symbolic_trace(program: Program) -> tuple[GraphModule, list[Any]]:
    """Trace the program as a model of its first input. The other inputs become its layers."""
    (_, x), *layers = program.inputs.items()

    class Model(nn.ModuleDict):
        def forward(self, x: Tensor) -> Any:
            return program.function(x, *self.values())

    return symbolic_trace(Model(dict(layers))), [x]


def run_pass(a_pass: Pass, gm: GraphModule) -> int:
    """Run a pass, see that it leaves a well-formed and recompiled graph, and return its count."""
    with torch.random.fork_rng(devices=[]):  # a pass may make a layer, which draws its weights
        count = a_pass(gm)
    require(type(count) is int, f"A pass returns its number of rewrites; yours returned {count!r}.")
    try:
        gm.graph.lint()
    except RuntimeError as error:
        raise Miscompile(f"The graph is malformed: {str(error).splitlines()[0]}") from None
    expect_recompiled(gm)
    return count


def expect_recompiled(gm: GraphModule) -> None:
    current = gm.code == gm.graph.python_code("self").src
    stale = "The graph has changed, but its Python code was not generated again."
    require(current, f"{stale} End the pass with `gm.recompile()`, or with `tidy`, which calls it.")


def apply_pass(a_pass: Pass, gm: GraphModule, inputs: list[Any]) -> int:
    """Run a pass, hold it to the contract that all passes share, and return its count."""
    before = observe(gm.forward, inputs)
    count = run_pass(a_pass, gm)
    try:
        after = observe(gm.forward, inputs)
    except Exception as error:
        raise Miscompile(f"The rewritten graph raises {type(error).__name__}: {error}") from error
    expect_no_miscompile(difference(before, after))
    return count


def must_rewrite(count: int, change: Mapping[str, int], trace: Tracer = with_dynamo) -> Judge:
    """The pass makes `count` rewrites and keeps behaviour.

    `change` is what that does to the ATen ops that run on the program's first input. The ops are
    counted as they run, so the nodes may be written in any style.
    """

    def try_on(a_pass: Pass, program: Program) -> Numbers:
        gm, inputs = program.prepared
        expected = ops_run_on(program.args[0], gm.forward, inputs)
        expected.update(change)
        made = apply_pass(a_pass, gm, inputs)
        expect_rewrites(made, count)
        ran = ops_run_on(program.args[0], gm.forward, inputs)
        other_ops = f"The graph should run {_listed(expected)}; it runs {_listed(ran)}."
        expect(ran == expected, other_ops, Fault.WRONG_OPS)
        return {"rewrites": made}

    return Judge(try_on, kind="rewrite", prepare=trace)


def must_behave(trace: Tracer = with_dynamo) -> Judge:
    """The graph behaves as before. Declining and rewriting correctly both pass."""

    def try_on(a_pass: Pass, program: Program) -> None:
        apply_pass(a_pass, *program.prepared)

    return Judge(try_on, pays_after="rewrite", prepare=trace)


def must_keep_meta() -> Judge:
    """The node that takes over the program's result still has an example value."""

    def try_on(a_pass: Pass, program: Program) -> None:
        gm, inputs = program.prepared
        expect(apply_pass(a_pass, gm, inputs) > 0, "The pass made no rewrite.", Fault.NOT_REWRITTEN)
        for node in gm.graph.output_node().all_input_nodes:
            described = isinstance(example_value(node), Tensor)
            expect(described, f'The node {node.name} has no meta["example_value"].')

    return Judge(try_on, pays_after="rewrite", prepare=with_dynamo)


def must_match(count: int, is_right: Callable[[Node, Any], bool]) -> Judge:
    """A matcher, called on every node, answers for `count` of them and gives None for the rest."""

    def try_on(matcher: Callable[[Node], Any], program: Program) -> Numbers:
        gm, _ = program.prepared
        found = {node: match for node in gm.graph.nodes if (match := matcher(node)) is not None}
        where = f"at {', '.join(node.name for node in found)}" if found else "nowhere"
        miscounted = f"Matches to find: {count}. Yours matched {where}."
        expect(len(found) == count, miscounted, Fault.WRONG_RESULT)
        for node, match in found.items():
            returned = f"For the node {node.name} you returned {match!r}."
            expect(is_right(node, match), returned, Fault.WRONG_RESULT)
        return {"matches": len(found)}

    return Judge(try_on, prepare=with_dynamo).gated("match", opens=count > 0)


def expect_miscompile(function: Callable[..., Any], x: Tensor, faulty: Pass, correct: Pass) -> None:
    """`function` agrees with eager untouched and after `correct`, and differs after `faulty`.

    A program may show that in its gradients alone, so it has a second try with x requiring one.
    """
    try:
        expect_miscompile_of(capture, function, x, faulty, correct)
    except Failure as first:
        try:
            expect_miscompile_of(capture, function, x.clone().requires_grad_(), faulty, correct)
        except (Failure, RuntimeError):
            raise first from None


def expect_miscompile_of(
    trace: Callable[..., Any], function: Callable[..., Any], x: Tensor, faulty: Pass, correct: Pass
) -> None:
    """One try of that, on the graph and inputs that `trace(function, x)` gives."""
    eager = observe(function, [x])

    def after(a_pass: Pass) -> tuple[int, str | None]:
        gm, inputs = trace(function, x)
        same_inputs = len(inputs) == 1 and inputs[0] is x
        require(same_inputs, "The program must use its argument, and no tensor from outside.")
        return a_pass(gm), difference(eager, observe(gm.forward, inputs))

    def expect_no_harm(a_pass: Pass, name: str) -> None:
        _, found = after(a_pass)
        require(found is None, f"Even with {name}, the graph {found}. That proves nothing.")

    # With a control on either side, a program that merely changes over time gets nowhere.
    expect_no_harm(lambda gm: 0, "no pass at all")
    count, found = after(faulty)
    expect_no_harm(correct, "a correct pass")
    require(count > 0, "The faulty pass found nothing to rewrite in your program.")
    expect(found is not None, f"The faulty pass made {count} rewrite(s), and they did no harm.")


def without_gradients(judge: Judge) -> Judge:
    """The same judge, for an answer that is meant for inference only."""
    no_grad = torch.no_grad()
    return replace(judge, try_on=no_grad(judge.try_on), prepare=no_grad(judge.prepare))


def _listed(ops: Counter[str]) -> str:
    return ", ".join(f"{name} ×{count}" for name, count in sorted((+ops).items())) or "nothing"
