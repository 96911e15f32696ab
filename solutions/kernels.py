"""Lab 15: Inductor's kernels, and two of our own in Triton."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule, Node

from course_utils.graphs import aten, calls, is_call, is_view, op_name
from course_utils.kernels.launching import launch, tl, triton

# Not the notebook's namespace, so that a student's op and this one can exist side by side.
NAMESPACE = "course_solutions"
LIBRARY = ("mm", "addmm", "bmm", "convolution", "cumsum", "sort")


def count_kernels(gm: GraphModule) -> tuple[int, int]:
    """How many kernels Inductor generates for the graph, and how many library calls it makes."""

    def joins_a_product(node: Node) -> bool:
        # `addmm` adds a tensor to its product, but not a number.
        adds_tensors = is_call(node, aten.add.Tensor) and len(node.all_input_nodes) == 2
        return adds_tensors and any(is_call(term, aten.mm.default) for term in node.args)

    generated, library, kernel_is_open = 0, 0, False
    for node in calls(gm):
        if op_name(node) in LIBRARY:
            library += 1
            kernel_is_open = False
        elif is_view(node) or joins_a_product(node):
            continue  # free: it neither opens a kernel nor closes one
        elif not kernel_is_open:
            generated += 1
            kernel_is_open = True
    return generated, library


class InductorHook(CustomGraphPass):
    """Runs `a_pass(gm, **settings)` inside Inductor. `rewrites` adds up what it returns."""

    def __init__(self, a_pass: Callable[..., int], **settings: Any) -> None:
        """Keep the pass and its settings, and start with no rewrites."""
        self.a_pass, self.settings, self.rewrites = a_pass, settings, 0

    def __call__(self, graph: Graph) -> None:
        """Run the pass on the module that owns the graph."""
        self.rewrites += self.a_pass(graph.owning_module, **self.settings)

    def uuid(self) -> str:
        """What Inductor's cache knows this pass by."""
        # Whatever is left out of this can change, and still get the old kernel from the cache.
        described = inspect.getsource(self.a_pass), sorted(self.settings.items())
        return hashlib.sha256(repr(described).encode()).hexdigest()


@triton.jit
def bias_gelu_kernel(
    x_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    height: int,
    width: int,
    row_stride: int,
    column_stride: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write one tile of `gelu(x + bias)`. The strides are those of x."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < height) & (columns < width)
    x = tl.load(x_ptr + rows * row_stride + columns * column_stride, mask=inside)
    bias = tl.load(bias_ptr + columns, mask=columns < width)
    # Widened before the sum, so that only the store rounds to float16.
    z = x.to(tl.float32) + bias.to(tl.float32)
    gelu = 0.5 * z * (1 + tl.erf(z * 0.5**0.5))
    tl.store(out_ptr + rows * width + columns, gelu, mask=inside)


@torch.library.custom_op(f"{NAMESPACE}::triton_bias_gelu", mutates_args=())
def triton_bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """`gelu(x + bias)` from one launch of `bias_gelu_kernel`."""
    # The kernel sees only pointers, and would read past the end of a short bias.
    if x.shape[-1:] != bias.shape or x.dtype != bias.dtype:
        raise ValueError(f"A {bias.dtype} bias {bias.shape} does not fit {x.dtype} x {x.shape}.")
    out = x.new_empty(x.shape)
    # Not -1, which could stand for any height if there are no elements.
    matrix = x.reshape(x.shape[:-1].numel(), len(bias))
    grid = triton.cdiv(len(matrix), 16), triton.cdiv(len(bias), 64)
    sizes = *matrix.shape, *matrix.stride()
    launch(bias_gelu_kernel, grid, matrix, bias.contiguous(), out, *sizes, ROWS=16, COLUMNS=64)
    return out


@triton.jit
def absorb_tile(
    scores: tl.tensor, values: tl.tensor, top: tl.tensor, total: tl.tensor, weighted: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running `top`, `total` and `weighted` of each query, after one more tile of keys."""
    new_top = tl.maximum(top, tl.max(scores, axis=1))
    # A row that has met no key yet has a top of -inf, and -inf - -inf would be NaN.
    shift = tl.where(new_top == float("-inf"), 0.0, new_top)
    weights = tl.exp(scores - shift[:, None])
    fade = tl.exp(top - shift)
    total = total * fade + tl.sum(weights, axis=1)
    weighted = weighted * fade[:, None] + tl.dot(weights.to(values.dtype), values)
    return new_top, total, weighted


@triton.jit
def flash_attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scale: float,
    T: int,
    D: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAUSAL: tl.constexpr,
) -> None:
    """Write the attention of one block of queries, in one sequence of a padded batch."""
    sequence = tl.program_id(0)
    first = tl.program_id(1) * QUERIES
    length = tl.load(lengths_ptr + sequence)
    features = sequence * T * D + tl.arange(0, D)[None, :]
    rows = first + tl.arange(0, QUERIES)[:, None]
    q = tl.load(q_ptr + rows * D + features, mask=rows < length, other=0.0)

    top = tl.full([QUERIES], float("-inf"), tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    weighted = tl.zeros([QUERIES, D], tl.float32)
    # A block with no real query needs no keys.
    end = tl.where(first < length, length, 0)
    if CAUSAL:
        end = tl.minimum(end, first + QUERIES)
    for start in range(0, end, KEYS):
        keys = start + tl.arange(0, KEYS)
        places = keys[:, None] * D + features
        real = keys[:, None] < end
        # Zeros, since even a weight of 0 times an undefined value could be NaN.
        k = tl.load(k_ptr + places, mask=real, other=0.0)
        v = tl.load(v_ptr + places, mask=real, other=0.0)
        # A key of zeros would score 0 and get a weight, so the scores need a mask too.
        scores = tl.where(keys[None, :] < end, tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        if CAUSAL:
            scores = tl.where(keys[None, :] <= rows, scores, float("-inf"))
        top, total, weighted = absorb_tile(scores, v, top, total, weighted)

    out = tl.where(rows < length, weighted / total[:, None], 0.0)
    # Masked by T and not by the length, since the padding must get its zeros.
    tl.store(out_ptr + rows * D + features, out, mask=rows < T)


where_fusion_pays = """
For a few elements nearly all the time is the cost of the call. The compiled function must check
its guards and pass through several Python wrappers, which costs more than dispatching a handful of
eager ops. For many elements the time goes on memory: eager writes and reads back a whole tensor
between each op and the next, while the fused loop reads x once and writes the result once. The gain
grows again when the intermediates no longer fit in the cache. A chain that is bound by arithmetic,
such as several erf calls in a row, would gain much less, since fusion removes none of that work.
"""

where_fusion_pays_rubric = [
    "Says that the cost of the call takes the time at the left end.",
    "Says that the compiled call costs more there, for its guards and wrappers.",
    "Says that memory traffic takes the time at the right end, and that fusion removes the "
    "intermediates'.",
    "Names a chain that is bound by arithmetic, and says that fusion removes none of that.",
]
