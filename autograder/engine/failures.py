"""What is kept of a failed case: all of it for staff, and for a student what mending it needs."""

import builtins

from autograder.engine.contracts import sentences_with
from autograder.results import FailedCase
from course_utils.harness.catalogue import lab_of
from course_utils.harness.labs import Case, Exercise
from course_utils.harness.outcomes import STOPPED, Fault, Outcome, Outcomes
from course_utils.harness.report import shown_program
from course_utils.notebook.reading import Notebook

# A hidden case's own message may quote its inputs, or hold whatever the answer put there.
IN_GENERAL_WORDS = {
    Fault.CONTRACT: "Your answer ran, and did not do what the contract asks.",
    Fault.WRONG_RESULT: "Your answer gave another result than the contract asks for.",
    Fault.OTHER_VALUES: "Your answer gave other values, shapes or dtypes than expected.",
    Fault.ERROR_NOT_RAISED: "Your answer should have raised an error, and did not.",
    Fault.NOT_REWRITTEN: "Something that your pass should rewrite was not rewritten.",
    Fault.REWRITTEN_TOO_OFTEN: "Your pass made or counted more rewrites than it should.",
    Fault.WRONG_OPS: "The graph behaves as before, but has other operations than it should.",
    Fault.GRAPH_VALUES: "The rewritten graph returns other values.",
    Fault.GRAPH_GRADIENTS: "The rewritten graph gives other gradients.",
    Fault.GRAPH_EFFECTS: "The rewritten graph has other side effects, or shares other memory.",
    Fault.MISCOMPILE: "The rewritten graph is malformed, or raises an error.",
    Fault.RAISED: "Your answer raised an error.",
    Fault.UNDEFINED_NAME: "Your answer raised a NameError.",
    Fault.SYNTAX: "Your answer's cell could not be run.",
    Fault.GENERAL: "Your answer broke a rule that holds in every case.",
}


def failed_case(
    exercise: Exercise, case: Case, outcome: Outcome, reference: Outcomes, notebook: Notebook
) -> FailedCase:
    hint = case.hint if outcome.hint_applies else ""
    program = shown_program(case, outcome)
    if case.sibling is None:
        return FailedCase(case.name, hint, False, program, outcome.detail, outcome.fault)
    detail, in_full = _without_inputs(outcome, notebook), f"{program}\n\n{outcome.detail}"
    if not outcome.hint_applies:
        return FailedCase(case.name, "", True, "", detail, outcome.fault, in_full=in_full)
    return FailedCase(
        name=case.name,
        hint="" if outcome.raised else hint,  # which is about a wrong result
        hidden=True,
        program=shown_program(case.sibling, reference[case.sibling.id]),
        detail=detail,
        fault=outcome.fault,
        sibling=case.sibling.name,
        rule=rule_in_full(exercise, case),
        in_full=in_full,
    )


def rule_in_full(exercise: Exercise, case: Case) -> str:
    """It is empty if the lesson no longer has the words that the case cites."""
    words = exercise.rule_of(case)
    found = sentences_with(words, lab_of(exercise.name).name, exercise.name) if words else []
    return found[0] if len(found) == 1 else ""


def _without_inputs(outcome: Outcome, notebook: Notebook) -> str:
    """An answer can name a class, or make up a line, after its inputs. Neither is passed on."""
    if outcome.status in STOPPED:  # the words for a hang or a crash are the grader's own
        return outcome.detail
    if outcome.raised not in vars(builtins):
        return IN_GENERAL_WORDS[outcome.fault]
    sources = [*(cell.source for cell in notebook.cells), *notebook.helpers.values()]
    lines = {line.strip() for source in sources for line in source.splitlines()}
    where = f" at this line:\n    {outcome.line}" if outcome.line in lines - {""} else "."
    return f"Your answer raised {outcome.raised}{where}"
