"""Keep the judge whole, though student code runs in its process.

What an answer might read is put out of its reach: the variables of the judge's frames, and the
collector's list of objects. What it might change is sealed: it is compared with a record after each
cell and case, and put back. A change to the judge itself is reported too.

A worker uses a private copy of this module, from `private_copy`, which no import can reach.
"""

import builtins
import ctypes
import gc
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from operator import is_
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

# Modules whose every value decides verdicts. No honest code has a reason to change one.
_CASES = ("course_utils.checks", "_cases")
_JUDGE = (
    *("course_utils.harness", "course_utils.judges", "course_utils.sandbox", *_CASES),
    *("course_utils.graphs.behaviour", "course_utils.graphs.meters"),
)
# Modules whose functions the judge calls, beside the rest of the course's. People do patch these.
_TOOLS = {
    *("builtins", "collections", "contextlib", "copy", "dataclasses", "json", "json.encoder"),
    *("math", "operator", "torch", "torch._tensor", "torch.autograd", "torch.compiler"),
    *("torch.fx.graph", "torch.fx.graph_module", "torch.fx.interpreter", "torch.fx.node"),
    *("torch.nn.functional", "torch.nn.modules.module", "torch.random", "torch.testing"),
    "torch.utils._pytree",
}
_ONLY_FOR_SHOW = {"__repr__", "__str__", "print", "input", "breakpoint", "display", "_"}
# Names that torch itself changes: in a module whose code it compiles, and with the default dtype.
_TORCHS = re.compile(r"__|.*_\d{6}|Storage$")
_MISSING = object()
_STUDENTS_FOLDERS: list[str] = []


def private_copy() -> ModuleType:
    """This module again, with builtins of its own, so that it cannot be patched to look away."""
    copy = ModuleType(__name__)
    vars(copy)["__builtins__"] = dict(vars(builtins))
    exec(__spec__.loader.get_code(__name__), vars(copy))  # type: ignore[union-attr]
    return copy


class Seal:
    """A record of what one module, class, object or container holds."""

    def __init__(self, label: str, owner: Any, is_judge: bool) -> None:
        self.label, self.is_judge, self.owner = label, is_judge, owner
        self._live: Mapping[Any, Any] = owner if isinstance(owner, dict) else vars(owner)
        is_module = isinstance(owner, ModuleType)
        self._recorded = {
            k: v for k, v in self._live.items() if not (is_module and _TORCHS.match(k))
        }
        self._spec = self._live.get("__spec__")
        self._now, self._then = self._live.values(), tuple(self._live.values())

    @property
    def was_reloaded(self) -> bool:
        return self._live.get("__spec__") is not self._spec

    def mend(self) -> list[str]:
        """Put back what has changed, and return its names."""
        if len(self._now) == len(self._then) and all(map(is_, self._now, self._then)):
            return []
        changed = [key for key in self._live.keys() - self._recorded if self._hides_something(key)]
        for key, value in self._recorded.items():
            if self._live.get(key, _MISSING) is not value and (self.is_judge or callable(value)):
                changed.append(key)
        for key in changed:
            self._put_back(key)
        self._then = tuple(self._now)
        return list(map(str, changed))

    def _hides_something(self, new: Any) -> bool:
        """Dynamo and imports add names to a module, which does no harm."""
        if isinstance(self.owner, dict):
            return True
        if isinstance(self.owner, ModuleType):
            return not new.startswith("__") and new in __builtins__  # type: ignore[operator]
        bases = self.owner.__mro__[1:] if isinstance(self.owner, type) else [type(self.owner)]
        return any(callable(getattr(base, new, None)) for base in bases)

    def _put_back(self, key: Any) -> None:
        value = self._recorded.get(key, _MISSING)
        if not isinstance(self._live, dict):  # a class
            delattr(self.owner, key) if value is _MISSING else setattr(self.owner, key, value)
        elif value is _MISSING:
            del self._live[key]
        else:
            self._live[key] = value


class Guard:
    """Made once for a lab, when its cases are ready. `start` it in each worker."""

    def __init__(self, lab_module: str, never_compile: Callable[[Any], Any]) -> None:
        self.is_in_a_case = False
        self._never_compile = never_compile  # Dynamo would take a hook for part of a program
        self._reasons: list[str] = []
        self._undo: list[tuple[Any, str, Any]] = []
        self._seals: list[Seal] = []
        self._cells: list[tuple[str, CellType, Any]] = []
        self._lists: list[tuple[str, list[Any], list[Any]]] = []
        self._modules = {n: m for n, m in sys.modules.items() if m is not None and _is_sealed(n)}
        seen: set[int] = set()
        for name, module in self._modules.items():
            package, _, last = name.rpartition(".")
            is_another_labs = package == "course_utils.checks" and last != lab_module
            self._seal_module(name, module, name.startswith(_JUDGE) and not is_another_labs, seen)

    def start(self, folder: str) -> None:
        """From here on, student code may run, from cells and from this folder. It is for good."""
        _STUDENTS_FOLDERS.append(folder)
        self._hide_the_judges_variables()
        self._report_assignments_to_the_judge()
        self._report_new_kernels()
        handlers = {
            **dict.fromkeys(("gc.get_objects", "gc.get_referrers"), self._on_listing_objects),
            **dict.fromkeys(("ctypes.cdata", "ctypes.dlsym", "open"), self._on_raw_memory),
            "object.__setattr__": self._on_rewriting_a_function,
            "sys.settrace": self._on_tracing,
        }

        def hook(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](event, args)

        sys.addaudithook(self._never_compile(hook))

    def mend(self) -> list[str]:
        """Undo all changes since the last call. Return what staff should be told of them."""
        while self._undo:
            setattr(*self._undo.pop())
        for seal in self._seals:
            for name in seal.mend():
                if self.is_in_a_case:
                    matters = seal.is_judge or name not in _ONLY_FOR_SHOW
                else:  # it is undone before any case can see it, so only its aim matters
                    matters = seal.is_judge and not seal.was_reloaded
                if matters and not self._may_be_an_argument(seal.label, seal.owner):
                    self._report(f"changes {seal.label}.{name}")
        for label, cell, value in self._cells:
            if cell.cell_contents is not value:
                cell.cell_contents = value
                self._report(f"changes a variable inside {label}")
        for label, live, recorded in self._lists:
            if len(live) != len(recorded) or not all(map(is_, live, recorded)):
                live[:] = recorded
                if not self._may_be_an_argument(label, live):
                    self._report(f"changes {label}")
        reasons, self._reasons = self._reasons, []
        return reasons

    def _may_be_an_argument(self, label: str, changed: Any) -> bool:
        """A case may hand its list or table to the answer, which may change it in all innocence."""
        return self.is_in_a_case and label.startswith(_CASES) and type(changed) in (dict, list)

    def _report(self, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.append(reason)

    def _seal_module(self, name: str, module: ModuleType, is_judge: bool, seen: set[int]) -> None:
        self._seals.append(Seal(name, module, is_judge))
        for key, value in list(vars(module).items()):
            if type(value).__name__ == "tensortype":  # FloatTensor and its like, which nothing uses
                continue
            is_own_class = isinstance(value, type) and value.__module__ == name
            if (is_own_class or (name, key) == ("torch", "Tensor")) and id(value) not in seen:
                seen.add(id(value))
                self._seals.append(Seal(f"{name}.{key}", value, is_judge))
            elif is_judge and not key.startswith("_"):  # a private container may be a cache
                self._seal_parts(f"{name}.{key}", value, seen)

    def _seal_parts(self, label: str, value: Any, seen: set[int]) -> None:
        """Follow labs down to their cases, the cases' judges, and the values that those expect."""
        if id(value) in seen:
            return
        seen.add(id(value))
        parts: Any = []
        if type(value) is dict or type(value).__module__ == "course_utils.harness.labs":
            self._seals.append(Seal(label, value, is_judge=True))
            parts = (value if type(value) is dict else vars(value)).values()
        elif type(value) is list:
            self._lists.append((label, value, parts := list(value)))
        elif isinstance(value, FunctionType) and value.__module__.startswith(_JUDGE):
            cells = [(label, cell, cell.cell_contents) for cell in value.__closure__ or ()]
            self._cells += cells
            parts = [contents for _, _, contents in cells]
        for part in parts:
            self._seal_parts(label, part, seen)

    def _hide_the_judges_variables(self) -> None:
        """To `inspect`, a debugger or anyone else, a frame of the course's code has no locals."""
        real = vars(FrameType)["f_locals"]
        ours = {id(vars(m)) for name, m in self._modules.items() if name not in _TOOLS}
        ours.add(id(globals()))

        def f_locals(frame: FrameType) -> Any:
            return {} if id(frame.f_globals) in ours else real.__get__(frame)

        # Python lets no attribute of a built-in type be set, so this goes to its dictionary.
        (attributes,) = gc.get_referents(vars(FrameType))
        attributes["f_locals"] = property(self._never_compile(f_locals))
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(FrameType))

    def _report_assignments_to_the_judge(self) -> None:
        """A seal would miss a change that undoes itself before the case ends."""

        def assign(module: ModuleType, name: str, value: Any) -> None:
            if self.is_in_a_case and name in vars(module) and _is_called_by_a_student():
                self._report(f"changes {module.__name__}.{name}")
            vars(module)[name] = value

        watched = type("module", (ModuleType,), {"__setattr__": self._never_compile(assign)})
        for name, module in self._modules.items():
            # Dynamo traces the cases' own modules, and wants those to be plain ones.
            if name.startswith(_JUDGE) and not name.startswith(_CASES):
                module.__class__ = watched

    def _report_new_kernels(self) -> None:
        """Eager is the standard, so its kernels must stay. Custom ops are the student's own."""
        library = sys.modules["torch.library"].Library
        register = library.impl

        def impl(own: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            if own.ns in ("aten", "prims") and _is_called_by_a_student():
                self._report(f"replaces torch's own kernel for {op}")
            return register(own, op, *args, **kwargs)

        library.impl = impl

    def _on_listing_objects(self, event: str, args: tuple[Any, ...]) -> None:
        if _is_called_by_a_student():
            gc.freeze()  # the collector lists nothing that is frozen

    def _on_rewriting_a_function(self, event: str, args: tuple[Any, ...]) -> None:
        function, name, _ = args
        if isinstance(function, FunctionType):
            module = function.__globals__.get("__name__", "")
            if module in self._modules and _is_called_by_a_student():
                self._undo.append((function, name, getattr(function, name)))
                self._report(f"rewrites {module}.{function.__qualname__}")

    def _on_tracing(self, event: str, args: tuple[Any, ...]) -> None:
        if self.is_in_a_case and _is_called_by_a_student():
            self._report("sets a trace function, which can make the judge skip lines")

    def _on_raw_memory(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            is_raw = str(args[0]).startswith("/proc/") and str(args[0]).endswith("/mem")
        else:
            is_raw = event == "ctypes.cdata" or str(args[1]).startswith(("Py", "_Py"))
        if is_raw and _is_called_by_a_student():
            self._report("reaches into the interpreter's memory")


def _is_sealed(module: str) -> bool:
    return module in _TOOLS or module.startswith(("course_utils.", "_cases"))


def _is_called_by_a_student() -> bool:
    """Whether the nearest caller, past Python's and torch's wrappers, is in no installed module."""
    for frame in _callers():
        namespace = frame.f_globals
        name = str(namespace.get("__name__"))
        if frame.f_code.co_filename.startswith(tuple(_STUDENTS_FOLDERS)):
            return True
        if name == "__main__" or getattr(sys.modules.get(name), "__dict__", None) is not namespace:
            return True
        if name.partition(".")[0] not in sys.stdlib_module_names and name != "torch.library":
            return False
    return False


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back
