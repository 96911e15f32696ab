"""The things most worth doing, each with the share of a call that it concerns."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from course_utils.explainer.facts import Facts, Kernel, Site

SUSPECT_DIFFERENCE = 0.05  # of the largest value. Even bfloat16 seldom gets there by rounding


class Advice(NamedTuple):
    gain: float  # a guess at the share of a call that it saves. It only sets the order
    what: str
    why: str
    site: Site | None = None


def advice_for(facts: Facts, kernels: list[Kernel]) -> list[Advice]:
    found = [*_on_capture(facts, kernels), *_on_products(facts, kernels), *_on_each(facts, kernels)]
    best: dict[str, Advice] = {}
    for advice in sorted(found, key=lambda advice: -advice.gain):
        best.setdefault(advice.what, advice)
    return list(best.values())[:3]


def share_of(facts: Facts, kernels: list[Kernel]) -> float:
    """Of a call. Launches that are timed one by one may add up to a little more than one."""
    whole = max(facts.compiled, sum(seconds for _, seconds in facts.timeline))
    return sum(kernel.seconds for kernel in kernels) / whole


def _on_capture(facts: Facts, kernels: list[Kernel]) -> Iterator[Advice]:
    if facts.difference is not None and facts.difference > SUSPECT_DIFFERENCE:
        why = f"They are apart by {facts.difference:.0%} of the largest value. Unless the model"
        why += " draws random numbers, measure both against float64, as lab 24 does."
        yield Advice(5, "Find out why the results differ from eager's", why)
    for site, reason, _ in facts.given_up[:1]:
        why = (
            f"Dynamo reached its limit of recompilations, and now runs it eagerly. Last: {reason}."
        )
        yield Advice(4, f"Avoid recompiling {site.function}", why, site)
    for site, reason, inputs in [] if facts.given_up else facts.recompilations[:1]:
        why = f"That happened {_times(len(facts.recompilations))}. The first reason: {reason}. "
        why += "Mark a size that varies with mark_dynamic, and keep a number that does in a tensor."
        yield Advice(
            3 if inputs == 1 else 0.15 * len(facts.recompilations),
            f"Avoid recompiling {site.function}",
            why,
            site,
        )
    for notice in facts.notices:
        yield Advice(0.5, "See to what was not compiled", notice)
    outside = 1 - share_of(facts, kernels) if kernels else 1
    for site, reason, _ in facts.breaks[:1]:
        breaks = f"the {len(facts.breaks)} graph breaks" if facts.breaks[1:] else "the graph break"
        why = f"{reason} Nothing fuses across a break, and the Python around it runs in every call."
        yield Advice(0.3 + outside / 2, f"Remove {breaks}", why, site)
    if kernels and not facts.breaks:
        why = f"{outside:.0%} of it goes in guards, wrappers and allocation, whatever its size."
        yield Advice(outside / 2, "Give each call more to do", f"{why} Batch requests together.")
    if not facts.graphs and not facts.breaks:
        why = "Dynamo met no operation on a tensor, or was told to skip this code."
        yield Advice(2, "Find out why nothing was captured", why)
    if not kernels and facts.graphs and not facts.notices:
        why = "This one reports no kernels. CompilerBackend, my_compiler.backend and 'inductor' do."
        yield Advice(0.2, "Try a backend that generates code", why)


def _on_products(facts: Facts, kernels: list[Kernel]) -> Iterator[Advice]:
    products = [kernel for kernel in kernels if kernel.launch.is_a_product]
    if products and facts.could_freeze:
        switch = "torch._inductor.config.freezing = True"
        how = switch if facts.backend == "inductor" else "freezing=True"
        why = f"Products take {share_of(facts, products):.0%} of a call, and their weights are not"
        why += f" packed beforehand. If those do not change, compile with {how}."
        yield Advice(share_of(facts, products) / 4, "Freeze the weights", why)
    if reading := [kernel for kernel in products if kernel.is_bound_by_memory(facts)]:
        why = f"{share_of(facts, reading):.0%} of a call goes in products that wait for memory."
        why += (
            " Narrower weights (bfloat16, int8) or more rows in a call make each byte go further."
        )
        yield Advice(
            share_of(facts, reading) / 2, "Read fewer bytes for each row", why, reading[0].site
        )
    if busy := [kernel for kernel in products if not kernel.is_bound_by_memory(facts)]:
        roof = sum(k.share_of_the_roof(facts) * k.seconds for k in busy) / sum(
            k.seconds for k in busy
        )
        why = (
            f"{share_of(facts, busy):.0%} of a call goes in products that are bound by arithmetic,"
        )
        why += f" at {roof:.0%} of the roof. That takes fewer rows, a smaller model or more cores."
        yield Advice(share_of(facts, busy) * roof / 5, "Do less arithmetic", why, busy[0].site)


def _on_each(facts: Facts, kernels: list[Kernel]) -> Iterator[Advice]:
    left: dict[str, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        launch, share = kernel.launch, share_of(facts, [kernel])
        if launch.why_left and not launch.is_a_product:
            left[launch.name].append(kernel)
            continue
        roof, takes = min(kernel.share_of_the_roof(facts), 1), f"{launch.name} takes {share:.0%}"
        if not launch.operations:
            why = f"{takes} of a call, and only moves data: to another layout, dtype or padding."
            yield Advice(share / 2, "Spare a copy", why, kernel.site)
        elif launch.is_a_product and not kernel.is_bound_by_memory(facts):
            why = (
                f"{takes} of a call, at {roof:.0%} of the roof. Short sums and few rows or columns"
            )
            why += " leave a tile idle, so merge small products where you can."
            yield Advice(share * (1 - roof) / 3, "Make a product larger", why, kernel.site)
        elif not launch.is_a_product:
            why = f"{takes} of a call, at {roof:.0%} of the roof. Its code shows whether it reads"
            why += " across rows, or spends its time in a costly function."
            yield Advice(share * (1 - roof) / 2, "Simplify a slow loop", why, kernel.site)
    for name, own in left.items():
        why = (
            f"It takes {share_of(facts, own):.0%} of a call, and nothing fuses with it. It is left"
        )
        why += f" to ATen, as {own[0].launch.why_left}."
        yield Advice(share_of(facts, own), f"Replace {name}, or move it out", why, own[0].site)


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count} times"
