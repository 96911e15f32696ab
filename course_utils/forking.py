"""Keep autograd usable in the forks of a process."""

import os

import torch


def start_autograd_without_threads() -> None:
    """Call this before any other work. It also hides CUDA devices from the process.

    The first backward pass starts a thread for each device, and then no fork can run one. A CUDA
    build of torch invents devices as soon as it meets a fake tensor, so this gets in first.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _backward()


def a_fork_can_run_backward() -> bool:
    if (child := os.fork()) == 0:
        try:
            _backward()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def _backward() -> None:
    with torch.enable_grad():
        torch.ones((), requires_grad=True).neg().backward()
