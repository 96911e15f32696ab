"""Kernels and commands as forks of a process that has already imported torch.

With COLD_KERNELS=1 kernels start as they do for a student. Only then do they see a GPU.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import EntryPoint
from pathlib import Path

from jupyter_client.provisioning import KernelProvisionerFactory, LocalProvisioner

from course_utils.tuning import run_tuned

COLD = "COLD_KERNELS"


def use_warm_kernels():
    if sys.platform == "linux":
        multiprocessing.set_forkserver_preload(["tests.support.warm_start"])
        factory = KernelProvisionerFactory.instance()
        factory.provisioners["warm"] = EntryPoint("warm", f"{__name__}:WarmProvisioner", "")
        factory.default_provisioner_name = "warm"


def warm_process(prepare):
    """An executor with one process, which calls `prepare` first."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), prepare)


class WarmProvisioner(LocalProvisioner):
    async def launch_kernel(self, cmd, **kwargs):
        if os.getenv(COLD):
            return await super().launch_kernel(cmd, **kwargs)
        place = kwargs.get("cwd") or os.curdir
        self.process = _Kernel(cmd[cmd.index("-f") :], kwargs["env"], Path(place).resolve())
        self.pid = self.process.pid
        return self.connection_info


class _Kernel:
    """As much of a `Popen` as the provisioner uses."""

    stdin = stdout = stderr = None

    def __init__(self, *settings):
        fork = multiprocessing.get_context("forkserver").Process(target=_serve, args=settings)
        fork.start()
        self.pid, self.wait, self.kill = fork.pid, fork.join, fork.kill
        self.terminate, self.poll = fork.terminate, lambda: fork.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def _serve(argv, environment, cwd):
    from ipykernel.kernelapp import IPKernelApp

    os.environ.update(environment)
    os.chdir(cwd)
    run_tuned(lambda: IPKernelApp.launch_instance(argv))
