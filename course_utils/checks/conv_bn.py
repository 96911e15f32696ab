"""Visible cases of lab 03."""

import copy
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule, Node, symbolic_trace
from torch.nn.utils import fuse_conv_bn_eval
from torch.nn.utils.parametrizations import spectral_norm

from course_utils.graphs import arguments, calls, capture, example_value
from course_utils.graphs.behaviour import mismatch
from course_utils.graphs.meters import ops_run_on
from course_utils.harness.expect import expect, expect_close, expect_equal, expect_same_behaviour
from course_utils.harness.inputs import images, matrix
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.passes import (
    must_behave,
    must_keep_meta,
    must_match,
    must_rewrite,
    with_dynamo,
    with_symbolic_trace,
    without_gradients,
)
from course_utils.models import SmallCNN, as_if_trained


def convolution(kind=nn.Conv2d, channels=(3, 4), kernel=3, **options):
    return lambda: kind(*channels, kernel, **options)


def batch_norm(kind=nn.BatchNorm2d, channels=4, training=False, **options):
    return lambda: as_if_trained(kind(channels, **options)).train(training)


def batch(*shape, dtype=torch.float32):
    return lambda: torch.randn(shape).to(dtype)


def pair() -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=convolution()(), norm=batch_norm()())).eval()


LAB = Lab(
    "03_conv_bn",
    makers={
        "x": images,
        "conv": convolution(),
        "conv2": convolution(),
        "norm": batch_norm(),
        "norm2": batch_norm(),
        "model": pair,
    },
)
fold_conv_bn = LAB.exercise(
    "fold_conv_bn",
    points=3,
    forbids=("torch.nn.utils:fuse_conv_bn_weights", "torch.nn.utils:fuse_linear_bn_weights"),
)
foldable_conv = LAB.exercise("foldable_conv", points=3)
rewrite_conv_bn = LAB.exercise("rewrite_conv_bn", points=5)
fold_modules = LAB.exercise(
    "fold_modules",
    points=4,
    forbids=(
        "torch.fx.experimental.optimization:fuse",
        "torch._inductor.fx_passes.pre_grad:fuse_conv_bn",
    ),
)
outwit_cache = LAB.exercise("outwit_cache", points=2)
fusion_backend = LAB.exercise("FusionBackend", points=3)
LAB.question("when_folding_pays", points=2)


def _same_as_both_layers(fold, program: Program) -> None:
    def folded(x, conv, norm):
        statistics = norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps
        result = fold(conv.weight, conv.bias, *statistics)
        expect(isinstance(result, tuple | list), f"Expected (weight, bias), got {type(result)}.")
        weight, bias = result
        expect_equal(tuple(weight.shape), tuple(conv.weight.shape), "the new weight's shape")
        expect_equal((weight.dtype, bias.dtype), (conv.weight.dtype,) * 2, "the two dtypes")
        convolve = getattr(F, f"conv{weight.dim() - 2}d")
        return convolve(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)

    expect_same_behaviour(program.function, folded, program.args, "The folded convolution")


def finds(count: int) -> Judge:
    def is_right(node: Node, conv) -> bool:
        return node.target is F.batch_norm and conv is arguments(node)["input"]

    return must_match(count, is_right)


def folds(count: int, trace=with_dynamo) -> Judge:
    return must_rewrite(count, {"native_batch_norm": -count}, trace)


def bakes(count: int) -> Judge:
    return without_gradients(folds(count, with_symbolic_trace))


same_gradients = Judge(_same_as_both_layers)
same_values = without_gradients(same_gradients)
behaves = must_behave()
modules_behave = without_gradients(must_behave(with_symbolic_trace))


# Layers that fold


@fold_conv_bn.case(same_values)
@foldable_conv.case(finds(1))
@rewrite_conv_bn.case(folds(1))
@fold_modules.case(bakes(1))
def a_plain_pair(x, conv, norm):
    """Nothing is unusual about these layers, so the fault is in the main path."""
    return norm(conv(x))


@fold_conv_bn.case(same_values, weight=2, norm=batch_norm(eps=0.5))
@rewrite_conv_bn.case(folds(1), norm=batch_norm(eps=0.5))
@fold_modules.case(bakes(1), norm=batch_norm(eps=0.5))
def a_large_eps(x, conv, norm):
    """The layer's own eps goes under the square root."""
    return norm(conv(x))


BARE = {"conv": convolution(bias=False), "norm": batch_norm(affine=False)}


@fold_conv_bn.case(same_values, weight=2, **BARE)
@rewrite_conv_bn.case(folds(1), **BARE)
@fold_modules.case(bakes(1), **BARE)
def no_bias_and_no_affine_terms(x, conv, norm):
    """Three of the tensors are None here, and the folded convolution still needs a bias."""
    return norm(conv(x))


ONE_D = {
    "x": batch(2, 4, 9),
    "conv": convolution(nn.Conv1d, (4, 6), groups=2, stride=2, padding=1),
    "norm": batch_norm(nn.BatchNorm1d, 6),
}


@fold_conv_bn.case(same_values, weight=2, **ONE_D)
@foldable_conv.case(finds(1), **ONE_D)
@rewrite_conv_bn.case(folds(1), **ONE_D)
@fold_modules.case(bakes(1), **ONE_D)
def one_dimension_with_groups_and_a_stride(x, conv, norm):
    """The weight has three dimensions here, and the convolution keeps all its other settings."""
    return norm(conv(x))


THREE_D = {
    "x": batch(2, 3, 6, 6, 6),
    "conv": convolution(nn.Conv3d, dilation=2),
    "norm": batch_norm(nn.BatchNorm3d),
}


@fold_conv_bn.case(same_values, **THREE_D)
@foldable_conv.case(finds(1), **THREE_D)
@rewrite_conv_bn.case(folds(1), **THREE_D)
@fold_modules.case(bakes(1), **THREE_D)
def three_dimensions_with_dilation(x, conv, norm):
    """Volumes fold as images do, and dilation is one more setting to keep."""
    return norm(conv(x))


MIXED = {"x": batch(2, 3, 6, 6, dtype=torch.bfloat16), "conv": convolution(dtype=torch.bfloat16)}


@fold_conv_bn.case(same_values, weight=2, **MIXED)
@rewrite_conv_bn.case(behaves, **MIXED)
def half_precision_weights_and_full_precision_statistics(x, conv, norm):
    """bfloat16 times float32 is float32, which the convolution cannot use on this input."""
    return norm(conv(x))


@fold_conv_bn.case(same_gradients, weight=2)
def gradients_reach_all_four_parameters(x, conv, norm):
    """`detach`, `.data`, `no_grad` and `nn.Parameter(...)` all cut the path to the originals."""
    return norm(conv(x))


@foldable_conv.case(finds(1))
@rewrite_conv_bn.case(folds(1))
def keywords_and_defaults(x, conv, norm):
    """Positions in `node.args` depend on the spelling. `arguments(node)` does not."""
    y = F.conv2d(x, weight=conv.weight, padding="same")
    return F.batch_norm(input=y, running_var=norm.running_var, running_mean=norm.running_mean)


@rewrite_conv_bn.case(folds(1))
def a_scale_computed_after_the_convolution(x, conv, norm):
    """At which point in the graph do all the operands of the fold exist?"""
    y = conv(x)
    gamma = norm.weight.exp()
    return F.batch_norm(y, norm.running_mean, norm.running_var, gamma)


@foldable_conv.case(finds(2))
@rewrite_conv_bn.case(folds(2))
def two_pairs_interleaved(x, conv, conv2, norm, norm2):
    """Your first fold lands between the second pair. What does `written_by` say of its node?"""
    a, b = conv(x), conv2(x)
    return norm(a) + norm2(b)


@rewrite_conv_bn.case(folds(2), conv2=convolution(channels=(4, 4)))
@fold_modules.case(bakes(2), conv2=convolution(channels=(4, 4)))
def one_pair_straight_after_another(x, conv, conv2, norm, norm2):
    """The first fold replaces the second convolution's input. When did you read its arguments?"""
    return norm2(conv2(norm(conv(x))))


@foldable_conv.case(finds(1))
def a_random_draw_in_between(x, conv, norm):
    """A draw is neither a write nor a switch of mode."""
    y = conv(x)
    noise = torch.rand(1)
    return norm(y) + noise


@rewrite_conv_bn.case(folds(2))
@fold_modules.case(bakes(2), weight=3)
def one_convolution_used_twice(x, conv, norm, norm2):
    """The two calls need different weights, so neither may change the shared ones."""
    return norm(conv(x)) + norm2(conv(x))


@rewrite_conv_bn.case(folds(2), model=lambda: SmallCNN().eval())
@fold_modules.case(bakes(2), model=lambda: SmallCNN().eval())
def the_running_model(x, model):
    """Both batch norms go, and two convolutions remain."""
    return model(x)


@rewrite_conv_bn.case(must_keep_meta())
def the_new_convolution_is_described(x, conv, norm):
    """The next pass will ask the node that replaced the batch norm for its example value."""
    return norm(conv(x))


@fold_modules.case(bakes(1))
def a_functional_batch_norm_on_constants(x, conv, norm):
    """`batch_norm_arguments` reads this spelling too."""
    return F.batch_norm(conv(x), norm.running_mean, norm.running_var, norm.weight, eps=0.1)


@fold_modules.case(weight=3)
def the_weights_are_baked_into_a_copy(fold_modules, x, model):
    """A symbolic trace shares its layers with the model it came from."""
    expected = model(x)
    gm = symbolic_trace(model)
    expect_equal(fold_modules(gm), 1, "the number of rewrites")
    expect_equal([node.op for node in calls(gm)], ["call_module"], "what is left to run")
    expect_close(gm(x), expected, "The folded model's output")
    expect_close(model(x), expected, "The original model's output")


# Layers that do not


@foldable_conv.case(finds(0), weight=2, norm=batch_norm(training=True))
@rewrite_conv_bn.case(behaves, weight=3, norm=batch_norm(training=True))
@fold_modules.case(modules_behave, weight=2, norm=batch_norm(training=True))
def training_mode(x, conv, norm):
    """Whose mean and variance does batch norm use while it trains?"""
    return norm(conv(x))


@foldable_conv.case(finds(0))
def training_mode_by_position(x, conv, norm):
    """`training` need not be passed by keyword."""
    return F.batch_norm(conv(x), norm.running_mean, norm.running_var, None, None, True)


TRANSPOSED = {"conv": convolution(nn.ConvTranspose2d, (3, 3)), "norm": batch_norm(channels=3)}


@foldable_conv.case(finds(0), **TRANSPOSED)
@rewrite_conv_bn.case(behaves, weight=2, **TRANSPOSED)
@fold_modules.case(modules_behave, weight=2, **TRANSPOSED)
def a_transposed_convolution(x, conv, norm):
    """Its weight has the input channels first."""
    return norm(conv(x))


@foldable_conv.case(finds(0))
@rewrite_conv_bn.case(behaves, weight=2)
@fold_modules.case(modules_behave, weight=2)
def a_convolution_with_another_user(x, conv, norm):
    """The sum needs the convolution's own result, before the batch norm."""
    y = conv(x)
    return norm(y) + y


@foldable_conv.case(finds(0))
@rewrite_conv_bn.case(behaves)
@fold_modules.case(modules_behave)
def an_activation_in_between(x, conv, norm):
    """What does the batch norm's input node call?"""
    return norm(conv(x).relu())


UNBATCHED = {"x": batch(3, 6, 6), "norm": batch_norm(nn.BatchNorm1d)}


@foldable_conv.case(finds(0), weight=2, **UNBATCHED)
@rewrite_conv_bn.case(behaves, weight=3, **UNBATCHED)
def no_batch_dimension(x, conv, norm):
    """Batch norm always scales dimension 1. Which dimension holds the channels here?"""
    return norm(conv(x))


@foldable_conv.case(finds(0), weight=2)
@rewrite_conv_bn.case(behaves, weight=3)
def a_write_between_the_two_layers(x, conv, norm):
    """A convolution moved down to the batch norm reads x later than it used to."""
    x = x.clone()
    with torch.no_grad():
        y = conv(x)
        x.add_(1)
        return norm(y)


@foldable_conv.case(finds(0), weight=2)
@rewrite_conv_bn.case(behaves, weight=3)
def a_change_of_grad_mode(x, conv, norm):
    """Here the batch norm learns and the convolution does not. One node cannot do both."""
    with torch.no_grad():
        y = conv(x)
    return norm(y)


def hooked_convolution() -> nn.Conv2d:
    conv = convolution()()
    conv.register_forward_hook(lambda module, inputs, output: output.relu())
    return conv


@fold_modules.case(modules_behave, weight=2, conv=hooked_convolution)
def a_convolution_with_a_hook(x, conv, norm):
    """A forward hook applies ReLU to this convolution's output, and the trace does not show it."""
    return norm(conv(x))


@fold_modules.case(modules_behave, weight=2)
def statistics_that_the_graph_computes(x, conv, norm):
    """The first mean and the second bias are nodes, with new values on every call."""
    y = F.batch_norm(conv(x), norm.running_mean + x.mean(), norm.running_var)
    return y + F.batch_norm(conv(x), norm.running_mean, norm.running_var, bias=norm.bias * x.max())


@fold_modules.case(modules_behave, conv=lambda: spectral_norm(convolution()()).eval())
def a_subclass_of_a_convolution(x, conv, norm):
    """This one computes its weight on each call. `isinstance` lets it through."""
    return norm(conv(x))


# The cache to outwit


class CachedFold:
    """One baked convolution, baked again whenever a tensor changes."""

    def __init__(self, model):
        self.model = model
        self.versions = None

    def __call__(self, x):
        conv, norm = self.model.conv, self.model.norm
        used = [conv.weight, conv.bias, norm.weight, norm.bias]
        used += [norm.running_mean, norm.running_var]
        versions = [(id(tensor), tensor._version) for tensor in used]
        if versions != self.versions:
            self.baked, self.versions = fuse_conv_bn_eval(conv, norm), versions
            self.used = used  # while these tensors live, no new one can have their ids
        return self.baked(x)


def stale_calls(scenario, model, x: Tensor) -> int:
    """Play the scenario with a `CachedFold` as `run`, and count the calls that were stale."""
    cached, stale = CachedFold(model), []

    def run(x: Tensor) -> Tensor:
        expect(not any(m.training for m in model.modules()), "Call run in eval mode only.")
        eager = copy.deepcopy(model)(x)
        fresh = mismatch(eager, CachedFold(model)(x))
        expect(fresh is None, f"Even a fresh fold returns {fresh}, so the cache is not to blame.")
        result = cached(x)
        stale.append(mismatch(eager, result) is not None)
        return result

    scenario(model, run, x)
    return sum(stale)


@outwit_cache.case()
def some_call_is_stale(outwit_cache, model, x):
    """The cache fills on the first call. After that, which changes does it fail to notice?"""
    expect(stale_calls(outwit_cache, model, x) > 0, "Every call of run agreed with the model.")


# FusionBackend


def split_subtractions(gm: GraphModule) -> int:
    """A careless pass: `a.sub(b)` becomes `a.add(b.neg())`, with no meta, erasing or recompile."""
    found = [node for node in calls(gm) if node.target == "sub" and node.users]
    for node in found:
        a, b = node.args
        with gm.graph.inserting_before(node):
            negated = gm.graph.call_method("neg", (b,))
            node.replace_all_uses_with(gm.graph.call_method("add", (a, negated)))
    return len(found)


def count_described_negations(gm: GraphModule) -> int:
    """A pass that only looks: it counts the `neg` nodes that have an example value."""
    return sum(node.target == "neg" and example_value(node) is not None for node in calls(gm))


@fusion_backend.case(x=matrix)
def the_report(FusionBackend, x):
    """`before` is counted before any pass, and `after` once the dead `sub` has been cleaned up."""
    backend = FusionBackend([split_subtractions])
    result = torch.compile(lambda x: x.exp().sub(x), backend=backend)(x)
    expect_close(result, x.exp() - x, "The compiled function's result")
    before = {"Tensor.exp": 1, "Tensor.sub": 1}
    after = {"Tensor.exp": 1, "Tensor.neg": 1, "Tensor.add": 1}
    expect_equal(backend.reports, [{"before": before, "after": after, "rewrites": [1]}], "reports")


@fusion_backend.case(weight=2, x=matrix)
def each_pass_sees_fresh_shapes(FusionBackend, x):
    """The passes run once each, in order. Who describes the nodes that a careless pass adds?"""
    looks = count_described_negations
    backend = FusionBackend([looks, split_subtractions, looks])
    backend(*capture(lambda x: x.exp().sub(x).sub(x), x))
    expect_equal(backend.reports[0]["rewrites"], [0, 2, 2], "the counts of the three passes")


@fusion_backend.case(x=matrix)
def the_new_graph_is_the_one_that_runs(FusionBackend, x):
    """Editing a graph does not change the Python function that was generated from it."""
    gm, inputs = capture(lambda x: x.exp().sub(x), x)
    run = FusionBackend([split_subtractions])(gm, inputs)
    expect_equal(ops_run_on(x, run, inputs), {"exp": 1, "neg": 1, "add": 1}, "the ops that run")


@fusion_backend.case(weight=3, model=SmallCNN)
def effects_happen_exactly_once(FusionBackend, x, model):
    """Training updates buffers. Do not run the graph to find shapes, or clean the updates away."""
    backend = FusionBackend([count_described_negations])
    compiled = torch.compile(lambda model, x: model(x), backend=backend)
    expect_same_behaviour(SmallCNN.forward, compiled, [model, x], "The compiled model")
    expect_equal(len(backend.reports), 1, "the number of reports")


@fusion_backend.case(x=matrix)
def one_report_for_each_graph(FusionBackend, x):
    """A backend meets a new graph after every break and recompilation."""
    backend, unused = FusionBackend([split_subtractions]), FusionBackend([])
    backend(*capture(lambda x: x.sub(x), x))
    backend(*capture(lambda x: x.cos(), x))
    expect_equal([report["rewrites"] for report in backend.reports], [[1], [0]], "the rewrites")
    expect_equal(unused.reports, [], "another backend's reports")
