"""Helpers for symbolically traced graphs, where layers are still modules."""

from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.fx import Node

from course_utils.graphs.calls import arguments
from course_utils.graphs.effects import written_by
from course_utils.graphs.example_values import attribute_of
from course_utils.torch_private import has_hooks

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_BATCH_NORM_STATE = ("running_mean", "running_var", "weight", "bias")


def called_module(node: Node) -> Any:
    """The module that a `call_module` node calls; None for any other node."""
    return attribute_of(node) if node.op == "call_module" else None


def batch_norm_arguments(node: Node) -> dict[str, Any] | None:
    """Read a batch-norm module or an `F.batch_norm` call as `F.batch_norm`'s arguments.

    The keys are input, running_mean, running_var, weight, bias, training and eps. A constant
    comes back as its tensor, and a value that the graph computes stays a `Node`.

    The result is None for any other node. It is also None for a module with hooks, and where
    the graph itself changes the tensors that would pass for constants.
    """
    module = called_module(node)
    if type(module) in _BATCH_NORMS and not has_hooks(module):
        given = {name: getattr(module, name) for name in (*_BATCH_NORM_STATE, "eps")}
        given["input"] = node.all_input_nodes[0]
        given["training"] = module.training or module.running_mean is None
    elif node.target is F.batch_norm:
        given = arguments(node)
        del given["momentum"]
        for name in _BATCH_NORM_STATE:
            if isinstance(given[name], Node) and given[name].op == "get_attr":
                given[name] = attribute_of(given[name])
    else:
        return None
    others = (other for other in node.graph.nodes if other is not node)
    return None if any(_changes_state(other, given["running_mean"]) for other in others) else given


def _changes_state(node: Node, mean: Any) -> bool:
    """Whether the node writes to any tensor of the model, or trains the layer that owns `mean`."""
    if (module := called_module(node)) is not None:
        return module.training and any(buffer is mean for buffer in module.buffers())
    return any(target.op == "get_attr" for target in written_by(node))
