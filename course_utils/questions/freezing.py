"""Questions on lab 11."""

import random

import torch

from course_utils.graphs import calls, op_name
from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import AS_A_LIST, assignments, listed
from course_utils.serving.lowering import lower

MODEL = """\
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(4, 4))
        self.u = nn.Buffer(torch.randn(4, 4))
        self.v = nn.Buffer(torch.randn(4, 4))

    def forward(self, x):"""


@question(minutes=3)
def what_freezing_folds(rng: random.Random) -> Question:
    """Each line has an op of its own, by which it can be found in the frozen graph."""
    firsts = rng.sample(["self.w", "self.u", "self.v"], 3)
    ops = dict(zip("abcd", rng.sample(["sin", "cos", "exp", "tanh"], 4), strict=True))
    values = {name: f"{first}.{ops[name]}()" for name, first in zip("abc", firsts, strict=True)}
    one, two, three = rng.sample("abc", 3)
    values["d"] = f"{rng.choice((one, one, 'x'))}.{ops['d']}()"
    values["e"] = f"{two} - {rng.choice(('d', 'd', three, 'self.w', 'x'))}"
    values["f"] = f"{rng.choice(('d', 'e', three))} / {rng.choice((one, 'self.w', 'self.u'))}"
    ops |= {"e": "sub", "f": "div"}
    written, read = rng.sample(["self.u", "self.v"], 2)
    effect = rng.choice((f"{written}.add_(x)", f"{written}.add_(1)", f"x.add_({read})"))
    lines = [*assignments(values), effect, "return x * a * b * c * d * e * f"]
    program = "\n        ".join([MODEL, *lines])
    gm, inputs = lower(run(program)["Model"](), torch.ones(4, 4), frozen=True)
    left = set(map(op_name, calls(gm)))
    folded = [name for name in values if ops[name] not in left]
    kept = "`x` is the only input" if len(inputs) == 1 else f"`x` and `{written}` are the inputs"
    return Question(
        "This model is compiled for inference, with Inductor's freezing. Which of the values `a` "
        f"to `f` are computed while compiling, and not in each call? {AS_A_LIST}",
        program,
        answer=listed(folded),
        why=f"A buffer is frozen like a parameter, unless the graph writes to it. So {kept} of the "
        f"frozen graph, and {listed(folded)} depend on no input.",
    )
