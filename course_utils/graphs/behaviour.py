"""The one definition of "behaves as before"."""

import copy
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from course_utils.torch_private import as_plain_tensors, storage_id, tree_leaves

# Rounding that a rewrite may cause, relative to 1 + the largest value in the tensor.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 8e-2}


@dataclass(frozen=True)
class Behaviour:
    """All that a caller can observe of one call."""

    outputs: list[Any]
    inputs_afterwards: list[Tensor]
    gradients: list[Tensor] | RuntimeError
    shared_memory: list[int]
    random_state: Tensor
    grad_mode: bool


class Difference(str):
    """How two behaviours differ, as a phrase that continues "It ...". In general, in an effect."""

    error: Exception | None = None  # if it is that the second raised this


class InValues(Difference):
    """In what they return."""


class InGradients(Difference):
    """In the backward pass."""


def compare(
    original: Callable[..., Any], rewritten: Callable[..., Any], inputs: Sequence[Any]
) -> Difference | None:
    """Say how two functions differ on copies of these inputs, or None if only by rounding.

    Compared: outputs with their shapes and dtypes, gradients, writes to inputs and to the
    buffers of modules among them, which tensors share memory, random draws and grad mode.
    """
    return difference(observe(original, inputs), observe(rewritten, inputs))


def observe(function: Callable[..., Any], inputs: Sequence[Any]) -> Behaviour:
    """Call the function on copies of the inputs, leaving the random state as it was."""
    inputs = copy.deepcopy(list(inputs))
    tensors = _tensors_in(inputs)
    learnable = [tensor for tensor in tensors if tensor.requires_grad]
    with torch.random.fork_rng(devices=[]):
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            outputs = tree_leaves(function(*inputs))
            random_state, grad_mode = torch.get_rng_state(), torch.is_grad_enabled()
        # Before the generator is wound back, or a backward pass that draws again would get lucky.
        gradients = _gradients(outputs, learnable)
    storages = [storage_id(tensor) for tensor in tensors + _tensors_in(outputs)]
    return Behaviour(
        outputs=outputs,
        inputs_afterwards=tensors,
        gradients=gradients,
        shared_memory=[storages.index(storage) for storage in storages],
        random_state=random_state,
        grad_mode=grad_mode,
    )


def difference(before: Behaviour, after: Behaviour) -> Difference | None:
    """The first way in which `after` differs."""
    # Gradients in float32 are no finer than the half-precision values that they passed through.
    tolerance = max((TOLERANCE.get(t.dtype, 0) for t in _tensors_in(before.outputs)), default=0)
    if found := mismatch(before.outputs, after.outputs):
        return InValues(f"returns {found}")
    if found := mismatch(before.inputs_afterwards, after.inputs_afterwards):
        return Difference(f"leaves an input or a buffer with {found}")
    if not torch.equal(before.random_state, after.random_state):
        return Difference("draws other random numbers")
    if before.grad_mode != after.grad_mode:
        return Difference("leaves grad mode changed")
    if isinstance(before.gradients, list):
        if not isinstance(after.gradients, list):
            failure = InGradients(f"fails in the backward pass ({after.gradients})")
            failure.error = after.gradients
            return failure
        if found := mismatch(before.gradients, after.gradients, tolerance):
            return InGradients(f"gives gradients with {found}")
    if _tracked(before.outputs) != _tracked(after.outputs):
        return InGradients("changes which outputs require a gradient")
    if before.shared_memory != after.shared_memory:
        return Difference("changes which inputs and outputs share memory")
    return None


@as_plain_tensors()
def mismatch(expected: Any, actual: Any, tolerance: float = 0) -> str | None:
    """How two nests of tensors differ beyond rounding, as a noun phrase, or None."""
    wanted, got = tree_leaves(expected), tree_leaves(actual)
    if len(wanted) != len(got):
        return f"{len(got)} value(s) instead of {len(wanted)}"
    for want, have in zip(wanted, got, strict=True):
        if not (isinstance(want, Tensor) and isinstance(have, Tensor)):
            if type(want) is not type(have) or want != have:
                return f"{_brief(have)} instead of {_brief(want)}"
        elif type(have := Tensor.detach(have)) is not Tensor and not _is_torchs(type(have)):
            return f"a {type(have).__name__} instead of a tensor"
        elif have.shape != want.shape:
            return f"shape {tuple(have.shape)} instead of {tuple(want.shape)}"
        elif have.dtype != want.dtype:
            return f"dtype {have.dtype} instead of {want.dtype}"
        elif (gap := largest_difference(want, have)) > _allowance(want, tolerance):
            if gap == float("inf"):
                return "other values, with NaN or infinity on one side only"
            return f"other values (largest difference {gap:.2g})"
    return None


@as_plain_tensors()
def zeros_differ(expected: Any, actual: Any) -> bool:
    """Whether two nests of tensors, which otherwise agree, have 0.0 and -0.0 in one place."""
    pairs = zip(_tensors_in([expected]), _tensors_in([actual]), strict=True)
    return any(((a == 0) & (b == 0) & (a.signbit() != b.signbit())).any() for a, b in pairs)


def largest_difference(a: Tensor, b: Tensor) -> float:
    """The largest absolute difference. A NaN on one side only counts as infinitely far."""
    a, b = a.detach(), b.detach()
    wide = torch.promote_types(a.dtype, torch.float64)
    same = (a == b) | (a.isnan() & b.isnan())
    gaps = (a.to(wide) - b.to(wide)).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
    return gaps.max().item() if gaps.numel() else 0.0


def _is_torchs(kind: type) -> bool:
    """Any other class of tensor could say that it equals anything."""
    module = sys.modules.get(kind.__module__)
    return kind.__module__.startswith("torch.") and getattr(module, kind.__name__, None) is kind


def _allowance(expected: Tensor, at_least: float) -> float:
    if expected.dtype not in TOLERANCE or expected.numel() == 0:
        return 0
    scale = expected.detach().abs().nan_to_num(0, 0).max().item()
    return max(TOLERANCE[expected.dtype], at_least) * (1 + scale)


def _gradients(outputs: list[Any], learnable: list[Tensor]) -> list[Tensor] | RuntimeError:
    tracked = [tensor for tensor in _tensors_in(outputs) if tensor.requires_grad]
    if not tracked or not learnable:
        return [torch.zeros_like(tensor) for tensor in learnable]
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(tensor.shape, generator=generator).to(tensor) for tensor in tracked]
    try:
        return list(torch.autograd.grad(tracked, learnable, upstream, materialize_grads=True))
    except RuntimeError as error:
        return error


def _tensors_in(values: list[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in tree_leaves(values):
        if isinstance(value, nn.Module):
            found += [*value.parameters(), *value.buffers()]
        elif isinstance(value, Tensor):
            found.append(value)
    return found


def _tracked(outputs: list[Any]) -> list[bool]:
    return [tensor.requires_grad for tensor in _tensors_in(outputs)]


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else repr(value)
