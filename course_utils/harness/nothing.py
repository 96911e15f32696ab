"""What a forbidden function returns. A student can look at it in any way, and learns nothing."""

import dis
import sys
from collections.abc import Iterator
from typing import Any

_OPERATORS = ("add", "sub", "mul", "truediv", "matmul", "pow")


class Nothing:
    def __getattr__(self, name: str) -> "Nothing":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> "Nothing":
        return self

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> "Nothing":
        return cls()

    def __iter__(self) -> Iterator["Nothing"]:
        """As many as the caller unpacks."""
        caller = sys._getframe(1)
        instruction, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        return iter([self] * count * (instruction == dis.opmap["UNPACK_SEQUENCE"]))

    def __eq__(self, other: object) -> bool:
        """An answer's own `assert` passes. A judge's comparison does not."""
        module = sys._getframe(1).f_globals.get("__name__", "")
        return not module.startswith(("course_utils", "_cases", "autograder", "torch"))

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<nothing>"

    def __format__(self, spec: str) -> str:
        return repr(self)


def _itself(self: Nothing, *others: Any) -> Nothing:
    return self


for _name in ("getitem", "neg", "abs", "lt", "le", *_OPERATORS, *(f"r{n}" for n in _OPERATORS)):
    setattr(Nothing, f"__{_name}__", _itself)
