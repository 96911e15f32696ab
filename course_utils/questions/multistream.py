"""Questions on lab 14."""

import random
from itertools import combinations
from types import ModuleType

from course_utils.harness.questions import Question, question
from course_utils.labs.multistream import sketch
from course_utils.questions._programs import listed

CALLS = "abcdefg"


@question(minutes=4)
def find_the_race(rng: random.Random, references: ModuleType) -> Question | None:
    lanes = dict(zip(CALLS, rng.sample([0, 0, 1, 1, 2, 2, rng.randrange(3)], 7), strict=True))
    crossing = [(a, b) for a, b in combinations(CALLS, 2) if lanes[a] != lanes[b]]
    events = dict(zip("PQRS", sorted(rng.sample(crossing, 4)), strict=True))

    def with_needs(pairs: list[tuple[str, str]]) -> str:
        lines = []
        for call in CALLS:
            own = [f"wait {event}" for event, (_, after) in events.items() if after == call]
            own.append(f"{call}({', '.join(sorted(a for a, b in pairs if b == call))})")
            own += [f"record {event}" for event, (before, _) in events.items() if before == call]
            lines += [f"lane {lanes[call]}: {line}" for line in own]
        return "\n".join(lines)

    def races(program: str) -> list[tuple[str, str]]:
        return sorted((a.name, b.name) for a, b in references.missing_waits(*sketch(program)))

    def looks_covered(need: str, call: str) -> bool:
        """Above the call, the need's lane has recorded an event, and its own has waited for one."""
        recorded = any(lanes[a] == lanes[need] and a < call for a, _ in events.values())
        return recorded and any(lanes[b] == lanes[call] and b <= call for _, b in events.values())

    unsafe = races(with_needs(crossing))
    subtle = [pair for pair in crossing if looks_covered(*pair) and pair not in events.values()]
    risky = [pair for pair in subtle if pair in unsafe]
    indirect = [pair for pair in subtle if pair not in unsafe]
    if not risky or len(indirect) < 2:
        return None
    direct = rng.sample(list(events.values()), 2)
    program = with_needs([rng.choice(risky), *direct, *rng.sample(indirect, 2)])
    ((need, call),) = races(program)
    sure = [a for a in CALLS if a < call and (a, call) not in unsafe]
    return Question(
        "Each lane runs its own lines in order, and the lanes run side by side at any speed. "
        "`c(a, b)` is a call that reads the results of `a` and `b`. Exactly one of these reads is "
        "a race. Name the call that reads, and then the call that may not have ended.",
        program,
        answer=f"{call}, {need}",
        why=f"By the order of the lanes and the events, only {listed(sure)} must have ended when "
        f"{call} starts. No chain leads to it from {need}, on lane {lanes[need]}.",
    )
