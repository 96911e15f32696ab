"""Questions on lab 20."""

import random
from types import ModuleType

from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import function, listed


@question(minutes=4)
def how_many_segments(rng: random.Random, references: ModuleType) -> Question:
    first, then, otherwise = rng.sample("abc", 3)
    lines = [f"y = x * {first}", "if y.sum() > 0:", f"    return y + {then}"]
    definition = function("x, a, b, c", [*lines, f"return y - {otherwise}"])
    numbers, calls = ["2", "2", "2"], []
    for _ in range(5):
        x = f"{rng.choice(('', '-'))}torch.ones({rng.choice((4, 4, 4, 4, 5))})"
        calls.append(f"fast({x}, {listed(numbers)})")
        at = rng.randrange(3)
        numbers[at] = rng.choice([each for each in ("2", "2.0", "3") if each != numbers[at]])
    segments: list[object] = []
    fast = references.tiny_compile(run(definition)["f"], lambda gm, _: gm, report=segments.append)
    new: list[int] = []
    for call in calls:
        run(call, fast=fast)
        new.append(len(segments) - sum(new))
    return Question(
        "`fast` is `f` under the tracer of lab 20. That guards a value only in a segment that "
        "looks at it, has no symbolic sizes, and keeps every segment that it has made. How many "
        "new segments does each of the five calls trace? Give five numbers.",
        "\n".join([definition, "", *calls]),
        answer=listed(new),
        why=f"The segment up to the `if` guards the shape of x and `{first}`. One after it guards "
        f"the shape of y, and `{then}` if the sum is positive or `{otherwise}` if not. Each side "
        "of the `if` has its own segments, and 2.0 does not pass a guard for 2.",
    )
