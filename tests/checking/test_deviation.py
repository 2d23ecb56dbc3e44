import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tac_opt.checking.deviation import deviation, exceeds_float16, with_infinities
from tac_opt.model import Quantization, Tensor

NAN, INF = math.nan, math.inf


def error(expected, actual, dtype="float32", scale=None):
    tensor = Tensor("t", dtype, (len(expected),), scale and Quantization.of(scale))
    return deviation(tensor, [np.array(expected, dtype)], [np.array(actual, dtype)], False).error


@pytest.mark.parametrize(
    ("expected", "actual", "size"),
    [
        ([3, 4], [3, 4.5], 0.1),
        ([1] * 10_000, [1] * 9999 + [2], 0.25),  # which the mean alone would hide
        ([1, 2], [1, NAN], INF),
        ([1, 7e4], [1, INF], INF),
        ([1, NAN, INF], [1, 5, NAN], 0),
        ([1, -3e38], [1.5, -INF], 0.5),  # a mask neither counts nor hides the rest
        ([0, 0], [0, 0], 0),
        ([], [], 0),
        ([1, 2], [1], 1),
    ],
)
def test_real_numbers(expected, actual, size):
    assert error(expected, actual) == pytest.approx(size)


@pytest.mark.parametrize(
    ("expected", "actual", "size"),
    [
        ([1, INF, -INF], [1, INF, -INF], 0),
        ([1, -INF], [1, -3.4e38], 1),
        ([1, INF], [1, -INF], INF),
        ([1, INF], [1, NAN], INF),
        ([1, NAN], [1, 5], 0),
        ([1, -3e38], [1, -INF], 0),
    ],
)
def test_an_accelerator_must_keep_an_infinity(expected, actual, size):
    sides = [np.float32(expected)], [np.float32(actual)]
    found = with_infinities(deviation(Tensor("t", "float32", ()), *sides, False), *sides)
    assert (found.error, found.skipped) == (size, np.isnan(expected).sum())


def test_one_step_of_quantization_is_free_and_integers_are_counted():
    assert error([10, -10], [11, -11], "int8", 0.1) == 0
    assert error([10, -10], [13, -13], "int8", 0.1) == pytest.approx(0.2, abs=1e-3)
    assert error([1, 2, 3, 4], [1, 2, 3, 400], "int32") == 0.25


@given(st.integers(0, 1000), st.integers(-20, 20))
def test_the_error_does_not_depend_on_the_unit(seed, exponent):
    expected, actual = np.random.default_rng(seed).normal(size=(2, 20))
    scaled = error(expected * 2.0**exponent, actual * 2.0**exponent)
    assert scaled == pytest.approx(error(expected, actual))


def test_a_mask_is_no_overflow():
    assert [exceeds_float16(np.float32([x])) for x in (7e4, -7e4, 6e4, -1e30, INF)] == [
        1,
        1,
        0,
        0,
        0,
    ]
