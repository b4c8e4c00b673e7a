"""The baseline's covariance in a form that does not show which events belong to one cluster.

An exact covariance shows that in any rotation: in the covariance of two events' increments, and
in each increment's covariance with the coefficients, which is its cluster's dfbeta.

Each baseline value is split into its regression on the anchors (the coefficients and the last
value) and a residual. The regression's loadings, and the residual variance of the window between
each pair of grid points (the variogram), are coded with a bounded error. Where the clusters are
so few that this would still identify them, both are coded only at coarser points.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft, sparse

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks
from polars_cyclic._lossy import (
    decode_paths,
    decode_symmetric,
    encode_paths,
    encode_symmetric,
    mark_coarse_indices,
    round_logarithm,
)
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.covariance_grid import MAX_BOUNDARIES, select_grid
from polars_cyclic._models.rate.grid_covariance import GridCovariance
from polars_cyclic._models.rate.leap_covariance import LeapCovariance
from polars_cyclic._time.resolved_cycle import ResolvedCycle

# Below this count, the variogram is coded between at most 32 blocks of at least 4 steps.
_MIN_CLUSTERS_FOR_FINE_CODING = 100
_MAX_BLOCKS = 32
_MIN_STRIDE = 4
# These four are part of the file format. The variogram's ratio to a Brownian bridge is coded to
# within 3%, or 3% of the floor. Short windows are finer, since a window that skips a leap day or
# a month's 31st is a difference of several.
_LOG_RATIO_STEP, _SHORT_LOG_RATIO_STEP = 0.06, 0.015
_MAX_SHORT_LAG = 16
_RATIO_FLOOR = 0.02
_LOG_VARIANCE_STEP = 0.04
_LOADING_TOLERANCE = 0.02


@dataclass(frozen=True, eq=False, kw_only=True)
class CompressedCovariance(GridCovariance):
    step_variances: Array
    """The rounded variance of each increment between grid points."""
    anchor_loadings: Array
    """A root of the anchors' covariance: a row for each independent unit error."""
    loading_step: float
    loading_codes: Array
    """The grid values' loadings on those errors, from `encode_paths`."""
    variogram_codes: Array
    """From `encode_symmetric`."""
    stride: int
    """The spacing of the grid points between which the variogram is coded."""
    lag_factors: Array
    """By lag, the factor that gives the interpolated part of the variogram its exact total."""
    leap_day: LeapCovariance | None
    bin_dispersion: float
    """`ReferenceBaseline.compute_bin_dispersion` of the exact covariance: it sets the bandwidth."""

    @staticmethod
    def from_factor(
        *,
        factor: Array,
        columns: Array,
        boundaries: Array,
        baseline: RateBaseline,
        cycle: ResolvedCycle | None,
        cluster_count: int,
        bin_dispersion: float,
    ) -> CompressedCovariance:
        """Compress F'F, the covariance of the coefficients and of the baseline's values `columns`.

        If they are too many, a subset is kept that includes `boundaries`.
        """
        coefficients, values = np.split(factor, [factor.shape[1] - len(columns)], axis=1)
        required = np.flatnonzero(np.isin(columns, boundaries))
        kept = select_grid(baseline.poisson_variance[columns], required, MAX_BOUNDARIES)
        columns, values, mean = columns[kept], values[:, kept], baseline.mean[columns[kept]]
        size = len(columns)
        step_variances = round_logarithm((np.diff(values) ** 2).sum(axis=0), _LOG_VARIANCE_STEP)
        positions = np.append(0, step_variances.cumsum())
        anchors = np.column_stack([coefficients, values[:, -1]])
        basis = _find_orthonormal_basis(anchors)
        anchor_loadings, loadings = basis.T @ anchors, basis.T @ values

        stride = 1
        if cluster_count < _MIN_CLUSTERS_FOR_FINE_CODING:
            stride = max(1 << (max(size - 2, 0) // _MAX_BLOCKS).bit_length(), _MIN_STRIDE)
        is_pooled = needs_pooling(baseline, cluster_count, coefficients.shape[1])
        step = _select_loading_step(coefficients, values, loadings, mean, positions)
        loading_mask = mark_coarse_indices(size, max(stride, _MIN_STRIDE) if is_pooled else 1)
        loading_codes = encode_paths(loadings, positions, step, loading_mask)
        decoded = decode_paths(loading_codes, anchor_loadings[:, -1], positions, step)

        variogram = _compute_variogram(values - basis @ decoded)
        bridge, is_coded = _compute_bridge_variogram(positions), _mark_coded_pairs(size, stride)
        ratios = np.where(bridge > 0, divide_or_zero(variogram, bridge), 1)
        log_ratios = np.arcsinh(ratios / _RATIO_FLOOR) - np.arcsinh(1 / _RATIO_FLOOR)
        codes = encode_symmetric(log_ratios, _build_ratio_steps(size), is_coded)
        lag_factors, leap_day = np.ones(size), None
        if stride == 1:
            leap_day = LeapCovariance.from_factor(values, baseline.gaps[columns[1:] - 1], cycle)
        else:
            lags = _compute_distances(np.arange(size))[~is_coded]
            exact, interpolated = (
                np.bincount(lags, table[~is_coded], size)
                for table in (variogram, _decode_variogram(codes, positions))
            )
            lag_factors = round_logarithm(divide_or_zero(exact, interpolated), _LOG_VARIANCE_STEP)
        return CompressedCovariance(
            columns=columns,
            step_variances=step_variances,
            anchor_loadings=anchor_loadings,
            loading_step=step,
            loading_codes=loading_codes,
            variogram_codes=codes,
            stride=stride,
            lag_factors=lag_factors,
            leap_day=leap_day,
            bin_dispersion=bin_dispersion,
        )

    @cached_property
    def matrix(self) -> Array:
        """The covariance of the coefficients and the grid values. It need not be semidefinite."""
        positions, size = np.append(0, self.step_variances.cumsum()), len(self.columns)
        factors = self.lag_factors[_compute_distances(np.arange(size))]
        factors[_mark_coded_pairs(size, self.stride)] = 1
        variogram = _decode_variogram(self.variogram_codes, positions) * factors
        ends = self.anchor_loadings[:, -1]
        paths = decode_paths(self.loading_codes, ends, positions, self.loading_step)
        loadings = np.column_stack([self.anchor_loadings[:, :-1], paths])
        matrix = loadings.T @ loadings
        matrix[-size:, -size:] += (variogram[:1] + variogram[:, :1] - variogram) / 2
        if self.leap_day is not None:
            self.leap_day.correct_matrix(matrix[-size:, -size:], positions)
        return np.asarray(matrix)

    def compute_rows(
        self, gradient: sparse.csr_array, poisson_variance: Array, *, for_smoothing: bool = False
    ) -> Array:
        gradient = self._project_onto_grid(gradient, poisson_variance)
        covariance = gradient @ (gradient @ self.matrix).T
        if for_smoothing:
            # Weighting by frequency confines the repair of negative eigenvalues to high ones.
            weights = (1 + np.arange(len(covariance)) / 4) ** -2
            root = _compute_root(fft.dctn(covariance, norm="ortho") * np.outer(weights, weights))
            return np.asarray(fft.idct(root / weights[:, None], axis=0, norm="ortho"))
        errors = np.sqrt(covariance.diagonal().clip(0))
        root = _compute_root(divide_or_zero(covariance, np.outer(errors, errors)))
        return np.asarray(root * divide_or_zero(errors, np.linalg.norm(root, axis=1))[:, None])

    def _compute_grid_variance(self, gradient: sparse.csr_array) -> Array:
        variance = np.zeros(gradient.shape[0])
        for chunk in iter_chunks(len(variance), (1 << 19) // len(self.matrix)):
            rows = gradient[chunk]
            variance[chunk] = (rows * (rows @ self.matrix)).sum(axis=1)
        return variance.clip(0)

    def _sum_step_variances(self) -> float:
        return float(self.step_variances.sum())


def needs_pooling(baseline: RateBaseline, cluster_count: int, coefficient_count: int) -> bool:
    """Return whether a covariance that is accurate at every grid point would identify clusters."""
    if cluster_count < _MIN_CLUSTERS_FOR_FINE_CODING:
        return True
    # Each coefficient's loading at a lone event gives about one bit of its cluster's identity.
    event_count = divide_or_zero(baseline.mean[-1] ** 2, baseline.poisson_variance[-1])
    has_lone_events = event_count < _MIN_STRIDE * min(len(baseline.gaps), MAX_BOUNDARIES)
    return bool(has_lone_events) and cluster_count < 25 << coefficient_count


def _select_loading_step(
    coefficients: Array, values: Array, loadings: Array, mean: Array, positions: Array
) -> float:
    """Bound the error 2 δ'u of every window's variance, for the error δ of its loadings u."""
    distances, basis = _compute_distances(positions), _find_orthonormal_basis(coefficients)
    is_random = distances > 1e-12 * positions[-1]
    if not is_random.any():
        return 1.0
    min_variance = _RATIO_FLOOR * distances + _compute_variogram(
        values - basis @ (basis.T @ values)
    )
    max_loading = _compute_distances(mean) * np.linalg.norm(coefficients)
    max_loading += np.sqrt(_compute_variogram(loadings))
    limits = np.maximum(divide_or_zero(min_variance, max_loading), np.sqrt(min_variance))
    return _LOADING_TOLERANCE * float(limits[is_random].min())


def _mark_coded_pairs(size: int, stride: int) -> Array:
    """Mark the windows between coarse points, of one step, and from the first point."""
    is_coarse = mark_coarse_indices(size, stride)
    mask = np.outer(is_coarse, is_coarse) | (_compute_distances(np.arange(size)) == 1)
    mask[0] = mask[:, 0] = True
    return np.asarray(mask)


def _build_ratio_steps(size: int) -> Array:
    lags = _compute_distances(np.arange(size))
    # A window that wraps round the cycle is the complement of a long one.
    is_short = np.minimum(lags, size - 1 - lags) <= _MAX_SHORT_LAG
    return np.asarray(np.where(is_short, _SHORT_LOG_RATIO_STEP, _LOG_RATIO_STEP))


def _decode_variogram(codes: Array, positions: Array) -> Array:
    log_ratios = decode_symmetric(codes, len(positions), _build_ratio_steps(len(positions)))
    ratios = np.sinh(log_ratios + np.arcsinh(1 / _RATIO_FLOOR)).clip(0) * _RATIO_FLOOR
    return np.asarray(ratios * _compute_bridge_variogram(positions))


def _find_orthonormal_basis(columns: Array) -> Array:
    normalized = divide_or_zero(columns, np.linalg.norm(columns, axis=0))
    vectors, singular_values, _ = np.linalg.svd(normalized, full_matrices=False)
    return np.asarray(vectors[:, singular_values > 1e-7])


def _compute_root(covariance: Array) -> Array:
    """Return R such that RR' is the nearest semidefinite matrix."""
    values, vectors = np.linalg.eigh(covariance)
    return np.asarray(vectors * np.sqrt(values.clip(0)))


def _compute_distances(positions: Array) -> Array:
    return np.asarray(np.abs(positions[:, None] - positions))


def _compute_variogram(factor: Array) -> Array:
    """Return the variance of the difference of each pair of columns."""
    covariance = factor.T @ factor
    variances = covariance.diagonal()
    return np.asarray((variances[:, None] + variances - 2 * covariance).clip(0))


def _compute_bridge_variogram(positions: Array) -> Array:
    distances = _compute_distances(positions)
    return np.asarray(distances * (1 - divide_or_zero(distances, positions[-1])))
