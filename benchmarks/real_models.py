"""The capstone's reference backend on ResNet-50 and SmolLM2, beside eager and Inductor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from course_utils.capstone.backend import Backend
from course_utils.capstone.models import greedy_tokens, load_llama, load_resnet, top_classes
from course_utils.torch_private.inductor import config as inductor_config
from course_utils.torch_private.inductor import empty_cache
from solutions.capstone import choose_passes, time_fairly

ROUNDS = 101


def from_a_cold_cache(compiled: Callable[[Tensor], Any], freezing: bool) -> Callable[[Tensor], Any]:
    """Or one candidate would find kernels that another had compiled."""
    is_first = [True]

    def call(x: Tensor) -> Any:
        if is_first and is_first.pop():
            with empty_cache(), inductor_config.patch(freezing=freezing):  # Dynamo reads it too
                return compiled(x)
        return compiled(x)

    return call


def main() -> None:
    torch.compile(torch.sin)(torch.ones(2))  # Inductor's imports are no candidate's cost
    print(f"{torch.get_num_threads()} thread(s)")
    for load, answer in ((load_resnet, top_classes), (load_llama, greedy_tokens)):
        torch.compiler.reset()
        example = load()
        alone, feeding = Backend(choose_passes(False)), Backend(choose_passes(True), inductor=True)
        ways: dict[str, dict[str, Any]] = {
            "Inductor": {},
            "frozen": {"options": {"freezing": True}},
            "ours": {"backend": alone},
            "both": {"backend": feeding},
        }
        candidates: dict[str, Any] = {"eager": example.model}
        for name, settings in ways.items():
            # A model of its own, so that Dynamo's cache and the freezing of one touch no other.
            compiled = torch.compile(load().model, fullgraph=True, **settings)
            candidates[name] = from_a_cold_cache(compiled, freezing=name == "frozen")
        times = time_fairly(candidates, example.input, ROUNDS)
        expected = answer(example.model, example)
        print(f"{example.name}: {example.describe(expected)}\n  {dict(+feeding.rewrites)}")
        for name, (first, typical) in times.items():
            same = "same" if answer(candidates[name], example) == expected else "ANOTHER"
            ratios = (
                f"{typical / times[other][1]:.2f} of {other}" for other in ("eager", "frozen")
            )
            latency = f"{1e3 * typical:.0f} ms, {', '.join(ratios)}"
            print(f"  {name:9} {latency}; first call {first:.1f} s; {same} answer")


if __name__ == "__main__":
    main()
