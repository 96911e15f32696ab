"""Questions on lab 16."""

import random

import torch

from course_utils.harness.questions import Question, question, run
from course_utils.questions._programs import AS_A_LIST, function, listed

VIEWS, COPIES = ["{}.t()", "{}[:]"], ["{}.clone()", "{} * 2", "-{}"]


@question(minutes=4)
def which_writes_are_seen(rng: random.Random) -> Question | None:
    lines = []
    for source, name in zip("xabc", "abcd", strict=True):
        lines.append(f"{name} = {rng.choice(VIEWS + COPIES).format(source)}")
        other = rng.choice([*VIEWS, "{}[0]", "{}[0]", "{}.sum(0)", "{}.clone()"]).format(name)
        steps = [f"{name}2 = {other}", f"{name}3 = {name}2 * 3"]
        steps.insert(rng.choice((0, 1, 1, 2)), f"{name} += y")
        lines += steps
    program = function("x, y", [*lines, "return a3, b3, c3, d3, d"])

    def outcome(text: str) -> dict[str, torch.Tensor]:
        x, y = torch.arange(1, 19).view(2, 3, 3).unbind()
        return dict(
            zip(["a3", "b3", "c3", "d3", "d", "x"], [*run(text)["f"](x, y), x], strict=True)
        )

    expected, seen = outcome(program), {}
    for name in "abcd":
        found = outcome(program.replace(f"{name} += y", f"{name} = {name} + y"))
        if changed := [each for each in found if not torch.equal(found[each], expected[each])]:
            seen[name] = changed
    if not seen:
        return None
    return Question(
        "`x` and `y` are separate 3 by 3 matrices of positive numbers. A pass would turn "
        "`a += y` into `a = a + y`, and likewise for `b`, `c` and `d`. For which of the four would "
        f"that one change, made alone, alter a result or the caller's `x`? {AS_A_LIST}",
        program,
        answer=listed(seen),
        why="A write is seen through an input, or through an older view that is read after it. "
        + " ".join(f"Changing {name} alters {listed(each)}." for name, each in seen.items()),
    )
