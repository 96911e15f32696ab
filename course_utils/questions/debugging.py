"""Questions on lab 17."""

import random

import torch

from course_utils.graphs import Tracker
from course_utils.harness.questions import Question, question, run
from course_utils.labs.debugging import logged
from course_utils.questions._programs import AS_A_LIST, listed

BLOCKS = "abcdefg"
CLASS = """\
torch._dynamo.config.recompile_limit = 2

class Block(nn.Module):
    def __init__(self, p, q, r):
        super().__init__()
        self.p, self.q, self.r = {}

    def forward(self, x):
        return x * self.{} + self.{}
"""


@question(minutes=3)
def which_blocks_run_eagerly(rng: random.Random) -> Question | None:
    number, tensor, _ = rng.sample("pqr", 3)
    stored = listed(f"torch.tensor({name})" if name == tensor else name for name in "pqr")
    columns = {name: [rng.randint(2, 5) for _ in BLOCKS] for name in "pqr"}
    if any(len(set(column)) < 3 for column in columns.values()):
        return None
    lines = [CLASS.format(stored, *rng.sample([number, tensor], 2))]
    for name, *row in zip(BLOCKS, *columns.values(), strict=True):
        lines.append(f"{name} = torch.compile(Block({listed(row)}), backend=backend)")
    program, eager = "\n".join(lines), []
    blocks = run(program, backend=(tracker := Tracker()))
    with logged():
        for name in BLOCKS:
            before = len(tracker.served)
            blocks[name](torch.ones(3))
            eager += [name] * (len(tracker.served) == before)
    compiled = [value for n, value in zip(BLOCKS, columns[number], strict=True) if n not in eager]
    return Question(
        "Each block is called once, from `a` to `g`, on the same tensor. Graphs that were made "
        "before the recompile limit was reached stay in use. Dynamo guards only what `forward` "
        "reads, and `backend` returns each graph as it is. "
        f"Which blocks run eagerly, with no graph? {AS_A_LIST}",
        program,
        answer=listed(eager),
        why=f"The blocks share one `forward`, and so one cache. Only the value of `self.{number}` "
        f"is guarded, since `self.{tensor}` is a tensor and the third is never read. The two "
        f"graphs are for the values {' and '.join(map(str, dict.fromkeys(compiled)))}.",
    )
