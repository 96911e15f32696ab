"""What makes frozen weights quicker to fold."""

from torch.fx import GraphModule, Node

from course_utils.compiler.packing import PRODUCTS
from course_utils.graphs import add_call, arguments, aten, constant_of, find_calls, is_call, tidy


def join_before_transposing(gm: GraphModule) -> int:
    """Turn `cat([a.T, b.T], 1)` into `cat([a, b]).T`, for the weights that lab 11 has merged.

    A copy that transposes is several times slower, and packing would have to make a second one.
    """
    count = 0
    for joined in find_calls(gm, aten.cat.default):
        parts, dim = arguments(joined).values()
        is_a_weight = all(is_call(user, *PRODUCTS) for user in joined.users)
        if is_a_weight and dim == 1 and all(map(_is_a_transposed_constant, parts)):
            upright = [add_call(joined, aten.t.default, part) for part in parts]
            whole = add_call(joined, aten.cat.default, upright)
            joined.replace_all_uses_with(add_call(joined, aten.t.default, whole))
            count += 1
    tidy(gm)
    return count


def _is_a_transposed_constant(node: Node) -> bool:
    value = constant_of(node)
    return value is not None and value.dim() == 2 and value.t().is_contiguous()
