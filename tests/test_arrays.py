"""The array primitives, against NumPy's plain versions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from polars_cyclic._arrays import CACHED_ARRAY_LENGTH, argsort_by_group, search_sorted


@pytest.mark.parametrize("side", ["left", "right"])
def test_search_sorted_matches_numpy_across_chunks(side):
    values = np.random.default_rng(0).integers(-20, 220, 2 * CACHED_ARRAY_LENGTH + 7) / 2
    grid = np.arange(0, 100, 3)
    assert_array_equal(search_sorted(grid, values, side), grid.searchsorted(values, side))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("extra", [-0.0, np.nan, -np.nan])
def test_search_sorted_orders_special_floats_as_numpy_does(side, extra):
    grid = np.array([-np.inf, -2.5, -1e-300, 0.0, 1e-300, 3.0, np.inf])
    values = np.resize([*grid, -3.0, -1.0, 1.0, extra], 2_000)
    assert_array_equal(search_sorted(grid, values, side), grid.searchsorted(values, side))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x,
        lambda x: x * 2**53,
        lambda x: x + np.where(x % 50, 0, 2**62),
        lambda x: x / 2,
        lambda x: np.where(x < -450, x * 1e-17, x),
        lambda x: np.where(x == 0, np.inf, x),
    ],
    ids=["integers", "wide", "outliers", "floats", "near ties", "infinite"],
)
def test_argsort_by_group_matches_lexsort(convert):
    generator = np.random.default_rng(0)
    group, values = generator.integers(0, 9, 1_000), convert(generator.permutation(1_000) - 500)
    order, expected = argsort_by_group(group, values), np.lexsort([values, group])
    assert_array_equal(order, expected)
