"""`CompilerBackend` beside its peer, Inductor with `freezing`: `python -m benchmarks.backend`."""

import copy
import gc
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from course_utils.capstone.models import disagreement, load_llama
from course_utils.loops.launching import empty_kernel_folder
from course_utils.serving.decoder import Decoder, Design
from course_utils.timing import best_times
from course_utils.torch_private.inductor import config as inductor_config
from course_utils.torch_private.inductor import empty_cache
from solutions import CompilerBackend

DESIGNS = {"dense": Design(), "8 experts": Design(experts=8), "int8": Design(quantized=True)}


def first_call(model: nn.Module, args: Any, backend: Any) -> tuple[Callable[[], Any], float]:
    """On a copy, from empty caches. Dynamo reads Inductor's setting too."""
    compiled = torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True, dynamic=False)
    gc.collect()  # or this call would pay for the garbage of the last
    with (
        empty_cache(),
        empty_kernel_folder(),
        inductor_config.patch(freezing=backend == "inductor"),
    ):
        start = time.perf_counter()
        result = compiled(*args)
        seconds = time.perf_counter() - start
    if found := disagreement(model(*args), result):
        raise ValueError(f"{backend} returns {found}.")
    return partial(compiled, *args), seconds


def compare(name: str, model: nn.Module, args: Any, rounds: int) -> None:
    torch.compiler.reset()
    ours = (CompilerBackend(freezing=True, generate_kernels=each) for each in (False, True))
    runs, firsts = zip(*(first_call(model, args, b) for b in (*ours, "inductor")), strict=True)
    *times, peer = best_times(partial(model, *args), *runs, rounds=rounds)
    cells = [f"{1e3 * peer:.2f}", *(f"{each / peer:.2f}" for each in times)]
    cells += [f"{firsts[2]:.0f}", *(f"{each / firsts[2]:.2f}" for each in firsts[:2])]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


@torch.no_grad()
def main(chosen: list[str]) -> None:
    print("| Work | Peer, ms | Eager | Ours | Kernels | Peer's first call, s | Ours | Kernels |")
    small = Decoder(Design(layers=1))
    # What is done once in a process, such as imports, is nobody's cost.
    for backend in (CompilerBackend(freezing=True, generate_kernels=True), "inductor"):
        first_call(small, small.prompt(1), backend)
    for name, design in DESIGNS.items() if "decoders" in chosen else ():
        torch.manual_seed(0)
        model = Decoder(design)
        compare(f"`Decoder`, {name}", model, model.prompt(length=1), rounds=1000)
    if "real" in chosen:
        example = load_llama()
        for count in (1, 32):
            tokens = example.input[:, :count].clone()
            compare(f"{example.name}, {count} token(s)", example.model, [tokens], rounds=30)


if __name__ == "__main__":
    main(sys.argv[1:] or ["decoders", "real"])
