"""Wrong and alternative answers: one module for each lab, which defines `ANSWERS`."""

import importlib
import linecache
import textwrap
from dataclasses import dataclass

from course_utils.harness.catalogue import lab_of
from course_utils.notebook.references import code_reference


@dataclass(frozen=True)
class Answer:
    """`change` is the answer's whole source, or replacements to make in the reference's."""

    exercise: str
    name: str
    change: str | dict[str, str]
    fails: str | None = None  # the id of the case that is meant to catch a wrong answer
    textbook: bool = False  # the version that is usually published, which earns at most 60%
    calls: str | None = None  # of a shortcut: the name of what does its job. It earns nothing
    earns: tuple[float, float] | None = None  # of a costly design: its least and greatest share
    told: str | None = None  # of an evasion: words that its failure has. It earns a quarter at most

    @property
    def is_right(self):
        """It earns full marks."""
        return not self.fails and not self.earns

    @property
    def source(self):
        if isinstance(self.change, str):
            return textwrap.dedent(self.change).strip()
        source = code_reference(lab_of(self.exercise).module, self.exercise).source
        for old, new in self.change.items():
            assert source.count(old) == 1, f"{self.name}: {old!r} is not once in the reference"
            source = source.replace(old, new)
        return source


def wrong(exercise, name, change, *, fails, textbook=False):
    return Answer(exercise, name, change, fails, textbook)


def shortcut(exercise, calls, source, *, fails=None):
    """A wrong answer that leaves the work to `calls`. By default the first case catches it."""
    first_case = lab_of(exercise).exercises[exercise].cases[0]
    return Answer(exercise, f"calls {calls}", source, fails or first_case.id, calls=calls)


def evasion(exercise, name, change, *, told):
    """It gives the right results without the work that was asked for."""
    first_case = lab_of(exercise).exercises[exercise].cases[0]
    return Answer(exercise, name, change, first_case.id, told=told)


def right(exercise, name, change):
    return Answer(exercise, name, change)


def costly(exercise, name, change, *, earns):
    """A valid design that costs more than the reference's."""
    return Answer(exercise, name, change, earns=earns)


def answers_of(lab):
    return importlib.import_module(f"tests.answers.{lab.module}").ANSWERS


def namespace_with(lab, *sources):
    """The lab's references with these definitions on top, as a notebook would hold them."""
    module = importlib.import_module(f"solutions.{lab.module}")
    namespace = {**vars(module), "__name__": "notebook", "NAMESPACE": "notebook"}
    references = [code_reference(lab.module, name).source for name in lab.exercises]
    for source in (*references, *sources):
        filename = f"<cell {hash(source)}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        exec(compile(source, filename, "exec"), namespace)
    return namespace
