"""Questions on lab 19."""

import random

from course_utils.graphs import op_name
from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import listed

PROGRAM = """\
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.count, self.total = {count}, nn.Buffer(torch.tensor({total}))

    def forward(self, x):
        {steps}
        return {result}

model = Model()
exported = torch.export.export(model, (torch.tensor({example}),)).module()
results = [exported(torch.tensor(x)).item() for x in {inputs}]
"""


@question(minutes=3)
def what_the_export_returns(rng: random.Random) -> Question:
    count, example = rng.randint(1, 4), rng.randint(6, 9)
    condition = rng.choice(("self.count % 2 == 0", "self.count % 2 == 1", "self.count > 3"))
    steps = [
        f"self.count += {rng.choice((1, 3))}",
        f"x = x * 2 if {condition} else x + 1",
        f"self.total.add_({rng.choice(('x', 'x', 'self.count'))})",
    ]
    program = PROGRAM.format(
        count=count,
        total=rng.choice((0, 10)),
        steps="\n        ".join(rng.sample(steps, 3)),
        result=rng.choice(("self.total + x + self.count", "self.total + x * self.count")),
        example=example,
        inputs=tuple(rng.sample(range(1, 6), 3)),
    )
    names = run(program)
    nodes = (node for node in names["exported"].graph.nodes if node.op == "call_function")
    graph = "; ".join(f"{node.name} = {op_name(node)}{node.args}" for node in nodes)
    return Question(
        "Exporting leaves the model's buffer as it was. What are the three `results`, in order?",
        program,
        answer=listed(names["results"]),
        why=f"The Python ran once, from a count of {count}, so its numbers and its branch are "
        f"fixed. Only the buffer changes between calls. The graph is `{graph}`.",
    )
