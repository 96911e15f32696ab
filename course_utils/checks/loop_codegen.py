"""Visible cases of lab 21."""

import copy
import ctypes
import itertools
import math
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import calls, op_name
from course_utils.graphs.behaviour import zeros_differ
from course_utils.harness.expect import (
    Failure,
    expect,
    expect_close,
    expect_equal,
    expect_error,
    require,
)
from course_utils.harness.inputs import normal
from course_utils.harness.labs import Judge, Lab, Program
from course_utils.judges.costs import all_or_nothing, by_cost
from course_utils.judges.passes import apply_pass
from course_utils.loops.bodies import (
    Apply,
    Constant,
    Kernel,
    Load,
    Reduce,
    Value,
    fusion_cost,
    make_kernels,
    traffic,
)
from course_utils.loops.c_code import HEADER, REQUIRES, Loop, c_function, compiler_command
from course_utils.loops.launching import c_function_in, kernel_launched_by
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.loops.operators import can_generate, decomposed

ODD = [0.0, -0.0, 1.0, -2.0, math.inf, -math.inf, math.nan]

LAB = Lab(
    "21_loop_codegen",
    makers={
        **dict.fromkeys(("x", "y"), normal(4, 6)),
        "bias": normal(6),
        "scale": normal(),
        "column": normal(4, 1),
        "square": normal(6, 6),
        "batch": normal(2, 4, 6),
        "odd": lambda: torch.tensor(ODD).repeat(7, 3)[:, torch.randperm(21)],
    },
    requires=REQUIRES,
)
offset_of = LAB.exercise("offset_of", points=2, requires=())
lower_node = LAB.exercise("lower_node", points=4, requires=())
choose_stored = LAB.exercise("choose_stored", points=3, requires=())
emit_value = LAB.exercise("emit_value", points=4)
emit_kernel = LAB.exercise("emit_kernel", points=2)
compile_c = LAB.exercise("compile_c", points=2, requires=())
generate_kernels = LAB.exercise("generate_kernels", points=3)
LAB.question("when_fusion_pays", points=2)


def _turns(sizes: dict[str, int]) -> list[dict[str, int]]:
    """The values of the variables in each turn of some nested loops."""
    every = itertools.product(*map(range, sizes.values()))
    return [dict(zip(sizes, values, strict=True)) for values in every]


def _at(index: Any, variables: dict[str, int]) -> tuple[int, ...]:
    return tuple(variables[entry] if isinstance(entry, str) else entry for entry in index)


# offset_of


def _locates(answer, program: Program) -> None:
    tensor, index = program.function(*program.args)
    text = answer(tensor, index)
    is_arithmetic = type(text) is str and re.fullmatch(r"[\w\s+*()]+", text) and "**" not in text
    require(is_arithmetic, f"Expected C with names, numbers, + and *. Got {text!r}.")
    for variables in _turns({e: n for e, n in zip(index, tensor.shape, strict=True) if e}):
        wanted = tensor[_at(index, variables)].storage_offset() - tensor.storage_offset()
        found = eval(text, {"__builtins__": {}}, dict(variables))
        expect(
            found == wanted, f"For {variables}, {text!r} is {found}. The element is at {wanted}."
        )


LOCATES = Judge(_locates, caption="the tensor, and the index")


@offset_of.case(LOCATES)
def rows_one_after_another(x):
    """A step down is a whole row."""
    return x, ("i0", "i1")


@offset_of.case(LOCATES)
def a_transposed_slice(x):
    """Its shape says nothing about its memory. And its pointer is already at its first element."""
    return x[1:, ::2].T, ("i0", "r0")


@offset_of.case(LOCATES)
def an_expanded_column(column):
    """Each row is one number, many times over."""
    return column.expand(2, 4, 6), (0, "i1", "i2")


@offset_of.case(LOCATES)
def no_dimensions():
    """An empty string is no expression."""
    return torch.tensor(5.0), ()


# lower_node


def _element(value: Value, buffers: dict[str, Tensor], variables: dict[str, int]) -> Tensor:
    """What a body means, worked out one number at a time."""
    match value:
        case Constant(number) if isinstance(number, int | float):
            return torch.tensor(float(number))
        case Load(buffer, tensor, index):
            if not set(index) <= {0, *variables}:
                raise Failure(f"The index {index} has an entry that is neither 0 nor a loop's.")
            place = _at(index, variables)
            is_inside = all(at < size for at, size in zip(place, tensor.shape, strict=True))
            expect(is_inside, f"It reads {place} of a tensor of shape {tuple(tensor.shape)}.")
            return buffers[buffer][place].float()
        case Apply(op, operands):
            first, *others = (_element(operand, buffers, variables) for operand in operands)
            return getattr(torch, op)(first.bool() if op == "where" else first, *others).float()
        case Reduce("add" | "maximum" as op, variable, size, body):
            expect(
                variable not in variables, f"Two nested loops both have the variable {variable}."
            )
            items = [_element(body, buffers, variables | {variable: at}) for at in range(size)]
            return torch.stack(items).sum() if op == "add" else torch.stack(items).max()
    raise Failure(f"Expected a Constant, a Load, an Apply or a Reduce. Got {value!r}.")


def _meaning(kernel: Kernel, buffers: dict[str, Tensor]) -> Tensor:
    result = torch.empty(kernel.result.shape, dtype=kernel.result.dtype)
    sizes = {str(e): n for e, n in zip(kernel.index, result.shape, strict=True) if e}
    for variables in _turns(sizes):
        result[_at(kernel.index, variables)] = _element(kernel.body, buffers, variables)
    return result


def _decomposed(program: Program):
    return decomposed(program.function, *program.args)


def _lowers(answer, program: Program) -> None:
    gm = program.prepared
    given = dict(zip(gm.graph.find_nodes(op="placeholder"), program.args, strict=True))
    (kernel,) = make_kernels(gm, calls(gm)[-1:], answer).values()
    expect(set(kernel.inputs) <= set(given), "It loads a value that it should compute.")
    buffers = {f"in{number}": given[node] for number, node in enumerate(kernel.inputs)}
    expect_close(_meaning(kernel, buffers), program.function(*program.args), "The body's result")


LOWERS = Judge(_lowers, prepare=_decomposed, caption="all of this is lowered into one body")


@lower_node.case(LOWERS)
def tensors_and_numbers(x, y):
    """Each operand is a node, whose element `lowering` gives, or a number."""
    return (x - y).exp() / 2


@lower_node.case(LOWERS)
def a_bias_is_broadcast(batch, bias):
    """Shapes are lined up at their ends."""
    return batch + bias


@lower_node.case(LOWERS)
def a_column_is_broadcast(x, column):
    """A dimension of size 1 is always read at 0."""
    return torch.where(x > 0, column, x)


@lower_node.case(LOWERS)
def an_operand_with_no_dimensions(x, scale):
    """Its index is empty. What does `index[-0:]` give?"""
    return x * scale


@lower_node.case(LOWERS)
def a_sum_of_each_row(batch):
    """The operand has one dimension more than the result."""
    return batch.sum(-1)


@lower_node.case(LOWERS)
def a_mean_that_keeps_its_dimension(x):
    """There is no `Reduce` for a mean."""
    return x - x.mean(-1, keepdim=True)


@lower_node.case(LOWERS)
def one_reduction_inside_another(batch):
    """Each needs a variable of its own."""
    return batch.softmax(-1).amax(-1).sum(-1)


# choose_stored


def _cost_of_choice(answer, program: Program) -> int:
    gm = program.prepared
    code, found = str(gm.graph), answer(gm)
    is_a_set = type(found) in (set, frozenset)
    is_nodes = is_a_set and all(isinstance(n, Node) and n.graph is gm.graph for n in found)
    require(is_nodes, f"Expected a set of the graph's nodes, got {found!r}.")
    require(str(gm.graph) == code, "The graph was changed.")
    try:
        return fusion_cost(gm, found)
    except ValueError as error:
        raise Failure(f"The choice is not valid: {error}") from None


def _worse_extreme(gm: GraphModule) -> set[Node]:
    """The naive answer: to store everything or to inline all that can be, whichever costs more."""
    every = set(filter(can_generate, calls(gm)))
    fewest = {node for node in every if not every.issuperset(node.users)}
    return max(every, fewest, key=lambda stored: fusion_cost(gm, stored))


def costs_at_most(reference: int) -> Judge:
    return all_or_nothing(by_cost(_cost_of_choice, _worse_extreme, "bytes", reference, _decomposed))


def _is_valid(answer, program: Program) -> None:
    _cost_of_choice(answer, program)


@choose_stored.case(costs_at_most(216))
def a_chain(x, bias):
    """A stored value is written once and read again. What does that buy here?"""
    return (x * 2 + bias).tanh()


@choose_stored.case(Judge(_is_valid, prepare=_decomposed))
def a_product_and_a_view(x, square):
    """Neither is ours, so what they read must be in memory. Only one choice is valid."""
    return -(x.exp() @ square).relu().T


@choose_stored.case(costs_at_most(192))
def many_users_in_one_kernel(x):
    """A softmax reads its exponential twice. How many kernels need it?"""
    return x.softmax(-1)


@choose_stored.case(costs_at_most(576))
def users_in_two_kernels(x):
    """Neither user of the exponential is stored. How often is it computed, if it is inlined?"""
    y = x.exp()
    return (y + 1).sin(), (y - 1).cos()


@choose_stored.case(costs_at_most(352))
def a_value_that_every_row_reads(x, bias, column):
    """Which of the three small values would be computed again for each row, and at what price?"""
    return (x + bias.exp()) * column.sin() - bias.abs()


@choose_stored.case(costs_at_most(3200), square=normal(16, 16))
def sums_of_rows_that_are_read_as_a_row(square):
    """With no keepdim, the sums make one row, which each row of the result reads."""
    return square - square.sum(-1)


# emit_value and emit_kernel: the cases build bodies by hand.

_COUNTING = """
long count;
float counted(float x) { count++; return exponential(x); }
#define exponential counted
"""
_MARGIN = 4096  # elements around each buffer, so that a small slip does not end the process


def load(number: int, tensor: Tensor, *index: Any) -> Load:
    return Load(f"in{number}", tensor, index)


def apply(op: str, *operands: Any) -> Apply:
    return Apply(op, tuple(Constant(o) if isinstance(o, int | float) else o for o in operands))


def _with_margins(tensor: Tensor) -> tuple[Tensor, Tensor]:
    memory = torch.full([2 * _MARGIN + tensor.untyped_storage().nbytes()], 7, dtype=tensor.dtype)
    return memory, memory.as_strided(tensor.shape, tensor.stride(), _MARGIN).copy_(tensor)


def _run_c(kernel: Kernel, function: str, exponentials: int) -> None:
    """Compile it without threads or vectors, so that the calls of `exp` can be counted."""
    source = f"{HEADER}{_COUNTING}{function}\nlong calls(void) {{ return count; }}"
    with empty_kernel_folder() as folder:
        command = [*compiler_command(), "-O0", "-fno-openmp", "-o", str(folder / "case.so")]
        done = subprocess.run(command, input=source, capture_output=True, text=True)
        complaints = re.findall(r"error: .*", done.stderr) or [done.stderr]
        require(done.returncode == 0, f"The C compiler says {complaints[0]}\n{function}")
        require(kernel.name in function, "The function does not have the kernel's name.")
        inputs = [_with_margins(tensor)[1] for tensor in kernel.buffers.values()]
        memory, result = _with_margins(kernel.result)
        c_function_in(folder / "case.so", kernel)(*(t.data_ptr() for t in (*inputs, result)))
        counted = ctypes.CDLL(str(folder / "case.so")).calls()
    expected = _meaning(kernel, kernel.buffers)
    expect_close(result, expected, "The result")
    expect(not zeros_differ(expected, result), "The result has a zero of the other sign.")
    result.fill_(7)
    expect(bool((memory == memory[0]).all()), "It writes outside its result.")
    expect_equal(counted, exponentials, "the number of exponentials computed")


def computes(exponentials: int = 0) -> Judge:
    def try_on(answer, program: Program) -> None:
        kernel = Kernel(torch.zeros(4, 6), program.function(*program.args))
        body, rows, columns = Loop(), Loop("i0", 4), Loop("i1", 6)
        name = answer(kernel.body, loops := [body, rows, columns])
        require(type(name) is str, f"Expected the name of a C variable, got {name!r}.")
        require(len(loops) == 3, "The caller's list of loops was changed.")
        columns.lines.append(f"out[6 * i0 + i1] = {name};")
        rows.lines += columns.as_c()
        _run_c(kernel, c_function(kernel, body.lines + rows.as_c()), exponentials)

    return Judge(try_on, caption="the value, inside loops for i0 below 4 and i1 below 6")


@emit_value.case(computes())
def loads_and_a_constant(x, bias):
    """The operands' lines must come before the line that uses them."""
    return apply("div", apply("sub", load(0, x, "i0", "i1"), load(1, bias, "i1")), 3)


@emit_value.case(computes())
def infinity_and_a_negative_zero(x):
    """`c_float` can spell these."""
    return apply("maximum", apply("mul", load(0, x, "i0", "i1"), -0.0), -math.inf)


@emit_value.case(computes(exponentials=24))
def a_value_that_is_used_twice(x):
    """It should be computed once for each element, and not once for each use."""
    shared = apply("exp", load(0, x, "i0", "i1"))
    return apply("add", shared, apply("neg", apply("square", shared)))


@emit_value.case(computes(exponentials=5))
def values_that_the_inner_loop_does_not_change(x, column):
    """One exponential is the same all along a row, and the other everywhere."""
    scale = apply("mul", apply("exp", load(1, column, "i0", 0)), apply("exp", 0.5))
    return apply("mul", load(0, x, "i0", "i1"), scale)


@emit_value.case(computes(exponentials=24))
def a_sum_for_each_row(x):
    """Its loop belongs beside the loop over i1, and its total starts afresh in each row."""
    total = Reduce("add", "r0", 6, apply("exp", load(0, x, "i0", "r0")))
    return apply("div", load(0, x, "i0", "i1"), total)


@emit_value.case(computes())
def a_reduction_that_uses_another(x):
    """Both loops belong in the row, with the maximum's first. These items are all negative."""
    item = lambda r: apply("neg", apply("abs", load(0, x, "i0", r)))  # noqa: E731
    largest = Reduce("maximum", "r0", 6, item("r0"))
    return Reduce("add", "r1", 6, apply("sub", item("r1"), largest))


def fills(exponentials: int = 0) -> Judge:
    def try_on(answer, program: Program) -> None:
        kernel = Kernel(*program.function(*program.args))
        text = answer(kernel)
        require(type(text) is str, f"Expected C as a string, got {text!r}.")
        _run_c(kernel, text, exponentials)
        expect("omp parallel" not in text, "So small a kernel is not worth threads.")

    return Judge(try_on, kind="fill", caption="the result, and its body")


def _uses_threads(answer, program: Program) -> None:
    kernel = Kernel(*program.function(*program.args))
    lines = [
        line for line in answer(kernel).splitlines() if "omp parallel" in line or "for (" in line
    ]
    threaded = ["omp parallel" in line for line in lines]
    expect(
        threaded[:1] == [True] and sum(threaded) == 1,
        "Just the outermost loop should have threads.",
    )


@emit_kernel.case(fills(exponentials=8))
def three_loops(batch):
    """One line belongs in the middle loop. Is it there by the time that loop becomes text?"""
    row = apply("exp", load(0, batch, "i0", "i1", 0))
    return torch.zeros(2, 4, 6), apply("add", load(0, batch, "i0", "i1", "i2"), row)


@emit_kernel.case(fills())
def a_transposed_result(x):
    """The result has strides of its own."""
    return torch.zeros(6, 4).T, apply("neg", load(0, x, "i0", "i1"))


@emit_kernel.case(fills())
def a_result_with_no_loop(bias):
    """Then the store is in the kernel's own body."""
    return torch.zeros(1), Reduce("add", "r0", 6, load(0, bias, "r0"))


@emit_kernel.case(Judge(_uses_threads, pays_after="fill", caption="the result, and its body"))
def enough_work_for_threads():
    """Threads that start inside a loop would start again in each of its turns."""
    large = torch.zeros(8, 64, 512)
    return large, apply("exp", load(0, large, "i0", "i1", "i2"))


# compile_c: the compiler is a stand-in, which copies its input and notes that it has run.

_STAND_IN = """
import pathlib, sys
source, (_, log, *options, dash_o, output) = sys.stdin.read(), sys.argv
with open(log, "a") as file:
    file.write("x")
pathlib.Path(output).write_text(" ".join([source, *options]))
if "error" in source:
    sys.exit("line 1: that is not C")
"""


def compiling(runs: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        with empty_kernel_folder() as folder, empty_kernel_folder() as other:
            (log := other / "log").touch()

            def build(source, *options):
                command = [sys.executable, "-IS", "-c", _STAND_IN, str(log), *options]
                library = answer(source, command, folder)
                is_there = isinstance(library, Path) and library.is_file()
                require(is_there and library.parent == folder, "Expected a file in the folder.")
                wanted = " ".join([source, *options])
                expect_equal(library.read_text(), wanted, "what the library was made from")

            program.function(build)
            expect_equal(len(log.read_text()), runs, "the number of compilations")

    caption = "build(source, *options) calls your answer, always with the same folder"
    return Judge(try_on, direct=True, caption=caption)


@compile_c.case(compiling(runs=2))
def each_source_is_compiled_once(build):
    """The folder is all that lasts between calls. How does the third find the first's library?"""
    for source in ("one", "two", "one"):
        build(source)


@compile_c.case(compiling(runs=2))
def other_options_give_other_code(build):
    """The source is the same, and the library is not."""
    build("one", "-O0")
    build("one", "-O2")


@compile_c.case(compiling(runs=2))
def a_failure_is_not_cached(build):
    """This compiler has written its file by the time that it fails."""
    expect_error(RuntimeError, build, "an error")
    try:
        build("an error")
    except RuntimeError as error:
        expect("that is not C" in str(error), "The error does not say what the compiler said.")


# generate_kernels


def generates(kernels: int, floats: int | None = None) -> Judge:
    """The figures are the reference's. A cheaper choice of what to store may stay below them."""

    def try_on(answer, program: Program) -> None:
        gm = program.prepared
        with empty_kernel_folder() as folder:
            said = apply_pass(answer, gm, program.args)
            libraries = len(list(folder.iterdir()))
        made = sum(kernel_launched_by(node) is not None for node in calls(gm))
        expect(made <= kernels, f"It made {made} kernels, where {kernels} would do.")
        require(said == made, f"It made {made} kernels, and returned {said}.")
        expect(libraries <= min(kernels, 1), f"It compiled {libraries} libraries.")
        left = [node for node in calls(gm) if can_generate(node) or not node.users]
        expect(not any(op_name(node) != "copy_" for node in left), f"It left {left} behind.")
        if floats is not None:
            moved = traffic(gm)
            expect(moved <= 4 * floats, f"It moves {moved} bytes, where {4 * floats} would do.")
        expected, found = (run(*copy.deepcopy(program.args)) for run in (program.function, gm))
        expect(not zeros_differ(expected, found), "The result has a zero of the other sign.")

    return Judge(try_on, prepare=_decomposed).gated("kernel", opens=kernels > 0)


@generate_kernels.case(generates(1, floats=54))
def bias_and_gelu(x, bias):
    """One kernel does it all. Is anything else left in the graph?"""
    return F.gelu(x + bias)


@generate_kernels.case(generates(2, floats=126))
def one_kernel_reads_another(x, y, bias):
    """`kernel.inputs` are nodes of the old graph. In which order can you replace them?"""
    total = x + y
    return F.layer_norm(total, (6,), bias), total


@generate_kernels.case(generates(2))
def two_kernels_with_one_name(x, square):
    """C does not let you define a function twice."""
    return (x.tanh() @ square).tanh()


@generate_kernels.case(generates(3))
def nan_infinity_and_zeros(odd):
    """These must come out as in eager."""
    return odd.softmax(-1), -(odd * 0).relu(), torch.maximum(odd, 1 / odd).exp()


@generate_kernels.case(generates(0))
def nothing_to_generate(x, square):
    """Then there is nothing to compile either."""
    return (x.double() + 1).sin() @ square.double()
