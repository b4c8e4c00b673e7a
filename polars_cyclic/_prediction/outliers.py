"""Outbreaks and outages in the history, which must not recur in a forecast's shape or level."""

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index

_MAD_TO_STD = 1.4826
_MAX_Z_SCORE = 5.0
_MIN_BURSTS = 8
# Below this mean the median residual says nothing of the scale, and Poisson's is assumed.
_MIN_MEAN_FOR_SCALE = 5


def stabilize_counts(counts: Array) -> Array:
    """Return Anscombe's transform, whose variance is 1 for Poisson counts."""
    return np.asarray(2 * np.sqrt(counts + 0.375))


def compute_robust_scale(residuals: Array, expected: Array) -> Array:
    """Return the standard deviation of stabilised residuals along the last axis, from their MAD."""
    exposed_counts = np.count_nonzero(expected, axis=-1, keepdims=True)
    ordered = np.sort(np.where(expected > 0, np.abs(residuals), np.inf), axis=-1)
    median = np.take_along_axis(ordered, exposed_counts // 2, axis=-1)
    mean = divide_or_zero(expected.sum(axis=-1, keepdims=True), exposed_counts)
    return np.asarray(
        np.maximum(_MAD_TO_STD * median, np.where(mean < _MIN_MEAN_FOR_SCALE, 1, 0.5))
    )


def remove_outliers(observed: Array, expected: Array, windows: Array, cycle_windows: int) -> Array:
    """Return `observed` (series, bins), with abnormal windows scaled to their usual total.

    `windows` numbers each bin's window from 0, and `cycle_windows` of them make a cycle.
    A window is abnormal if it is far from both the running median of observed over expected and
    the same window of other cycles. Running medians pass a level shift.
    """
    window_count = windows[-1] + 1
    counts, exposure = (sum_by_index(windows, v, window_count) for v in (observed, expected))
    is_exposed = exposure.any(axis=0)
    if is_exposed.sum() < 12:
        return observed
    flat = exposure * divide_or_zero(counts.sum(axis=1), exposure.sum(axis=1))[:, None]
    if np.abs(
        stabilize_counts(counts) - stabilize_counts(flat)
    ).max() < 0.4 * _MAX_Z_SCORE + 2.5 * (flat.mean() < _MIN_MEAN_FOR_SCALE):
        return observed
    usual = exposure * _compute_running_ratio(counts, exposure, is_exposed, cycle_windows)
    if window_count >= 2 * cycle_windows:
        exposure_with_season = exposure * _compute_median_season(counts, usual, cycle_windows)
        ratios = _compute_running_ratio(counts, exposure_with_season, is_exposed, cycle_windows)
        usual = exposure_with_season * ratios
    residuals = stabilize_counts(counts) - stabilize_counts(usual)
    # Medians fit many windows exactly, so the scale also comes from differences, which fit none.
    log_scale = _estimate_log_scale(counts, exposure, is_exposed, cycle_windows)
    scale = np.maximum(
        compute_robust_scale(residuals, usual), np.minimum(log_scale, 0.3) * np.sqrt(usual)
    )
    is_outlier = np.abs(residuals) > _MAX_Z_SCORE * scale
    if not is_outlier.any():
        return observed
    # An outbreak's first and last days share their windows with ordinary days.
    is_adjacent = np.pad(is_outlier[:, 1:], ((0, 0), (0, 1))) | np.pad(
        is_outlier[:, :-1], ((0, 0), (1, 0))
    )
    is_outlier |= is_adjacent & (np.abs(residuals) > _MAX_Z_SCORE / 2 * scale)
    # Bursts that are frequent and hold much of the log are its usual behaviour.
    episode_counts = np.count_nonzero(np.diff(is_outlier.astype(int), prepend=0) > 0, axis=1)
    is_bursty = (episode_counts >= _MIN_BURSTS) & (
        2 * (counts * is_outlier).sum(axis=1) > counts.sum(axis=1)
    )
    is_outlier[is_bursty] = False
    return np.where(
        is_outlier[:, windows], expected * divide_or_zero(usual, exposure)[:, windows], observed
    )


def _estimate_log_scale(
    counts: Array, exposure: Array, is_exposed: Array, cycle_windows: int
) -> Array:
    """Return the noise of log observed over expected, from changes that cancel level and season."""
    log_ratios, variance_factor = np.log((counts + 1) / (exposure + 1)), 2
    if len(is_exposed) >= 2 * cycle_windows:
        log_ratios = log_ratios[:, cycle_windows:] - log_ratios[:, :-cycle_windows]
        is_exposed, variance_factor = is_exposed[cycle_windows:] & is_exposed[:-cycle_windows], 4
    changes = np.abs(np.diff(log_ratios[:, is_exposed]))
    if not changes.size:
        return np.zeros((len(counts), 1))
    return np.asarray(
        _MAD_TO_STD * np.median(changes, axis=1, keepdims=True) / variance_factor**0.5
    )


def _compute_median_season(counts: Array, usual: Array, cycle_windows: int) -> Array:
    """Return the median of observed over `usual` in the same window of all cycles."""
    series_count, window_count = counts.shape
    # A cycle of ones makes their number odd, and settles a tie in favour of no season.
    cycle_count = -(-window_count // cycle_windows) | 1
    table = np.ones((series_count, cycle_count * cycle_windows))
    table[:, :window_count] = (counts + 1) / (usual + 1)
    medians = np.median(table.reshape(series_count, cycle_count, -1), axis=1)
    return np.tile(medians, cycle_count)[:, :window_count]


def _compute_running_ratio(counts: Array, exposure: Array, is_exposed: Array, width: int) -> Array:
    """Return the running median of observed over expected, or the mean where counts are small."""
    counts, exposure = counts[:, is_exposed], exposure[:, is_exposed]
    overall = divide_or_zero(counts.sum(axis=1), exposure.sum(axis=1))[:, None]
    ratios = np.where(exposure > 0, divide_or_zero(counts, exposure), overall)
    count, half_width = ratios.shape[1], min(max(width // 4, 3), 12)
    # The window shrinks towards either end to stay centred, so that it follows a trend there.
    offsets, positions = np.arange(-half_width, half_width + 1), np.arange(count)[:, None]
    is_inside = np.abs(offsets) <= np.minimum(positions, count - 1 - positions)
    windows = np.where(
        is_inside, ratios[:, (positions + offsets).clip(0, count - 1)], np.copysign(np.inf, offsets)
    )
    medians = np.sort(windows, axis=2)[..., half_width]
    # Near an end, a departure that has returned by the last window is an outbreak all the same.
    inner = medians[
        :,
        positions[:, 0].clip(min(half_width, count // 2), max(count - 1 - half_width, count // 2)),
    ]
    nearest_end = np.where(2 * positions[:, 0] < count, ratios[:, :1], ratios[:, -1:])
    medians = medians.clip(np.minimum(inner, nearest_end), np.maximum(inner, nearest_end))
    index = (np.cumsum(is_exposed) - 1).clip(1, count - 2)
    is_sparse = counts.mean(axis=1, keepdims=True) < _MIN_MEAN_FOR_SCALE
    return np.where(is_sparse, np.maximum(medians[:, index], overall), medians[:, index])
