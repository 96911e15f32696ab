"""Which kinds of question a paper has, and which question of each kind a student gets."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import cycle, islice, zip_longest
from typing import NamedTuple

from course_utils.errors import CourseError
from course_utils.harness.labs import Lab
from course_utils.harness.questions import Kind, Question
from course_utils.requirements import shortfall
from course_utils.tutor.asking import kinds_of, questions_of

POOL = 40  # questions of a kind. Each costs a run of torch, so a large class shares them
MIN_POOL = 12
MAX_REPEATS = 3  # of a kind in one paper


class Slot(NamedTuple):
    """A place that all papers have."""

    lab: Lab
    kind: Kind


def slots_for(labs: Sequence[Lab], minutes: int, secret: str) -> list[Slot]:
    """The labs take turns, and so do the kinds of each, until the time is filled."""
    rng, queues = random.Random(secret), []
    for lab in labs:
        if not (kinds := kinds_of(lab.module)):
            raise CourseError(f"{lab.name} has no questions. Put some in labs/questions/.")
        if missing := shortfall(
            f"A question on {lab.name}", [n for k in kinds for n in k.requires]
        ):
            raise CourseError(missing)
        queue = cycle(Slot(lab, kind) for kind in rng.sample(kinds, len(kinds)))
        queues.append(list(islice(queue, MAX_REPEATS * len(kinds))))
    if minutes < (least := sum(queue[0].kind.minutes for queue in queues)):
        raise CourseError(f"A question on each of these labs takes {least} minutes. Allow as many.")
    slots: list[Slot] = []
    for slot in (slot for turn in zip_longest(*queues) for slot in turn if slot):
        if sum(each.kind.minutes for each in (*slots, slot)) <= minutes:
            slots.append(slot)
    return sorted(slots, key=lambda slot: slot.lab.name)


def deal(
    slots: Sequence[Slot], papers: int, secret: str, tell: Callable[[Slot], object]
) -> list[list[Question]]:
    """For each paper, a question in each slot."""
    dealt: dict[Kind, list[list[Question]]] = {}
    for slot in slots:
        if slot.kind not in dealt:
            tell(slot)
            each = sum(other.kind is slot.kind for other in slots)
            rng = random.Random(f"{secret} {slot.lab.name} {slot.kind.name}")
            wanted = min(max(2 * papers * each, MIN_POOL), POOL)
            pool = list(islice(questions_of(slot.lab, slot.kind, rng), wanted))
            if len({question.key for question in pool}) < 2 or len(pool) < each:
                raise CourseError(f"{slot.kind.name!r} of {slot.lab.name} hardly ever varies.")
            dealt[slot.kind] = hands_from(pool, papers, each, rng)
    return [[dealt[slot.kind][paper].pop() for slot in slots] for paper in range(papers)]


def hands_from(
    pool: Sequence[Question], papers: int, each: int, rng: random.Random
) -> list[list[Question]]:
    """The answer is drawn first, so that all are equally likely however the pool has them.

    It differs from that in the same place of the paper before, and if there are enough answers,
    of the one before that.
    """
    by_key: dict[str, list[Question]] = defaultdict(list)
    for question in pool:
        by_key[question.key].append(question)
    uses, hands = Counter[Question](), list[list[Question]]()
    for _ in range(papers):
        hand, neighbours = list[Question](), hands[-2 if len(by_key) > 3 else -1 :]
        for place in range(each):
            fresh = [key for key, own in by_key.items() if set(own) - set(hand)]
            taken = {other[place].key for other in neighbours}
            key = rng.choice([key for key in fresh if key not in taken] or fresh)
            hand.append(min((q for q in by_key[key] if q not in hand), key=uses.__getitem__))
            uses[hand[-1]] += 1
        hands.append(hand)
    return hands
