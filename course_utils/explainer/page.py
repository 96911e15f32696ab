"""`explain`, and the page that it gives."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import escape

from course_utils.errors import CourseError
from course_utils.explainer.advice import advice_for, share_of
from course_utils.explainer.facts import Facts, Op, Site, kernels_of
from course_utils.explainer.memory import memory_use
from course_utils.explainer.observing import Inputs, observe
from course_utils.explainer.sources import functions_with
from course_utils.files import write_atomically

MAX_STAGES = 6  # the others show as one

# A page in a frame takes its colours from the frame, and JupyterLab marks its theme on the body.
_FRAME = (
    '<style>[data-jp-theme-light="false"] iframe.explanation {{ color-scheme: dark }}'
    '[data-jp-theme-light="true"] iframe.explanation {{ color-scheme: light }}</style>'
    '<iframe class="explanation" title="What the compiler did" sandbox="allow-scripts" '
    'style="width: 100%; height: 46em; border: 1px solid #8886; resize: vertical" srcdoc="{}">'
    "</iframe>"
)


def explain(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    backend: Any = "inductor",
    more_inputs: Iterable[Any] = (),
    **keywords: Any,
) -> "Explanation":
    """Compile `model(*inputs, **keywords)` for inference, time it, and say what the compiler did.

    `backend` is one for `torch.compile`, such as `my_compiler.backend`. Each of `more_inputs` is
    another tuple of inputs, or a single one, and shows whether the model compiles again. It runs
    on copies of a module and of the inputs. It empties Dynamo's cache, as any reset does.
    """
    if not callable(model):
        raise CourseError(
            f"explain takes a module or a function first, not {type(model).__name__}."
        )
    if not isinstance(backend, str) and not callable(backend):
        raise CourseError("The backend must be a name or a function, such as my_compiler.backend.")
    if isinstance(backend, type):
        raise CourseError(f"The backend must be an instance: {backend.__name__}().")
    if isinstance(more_inputs, torch.Tensor):
        raise CourseError("more_inputs must be a list, with an entry for each further call.")
    others = (each if isinstance(each, tuple) else (each,) for each in more_inputs)
    sets: list[Inputs] = [(each, keywords) for each in (inputs, *others)]
    return Explanation(observe(model, sets, backend))


class Explanation:
    """A notebook shows it as a page. Printed, it is that page's opening."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.kernels = facts, kernels_of(facts)
        # Our kernels can be quicker than the library's product, which then is no roof.
        facts.peak = max([facts.peak, *(k.speed for k in self.kernels if k.launch.is_a_product)])
        self.advice = advice_for(facts, self.kernels)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML file, which needs no network."""
        write_atomically(Path(path), self.html)

    @property
    def headline(self) -> str:
        eager, compiled = self.facts.eager, self.facts.compiled
        cost = sum(self.facts.stages.values())
        times = f"A call takes {_seconds(compiled)}, which is {compiled / eager:.2f} of eager's"
        calls = math.ceil(cost / (eager - compiled)) if compiled < eager else 0
        worth = f"pays for itself in {calls:,} calls" if calls else "never pays for itself"
        return f"{times} {_seconds(eager)}. Compiling took {_seconds(cost)}, and {worth}."

    @cached_property
    def html(self) -> str:
        loader = PackageLoader(__package__, "templates")
        jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
        jinja.trim_blocks = jinja.lstrip_blocks = True
        jinja.filters |= {"seconds": _seconds, "bytes": _bytes, "count": _count, "log": math.log10}
        jinja.filters |= {"percent": _percent, "by_name": _by_name}
        return jinja.get_template("page.html").render(page=self, facts=self.facts, **self._parts())

    def _parts(self) -> dict[str, Any]:
        facts = self.facts
        setbacks = [*facts.breaks, *facts.recompilations, *facts.given_up]
        ops = [*facts.captured, *(op for kernel in self.kernels for op in kernel.launch.ops)]
        sites = [*(site for op in ops for site in op.stack), *(each.site for each in setbacks)]
        ids = {place: f"line{n}" for n, place in enumerate(dict.fromkeys(s[:2] for s in sites))}
        shares: dict[str, float] = defaultdict(float)
        for kernel in self.kernels:
            for line in {ids[site[:2]] for op in kernel.launch.ops for site in op.stack}:
                shares[line] += share_of(facts, [kernel])
        captured: dict[str, Counter[Op]] = defaultdict(Counter)
        for op, count in facts.captured.items():
            for line in {ids[site[:2]] for site in op.stack}:
                captured[line][op] += count

        def id_of(site: Site | None) -> str:
            return ids.get(site[:2], "") if site else ""

        def lines_of(ops: Sequence[Op]) -> str:
            return " ".join(dict.fromkeys(id_of(site) for op in ops for site in op.stack))

        stages = sorted(facts.stages.items(), key=lambda stage: -stage[1])
        if others := sum(seconds for _, seconds in stages[MAX_STAGES:]):
            stages[MAX_STAGES:] = [(f"{len(stages) - MAX_STAGES} other stages", others)]
        return {
            "functions": functions_with(
                sites, {op.site for op in ops} | {s.site for s in setbacks}
            ),
            "id_of": id_of,
            "lines_of": lines_of,
            "share_of": lambda kernel: share_of(facts, [kernel]),
            "shares": shares,
            "captured": captured,
            "stages": stages,
            "use": memory_use(facts),
            "threads": torch.get_num_threads(),
        }

    def __repr__(self) -> str:
        lines = [f"{self.facts.title} with {self.facts.backend}. {self.headline}"]
        for number, (_, what, why, site) in enumerate(self.advice, 1):
            lines.append(f"{number}. {what}{f' ({site})' if site else ''}. {why}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return _FRAME.format(escape(self.html))


def _by_name(ops: Counter[Op] | Sequence[Op]) -> list[tuple[str, list[Op]]]:
    named: dict[str, list[Op]] = defaultdict(list)
    for op in Counter(ops).elements():
        named[op.name].append(op)
    return list(named.items())


def _scaled(number: float, units: Sequence[str]) -> str:
    power = min(int(math.log10(max(float(f"{number:.3g}"), 1))) // 3, len(units) - 1)
    return f"{float(f'{number / 1000**power:.3g}'):g}{units[power]}"


def _seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, (" µs", " ms", " s"))


def _bytes(number: float) -> str:
    return _scaled(number, (" B", " kB", " MB", " GB"))


def _count(number: float) -> str:
    return _scaled(number, ("", " k", " M", " G", " T"))


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"
