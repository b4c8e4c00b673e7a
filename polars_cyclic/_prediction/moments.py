"""Forecast means and variances as columns, their joint totals, and their bounds."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.tables import add_prediction_bounds, build_estimate_columns
from polars_cyclic._prediction.distribution import compute_gamma_bounds, compute_prediction_bounds
from polars_cyclic._prediction.state import ForecastState

# The variances of the mean and of the count, each split into the part that is common to the
# subjects and the part that is not. `mean_own` is NaN if a level without events leaves it unknown.
MOMENT_COLUMNS = ("estimate", "mean_common", "mean_own", "count_common", "count_own")


def build_bound_columns(
    table: Mapping[str, pl.Series], level: float, prefix: str = ""
) -> dict[str, pl.Series]:
    """Return the estimate with its two intervals, from the `MOMENT_COLUMNS` named with `prefix`."""
    mean, *variances = (table[prefix + name].to_numpy() for name in MOMENT_COLUMNS)
    unknown = np.where(np.isnan(variances[1]) & (mean == 0), np.nan, 0)
    mean_variance = variances[0] + np.nan_to_num(variances[1])
    low, high = compute_gamma_bounds(mean, mean_variance, level)
    columns = build_estimate_columns(mean, np.sqrt(mean_variance), low, high + unknown)
    low, high = compute_prediction_bounds(mean, variances[2] + variances[3], level)
    columns = add_prediction_bounds(columns, low, high + unknown)
    return {prefix + name: values for name, values in columns.items()}


def build_total_table(
    moments: pl.DataFrame, keys: Sequence[str], correlation: float, level: float
) -> pl.DataFrame:
    """Sum the forecasts by `keys` and period, where their common parts have this `correlation`."""
    keys, prefixes = ["all", *keys], [""]
    if "period" in moments.columns:
        keys, prefixes = [*keys, "period"], ["", "cumulative_"]
    sums = []
    for prefix, name in itertools.product(prefixes, MOMENT_COLUMNS):
        values = pl.col(prefix + name)
        joint = (1 - correlation) * values.sum() + correlation * values.sqrt().sum() ** 2
        sums.append((joint if name.endswith("common") else values.sum()).alias(prefix + name))
    totals = moments.group_by(keys).agg(sums).sort(keys, nulls_last=True)
    bounds = [build_bound_columns(totals.to_dict(), level, prefix) for prefix in prefixes]
    return totals.select(keys).with_columns(**{k: v for part in bounds for k, v in part.items()})


def estimate_correlation(states: Sequence[ForecastState]) -> float:
    """Return the mean correlation between the levels of several types or groups.

    It is the larger of those of the blocks' log ratios and of their changes, net of counting noise.
    """
    series = [_get_log_ratios(state) for state in states if state.observed.any()]
    if len(series) < 2:
        return 0.0
    ticks = max((times for times, _, _ in series), key=len)
    if len(ticks) < 4:
        return 1.0
    values, noise = (
        np.array([np.interp(ticks, row[0], row[index]) for row in series]) for index in (1, 2)
    )
    correlations = []
    for deviations, noise_factor in ((values, 1), (np.diff(values), 2)):
        deviations = deviations - deviations.mean(axis=1, keepdims=True)
        variances = (deviations**2).mean(axis=1)
        excess = np.maximum(variances - noise_factor * noise.mean(axis=1), 0.1 * variances)
        covariance = (deviations.sum(axis=0) ** 2).mean() - variances.sum()
        correlations.append(divide_or_zero(covariance, np.sqrt(excess).sum() ** 2 - excess.sum()))
    return float(np.clip(max(correlations), 0, 1))


def _get_log_ratios(state: ForecastState) -> Array:
    """Return three rows: each block's tick, its log observed over expected, and that's variance."""
    counts, grid = state.level_counts, state.grid
    expected = counts.expected * (counts.observed.sum() / counts.expected.sum())
    ticks = float(state.last_tick) + counts.times * grid.block_bins * grid.step
    log_ratios = np.log((counts.observed + 0.5) / (expected + 0.5))
    rows = np.array([ticks, log_ratios, counts.dispersion / (expected + 1)])
    return rows[:, expected > 0]
