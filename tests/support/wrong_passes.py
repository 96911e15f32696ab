"""The wrong answers that change what a pass does to a program, for the miscompile finder."""

from course_utils.fuzzer.programs import SUBJECTS
from course_utils.harness.catalogue import all_labs, lab_of
from course_utils.harness.outcomes import MISCOMPILES, Fault
from course_utils.harness.running import run_case
from tests.answers import answers_of, namespace_with

# Exercises that are no pass, and the pass that calls each.
PARTS = {
    "match_silu": "rewrite_silu",
    "safe_to_fuse": "rewrite_silu",
    "fold_conv_bn": "rewrite_conv_bn",
    "foldable_conv": "rewrite_conv_bn",
    "swapped_source": "fuse_permutes",
    **dict.fromkeys(("offset_of", "lower_node", "emit_value", "emit_kernel"), "generate_kernels"),
}
# Other failures are about counts, metadata or rewrites that were missed.
_HARM = (*MISCOMPILES, Fault.RAISED)


def wrong_passes():
    """Each wrong answer with its pass, if one of the pass's cases then differs or raises."""
    for lab in dict.fromkeys(lab_of(name).name for name in SUBJECTS):
        lab = all_labs("autograder.hidden")[lab]
        for answer in answers_of(lab):
            name = PARTS.get(answer.exercise, answer.exercise)
            is_the_one_to_break = "sink_carelessly" in answer.source  # which the finder declines
            if answer.fails and name in SUBJECTS and not is_the_one_to_break:
                names = namespace_with(lab, answer.source)
                cases = sorted(lab.exercises[name].cases, key=lambda c: c.id != answer.fails)
                if any(run_case(name, case, names).fault in _HARM for case in cases):
                    yield answer, names[name]
