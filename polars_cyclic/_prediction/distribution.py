"""The predictive distribution of a count, from its mean and its variance."""

import numpy as np
from scipy import special

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.overdispersion import compute_count_bounds

# Above this mean, three moments give the negative binomial's quantiles.
_MIN_CONTINUOUS_MEAN = 20
# Below this mean, a count is taken to vary at least as Poisson's does.
_MIN_UNDERDISPERSED_MEAN = 2
_MAX_RELATIVE_VARIANCE = 10.0
_MAX_CUBE_SKEWNESS = 1.0


def _mark_underdispersed(mean: Array, variance: Array) -> Array:
    return np.asarray((variance < mean) & (mean > _MIN_UNDERDISPERSED_MEAN))


def _compute_shifted_gamma_bounds(
    mean: Array, variance: Array, skewness: Array, level: float
) -> Array:
    """Return the two equal-tailed quantiles, by Wilson and Hilferty's cube where it is accurate."""
    tails, skewness = np.array([[1 - level], [1 + level]]) / 2, np.maximum(skewness, 1e-4)
    scores = ((1 + skewness * special.ndtri(tails) / 6 - skewness**2 / 36) ** 3 - 1) * 2 / skewness
    is_skewed = skewness > _MAX_CUBE_SKEWNESS
    shape = 4 / skewness[is_skewed] ** 2
    scores[:, is_skewed] = (special.gammaincinv(shape, tails) - shape) / np.sqrt(shape)
    return np.asarray(np.maximum(mean + np.sqrt(variance) * scores, 0))


def compute_gamma_bounds(mean: Array, variance: Array, level: float) -> Array:
    variance = np.minimum(variance, _MAX_RELATIVE_VARIANCE * mean**2)
    return _compute_shifted_gamma_bounds(
        mean, variance, divide_or_zero(2 * np.sqrt(variance), mean), level
    )


def compute_prediction_bounds(mean: Array, variance: Array, level: float) -> Array:
    """Return the two quantiles of a negative binomial, or of its underdispersed counterpart."""
    bounds = np.zeros((2, len(mean)))
    is_continuous = (mean > _MIN_CONTINUOUS_MEAN) | _mark_underdispersed(mean, variance)
    rows = np.flatnonzero(~is_continuous & (mean > 0))
    bounds[:, rows] = compute_count_bounds(mean[rows], variance[rows] - mean[rows], level)
    mean = mean[is_continuous]
    variance = variance[is_continuous].clip(1e-12, _MAX_RELATIVE_VARIANCE * mean**2)
    skewness = (2 * variance / mean - 1) / np.sqrt(variance)
    bounds[:, is_continuous] = np.rint(
        _compute_shifted_gamma_bounds(mean, variance, skewness, level)
    )
    return bounds


def compute_tail_probabilities(counts: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Return P(count ≤ `counts`) and P(count ≥ `counts`), for positive means.

    An underdispersed count is taken as a multiple of a Poisson one.
    """
    size = 1 / divide_or_zero(variance - mean, mean**2).clip(1e-9, _MAX_RELATIVE_VARIANCE)
    probability, is_underdispersed = mean / (mean + size), _mark_underdispersed(mean, variance)
    unit = (variance / mean).clip(1e-9)
    lower = np.where(
        is_underdispersed,
        special.gammaincc((counts + 0.5) / unit + 0.5, mean / unit),
        special.betaincc(counts + 1, size, probability),
    )
    upper = np.where(
        is_underdispersed,
        special.gammainc(((counts - 0.5) / unit + 0.5).clip(1e-300), mean / unit),
        special.betainc(counts.clip(1e-300), size, probability),
    )
    return lower, upper
