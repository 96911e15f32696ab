"""A mutant differs from its source in one place, and keeps the numbers of its lines."""

import ast

import pytest

from autograder.interviews.mutants import Change, conditions_dropped, other_changes
from course_utils.harness.syntax import parse

SOURCE = """\
def kept(numbers: list[int | None], größe=None):
    if größe == "groß" or (
        not numbers  # nothing to keep
    ):
        return None
    if len(numbers) > 3:
        numbers.pop()
    return [abs(n - 1) for n in numbers if n], größe or {}, f"{numbers[0] + 1}"
"""


def changed(changes, old):
    (mutant,) = (m for m in changes(SOURCE, parse(SOURCE)) if m.old == old)
    namespace = {}
    exec(mutant.source, namespace)
    return namespace["kept"]


def test_each_condition_is_dropped_in_turn():
    found = [(m.change, m.line, m.old) for m in conditions_dropped(SOURCE, parse(SOURCE))]
    assert found == [
        (Change.NEVER, 2, "größe == 'groß' or not numbers"),
        (Change.CONDITION, 2, 'größe == "groß"'),
        (Change.CONDITION, 3, "not numbers"),
        (Change.CONDITION, 8, "n"),
        *[(Change.EXPRESSION, 8, "größe or {}")] * 2,  # which gives a default, and guards nothing
    ]
    assert changed(conditions_dropped, 'größe == "groß"')([3], "groß") == ([2], "groß", "4")
    assert changed(conditions_dropped, "n")([0, 3])[0] == [1, 2]


def test_code_without_a_condition_gets_other_changes():
    assert changed(other_changes, "numbers.pop()")([2, 3, 4, 5])[0] == [1, 2, 3, 4]
    assert changed(other_changes, "abs(n - 1)")([-1])[0] == [-2]
    touched = {mutant.old for mutant in other_changes(SOURCE, parse(SOURCE))}
    assert {"n - 1", "3", "len(numbers) > 3"} <= touched
    assert touched.isdisjoint({"int | None", "numbers[0] + 1"})


@pytest.mark.parametrize("changes", [conditions_dropped, other_changes])
def test_every_line_keeps_its_number(changes):
    for mutant in changes(SOURCE, tree := parse(SOURCE)):
        mutated = parse(mutant.source)
        assert ast.dump(mutated) != ast.dump(tree)
        assert mutated.body[0].body[-1].lineno == 8
