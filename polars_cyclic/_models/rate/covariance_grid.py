"""Choosing the baseline values at which the covariance is kept."""

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, search_sorted, sort_unique
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.resolved_cycle import ResolvedCycle

MAX_BOUNDARIES = 1_100
_MAX_SUBDAY_BOUNDARIES = 400
_PARTS_PER_DAY = (1440, 96, 24)


def find_boundary_values(
    baseline: RateBaseline, axis: TimeAxis, cycle: ResolvedCycle | None
) -> Array:
    """Return the indices of the values at whole days, or whole numbers, if they are few enough.

    A short span also gets its hours, quarter hours or minutes. Users' windows end there.
    """
    if not len(baseline.gaps):
        return np.zeros(0, np.intp)
    unit = axis.ticks_per_day * (1 if cycle is None else cycle.steps_per_tick)
    first, last = baseline.gaps[[0, -1]].tolist()
    if axis.ticks_per_day > 1:
        units = (unit // parts for parts in _PARTS_PER_DAY)
        unit = next((u for u in units if last - first <= u * _MAX_SUBDAY_BOUNDARIES), unit)
    if last - first > unit * (MAX_BOUNDARIES - 4):
        return np.zeros(0, np.intp)
    boundaries = np.arange(first // unit - 1, last // unit + 2).astype(baseline.gaps.dtype) * unit
    if cycle is None and axis.time_zone is not None:
        boundaries = pl.select(axis.from_wall_clock(pl.lit(boundaries))).to_series().to_numpy()
    return sort_unique(
        search_sorted(baseline.gaps, boundaries.astype(baseline.gaps.dtype), "right")
    )


def select_grid(poisson_variance: Array, required: Array, max_points: int) -> Array:
    """Return all indices if they are at most `max_points`, or else a grid with `required`."""
    size = len(poisson_variance)
    if size <= max_points:
        return np.arange(size)
    # Half the other points follow the events and half the variance: sparse ranges need both.
    count = max((max_points - len(required)) // 2, 2)
    by_variance = poisson_variance.searchsorted(np.linspace(0, poisson_variance[-1], count))
    by_count = np.linspace(0, size - 1, count).astype(np.intp)
    indices = np.concatenate([required, by_count, by_variance.clip(0, size - 1)])
    return sort_unique(indices)
