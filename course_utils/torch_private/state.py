"""Set the compiler's global state aside for one block, and put it back whatever the block does."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import cache
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo import eval_frame
from torch.utils import _python_dispatch
from torch.utils._config_module import _UNSET_SENTINEL as UNSET

_CONFIGS = ("_inductor.config", "_functorch.config", "fx.experimental._config", "compiler.config")


def current_stance() -> str:
    return eval_frame._stance.stance


@contextmanager
def stance_kept() -> Iterator[None]:
    before = eval_frame._stance
    try:
        yield
    finally:
        eval_frame._stance = before


@contextmanager
def default_settings(*names: str) -> Iterator[None]:
    """Those of these modules of torch's, or else those of Inductor and the stages before it."""
    modules = [import_module(f"torch.{name}") for name in names or _CONFIGS]
    chosen = [_replace_choices(module, {}) for module in modules]
    try:
        yield
    finally:
        for module, choices in zip(modules, chosen, strict=True):
            _replace_choices(module, choices)


@contextmanager
def no_modes() -> Iterator[None]:
    """No function mode, dispatch mode or saved-tensor hook. The default device is such a mode."""
    flags: dict[str, Any] = {n: False for n in vars(_python_dispatch) if n.startswith("_is_in_")}
    device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    torch.set_default_device(None)
    functions, dispatchers, hooks = _leave_all_modes()
    try:
        with patch.multiple(_python_dispatch, **flags):
            yield
    finally:
        torch.set_default_device(None)
        _leave_all_modes()
        for mode in functions:
            torch._C._push_on_torch_function_stack(mode)
        for mode in dispatchers:
            torch._C._push_on_torch_dispatch_stack(mode)
        for pair in hooks:
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)
        torch.set_default_device(device and device.device)


def _replace_choices(module: Any, wanted: dict[str, Any]) -> dict[str, Any]:
    """Make these the only settings that differ from their defaults. Return those that did."""
    names, ever_set = _names_by_variable(module), copy_context().items()
    before = {names[key]: value for key, value in ever_set if key in names and value is not UNSET}
    for name in before | wanted:
        setattr(module, name, wanted.get(name, UNSET))
    return before


@cache
def _names_by_variable(module: Any) -> dict[ContextVar[Any], str]:
    return {entry.user_override: name for name, entry in module._config.items()}


def _leave_all_modes() -> tuple[list[Any], list[Any], list[Any]]:
    """Return the three stacks, each from its bottom."""
    functions, dispatchers, hooks = list[Any](), list[Any](), list[Any]()
    while torch._C._len_torch_function_stack():
        functions.insert(0, torch._C._pop_torch_function_stack())
    while torch._C._len_torch_dispatch_stack():
        dispatchers.insert(0, torch._C._pop_torch_dispatch_stack(None))
    while pair := torch._C._autograd._top_saved_tensors_default_hooks(True):
        hooks.insert(0, pair)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    return functions, dispatchers, hooks
