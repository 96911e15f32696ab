"""The processes in which student code runs. Nothing here imports torch.

    grader ── warm parent ── a parent for each lab ── keeper ── worker (student code)

Without fork, the grader starts each keeper itself, and the keeper starts a fresh worker.
"""
