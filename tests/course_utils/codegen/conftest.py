import warnings

import pytest
import torch

from course_utils.codegen.program import Program
from course_utils.compiler.notices import NotCompiled, forget_what_was_said
from course_utils.torch_private import fresh_compiler


@pytest.fixture(autouse=True)
def inference_on_two_threads():
    """Unless a test expects it, a call that is left to ATen is a failure."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    forget_what_was_said()
    with fresh_compiler(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", NotCompiled)
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def programs(monkeypatch):
    """Each stretch that the test compiles."""
    made, start = [], Program.__init__
    monkeypatch.setattr(
        Program, "__init__", lambda self, *a: (start(self, *a), made.append(self))[0]
    )
    return made
