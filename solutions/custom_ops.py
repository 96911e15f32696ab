"""Lab 05: a fused bias and GELU as a custom op."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from course_utils.graphs import storage_id

# Not the notebook's namespace, so that a student's op and this one can exist side by side.
NAMESPACE = "course_solutions"


def saved_bytes(fn: Callable[..., Any], *inputs: Any) -> int:
    """The bytes of all the storages that autograd saves while `fn(*inputs)` runs."""
    # Holding each storage keeps its id from passing to a later one.
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[storage_id(tensor)] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fn(*inputs)
    return sum(storage.nbytes() for storage in storages.values())


@torch.library.custom_op(f"{NAMESPACE}::fused_bias_gelu", mutates_args=())
def fused_bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """The exact GELU of `x + bias`, with the bias along the last dimension."""
    if bias.dim() != 1 or x.shape[-1:] != bias.shape:
        raise ValueError(f"A bias of shape {bias.shape} does not fit x of shape {x.shape}.")
    dtype = torch.promote_types(x.dtype, bias.dtype)
    wide = torch.promote_types(dtype, torch.float32)
    z = x.to(wide) + bias.to(wide)
    return (0.5 * z * (1 + torch.erf(z / math.sqrt(2)))).to(dtype).contiguous()


def bias_gelu_fake(x: Tensor, bias: Tensor) -> Tensor:
    """An empty tensor just like the kernel's result, or the kernel's error."""
    if bias.dim() != 1 or x.shape[-1:] != bias.shape:
        raise ValueError(f"A bias of shape {bias.shape} does not fit x of shape {x.shape}.")
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, bias.dtype))


class BiasGeluGradient:
    """The two halves of `fused_bias_gelu`'s autograd formula."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        """Save what `backward` needs."""
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of x and of the bias, given that of the result."""
        x, bias = ctx.saved_tensors
        wide = torch.promote_types(grad.dtype, torch.float32)
        z = x.to(wide) + bias.to(wide)
        cdf = 0.5 * (1 + torch.erf(z / math.sqrt(2)))
        density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        grad_z = grad.to(wide) * (cdf + z * density)
        return grad_z.to(x.dtype), grad_z.sum_to_size(bias.shape).to(bias.dtype)


def expose_fake(scale: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    """A program that compiles wrongly when `scale` has the lying fake kernel."""
    # The compiler believes that the result is bfloat16 already, and drops the conversion.
    return scale(x.bfloat16(), x[0]).bfloat16()


fused_bias_gelu.register_fake(bias_gelu_fake)
fused_bias_gelu.register_autograd(
    BiasGeluGradient.backward, setup_context=BiasGeluGradient.setup_context
)

why_the_builtin_wins = """
The derivative depends only on z = x + bias. F.gelu saves z, and the addition saves nothing, so it
holds one tensor the size of x. Our op holds x, which is as large, and the bias as well. The op
would win if x had to stay alive anyway, for instance because another operation saves it or it is
the model's input: the op then adds only the bias, while F.gelu adds a whole new tensor. The price
is one more addition in the backward pass.
"""

why_the_builtin_wins_rubric = [
    "Says that `F.gelu(x + b)` saves one tensor, the sum.",
    "Says that the op saves `x`, which is as large, and the bias.",
    "Describes a network in which `x` stays alive anyway.",
    "Names the price: the addition is done again in the backward pass.",
]
