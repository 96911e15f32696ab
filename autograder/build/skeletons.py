"""Write the first files of an instructor's private cases, or of a lab of their own. Both work."""

import ast
import inspect
import sys
import textwrap
from pathlib import Path
from types import ModuleType

from jinja2 import Environment, PackageLoader, StrictUndefined

from course_utils.errors import CourseError, nearest
from course_utils.files import write_atomically
from course_utils.harness.catalogue import LAB_NAME, VISIBLE, all_labs
from course_utils.harness.labs import Lab
from course_utils.harness.own_labs import Part
from course_utils.harness.report import describe_program
from course_utils.harness.syntax import parse

FIRST_OWN_NUMBER = 50  # those below are kept for the course's later labs

_TEMPLATES = Environment(
    loader=PackageLoader("autograder.build"),
    undefined=StrictUndefined,
    keep_trailing_newline=True,
    trim_blocks=True,
)


def write_private_cases(folder: Path, lab: Lab, exercise: str | None) -> list[Path]:
    """Its one case is a copy of the exercise's first visible case, to be edited."""
    if (name := exercise or next(iter(lab.exercises))) not in lab.exercises:
        advice = nearest(name, lab.exercises) or f" It has {', '.join(lab.exercises)}."
        raise CourseError(f"{lab.name} has no exercise {name}.{advice}")
    model = lab.exercises[name].cases[0]
    definition = parse(textwrap.dedent(inspect.getsource(model.function))).body[0]
    assert isinstance(definition, ast.FunctionDef)
    body, parameters = describe_program(model), ast.unparse(definition.args)
    text = _TEMPLATES.get_template("private_cases.py.jinja").render(
        lab=lab,
        exercise=name,
        model=model.function.__name__,
        parameters=parameters,
        body=textwrap.indent(body, "    "),
        imports=_imports_for(f"def case({parameters}):\n{textwrap.indent(body, ' ')}", lab),
    )
    return _write_new({folder / Part.HIDDEN / f"{lab.module}.py": text})


def write_own_lab(folder: Path, name: str) -> list[Path]:
    if not LAB_NAME.fullmatch(name) or int(name[:2]) < FIRST_OWN_NUMBER:
        numbers = f"a number from {FIRST_OWN_NUMBER} to 99"
        raise CourseError(f"Name the lab with {numbers} and small letters, as in 50_negation.")
    module = name.partition("_")[2]
    for other in all_labs().values():
        if other.name[:2] == name[:2] or other.module == module:
            raise CourseError(f"There is a lab {other.name}. Choose another number and name.")
    stems = dict.fromkeys((Part.CHECKS, Part.HIDDEN, Part.SOLUTIONS), module) | {Part.LESSONS: name}
    words = {"name": name, "module": module, "title": module.replace("_", " ").capitalize()}
    templates = {part: _TEMPLATES.get_template(f"{part}.py.jinja") for part in stems}
    return _write_new(
        {folder / p / f"{stems[p]}.py": t.render(words) for p, t in templates.items()}
    )


def _imports_for(source: str, lab: Lab) -> list[str]:
    """Of the names that it takes from the module of the lab's visible cases."""
    home = f"{VISIBLE}.{lab.module}"
    nodes = list(ast.walk(parse(source)))
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    used = {node.id for node in nodes if isinstance(node, ast.Name)} - parameters
    values = {name: value for name, value in vars(sys.modules[home]).items() if name in used}
    modules = {name: v.__name__ for name, v in values.items() if isinstance(v, ModuleType)}
    lines = [f"import {real}" + f" as {name}" * (name != real) for name, real in modules.items()]
    if others := sorted(values.keys() - modules.keys()):
        lines.append(f"from {home} import {', '.join(others)}")
    return lines


def _write_new(files: dict[Path, str]) -> list[Path]:
    for path in filter(Path.exists, files):
        raise CourseError(f"{path} exists. Edit that file.")
    for path, text in files.items():
        write_atomically(path, text)
    return list(files)
