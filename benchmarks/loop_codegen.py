"""Lab 21's reference beside Inductor, both behind `torch.compile`: time to run, and to compile."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch

from course_utils.labs.loop_codegen import WORKLOADS, inputs_for
from course_utils.loops.libraries import empty_kernel_folder
from course_utils.loops.operators import decompositions
from course_utils.timing import best_times
from course_utils.torch_private import aot_autograd, make_boxed_func
from course_utils.torch_private.inductor import empty_cache
from solutions.loop_codegen import generate_kernels

SIZES = (32, 768), (2048, 2048)


def _compiler(gm: Any, inputs: Any) -> Any:
    generate_kernels(gm)
    return make_boxed_func(gm.forward)


def _first_call(program: Callable[..., Any], args: list[Any], backend: Any) -> tuple[Any, float]:
    compiled, start = torch.compile(program, backend=backend, dynamic=False), time.perf_counter()
    torch.testing.assert_close(compiled(*args), program(*args), rtol=1e-4, atol=1e-5)
    return partial(compiled, *args), time.perf_counter() - start


def _compare(program: Callable[..., Any], size: tuple[int, int]) -> tuple[float, ...]:
    torch.compiler.reset()
    args = inputs_for(program, *size)
    backend = aot_autograd(fw_compiler=_compiler, decompositions=decompositions())
    ours, our_start = _first_call(program, args, backend)
    theirs, their_start = _first_call(program, args, "inductor")
    rounds = 2000 if size == SIZES[0] else 100
    our_time, their_time, eager = best_times(ours, theirs, partial(program, *args), rounds=rounds)
    return our_time / their_time, our_time / eager, our_start / their_start, our_start, their_start


@torch.no_grad()
def main() -> None:
    rows = []
    with empty_cache(), empty_kernel_folder():
        _compare(lambda x: x.sin() + 1, SIZES[0])  # what each does once in a process is left out
        print(
            "work, size, threads | over Inductor | over eager | compiling: ratio, ours, Inductor's"
        )
        for threads, size, program in product((1, 2), SIZES, WORKLOADS):
            torch.set_num_threads(threads)
            with empty_kernel_folder():
                rows.append(row := _compare(program, size))
            print(
                f"{program.__name__}, {size}, {threads} |", *(f"{n:.2f}" for n in row), flush=True
            )
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print("geometric mean |", *(f"{mean:.2f}" for mean in means))


if __name__ == "__main__":
    main()
