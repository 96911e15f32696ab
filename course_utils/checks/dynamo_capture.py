"""Visible cases of lab 01."""

import random
from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Interpreter, symbolic_trace

from course_utils.graphs import capture
from course_utils.graphs.behaviour import difference, observe
from course_utils.harness.expect import (
    expect,
    expect_close,
    expect_equal,
    expect_same_behaviour,
    is_equal,
    require,
)
from course_utils.harness.inputs import images, matrix
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.passes import with_dynamo, with_symbolic_trace
from course_utils.judges.provenance import expect_all_captured, without_the_compiler
from course_utils.models import SmallCNN
from course_utils.torch_private import fresh_compiler, graph_breaks, graphs_compiled, tree_map_only

LAB = Lab(
    "01_dynamo_capture",
    makers={
        "x": matrix,
        "model": lambda: SmallCNN().eval(),
        "batch": images,
        "sizes": lambda: random.sample(range(2, 30), 5),
    },
)
op_histogram = LAB.exercise(
    "op_histogram",
    points=3,
    forbids=("course_utils.graphs:op_name", "course_utils.graphs:count_ops"),
)
recording_backend = LAB.exercise("RecordingBackend", points=4)
annotate_shapes = LAB.exercise("annotate_shapes", points=4)
clip_in_one_graph = LAB.exercise("clip_in_one_graph", points=5)
predict_compiles = LAB.exercise("predict_compiles", points=4)
LAB.question("why_parameters_are_inputs", points=2)


# op_histogram


def counts(trace=with_dynamo, **expected: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        histogram = answer(program.prepared[0])
        expect(isinstance(histogram, dict), f"Expected a Counter, got {histogram!r}.")
        expect_equal(dict(+Counter(histogram)), expected, "the histogram")

    return Judge(try_on, prepare=trace)


@op_histogram.case(counts(sin=2, add=1))
def functions_and_operators(x):
    """Placeholders and the output are not calls. A function's key is its `__name__`."""
    return torch.sin(x) + torch.sin(x)


@op_histogram.case(counts(relu=3, add_=1))
def one_name_in_three_spellings(x):
    """A method's target is already a string. `add_` is not `add`."""
    return torch.relu(F.relu(x.relu())).add_(1)


@op_histogram.case(
    counts(conv2d=2, batch_norm=2, sigmoid=2, mul=2, adaptive_avg_pool2d=1, flatten=1, linear=1)
)
def the_running_model(model, batch):
    """Node names are made unique (`sigmoid_1`) or taken from variables (`y`). Use the target."""
    return model(batch)


@op_histogram.case(
    counts(with_symbolic_trace, Tanh=2, Softplus=1, neg=1),
    layers=lambda: nn.Sequential(nn.Tanh(), nn.Sequential(nn.Softplus(), nn.Tanh())),
)
def modules_in_a_symbolic_trace(x, layers):
    """A `call_module` target is a path such as `layers.1.0`. What is the class at that path?"""
    return -layers(x)


# RecordingBackend


@recording_backend.case()
def one_graph_run_three_times(RecordingBackend, x):
    """The backend is called once for a graph. What it returns gets new inputs on each run."""
    backend = RecordingBackend()
    compiled = torch.compile(lambda x: x.cos() * 2, backend=backend)
    for step in range(3):
        expect_close(compiled(x + step), (x + step).cos() * 2, f"The result of call {step + 1}")
    expect_equal([type(gm.graph) for gm in backend.graphs], [torch.fx.Graph], "the graphs")
    expect_equal(backend.runs, [3], "runs")


@recording_backend.case(weight=2)
def graphs_that_take_turns(RecordingBackend, x):
    """When an old graph runs again, which entry of `runs` does its function add to?"""

    def in_two_pieces(x):  # one graph before the branch, and one for each side
        y = x.abs() + 1
        return y.log() if x.sum() > 0 else y.sqrt()

    backend = RecordingBackend()
    compiled = torch.compile(in_two_pieces, backend=backend)
    for sign in (1, -1, 1):
        compiled(sign * x.abs())
    expect_equal(len(backend.graphs), 3, "the number of graphs")
    expect("log" in backend.graphs[1].code, "The graphs are not in the order they arrived in.")
    expect_equal(backend.runs, [3, 2, 1], "runs")


@recording_backend.case()
def a_size_as_an_input(RecordingBackend, x):
    """Not every input of a graph is a tensor. Pass them all on as they come."""
    backend = RecordingBackend()
    compiled = torch.compile(lambda x: x * len(x), backend=backend, dynamic=True)
    for rows in (x[:2].clone(), x[:3].clone()):
        expect_close(compiled(rows), rows * len(rows), "The result")
    expect_equal(backend.runs, [2], "runs")


@recording_backend.case()
def two_backends(RecordingBackend, x):
    """A list made in the class body belongs to the class, and every instance shares it."""
    used, unused = RecordingBackend(), RecordingBackend()
    torch.compile(lambda x: x + 1, backend=used)(x)
    expect_equal((len(used.graphs), used.runs), (1, [1]), "the used backend's graphs and runs")
    expect_equal((unused.graphs, unused.runs), ([], []), "the unused backend's graphs and runs")


@recording_backend.case(weight=2, model=SmallCNN)
def a_model_in_training_mode(RecordingBackend, model, batch):
    """The example inputs are the real tensors. A run at compile time is one run too many."""
    backend = RecordingBackend()
    compiled = torch.compile(lambda model, batch: model(batch), backend=backend)
    expect_same_behaviour(SmallCNN.forward, compiled, [model, batch], "The compiled model")
    expect_equal(backend.runs, [1], "runs")


# annotate_shapes


def expect_annotated(gm, inputs) -> None:
    """Compare the annotations with a real run."""
    run = Interpreter(gm, garbage_collect_values=False)
    run.run(*inputs)
    for node, value in run.env.items():
        if isinstance(value, Tensor) and node.op != "output":
            expect("tensor_meta" in node.meta, f'The node {node.name} has no meta["tensor_meta"].')
            found = node.meta["tensor_meta"]
            what = f"the shape and dtype of {node.name}"
            expect_equal((tuple(found.shape), found.dtype), (tuple(value.shape), value.dtype), what)


def _annotates(answer, program: Program) -> None:
    gm, inputs = program.prepared

    def annotate(*inputs) -> None:
        answer(gm, list(inputs))

    # From outside, annotating must look exactly like doing nothing.
    expect_same_behaviour(lambda *inputs: None, annotate, inputs, "Your function")
    expect_annotated(gm, inputs)


annotates = Judge(_annotates, prepare=with_dynamo)


@annotate_shapes.case(annotates)
def shapes_and_dtypes(model, batch):
    """Every node that holds a tensor is annotated, placeholders included."""
    return model(batch).argmax(dim=1)


@annotate_shapes.case()
def inputs_of_another_size(annotate_shapes, x):
    """`example_value` describes the inputs that Dynamo saw. These are different ones."""
    gm, _ = capture(lambda x: x.T @ x.relu(), x)
    inputs = [torch.randn(len(x) + 1, 3, dtype=torch.float64)]
    annotate_shapes(gm, inputs)
    expect_annotated(gm, inputs)


@annotate_shapes.case(annotates, weight=2, model=SmallCNN)
def writes_and_random_draws(x, model, batch):
    """What does a real run do to `x`, to the running statistics and to the random generator?"""
    x.add_(1)
    return F.dropout(model(batch)), x


@annotate_shapes.case(weight=2, model=SmallCNN)
def a_graph_that_owns_its_layers(annotate_shapes, model, batch):
    """A symbolic trace keeps its weights and buffers inside. They need to be fake too."""
    gm = symbolic_trace(model)
    annotate_shapes(gm, [batch])
    expect_equal(model.bn1.num_batches_tracked.item(), 0, "bn1.num_batches_tracked")
    expect_annotated(gm, [batch])


@annotate_shapes.case(weight=2)
def a_result_too_large_to_allocate(annotate_shapes, sizes):
    """Running on copies is still running. Which kind of tensor has a shape and no data?"""
    gm, _ = capture(lambda v: torch.outer(v, v), torch.zeros(2))
    n = 2**26 + sizes[0]
    annotate_shapes(gm, [torch.zeros(1).expand(n)])
    (outer,) = gm.graph.output_node().all_input_nodes
    expect("tensor_meta" in outer.meta, 'The result has no meta["tensor_meta"].')
    expect_equal(tuple(outer.meta["tensor_meta"].shape), (n, n), "the result's shape")


@annotate_shapes.case(annotates)
def a_graph_that_turns_gradients_off(x):
    """Grad mode is not a tensor, so this node has its effect even among fake ones."""
    torch.set_grad_enabled(False)
    return x * 2


@annotate_shapes.case()
def a_call_under_no_grad(annotate_shapes, x):
    """Put back the mode that you found, whichever it was."""
    gm, inputs = capture(lambda x: x + 1, x)
    with torch.no_grad():
        annotate_shapes(gm, inputs)
        expect(not torch.is_grad_enabled(), "Grad mode was off, and your function turned it on.")
    expect_annotated(gm, inputs)


@annotate_shapes.case()
def an_input_that_is_a_number(annotate_shapes, x):
    """Only a tensor has a fake twin."""
    gm = symbolic_trace(lambda x, copies: x.repeat(copies, 1))
    annotate_shapes(gm, [x, 3])
    expect_annotated(gm, [x, 3])


# clip_in_one_graph


def clip_and_score(x: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """x shrunk to a length of at most `limit`, and the mean of its positive entries."""
    length = x.norm().item()
    if length > limit:
        x = x * (limit / length)
    positive = x[x > 0]
    if len(positive) == 0:
        return x, x.sum() * 0
    return x, positive.mean()


def _copying(function):
    """The original sometimes returns x itself. No single graph can, so sharing is not compared."""
    return lambda *args: tree_map_only(Tensor, torch.clone, function(*args))


def expect_repaired(answer, x: Tensor, limit: float) -> None:
    original = observe(_copying(clip_and_score), [x, limit])
    eager = observe(_copying(answer), [x, limit])
    before = graphs_compiled()
    compiled = observe(_copying(torch.compile(answer, backend="eager")), [x, limit])
    if (graphs := graphs_compiled() - before) != 1:
        lines = "".join(f"\n    {line}" for line in graph_breaks(answer, x.clone(), limit))
        require(False, f"It compiles to {graphs} graphs.{' It breaks at:' * bool(lines)}{lines}")
    expect_all_captured(answer, x, limit)
    for behaviour in (eager, compiled):
        found = difference(original, behaviour)
        expect(found is None, f"Your function {found}.")


@clip_in_one_graph.case()
def a_long_tensor_is_clipped(clip_in_one_graph, x):
    """The score is the mean of the positive entries of the clipped tensor."""
    expect_repaired(clip_in_one_graph, 10 * x, limit=1.5)


@clip_in_one_graph.case()
def a_short_tensor_of_float64(clip_in_one_graph, x):
    """A short tensor is not stretched, and zeros do not count as positive."""
    expect_repaired(clip_in_one_graph, x.relu().double() - 0.1 * (x < -1), limit=100.0)


@clip_in_one_graph.case()
def no_entry_is_positive(clip_in_one_graph, x):
    """What does your mean divide by here?"""
    expect_repaired(clip_in_one_graph, -x.abs(), limit=2.0)


@clip_in_one_graph.case()
def gradients_of_a_clipped_tensor(clip_in_one_graph, x):
    """In the original, can a gradient flow through `length`?"""
    expect_repaired(clip_in_one_graph, x.requires_grad_(), limit=0.5)


@clip_in_one_graph.case()
def gradients_at_zero(clip_in_one_graph, x):
    """NaN comes from dividing by zero, even on the unused side of a `where`. A finite error
    means that entries of exactly 0 get a gradient from the score, as `clamp` would give them."""
    expect_repaired(clip_in_one_graph, torch.zeros_like(x, requires_grad=True), limit=1.0)


@clip_in_one_graph.case()
def a_tiny_tensor_and_limit(clip_in_one_graph, x):
    """A small constant added to the length is not small beside this one."""
    expect_repaired(clip_in_one_graph, (1e-15 * x).requires_grad_(), limit=1e-15)


# predict_compiles


def observed_compiles(shapes) -> list[bool]:
    """Call a newly compiled `x.sin()` with each shape, and report which calls compiled."""
    compiles = []
    with fresh_compiler():
        compiled = torch.compile(lambda x: x.sin(), backend="eager")
        for shape in shapes:
            before = graphs_compiled()
            compiled(torch.zeros(shape))
            compiles.append(graphs_compiled() > before)
    return compiles


def expect_predicted(answer, shapes) -> None:
    with without_the_compiler():
        predicted = list(answer(list(shapes)))
    expect_equal(len(predicted), len(shapes), "the number of predictions")
    for index, compiled in enumerate(observed_compiles(shapes)):
        did = "compiled" if compiled else "did not compile"
        story = f"After {shapes[:index]}, Dynamo {did} for {shapes[index]}. You said otherwise."
        expect(is_equal(predicted[index], compiled), story)


@predict_compiles.case()
def a_batch_size_that_keeps_changing(predict_compiles, sizes):
    """What does the second graph assume about the dimension that changed?"""
    a, b, c, d, _ = sizes
    expect_predicted(predict_compiles, [(a, d), (a, d), (b, d), (c, d), (a, d)])


@predict_compiles.case()
def one_dimension_and_then_another(predict_compiles, sizes):
    """Dimensions become dynamic one by one, and stay so."""
    a, b, c, d, e = sizes
    expect_predicted(predict_compiles, [(a, b), (c, b), (a, d), (e, e), (d, c)])


@predict_compiles.case()
def sizes_zero_and_one(predict_compiles, sizes):
    """A dynamic size is assumed to be at least 2."""
    a, b, c, _, _ = sizes
    expect_predicted(predict_compiles, [(a,), (b,), (1,), (0,), (c,), (1,)])


@predict_compiles.case()
def an_old_graph_still_fits(predict_compiles, sizes):
    """Every graph in the cache is tried, not only the newest."""
    a, b, c, d, e = sizes
    expect_predicted(predict_compiles, [(1, a), (b, a), (1, a), (1, c), (d, a), (1, e), (d, e)])


@predict_compiles.case()
def a_size_of_one_is_remembered(predict_compiles, sizes):
    """A call with size 1 gets an exact graph, and still shows that its dimension varies."""
    a, b, c, d, e = sizes
    expect_predicted(predict_compiles, [(a, b), (1, b), (a, c), (d, e)])
