"""Overdispersion of counts between clusters and between time windows, for `method="model"`."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import sparse, special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.degrees_of_freedom import SatterthwaiteInputs
from polars_cyclic._inference.satterthwaite_moments import SatterthwaiteMoments
from polars_cyclic._inference.tables import compute_critical_value, compute_two_sided_p_value
from polars_cyclic._inference.trend import fit_log_linear_trend

_MIN_WINDOWS = 6
# Beyond this squared coefficient of variation a gamma's upper quantile falls again.
_MAX_RELATIVE_VARIANCE = 10.0


@dataclass(frozen=True, eq=False, kw_only=True)
class CycleTrend:
    """A log-linear trend in observed over expected: `level + slope * (time - centre)`."""

    centre: float
    level: float
    slope: float
    slope_std_error: float
    df: int
    residual_scale: Array
    """A row of `CycleOverdispersion.scales`, for the residuals of the trend."""
    poisson_p_value: float
    """The slope's p-value under the Poisson variance."""

    @property
    def p_value(self) -> float:
        return float(
            compute_two_sided_p_value(np.array(self.slope / self.slope_std_error), self.df)
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class CycleOverdispersion:
    """One event type's counts by cycle, and their variance at each window length."""

    cycle_length: float
    """A cycle's length in ticks."""
    cycle_starts: Array
    """The tick at which each cycle begins."""
    observed: Array
    expected: Array
    scales: Array
    """One row per window length: the length in cycles, the variance of observed over expected
    between windows, its Poisson part, and its degrees of freedom."""
    frailty: float
    """The variance of the clusters' rate multipliers."""
    satterthwaite_inputs: SatterthwaiteInputs | SatterthwaiteMoments | None = None
    """Only in fits from version 1 files, whose default variance was the jackknife."""

    @staticmethod
    def from_counts(
        cycle_length: float,
        cycle_starts: Array,
        observed: Array,
        expected: Array,
        frailty: float,
        *,
        free_shape: bool,
    ) -> CycleOverdispersion:
        """Estimate from counts with shape (cycles, bins), where bins is a power of two.

        With `free_shape`, each bin's expectation was fitted to that bin alone.
        """
        cycle_count, bin_count = observed.shape
        scales = []
        for power in range(
            -int(math.log2(bin_count)), max(cycle_count // _MIN_WINDOWS, 1).bit_length()
        ):
            width = round(bin_count * 2.0**power)
            window_starts = np.arange(0, observed.size, width)
            observed_counts, expected_counts = (
                np.add.reduceat(table.ravel(), window_starts) for table in (observed, expected)
            )
            column_count = max(bin_count // width, 1) if free_shape else 1
            scales.append(
                [
                    2.0**power,
                    *_estimate_window_variance(
                        observed_counts.reshape(-1, column_count),
                        expected_counts.reshape(-1, column_count),
                    ),
                ]
            )
        keep_mask = expected.sum(axis=1) + observed.sum(axis=1) > 0
        return CycleOverdispersion(
            cycle_length=cycle_length,
            cycle_starts=cycle_starts[keep_mask],
            observed=observed.sum(axis=1)[keep_mask],
            expected=expected.sum(axis=1)[keep_mask],
            scales=np.array(scales),
            frailty=frailty,
        )

    def compute_df(self, gradient: sparse.csr_array, mean: Array, max_df: float) -> Array | float:
        """Return the df of each mean. The first columns of `gradient` are the coefficients'."""
        if self.satterthwaite_inputs is None:
            return max_df
        z = divide_or_zero(
            gradient[:, : len(self.satterthwaite_inputs.centre)].toarray(), mean[:, None]
        )
        return self.satterthwaite_inputs.compute_df(z, self.frailty, max_df).round(2)

    def fit_trend(self) -> CycleTrend | None:
        """Return the trend, or None unless three or more cycles determine it."""
        observed_counts, expected_counts = (
            self.observed[self.expected > 0],
            self.expected[self.expected > 0],
        )
        if len(observed_counts) < 3:
            return None
        midpoints = self.cycle_starts[self.expected > 0] + self.cycle_length / 2
        trend = fit_log_linear_trend(observed_counts, expected_counts, midpoints)
        if trend is None:
            return None
        (level, slope), df, time_range = trend.estimate, len(observed_counts) - 2, trend.time_range
        total_variance, poisson_variance, _ = _estimate_window_variance(
            observed_counts[:, None], trend.fitted[:, None]
        )
        if not poisson_variance:
            return None
        total_variance *= (df + 1) / df
        poisson_slope_variance = np.linalg.inv(trend.information)[1, 1]
        variance = poisson_slope_variance * max(total_variance / poisson_variance, 1)
        poisson_p_value = float(compute_two_sided_p_value(slope / np.sqrt(poisson_slope_variance)))
        row = np.array([1, total_variance, poisson_variance, df])
        return CycleTrend(
            centre=trend.centre,
            level=level,
            slope=slope / time_range,
            slope_std_error=math.sqrt(variance) / time_range,
            df=df,
            residual_scale=row,
            poisson_p_value=poisson_p_value,
        )

    def compute_shock_variance(
        self, duration: Array, level: float, trend: CycleTrend | None
    ) -> Array:
        """Return the squared relative half-width that common shocks add to a forecast."""
        scales = self.scales.copy()
        if trend is not None:
            scales = scales[scales[:, 0] <= 1]
            scales[-1] = trend.residual_scale
        lengths, total_variance, poisson_variance, df = scales.T
        excess = (
            compute_critical_value(level, np.maximum(df, 1)) ** 2 * total_variance
            - compute_critical_value(level) ** 2 * poisson_variance
        )
        excess = np.where(df > 0, np.maximum(excess, 0), 0)
        cycle_excess, past_cycle_count = excess[lengths == 1][0], max(len(self.cycle_starts), 1)
        cycles = np.maximum(duration / self.cycle_length, 1e-12)
        # The variance falls with the window length, but no faster than it does in the data.
        interpolated_excess = np.interp(np.log(cycles), np.log(lengths), excess) / np.maximum(
            cycles / lengths[-1], 1
        )
        return np.asarray(
            np.maximum(interpolated_excess, cycle_excess / np.maximum(cycles, 1))
            + max(cycle_excess / past_cycle_count, excess[-1] * lengths[-1] / past_cycle_count)
        )


def _estimate_window_variance(
    observed_counts: Array, expected_counts: Array
) -> tuple[float, float, float]:
    """Return the last three entries of a row of `scales`. Each column's total was fitted."""
    totals, squares = expected_counts.sum(axis=0), (expected_counts**2).sum(axis=0)
    information = (totals - divide_or_zero(squares, totals)).sum()
    residual_df = (expected_counts > 0).sum() - (totals > 0).sum()
    if residual_df < 1 or information <= 1e-9 * totals.sum():
        return 0.0, 0.0, 0.0
    pearson = divide_or_zero((observed_counts - expected_counts) ** 2, expected_counts).sum()
    df = np.maximum(divide_or_zero(totals**2, squares) - 1, 0).sum()
    return pearson / information, residual_df / information, max(df, 1.0)


def sum_cluster_moments(observed_counts: Array, expected_counts: Array) -> Array:
    """Return the sums over a block's clusters that `estimate_frailty_variance` needs."""
    squares = (observed_counts - expected_counts) ** 2
    return np.array(
        [
            squares.sum(),
            expected_counts.sum(),
            (expected_counts**2).sum(),
            (expected_counts > 0).sum(),
        ]
    )


def estimate_frailty_variance(sums: Array, parameter_count: int) -> float:
    """Return the moment estimate, corrected for `parameter_count` fitted parameters."""
    squares, expected_counts, expected_squares, cluster_count = sums
    if cluster_count < 2:
        return 0.0
    inflation = cluster_count / max(cluster_count - parameter_count, 1)
    return max(float((squares * inflation - expected_counts) / expected_squares), 0.0)


def compute_count_bounds(mean: Array, extra_variance: Array, level: float) -> tuple[Array, Array]:
    """Return quantiles of a negative binomial count with variance `mean + extra_variance`."""
    shape = 1 / np.clip(divide_or_zero(extra_variance, mean**2), 1e-9, _MAX_RELATIVE_VARIANCE)
    low, high = (
        _compute_negative_binomial_quantile(mean, shape, tail)
        for tail in ((1 - level) / 2, (1 + level) / 2)
    )
    return low, high


def _compute_negative_binomial_quantile(mean: Array, shape: Array, probability: float) -> Array:
    failure_probability = mean / (mean + shape)
    quantiles = np.zeros(len(mean))
    # Small counts: add up the probabilities, which is far cheaper than the incomplete beta.
    is_small = (mean < 60) & (len(mean) > 200)
    rows = np.flatnonzero(is_small)
    size, row_probability = shape[rows], failure_probability[rows]
    pmf = np.exp(size * np.log1p(-row_probability))
    cdf, count = pmf, 0
    while len(rows):
        remaining = np.flatnonzero(cdf < probability)
        rows, size, row_probability, pmf, cdf = (
            array.take(remaining) for array in (rows, size, row_probability, pmf, cdf)
        )
        pmf = pmf * row_probability * (size + count) / (count + 1)
        cdf, count = cdf + pmf, count + 1
        quantiles[rows] = count
    rows = np.flatnonzero(~is_small)
    size, row_probability, centre = shape[rows], failure_probability[rows], mean[rows]
    half_width = np.sqrt(
        (centre + centre**2 / size) / min(probability, 1 - probability)
    )  # Chebyshev's bound
    lower, upper = np.maximum(np.floor(centre - half_width), 0) - 1, np.ceil(centre + half_width)
    for _ in range(int((upper - lower).max(initial=1)).bit_length()):
        middle = np.ceil((lower + upper) / 2)
        is_upper_bound = special.betaincc(middle + 1, size, row_probability) >= probability
        lower, upper = (
            np.where(is_upper_bound, lower, middle),
            np.where(is_upper_bound, middle, upper),
        )
    quantiles[rows] = np.abs(upper)  # no negative zero
    return quantiles
