"""The processes in which student code runs, and their confinement.

    supervisor ── fork_server ── one more for each lab ── process_reaper ── lab_runner

The supervisor is in the grader's process, and starts the others through `workers`. Student code
runs only in the last, the *worker*. Without fork, each reaper starts a fresh worker.
"""
