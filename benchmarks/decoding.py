"""A token at a time, on SmolLM2's shapes: `python -m benchmarks.decoding`."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf

from benchmarks.models import SMOLLM2
from course_utils.labs.decoding import time_to_read
from course_utils.loops.libraries import empty_kernel_folder
from solutions import CompilerBackend

PROMPT, TOKENS, CAPACITY = 16, 20, 256


def time_of_a_token(model: Any, run: Callable[..., Any], cache: Any) -> tuple[float, list[int]]:
    """The median, and the likeliest tokens. The prompt is read by the model itself."""
    logits = model(torch.arange(PROMPT)[None], past_key_values=cache).logits
    tokens, times = [], []
    for _ in range(TOKENS):
        token = logits[:, -1:].argmax(-1)
        start = time.perf_counter()
        logits = run(token, past_key_values=cache).logits
        times.append(time.perf_counter() - start)
        tokens.append(int(token))
    return statistics.median(times), tokens


def cpu_seconds() -> float:
    """With those of the C compiler."""
    return sum(os.times()[:4])


def compare_first_calls(model: Any, new_cache: Callable[[], Any]) -> None:
    """With no kernel on disk. The earlier table has already paid for torch's imports."""
    print("| Freezing | First call, CPU seconds: whole | In pieces | A token, pieces over whole |")
    for freezing in (False, True):
        firsts, tokens = [], []
        for piecewise in (False, True):
            torch.compiler.reset()
            backend = CompilerBackend(freezing=freezing, piecewise=piecewise)
            compiled = torch.compile(model, backend=backend, fullgraph=True)
            model(torch.arange(PROMPT)[None], past_key_values=(cache := new_cache()))
            with empty_kernel_folder():
                start = cpu_seconds()
                compiled(torch.tensor([[0]]), past_key_values=cache)
                firsts.append(cpu_seconds() - start)
                tokens.append(time_of_a_token(model, compiled, new_cache())[0])
        print(f"| {freezing} | {firsts[0]:.1f} | {firsts[1]:.1f} | {tokens[1] / tokens[0]:.2f} |")


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SMOLLM2, num_hidden_layers=30)).eval()
    reading, size = time_to_read(model), sum(weight.nbytes for weight in model.parameters())
    print(f"Reading {size / 1e6:.0f} MB once takes {1e3 * reading:.1f} ms.")
    print("| Cache | Eager | Ours | Graphs |")
    static = partial(hf.StaticCache, config=model.config, max_cache_len=CAPACITY)
    for name, new_cache in {"Static": static, "Growing": hf.DynamicCache}.items():
        torch.compiler.reset()
        backend = CompilerBackend(freezing=True)
        compiled = torch.compile(model, backend=backend, fullgraph=True)
        (eager, expected), (ours, found) = (
            time_of_a_token(model, run, new_cache()) for run in (model, compiled)
        )
        if found != expected:
            raise ValueError(f"It writes {found}, and eager {expected}.")
        print(f"| {name} | {eager / reading:.2f} | {ours / reading:.2f} | {len(backend.stages)} |")
    compare_first_calls(model, static)


if __name__ == "__main__":
    main()
