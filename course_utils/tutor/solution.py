"""Show someone who studies alone the reference answer, and why it is written so."""

import sys
from typing import Any

from IPython.display import Markdown, display

from course_utils.harness.catalogue import all_labs, lab_of
from course_utils.headless import is_headless
from course_utils.notebook.references import (
    code_reference,
    has_references,
    reasons_for,
    rubric,
    written_reference,
)
from course_utils.tutor.check import name_of


def solution(exercise: Any) -> None:
    """Show the worked answer to an exercise or a written question. It changes nothing of yours."""
    if is_headless():
        return
    name = name_of(exercise, sys._getframe(1).f_globals)
    asking = next((lab for lab in all_labs().values() if name in lab.questions), None)
    module = (asking or lab_of(name)).module
    if not has_references(module):
        print("This copy of the course has no answers in it. Your instructor has them.")
    elif asking:
        points = "\n".join(f"- {point}" for point in rubric(module, name))
        display(Markdown(f"{written_reference(module, name)}\n\nA marker looks for:\n\n{points}"))
    else:
        code = code_reference(module, name).source
        display(Markdown(f"```python\n{code}\n```\n\n{reasons_for(module, name)}"))
