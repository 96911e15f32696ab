"""Read what the compilers generate: Inductor's C++, and Triton's stages for an NVIDIA H100.

Neither needs a GPU.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from course_utils.kernels.launching import Launch, triton
from course_utils.torch_private.inductor import generated_code

_STEP = re.compile(r"\b(cpp_fused\w*|extern_kernels\.\w+|torch\.ops\.aten\.\w+)[.\w]*\(")


@dataclass(frozen=True)
class Generated:
    wrapper: str  # the Python that allocates buffers and calls the kernels
    kernels: list[str]  # the C++ of each
    steps: list[str]  # the kernels and library functions that the wrapper calls, in order

    @property
    def counts(self) -> tuple[int, int]:
        """How many of the steps are generated kernels, and how many are library calls."""
        generated = sum(step.startswith("cpp_fused") for step in self.steps)
        return generated, len(self.steps) - generated


def inductor_code(program: Callable[..., Any], *args: Any) -> Generated:
    """What Inductor makes of the program at inference, with plain loops in place of vectors."""
    module = generated_code(program, *args)
    call = re.search(r"^( *)def call\(.*?\n\1    return .*?$", module, re.DOTALL | re.MULTILINE)
    assert call is not None
    lines = (line.removeprefix(call[1]) for line in call[0].splitlines())
    wrapper = "\n".join(line for line in lines if not re.match(r" *(#|assert_|del |$)", line))
    kernels = re.findall(r"""(extern "C".*?)\n'''""", module, re.DOTALL)
    return Generated(wrapper, kernels, _STEP.findall(wrapper))


def compile_for_sm90(run: Launch) -> dict[str, Any]:
    """The kernel at each stage of the compiler: "ttir", "ttgir", "llir", "ptx" and "cubin"."""
    return dict(triton.compile(_source(run), target=_target()).asm)


def objection_to(run: Launch) -> str | None:
    """What the compiler's first stage has against the kernel. The interpreter takes any Python."""
    from triton._C.libtriton import ir
    from triton.compiler import make_backend

    backend, context = make_backend(_target()), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    options = backend.parse_options({})
    helpers = backend.get_codegen_implementation(options), backend.get_module_map()
    try:
        _source(run).make_ir(_target(), options, *helpers, context)
    except triton.CompilationError as error:
        while isinstance(error.__cause__, triton.CompilationError):
            error = error.__cause__
        return "\n".join(str(error).strip().splitlines()[-4:])
    return None


def _target() -> Any:
    return triton.backends.compiler.GPUTarget("cuda", 90, 32)


def _source(run: Launch) -> Any:
    given = {p.name: run.arguments.get(p.name, p.default) for p in run.kernel.params}
    constants = {p.name: given[p.name] for p in run.kernel.params if p.is_constexpr}
    types = {
        name: "constexpr" if name in constants else triton.runtime.jit.mangle_type(value)
        for name, value in given.items()
    }
    return triton.compiler.ASTSource(run.kernel, types, constants)
