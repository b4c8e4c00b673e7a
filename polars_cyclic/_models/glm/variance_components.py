"""Variance components of the residuals: by row, by cluster and by time bin."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._data.glm_rows import ClusterEncoding
from polars_cyclic._inference.overdispersion import CycleOverdispersion
from polars_cyclic._inference.tables import compute_critical_value
from polars_cyclic._models.glm.family import Family
from polars_cyclic._models.glm.likelihood import DesignBlock

PHASE_BIN_COUNT = 16


class ResidualSums(NamedTuple):
    """Sums of residuals r and of slopes s, the derivatives of the means on the link scale."""

    pearson: float
    """Σ r² / s."""
    deviance: float
    slope: float
    slope_squares: float
    diagonal_squares: Array
    """Σ r² and Σ s², as they enter the squares of clusters' totals."""
    cluster_sums: Array
    """Rows of r and s by cluster; or if blocks hold whole clusters, the sums of their squares."""
    time_bin_sums: Array
    """Rows of r and s, by cycle and phase bin."""


def sum_residuals(
    block: DesignBlock, family: Family, theta: Array, encoding: ClusterEncoding
) -> ResidualSums:
    unique_rows = block.rows
    sums, diagonal_squares, weighted = np.zeros(4), np.zeros(2), []
    for chunk, x in block.iter_chunks():
        eta, total_weight = theta @ x + chunk.offset, chunk.total_weight
        residual, slope = (
            chunk.y - chunk.trials * family.compute_mean(eta),
            chunk.trials * family.compute_mean_derivative(eta),
        )
        deviance = family.compute_deviance(eta, chunk.y, chunk.trials)
        sums += (
            np.array([divide_or_zero(residual**2, slope), deviance, slope, slope**2]) @ total_weight
        )
        residuals_and_slopes = np.array([residual, slope])
        diagonal_squares += residuals_and_slopes**2 @ (total_weight * chunk.weight)
        weighted.append(residuals_and_slopes * total_weight)
    residuals_and_slopes, cluster_sums, time_bin_sums = (
        np.concatenate(weighted, axis=1),
        np.zeros(0),
        np.zeros(0),
    )
    if unique_rows.cluster is not None and not encoding.clusters_are_cycles:
        cluster_sums = sum_by_glm_cluster(unique_rows.cluster, residuals_and_slopes, encoding)
        if encoding.cluster_ids is None:
            cluster_sums = np.asarray(np.vecdot(cluster_sums, cluster_sums))
    if unique_rows.cycle is not None and encoding.cycle_term_index is not None:
        phase_bin = (
            (unique_rows.values[encoding.cycle_term_index] * PHASE_BIN_COUNT)
            .astype(np.intp)
            .clip(0, PHASE_BIN_COUNT - 1)
        )
        time_bin_sums = sum_by_index(
            unique_rows.cycle * PHASE_BIN_COUNT + phase_bin,
            residuals_and_slopes,
            len(encoding.cycle_starts) * PHASE_BIN_COUNT,
        )
    pearson, total_deviance, slopes, squares = sums
    return ResidualSums(
        pearson=pearson,
        deviance=total_deviance,
        slope=slopes,
        slope_squares=squares,
        diagonal_squares=diagonal_squares,
        cluster_sums=cluster_sums,
        time_bin_sums=time_bin_sums,
    )


def sum_by_glm_cluster(cluster: Array, values: Array, encoding: ClusterEncoding) -> Array:
    return sum_by_index(cluster, values, encoding.count_clusters(cluster))


@dataclass(frozen=True, eq=False, kw_only=True)
class VarianceComponents:
    """Variances on the link scale, beyond the family's own, that a forecast must allow for."""

    row: float = 0.0
    cluster: float = 0.0
    cluster_df: float = math.inf
    cycle_term_index: int | None = None
    """The index of the periodic term whose cycles `cycle_overdispersion` compares."""
    cycle_overdispersion: CycleOverdispersion | None = None

    @staticmethod
    def from_residual_sums(
        residual_sums: ResidualSums,
        encoding: ClusterEncoding,
        cluster_count: int,
        excess: float,
        response_scale: float,
        coefficient_count: int,
    ) -> VarianceComponents:
        """Split `excess`, the overdispersion of one row, by the method of moments.

        `coefficient_count` is the number of coefficients that may vary only between clusters.
        """
        cluster_variance, cycle_overdispersion, df = 0.0, None, math.inf
        if len(residual_sums.cluster_sums) and cluster_count > 1:
            totals = residual_sums.cluster_sums
            squares, slope_squares = (
                totals if encoding.cluster_ids is None else (totals**2).sum(axis=1)
            )
            df = max(cluster_count - coefficient_count, 1)
            if slope_squares > residual_sums.diagonal_squares[1] * (1 + 1e-9):
                moment_estimate = (
                    squares * cluster_count / df - residual_sums.diagonal_squares[0]
                ) / (slope_squares - residual_sums.diagonal_squares[1])
                cluster_variance = max(float(moment_estimate), 0.0) * response_scale**2
        row_variance = excess - cluster_variance
        if len(residual_sums.time_bin_sums):
            residual, slope = residual_sums.time_bin_sums.reshape(2, -1, PHASE_BIN_COUNT)
            cycle_overdispersion = CycleOverdispersion.from_counts(
                1.0, encoding.cycle_starts, residual + slope, slope, 0.0, free_shape=False
            )
            # A time bin's variance includes `row_fraction` of the row variance: count it once.
            _, observed_variance, poisson_variance, _ = cycle_overdispersion.scales[0]
            row_fraction = residual_sums.slope_squares / (slope**2).sum()
            corrected_row_variance = (
                (row_variance - max(observed_variance - poisson_variance, 0)) / (1 - row_fraction)
                if row_fraction < 0.9
                else row_variance
            )
            row_variance = min(max(corrected_row_variance, 0), row_variance)
            scales = cycle_overdispersion.scales.copy()
            scales[:, 2] *= (
                1 + max(row_variance, 0) * residual_sums.slope_squares / residual_sums.slope
            )
            cycle_overdispersion = replace(cycle_overdispersion, scales=scales)
        return VarianceComponents(
            row=float(row_variance),
            cluster=cluster_variance,
            cluster_df=df,
            cycle_term_index=encoding.cycle_term_index,
            cycle_overdispersion=cycle_overdispersion,
        )

    def compute_squared_half_width(self, slopes: Array, duration: Array, level: float) -> Array:
        """Return the components' contribution to the squared half-width of a predicted sum.

        The rows of `slopes` are Σ s, Σ s² and Σ (cluster's Σ s)² over the summed rows, and
        `duration` is their time span in cycles.
        """
        total, by_row, by_cluster = slopes
        squared_half_width = compute_critical_value(level) ** 2 * self.row * by_row
        squared_half_width += (
            compute_critical_value(level, self.cluster_df) ** 2 * self.cluster * by_cluster
        )
        if self.cycle_overdispersion is not None:
            squared_half_width += total**2 * self.cycle_overdispersion.compute_shock_variance(
                duration, level, None
            )
        return np.asarray(np.maximum(squared_half_width, 0))
