"""The reference tracer on Python as people write it, and on programs that are drawn at random."""

import contextlib
import copy
import functools
import io
import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from course_utils.graphs import compare
from course_utils.models import GatedBlock, SmallCNN
from course_utils.tracing.bytecode import Unsupported, code_of
from solutions.tracer import tiny_compile


def compiled(function):
    segments = []
    return tiny_compile(function, lambda gm, _: gm, report=segments.append), segments


def program(body):
    """Made from text, since pytest would rewrite an `assert` in this file."""
    names = {"torch": torch, "F": F, "math": math, "operator": operator, "random": random}
    exec("def f(x, n=3, *, xs=(1, 2)):\n    " + body.replace("\n", "\n    "), names)
    return names["f"]


IN_ONE_GRAPH = [
    "a, (b, c) = x, (n, 2)\nreturn a * b - c",
    "a = b = x + 1\na, b = b * 2, a\nreturn [a, b, None]",
    "return x[1:, ::2] + x[-2:, None, 0].sum() + x[...][0, 0]",
    "y = x.clone()\ny[0] = 1\ny[1:2] += 2\ny[:n] *= 3\nreturn y",
    "return -x if 1 < n <= 3 and not xs is None or n in xs else +x",
    "return x * (n not in xs) + (n or 5) + (0 and n) + ~n + (n << 2) % 5 + n // 2",
    "while n > 0:\n    n -= 1\n    if n == 1:\n        continue\n    x = x.sin()\nreturn x",
    "for i, k in enumerate(reversed(xs)):\n    x = x * k + i\nelse:\n    x = x + 1\nreturn x",
    "for a, b in zip(range(n), xs):\n    if b == 2:\n        break\n    x = x + a\nreturn x",
    "ys = []\nfor i in range(n):\n    ys.append(x * i)\nys += [x]\nys[0] = x\nreturn torch.cat(ys)",
    "return x.view(*x.shape[:-1], -1, 2).sum(dim=-1, keepdim=True)",
    "assert x.dim() == 2, f'rank {x.dim()}'\nassert n\nreturn x.T / math.sqrt(x.size(-1))",
    "best = x.max(1)\na, b = x.chunk(2, dim=1)\nreturn best.values, best[1], a * b, best",
    "return x * ((not not n) + 1) + (not not n < 4) + (not (not xs)) + (not n)",
    "return F.dropout(x) + torch.randn(4) * torch.tensor([1.0, 2, 3, 4])",
    "x += 1\nx.mul_(2)\nreturn x",
    "return x.float() * len(x) if isinstance(x, (int, torch.Tensor)) else None",
    "return 2**x + (1 - x) + abs(x) + torch.einsum('ij,kj->ik', x, x).sum() + x.to(x.dtype)",
]
WITH_BREAKS = [
    "if x.sum() > 0:\n    return x.sin()\nreturn x.cos()",
    "while x.abs().max() > 0.3:\n    x = x / 2\nreturn x",
    "for i in range(n):\n    x = x + i if x.sum() > i else x - 1\nreturn x",
    "ys = []\nzs = ys\nfor k in xs:\n    ys.append(x * (x.sum() * k).item())\nreturn zs",
    "return x[x > 0].sum() + x.nonzero().sum()",
    "y = x + 1\nprint(f'{y.sum():.2f} {n!r:>4} {xs!s}')\nreturn y * 2",
    "return x.add((x > 0).sum().item(), alpha=n)",
    "y = x * 2\ntorch.set_grad_enabled(False)\nreturn y * 3",
    "torch.manual_seed(n)\nreturn x + torch.rand(4)",
    "y = x.clone()\ny.t_()\nreturn y * y.shape[0]",
    "a, b, c = x\nreturn [a, b, c][(x > 9).sum()]",
    "for row in x:\n    n = n + row\nreturn n",
    "return max([x, -x], key=torch.sum) * max(xs, key=operator.neg)",
    "return x + (not not x.sum()), not not x.sum() > 0, not x.sum() < 0",
    "y = x.detach()\nreturn y if y is x else y.data * 2",
]


@pytest.mark.parametrize("body", IN_ONE_GRAPH + WITH_BREAKS)
def test_a_program_behaves_as_in_eager(body):
    function = program(body)
    tiny, segments = compiled(function)
    for seed in range(4):
        torch.manual_seed(seed)
        with contextlib.redirect_stdout(io.StringIO()):
            x = torch.randn(3, 4, requires_grad="x += 1" not in body)
            assert compare(function, tiny, [x]) is None
    if body in IN_ONE_GRAPH:
        assert [(s.reason, s.graph is not None) for s in segments] == [("", True)]
    else:
        assert segments[0].reason


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("assert n == 0, 'not zero'", AssertionError),
        ("assert n == 0, str(n) if n else repr(xs)", AssertionError),
        ("assert n == 0, max(1, 2) if not n else f'{n}'", AssertionError),
        ("assert n == 0, str() or dict()", AssertionError),
        ("assert n, 'fine'\nraise ValueError()", ValueError),
        ("raise ValueError(n)", ValueError),
        ("if not n:\n    y = 1\nreturn y", UnboundLocalError),
        ("n / 0", ZeroDivisionError),
        ("x @ x", RuntimeError),
        ("x.nothing", AttributeError),
        ("missing", NameError),
        ("a, b, c = xs", ValueError),
        ("f(x, 1, 2)", TypeError),
    ],
)
def test_an_error_comes_after_the_effects_before_it(body, error):
    tiny, _ = compiled(function := program(f"x.add_(1)\n{body}"))
    with pytest.raises(error) as in_eager:
        function(torch.zeros(3, 4))
    x = torch.zeros(3, 4)
    for calls in (1, 2):
        with pytest.raises(error) as raised:
            tiny(x)
        assert raised.value.args == in_eager.value.args or error is not AssertionError
        assert x[0, 0] == calls


@pytest.mark.parametrize(
    ("body", "why"),
    [
        ("with torch.no_grad():\n    return x + 1", "`with`"),
        ("return [x + k for k in range(2)]", "comprehension"),
        ("return {'y': x + 1}", "BUILD_MAP"),
        ("return locals()['x'] + 1", "locals"),
    ],
)
def test_what_is_unsupported_runs_eagerly_and_says_why(body, why):
    function = program(body)
    with pytest.raises(Unsupported, match=why):
        code_of(function)
    tiny, segments = compiled(function)
    assert compare(function, tiny, [torch.ones(2)]) is None
    assert len(segments) == 1 and why in segments[0].reason and segments[0].graph is None


def test_the_callers_list_is_changed_and_its_growth_compiles_nothing():
    def note(x, losses):
        losses.append(x.sum())
        return losses

    (tiny, segments), losses = compiled(note), []
    assert all(tiny(torch.ones(2), losses) is losses for _ in range(12))
    assert len(losses) == 12 and len(segments) == 2


def test_a_list_that_grows_while_it_is_walked():
    def walk(items):
        for item in items:
            if len(items) < 4:
                items.append(item + 1)

    items = [torch.zeros(())]
    compiled(walk)[0](items)
    assert items == [0, 1, 2, 3]


def test_a_wrapper_is_bound_by_its_own_parameters():
    @functools.wraps(lambda a, b=5: None)
    def wrapper(x, y=2):
        return x * y

    assert compiled(wrapper)[0](torch.ones(())) == 2


def test_a_recursion_without_end_is_an_error():
    with pytest.raises(RecursionError):
        compiled(program("return f(x)"))[0](1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (SmallCNN, (3, 8, 8)),
        (GatedBlock, (64,)),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU(), nn.Dropout()), (4,)),
    ],
)
def test_a_model_is_one_graph_for_each_mode_and_size(make, shape, dtype):
    model, segments = make().to(dtype), []
    tiny = tiny_compile(operator.call, lambda gm, _: gm)
    traced = tiny_compile(lambda m, x: m(x), lambda gm, _: gm, report=segments.append)
    for is_training, batch in [(True, 2), (True, 3), (False, 2), (True, 2)]:
        inputs = [model.train(is_training), torch.randn(batch, *shape, dtype=dtype)]
        assert compare(tiny, traced, inputs) is None
    assert 2 <= len(segments) <= 3 and not any(segment.reason for segment in segments)


def test_a_hook_that_is_added_later_runs():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    tiny, _ = compiled(layer)
    before = tiny(x)
    for register in (layer.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(lambda *args: args[-1] + 1):
            assert torch.equal(tiny(x), before + 1)


def random_block(rng, depth):
    number = rng.choice(["n", "2", "len(ys)", "xs[0]", "x.shape[0]", "0.5"])
    test = rng.choice(["x.sum() > 0", "n > 1", "ys", "n and x[0, 0] < 1", "not xs[1] or n is None"])
    plain = [
        f"x = x.sin() * {number}",
        f"x += {number}",
        "y, x = x, y",
        f"ys.append(y - {number})",
        "n = n - 1",
        "y = y + (x > 0).sum().item()",
        "y = F.dropout(x) if ys else y",
        "xs[1] = n",
    ]
    if depth == 0 or rng.random() < 0.4:
        return [rng.choice(plain)]
    inner = [f"    {line}" for _ in range(2) for line in random_block(rng, depth - 1)]
    if rng.random() < 0.5:
        return [f"if {test}:", *inner, "else:", f"    {rng.choice([*plain, 'return y, ys'])}"]
    leave = rng.choice(["break", "continue", "return x, xs"])
    items = rng.choice(["range(2)", "xs", "enumerate(xs)", "(x, y)"])
    return [f"for _ in {items}:", f"    if {test}:", f"        {leave}", *inner]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_program_behaves_as_in_eager(seed):
    rng = random.Random(seed)
    lines = [line for _ in range(3) for line in random_block(rng, depth=2)]
    function = program("\n".join(["y, ys = x * 2, []", *lines, "return x, y, ys, n, xs"]))
    tiny, _ = compiled(function)
    torch.manual_seed(seed)
    for _ in range(5):
        inputs = [torch.randn(2, 2), rng.choice([0, 2, 2.0]), [rng.choice([1, 3]), 0]]
        runs = [lambda x, n, xs, f=f: (f(x, n, xs=xs), xs) for f in (function, tiny)]
        assert compare(*runs, copy.deepcopy(inputs)) is None
