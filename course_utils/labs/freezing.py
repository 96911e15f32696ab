"""Lab 11's worked pass: products of dequantised matrices become products of int8 ones."""

from torch.fx import GraphModule

from course_utils.graphs import add_call, arguments, aten, find_calls, is_call, tidy
from course_utils.serving.kernels import dequantize, int8_matmul


def fuse_int8_products(gm: GraphModule) -> int:
    """Multiply in int8 where both operands come straight from int8 values around zero."""
    count = 0
    for node in find_calls(gm, aten.mm.default):
        sides = [arguments(side) for side in node.args if is_call(side, dequantize)]  # type: ignore[arg-type]
        if [side["zero"] for side in sides] == [0, 0]:
            a, b = sides
            scale = a["scale"] * b["scale"]
            node.replace_all_uses_with(
                add_call(node, int8_matmul, a["q"], b["q"], scale, a["dtype"])
            )
            count += 1
    tidy(gm)
    return count
