"""An exercise's outcomes as text for a terminal and as HTML for a notebook."""

import ast
import inspect
import math
import re
import textwrap
from dataclasses import dataclass

from jinja2 import Template
from markupsafe import Markup, escape
from tabulate import tabulate

from course_utils.harness.labs import Case, Exercise
from course_utils.harness.outcomes import (
    STOPPED,
    Outcome,
    Outcomes,
    Status,
    costs_of,
    new_cases_all_failed,
    score,
    status,
)
from course_utils.harness.points import Worth
from course_utils.harness.syntax import parse

FAILURES_IN_FULL = 3

_COLOURS = {Status.PASSED: "#009E73", Status.NOT_ATTEMPTED: "#999999"}
_HTML = Template(
    """\
<div style="border-left: 4px solid {{ colour }}; padding: 0.2em 0.9em; line-height: 1.45">
{% if report.warning %}<div><b>{{ report.warning }}</b></div>{% endif %}
<b>{{ report.headline }}</b>
{% if report.advice %}<div>{{ prose(report.advice) }}</div>{% endif %}
{% if report.costs %}<table style="margin: 0.4em 0">{% for row in report.costs %}
{% set tag = "th" if loop.first else "td" %}<tr>{% for cell in row %}
<{{ tag }} style="text-align: {{ 'left' if loop.first else 'right' }}">{{ cell }}</{{ tag }}>
{% endfor %}</tr>{% endfor %}</table>{% endif %}
{% for case, outcome in report.failures %}
<details {{ "open" if loop.index <= report.in_full }} style="margin-top: 0.5em">
<summary style="cursor: pointer"><b style="color: #D55E00">FAILED</b> {{ case.name }}</summary>
<pre style="margin: 0.4em 1.2em; padding: 0.5em; background: #8882">
{{- program(case, outcome) }}</pre>
<div style="margin: 0 1.2em; white-space: pre-wrap">{{ outcome.detail }}</div>
{% if outcome.hint_applies and not report.cause %}
<div style="margin: 0.2em 1.2em">About this case: <i>{{ prose(case.hint) }}</i></div>
{% endif %}
</details>
{% endfor %}
</div>""",
    autoescape=True,
)


@dataclass(frozen=True, repr=False)
class Report:
    """What `check` shows."""

    exercise: Exercise
    outcomes: Outcomes
    start_with: str | None = None  # a failing answer that this one calls
    worth: Worth | None = None
    cause: str = ""  # of all the failures, whose own details would then mislead
    warning: str = ""  # why the verdict may not be about what the student sees

    @property
    def status(self) -> Status:
        return status(self.exercise, self.outcomes)

    @property
    def tally(self) -> str:
        if self.status == Status.NOT_ATTEMPTED:
            return "not attempted"
        passed = sum(outcome.passed for outcome in self.outcomes.values())
        total = len(self.exercise.cases)
        if passed == total:
            tally = "the case passes" if total == 1 else f"all {total} cases pass"
            share = score(self.exercise, self.outcomes) / self.exercise.points
            costly = f". Some cost more than the reference, so it earns {math.floor(100 * share)}%"
            return tally + costly * (share < 1)
        tally = f"{passed} of {total} cases pass"
        if self.status in STOPPED:
            return f"{tally}, and it {'hangs' if self.status == Status.TIMEOUT else 'crashes'}"
        if passed and score(self.exercise, self.outcomes) == 0:
            return f'{tally}. To earn points it must also pass one like "{self._needed.name}"'
        if passed and (new := new_cases_all_failed(self.exercise, self.outcomes)):
            like = f'hidden programs like "{(new[0].sibling or new[0]).name}"'
            return f"{tally}. To earn more than a quarter it must also work on {like}"
        return tally

    @property
    def _needed(self) -> Case:
        """A case in which the answer must do its job. The others pay only once such a one does."""
        passed = (case for case in self.exercise.cases if self.outcomes[case.id].passed)
        kinds = {case.judge.pays_after for case in passed} - {""}
        failed = [case.sibling or case for case, _ in self.failures]
        return next((case for case in failed if case.judge.kind in kinds), failed[0])

    @property
    def headline(self) -> str:
        worth = f" (worth {self.worth})" if self.worth else ""
        return f"{self.exercise.name}: {self.tally}{worth}"

    @property
    def advice(self) -> str:
        if self.status == Status.NOT_ATTEMPTED:
            return next(o.detail for o in self.outcomes.values() if o.status == self.status)
        if self.start_with:
            return (
                f"Start with {self.start_with}: this answer calls it, and it fails its own check."
            )
        return self.cause

    @property
    def failures(self) -> list[tuple[Case, Outcome]]:
        if self.status == Status.NOT_ATTEMPTED:
            return []
        tried = [(case, self.outcomes[case.id]) for case in self.exercise.cases]
        return [(case, outcome) for case, outcome in tried if not outcome.passed]

    @property
    def costs(self) -> list[tuple[str, ...]]:
        """For a design, a table with its header. Lower is better."""
        found = [(case, costs_of(case, self.outcomes[case.id])) for case in self.exercise.cases]
        rows = [(case.name, *map(_figure, costs)) for case, costs in found if costs]
        unit = next((case.judge.unit for case, costs in found if costs), "")
        return [(f"Cost, in {unit}", "yours", "naive", "reference"), *rows] if rows else []

    @property
    def in_full(self) -> int:
        """How many failures to unfold. The first case is the plainest: if it fails, start there."""
        if self.cause:
            return 0
        first_passes = self.outcomes[self.exercise.cases[0].id].passed
        return FAILURES_IN_FULL if first_passes else 1

    def __repr__(self) -> str:
        lines = [self.warning, self.headline, self.advice]
        lines += [tabulate(self.costs, "firstrow", disable_numparse=True)] if self.costs else []
        for index, (case, outcome) in enumerate(self.failures):
            lines.append(f"FAILED  {case.name}")
            if index < self.in_full:
                lines.append(textwrap.indent(shown_program(case, outcome), "    "))
                lines.append(textwrap.indent(outcome.detail, "  "))
                if outcome.hint_applies:
                    lines.append(f"  About this case: {case.hint}")
        return "\n".join(filter(None, lines))

    def _repr_html_(self) -> str:
        colour = _COLOURS.get(Status.FAILED if self.warning else self.status, "#D55E00")
        tools = {"program": shown_program, "prose": with_code_spans}
        return _HTML.render(report=self, colour=colour, **tools)


def _figure(number: float) -> str:
    return f"{number:,.3f}" if number % 1 else f"{number:,.0f}"


def shown_program(case: Case, outcome: Outcome) -> str:
    comments = textwrap.indent(f"{outcome.inputs}\n{case.judge.caption}".strip(), "# ")
    return f"{comments}\n{describe_program(case)}".strip()


def with_code_spans(text: str) -> Markup:
    """The text as HTML, with what stands between backticks set as code."""
    return Markup(re.sub(r"`(.+?)`", r"<code>\1</code>", str(escape(text))))


def describe_program(case: Case) -> str:
    """The body of the case's function, without its docstring."""
    source = textwrap.dedent(inspect.getsource(case.function))
    definition = parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    first = definition.body[0]
    start = first.end_lineno if ast.get_docstring(definition) else first.lineno - 1
    return textwrap.dedent("\n".join(source.splitlines()[start:])).strip()
