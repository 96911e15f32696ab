"""Visible cases of lab 11."""

import weakref

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from course_utils.graphs import op_name
from course_utils.harness.expect import expect_close, expect_equal, require
from course_utils.harness.inputs import normal, weight
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.lowered import behaves, declines, decoder, frozen, lowered, rewrites
from course_utils.judges.passes import Tracer
from course_utils.judges.provenance import without_the_compiler
from course_utils.serving.collectives import all_reduce
from course_utils.serving.kernels import dequantize, quantize, write_cache
from course_utils.serving.lowering import inference_backend, lower_and_watch_freezing
from course_utils.torch_private import fresh_compiler


class State(nn.Module):
    """A parameter and two buffers, all of one shape."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(6, 8))
        self.total = nn.Buffer(torch.randn(6, 8))
        self.cache = nn.Buffer(torch.randn(6, 8))


FOLDERS = (
    "torch._inductor.constant_folding:ConstantFolder",
    "torch.fx.experimental.const_fold:split_const_subgraphs",
)

LAB = Lab(
    "11_freezing",
    makers={
        **dict.fromkeys(("x", "y"), normal(6, 8)),
        **dict.fromkeys(("u", "v", "w"), weight(4, 8)),
        **dict.fromkeys(("a", "b"), weight(4)),
        "q": lambda: (torch.randperm(256) - 128).to(torch.int8),
        "state": State,
        **decoder(),
    },
)
predict_kept = LAB.exercise("predict_kept", points=1)
box_frozen = LAB.exercise("box_frozen", points=2)
find_constants = LAB.exercise("find_constants", points=3, forbids=FOLDERS)
fold_constants = LAB.exercise("fold_constants", points=3, forbids=FOLDERS)
merge_linears = LAB.exercise("merge_linears", points=5)
lift_quantize = LAB.exercise("lift_quantize", points=3)
combine_quantize = LAB.exercise("combine_quantize", points=3)
LAB.question("why_this_order", points=2)


# predict_kept


def _as_torch_does(predict, program: Program) -> None:
    gm, kept = program.prepared
    tensors = sum(isinstance(arg, Tensor) for arg in program.args)
    with without_the_compiler():
        found = predict(gm, len(gm.graph.find_nodes(op="placeholder")) - tensors)
    expect_equal(found, kept, "the positions of the inputs that are kept")


AS_TORCH_DOES = Judge(
    _as_torch_does,
    caption="The model's tensors come first, in the order of their first use.",
    prepare=lambda program: lower_and_watch_freezing(program.function, *program.args),
)


@predict_kept.case(AS_TORCH_DOES)
def weights_that_are_only_read(state, x, y):
    """Buffers are frozen as parameters are. The other inputs are always kept."""
    return x * state.weight + state.total * y


@predict_kept.case(AS_TORCH_DOES, weight=2)
def a_buffer_that_is_written(state, x):
    """Look at the `copy_` calls. A weight that is only copied from is frozen."""
    state.total.copy_(state.weight)
    state.cache.add_(x)
    return x.sin()


@predict_kept.case(AS_TORCH_DOES, weight=2)
def a_view_of_a_weight_is_returned(state, x):
    """A view counts, however many steps away it is. A copy does not."""
    return state.total.clone(), state.weight.t()[1:], x.sin()


@predict_kept.case(AS_TORCH_DOES)
def a_number_is_returned(state, x):
    """Only a tensor has memory."""
    return (x * state.weight).argmax().item(), state.total.t()


@predict_kept.case(AS_TORCH_DOES, **decoder(flat=True, fused=True))
def the_caches_of_the_decoder(model, tokens, positions):
    """Each layer writes to two buffers."""
    return model(tokens, positions)


# box_frozen


@box_frozen.case()
def the_kept_inputs_are_passed_on(box_frozen):
    """`run` takes them as separate arguments, and its result is the result."""
    boxed = box_frozen(lambda *kept: kept, [1, 3])
    expect_equal(boxed(["w", "cache", "b", "x"]), ("cache", "x"), "the first result")
    expect_equal(boxed(["w", "cache", "b", "y"]), ("cache", "y"), "the second result")


@box_frozen.case(weight=2)
def the_list_is_empty_while_the_graph_runs(box_frozen):
    """Empty the caller's own list before the call, and keep no copy of the whole of it."""
    inputs = [torch.ones(2), torch.ones(3)]
    dropped, found = weakref.ref(inputs[0]), []
    box_frozen(lambda x: found.append((len(inputs), dropped() is None)), [1])(inputs)
    expect_equal(found, [(0, True)], "the list's length, and whether the other input was freed,")


@box_frozen.case(weight=2)
def inside_a_real_backend(box_frozen, state, x):
    """aot_autograd passes a list only to a function whose `_boxed_call` is true."""

    def program(x):
        write_cache(state.cache, x[:1], torch.arange(1))
        return x * state.weight + state.cache

    def compiler(gm, freeze):
        kept = freeze()
        return box_frozen(gm, kept)

    with torch.no_grad(), fresh_compiler():
        compiled = torch.compile(program, backend=inference_backend(compiler, freezing=True))
        expect_close(compiled(x), program(x), "The result")


# find_constants


def finds(*names: str, trace: Tracer = lowered, **options) -> Judge:
    """The answer is the calls of these ops."""

    def try_on(answer, program: Program) -> None:
        gm, _ = program.prepared
        before, found = gm.code, answer(gm, **options)
        require(isinstance(found, set | frozenset), f"Expected a set, got {found!r}.")
        require(gm.graph.python_code("self").src == before, "The graph has been changed.")
        listed = sorted(op_name(node) or node.op for node in found)
        expect_equal(listed, sorted(names), "the calls found")

    settings = [f"{key} is {value}." for key, value in options.items()]
    caption = " ".join(["The parameters are frozen."] * (trace is frozen) + settings)
    return Judge(try_on, caption=caption, prepare=trace)


@find_constants.case(finds("iota", "mul", "cos"))
def a_table_made_from_a_size(x):
    """`arange` is lowered to `iota`. It has no input nodes, so all of them are constant."""
    return x * (torch.arange(8) * 0.5).cos()


@find_constants.case(finds("iota", "add", trace=frozen))
def a_weight_and_a_table(x, w):
    """A `get_attr` node is a constant input. It is no call, so it is not in the result."""
    return x[:4] * (w + torch.arange(8))


@find_constants.case(finds("full"), weight=2)
def a_random_draw(x):
    """It has to be made again on each call, and so has all that depends on it."""
    return x + (torch.rand(8) + torch.ones(8)).exp()


@find_constants.case(finds("full"))
def a_collective(x):
    """The other ranks' tensors are not known here. `has_effect` covers this too."""
    return x * all_reduce(torch.ones(8))


@find_constants.case(finds("iota"), weight=2)
def a_table_that_is_returned(x):
    """Every call of the graph must give the caller a new tensor."""
    return x.sin(), torch.arange(8).neg()[1:]


@find_constants.case(finds("iota", "unsqueeze", "neg", allowance=20), weight=2)
def a_table_that_is_too_large(x):
    """Compare with the allowance plus the inputs. What reads a refused node is not constant."""
    line = torch.arange(8)
    return x * (line[:, None] - line).sum(0) * line.neg()


@find_constants.case(finds("iota", "add", "neg", allowance=8, trace=frozen))
def a_large_result_of_large_inputs(x, w):
    """Folding these adds nothing to what is stored. The `arange` is just within the limit."""
    return x[:4] * (w + torch.arange(8)).neg()


@find_constants.case(finds("iota", "neg", "full", "cat", allowance=8), weight=2)
def inputs_inside_a_list(x):
    """`all_input_nodes` finds them. Add up the elements of all of them."""
    line = torch.arange(8)
    minus = -line
    return torch.cat([x[0], minus]), x.view(2, 24) * torch.cat([line, torch.ones(8), minus])


# fold_constants


@fold_constants.case(rewrites(1, calls=1))
def a_chain_becomes_one_tensor(x):
    """Run all three calls, and store only the last."""
    return x * (torch.arange(8) * 0.5).cos()


@fold_constants.case(rewrites(3, calls=3), weight=2)
def values_along_the_way_are_used_too(x):
    """Store a value if any of its users is not constant, even if others are."""
    line = torch.arange(8, dtype=torch.int16)
    wave = line.sin()
    return (x + line) * wave - wave.exp().flip(0)


@fold_constants.case(rewrites(2, calls=2))
def a_call_with_several_results(x):
    """The list is a value like any other, and `getitem` a call like any other."""
    low, high = torch.arange(16).split(8)
    return x * low + high


@fold_constants.case(rewrites(1, frozen, cat=0, calls=1), weight=2, w=weight(8, 4))
def a_weight_that_is_padded(x, w):
    """`constant_of` gives a weight's real tensor. Nodes may stand inside a list."""
    return x @ torch.cat([w, torch.ones(8, 2)], dim=1)


@fold_constants.case(rewrites(10, cos=0, iota=0), weight=2)
def the_tables_of_the_decoder(model, tokens, positions):
    """Each layer has sines, cosines, the numbers of its slots, and two scalars for its mask."""
    return model(tokens, positions)


@fold_constants.case(behaves(), weight=2)
def noise_and_a_returned_table(x):
    """Fold only what `find_constants` allows."""
    return x + torch.randn(8), torch.ones(3)


# merge_linears


@merge_linears.case(rewrites(1, frozen, mm=1))
def two_layers_on_one_input(x, v, w):
    """One wide product, and a slice of its columns for each of the old ones."""
    return F.linear(x, v) * F.linear(x, w)


@merge_linears.case(rewrites(1, frozen, mm=1), weight=2, u=weight(10, 8), w=weight(2, 8))
def three_of_different_widths(x, u, v, w):
    """Many models have fewer keys and values than queries."""
    return F.linear(x, u).sin(), F.linear(x, v).view(-1).cos(), F.linear(x, w).exp()


@merge_linears.case(rewrites(1, frozen, addmm=1, mm=0), weight=2)
def layers_with_biases(x, v, w, a, b):
    """The call is `addmm(bias, x, weight)`. The biases are joined too."""
    return F.linear(x, v, a) - F.linear(x, w, b)


@merge_linears.case(rewrites(2, frozen, mm=3))
def two_inputs_and_a_layer_on_its_own(x, y, u, v, w):
    """Count the groups of two or more."""
    return F.linear(x, u) * F.linear(y, v) + F.linear(x, w) * F.linear(y, u) + F.linear(-x, u)


@merge_linears.case(rewrites(4, frozen, mm=9), weight=2, **decoder(flat=True, fused=True))
def the_projections_of_the_decoder(model, tokens, positions):
    """Q, K and V are one group in each layer. Gate and up are another."""
    return model(tokens, positions)


@merge_linears.case(rewrites(2, frozen, mm=2), u=weight(8, 8), c=weight(4, 8))
def a_merged_layer_feeds_another_group(x, u, v, w, c):
    """By the time you merge the second group, its input has been replaced."""
    hidden = F.linear(x, u)
    return F.linear(x, c) * F.linear(hidden, v) * F.linear(hidden, w)


@merge_linears.case(declines(frozen))
def a_bias_that_is_not_frozen(x, y, v, w, a):
    """Its cat could not be folded."""
    return F.linear(x, v, a) * F.linear(x, w, y[0, :4])


@merge_linears.case(declines(), weight=2)
def weights_that_are_not_frozen(x, v, w):
    """The cat would copy both weights on every call."""
    return F.linear(x, v) * F.linear(x, w)


@merge_linears.case(behaves(frozen))
def one_with_a_bias_and_one_without(x, v, w, a):
    """Group by the op as well as by the input."""
    return F.linear(x, v) * F.linear(x, w, a)


@merge_linears.case(behaves(frozen), weight=2)
def both_are_returned(x, v, w):
    """Two slices of one tensor are not the same as two tensors."""
    return F.linear(x, v), F.linear(x, w)


@merge_linears.case(behaves(frozen), c=weight(6, 4), d=weight(1))
def not_quite_linear_layers(x, y, v, w, a, b, c, d):
    """`addmm` also takes factors, and any bias that can be broadcast."""
    scaled = torch.addmm(a, x, v.t(), alpha=2) * torch.addmm(b, x, w.t())
    return scaled, torch.addmm(c, y, v.t()) * torch.addmm(d, y, w.t()) * F.linear(y, v, a)


# lift_quantize


@lift_quantize.case(rewrites(1, quantize=(6, 8)))
def above_a_transpose(x):
    """Quantise x with the same scale and zero, and transpose the result."""
    return quantize(x.t(), 0.05, 3).int()


@lift_quantize.case(rewrites(1, quantize=(6, 8)), weight=2)
def above_a_chain(x):
    """The views are applied to the int8 tensor in their old order. That is one call moved."""
    return quantize(x.view(2, 3, 8).permute(2, 0, 1).unsqueeze(0), 0.02, -5).int()


@lift_quantize.case(rewrites(1, quantize=(6, 8)))
def the_view_has_another_user(x):
    """That user needs the floats, so make new views and leave the old ones as they are."""
    wide = x.expand(3, 6, 8)
    return quantize(wide, 0.05, 0).int(), wide.sin()


@lift_quantize.case(rewrites(1, quantize=(2, 8)), weight=2)
def not_above_a_slice(x):
    """Above it there are three times as many elements to quantise."""
    return quantize(x[:2].t(), 0.05, 0).int(), quantize(x[2:4], 0.05, 0).int()


@lift_quantize.case(rewrites(6, quantize=(1, 6, 32)), weight=2, **decoder(quantized=True))
def the_inputs_of_the_int8_layers(model, tokens, positions):
    """Three in each layer, and all reach the result of the norm."""
    return model(tokens, positions)


@lift_quantize.case(behaves(), x=normal(6, 8, dtype=torch.float16))
def a_view_as_another_dtype(x):
    """This view changes the values. It is not in `WHOLE_VIEWS`."""
    return quantize(x.view(torch.bfloat16), 0.01, 0).int()


@lift_quantize.case(declines())
def a_result_that_is_returned(x):
    """The caller would get a view in which three elements share each byte."""
    return quantize(x.expand(3, 6, 8), 0.05, 0)


# combine_quantize


@combine_quantize.case(rewrites(2, quantize=2))
def the_same_three_times(x, y):
    """One call for each input is enough."""
    first, second, third = (quantize(x, 0.05, 0) for _ in range(3))
    return first.int() * second + third + quantize(y, 0.05, 0)


@combine_quantize.case(rewrites(2, quantize=0))
def there_and_back(q):
    """The int8 values are those that went into the `dequantize`, which stays for its other user."""
    x, wide = dequantize(q, 0.1, 7, torch.float32), dequantize(q, 0.3, 0, torch.float64)
    return quantize(x, 0.1, 7).int(), x.sum(), quantize(wide, 0.3, 0).int()


@combine_quantize.case(rewrites(1, quantize=1))
def only_the_first_is_returned(x):
    """A call that escapes is not replaced, but it can still replace another."""
    return quantize(x, 0.05, 0), quantize(x, 0.05, 0).int()


@combine_quantize.case(rewrites(2, quantize=4), **decoder(quantized=True, flat=True))
def the_queries_and_values_of_the_decoder(model, tokens, positions):
    """The keys are quantised after a transpose, so they are no duplicate yet."""
    return model(tokens, positions)


@combine_quantize.case(behaves(), weight=2)
def other_scales_and_zeros(x):
    """These are three different tensors."""
    return quantize(x, 0.05, 0).int(), quantize(x, 0.1, 0).int(), quantize(x, 0.05, 9).int()


@combine_quantize.case(behaves(), weight=2)
def back_with_another_scale_or_zero(q):
    """That is a conversion between two formats."""
    x = dequantize(q, 0.1, 7, torch.float32)
    return quantize(x, 0.2, 7).int(), quantize(x, 0.1, 0).int()


@combine_quantize.case(behaves(), weight=2)
def there_and_back_in_half_precision(q):
    """bfloat16 rounds some values to their neighbours. float16 cannot hold the largest here."""
    large = quantize(dequantize(q, 1000.0, 0, torch.float16), 1000.0, 0).int()
    return large, quantize(dequantize(q, 0.08, -128, torch.bfloat16), 0.08, -128).int()


@combine_quantize.case(behaves())
def duplicates_that_are_returned(x, q):
    """Each must keep memory of its own."""
    again = quantize(dequantize(q, 0.1, 0, torch.float32), 0.1, 0)
    return quantize(x, 0.05, 0), quantize(x, 0.05, 0), again
