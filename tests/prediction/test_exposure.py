import numpy as np
import pytest
from numpy.testing import assert_allclose

from polars_cyclic._prediction.exposure import ExposureGrid, GridWindows
from polars_cyclic._prediction.grid import TimeGrid
from polars_cyclic._time.axis import TimeAxis

RNG = np.random.default_rng(0)
PROFILES, MULTIPLIERS = RNG.uniform(0.5, 2, (3, 12)), RNG.uniform(0.5, 2, (2, 12))


class TableRate:
    """A rate of `PROFILES[key]`, times the age if it has ageing."""

    def __init__(self, has_ageing):
        self.has_ageing = has_ageing

    def integrate_profiles(self, keys, edges):
        return PROFILES[keys] * np.diff(edges)

    def average_ageing(self, start_age, stop_age):
        return (start_age + stop_age) / 2


@pytest.mark.parametrize("has_ageing", [False, True])
@pytest.mark.parametrize("max_cells", [12, 1 << 20])
def test_integrals_match_windows_by_bins_table(has_ageing, max_cells, monkeypatch):
    monkeypatch.setattr("polars_cyclic._prediction.exposure._MAX_TABLE_CELLS", max_cells)
    rng = np.random.default_rng(1)
    start, stop = np.sort(rng.integers(0, 49, (2, 40)) / 4, axis=0)
    keys, series, weights = rng.integers(0, 3, 40), rng.integers(0, 2, 40), rng.random(40)
    windows = GridWindows(start=start, stop=stop, profile_key=keys, origin=-rng.random(40))
    grid = TimeGrid(axis=TimeAxis(time_kind="number"), cycle=None, origin=0, step=0.5, cycle_bins=4)
    exposure_grid = ExposureGrid(
        base_rate=TableRate(has_ageing), grid=grid, first_bin=2, bin_count=12
    )
    low, high = (
        np.clip(ends[:, None], np.arange(12), np.arange(1, 13)) / 2 + 1 for ends in (start, stop)
    )
    table = (
        (high - low)
        * PROFILES[keys]
        * (((low + high) / 2 - windows.origin[:, None]) if has_ageing else 1)
    )
    assert_allclose(
        exposure_grid.integrate_windows(windows, MULTIPLIERS, series),
        (table * MULTIPLIERS[series]).sum(1),
        atol=1e-12,
    )
    assert_allclose(
        exposure_grid.sum_by_bin(windows, weights, series, 2),
        (np.eye(2)[series].T * weights) @ table,
        atol=1e-12,
    )
