"""Hidden cases of lab 19."""

import torch
import torch.nn.functional as F

from course_utils.checks import export as visible
from course_utils.checks.export import drops

LAB = visible.LAB.copy()
run_exported = LAB.exercises["run_exported"]
export_any_size = LAB.exercises["export_any_size"]
lower_for_device = LAB.exercises["lower_for_device"]
drop_dropouts = LAB.exercises["drop_dropouts"]
break_cache = LAB.exercises["break_cache"]
cache_key = LAB.exercises["cache_key"]

break_cache.again()


@run_exported.like(visible.parameters_and_two_inputs)
def results_in_a_nest(self, x, y):
    return {"first": self.norm(y), "rest": [x @ self.linear.weight, y.max()]}


@run_exported.like(visible.a_buffer_is_written)
def a_buffer_that_is_not_saved_is_written(self, x):
    self.unsaved.mul_(0.5)
    return x * self.unsaved + self.total


@run_exported.like(visible.an_input_is_written)
def an_input_and_a_buffer_are_written(self, x, y):
    self.total.sub_(y[0])
    x.add_(self.total)
    return x.sum(), y.cos()


@export_any_size.like(visible.an_example_of_one_sequence)
def one_sequence_of_the_greatest_length():
    return 12, (1, 12)


@export_any_size.like(visible.a_model_with_more_positions)
def a_model_with_few_positions():
    return 9, (4, 4)


@lower_for_device.like(visible.a_linear_layer_and_a_silu)
def two_linear_layers_and_a_softplus(self, x):
    return self.linear(F.softplus(self.linear(x)))


@lower_for_device.like(visible.the_approximate_gelu)
def both_kinds_of_gelu(self, x):
    return F.gelu(2 * x) - 2 * F.gelu(2 * self.norm(x), approximate="tanh")


@drop_dropouts.like(visible.a_dropout_in_the_middle)
def one_of_two_dropouts_is_training(self, x):
    return F.dropout(F.dropout(x.tanh(), 0.4, training=False), 0.5, training=True) * 2


@drop_dropouts.like(visible.a_dropout_is_the_result, drops(2))
def both_results_are_dropouts(self, x, y):
    return F.dropout(x + y, 0.2, training=False), F.dropout(x * y, 0.6, training=False)


@drop_dropouts.like(visible.a_dropout_that_is_training)
def a_training_dropout_is_the_result(self, x):
    return F.dropout(self.norm(x), 0.25, training=True)


@cache_key.like(visible.only_the_values_differ)
def the_same_layout_in_other_memory():
    inputs = torch.zeros(4, 3).T, torch.randn(8, 3)[4:].T
    return [(lambda x: x.exp().sum(0), x, torch.bfloat16) for x in inputs]


@cache_key.like(visible.another_dtype_or_shape)
def the_same_elements_in_another_shape():
    inputs = torch.ones(2, 6), torch.ones(3, 4), torch.ones(3, 4).int()
    return [(lambda x: x.sum(0) / 2, x, None) for x in inputs]


@cache_key.like(visible.another_layout)
def two_layouts_that_are_not_contiguous():
    inputs = torch.ones(4, 4).T, torch.ones(4, 8)[:, ::2]
    return [(lambda x: x.reshape(-1), x, None) for x in inputs]


run_exported.rule("Return the model's own results")
run_exported.rule("Carry out its writes", visible.a_buffer_is_written, visible.an_input_is_written)
export_any_size.rule("every even length from 4")
lower_for_device.rule("only the device's operators")
drop_dropouts.rule("that is not training")
drop_dropouts.rule("saved and loaded again", visible.a_dropout_is_the_result)
break_cache.rule("a result that differs")
cache_key.rule("exactly when")
