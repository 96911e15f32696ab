"""The cases of the start notebook, which is not graded."""

import torch

from course_utils.graphs import capture
from course_utils.harness.expect import expect_equal
from course_utils.harness.inputs import matrix
from course_utils.harness.labs import Judge, Lab, Program

LAB = Lab("00_start", makers={"x": matrix})
count_calls = LAB.exercise("count_calls", points=1)


def finds(calls: int) -> Judge:
    def try_on(answer, program: Program) -> None:
        gm, _ = capture(program.function, *program.args)
        expect_equal(answer(gm), calls, "the number of calls")

    return Judge(try_on)


@count_calls.case(finds(2))
def two_functions(x):
    """The input and the result have nodes too, and those call nothing."""
    return torch.sin(x) + 1


@count_calls.case(finds(3))
def a_function_and_two_methods(x):
    """A method such as `.relu()` gets another `op` than a function does."""
    return torch.exp(x).relu().sum()


@count_calls.case(finds(4))
def a_loop(x):
    """The graph has no loop. It has a node for each time round."""
    for _ in range(4):
        x = x * 2
    return x
