"""What the tests on generated programs share."""

import torch
import torch.nn.functional as F
from hypothesis import settings

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def function_of(parameters, lines, **names):
    namespace = {"torch": torch, "F": F, **names}
    exec("\n    ".join([f"def program({parameters}):", *lines]), namespace)
    return namespace["program"]
