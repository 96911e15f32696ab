"""Find out what works in a fork of this process, and keep autograd working there."""

import os
from collections.abc import Callable


def start_autograd_without_threads() -> None:
    """Call this before any other work. It also hides CUDA devices from the process.

    The first backward pass starts a thread for each device, and then no fork can run one. A CUDA
    build of torch invents devices as soon as it meets a fake tensor, so this gets in first.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _backward()


def a_fork_can_run_backward() -> bool:
    return works_in_a_fork(_backward)


def works_in_a_fork(action: Callable[[], object]) -> bool:
    """Try the action in a copy of this process, which is then thrown away."""
    if (child := os.fork()) == 0:
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _backward() -> None:
    import torch  # late, so that the reaper of a worker starts without it

    with torch.enable_grad():
        torch.ones((), requires_grad=True).neg().backward()
