"""A worked example of a pass that targets a library: a layer and its ReLU as one oneDNN call."""

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from course_utils.graphs import called_module, calls, has_hooks, op_name, replace_module


class WithRelu(nn.Module):
    def __init__(self, layer: nn.Conv2d | nn.Linear) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, input: Tensor) -> Tensor:
        layer, onednn = self.layer, torch.ops.mkldnn
        relu: tuple[str, list[float], str] = "relu", [], ""  # the op, its parameters, its variant
        if isinstance(layer, nn.Linear):
            return onednn._linear_pointwise(input, layer.weight, layer.bias, *relu)
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        result = onednn._convolution_pointwise(input, layer.weight, layer.bias, *geometry, *relu)
        return result.contiguous()  # oneDNN puts the channels last, and a later view would mind


def fuse_relu_into_onednn(gm: GraphModule) -> int:
    """For a symbolic trace with batched inputs, at inference. Without oneDNN it does nothing."""
    count = 0
    for node in calls(gm) if torch.backends.mkldnn.is_available() else []:
        if _has_a_kernel(layer := called_module(node)) and len(node.users) == 1:
            (user,) = node.users
            if _is_relu(user):
                replace_module(node, WithRelu(layer))
                user.replace_all_uses_with(node)
                gm.graph.erase_node(user)
                count += 1
    gm.recompile()
    return count


def _has_a_kernel(layer: nn.Conv2d | nn.Linear) -> bool:
    if type(layer) not in (nn.Conv2d, nn.Linear) or has_hooks(layer):
        return False
    plain = isinstance(layer, nn.Linear) or (
        layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
    )
    return plain and layer.weight.dtype == torch.float32


def _is_relu(node: Node) -> bool:
    module = called_module(node)
    return op_name(node) == "relu" or (type(module) is nn.ReLU and not has_hooks(module))
