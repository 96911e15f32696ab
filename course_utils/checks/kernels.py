"""Visible cases of lab 15."""

import itertools
import linecache
import random
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from course_utils.graphs.behaviour import mismatch
from course_utils.harness.expect import (
    expect,
    expect_close,
    expect_equal,
    expect_error,
    expect_rounded_once,
    is_equal,
    require,
)
from course_utils.harness.inputs import normal, wide
from course_utils.harness.labs import DIRECT, Judge, Lab, Program
from course_utils.kernels.attention import padded_attention
from course_utils.kernels.generated_code import inductor_code, objection_to
from course_utils.kernels.launching import Launch, launch, recording, tl, triton
from course_utils.requirements import Requirement
from course_utils.serving.lowering import lower
from course_utils.torch_private import body_of, fresh_compiler
from course_utils.torch_private.inductor import empty_cache, without_vectors

INDUCTOR, TRITON = (Requirement.COMPILER,), (Requirement.TRITON,)
LAB = Lab(
    "15_kernels",
    makers={"x": normal(16, 16), "w": normal(16, 16), "b": normal(16)},
    requires=INDUCTOR + TRITON,
)
count_kernels = LAB.exercise(
    "count_kernels",
    points=3,
    requires=INDUCTOR,
    forbids=(
        "torch._inductor.compile_fx:compile_fx",
        "torch._inductor.compile_fx:compile_fx_inner",
    ),
)
hook = LAB.exercise("InductorHook", points=3, requires=INDUCTOR)
gelu_kernel = LAB.exercise("bias_gelu_kernel", points=4, requires=TRITON)
gelu_op = LAB.exercise("triton_bias_gelu", points=2, requires=TRITON)
absorb_tile = LAB.exercise("absorb_tile", points=2, requires=TRITON)
absorb_tile.has_one_form = True  # it is lab 06's formula, line by line
attention = LAB.exercise("flash_attention_kernel", points=6, requires=TRITON)
LAB.question("where_fusion_pays", points=2)


def _launched(kernel, grid, *args, **kwargs) -> Launch:
    with recording() as launches:
        launch(kernel, grid, *args, **kwargs)
    return launches[0]


def _expect_compiles(run: Launch) -> None:
    objection = objection_to(run)
    expect(objection is None, f"The interpreter runs it, but the compiler refuses:\n{objection}")


def _expect_at_most(run: Launch, name: str, allowed: Tensor | int) -> None:
    loads = run.loads[name]
    limits = torch.as_tensor(allowed).expand_as(loads)
    for place in map(tuple, (loads > limits).nonzero()[:1].tolist()):
        what = f"{name.removesuffix('_ptr')}{list(place)}"
        found = f"The programs together load {what} {loads[place]} time(s)."
        expect(False, f"{found} The limit is {limits[place]}.")


def _expect_written(run: Launch, expected: Tensor) -> None:
    unwritten = (run.stores["out_ptr"] == 0).nonzero()[:1].tolist()
    expect(not unwritten, f"Nothing is stored in out{unwritten and unwritten[0]}.")
    for name, value in run.arguments.items():
        is_input = isinstance(value, Tensor) and name != "out_ptr"
        require(not (is_input and run.stores[name].any()), f"The kernel stores to {name}.")
    out = run.arguments["out_ptr"]
    if mismatch(expected.to(out.dtype), out):
        gaps = (out - expected).abs().nan_to_num(torch.inf)
        place = tuple(map(int, torch.unravel_index(gaps.argmax(), gaps.shape)))
        expect(False, f"out{list(place)} is {out[place]:.5g}, and should be {expected[place]:.5g}.")


# count_kernels


def _compile_both_ways(program: Program):
    code = inductor_code(program.function, *program.args)
    return lower(program.function, *program.args)[0], code


def _predicts(answer, program: Program) -> None:
    gm, code = program.prepared
    found = answer(gm)
    require(isinstance(found, tuple | list) and len(found) == 2, f"Return a pair, not {found!r}.")
    steps = ", ".join(code.steps) or "nothing"
    problem = f"You predicted {tuple(found)}, and Inductor makes {code.counts}: {steps}."
    expect(is_equal(tuple(found), code.counts), problem)


PREDICTS = Judge(_predicts, prepare=_compile_both_ways)


@count_kernels.case(PREDICTS)
def a_product_between_pointwise_ops(x, w):
    """No kernel reaches across a library call."""
    return (x.sin().cos() @ w).relu() * 2


@count_kernels.case(PREDICTS)
def reductions_and_pointwise_ops(x, b):
    """One kernel may hold several loops."""
    return (x.exp().sum(0) * b).softmax(-1)


@count_kernels.case(PREDICTS, weight=2)
def only_views_between_products(x, w):
    """A library call takes a view as it is."""
    return ((x @ w).T[1:] @ w.T).T


@count_kernels.case(PREDICTS)
def a_view_within_a_kernel(x, w):
    """A view starts no kernel, and it ends none."""
    return (x.sin().view(4, 64).cos().view(16, 16) @ w @ w @ w).T.reshape(-1)


@count_kernels.case(PREDICTS, weight=2)
def other_library_calls(x):
    """`sort` has two results, and picking one of them is no work."""
    return x.sin().sort().values.cumsum(0)


@count_kernels.case(PREDICTS, weight=2)
def additions_that_join_a_product(x, w, b):
    """The product may be either term of the sum."""
    return (b + (x @ w + b) @ w) @ w + x


@count_kernels.case(PREDICTS, weight=2)
def additions_that_do_not_join(x, w, b):
    """Only a tensor can be added, only straight to an `mm`, and only once."""
    y = (x @ w + 1) @ w
    return F.linear((y.T + b) @ w + b + b, w, b) + b


@count_kernels.case(PREDICTS)
def other_ops_and_other_products(x, w, b):
    """Only an addition joins a product, and only a product of two matrices."""
    return torch.bmm(((x @ w) * b)[None], w[None]) + b


# InductorHook

SCALING = """
def scale_products(gm, factor=1, shift=0):
    products = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.addmm.default)
    for node in products:
        node.kwargs = {"alpha": factor * 1.0, "beta": 1 + shift}
    return len(products)
"""
_CELLS = itertools.count()


def run_cell(source: str):
    """The function that a notebook's cell would define."""
    name, namespace = f"<a cell {next(_CELLS)}>", {"torch": torch}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), namespace)
    return namespace["scale_products"]


def compiled_with(a_hook, program, *args):
    """Compile as a new process would, which shares only the cache on disk with earlier ones."""
    with fresh_compiler():
        return torch.compile(program, options={"post_grad_custom_pre_pass": a_hook})(*args)


def _in_inductor(answer, program: Program) -> None:
    with without_vectors(), empty_cache():
        DIRECT.try_on(answer, program)


def _warm_up(program: Program) -> None:
    with without_vectors(), empty_cache():
        compiled_with(None, F.linear, torch.ones(2, 2), torch.ones(2, 2), torch.ones(2))


# Their programs call nothing but the library, so no time goes on compiling C++.
IN_INDUCTOR = replace(DIRECT, try_on=_in_inductor, prepare=_warm_up, kind="runs")
ON_ITS_OWN = DIRECT.gated("runs", opens=False)


@hook.case(IN_INDUCTOR)
def the_pass_runs_inside_inductor(Hook, x, w, b):
    """`__call__` gets a Graph, and the pass wants its module and the settings."""
    a_hook = Hook(run_cell(SCALING), factor=3)  # a pass that multiplies each product by `factor`
    expect_close(compiled_with(a_hook, F.linear, x, w, b), 3 * x @ w.T + b, "The result")
    expect_equal(a_hook.rewrites, 1, "rewrites")
    compiled_with(a_hook, lambda x, w, b: F.linear(F.linear(x, w, b), w, b), x, w, b)
    expect_equal(a_hook.rewrites, 3, "rewrites, after a second graph with two products")


@hook.case(IN_INDUCTOR)
def an_edit_is_seen_and_a_rerun_is_cached(Hook, x, w, b):
    """An edit may change no more than a number. A cell that is run again makes a new function."""
    compiled_with(Hook(run_cell(SCALING)), F.linear, x, w, b)
    edited = SCALING.replace("factor * 1.0", "factor * 2.0")
    result = compiled_with(Hook(run_cell(edited)), F.linear, x, w, b)
    expect_close(result, 2 * x @ w.T + b, "After the edit, the result")
    compiled_with(again := Hook(run_cell(edited)), F.linear, x, w, b)
    expect(again.rewrites == 0, "The same source missed the cache.")


@hook.case(ON_ITS_OWN, weight=2)
def settings_count_but_not_their_order(Hook):
    """Their order must not change the uuid. Each name and each value must."""
    a_pass = run_cell(SCALING)
    uuid = Hook(a_pass, factor=2, shift=3).uuid()
    expect_equal(Hook(a_pass, shift=3, factor=2).uuid(), uuid, "the uuid")
    for other in ({"factor": 3, "shift": 2}, {"factor": 2, "shift": 4}, {"factor": 2}):
        expect(Hook(a_pass, **other).uuid() != uuid, f"{other} gives the same uuid.")
    expect(Hook(a_pass, factor=2).uuid() != Hook(a_pass, shift=2).uuid(), "Names are ignored.")
    expect(Hook(a_pass, shift=2).uuid() != Hook(a_pass, shift="2").uuid(), "Types are ignored.")


@hook.case(ON_ITS_OWN)
def the_uuid_lasts(Hook):
    """Python's `hash` of a string differs from one process to the next."""
    a_hook = Hook(run_cell(SCALING), factor=2)
    uuid = a_hook.uuid()
    require(uuid is not None, "A uuid of None turns the cache off.")
    a_hook.rewrites += 1
    expect_equal(a_hook.uuid(), uuid, "the uuid after a rewrite")
    with patch("builtins.hash", lambda value, salted=hash: salted(value) ^ 1):
        expect_equal(Hook(run_cell(SCALING), factor=2).uuid(), uuid, "the uuid in another process")


# bias_gelu_kernel


def gelu_launch(kernel, x, bias, rows=4, columns=16) -> Launch:
    """Launch it as the contract says, and compare with eager."""
    out = torch.full(x.shape, torch.nan, dtype=x.dtype)
    grid = triton.cdiv(x.shape[0], rows), triton.cdiv(x.shape[1], columns)
    run = _launched(kernel, grid, x, bias, out, *x.shape, *x.stride(), ROWS=rows, COLUMNS=columns)
    _expect_written(run, F.gelu(x.double() + bias))
    return run


@gelu_kernel.case(x=wide(8, 32), bias=wide(32))
def whole_tiles(kernel, x, bias):
    """The first index of the grid counts tiles downwards, and the second across."""
    gelu_launch(kernel, x, bias, rows=4, columns=16)


@gelu_kernel.case(x=wide(7, 21), bias=wide(21), weight=2)
def tiles_over_both_edges(kernel, x, bias):
    """Every load and store needs a mask, that of the bias too."""
    gelu_launch(kernel, x, bias, rows=4, columns=16)


@gelu_kernel.case(x=wide(24, 16), bias=wide(12), weight=2)
def a_strided_input(kernel, x, bias):
    """The strides are those of x alone. `out` is contiguous."""
    gelu_launch(kernel, x[::2].T, bias, rows=8, columns=4)


@gelu_kernel.case(x=wide(32, 64, dtype=torch.half), bias=wide(64, dtype=torch.half), weight=2)
def float16_is_rounded_once(kernel, x, bias):
    """Convert each operand before you add them. A store converts back by itself."""
    run = gelu_launch(kernel, x, bias, rows=16, columns=64)
    expect_rounded_once(run.arguments["out_ptr"], F.gelu(x.double() + bias), "out")


@gelu_kernel.case(x=wide(12, 32), bias=wide(32), weight=2)
def each_element_is_loaded_once(kernel, x, bias):
    """A tile needs one row of the bias. Load that with pointers and a mask of one row."""
    run = gelu_launch(kernel, x, bias, rows=4, columns=16)
    _expect_at_most(run, "x_ptr", 1)
    _expect_at_most(run, "bias_ptr", len(x) // 4)


@gelu_kernel.case(x=wide(4, 16), bias=wide(16))
def the_gelu_compiles_for_a_gpu(kernel, x, bias):
    """A kernel can use its arguments, literal numbers, `tl`, and other @triton.jit functions."""
    _expect_compiles(gelu_launch(kernel, x, bias))


# triton_bias_gelu


def gelu_call(op, x, bias) -> Launch:
    """Call the op and compare with eager. Return its launch."""
    with recording() as launches:
        out = op(x, bias)
    expect_close(out, F.gelu(x.double() + bias).to(x.dtype), "The result")
    require(len(launches) == 1, f"Expected one launch, and there were {len(launches)}.")
    expect(out.is_contiguous(), "The result is not contiguous.")
    (run,) = launches
    stored = run.arguments["out_ptr"][run.stores["out_ptr"] > 0]
    same = not mismatch(out.flatten().sort().values, stored.to(out.dtype).sort().values)
    require(same, "The result does not come from the launch, which stored other values or none.")
    return run


LAUNCHES, AFTERWARDS = DIRECT.gated("launch", opens=True), DIRECT.gated("launch", opens=False)


@gelu_op.case(LAUNCHES, x=wide(2, 9, 70), bias=wide(70))
def a_batch_of_sequences(op, x, bias):
    """The kernel sees a matrix of 18 rows, and the grid has to cover all of it."""
    run = gelu_call(op, x, bias)
    expect_equal(run.grid[:2], (2, 2), "the grid")
    run = gelu_call(op, x[:, :8, :64], bias[:64])
    expect_equal(run.grid[:2], (1, 1), "the grid for 16 rows of 64")


@gelu_op.case(LAUNCHES, x=wide(16, 5), bias=wide(32), weight=2)
def operands_that_are_views(op, x, bias):
    """The kernel takes the strides of x. It takes none for the bias or for the result."""
    run = gelu_call(op, x.T, bias[::2])
    expect(run.arguments["x_ptr"].data_ptr() == x.data_ptr(), "x was copied.")
    run = gelu_call(op, x.view(2, 8, 5)[..., :3], bias[:3])
    expect(run.arguments["x_ptr"].data_ptr() == x.data_ptr(), "A slice of a batch was copied.")


@gelu_op.case(LAUNCHES, x=wide(3, 2, 8, dtype=torch.half), bias=wide(8, dtype=torch.half))
def other_ranks(op, x, bias):
    """Some batches cannot be viewed as a matrix. A vector is a matrix of one row."""
    gelu_call(op, x.transpose(0, 1), bias)
    gelu_call(op, x[0, 0], bias)


@gelu_op.case(AFTERWARDS)
def no_elements(op, x, b):
    """With no elements, a size of -1 in a reshape could stand for anything."""
    expect_close(op(x[:0], b), x[:0], "With no rows, the result")
    expect_close(op(x[:, :0], b[:0]), x[:, :0], "With no columns, the result")


@gelu_op.case(AFTERWARDS)
def the_result_is_on_the_device_of_x(op, x, b):
    """`torch.empty` makes a tensor on the default device, which on a GPU is not that of x."""
    with torch.device("meta"):  # the default device, inside this block
        results = body_of(op)(x, b), body_of(op)(x[:0], b)
    expect_equal([out.device for out in results], [x.device] * 2, "the devices")


@gelu_op.case(AFTERWARDS)
def a_bias_that_does_not_fit(op, x, b):
    """A kernel checks nothing, so its launcher must."""
    for bias in (b[:8], b[:1], b[None], x, b.half()):
        expect_error(ValueError, op, x, bias)


# absorb_tile


@triton.jit
def _absorbing(scores_ptr, values_ptr, top_ptr, total_ptr, out_ptr, tiles, absorb: tl.constexpr):
    rows, keys = tl.arange(0, 16), tl.arange(0, 32)
    features = tl.arange(0, 16)[None, :]
    top = tl.full([16], float("-inf"), tl.float32)
    total, weighted = tl.zeros([16], tl.float32), tl.zeros([16, 16], tl.float32)
    for tile in range(tiles):
        scores = tl.load(scores_ptr + (rows[:, None] * tiles + tile) * 32 + keys[None, :])
        values = tl.load(values_ptr + (tile * 32 + keys[:, None]) * 16 + features)
        top, total, weighted = absorb(scores, values, top, total, weighted)
    tl.store(top_ptr + rows, top)
    tl.store(total_ptr + rows, total)
    tl.store(out_ptr + rows[:, None] * 16 + features, weighted)


def absorb_in_turn(absorb, scores, values) -> Launch:
    """Feed it 16 queries' scores in tiles of 32 keys, and compare with the definitions."""
    found = torch.empty(16), torch.empty(16), torch.empty(16, 16)
    run = _launched(_absorbing, (1,), scores, values, *found, len(values) // 32, absorb)
    top = scores.amax(1)
    weights = (scores - top[:, None]).exp().nan_to_num(0)
    expect_close(found[0], top, "top")
    expect_close(found[1], weights.sum(1), "total")
    expect_close(found[2].to(values.dtype), (weights @ values.float()).to(values.dtype), "weighted")
    return run


TILES: dict[str, Any] = {"scores": wide(16, 96), "values": normal(96, 16)}


@absorb_tile.case(**TILES)
def three_tiles(absorb, scores, values):
    """When a row's top rises, both of its old sums must shrink."""
    absorb_in_turn(absorb, scores, values)


@absorb_tile.case(**TILES)
def scores_far_from_zero(absorb, scores, values):
    """The exponential of 100 overflows. The top must never fall."""
    absorb_in_turn(absorb, scores + torch.linspace(200, -200, 96), values)
    absorb_in_turn(absorb, scores - 300, values)


@absorb_tile.case(**TILES, weight=2)
def rows_that_have_met_no_key(absorb, scores, values):
    """Such a row keeps a top of -inf and sums of 0. What is -inf minus -inf?"""
    scores[:8, :32] = scores[0] = scores[9, 32:] = -torch.inf
    absorb_in_turn(absorb, scores, values)


@absorb_tile.case(**TILES, weight=2)
def values_in_float16_on_a_gpu(absorb, scores, values):
    """Both operands of `tl.dot` must have one dtype. Its result is float32."""
    _expect_compiles(absorb_in_turn(absorb, scores, values.half()))


# flash_attention_kernel


def attend(kernel, qkv, lengths, causal, queries=16, keys=16) -> Launch:
    """Launch it as the contract says, and compare with SDPA."""
    (q, k, v), (B, T, D) = (t.clone() for t in qkv), qkv.shape[1:]
    out, lengths = torch.full_like(q, torch.nan), torch.tensor(lengths, dtype=torch.int32)
    blocks = {"D": D, "QUERIES": queries, "KEYS": keys, "CAUSAL": causal}
    grid = B, triton.cdiv(T, queries)
    # Not the usual 1 / sqrt(D), which a kernel could work out for itself.
    run = _launched(kernel, grid, q, k, v, lengths, out, 2 * D**-0.5, T, **blocks)
    _expect_written(run, padded_attention(2 * q.double(), k.double(), v.double(), lengths, causal))
    return run


def expect_few_loads(run: Launch) -> None:
    given, positions = run.arguments, torch.arange(run.arguments["T"])
    lengths, firsts = given["lengths_ptr"][:, None], positions[:: given["QUERIES"]]
    # For each block of queries and each key: whether the block has a use for that key's tile.
    tiles = positions - positions % given["KEYS"]
    in_reach = (tiles < firsts[:, None] + given["QUERIES"]) | (not given["CAUSAL"])
    programs = (firsts < lengths).long() @ in_reach.long()
    real = positions < lengths
    _expect_at_most(run, "q_ptr", real[..., None].long())
    for name in ("k_ptr", "v_ptr"):
        _expect_at_most(run, name, (programs * real)[..., None])


def sequences(count: int, length: int, width: int = 16, dtype=torch.float32):
    return normal(3, count, length, width, dtype=dtype)


def any_lengths(count: int, most: int):
    return lambda: [random.randint(1, most) for _ in range(count)]


@attention.case(qkv=sequences(2, 32))
def whole_blocks(kernel, qkv):
    """The first index of the grid is the sequence, and the second the block of queries."""
    attend(kernel, qkv, lengths=[32, 32], causal=False)


@attention.case(qkv=sequences(1, 48))
def causal_blocks(kernel, qkv):
    """A query attends to its own position too."""
    attend(kernel, qkv, lengths=[48], causal=True)


@attention.case(qkv=sequences(2, 21), weight=2)
def a_last_block_that_is_not_full(kernel, qkv):
    """A key that was loaded as zeros has a score of 0, and that is not a weight of 0."""
    attend(kernel, qkv, lengths=[21, 21], causal=False)


@attention.case(qkv=sequences(4, 37), weight=2)
def ragged_lengths(kernel, qkv):
    """The padding of `out` must be written too, with zeros, even if a sequence is empty."""
    attend(kernel, qkv, lengths=[37, 5, 0, 16], causal=False)
    attend(kernel, qkv, lengths=[1, 20, 33, 0], causal=True)


@attention.case(qkv=sequences(1, 20))
def scores_far_below_zero(kernel, qkv):
    """What is the top before the first tile? And the score of a key that is masked?"""
    qkv[:2] = qkv[:2].round()
    qkv[0, ..., 0], qkv[1, ..., 0] = 16, -16
    attend(kernel, qkv, lengths=[20], causal=True)
    qkv[0, ..., 0], qkv[1, ..., 0] = 1000, -1000 - torch.arange(20.0)
    attend(kernel, qkv, lengths=[20], causal=True)


@attention.case(qkv=sequences(1, 70, width=32), weight=2)
def blocks_of_unequal_sizes(kernel, qkv):
    """The diagonal can cross several tiles of keys, or a part of one."""
    attend(kernel, qkv, lengths=[67], causal=True, queries=32, keys=16)
    attend(kernel, qkv, lengths=[67], causal=True, queries=16, keys=32)


@attention.case(qkv=sequences(3, 48), weight=2)
def no_loads_for_padding(kernel, qkv):
    """Padding is never loaded, and a block that holds nothing else needs no keys."""
    expect_few_loads(attend(kernel, qkv, lengths=[40, 9, 16], causal=False))


@attention.case(qkv=sequences(1, 64), weight=2)
def no_loads_above_the_diagonal(kernel, qkv):
    """Masking a tile's scores does not save its loads. Where can the loop stop?"""
    expect_few_loads(attend(kernel, qkv, lengths=[64], causal=True))


@attention.case(qkv=sequences(1, 20, dtype=torch.half), weight=2)
def float16_attention_compiles_for_a_gpu(kernel, qkv):
    """`q * scale` is float32 on a GPU. A variable must keep its dtype and shape through a loop."""
    for causal in (False, True):
        _expect_compiles(attend(kernel, qkv, lengths=[18], causal=causal))
