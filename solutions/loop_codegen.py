"""Lab 21: a small Inductor."""

import hashlib
import math
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path

from torch import Tensor
from torch.fx import GraphModule, Node

from course_utils.graphs import calls, op_name, replace_with, shape_of, source_of, tidy
from course_utils.loops.bodies import (
    Apply,
    Constant,
    Index,
    Kernel,
    Load,
    Lowering,
    Reduce,
    Value,
    make_kernels,
)
from course_utils.loops.c_code import HEADER, STARTS, Loop, c_float, c_function, compiler_command
from course_utils.loops.launching import kernel_folder, launcher
from course_utils.loops.operators import FORMULAS, can_generate, is_reduction, pointwise_form


def offset_of(tensor: Tensor, index: Index) -> str:
    """How many elements past the tensor's first this one lies, as an expression in C."""
    pairs = zip(index, tensor.stride(), strict=True)
    return " + ".join(f"{stride} * {entry}" for entry, stride in pairs if entry) or "0"


def lower_node(node: Node, index: Index, lowering: Lowering) -> Value:
    """The element of the node's result at this index, from the elements of its operands."""
    if is_reduction(node):
        source, variable = source_of(node), lowering.new_variable()
        *rows, size = shape_of(source)
        # With keepdim the index has a last 0, which the variable replaces.
        item = lowering.value_of(source, (*index[: len(rows)], variable))
        total = Reduce("maximum" if op_name(node) == "amax" else "add", variable, size, item)
        return Apply("div", (total, Constant(size))) if op_name(node) == "mean" else total

    def element_of(operand: Node | float) -> Value:
        if not isinstance(operand, Node):
            return Constant(operand)
        shape = shape_of(operand)
        aligned = zip(shape, index[len(index) - len(shape) :], strict=True)
        return lowering.value_of(operand, tuple(0 if n == 1 else entry for n, entry in aligned))

    op, operands = pointwise_form(node)
    return Apply(op, tuple(map(element_of, operands)))


def choose_stored(gm: GraphModule) -> set[Node]:
    """The nodes that get a kernel and memory of their own. The rest are computed where needed."""

    def rows(node: Node) -> int:
        return math.prod(shape_of(node)[:-1])

    home: dict[Node, Node] = {}  # the stored node in whose kernel each one is computed
    for node in reversed(calls(gm)):  # so that its users have been decided
        if not can_generate(node):
            continue
        homes = {home.get(user) for user in node.users}  # None, for a user that needs memory
        if len(homes) > 1 or None in homes or max(map(rows, node.users)) > rows(node):
            home[node] = node
        else:
            home[node] = home[next(iter(node.users))]
    return set(home.values())


def emit_value(value: Value, loops: list[Loop]) -> str:
    """See that a C variable holds the value, inside these loops. Return the variable's name."""
    while len(loops) > 1 and loops[-1].variable not in value.variables:
        loops = loops[:-1]  # it is the same in every turn of that loop
    home = loops[-1]
    if value in home.names:
        return home.names[value]
    name = home.names[value] = home.new_name()
    match value:
        case Constant(number):
            home.lines.append(f"float {name} = {c_float(number)};")
        case Load(buffer, tensor, index):
            home.lines.append(f"float {name} = {buffer}[{offset_of(tensor, index)}];")
        case Apply(op, operands):
            names = [emit_value(operand, loops) for operand in operands]
            home.lines.append(f"float {name} = {FORMULAS[op].format(*names)};")
        case Reduce(op, variable, size, body):
            inner = Loop(variable, size)
            item = emit_value(body, [*loops, inner])
            inner.lines.append(f"{name} = {FORMULAS[op].format(name, item)};")
            home.lines.append(f"float {name} = {c_float(STARTS[op])};")
            home.lines += inner.as_c(total=(value, name))
    return name


def emit_kernel(kernel: Kernel) -> str:
    """The kernel as a C function."""
    loops = [Loop(), *(Loop(variable, size) for variable, size in kernel.loops)]
    element = emit_value(kernel.body, loops)
    loops[-1].lines.append(f"out[{offset_of(kernel.result, kernel.index)}] = {element};")
    for inner, outer in pairwise(reversed(loops)):
        outer.lines += inner.as_c(threads=outer is loops[0] and kernel.is_worth_threads)
    return c_function(kernel, loops[0].lines)


def compile_c(source: str, command: list[str], folder: Path) -> Path:
    """A shared library of the source, in the folder. It is compiled only if it is not there yet."""
    key = hashlib.sha256(repr((source, command)).encode()).hexdigest()
    library = folder / f"{key}.so"
    if not library.exists():
        # Under another name until it is whole, or an interrupt would leave half of one for ever.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch) / library.name
            arguments = [*command, "-o", str(draft)]
            done = subprocess.run(arguments, input=source, capture_output=True, text=True)
            if done.returncode != 0:
                raise RuntimeError(f"The C compiler failed:\n{done.stderr}")
            draft.replace(library)
    return library


def generate_kernels(gm: GraphModule) -> int:
    """Replace all that can be generated with calls of compiled kernels. Return their number."""
    kernels = make_kernels(gm, choose_stored(gm), lower_node)
    if not kernels:
        return 0
    distinct = {kernel.name: kernel for kernel in kernels.values()}
    source = HEADER + "\n".join(map(emit_kernel, distinct.values()))
    library = compile_c(source, compiler_command(), kernel_folder())
    # From the end, since a kernel's inputs are the old nodes, and must still be in the graph.
    for node, kernel in reversed(kernels.items()):
        replace_with(node, launcher(library, kernel), *kernel.inputs)
    tidy(gm)
    return len(kernels)


when_fusion_pays = """
A pointwise operation does about one step of arithmetic for every eight to twelve bytes that it
moves, so it sits far to the left on the roofline, where time is bytes over bandwidth. Fusing
removes bytes and leaves the arithmetic, which moves the kernel to the right and up. A large product
already does hundreds of operations for each byte, and is bound by arithmetic, so there are few
bytes to save and a tuned library does the rest better. The transformer gains less than its kernels
since the products, which we left alone, take most of its time. Inlining loses where it repeats
costly work, as when a value that is broadcast over many rows is computed again for each.
"""
when_fusion_pays_rubric = [
    "Says that pointwise operations are bound by memory, so that saving bytes saves time.",
    "Says that a large product is bound by arithmetic, so that fusing it would save little.",
    "Explains the model's smaller gain by the share of its time that the products take.",
    "Gives a case where inlining loses by repeating work, such as a broadcast over rows.",
]
