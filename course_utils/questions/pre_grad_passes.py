"""Questions on lab 07."""

import random
from types import ModuleType

import torch
from torch.fx import symbolic_trace

from course_utils.harness.questions import Question, question, run
from course_utils.labs.pre_grad_passes import Step
from course_utils.questions._programs import Obstacle, listed, may_it_fire, quoted


@question(minutes=3)
def may_the_cat_sink(rng: random.Random, references: ModuleType) -> Question | None:
    template = """
        def f(x, y):
            pieces = {pieces}
            {cat}
            x.add_(1)
            v = {view}
            r = {op}
            return {result}

        inputs = [torch.randn(4, 4), torch.randn(4, 4)]
    """
    switch, cat = "torch.set_grad_enabled(False)", "c = torch.cat(pieces)"
    harmless = {
        "pieces": ("[x.half(), y.half()]", "[x.double(), y.double()]", "[x, y.half().float()]"),
        "cat": (f"{switch}; {cat}",),
        "view": ("c.view(-1)", "c.reshape(4, 8)", "c.flatten().unsqueeze(1)"),
        "op": ("v.tanh()", "torch.sigmoid(v)", "F.relu(v, inplace=False)"),
        "result": ("r, pieces[0]", "r, r.sum()", "r * y.sum()"),
    }
    mixed = "[x.half(), y.float()]", "[x, y.double()]", "[x.half(), y.float().double()]"
    obstacles = [
        Obstacle("The op is not a pointwise one.", "op", ("v.softmax(0)", "torch.cumsum(v, 0)")),
        Obstacle("A write rules the rewrite out.", "op", ("v.tanh_()", "F.relu(v, inplace=True)")),
        Obstacle("The dtypes are not all the same.", "pieces", mixed),
        Obstacle("A switch of mode is in the way.", "cat", (f"{cat}; {switch}",)),
        Obstacle(
            "A node has one user too many.", "result", ("r, c[0]", "r, v.sum()", "r * c.sum()")
        ),
    ]
    text = "Lab 07's pass sinks a `cat`: it applies the op that follows to each piece instead."
    return may_it_fire(
        rng, references.sink_cat_after_pointwise, text, template, harmless, obstacles
    )


def _a_reordering(rng: random.Random, rank: int) -> str:
    """A swap or a near miss. A dimension may be counted from either end."""
    order = list(range(rank))
    pair = rng.sample(order[-2:] if rng.random() < 0.4 else order, 2)
    order[pair[0]], order[pair[1]] = pair[1], pair[0]
    if rng.random() < 0.2:
        order[:2] = order[1], order[0]
    call, dims = rng.choice((("transpose", pair), ("permute", order)))
    spelt = f"{call}({listed(rng.choice((dim, dim - rank)) for dim in dims)})"
    return rng.choice((spelt, spelt, spelt, spelt, "T"))


@question(minutes=3)
def which_are_swaps(rng: random.Random) -> Question | None:
    ranks = {"x": 2, "y": 3, "z": 4}
    sources = dict(zip("abcde", rng.sample("xyyzz", 5), strict=True))
    lines = [f"{name} = torch.randn({listed([3] * rank)})" for name, rank in ranks.items()]
    lines += [f"{name} = {of}.{_a_reordering(rng, ranks[of])}" for name, of in sources.items()]
    program = "\n".join(lines)
    names = run(program)
    swaps = [name for name, of in sources.items() if torch.equal(names[name], names[of].mT)]
    if not 1 <= len(swaps) <= 4 or len({line.partition("=")[2] for line in lines}) < len(lines):
        return None
    orders = [
        f"`{name}` {tuple(map(names[of].stride().index, names[name].stride()))}"
        for name, of in sources.items()
    ]
    return Question(
        "Lab 07 fuses a matrix product with a swap: an op that transposes each matrix in a batch "
        "of them, as `mT` does, and moves nothing else. Which of `a` to `e` are swaps of the "
        "tensor that they are made from? List their names.",
        program,
        answer=listed(swaps),
        why=f"Only the last two dimensions may change places. The orders are {listed(orders)}.",
    )


@question(minutes=4)
def which_steps_run(rng: random.Random, references: ModuleType) -> Question | None:
    gates = 'setting="fuse"', 'setting="freeze"', 'device="cpu"', 'device="cuda"'
    gates_of = [*rng.sample([*gates, "inference_only=True"], 3), "", ""]
    rng.shuffle(gates_of)
    # A step waits only for those before it in this order, so there is no cycle.
    possible, lines = rng.sample("ABCDE", 5), []
    for name, gate in zip("ABCDE", gates_of, strict=True):
        earlier = possible[: possible.index(name)]
        after = f'after=("{rng.choice(earlier)}",)' if earlier and rng.random() < 0.8 else ""
        fields = filter(None, (f'"{name}"', "a_pass", after, gate))
        lines.append(f"    Step({listed(fields)}),")
    fuse, freeze, grad_mode = (rng.choice((True, False)) for _ in range(3))
    settings = f'settings = {{"fuse": {fuse}, "freeze": {freeze}}}'
    program = "\n".join(["steps = [", *lines, "]", settings])
    names = run(program, Step=Step, a_pass=lambda gm: 0)
    gm, inputs = symbolic_trace(lambda x: x + 1), [torch.ones(1)]
    with torch.set_grad_enabled(grad_mode):
        ran = list(references.run_steps(gm, inputs, names["steps"], names["settings"]))
    ungated = [Step(step.name, step.run, step.after) for step in names["steps"]]
    order = list(references.run_steps(gm, inputs, ungated, {}))
    if ran == sorted(ran) or len(ran) not in (3, 4):
        return None
    return Question(
        "Lab 07's driver first orders all the steps, by taking again and again the earliest in "
        "the list whose `after` have all been taken. Then it runs each step whose own "
        "conditions hold. "
        f"The inputs are on the CPU, grad mode is {'on' if grad_mode else 'off'}, and the graph "
        "switches no mode. Which steps run? List them in the order in which they do.",
        program,
        answer=listed(ran),
        why=f"The order of all is {listed(order)}. A condition then leaves out "
        f"{quoted(name for name in order if name not in ran)}.",
    )
