"""What `variance="auto"` adds to the baseline's plain sandwich: leverage, and common shocks.

Both are errors in the coefficients and in the log level of phase bins, so a baseline value's
share of them follows from the value itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks
from polars_cyclic._inference.common_shocks import ShockCovariance
from polars_cyclic._inference.matrices import clip_negative_eigenvalues, factor_covariance
from polars_cyclic._inference.uncertainty import CovarianceUncertainty
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.grid_covariance import find_used_values
from polars_cyclic._models.rate.model import RateModel
from polars_cyclic._models.rate.residual_series import (
    RateSeries,
    compute_bin_increments,
    estimate_bin_shocks,
    tabulate_rate_series,
)

_UNCERTAINTY_BINS = 12
_MAX_DENSE_CELLS = 1 << 20


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineUncertainty:
    """Gives the degrees of freedom of any function of one event type's baseline."""

    uncertainty: CovarianceUncertainty
    """Of the type's coefficients, and then of the log level of each bin."""
    mean_edges: Array
    column_means: Array
    """The covariates at which the level and the coefficients are uncorrelated."""
    shock_autocovariance: Array | None = None
    """The shocks' covariance of the log rates of two phases, at equal lags around the cycle."""

    def build_contrasts(self, gradient: sparse.csr_array, mean: Array) -> Array:
        """Convert gradients in the coefficients and in the baseline's values `mean`."""
        size = len(self.column_means)
        used = find_used_values(gradient, size)
        bins = gradient[:, size + used] @ compute_bin_increments(self.mean_edges, mean[used]).T
        coefficients = gradient[:, :size].toarray() - np.outer(bins.sum(axis=1), self.column_means)
        return np.hstack([coefficients, bins])

    def compute_df(self, gradient: sparse.csr_array, mean: Array, variances: Array) -> Array:
        if self.uncertainty.is_constant:
            return np.asarray(self.uncertainty.max_df)
        return self.uncertainty.compute_df(self.build_contrasts(gradient, mean), variances)


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineCorrection:
    """Rows whose Gram matrix is the added covariance, for some of the event types."""

    coefficient_rows: Array
    """(rows, all coefficients)."""
    bin_rows: dict[int, Array]
    """By event type, (rows, bins)."""
    mean_edges: dict[int, Array]

    def evaluate(self, event_type_index: int, means: Array) -> Array:
        """Return (rows, values): the error of the baseline values `means`, at fixed β."""
        edges, rows = self.mean_edges[event_type_index], self.bin_rows[event_type_index]
        bins = (edges.searchsorted(means, "right") - 1).clip(0, len(edges) - 2)
        totals = rows * np.diff(edges)
        before = totals.cumsum(axis=1) - totals
        return np.asarray(before[:, bins] + rows[:, bins] * (means - edges[bins]))

    def compute_variance(
        self, event_type_index: int, means: Array, parameter_indices: Array, slope: Array
    ) -> Array:
        """Return the added variance of each baseline value, whose derivative in β is -`slope`."""
        edges, rows = self.mean_edges[event_type_index], self.bin_rows[event_type_index]
        bins = (edges.searchsorted(means, "right") - 1).clip(0, len(edges) - 2)
        # In a bin the error is before + within × offset - b'slope: expand its square.
        before, offset = self.evaluate(event_type_index, edges[:-1]), means - edges[bins]
        b = self.coefficient_rows[:, parameter_indices]
        variance = (before**2).sum(axis=0)[bins] + offset * (
            2 * (before * rows).sum(axis=0)[bins] + offset * (rows**2).sum(axis=0)[bins]
        )
        with_before, with_rows, gram = b.T @ before, b.T @ rows, b.T @ b
        for chunk in iter_chunks(len(means), _MAX_DENSE_CELLS // max(len(slope), 1)):
            products = with_before[:, bins[chunk]] + with_rows[:, bins[chunk]] * offset[chunk]
            variance[chunk] += (slope[:, chunk] * (gram @ slope[:, chunk] - 2 * products)).sum(0)
        return np.asarray(variance)


@dataclass(frozen=True, eq=False, kw_only=True)
class AutomaticVariance:
    """The inputs of the corrections. Their size does not depend on the events or the subjects."""

    model: RateModel
    series: Sequence[RateSeries | None]
    totals: Array
    """Each event type's whole baseline."""
    column_means: Sequence[Array]
    shock_cache: dict[tuple[int, ...], ShockCovariance | None] = field(default_factory=dict)

    @classmethod
    def from_estimator(cls, estimator: BaselineEstimator) -> Self | None:
        """Return None under an explicit `variance`."""
        if not estimator.model.is_auto_variance:
            return None
        totals = np.array([baseline.mean[-1] for baseline in estimator.baselines])
        return cls(
            model=estimator.model,
            series=tabulate_rate_series(estimator),
            totals=totals,
            column_means=[
                divide_or_zero(terms.slope[:, -1], total)
                for terms, total in zip(estimator.grid_terms, totals, strict=True)
            ],
        )

    def estimate_shocks(self, event_type_indices: tuple[int, ...]) -> ShockCovariance | None:
        """Return the shocks' covariance of all coefficients, and then of these types' bins."""
        cache = self.shock_cache
        if event_type_indices not in cache:
            series = {i: own for i in event_type_indices if (own := self.series[i])}
            indices = [self.model.get_parameter_indices(index) for index in series]
            cache[event_type_indices] = (
                estimate_bin_shocks([*series.values()], indices, self.model.inverse_information)
                if series
                else None
            )
        return cache[event_type_indices]

    def get_mean_edges(self, event_type_index: int) -> Array:
        series = self.series[event_type_index]
        return series.mean_edges if series else np.array([0, self.totals[event_type_index]])

    def build_correction(self, event_type_indices: tuple[int, ...]) -> BaselineCorrection:
        size, leverage_rows = len(self.model.beta), self._build_leverage_rows()
        shocks = self.estimate_shocks(event_type_indices)
        shock_rows = factor_covariance(shocks.covariance) if shocks else np.zeros((0, size))
        bin_rows, offset = {}, size
        for index in event_type_indices:
            bin_count = len(self.get_mean_edges(index)) - 1
            rows = np.zeros((len(leverage_rows) + len(shock_rows), bin_count))
            rows[: len(leverage_rows)] = leverage_rows[:, [size + index]]
            if shocks and self.series[index]:
                rows[len(leverage_rows) :] = shock_rows[:, offset : offset + bin_count]
                offset += bin_count
            bin_rows[index] = rows
        return BaselineCorrection(
            coefficient_rows=np.vstack([leverage_rows[:, :size], shock_rows[:, :size]]),
            bin_rows=bin_rows,
            mean_edges={index: self.get_mean_edges(index) for index in event_type_indices},
        )

    def build_uncertainty(self, event_type_index: int) -> BaselineUncertainty:
        indices, size = self.model.get_parameter_indices(event_type_index), len(self.model.beta)
        shocks, edges = (
            self.estimate_shocks((event_type_index,)),
            self.get_mean_edges(event_type_index),
        )
        step = -(-(len(edges) - 1) // (_UNCERTAINTY_BINS if shocks else 1))
        coarse_edges = np.append(edges[:-1:step], edges[-1])
        uncertainty, autocovariance = CovarianceUncertainty(), None
        if (clusters := self.model.clusters) is not None:
            levels = np.full(len(coarse_edges) - 1, size + event_type_index)
            selection = np.eye(len(clusters.covariance))[np.append(indices, levels)]
            uncertainty = clusters.uncertainty.transform(selection)
        if shocks:
            overlap = np.diff(compute_bin_increments(edges, coarse_edges), axis=1).T
            selection = np.zeros((len(indices) + len(overlap), len(shocks.covariance)))
            selection[np.arange(len(indices)), indices] = 1
            selection[len(indices) :, size:] = divide_or_zero(
                overlap, np.diff(coarse_edges)[:, None]
            )
            uncertainty = replace(uncertainty, shocks=shocks.transform(selection))
            autocovariance = _average_by_lag(shocks.covariance[size:, size:], np.diff(edges))
        return BaselineUncertainty(
            uncertainty=uncertainty,
            mean_edges=coarse_edges,
            column_means=self.column_means[event_type_index],
            shock_autocovariance=autocovariance,
        )

    def _build_leverage_rows(self) -> Array:
        """Return rows for what the corrected sandwich has beyond the scaled plain one."""
        if (clusters := self.model.clusters) is None:
            return np.zeros((0, len(self.model.beta) + len(self.totals)))
        difference = clusters.covariance - clusters.within_inflation * clusters.uncorrected
        root = factor_covariance(clusters.covariance)
        inverse_root = np.linalg.pinv(root)
        excess = clip_negative_eigenvalues(inverse_root.T @ difference @ inverse_root)
        return np.asarray(factor_covariance(excess) @ root)


def _average_by_lag(covariance: Array, weights: Array) -> Array:
    """Return the weighted mean of each wrapped diagonal."""
    lags = np.subtract.outer(*[np.arange(len(weights))] * 2).ravel() % len(weights)
    products = np.outer(weights, weights).ravel()
    return divide_or_zero(
        np.bincount(lags, covariance.ravel() * products), np.bincount(lags, products)
    )
