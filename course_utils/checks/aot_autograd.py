"""Visible cases of lab 04."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.graphs import calls, partitions, storage_id
from course_utils.graphs.meters import measure
from course_utils.harness.expect import (
    expect,
    expect_close,
    expect_equal,
    expect_same_behaviour,
    is_equal,
    require,
)
from course_utils.harness.inputs import images, learnable, matrix
from course_utils.harness.labs import Judge, Lab, Numbers, Program
from course_utils.judges.passes import with_dynamo
from course_utils.models import SmallCNN
from course_utils.torch_private import aot_autograd

LAB = Lab(
    "04_aot_autograd",
    makers={
        "x": learnable,
        "data": matrix,
        "w": lambda: nn.Parameter(matrix()),
        "layer": lambda: nn.Linear(len(matrix()), len(matrix())),
        "batch": images,
        "model": SmallCNN,
    },
)
aot_recorder = LAB.exercise("AotRecorder", points=3)
graph_statistics = LAB.exercise("graph_statistics", points=3)
step_statistics = LAB.exercise("step_statistics", points=5)
list_saved = LAB.exercise("list_saved", points=6)
predict_saved = LAB.exercise("predict_saved", points=3)
LAB.question("what_recomputing_costs", points=2)


# AotRecorder


def compiled_with(recorder, function):
    compilers = {"fw_compiler": recorder.compile_forward, "bw_compiler": recorder.compile_backward}
    return torch.compile(function, backend=aot_autograd(**compilers))


@aot_recorder.case()
def a_forward_and_a_backward_graph(AotRecorder, x):
    """Each compiler has its own list. The inputs that it is given are fake, and cannot be run."""
    recorder, unused = AotRecorder(), AotRecorder()
    expect_same_behaviour(torch.sin, compiled_with(recorder, lambda x: x.sin()), [x], "The step")
    expect_equal(["aten.sin" in gm.code for gm in recorder.forwards], [True], "sin in forwards")
    expect_equal(["aten.cos" in gm.code for gm in recorder.backwards], [True], "cos in backwards")
    expect_equal((unused.forwards, unused.backwards), ([], []), "another recorder's lists")


@aot_recorder.case(weight=2)
def both_functions_are_boxed(AotRecorder, data):
    """A boxed function takes one list, and has the attribute that says so."""
    gm = make_fx(lambda a, b: [a - b])(data, data + 1)
    recorder = AotRecorder()
    for run in (recorder.compile_forward(gm, []), recorder.compile_backward(gm, [])):
        expect(getattr(run, "_boxed_call", False), "The function has no `_boxed_call = True`.")
        expect_close(run([data, data.T]), [data - data.T], "The result")


@aot_recorder.case()
def a_graph_break(AotRecorder, x):
    """Each piece has a forward and a backward graph of its own."""
    recorder = AotRecorder()
    compiled_with(recorder, lambda x: then_break(x.sin()).exp())(x).sum().backward()
    expect_equal((len(recorder.forwards), len(recorder.backwards)), (2, 2), "the counts")


@torch.compiler.disable
def then_break(x: Tensor) -> Tensor:
    """The identity, which Dynamo has been told not to enter."""
    return x


# graph_statistics


def as_aten(program: Program):
    return make_fx(lambda *args: program.function(*args))(*program.args), program.args


def has(count: int, in_place: int, all_aten: bool, trace=as_aten) -> Judge:
    def try_on(answer, program: Program) -> None:
        expected = {"calls": count, "in_place": in_place, "all_aten": all_aten}
        expect_equal(answer(program.prepared[0]), expected, "the statistics")

    return Judge(try_on, prepare=trace)


@graph_statistics.case(has(2, 0, True))
def two_aten_calls(data):
    """Placeholders and the output are not calls."""
    return data.sin() + 1


@graph_statistics.case(has(4, 0, True))
def an_op_with_two_results(data):
    """`getitem` counts as a call, and does not spoil "all_aten"."""
    values, positions = data.max(dim=0)
    return values * positions


@graph_statistics.case(has(3, 2, True), weight=2)
def two_kinds_of_write(data):
    """The `out=` overload has no underscore in its name. Its schema knows that it writes."""
    result = data.exp()
    return torch.neg(data, out=result).add_(1)


@graph_statistics.case(has(2, 0, False, with_dynamo))
def a_graph_from_dynamo(data):
    """These targets are a method's name and a Python function, and neither has a schema."""
    return data.sin() + 1


@graph_statistics.case(has(2, 0, True))
def a_constant(data):
    """The constant is read by a `get_attr` node, which is not a call, and then copied."""
    return data + torch.tensor([1.0])


@graph_statistics.case(has(2, 0, False))
def an_op_of_another_namespace(data):
    """Not every `OpOverload` is ATen's."""
    return torch.ops.prims.sin(data) + 1


# step_statistics


class Around(nn.Module):
    """A model whose forward is `function(x, *layers)`."""

    def __init__(self, function, *layers: nn.Module) -> None:
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, *self.layers)


def describes(outputs: bool = True, gradients: bool = True) -> Judge:
    def try_on(answer, program: Program) -> Numbers:
        x, *layers = program.args
        model = Around(program.function, *layers)
        parts, untouched = partitions(model, x), copy.deepcopy(model.state_dict())
        found = answer(model, x)
        require(isinstance(found, dict), f"Expected a dictionary, got {found!r}.")
        for key, graphs in (
            ("forward", [part.forward for part in parts]),
            ("backward", [part.backward for part in reversed(parts)]),
        ):
            expected = [{"calls": len(calls(g)), "in_place": 0, "all_aten": True} for g in graphs]
            expect_equal(found.get(key), expected, f'"{key}"')
        expect_equal(found.get("outputs_match"), outputs, '"outputs_match"')
        expect_equal(found.get("gradients_match"), gradients, '"gradients_match"')
        if list(model.buffers()):
            expect_close(model.state_dict(), untouched, "Afterwards, the model's state")
            expect(all(p.grad is None for p in model.parameters()), "The model has gained a .grad.")
        return {"calls": sum(graph["calls"] for graph in found["forward"] + found["backward"])}

    # Saying that all is well pays only once a real difference has been noticed.
    return Judge(try_on, pays_after="alarm") if outputs and gradients else Judge(try_on, "alarm")


@step_statistics.case(describes())
def one_layer(data, layer):
    """Without a `bw_compiler`, or before a gradient is asked for, no backward graph is recorded."""
    return layer(data).tanh()


@step_statistics.case(describes(), weight=2)
def the_model_is_left_as_it_was(batch, model):
    """The model is in training mode. A step moves its statistics, and `backward()` sets `.grad`."""
    return model(batch)


@step_statistics.case(describes(), weight=2)
def two_graphs(data, layer):
    """A break makes two forward graphs and two backward graphs, and all four are listed."""
    return layer(then_break(layer(data).sin())).exp()


@step_statistics.case(describes(), weight=2)
def dropout(data, layer):
    """The two steps agree only if they start from the same random state."""
    return F.dropout(layer(data))


@step_statistics.case(describes(), weight=2)
def an_unused_parameter(data, layer):
    """The bias gets no gradient in either step, which is an agreement."""
    return data @ layer.weight


@step_statistics.case(describes(), frozen=lambda: nn.LayerNorm(len(matrix())).requires_grad_(False))
def a_frozen_layer(data, layer, frozen):
    """Autograd refuses to differentiate for a tensor that does not require a gradient."""
    return frozen(layer(data)).exp()


@step_statistics.case(describes(outputs=False))
def only_the_outputs_differ(data, layer):
    """This model adds 1 when it is compiled."""
    return layer(data) + torch.compiler.is_compiling()


@step_statistics.case(describes(gradients=False))
def only_the_gradients_differ(data, layer):
    """When compiled, this adds a term that is zero and has a gradient. Did both steps share one?"""
    return layer(data) + (layer.bias - layer.bias.detach()) * torch.compiler.is_compiling()


# list_saved


def saves(activations: list[float], parameters: list[float], **options) -> Judge:
    """The sizes are multiples of the first input's bytes."""

    def partition(program: Program):
        return partitions(program.function, *program.args, **options)

    def try_on(answer, program: Program) -> Numbers:
        parts = program.prepared
        found, unit = answer(parts), program.args[0].nbytes
        require(isinstance(found, list), f"Expected a list, got {found!r}.")
        names = {node.name for part in parts for node in part.forward.graph.nodes}
        for name, size, _ in found:
            require(isinstance(name, str) and name in names, f"{name!r} is not a node's `.name`.")
            expect(
                type(size) is int, f"The bytes of {name} are a {type(size).__name__}, not an int."
            )
        sizes = {"activation": activations, "parameter": parameters}
        expected = sorted((round(n * unit), kind) for kind in sizes for n in sizes[kind])
        got = sorted((size, kind) for _, size, kind in found)
        expect(got == expected, f"Leaving out the names, expected {expected}, got {got}.")
        return {"bytes": int(sum(size for size, _ in got))}

    return Judge(try_on, prepare=partition)


@list_saved.case(saves([1, 1], []))
def two_activations(x):
    """The forward graph's first outputs are its results. Only the rest are saved."""
    return x.sin().sin()


@list_saved.case(saves([1], []), weight=2)
def one_storage_saved_twice(x):
    """`exp` saves its result, and `sin` saves a view of the same memory."""
    return x.exp().T.sin()


@list_saved.case(saves([1], []), weight=2)
def a_slice_keeps_its_whole_storage(x):
    """One row is saved. How much memory cannot be freed because of it?"""
    return (x + 1)[0].sin()


@list_saved.case(saves([1], []))
def several_results(x):
    """`results` is not always 1."""
    return x + 1, x * 2, x.sin()


@list_saved.case(saves([1], [2]), weight=2, w=lambda: nn.Parameter(matrix().repeat(2, 1)))
def a_transposed_weight(x, w):
    """What is saved is a view of the weight, and not the placeholder. The input is no parameter."""
    return F.linear(x, w)


@list_saved.case(saves([0.25], []))
def a_mask_of_booleans(x):
    """Not every element has four bytes."""
    return F.dropout(x)


@list_saved.case(saves([1], [], dynamic=True), weight=2)
def a_saved_size(x):
    """A size is saved too, and is no tensor. Sizes are symbols here, even that of a storage."""
    return x.sin().sum(0)


@list_saved.case(saves([1, 1, 1], []), weight=2)
def two_graphs_that_both_save(x):
    """Nodes of different graphs may have the same name."""
    return then_break(x.sin().sin()).sin()


# predict_saved

CHAIN_OPS = ["sin", "cos", "exp", "log", "sqrt", "square", "abs", "neg", "relu", "sigmoid", "tanh"]


def observed_saved(chain) -> set[int]:
    values = [torch.rand(2, requires_grad=True)]
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, torch.as_tensor):
        for op in chain:
            values.append(getattr(torch, op)(values[-1]))
    kept = set(map(storage_id, saved))
    return {index for index, value in enumerate(values) if storage_id(value) in kept}


def expect_predicted(answer, chain) -> None:
    predicted, usage = measure(answer, list(chain))
    require(usage.ops == 0, "Your function made a tensor. It has to predict.")
    require(isinstance(predicted, set | frozenset), f"Expected a set, got {predicted!r}.")
    wrong = f"For {chain}, {predicted} is not what is saved."
    expect(is_equal(predicted, observed_saved(chain)), wrong)


@predict_saved.case()
def sine_and_cosine(predict_saved):
    """Write down each derivative. Which value does it mention?"""
    expect_predicted(predict_saved, ["sin", "neg", "cos"])


@predict_saved.case()
def the_exponential_and_the_logarithm(predict_saved):
    """Write each derivative. Getting x back through the inverse function does not count."""
    expect_predicted(predict_saved, ["exp", "log", "neg"])


@predict_saved.case()
def squashing_functions(predict_saved):
    """Can the derivative be written in terms of the function's own result?"""
    expect_predicted(predict_saved, ["sigmoid", "neg", "tanh"])


@predict_saved.case()
def kinks(predict_saved):
    """Both derivatives need a sign. Whose result still tells you the sign of its input?"""
    expect_predicted(predict_saved, ["abs", "neg", "relu"])


@predict_saved.case()
def powers(predict_saved):
    """From which of the two results can you get the derivative, sign and all?"""
    expect_predicted(predict_saved, ["square", "neg", "sqrt"])


@predict_saved.case()
def every_op_in_some_order(predict_saved):
    """The rule for one op does not depend on its neighbours."""
    expect_predicted(predict_saved, random.sample(CHAIN_OPS, len(CHAIN_OPS)))
