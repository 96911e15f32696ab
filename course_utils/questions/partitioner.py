"""Questions on lab 08."""

import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from course_utils.graphs import Partition, calls, example_value, op_name, partitions
from course_utils.harness.questions import Question, question, run
from course_utils.labs.partitioner import costs, is_tangent, multiply_adds, split_joint
from course_utils.questions._programs import function, listed, quoted

_CHEAP = "{}.sin()", "{}.sin()", "({} * 2)", "{}.sum(1, keepdim=True)"


def _partition(rng: random.Random, steps: list[str], partitioner: Callable[..., Any]) -> Partition:
    """Of a product with a parameter, which is joined to a second input, and then these steps."""
    result = f"(x @ w {rng.choice('+*')} y)"
    for step in steps:
        result = step.format(result)
    inner, width = rng.sample((2, 3, 4, 6), 2)
    x, w = torch.randn(5, inner), nn.Parameter(torch.randn(inner, width))
    y = torch.randn(rng.choice(((5, width), (5, 1))))
    f = run(function("x, w, y", [f"return {result}.sin()"]))["f"]
    [part] = partitions(f, x, w, y, partitioner=partitioner)
    return part


def _listing(part: Partition) -> str:
    """The joint graph, a line for each node."""
    rows, parameters = [], [part.joint.graph.find_nodes(op="placeholder")[i] for i in part.state]
    for node in part.joint.graph.nodes:
        if node.op == "output":
            rows.append(f"return {listed(node.all_input_nodes)}")
            continue
        if isinstance(value := example_value(node), Tensor):
            kind = " by ".join(map(str, value.shape)) + ", bool" * (value.dtype == torch.bool)
        else:
            kind = "a tuple"
        code = f"{node} = {op_name(node)}({listed(node.args)})"
        if node.op == "placeholder":
            code = f"{node} = {'a parameter' if node in parameters else 'an input'}"
        rows.append(f"{code:52}  # {kind}")
    return "\n".join(rows)


def _saved(part: Partition) -> list[Node]:
    outputs: Any = part.forward.graph.output_node().args[0]
    return list(outputs[part.results :])


@question(minutes=5)
def the_cheapest_cut(rng: random.Random, references: ModuleType) -> Question:
    steps = rng.sample((*_CHEAP, "F.dropout({})"), 2)
    part = _partition(rng, steps, references.min_cut_partition)
    parameters = [part.forward.graph.find_nodes(op="placeholder")[i] for i in part.state]
    prices = [f"`{node}` ({references.saving_cost(node, parameters)})" for node in _saved(part)]
    return Question(
        "This joint graph returns a result and a gradient. Any forward node may be computed again "
        "except an input, a matrix product and a random op. A parameter is free to save, a tuple "
        "cannot be saved, and `t` is a view. Tensors are float32 unless marked bool, which has 1 "
        "byte. What is the fewest bytes that can be saved for the backward half? Give a number.",
        _listing(part),
        answer=str(costs(part)[0]),
        why=f"One cheapest cut, with its bytes, is {listed(prices)}. All else that the backward "
        "nodes read follows from those.",
    )


@question(minutes=4)
def which_nodes_run_twice(rng: random.Random) -> Question | None:
    chosen: list[str] = []

    def saving_some(joint: GraphModule, _: Any, *, num_fwd_outputs: int, **options: Any) -> Any:
        result = joint.graph.output_node().all_input_nodes[0]
        inputs = [n for n in joint.graph.find_nodes(op="placeholder") if not is_tangent(n)]
        saved = [*inputs, rng.choice([node for node in calls(joint) if node < result])]
        chosen.append(saved[-1].name)
        return split_joint(joint, saved, num_fwd_outputs)

    part = _partition(rng, rng.sample(_CHEAP, 3), saving_some)
    in_backward = {node.name for node in calls(part.backward)}
    twice = [node.name for node in calls(part.forward) if node.name in in_backward]
    if not twice:
        return None
    read = [
        node
        for node in part.backward.graph.nodes
        if node.name in (*twice, *chosen) and any(user.name not in twice for user in node.users)
    ]
    return Question(
        "This joint graph returns a result and a gradient. The forward half computes the result, "
        f"and saves the primals and `{chosen[0]}`. The backward half computes whatever else the "
        "gradient needs, and no more. Which nodes are computed in both halves? List their names.",
        _listing(part),
        answer=listed(twice),
        why=f"Of the forward half's calls, the gradient needs {quoted(read)}. What is not saved is "
        f"computed again, with all that leads to it from `{chosen[0]}` or the primals.",
    )


@question(minutes=5)
def the_least_work_within_a_budget(rng: random.Random, references: ModuleType) -> Question:
    inners, widths = rng.sample(range(1, 6), 3), rng.sample(range(2, 8), 3)
    lines = [
        f"{x}, {w} = torch.randn(10, {inner}), nn.Parameter(torch.randn({inner}, {width}))"
        for x, w, inner, width in zip("xyz", "uvw", inners, widths, strict=True)
    ]
    f = function("x, u, y, v, z, w", ["return (x @ u).sin(), (y @ v).sin(), (z @ w).sin()"])
    program = "\n".join([*lines, "", f])
    budget = 40 * (sum(inners) + rng.randrange(min(widths), sum(widths))) + 20
    names = run(program)
    inputs = [names[name] for name in "xuyvzw"]
    [part] = partitions(names["f"], *inputs, partitioner=references.within_budget(budget))
    kept, work = costs(part)
    in_backward = {node.name for node in calls(part.backward)}
    products = zip(
        ("x @ u", "y @ v", "z @ w"), filter(multiply_adds, calls(part.forward)), strict=True
    )
    again = [f"`{text}` ({multiply_adds(n)})" for text, n in products if n.name in in_backward]
    return Question(
        f"At most {budget} bytes may be saved for the backward pass of `f`. Parameters are free, "
        "and the other inputs count if they are saved. Element-wise ops cost nothing to compute "
        "again, and products may be repeated too. What is the fewest multiply-adds that the "
        "backward pass must repeat from the forward pass? Give a number.",
        program,
        answer=str(work),
        why=f"The gradients need `x`, `y` and `z`, which take {40 * sum(inners)} bytes. "
        f"To repeat {listed(again)} leaves {kept} bytes in all, and nothing cheaper fits.",
    )
