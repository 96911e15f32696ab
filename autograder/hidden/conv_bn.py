"""Hidden cases of lab 03."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from course_utils.checks import conv_bn as visible
from course_utils.checks.conv_bn import batch, batch_norm, convolution, folds
from course_utils.harness.expect import expect_same_behaviour
from course_utils.judges.passes import with_dynamic_shapes

LAB = visible.LAB.copy()
fold_conv_bn = LAB.exercises["fold_conv_bn"]
foldable_conv = LAB.exercises["foldable_conv"]
rewrite_conv_bn = LAB.exercises["rewrite_conv_bn"]
fold_modules = LAB.exercises["fold_modules"]
fusion_backend = LAB.exercises["FusionBackend"]

LAB.exercises["outwit_cache"].again()
fusion_backend.again()
fold_conv_bn.again(visible.gradients_reach_all_four_parameters)
rewrite_conv_bn.again(visible.the_new_convolution_is_described, visible.two_pairs_interleaved)
fold_modules.again(visible.the_weights_are_baked_into_a_copy, visible.a_convolution_with_a_hook)


def other_layers(sibling, name: str, **makers) -> None:
    """Add `norm(conv(x))` on other layers to every exercise that has the sibling."""

    def program(x, conv, norm):
        return norm(conv(x))

    program.__name__ = name
    for exercise in LAB.exercises.values():
        if any(case.function is sibling for case in exercise.cases):
            exercise.like(sibling, **makers)(program)


other_layers(
    visible.a_plain_pair,
    "as_many_channels_as_the_kernel_is_wide",
    conv=convolution(channels=(3, 3), dilation=2, padding=2),
    norm=batch_norm(channels=3),
)
other_layers(visible.a_large_eps, "another_eps", norm=batch_norm(eps=0.05))
other_layers(visible.no_bias_and_no_affine_terms, "no_bias", norm=batch_norm())
other_layers(visible.no_bias_and_no_affine_terms, "no_affine_terms", conv=convolution())
other_layers(
    visible.one_dimension_with_groups_and_a_stride,
    "three_dimensions_depthwise",
    x=batch(2, 4, 5, 5, 5),
    conv=convolution(nn.Conv3d, (4, 4), groups=4, padding=1),
    norm=batch_norm(nn.BatchNorm3d),
)
other_layers(
    visible.half_precision_weights_and_full_precision_statistics,
    "float16_weights",
    x=batch(2, 3, 6, 6, dtype=torch.float16),
    conv=convolution(dtype=torch.float16),
)
other_layers(
    visible.training_mode, "no_running_statistics", norm=batch_norm(track_running_stats=False)
)
other_layers(
    visible.a_transposed_convolution,
    "a_transposed_convolution_in_one_dimension",
    x=batch(2, 4, 7),
    conv=convolution(nn.ConvTranspose1d, (4, 4), stride=2),
    norm=batch_norm(nn.BatchNorm1d),
)
other_layers(
    visible.no_batch_dimension,
    "no_batch_dimension_in_one_dimension",
    x=batch(3, 6),
    conv=convolution(nn.Conv1d),
)
other_layers(
    visible.a_subclass_of_a_convolution,
    "a_convolution_under_weight_norm",
    conv=lambda: weight_norm(convolution()()),
)


@foldable_conv.like(visible.keywords_and_defaults)
@rewrite_conv_bn.like(visible.keywords_and_defaults)
def everything_by_keyword(x, conv, norm):
    y = torch.conv2d(stride=2, bias=conv.bias, input=x, weight=conv.weight)
    mean, var = norm.running_mean, norm.running_var
    return F.batch_norm(input=y, running_mean=mean, running_var=var, bias=norm.bias, eps=0.2)


@rewrite_conv_bn.like(visible.a_scale_computed_after_the_convolution)
def every_operand_is_computed(x, conv, norm):
    y = F.conv2d(x, conv.weight.tanh(), conv.bias + 1)
    return F.batch_norm(y, norm.running_mean * 2, norm.running_var + 1, -norm.weight)


@rewrite_conv_bn.like(visible.the_running_model, folds(2, with_dynamic_shapes))
def the_running_model_with_dynamic_shapes(x, model):
    return model(x)


CHAIN = {"conv": convolution(channels=(3, 3), padding=1), "norm": batch_norm(channels=3)}


@rewrite_conv_bn.like(visible.one_convolution_used_twice, **CHAIN)
@fold_modules.like(visible.one_convolution_used_twice, **CHAIN)
def one_pair_applied_twice_and_the_convolution_alone(x, conv, norm):
    return conv(norm(conv(norm(conv(x)))))


@fold_modules.like(
    visible.a_functional_batch_norm_on_constants,
    conv=convolution(padding=1, padding_mode="reflect"),
)
def functional_keywords_after_reflected_padding(x, conv, norm):
    y = conv(x)
    return F.batch_norm(y, running_var=norm.running_var, running_mean=norm.running_mean)


@foldable_conv.like(visible.a_convolution_with_another_user)
@rewrite_conv_bn.like(visible.a_convolution_with_another_user)
@fold_modules.like(visible.a_convolution_with_another_user)
def two_batch_norms_on_one_convolution(x, conv, norm, norm2):
    y = conv(x)
    return norm(y), norm2(y)


@foldable_conv.like(visible.an_activation_in_between, norm=batch_norm(channels=3))
@rewrite_conv_bn.like(visible.an_activation_in_between, norm=batch_norm(channels=3))
@fold_modules.like(visible.an_activation_in_between, norm=batch_norm(channels=3))
def the_batch_norm_comes_first(x, conv, norm):
    return conv(norm(x))


@foldable_conv.like(visible.a_write_between_the_two_layers)
@rewrite_conv_bn.like(visible.a_write_between_the_two_layers)
def a_write_to_the_weight_through_a_view(x, conv, norm):
    with torch.no_grad():
        weight = conv.weight.clone()
        y = F.conv2d(x, weight)
        weight[0].zero_()
        return norm(y)


@foldable_conv.like(visible.a_change_of_grad_mode)
@rewrite_conv_bn.like(visible.a_change_of_grad_mode)
def autocast_ends_in_between(x, conv, norm):
    with torch.autocast("cpu"):
        y = conv(x)
    return norm(y)


@fold_modules.like(visible.statistics_that_the_graph_computes)
def a_scale_that_the_graph_computes(x, conv, norm):
    return F.batch_norm(conv(x), norm.running_mean, norm.running_var, norm.weight * x.std())


@fusion_backend.like(visible.effects_happen_exactly_once)
def unused_writes_and_draws_survive(FusionBackend, x):
    def program(x):
        x[0].mul_(2)
        F.dropout(x)
        return x.sub(torch.rand_like(x))

    compiled = torch.compile(program, backend=FusionBackend([visible.split_subtractions]))
    expect_same_behaviour(program, compiled, [x], "The compiled function")


# Which sentence of the lesson each case tests

for exercise in (fold_conv_bn, rewrite_conv_bn, fold_modules):
    exercise.rule("has its own `eps`", visible.a_large_eps)
    exercise.rule("may each be `None`", visible.no_bias_and_no_affine_terms)

fold_conv_bn.rule(
    "first dimension is the output channel",
    visible.a_plain_pair,
    visible.one_dimension_with_groups_and_a_stride,
)
for exercise in (fold_conv_bn, rewrite_conv_bn):
    exercise.rule(
        "have the dtype of `weight`", visible.half_precision_weights_and_full_precision_statistics
    )
fold_conv_bn.rule("gradients flow back to", visible.gradients_reach_all_four_parameters)

for exercise in (foldable_conv, rewrite_conv_bn):
    exercise.rule("and not in training mode", visible.training_mode)
    exercise.rule(
        "its input is a call of",
        visible.a_convolution_with_another_user,
        visible.an_activation_in_between,
    )
    exercise.rule("by position or by keyword", visible.keywords_and_defaults)
    exercise.rule("convolution has a batch dimension", visible.no_batch_dimension)
    exercise.rule(
        "no node between the two",
        visible.a_write_between_the_two_layers,
        visible.a_change_of_grad_mode,
    )
    exercise.rule("Transposed convolutions are left alone", visible.a_transposed_convolution)
foldable_conv.rule(
    "its input is a call of",
    visible.a_plain_pair,
    visible.one_dimension_with_groups_and_a_stride,
)

rewrite_conv_bn.rule("its operands sure to exist", visible.a_scale_computed_after_the_convolution)
rewrite_conv_bn.rule(
    "Replace each pair that",
    visible.two_pairs_interleaved,
    visible.one_convolution_used_twice,
    visible.the_running_model,
)
rewrite_conv_bn.rule(
    "keeps the stride, padding, dilation",
    visible.a_plain_pair,
    visible.one_dimension_with_groups_and_a_stride,
    visible.the_new_convolution_is_described,
)

fold_modules.rule("first dimension is the output channel", visible.a_plain_pair)
fold_modules.rule("batch norm has two spellings", visible.a_functional_batch_norm_on_constants)
fold_modules.rule(
    "is not in training mode", visible.training_mode, visible.statistics_that_the_graph_computes
)
fold_modules.rule(
    "the module's type is exactly",
    visible.a_transposed_convolution,
    visible.an_activation_in_between,
    visible.a_subclass_of_a_convolution,
    visible.a_convolution_with_a_hook,
)
fold_modules.rule(
    "keeps every other setting",
    visible.one_dimension_with_groups_and_a_stride,
    functional_keywords_after_reflected_padding,
)
fold_modules.rule("the only user of that call", visible.a_convolution_with_another_user)
fold_modules.rule(
    "must stay unchanged",
    visible.the_weights_are_baked_into_a_copy,
    visible.one_convolution_used_twice,
)

LAB.exercises["outwit_cache"].rule("Write a scenario like", visible.some_call_is_stale)

fusion_backend.rule("but none with an effect", unused_writes_and_draws_survive)
fusion_backend.rule("every pass finds example values", visible.each_pass_sees_fresh_shapes)
fusion_backend.rule("runs the new graph", visible.the_new_graph_is_the_one_that_runs)
fusion_backend.rule("never runs the graph", visible.effects_happen_exactly_once)
fusion_backend.rule("of the finished graph", visible.the_report)
fusion_backend.rule("what each pass returned", visible.one_report_for_each_graph)
