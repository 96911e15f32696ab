"""The arithmetic of indices, on random cases."""

import math
import random

import pytest
import sympy
import torch

from course_utils.codegen.indexing import Quotient, offset, reshaped, strides_for, variable

N = sympy.Symbol("n", integer=True, positive=True)


def a_shape(factors, rng):
    sizes = [1] * rng.randint(1, 4)
    for factor in factors:
        sizes[rng.randrange(len(sizes))] *= factor
    return tuple(size if isinstance(size, int) else sympy.expand(size) for size in sizes)


def number(index, values):
    return int(sympy.sympify(index).xreplace(values).replace(Quotient, lambda a, b: a // b))


@pytest.mark.parametrize("symbolic", [7, N, N + 1], ids=str)
def test_reshapes_and_transposes_find_the_element_that_torch_does(symbolic):
    rng, sizes = random.Random(0), {N: sympy.Integer(5)}
    for _ in range(25):
        factors = [2, 2, 3, symbolic]
        shapes = [a_shape(factors, rng) for _ in range(3)]
        first, middle, last = ([number(n, sizes) for n in shape] for shape in shapes)
        tensor = torch.arange(math.prod(first)).reshape(first)
        viewed = tensor.reshape(middle).permute(*reversed(range(len(middle)))).reshape(last)
        index = tuple(variable(f"i{dim}", size) for dim, size in enumerate(shapes[2]))
        inner = reshaped(reshaped(index, shapes[2], shapes[1][::-1])[::-1], shapes[1], shapes[0])
        for _ in range(6):
            at = [rng.randrange(size) for size in last]
            values = sizes | dict(zip(index, map(sympy.Integer, at), strict=True))
            assert tensor[tuple(number(e, values) for e in inner)] == viewed[tuple(at)]


@pytest.mark.parametrize("rows", [5, N], ids=str)
def test_reshapes_that_keep_the_order_leave_no_division(rows):
    flat, split = (3 * rows, 8), (3, rows, 2, 4)
    index = variable("m", flat[0]), variable("k", 8)
    inner = reshaped(index, flat, split)
    assert offset(inner, strides_for(split, range(4))) == 8 * index[0] + index[1]
