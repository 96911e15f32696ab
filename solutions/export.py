"""Reference answers of lab 19."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, export
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule

from course_utils.graphs import aten


def run_exported(program: ExportedProgram, *args: Tensor) -> list[Any]:
    """Run the program's bare graph, carry out its writes, and return the model's results."""
    signature = program.graph_signature
    state: dict[Any, Any] = {**program.state_dict, **program.constants}
    given = dict(zip(signature.user_inputs, args, strict=True))
    inputs = [
        given[spec.arg.name] if spec.kind is InputKind.USER_INPUT else state[spec.target]
        for spec in signature.input_specs
    ]
    results = []
    for spec, value in zip(signature.output_specs, program.graph_module(*inputs), strict=True):
        if spec.kind is OutputKind.BUFFER_MUTATION:
            state[spec.target].copy_(value)
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            given[str(spec.target)].copy_(value)
        else:
            results.append(value)
    return results


def export_any_size(model: Any, tokens: Tensor, mask: Tensor) -> ExportedProgram:
    """Export a `PairedTokens` for every batch size, and every even length that it can take."""
    # An example with one row would make the batch size a constant.
    example = torch.cat([tokens, tokens]), torch.cat([mask, mask])
    pairs = Dim("pairs", min=2, max=len(model.positions) // 2)
    sizes = {0: Dim("batch"), 1: 2 * pairs}
    return export(model, example, dynamic_shapes=(sizes, sizes))


def lower_for_device(program: ExportedProgram) -> ExportedProgram:
    """A program of core operators, but with its linear layers whole and no GELU."""

    def gelu(x: Tensor, approximate: str = "none") -> Tensor:
        if approximate == "tanh":
            return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    table = torch.export.default_decompositions()
    del table[aten.linear.default]
    table[aten.gelu.default] = gelu
    return program.run_decompositions(table)


def drop_dropouts(program: ExportedProgram) -> int:
    """Remove each dropout that is not training, in place. Return how many there were."""
    count = 0
    for node in program.graph.find_nodes(op="call_function", target=aten.dropout.default):
        source, _, is_training = node.args
        if not is_training:
            node.replace_all_uses_with(source)
            # If the node was a result, the signature knows it by its name.
            program.graph_signature.replace_all_uses(node.name, source.name)
            program.graph.erase_node(node)
            count += 1
    program.graph_module.recompile()
    return count


def break_cache() -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
    """A program and two inputs, where the first one's cached graph is wrong for the second."""
    return lambda x: x.float() * 2, torch.ones(3), torch.ones(3, dtype=torch.int64)


def cache_key(gm: GraphModule, inputs: list[Any]) -> str:
    """A key that is equal for two graphs exactly when one's compiled code serves for the other."""
    tensors = [(tuple(x.shape), x.stride(), x.dtype) for x in inputs if torch.is_tensor(x)]
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return repr((gm.code, tensors, autocast))


why_export_refuses = """
A compiled function still has its Python beside it. If a guard fails, Dynamo traces again, and at a
graph break the interpreter runs the awkward step. An exported program is run where there is no
source, and perhaps no Python, so nothing can be traced again and there is nobody to hand a break
to. Every assumption must therefore be declared, and one that the declared sizes would break is an
error at export. What export cannot refuse is Python state: a counter or a flag is read once and
becomes a constant, with no guard. I would run the loaded program beside the model, for several
calls and at both ends of each range.
"""
why_export_refuses_rubric = [
    "Says that torch.compile can trace again or fall back, since the Python is still there.",
    "Says that an exported program runs without its source, so it can do neither.",
    "Names a silent fault: Python state or a flag that is frozen into the graph.",
    "Gives a test that would find it, such as several calls beside the eager model.",
]
