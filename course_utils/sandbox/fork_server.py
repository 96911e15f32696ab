"""Import torch once, get each lab ready once, and fork a reaper for every job.

A request is a message on a socket, with open files attached. No parent ever runs student code or
imports a reference, so no worker can find either in its memory.
"""

import gc
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from functools import partial

import psutil

from course_utils.sandbox.process_reaper import watch_a_worker
from course_utils.sandbox.protocol import Job
from course_utils.tuning import run_tuned


def main() -> None:
    gc.disable()  # nothing that an import makes is garbage
    from course_utils.sandbox.lab_runner import LabRunner, warm_up

    warm_up()

    def serve_lab(message: bytes, files: list[int]) -> None:
        runner = LabRunner(pickle.loads(message))
        _serve(files[0], partial(_reap_a_worker, runner.work))

    _serve(int(sys.argv[1]), serve_lab)
    os._exit(0)


def _serve(descriptor: int, handle: Callable[[bytes, list[int]], None]) -> None:
    """Handle each request in a child, until the grader closes the socket."""
    gc.freeze()  # or a child's collector would write to, and so copy, every page
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    requests = socket.socket(fileno=descriptor)

    def child(message: bytes, files: list[int]) -> None:
        requests.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gc.enable()
        handle(message, files)

    while (request := socket.recv_fds(requests, 2**18, 2))[0]:
        message, files, *_ = request
        _fork(partial(child, message, files))
        for file in files:
            os.close(file)


def _reap_a_worker(work: Callable[[Job, str], None], _: bytes, files: list[int]) -> None:
    os.setsid()  # to outlive the parents for as long as clearing up takes
    for standard, file in enumerate(files):
        os.dup2(file, standard)
        os.close(file)

    def worker(job: Job, scratch: str) -> None:
        os.setsid()
        work(job, scratch)

    watch_a_worker(lambda *given: psutil.Process(_fork(partial(worker, *given))))


def _fork(run: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    run_tuned(main)
