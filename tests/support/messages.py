"""Test a message by its kind and its facts, so that its wording is free to change."""

import re
from string import Formatter


def count_of(kind, text, **facts):
    """How often the text has a message of this `NoteKind` or `Ending`, with these fields."""
    pattern = ""
    for literal, field, spec, _ in Formatter().parse(kind.value):
        given = re.escape(format(facts.pop(field), spec)) if field in facts else ".*?"
        pattern += re.escape(literal) + (given if field else "")
    assert not facts, f"{kind} has no such field"
    return len(re.findall(pattern, text))


def mentions(text, *facts):
    """Whether one line of the text has all these names, numbers and key words, in this order."""
    return re.search(".*".join(re.escape(str(fact)) for fact in facts), text) is not None
