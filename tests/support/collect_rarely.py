"""Run first by the tests and their kernels. With torch loaded, a full collection is slow."""

import gc

gc.set_threshold(100_000, 20, 100)
