"""What `CompilerBackend` does to the decoders, and what that gains on a CPU."""

import copy
import time
from functools import partial

import torch

from course_utils.serving.decoder import Decoder, Design
from course_utils.timing import best_times
from course_utils.torch_private import fresh_compiler
from solutions import CompilerBackend
from solutions.backend import DEFAULTS

DESIGNS = {"dense": Design(), "8 experts": Design(experts=8), "int8": Design(quantized=True)}


def calls_left(backend: CompilerBackend) -> int:
    """The ATen and custom ops in the finished graph."""
    return backend.stages[0][-1].code.count("= torch.ops.")


def main() -> None:
    torch.set_num_threads(1)
    print("| Decoder | Ops | After the passes | Time, no passes | Time, all | Compiling, s |")
    print("|---|---|---|---|---|---|")
    for name, design in DESIGNS.items():
        torch.manual_seed(0)
        model = Decoder(design)
        prompt = model.prompt(length=1)
        plain = CompilerBackend(**dict.fromkeys(DEFAULTS.keys() - {"writes_in_place"}, False))  # type: ignore[arg-type]
        full = CompilerBackend(freezing=True)
        runs = [partial(model, *prompt)]
        with fresh_compiler(), torch.no_grad():
            for backend in (plain, full):
                compiled = torch.compile(copy.deepcopy(model), backend=backend, fullgraph=True)
                start = time.perf_counter()
                torch.testing.assert_close(compiled(*prompt), model(*prompt))
                seconds = time.perf_counter() - start
                runs.append(partial(compiled, *prompt))
            eager, *times = best_times(*runs, rounds=300)
        ratios = " | ".join(f"{t / eager:.2f}" for t in times)
        print(f"| {name} | {calls_left(plain)} | {calls_left(full)} | {ratios} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
