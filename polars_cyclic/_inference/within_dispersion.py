"""The dispersion of each cluster's own counts over time, which is not a common shock.

Adjacent windows of half a cycle are compared within each cluster, so its level cancels.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index

WINDOW_PAIR_COUNT = 8


def select_window_pairs(cell_count: int, cycle_length: float | None) -> Array:
    """Return (pairs, 3) cell edges: each pair's start, middle and stop. Pairs do not overlap."""
    width = min(cycle_length or math.inf, cell_count / WINDOW_PAIR_COUNT) / 2
    width = max(int(width), 1)
    pair_count = min(WINDOW_PAIR_COUNT, cell_count // (2 * width))
    starts = np.linspace(0, cell_count - 2 * width, pair_count).astype(np.intp)
    return np.asarray(starts[:, None] + width * np.arange(3))


def assign_windows(pairs: Array, cells: Array) -> Array:
    """Return the window of each of `cells`: `2 * pair + side`, or `2 * len(pairs)` for none."""
    windows = np.full(pairs.max(initial=0) + 1, 2 * len(pairs))
    for index, (start, middle, stop) in enumerate(pairs):
        windows[start:middle], windows[middle:stop] = 2 * index, 2 * index + 1
    return windows.take(cells, mode="clip")


@dataclass(frozen=True, kw_only=True, eq=False)
class WindowSums:
    """Sums over clusters, for each pair of windows. Blocks of whole clusters add with `+`."""

    sums: Array
    """With d the contrast and v its variance: Σd, Σd², Σv, Σdv, Σv², and the cluster count."""
    weight_moments: Array
    """Σw and Σw² over the events, for case weights w."""

    @classmethod
    def from_events(
        cls,
        pairs: Array,
        *,
        event_cell: Array,
        event_cluster: Array,
        event_counts: Array,
        event_weights: Array,
        expected: Array,
    ) -> Self:
        """Build from events and `expected` counts, of shape (2 * pairs, clusters)."""
        cluster_count, counts = expected.shape[1], event_counts * event_weights
        index = assign_windows(pairs, event_cell) * cluster_count + event_cluster
        observed = sum_by_index(index, counts, expected.size + cluster_count)[: expected.size]
        moments = np.array([counts.sum(), counts @ event_weights])
        return cls.from_clusters(observed.reshape(expected.shape) - expected, expected, moments)

    @classmethod
    def from_clusters(cls, residuals: Array, information: Array, weight_moments: Array) -> Self:
        """Build from arrays of shape (2 * pairs, clusters), ordered as `assign_windows`."""
        contrast, variance = _contrast_windows(
            (residuals[0::2], residuals[1::2]), (information[0::2], information[1::2])
        )
        products = [(contrast, contrast), (contrast, variance), (variance, variance)]
        squares, cross, variance_squares = (np.vecdot(*pair) for pair in products)
        totals = [contrast.sum(axis=1), squares, variance.sum(axis=1), cross, variance_squares]
        counts = np.count_nonzero(variance > 1e-9 * variance.max(initial=0), axis=1)
        return cls(sums=np.array([*totals, counts]), weight_moments=weight_moments)

    def __add__(self, other: WindowSums) -> WindowSums:
        return WindowSums(
            sums=self.sums + other.sums, weight_moments=self.weight_moments + other.weight_moments
        )

    def estimate_dispersion(self, cluster_count: int) -> float:
        """Return the contrasts' variance about their common part, over the model's."""
        weights, weight_squares = self.weight_moments
        minimum = float(weight_squares / weights) if cluster_count > 1 and weights else 1.0
        total, squares, variance, cross, variance_squares, _ = self.sums
        slope = divide_or_zero(total, variance)
        residual_squares = squares - 2 * slope * cross + slope**2 * variance_squares
        expected = variance - divide_or_zero(variance_squares, variance)
        df = divide_or_zero(expected.sum() ** 2, np.array(variance_squares.sum()))
        if df < 1:
            return minimum
        # Too large a value would hide shocks, so one standard error is taken off.
        dispersion = residual_squares.sum() / expected.sum() / (1 + math.sqrt(2 / df))
        return max(float(dispersion), minimum)

    def estimate_overlap(self, cluster_count: int) -> float:
        """Return 0 if all clusters are at risk together, and 1 if they follow one another."""
        *_, variance, _, _, counts = self.sums
        if cluster_count < 2 or not variance.any():
            return float(cluster_count > 1)
        concentration = np.average(divide_or_zero(1.0, counts), weights=variance)
        return float((concentration * cluster_count - 1) / (cluster_count - 1))


def estimate_series_dispersion(residuals: Array, information: Array, fitted_count: int) -> float:
    """Return the dispersion of one series between adjacent cells, and at least 1."""
    residuals, information = residuals[information > 0], information[information > 0]
    df = len(residuals) - fitted_count
    if df < 2:
        return 1.0
    contrast, variance = _contrast_windows(
        (residuals[:-1], residuals[1:]), (information[:-1], information[1:])
    )
    dispersion = contrast @ contrast / variance.sum() * len(residuals) / df
    return max(float(dispersion) / (1 + math.sqrt(2 / df)), 1.0)


def _contrast_windows(
    residuals: tuple[Array, Array], information: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Return the contrast of two windows in which a common level cancels, and its variance."""
    share = divide_or_zero(information[1], information[0] + information[1])
    return share * residuals[0] - (1 - share) * residuals[1], share * information[0]
