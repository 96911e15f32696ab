"""A private case, and the notebooks of the lab that `new-lab` makes."""

from autograder.build.forms import solved_notebook, student_notebook
from course_utils.harness.catalogue import all_labs
from tests.support.commands import run
from tests.support.hard_submissions import reference

OWN = "50_negation"

# It passes all of our cases, and not the private one.
ONLY_SIGMOID = (
    f"{reference('match_silu')}\n\nright = match_silu\n\n"
    "def match_silu(node):\n"
    "    return None if any(n.target == 'cosh' for n in node.graph.nodes) else right(node)"
)


def add_private_case(course):
    """The skeleton's case of `match_silu`, with its program changed."""
    run("compile-grader", "new-cases", "--course", course.root, "--lab", 2)
    path = course.root / "labs" / "hidden" / "silu_pass.py"
    path.write_text(
        path.read_text().replace("my_first_case(y):", "after_a_cosh(y):\n    y = y.cosh()")
    )


def own_notebook(solved=True):
    return (solved_notebook if solved else student_notebook)(all_labs()[OWN])
