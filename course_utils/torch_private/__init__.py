"""The private torch names that the course relies on, so that an upgrade touches one folder."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import course_utils.torch_private.version

# isort: split
import torch
import torch._dynamo
import torch._dynamo.guards
import torch._inductor.config
from torch import _check as check_symbolic
from torch import _is_functional_tensor as is_functional_tensor
from torch._C import DispatchKey
from torch._C import _AutoDispatchBelowAutograd as below_autograd
from torch._decomp import get_decompositions
from torch._dispatch.python import enable_python_dispatcher, suspend_functionalization
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.decorators import maybe_mark_dynamic
from torch._dynamo.eval_frame import _debug_get_cache_entry_list, set_code_exec_strategy
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch.aot_autograd import aot_function, aot_module_simplified, make_boxed_func
from torch._functorch.partitioners import _extract_fwd_bwd_modules as extract_halves
from torch._functorch.partitioners import default_partition, min_cut_rematerialization_partition
from torch._guards import TracingContext, tracing
from torch._guards import detect_fake_mode as current_fake_mode
from torch._higher_order_ops.utils import save_values_for_backward, saved_values
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import _CachedTorchDispatchMode as ReplayingMode
from torch.utils.checkpoint import _CachingTorchDispatchMode as RecordingMode

from course_utils.torch_private.errors import errors_unlogged
from course_utils.torch_private.state import default_settings, stance_kept

COLLECTIVE_OPS = torch.ops._c10d_functional
empty_strided_cpu = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]  # skips the dispatcher

_TENSOR_GUARD = r"check_tensor\(.*\), (torch\.\w+, )device=\w+, (.*), stride|(\d+ <= L\S+)"


def body_of(op: Any) -> Any:
    """The function under a `custom_op` decorator. Anything else is its own body."""
    return getattr(op, "_init_fn", op)


def calls_by_function(graph: torch.fx.Graph) -> list[Collection[torch.fx.Node]]:
    """For each function, its calls. They come from the graph's own index, so nothing is walked."""
    index = graph._find_nodes_lookup_table.table
    return [nodes for (op, _), nodes in index.items() if op == "call_function" and nodes]


def fake_mode_of(values: Iterable[Any]) -> FakeTensorMode | None:
    """The mode that made the first fake tensor among the values."""
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)


@contextmanager
def fresh_compiler() -> Iterator[None]:
    """Run a block with Dynamo's caches empty, and its stance and settings at their defaults."""
    torch._dynamo.reset()
    with default_settings("_dynamo.config"), stance_kept(), without_unread_logs():
        torch._dynamo.config.run_gc_after_compile = False  # small graphs leave little garbage
        torch.compiler.set_stance("default")
        yield


@contextmanager
def without_unread_logs() -> Iterator[None]:
    """Skip work that Dynamo does only for a log, which is over half of a small compilation."""
    # To time its guards it flushes the CPU's cache. It copies all of Inductor's settings. And it
    # tokenises each file that it traces, to name a function's class.
    settings_for_log = "_scrubbed_inductor_config_for_logging"
    with (
        patch.object(torch._dynamo.guards, "profile_guard_manager", lambda *_: 0.0),
        patch.object(torch._dynamo.utils, settings_for_log, lambda: None, create=True),
        patch.object(torch._dynamo.symbolic_convert, "get_funcname", lambda *_: None, create=True),
    ):
        yield


@contextmanager
def as_if_in_dynamo(inputs: list[Any]) -> Iterator[list[Any]]:
    """For aot_autograd, where Dynamo has not called us. It gives the inputs to pass on."""
    if TracingContext.try_get():
        yield inputs
        return
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    with compile_lock, tracing(TracingContext(mode)):
        yield tree_map_only(torch.Tensor, mode.from_tensor, inputs)


def is_in_a_transform() -> bool:
    """Whether tensors may carry what their memory does not show: a batch, or a tangent."""
    has_tangents = torch.autograd.forward_ad._current_level >= 0
    return has_tangents or torch._C._are_functorch_transforms_active()


def function_modes() -> list[tuple[type, Any]]:
    """The class of each `TorchFunctionMode` that is on, and its device if it sets the default."""
    modes = map(torch._C._get_function_stack_at, range(torch._C._len_torch_function_stack()))
    return [(type(mode), getattr(mode, "device", None)) for mode in modes]


def viewed_again(value: Any, inputs: Iterable[Any]) -> Any:
    """A graph makes its views with grad mode off, and autograd would refuse a write to one."""
    if type(value) is not torch.Tensor or value.requires_grad or (base := value._base) is None:
        return value
    is_alike = (value.dtype, value.layout) == (base.dtype, torch.strided)
    is_plain = is_alike and not (value.is_conj() or value.is_neg())
    if not is_plain or base.requires_grad or any(value is each for each in inputs):
        return value
    return base.as_strided(value.shape, value.stride(), value.storage_offset())


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each write in place. A tensor that was made in inference mode has none."""
    return 0 if tensor.is_inference() else tensor._version


def graph_breaks(function: Any, *args: Any) -> list[str]:
    """The source lines at which Dynamo ends a graph early."""
    reasons = torch._dynamo.explain(function)(*args).break_reasons
    return [reason.user_stack[-1].line or "" for reason in reasons if reason.user_stack]


def graphs_compiled() -> int:
    """How many graphs Dynamo has captured in this process."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def tensor_guards(function: Any) -> list[list[str]]:
    """For each graph cached for a function, oldest first, what its guards ask of tensors."""
    entries = _debug_get_cache_entry_list(function.__code__)
    entries = sorted(entries, key=lambda entry: entry.compile_id.frame_compile_id or 0)
    found = [re.findall(_TENSOR_GUARD, str(entry.guard_manager)) for entry in entries]
    return [["".join(parts).strip() for parts in guards] for guards in found]


def sizes_accepted(function: Any, hint: int, sizes: Iterable[int]) -> list[int]:
    """The lengths of vector that pass the guards of the graph that is traced at length `hint`."""
    with fresh_compiler():
        torch.compile(function, backend="eager", dynamic=True, fullgraph=True)(torch.zeros(hint))
        (entry,) = _debug_get_cache_entry_list(function.__code__)
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        free = dict(zip(function.__code__.co_freevars, cells, strict=True))
        name = function.__code__.co_varnames[0]
        return [n for n in sizes if entry.guard_manager.check(free | {name: torch.zeros(n)})]


def guard_on(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Dynamo's test, in C++, that others have the same types, layouts and need of a gradient."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    make: Any = torch._C._dynamo.guards.TensorGuards
    return make(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs a forward or backward hook of its own."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules at once."""
    return bool(torch.nn.modules.module._has_any_global_hook())


def inputs_written(joint: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """The inputs of a joint graph that get a new value once its forward half has run."""
    results = joint.graph.output_node().meta.get("desc") or ()
    written = [getattr(result, "mutated_input", None) for result in results]
    copies = joint.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return [
        node
        for node in joint.graph.find_nodes(op="placeholder")
        if node.meta.get("desc", node) in written or any(copy.args[0] is node for copy in copies)
    ]


def keep_compiler_files_in(folder: str) -> None:
    """Have Inductor write nowhere else. Where it puts precompiled headers is fixed on import."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    vars(torch._inductor.config)["_config"]["cpp_cache_precompile_headers"].default = False


def never_compile(function: Any) -> Any:
    """Have Dynamo pass over the function's frames and all that they call, with no wrapper."""
    skip = FrameAction.SKIP
    set_code_exec_strategy(function.__code__, FrameExecStrategy(skip, skip))
    return function


@contextmanager
def as_plain_tensors() -> Iterator[None]:
    """Run a block that no `__torch_function__` and no dispatch mode can see or alter."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def outside_all_modes() -> Iterator[None]:
    """Run a block unseen by tracing, functionalisation and any other dispatch mode."""
    with suspend_functionalization(), _disable_current_modes():
        yield


@contextmanager
def quietly_fake(mode: FakeTensorMode) -> Iterator[None]:
    """Run ops on fake tensors, symbolic sizes included. An error is raised, and not also logged."""
    with mode, enable_python_dispatcher(), errors_unlogged():
        yield


def schemas(op: Any) -> list[tuple[Any, list[Any]]]:
    """The schema and tags of each overload of a `torch.ops` operator; none for anything else."""
    if isinstance(op, OpOverload):
        return [(op._schema, list(op.tags))]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [found for name in op.overloads() for found in schemas(getattr(op, name))]
    return []


def storage_id(tensor: torch.Tensor) -> int:
    """A number that tensors share exactly when they share memory. Fake tensors have one too."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # inside vmap or grad
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()._cdata


def dense_storage(value: Any) -> int | None:
    """The `storage_id` of a tensor with strides. Anything else has none."""
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return storage_id(value) if is_dense else None


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def named_in_the_profile(name: str) -> Any:
    """`record_function`, at a tenth of its cost."""
    return torch._C._profiler._RecordFunctionFast(name)
