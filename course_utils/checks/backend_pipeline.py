"""Visible cases of lab 10."""

import torch
import torch.nn.functional as F
from torch.fx import GraphModule

from course_utils.graphs import NamedPass, Stage, add_call, aten, calls, find_calls, shape_of, tidy
from course_utils.harness.expect import expect, expect_equal, expect_error, require
from course_utils.harness.inputs import normal
from course_utils.harness.labs import Lab
from course_utils.judges.lowered import behaves, declines, decoder, rewrites
from course_utils.judges.passes import expect_miscompile_of
from course_utils.serving.lowering import lower
from course_utils.torch_private.inductor import write_in_place


def a_graph() -> GraphModule:
    return lower(lambda x: x.sin().sum(0).exp(), torch.ones(2, 3))[0]


LAB = Lab(
    "10_backend_pipeline",
    makers={
        **dict.fromkeys(("x", "y", "z"), normal(6, 8)),
        **dict.fromkeys(("h", "k"), normal(6, 8, dtype=torch.bfloat16)),
        "w": normal(8),
        "n": lambda: torch.randint(2**26, 2**30, (6, 8)),
        "gm": a_graph,
        **decoder(),
    },
)
run_pipeline = LAB.exercise("run_pipeline", points=3)
remove_noops = LAB.exercise(
    "remove_noops", points=3, forbids=("torch._inductor.fx_passes.post_grad:remove_noop_ops",)
)
sink_views = LAB.exercise("sink_views", points=3)
remove_redundant = LAB.exercise(
    "remove_redundant",
    points=3,
    forbids=(
        f"{__name__}:merge_repeats",
        "torch._functorch.compile_utils:fx_graph_cse",
        "torch.fx.passes.dialect.common.cse_pass:CSEPass",
    ),
)
fuse_swiglu = LAB.exercise("fuse_swiglu", points=2)
fuse_norms = LAB.exercise("fuse_norms", points=4)
break_the_order = LAB.exercise("break_the_order", points=2)
LAB.question("what_patterns_miss", points=2)


# run_pipeline


def replacing(old: str, new: str) -> NamedPass:
    """A pass named "old to new", which replaces the calls of one ATen op with another."""

    def run(gm: GraphModule) -> int:
        nodes = find_calls(gm, getattr(aten, old).default)
        for node in nodes:
            node.replace_all_uses_with(add_call(node, getattr(aten, new).default, *node.args))
        tidy(gm)
        return len(nodes)

    return NamedPass(f"{old} to {new}", run)


def sum_the_other_way(gm: GraphModule) -> int:
    """Changes the shapes of two nodes, and leaves their example values as they were."""
    find_calls(gm, aten.sum.dim_IntList)[0].update_arg(1, [1])
    gm.recompile()
    return 1


def report(stages, *fields: str) -> list:
    is_report = isinstance(stages, list) and all(isinstance(stage, Stage) for stage in stages)
    require(is_report, f"Expected a list of Stage records, got {stages!r}.")
    return [tuple(getattr(stage, field) for field in fields) for stage in stages]


@run_pipeline.case()
def passes_run_in_order(run_pipeline, gm):
    """A pass that `switches` does not name is on. One that finds nothing is still reported."""
    passes = [replacing("sin", "cos"), replacing("cos", "neg"), replacing("abs", "sin")]
    found = report(run_pipeline(gm, passes, {}), "name", "rewrites")
    expect_equal(found, [("sin to cos", 1), ("cos to neg", 1), ("abs to sin", 0)], "the stages")


@run_pipeline.case()
def one_is_switched_off(run_pipeline, gm):
    """A pass that is off does not run, and has no stage."""
    passes = [replacing("sin", "cos"), replacing("exp", "neg")]
    stages = run_pipeline(gm, passes, {"sin to cos": False, "exp to neg": True})
    expect_equal(report(stages, "name"), [("exp to neg",)], "the stages")
    expect("aten.sin" in gm.code, "The pass that is off has run.")


@run_pipeline.case()
def a_misspelt_switch(run_pipeline, gm):
    """Check all the switches before the first pass runs, whether they say True or False."""
    before = gm.code
    for setting in (False, True):
        expect_error(ValueError, run_pipeline, gm, [replacing("sin", "cos")], {"sine": setting})
    expect(gm.code == before, "A pass ran before the error was raised.")


@run_pipeline.case(weight=2)
def what_the_observer_saw(run_pipeline, gm):
    """Each pass needs a new observer, and it must be made inside `observing()`."""
    stages = run_pipeline(gm, [replacing("sin", "cos"), replacing("exp", "neg")], {})
    expected = [({"cos_default"}, {"sin"}), ({"neg_default"}, {"exp"})]
    expect_equal(report(stages, "created", "erased"), expected, "the nodes created and erased")


@run_pipeline.case()
def the_code_after_each_pass(run_pipeline, gm):
    """A stage holds `gm.code` as its own pass left it."""
    stages = run_pipeline(gm, [replacing("sin", "cos"), replacing("cos", "neg")], {})
    has_cos = ["aten.cos" in code for (code,) in report(stages, "code")]
    expect_equal(has_cos, [True, False], "whether each stage's code has a cos")


@run_pipeline.case(weight=2)
def the_next_pass_sees_the_new_shapes(run_pipeline, gm):
    """Propagate straight after a pass that `changes_shapes`, and not only at the end."""
    seen = []
    look = NamedPass("look", lambda gm: seen.append(shape_of(calls(gm)[-1])) or 0)
    run_pipeline(gm, [look, NamedPass("turn", sum_the_other_way, changes_shapes=True), look], {})
    expect_equal(seen, [(3,), (2,)], "the shapes before and after the turn")


# remove_noops


@remove_noops.case(rewrites(2, reshape=1))
def three_reshapes_in_a_row(x):
    """The last one can read x itself. Return the number of calls that have gone."""
    return x.view(8, 6).view(2, 24).view(48).sin()


@remove_noops.case(rewrites(2, reshape=0))
def a_reshape_there_and_back(x):
    """After shortening the chain, see whether what is left does anything. Its -1 is no size."""
    return x.view(48).view(6, -1).sin()


@remove_noops.case(rewrites(1, reshape=1))
def the_middle_of_a_chain_is_in_use(x):
    """The first reshape stays for its other user. The second still need not go through it."""
    middle = x.view(8, 6)
    return middle.sin(), middle.view(6, 8).cos()


@remove_noops.case(rewrites(2, clone=0, convert_element_type=0))
def copies_that_change_nothing(x):
    """A cast to the dtype that the tensor already has is a copy too."""
    return x.clone().sin() + x.to(torch.float32, copy=True).cos()


@remove_noops.case(rewrites(2, convert_element_type=0))
def to_a_wider_float_and_back(h):
    """Every bfloat16 value is a float32 value, so nothing is lost on the way."""
    return h.float().bfloat16().sin()


@remove_noops.case(rewrites(1, clone=0, convert_element_type=1))
def a_copy_of_a_wider_float(h):
    """Rule 3 applies to the copy, although its source is a cast that rule 4 would look through."""
    return h.float().clone().sin()


@remove_noops.case(rewrites(16))
def the_idle_views_of_the_decoder(model, tokens, positions):
    """Each linear layer has a reshape on both sides, next to those that the model asks for."""
    return model(tokens, positions)


@remove_noops.case(behaves(), weight=2)
def to_a_narrower_float_and_back(x):
    """This pair rounds, and the program may want it to."""
    return x.bfloat16().float().sin()


@remove_noops.case(behaves())
def between_integers_and_floats(n, x):
    """float32 has only 24 bits for the digits, and an integer has none for a fraction."""
    return n.float().long() % 7, x.long().float().sin()


@remove_noops.case(declines(), n=lambda: torch.randint(99, (6, 8), dtype=torch.int16))
def from_an_integer_to_a_wider_float(n):
    """Rule 4 asks for a floating dtype on both sides of the first cast."""
    return n.float().short() + 1


@remove_noops.case(behaves(), g=lambda: 1e6 * torch.randn(6, 8).bfloat16())
def two_floats_of_one_size(g):
    """Neither float16 nor bfloat16 holds all the values of the other."""
    return g.half().bfloat16().abs()


@remove_noops.case(behaves(), weight=2)
def a_copy_that_is_returned(x, h):
    """The caller may write to the result, and does not expect x to change. Ask `escapes`."""
    return x.clone().t(), h.float().bfloat16()


@remove_noops.case(behaves())
def a_copy_that_changes_the_strides(x):
    """This clone is the work of `contiguous`, and the next op cannot do without it."""
    return x.t().contiguous().view(torch.int16) + 1


# sink_views


@sink_views.case(rewrites(1, sin=(6, 8)))
def one_op_below_a_view(x):
    """Apply the op to the view's source, and reshape its result."""
    return x.view(2, 3, 8).sin()


@sink_views.case(rewrites(3, sin=(6, 8), add=(6, 8), exp=(6, 8), reshape=1))
def a_view_sinks_as_far_as_it_can(x):
    """Go through the graph in order. The reshape that you have just added can sink again."""
    return (x.view(2, 3, 8).sin() + 1).exp()


@sink_views.case(rewrites(2, add=(6, 8), mul=(6, 8), reshape=1))
def two_views_become_one(x, y):
    """Keep the op's keyword arguments. A node that is both operands has one user."""
    total = torch.add(x.view(2, 3, 8), y.view(2, -1, 8), alpha=3)
    return total * total


@sink_views.case(rewrites(1, mul=(6, 8)), weight=2)
def a_vector_beside_the_view(x, w):
    """A vector is broadcast along the last dimension, which this reshape keeps."""
    return w * x.view(2, 3, 8)


@sink_views.case(rewrites(4))
def the_views_inside_the_norms(model, tokens, positions):
    """Four of the decoder's five norms have a view just before the product with the weight."""
    return model(tokens, positions)


@sink_views.case(declines())
def a_view_with_two_users(x):
    """Moving it past one of them would put a view into the middle of a pattern."""
    view = x.view(2, 3, 8)
    return view.sin(), view.sum(0)


@sink_views.case(behaves(), y=normal(3, 2, 8))
def views_of_two_shapes(x, y):
    """The operands fit each other only after they have been reshaped."""
    return x.view(2, 3, 8) + y.view(2, 3, 8)


@sink_views.case(behaves(), x=normal(1, 48), w=normal(6))
def the_last_dimension_changes(x, w):
    """The vector fits the view, and not its source."""
    return x.view(8, 6) * w


@sink_views.case(behaves(), weight=2, y=normal(3, 8))
def a_matrix_beside_the_view(x, y):
    """Every operand of two dimensions or more has to be such a view."""
    return x.view(2, 3, 8) * y


@sink_views.case(behaves(), weight=2)
def views_that_are_broadcast(x, y):
    """The sources have one shape, but the result is larger than both."""
    return x.view(6, 1, 8) * y.view(1, 6, 8)


@sink_views.case(behaves())
def an_op_that_is_not_pointwise(x):
    """Its result has the view's shape, but it mixes the elements."""
    return x.view(2, 3, 8).cumsum(1)


# remove_redundant


@remove_redundant.case(rewrites(1, sin=1))
def the_same_call_twice(x):
    """The second call's users take the first."""
    return x.sin() + x.sin()


@remove_redundant.case(rewrites(3, sin=1, max=1, getitem=1))
def a_repeated_chain(x):
    """Once the sines are merged, the next two calls have equal arguments, and so on down."""
    return x.sin().max(0).values * x.sin().max(0).values


@remove_redundant.case(rewrites(1, cat=2))
def lists_of_nodes(x, y):
    """Two of the three lists are equal."""
    return torch.cat([x, y]) * torch.cat([y, x]) + torch.cat([x, y])


@remove_redundant.case(rewrites(1, sin=1))
def only_the_first_is_returned(x):
    """A call that escapes is not replaced, but it can still replace another."""
    return x.sin(), x.sin() + 1


@remove_redundant.case(rewrites(26))
def the_repeats_of_the_decoder(model, tokens, positions):
    """Each layer computes the same table of angles, and Q, K and V reshape the same input."""
    return model(tokens, positions)


@remove_redundant.case(behaves(), weight=2)
def an_integer_and_a_float(n):
    """In Python, `1 == 1.0`, and they hash alike. Do they give the same dtype?"""
    return (n + 1).abs(), (n + 1.0).abs()


@remove_redundant.case(behaves(), weight=2)
def the_two_zeros(x):
    """`0.0 == -0.0`, and they have one type. Their `repr`s differ."""
    zero = x.abs() * -0.0
    by_keyword = [1 / torch.add(zero, x.abs(), alpha=alpha) for alpha in (0.0, -0.0)]
    return 1 / (x * 0.0), 1 / (x * -0.0), by_keyword


@remove_redundant.case(behaves())
def other_keywords(x, y):
    """Keyword arguments are arguments too."""
    return torch.add(x, y, alpha=2) * torch.add(x, y, alpha=3)


@remove_redundant.case(behaves(), weight=2)
def two_random_draws(x):
    """The calls look the same, and give different numbers."""
    return torch.rand_like(x) - torch.rand_like(x)


@remove_redundant.case(behaves(), weight=2)
def both_are_returned(x):
    """The caller expects two tensors, and may write to one of them."""
    return x.sin(), x.sin().t()


# fuse_swiglu


@fuse_swiglu.case(rewrites(1, swiglu=1, calls=1))
def a_gate_times_a_value(x, y):
    """Write the pattern as the program would. Tracing it gives the five lowered calls."""
    return F.silu(x) * y


@fuse_swiglu.case(rewrites(1, swiglu=1, calls=1), weight=2)
def the_value_comes_first(x, y):
    """The matcher does not know that a product commutes."""
    return y * F.silu(x)


@fuse_swiglu.case(rewrites(2, swiglu=2, calls=2), weight=2, f=normal(6, 8, dtype=torch.float16))
def in_half_precision(h, k, f):
    """The lowered SiLU has casts that name the dtype, so it is another pattern."""
    return F.silu(h) * k, f * F.silu(f)


@fuse_swiglu.case(rewrites(2, swiglu=2, exp=0))
def the_gates_of_the_decoder(model, tokens, positions):
    """There is one in each layer."""
    return model(tokens, positions)


@fuse_swiglu.case(behaves(), weight=2)
def a_value_that_is_broadcast(x, w):
    """The pattern matches, and the kernel wants equal shapes. That is what `extra_check` is for."""
    return F.silu(x) * w


@fuse_swiglu.case(behaves())
def a_value_of_another_dtype_or_a_number(x, y, h):
    """`same_kind` accepts any two arguments."""
    return F.silu(x) * h, F.silu(y) * 2


@fuse_swiglu.case(behaves())
def a_keyword_inside_the_match(x, y):
    """The matcher takes this for a SiLU."""
    return x / torch.add((-x).exp(), 1, alpha=3) * y


# fuse_norms


def unit(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


@fuse_norms.case(rewrites(1, rms_norm=1, calls=1))
def a_norm_written_out(x, w):
    """Six calls become one."""
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w


@fuse_norms.case(rewrites(2, rms_norm=2, calls=2), weight=2, x=normal(2, 3, 8))
def any_eps_and_either_order(x, y, w):
    """Make eps a parameter of the pattern, with `scalar_workaround`."""
    return unit(x, eps=0.5) * w, w * unit(y, eps=2.0)


@fuse_norms.case(rewrites(1, add_rms_norm=1, rms_norm=0, add=0), weight=2)
def the_sum_is_used_again(x, y, w):
    """Result 0 replaces the norm, and result 1 the sum, even for users above the norm."""
    total = x + y
    return total.sin(), unit(total) * w, total


@fuse_norms.case(rewrites(5, rms_norm=1, add_rms_norm=4, rsqrt=0), weight=2, **decoder(flat=True))
def the_five_norms_of_the_decoder(model, tokens, positions):
    """Only the first has no residual. Count each norm once."""
    return model(tokens, positions)


@fuse_norms.case(behaves(), x=normal(8, 8))
def formulas_that_only_look_like_it(x, w):
    """One averages the columns, and one takes cubes."""
    by_column = x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6) * w
    return by_column, x * torch.rsqrt(x.pow(3).mean(-1, keepdim=True) + 50.0) * w


@fuse_norms.case(behaves(), weight=2)
def a_weight_that_the_kernel_cannot_take(x, y, z, w):
    """The kernel wants one weight for each column, in the dtype of x."""
    return unit(x) * y, unit(z) * w.double(), unit(y) * 2, unit(-x) * w[:1]


@fuse_norms.case(behaves())
def tensors_with_no_dimensions(x, w):
    """Such an x has no rows, and such a weight is no vector."""
    return unit(x.sum()) * w.sum()


@fuse_norms.case(behaves(), eps=lambda: torch.rand(()) + 0.1)
def an_eps_that_is_a_tensor(x, w, eps):
    """The pattern's eps also matches a node."""
    return unit(x, eps) * w


@fuse_norms.case(behaves(), weight=2)
def terms_that_the_kernel_cannot_take(x, y, h, w):
    """Both terms of the sum have to be tensors of its shape and dtype."""
    return unit(x + w) * w, unit(h + x) * w, unit(y + 1) * w


@fuse_norms.case(behaves())
def sums_with_a_factor(x, y, w):
    """Look at the `kwargs` of the residual's sum, and of every node of the match."""
    scale = torch.rsqrt(torch.add(x.pow(2).mean(-1, keepdim=True), 0.5, alpha=3))
    return unit(torch.add(x, y, alpha=2)) * w, x * scale * w


@fuse_norms.case(behaves())
def a_weight_made_from_the_sum(x, y):
    """The fused call would need its own result."""
    total = x + y
    return unit(total) * total.mean(0)


# break_the_order


def merge_repeats(gm: GraphModule) -> int:
    """Merge the calls that read the same nodes in the same way. It knows nothing of writes."""
    spellings = [(node, str((node.target, node.args, node.kwargs))) for node in calls(gm)]
    originals = {spelling: node for node, spelling in reversed(spellings) if not node.is_impure()}
    repeats = [(n, originals[s]) for n, s in spellings if originals.get(s, n) is not n]
    for repeat, original in repeats:
        repeat.replace_all_uses_with(original)
    tidy(gm)
    return len(repeats)


def merge_then_write(gm: GraphModule) -> int:
    return merge_repeats(gm) + write_in_place(gm)


def write_then_merge(gm: GraphModule) -> int:
    return write_in_place(gm) and merge_repeats(gm)


@break_the_order.case(cache=normal(6, 8))
def the_wrong_order_changes_the_result(break_the_order, cache):
    """Which two calls differ before `write_in_place`, and look the same after it?"""
    expect_miscompile_of(lower, break_the_order, cache, write_then_merge, merge_then_write)
