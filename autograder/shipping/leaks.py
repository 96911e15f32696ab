"""Look through what students are handed for anything that they should not have."""

import json
import re
from collections.abc import Iterator, Mapping

from course_utils.harness.labs import Lab
from course_utils.notebook.references import code_reference, rubric, written_reference

MIN_LINE_CHARS = 25  # a shorter line may well be written twice


def leaks(lab: Lab, files: Mapping[str, str | bytes]) -> Iterator[str]:
    """A sentence for each. `lab` has its hidden cases."""
    texts = {name: _words(_text(name, content)) for name, content in files.items()}
    everything = " ".join(texts.values())
    for name, exercise in lab.exercises.items():
        source = code_reference(lab.module, name).with_regions
        for body in re.findall(r"BEGIN SOLUTION(.*?)### END", source, re.DOTALL):
            # A line or two may be an idiom that a worked example shows. Half of a body is not.
            lines = [line for line in map(_words, body.splitlines()) if len(line) >= MIN_LINE_CHARS]
            if len(found := [line for line in lines if line in everything]) > len(lines) // 2:
                yield f"The answer to {name} is in {_holder(texts, found[0])}."
        for function in {case.function.__name__ for case in exercise.cases if case.is_new}:
            own = {path: text for path, text in texts.items() if lab.module in path}
            if any(f"def {function}(" in text for text in own.values()):
                yield f"The hidden case {function} is in {_holder(own, f'def {function}(')}."
    for name in lab.questions:
        for text in (written_reference(lab.module, name), *rubric(lab.module, name)):
            if (start := " ".join(text.split()[:8])) in everything:
                yield f"The answer or the rubric of {name} is in {_holder(texts, start)}."


def _text(name: str, content: str | bytes) -> str:
    text = content if isinstance(content, str) else content.decode(errors="replace")
    if not name.endswith(".ipynb"):
        return text
    parts = []
    for cell in json.loads(text)["cells"]:
        parts.append(cell["source"])
        for output in cell.get("outputs", []):
            parts += [output.get("text", ""), *output.get("data", {}).values()]
    return "\n".join("".join(part) for part in parts)


def _words(text: str) -> str:
    return " ".join(text.split())


def _holder(texts: Mapping[str, str], words: str) -> str:
    return next((name for name, text in texts.items() if words in text), "the bundle")
