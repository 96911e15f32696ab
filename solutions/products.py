"""Lab 22: a product at the machine's peak."""

from course_utils.codegen import terms
from course_utils.codegen.indexing import Size, parts
from course_utils.codegen.terms import Term


def pack_panels(right: Term, width: int) -> Term:
    """`[*batch, K, N]` as `[*batch, panels, K, width]`, padded with zeros."""
    *batch, depth, columns = right.shape
    panels, last = parts(columns, width), len(right.shape) - 1
    padded = terms.pad(right, {last: (0, panels * width - columns)})

    def index_of(*index: Size) -> list[Size]:
        *outer, panel, k, column = index
        return [*outer, k, panel * width + column]

    return terms.view(padded, [*batch, panels, depth, width], index_of)
