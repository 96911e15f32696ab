"""Compare a lab's work, and keep the outcome in .similar/ until some of that work changes."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from autograder.engine import definitions
from autograder.export import fingerprints, similarity
from autograder.export.similarity import CODE, PROSE, REFERENCE, Rule, Version, alike
from autograder.store.history import Attempt
from autograder.store.history_files import graded_copy
from course_utils.files import write_atomically
from course_utils.harness.labs import Lab
from course_utils.notebook.references import code_reference, written_reference
from course_utils.notebook.releases import lab_cells

FOLDER = ".similar"

Answers = Mapping[str, str]  # by task


@dataclass(frozen=True)
class Match:
    """Answers to one task that are alike."""

    task: str
    versions: list[Version]


def matches_in(lab: Lab, answers: Mapping[str, Answers]) -> list[Match]:
    """`answers` are by student. Nobody has copied what the notebook handed out."""
    everyone, found = {REFERENCE: _references(lab), **answers}, []
    exercises = [name for name, each in lab.exercises.items() if not each.has_one_form]
    for rule, tasks in ((CODE, exercises), (PROSE, lab.questions)):
        cells = (cell.source for cell in lab_cells(lab.name) if cell.is_code == (rule is CODE))
        given = _fingerprints_in(tuple(cells), rule)
        for task in tasks:
            texts = {student: own.get(task, "") for student, own in everyone.items()}
            found += [Match(task, versions) for versions in alike(texts, rule, given)]
    return found


def cached_matches(root: Path, lab: Lab, answers: Mapping[str, Answers]) -> list[Match]:
    lesson = [cell.source for cell in lab_cells(lab.name)]
    path, inputs = root / FOLDER / f"{lab.name}-matches.json", (answers, _references(lab), lesson)
    if (stored := _read(path, digest := _digest(inputs))) is None:
        _write(path, digest, stored := list(map(asdict, matches_in(lab, answers))))
    return [Match(m["task"], [Version(**each) for each in m["versions"]]) for m in stored]


def cached_answers(root: Path, lab: Lab, attempts: Iterable[Attempt]) -> dict[Attempt, Answers]:
    """Each notebook is read once, since an attempt's files never change."""
    path = root / FOLDER / f"{lab.name}-answers.json"
    known = _read(path, digest := _digest(list(lab.exercises))) or {}
    keys = {attempt: f"{attempt.key} {attempt.graded_digest}" for attempt in attempts}
    code = {key: known.get(key) or _reached(root, attempt) for attempt, key in keys.items()}
    if code != known:
        _write(path, digest, code)
    return {
        attempt: code[key] | {name: text or "" for name, text in attempt.result.written.items()}
        for attempt, key in keys.items()
    }


@cache
def _fingerprints_in(texts: tuple[str, ...], rule: Rule) -> frozenset[int]:
    return frozenset(each for text in texts for each in rule.fingerprint(text).places)


def _reached(root: Path, attempt: Attempt) -> dict[str, str]:
    """Each answer with its helpers. If the file is lost, there is the cell that was graded."""
    if (notebook := graded_copy(root, attempt)) is None:
        return {name: exercise.code for name, exercise in attempt.result.exercises.items()}
    found = {name: definitions.definitions_of(name, notebook) for name in notebook.lab.exercises}
    return {name: "\n\n".join(each.text for each in own) for name, own in found.items()}


def _references(lab: Lab) -> Answers:
    code = {name: code_reference(lab.module, name).source for name in lab.exercises}
    return code | {name: written_reference(lab.module, name) for name in lab.questions}


def _digest(inputs: object) -> str:
    """Of these, and of the code that compares."""
    files = __file__, fingerprints.__file__, definitions.__file__, similarity.__file__
    code = [Path(file).read_text("utf-8") for file in files]
    return hashlib.sha256(json.dumps([inputs, code], sort_keys=True).encode()).hexdigest()


def _read(path: Path, digest: str) -> Any:
    """None if the file is missing, damaged or out of date."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        return json.loads(path.read_bytes())[digest]
    return None


def _write(path: Path, digest: str, content: object) -> None:
    write_atomically(path, json.dumps({digest: content}), flush=False)
