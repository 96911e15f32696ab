"""Questions on lab 03."""

import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import Obstacle, listed, may_it_fire, numbered

_LENGTH = 5  # of a batch's last dimension, which tells it from the layers' tensors


@question(minutes=3)
def the_folded_weight_and_bias(rng: random.Random) -> Question:
    root, eps = rng.choice((2, 3, 4)), rng.choice((1, 2, 3))
    weight, bias, mean, beta = rng.sample(range(2, 10), 4)
    program = f"""
        conv = nn.Conv1d(1, 1, kernel_size=1)
        norm = nn.BatchNorm1d(1, eps={eps}.0).eval()
        with torch.no_grad():
            conv.weight.fill_({weight})
            conv.bias.fill_({bias})
            norm.running_mean.fill_({mean})
            norm.running_var.fill_({root**2 - eps})
            norm.weight.fill_({root * rng.choice((-2, 2, 3))})
            norm.bias.fill_({beta})
    """
    names = run(program)
    zero_and_one = torch.tensor([[[0.0, 1.0]]])
    at_zero, at_one = map(round, names["norm"](names["conv"](zero_and_one)).flatten().tolist())
    slope = (at_one - at_zero) // weight
    return Question(
        "One convolution is to compute `norm(conv(x))`. What are its weight and its bias? Give the "
        "two numbers in that order.",
        program,
        answer=f"{at_one - at_zero}, {at_zero}",
        why=f"The norm divides by {root}, and its slope is {slope}. The weight is {slope} × "
        f"{weight}, and the bias {slope} × ({bias} − {mean}) + {beta}.",
    )


@question(minutes=3)
def may_the_norm_be_folded(rng: random.Random, references: ModuleType) -> Question | None:
    template = """
        conv = nn.Conv1d(4, 4, kernel_size=1)
        norm = {norm}

        def f(x):
            x.mul_(2)
            y = conv(x)
            {between}
            r = {normed}
            return {result}

        inputs = [{x}]
    """
    settings = "eps=0.5", "affine=False", "track_running_stats=True"
    harmless = {
        "norm": [f"nn.BatchNorm1d(4, {setting}).eval()" for setting in settings],
        "between": ("x = x.add(1)", "x = F.relu(x, inplace=False)", "x = x * conv.weight.sum()"),
        "normed": ("norm(y).relu()", "norm(y) * 2", "norm(y).tanh()"),
        "result": ("r + x", "r + conv(x)", "r * r.sum()"),
        "x": ("torch.randn(1, 4, 4)", "torch.randn(4, 4, 1)", "torch.randn(4, 4).unsqueeze(0)"),
    }
    training = (
        "nn.BatchNorm1d(4, eps=0.5)",
        "nn.BatchNorm1d(4, track_running_stats=True).train()",
        "nn.BatchNorm1d(4, track_running_stats=False).eval()",
    )
    writes = "x = x.add_(1)", "x = F.relu(x, inplace=True)", "x[0] = conv.weight.sum()"
    unbatched = "torch.randn(4, 4)", "torch.randn(1, 4, 4).squeeze(0)"
    obstacles = [
        Obstacle("The norm uses the batch's own statistics.", "norm", training),
        Obstacle("A line between the two layers is a write.", "between", writes),
        Obstacle(
            "Another op is applied before the norm.", "normed", ("norm(y.relu())", "norm(y.tanh())")
        ),
        Obstacle("The convolution's node has a second user.", "result", ("r + y", "r * y.sum()")),
        Obstacle("The convolution has no batch dimension.", "x", unbatched),
    ]
    text = "Lab 03's pass folds a batch norm into the convolution before it, inside the graph."
    return may_it_fire(rng, references.rewrite_conv_bn, text, template, harmless, obstacles)


@question(minutes=3)
def which_calls_are_stale(rng: random.Random) -> Question | None:
    updates = "conv.weight.mul_(2)", "norm.running_mean.add_(1)", "norm.bias.add_(1)"
    batches = rng.choices(rng.sample(range(2, 9), 3), k=6)
    lines = [f"    fast(torch.randn({n}, 2, {_LENGTH}))" for n in batches]
    lines = numbered(lines, "call")
    for place in sorted(rng.sample(range(1, 6), 2), reverse=True):
        lines.insert(place, f"    {rng.choice(updates)}")
    program = "\n".join(
        [
            "conv, norm = nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2).eval()",
            "fast = torch.compile(lambda x: norm(conv(x)), backend=baking, dynamic=False)",
            "with torch.no_grad():",
            *lines,
        ]
    )
    is_right: list[bool] = []
    compiled_at: list[int] = []

    def baking(gm: GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
        # To keep the layers' tensors as they are now gives the results that a baked fold would.
        kept = {i: t.clone() for i, t in enumerate(examples) if t.shape[-1] != _LENGTH}
        compiled_at.append(len(is_right) + 1)

        def baked(*inputs: Tensor) -> Any:
            results = gm.forward(*(kept.get(i, t) for i, t in enumerate(inputs)))
            is_right.append(torch.equal(results[0], gm.forward(*inputs)[0]))
            return results

        return baked

    run(program, baking=baking)
    stale = [call for call, right in enumerate(is_right, 1) if not right]
    if not stale or stale == list(range(stale[0], len(is_right) + 1)):  # or no cache need be known
        return None
    return Question(
        "The backend `baking` folds the norm into the convolution once for each graph, at compile "
        "time, from the tensors in its `example_inputs`. With `dynamic=False`, every graph is for "
        "exact sizes. Which calls give a result that eager mode would not? List their numbers.",
        program,
        answer=listed(stale),
        why=f"Only calls {listed(compiled_at)} compile, since no guard reads a tensor's contents. "
        "A call is stale if a layer has changed since the graph for its size was compiled.",
    )
