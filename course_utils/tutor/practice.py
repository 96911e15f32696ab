"""`practice`: questions like those of a paper, in a notebook."""

import random
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from IPython.display import display
from jinja2 import Template

from course_utils.harness.catalogue import lab_named
from course_utils.harness.questions import LETTERS, Question
from course_utils.harness.report import with_code_spans
from course_utils.headless import is_headless
from course_utils.notebook.references import has_references
from course_utils.tutor.asking import kinds_of, questions_of

_HTML = Template(
    """{% for question in questions %}
<div style="border-left: 4px solid #0072B2; padding: 0.2em 0.9em; margin-bottom: 1em">
<b>{{ loop.index }}.</b> {{ prose(question.text) }}
<pre style="margin: 0.5em 0; padding: 0.5em; background: #8882">{{ question.program }}</pre>
{% for choice in question.choices %}
<div>{{ letters[loop.index0] }}. {{ prose(choice) }}</div>{% endfor %}
<details><summary style="cursor: pointer; display: list-item">Answer on paper, then open this
</summary><b>{{ question.key }}.</b> {{ prose(question.why) }}</details>
</div>{% endfor %}""",
    autoescape=True,
)


def practice(lab: str | int, seed: int | None = None) -> None:
    """Ask one new question of each of the lab's kinds. Its answer is folded away below it."""
    if is_headless():
        return
    chosen, rng = lab_named(str(lab)), random.Random(seed)
    kinds = kinds_of(chosen.module)
    able = [kind for kind in kinds if all(need.is_met for need in kind.requires)]
    able = [kind for kind in able if has_references(chosen.module) or not kind.needs_references]
    if questions := [q for kind in able for q in islice(questions_of(chosen, kind, rng), 1)]:
        display(Sheet(questions))
    if left_out := [kind.name for kind in kinds if kind not in able]:
        print(f"This copy of the course cannot work out the key to: {'; '.join(left_out)}.")
    elif not kinds:
        print(f"{chosen.name} has no questions for practice.")


@dataclass(frozen=True, repr=False)
class Sheet:
    questions: list[Question]

    def __repr__(self) -> str:
        """Text cannot be folded, so the answers come last."""
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for number, question in enumerate(self.questions, 1):
            yield f"{number}. {question.text}\n\n{textwrap.indent(question.program, '    ')}\n"
            yield from (f"{a}. {b}" for a, b in zip(LETTERS, question.choices, strict=False))
        yield "\nAnswers"
        yield from (f"{n}. {q.key}. {q.why}" for n, q in enumerate(self.questions, 1))

    def _repr_html_(self) -> str:
        return _HTML.render(questions=self.questions, prose=with_code_spans, letters=LETTERS)
