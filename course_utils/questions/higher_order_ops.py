"""Questions on lab 09."""

import random

import torch

from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import AS_A_LIST, function, listed


@question(minutes=4)
def where_is_the_swap_wrong(rng: random.Random) -> Question | None:
    """A weight meets the sharded rows directly, through a table, only as a value, or never."""
    rows, a, b, c, d = rng.sample("abcde", 5)

    def maybe_detached(name: str) -> str:
        return name + rng.choice(("", ".detach()"))

    table, other = rng.sample("pq", 2)
    lines = [
        *sorted([f"{table} = {a}.sin() * {maybe_detached(b)}", f"{other} = {c} @ {b}.tanh()"]),
        f"h = {rng.choice(('x', rows))} @ {maybe_detached(table)}",
        f"y = (h * {rows} + x).tanh() @ {maybe_detached(rng.choice((d, other)))}",
        f"z = {other} + {rng.choice((d, f'{d} * {table}'))}",
        "return y, z",
    ]
    program = function("x, a, b, c, d, e", lines)
    whole = {name: torch.rand(4, 4, dtype=torch.float64) for name in "xabcde"}

    def gradients(operands: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        leaves = [tensor.clone().requires_grad_() for tensor in operands.values()]
        y, z = run(program)["f"](*leaves)
        found = torch.autograd.grad(y.sum() + z.sum(), leaves, materialize_grads=True)
        return dict(zip(operands, found, strict=True))

    def on_rank_0(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: t[:2] if name in ("x", rows) else t for name, t in tensors.items()}

    claimed, true = gradients(on_rank_0(whole)), on_rank_0(gradients(whole))
    wrong = [name for name in whole if not torch.allclose(claimed[name], true[name], 1e-10, 0)]
    if not wrong:
        return None
    return Question(
        f"Two ranks each run `f` on their own pieces. `x`, `{rows}` and the result `y` are "
        "`Shard(0)`. The other operands and the result `z` are `Replicate()`. All are matrices of "
        "random numbers, all operands require a gradient, and every tangent is all ones. Each rank "
        "runs backward alone, and we give each gradient the placement of its operand. For which "
        f"operands is that wrong? {AS_A_LIST}",
        program,
        answer=listed(wrong),
        why=f"Of the replicated operands, the gradient of `y` reaches {listed(wrong)}, and a rank "
        "has only its own rows' part of that sum. What comes from `z` is whole on each rank, and "
        f"each row of the gradients of x and {rows} needs only that row.",
    )
