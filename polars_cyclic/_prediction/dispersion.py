"""The variance of counts in windows shorter than a block: `linear * mean + quadratic * mean²`."""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, mark_run_starts, sum_by_index

MIN_DISPERSION = 0.02
# The weight, in squared residuals, of the prior that counts are Poisson.
_POISSON_PRIOR_WEIGHT = 2.0
MAX_SQUARED_SCORE = 25
# The weight, in squared residuals, of the prior that a subject's variance is the pooled one.
_POOLED_PRIOR_WEIGHT = 12
_MAX_RESIDUALS = 1 << 15


@dataclass(frozen=True, kw_only=True, eq=False)
class Dispersion:
    """The two coefficients at each of `lengths`, in blocks, of which the last is 1."""

    lengths: Array
    linear: Array
    quadratic: Array

    def compute_coefficients(self, lengths: Array) -> tuple[Array, Array]:
        positions, nodes = np.log(np.maximum(lengths, 1e-12)), np.log(self.lengths)
        quadratic = np.interp(positions, nodes, self.quadratic) / np.maximum(lengths, 1)
        return np.interp(positions, nodes, self.linear), quadratic


def fit_variance_function(
    squares: Array, means: Array, linear: float | None = None
) -> tuple[float, float]:
    """Regress squared residuals on the mean and its square, by reweighted least squares.

    The linear coefficient is held at `linear`, if that is given.
    """
    is_fixed = linear is not None
    coefficient, quadratic = 1.0 if linear is None else linear, 0.0
    if not len(means):
        return coefficient, quadratic
    means_squared = means**2
    quadratic = max((squares.sum() - coefficient * means.sum()) / means_squared.sum(), 0)
    for _ in range(4):
        variance = coefficient * means + quadratic * means_squared
        weights = 1 / (variance**2 + variance / 2 + 1e-12)
        first, second = weights * means, weights * means_squared
        a, b, c = first @ means, second @ means, second @ means_squared
        # Rare extremes lie outside any useful interval, and would only widen it.
        capped = np.minimum(squares, MAX_SQUARED_SCORE * (variance + 1))
        u, v = first @ capped, second @ capped
        if not is_fixed:
            prior = _POISSON_PRIOR_WEIGHT / max(coefficient, 1) ** 2
            a, u = a + prior, u + prior
            joint = (u * c - v * b) / (a * c - b * b)
            coefficient = max(joint if v - joint * b > 0 else u / a, MIN_DISPERSION)
        quadratic = max((v - coefficient * b) / c, 0)
    return float(coefficient), float(quadratic)


def list_window_bins(block_bins: float, bins_per_day: int) -> list[int]:
    """Return the window lengths, in bins, at which the variance within blocks is measured."""
    day = bins_per_day or 1
    lengths = [4**power for power in range(4) if 2 * 4**power <= day] + [day, 7 * day, 28 * day]
    return [length for length in lengths if 2 * length <= block_bins]


def compute_within_block_squares(
    observed: Array, expected: Array, blocks: Array, window_bins: int
) -> tuple[Array, Array, Array]:
    """Return squared residuals of windows about their block's own level, their means and series.

    `observed` and `expected` have shape (series, bins). The squares are corrected for the
    window's share of its block.
    """
    first = blocks.searchsorted(
        blocks[-min(len(blocks), window_bins * max(_MAX_RESIDUALS // len(observed), 200))]
    )
    observed, expected, blocks = observed[:, first:], expected[:, first:], blocks[first:]
    block_starts = np.flatnonzero(is_block_start := mark_run_starts(blocks))
    block_indices = is_block_start.cumsum() - 1
    starts = np.flatnonzero(
        (np.arange(len(blocks)) - block_starts[block_indices]) % window_bins == 0
    )
    counts, means = (np.add.reduceat(values, starts, axis=1) for values in (observed, expected))
    block_counts, block_means = (
        np.add.reduceat(values, block_starts, axis=1)[:, block_indices[starts]]
        for values in (observed, expected)
    )
    shares = divide_or_zero(means, block_means)
    series, columns = np.nonzero((shares > 1e-9) & (shares < 0.7) & (block_counts > 0))
    shares, block_counts = shares[series, columns], block_counts[series, columns]
    squares = (counts[series, columns] - shares * block_counts) ** 2 / (1 - shares)
    return squares, shares * block_counts, series


def compute_between_block_squares(observed: Array, expected: Array) -> tuple[Array, Array, Array]:
    """Return the same for blocks (series, blocks), about the level of each with its neighbour."""
    pair_counts, pair_means = observed[:, 1:] + observed[:, :-1], expected[:, 1:] + expected[:, :-1]
    shares = divide_or_zero(expected[:, 1:], pair_means)
    series, columns = np.nonzero((shares > 0.1) & (shares < 0.9) & (pair_counts > 0))
    shares, pair_counts = shares[series, columns], pair_counts[series, columns]
    squares = (observed[:, 1:][series, columns] - shares * pair_counts) ** 2 / (1 - shares)
    return squares, shares * pair_counts, series


def estimate_variance_ratios(squared_scores: Array, series: Array, series_count: int) -> Array:
    """Return each series' mean squared standardised residual, shrunk towards 1."""
    totals = sum_by_index(series, squared_scores.clip(0, MAX_SQUARED_SCORE), series_count)
    counts = np.bincount(series, minlength=series_count)
    return np.asarray((totals + _POOLED_PRIOR_WEIGHT) / (counts + _POOLED_PRIOR_WEIGHT))
