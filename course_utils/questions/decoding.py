"""Questions on lab 23."""

import random

from course_utils.harness.questions import Question, question, run
from course_utils.labs.decoding import Recording

START = """\
def step(x):
    cache.add_(x * scale)
    return cache + 1

x, cache, scale = torch.tensor({}), torch.tensor(0), {}
recording = Recording(step, x)"""


@question(minutes=3)
def what_a_replay_sees(rng: random.Random) -> Question:
    a, b, c = rng.sample(range(1, 7), 3)
    scale, other = rng.sample((2, 3, 10), 2)
    changes = [
        f"x.fill_({b})",
        f"x = torch.tensor({c})",
        f"scale = {other}",
        rng.choice(
            ("cache.zero_()", "cache = torch.tensor(0)", "cache += 10", "cache = cache + 10")
        ),
    ]
    rng.shuffle(changes)
    keep = f"kept = recording.result{rng.choice(('', '.clone()'))}"
    replay = "recording.replay()"
    lines = [*changes[:2], replay, keep, *changes[2:], replay]
    names = run(start := START.format(a, scale), Recording=Recording)
    recording, cache = names["recording"], names["cache"]
    states = [f"{int(cache)} after recording"]
    for line in lines:
        names = run(line, **names)
        if line == replay:
            states.append(f"{int(cache)} after a replay with x at {int(recording.inputs[0])}")
    return Question(
        "A `Recording` works as in lab 23. Making it runs the function once, and copies no "
        "argument. A replay follows the rules of a CUDA graph. At the end, what are `kept` and "
        "`recording.result`? Give the two numbers in that order.",
        "\n".join([start, *lines]),
        answer=f"{int(names['kept'])}, {int(recording.result)}",
        why=f"A replay knows only the first tensors, and a scale of {scale}. Its cache is "
        f"{', then '.join(states)}. Each replay overwrites the result, which only a clone escapes.",
    )
