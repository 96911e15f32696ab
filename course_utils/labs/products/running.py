"""Run products in C, and measure the peak that they are compared with."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from course_utils.codegen.decompositions import decompositions
from course_utils.codegen.parts import Parts, Products
from course_utils.codegen.stretches import generate_kernels
from course_utils.codegen.tiles import registers
from course_utils.loops.c_code import compiler_command, has_threads
from course_utils.loops.libraries import compile_afresh, kernel_folder, open_library
from course_utils.timing import best_times

_VECTOR = "typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4)));"

_SPIN = """
volatile Vector source, sink;
void spin(int threads) {
    #pragma omp parallel num_threads(threads)
    {
        Vector factor = source, totals[TOTALS];
        for (int n = 0; n < TOTALS; n++) totals[n] = source;
        for (long turn = 0; turn < TURNS; turn++)
            #pragma GCC unroll 32
            for (int n = 0; n < TOTALS; n++) totals[n] = totals[n] * factor + factor;
        for (int n = 0; n < TOTALS; n++) sink = totals[n];
    }
}
"""

_IN_THE_CACHE = """
float _left[8][STEPS];
Vector _right[STEPS * 8] __attribute__((aligned(64))), _sums[8][8] __attribute__((aligned(64)));
#define FOR_EACH_STEP for (long _k = 0; _k < STEPS; _k++)
#define LEFT(r) (_left[r][_k])
// Without `volatile`, GCC may load it again for each row.
#define RIGHT(v) (((volatile Vector *)_right)[_k * _vectors + (v)])
#define SUMS(r, v) (_sums[r][v])
#define ADDS 1
#define AGAIN_AND_AGAIN for (long _turn = 0; _turn < TURNS; _turn++, ({ asm("" ::: "memory"); }))
"""


@cache
def peak_flops(threads: int) -> float:
    """Operations in a second, of multiply-adds that need no memory and never wait."""
    (number, lanes), turns = registers(), 10**6
    threads, totals = threads if has_threads() else 1, number - 4
    spin = _library(_SPIN, TOTALS=totals, TURNS=turns).spin
    (seconds,) = best_times(partial(spin, threads))
    return 2 * totals * lanes * turns * threads / seconds


def from_c(loops: str, left: Tensor, right: Tensor) -> Callable[[], Tensor]:
    """A function that runs the loops on `left[M][K]`, `right[K][N]`, and zeros in `out[M][N]`."""
    (rows, depth), columns = left.shape, right.shape[1]
    parameters = "const float left[M][K], const float right[K][N], float out[restrict M][N]"
    source = f"void multiply({parameters}) {{\n#pragma omp parallel for\n{loops}\n}}"
    multiply = _library(source, M=rows, K=depth, N=columns).multiply

    def run() -> Tensor:
        tensors = left.contiguous(), right.contiguous(), torch.zeros(rows, columns)
        multiply(*(ctypes.c_void_p(each.data_ptr()) for each in tensors))
        return tensors[-1]

    return run


def tile_flops(
    write_tile: Callable[[int, int], str], shapes: Sequence[tuple[int, int]]
) -> list[float]:
    """The speed of a tile of each shape, on one thread, with its operands in the nearest cache."""
    steps, turns = 96, 1000
    functions = [
        f"void tile_{rows}_{vectors}(void) {{ const long _vectors = {vectors}; "
        f"AGAIN_AND_AGAIN {{\n{write_tile(rows, vectors)}\n}} }}"
        for rows, vectors in shapes
    ]
    library = _library("\n".join([_IN_THE_CACHE, *functions]), STEPS=steps, TURNS=turns)
    times = best_times(*(library[f"tile_{rows}_{vectors}"] for rows, vectors in shapes), rounds=10)
    each_total = 2 * registers()[1] * steps * turns
    return [each_total * r * v / seconds for (r, v), seconds in zip(shapes, times, strict=True)]


def generated(
    function: Callable[[Tensor], Tensor], x: Tensor, answers: Products
) -> tuple[GraphModule, int]:
    """The function, compiled for inputs like `x`, and the number of kernels in each call.

    It must write to no tensor. Any other tensor that it uses is a constant.
    """
    gm = make_fx(function, decompositions(), "fake", _allow_non_fake_inputs=True)(x)
    return gm, generate_kernels(gm, Parts(answers))


def _library(source: str, **constants: int) -> ctypes.CDLL:
    defined = (f"-D{name}={n}" for name, n in {"LANES": registers()[1], **constants}.items())
    command = [*compiler_command(), "-ffp-contract=fast", *defined]
    return open_library(compile_afresh(f"{_VECTOR}\n{source}", command, kernel_folder()))
