"""The leverage-corrected sandwich, and Bell and McCaffrey's degrees of freedom for it.

A cluster's score is multiplied by (1 - H)^(-a). For a cluster of at most average size a is 1/2
(CR2), which is unbiased under the model. It rises to 1 (CR3) for a large cluster, whose variance
frailty would inflate the most.

All work is in whitened coordinates, where a cluster's share of the information is its hat matrix
H. H is one rank-one term per event type, from the cluster's mean of the columns, plus the cluster's
share of each column's variation within clusters. Leading axes are batch axes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero
from polars_cyclic._inference.cluster_scores import ClusterScores, ClusterSummary, stack_scores
from polars_cyclic._inference.matrices import (
    Whitening,
    compute_matrix_maximum,
    compute_smooth_step,
    map_eigenvalues,
)
from polars_cyclic._inference.uncertainty import LeverageMoments

_UNIDENTIFIED_LEVERAGE = (0.6, 0.85)
"""Between these leverages, the model's variance gradually replaces that of the residuals."""
_MAX_LEVERAGE = 0.9
_TIE_BREAK = 0.02
_NULL_SHARE = 1e-9
# (z / t(1))²: with two clusters, no 95% interval is narrower than the model's.
_TWO_CLUSTER_MODEL_SHARE = 0.0238


@dataclass(frozen=True, kw_only=True, eq=False)
class CorrectedSandwich:
    whitened: Array
    max_df: Array
    coefficient_inverse_df: Array
    basis: Array
    moments: Array

    def get_leverage_moments(self, index: int | tuple[()] = ()) -> LeverageMoments:
        """Return the moments of one problem of the batch."""
        return LeverageMoments(
            max_df=float(self.max_df[index]), basis=self.basis[index], moments=self.moments[index]
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class _HatMatrices:
    """The hat matrices of the influential clusters. The last axis of arrays is clusters."""

    tables: tuple[ClusterScores, ...]
    factors: list[Array]
    whitening: Array
    factor_sum: Array
    axes: Array
    """One unit column for each parameter: the direction of its variation within clusters."""
    within: Array
    """Each cluster's information along each of `axes`."""

    @cached_property
    def terms(self) -> list[tuple[ClusterScores, Array | slice, Array, Array, Array]]:
        return list(self._iter_terms())

    def _iter_terms(self) -> Iterator[tuple[ClusterScores, Array | slice, Array, Array, Array]]:
        """Yield each type's table for the clusters that have the type, their indices, their
        factor x, |x|², and their whole leverage in direction x."""
        for table, factor in zip(self.tables, self.factors, strict=True):
            clusters = _select_nonzero_clusters(factor)
            factor = self.whitening[..., table.parameter_indices] @ factor[..., clusters]
            norm = (factor**2).sum(axis=-2)
            other_terms = ((self.axes.mT @ factor) ** 2 * self.within[..., clusters]).sum(axis=-2)
            if len(self.tables) > 1:  # shared coefficients make the types' factors overlap
                overlap = (factor * self.factor_sum[..., clusters]).sum(axis=-2) - norm
                other_terms += overlap**2 / (len(self.tables) - 1)
            leverage = norm + divide_or_zero(other_terms, norm)
            yield replace(table, sums=table.sums[..., clusters]), clusters, factor, norm, leverage


def _select_nonzero_clusters(factor: Array) -> Array | slice:
    """Index the clusters with a nonzero factor, if they are a minority, as in one stratum."""
    is_nonzero = factor.any(axis=tuple(range(factor.ndim - 1)))
    return np.flatnonzero(is_nonzero) if 2 * is_nonzero.sum() < len(is_nonzero) else slice(None)


def correct_sandwich(
    summary: ClusterSummary,
    whitening: Whitening,
    report: Array,
    *,
    scale: float = 1.0,
    dispersion: float = 1.0,
) -> CorrectedSandwich:
    """Return the corrected covariance, in whitened coordinates.

    `report` has one row for each reported coefficient. The model-based covariance is `scale` times
    the identity. Where a single cluster determines an estimate, its variance is the model's, times
    the larger of `dispersion` and the overdispersion of the other clusters.
    """
    hats, size = _build_hat_matrices(summary, whitening), report.shape[-1]
    scores = whitening.matrix @ stack_scores(summary.influential, size)
    corrected, axis_leverage = scores.copy(), (hats.axes.mT @ hats.axes) ** 2 @ hats.within
    leverage_matrix, type_offsets = np.zeros(summary.meat.shape), np.zeros(size)
    contrasts = report @ whitening.matrix.mT
    contrasts = divide_or_zero(contrasts, np.linalg.norm(contrasts, axis=-1, keepdims=True))
    mean_sizes = summary.moments[..., 1] / np.asarray(summary.cluster_count)[..., None]
    moments, unidentified = summary.moments.sum(axis=-2), np.zeros((2, *scores.shape[:-2]))
    for index, (table, clusters, factor, norm, leverage) in enumerate(hats.terms):
        inverse_size = divide_or_zero(mean_sizes[..., index, None], table.information).clip(0, 1)
        gain = divide_or_zero(_compute_inflation(norm, leverage) ** (2 - inverse_size) - 1, norm)
        gain *= (factor * corrected[..., clusters]).sum(axis=-2)
        corrected[..., clusters] += factor * gain[..., None, :]
        axis_leverage[..., clusters] += (hats.axes.mT @ factor) ** 2
        # Equal leverages are common. This separates the groups of clusters that have them.
        is_used = report[:, table.parameter_indices].any(axis=1)
        direction = (is_used * np.sqrt(is_used.cumsum()) @ contrasts)[..., None, :]
        coordinate = divide_or_zero((direction @ factor)[..., 0, :], np.sqrt(norm))
        tie_break = 1 + _TIE_BREAK * np.tanh(coordinate / 4)
        type_offsets[table.parameter_indices] = 1e-4 * index / len(hats.tables)
        leverage_matrix += (factor * (leverage * tie_break)[..., None, :]) @ factor.mT
        share = compute_smooth_step(leverage, _UNIDENTIFIED_LEVERAGE)
        unidentified += [share.sum(axis=-1), np.vecdot(share, table.information)]
        moments[..., 0] += np.vecdot(_compute_df_weights(leverage) - 1, table.residuals**2)
        moments[..., 1] -= np.vecdot(share, table.information)
        moments[..., 2] -= np.vecdot(share, table.information**2)
    gains = _compute_inflation(hats.within, axis_leverage) - 1
    corrected = corrected + hats.axes @ (gains * (hats.axes.mT @ corrected))
    leverage_matrix += (
        hats.axes * np.vecdot(hats.within, axis_leverage)[..., None, :]
    ) @ hats.axes.mT
    covariance = whitening.whiten_meat(summary.meat) + corrected @ corrected.mT - scores @ scores.mT
    max_df = np.asarray(summary.cluster_count, float) - 1
    model_share = scale * _TWO_CLUSTER_MODEL_SHARE * ((3 - max_df) / 2).clip(0)
    covariance += model_share[..., None, None] * np.eye(size)

    # The offsets keep event types with equal leverages apart.
    leverages, basis = np.linalg.eigh(leverage_matrix + np.diag(type_offsets))
    shares = compute_smooth_step(leverages, _UNIDENTIFIED_LEVERAGE)
    if shares.any():
        is_estimable = moments[..., 2] > 1e-6 * summary.moments[..., 2].sum(axis=-1)
        excess = moments[..., 0] / scale - moments[..., 1]
        frailty = divide_or_zero(excess, moments[..., 2] * is_estimable)
        floor = scale * np.maximum(1 + frailty * divide_or_zero(*unidentified[::-1]), dispersion)
        projection = (basis * shares[..., None, :]) @ basis.mT
        covariance = compute_matrix_maximum(covariance, projection * floor[..., None, None])
        covariance = scale * _raise_to_model_variance(covariance / scale, contrasts, projection)

    coefficient_moments, _ = _compute_variance_shares(hats, axis_leverage, contrasts, cross=False)
    basis_moments, cross_moments = _compute_variance_shares(
        hats, axis_leverage, basis.mT, cross=True
    )
    return CorrectedSandwich(
        whitened=covariance,
        max_df=max_df,
        coefficient_inverse_df=np.vecdot(coefficient_moments, coefficient_moments),
        basis=basis.mT @ whitening.matrix,
        moments=basis_moments @ basis_moments.mT + 2 * cross_moments * (1 - np.eye(size)),
    )


def _build_hat_matrices(summary: ClusterSummary, whitening: Whitening) -> _HatMatrices:
    tables = summary.influential
    factors = [table.compute_between_factor() for table in tables]
    factor_sum, within = np.zeros((2, *summary.within_squares.shape, tables[0].sums.shape[-1]))
    for table, factor in zip(tables, factors, strict=True):
        factor_sum[..., table.parameter_indices, :] += factor
        within[..., table.parameter_indices, :] += table.compute_within_squares(factor)
    axes = _find_within_axes(summary, whitening)
    norms = (axes**2).sum(axis=-2)
    return _HatMatrices(
        tables=tables,
        factors=factors,
        whitening=whitening.matrix,
        factor_sum=whitening.matrix @ factor_sum,
        axes=divide_or_zero(axes, np.sqrt(norms)[..., None, :]),
        within=within * divide_or_zero(norms, summary.within_squares)[..., None],
    )


def _find_within_axes(summary: ClusterSummary, whitening: Whitening) -> Array:
    """Return the root of the information within clusters whose columns best match the model's."""
    within = np.eye(summary.meat.shape[-1]) - whitening.whiten_meat(summary.between_information)
    root = map_eigenvalues(
        within, lambda values: np.sqrt(np.where(values > _NULL_SHARE, values, 0))
    )
    columns = whitening.information @ whitening.matrix.mT
    for table in summary.influential:
        if table.unmixing is not None:
            indices = table.parameter_indices
            columns[..., indices, :] = table.unmixing @ columns[..., indices, :]
    rows = columns @ root
    scale = np.maximum(np.vecdot(rows, rows), _NULL_SHARE * np.vecdot(columns, columns))
    # The orthogonal Procrustes rotation, which does not depend on the columns' centres or scales.
    left, _, right = np.linalg.svd(rows / np.sqrt(scale)[..., None])
    return np.asarray(root @ (left @ right).mT)


def _compute_inflation(term: Array, leverage: Array) -> Array:
    """Return one term's part of (1 - leverage)^(-1/2), where the terms sum to `leverage`."""
    exponent = divide_or_zero(term, leverage) / -2
    return np.asarray((1 - np.minimum(leverage, _MAX_LEVERAGE)) ** exponent)


def _compute_df_weights(leverage: Array) -> Array:
    """Return 1 / (1 - leverage), falling to 0 where the model's variance is used."""
    identified = 1 - compute_smooth_step(leverage, _UNIDENTIFIED_LEVERAGE)
    return np.asarray(identified / (1 - np.minimum(leverage, _MAX_LEVERAGE)))


def _raise_to_model_variance(covariance: Array, contrasts: Array, projection: Array) -> Array:
    """Raise each coefficient that mainly single clusters determine to the model's variance."""
    share = compute_smooth_step(np.vecdot(contrasts @ projection, contrasts), (0.4, 0.5))
    deficit = share * (1 - np.vecdot(contrasts @ covariance, contrasts)).clip(0)
    return np.asarray(covariance + (contrasts.mT * deficit[..., None, :]) @ contrasts)


def _compute_variance_shares(
    hats: _HatMatrices, axis_leverage: Array, contrasts: Array, *, cross: bool
) -> tuple[Array, Array]:
    """Return each cluster's share of each unit contrast's variance, scaled so that the squares
    of a contrast's shares sum to its 1 / df.

    With `cross`, also the weighted sum over clusters of (c'H d)² for each pair of contrasts.
    """
    squares = (contrasts @ hats.axes) ** 2
    shares, weighted = squares @ hats.within, squares @ (hats.within * axis_leverage)
    cross_moments = np.zeros(contrasts.shape if cross else 0)
    for _, clusters, factor, _, leverage in hats.terms:
        term = (contrasts @ factor) ** 2
        shares[..., clusters] += term
        weighted[..., clusters] += term * leverage[..., None, :]
        if cross:
            cross_moments += (term * _compute_df_weights(leverage)[..., None, :]) @ term.mT
    leverage = divide_or_zero(weighted, shares)
    inflated = shares * _compute_df_weights(leverage)
    # Residuals of different clusters are correlated through the fit, which adds a second term.
    first_order = np.vecdot(inflated, shares)
    between_clusters = first_order * np.vecdot(inflated, leverage)
    between_clusters -= ((inflated * leverage) ** 2).sum(axis=-1)
    inverse_df = np.vecdot(inflated * (1 - leverage).clip(0), shares) + between_clusters.clip(0)
    scale = divide_or_zero(np.minimum(inverse_df, first_order), first_order)
    return np.sqrt(inflated * shares * scale[..., None]), cross_moments
