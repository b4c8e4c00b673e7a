"""A model's sums by cluster, and their reduction to what the sandwich needs.

Leading axes are batch axes: one for each of several small fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._inference.matrices import get_diagonal

MIN_LEVERAGE = 1e-3
"""Below this leverage a cluster is not corrected: that would move a standard error by 0.05%."""
_WITHIN_FLOOR = 1e-9


@dataclass(frozen=True, kw_only=True, eq=False)
class ClusterScores:
    """One event type's sums by cluster. With x the model's columns and w each row's information
    (its expected count), the rows of `sums` are the scores, Σwx, Σwx², Σw and the residual."""

    parameter_indices: Array
    sums: Array
    """(..., 3 * parameters + 2, clusters)."""
    unmixing: Array | None = None
    """If given, the squares are those of `unmixing @ x`. A model whose scaling mixes columns undoes
    that here, so that the result does not depend on the scaling."""

    @classmethod
    def from_rows(
        cls,
        *,
        cluster: Array,
        cluster_count: int,
        parameter_indices: Array,
        scores: Array,
        loadings: Array,
        information: Array,
        residuals: Array,
        squares: Array | None = None,
    ) -> Self:
        """Sum arrays whose last axis is rows. `squares` defaults to `loadings² / information`."""
        if squares is None:
            squares = loadings * divide_or_zero(loadings, information)
        parts = scores, loadings, squares, information[None], residuals[None]
        if len(cluster) != cluster_count or (cluster != np.arange(cluster_count)).any():
            parts = tuple(sum_by_index(cluster, part, cluster_count) for part in parts)  # type: ignore[assignment]
        return cls(parameter_indices=parameter_indices, sums=np.concatenate(parts))

    def _get_section(self, index: int) -> Array:
        size = len(self.parameter_indices)
        return self.sums[..., index * size : (index + 1) * size, :]

    @property
    def scores(self) -> Array:
        return self._get_section(0)

    @property
    def squares(self) -> Array:
        return self._get_section(2)

    @property
    def information(self) -> Array:
        return self.sums[..., -2, :]

    @property
    def residuals(self) -> Array:
        return self.sums[..., -1, :]

    def compute_between_factor(self) -> Array:
        """Return b such that b b' is each cluster's information about its own mean of x."""
        return divide_or_zero(self._get_section(1), np.sqrt(self.information.clip(0))[..., None, :])

    def compute_within_squares(self, between_factor: Array) -> Array:
        """Return each cluster's sum of squares of x about its own mean, kept above 0."""
        if self.unmixing is not None:
            between_factor = self.unmixing @ between_factor
        within = (self.squares - between_factor**2).clip(0)
        return np.asarray(within + _WITHIN_FLOOR * self.information[..., None, :])

    def compute_square_shares(self, information: Array) -> Array:
        """Return each cluster's share of the diagonal of `information`, that of all parameters."""
        information = information[..., self.parameter_indices[:, None], self.parameter_indices]
        if self.unmixing is not None:
            information = self.unmixing @ information @ self.unmixing.T
        return np.asarray(self.squares / get_diagonal(information)[..., None])


@dataclass(frozen=True, kw_only=True, eq=False)
class ClusterSummary:
    """Sums over all clusters, and the clusters of high leverage themselves."""

    cluster_count: int | Array
    meat: Array
    between_information: Array
    within_squares: Array
    moments: Array
    """(..., types, 3): the sums of the squared residual, of Σw and of its square."""
    influential: tuple[ClusterScores, ...]
    """By event type."""

    @property
    def within_inflation(self) -> Array:
        """1 / (1 - Σs²), for the clusters' shares s of each type's information."""
        _, information, squares = np.moveaxis(self.moments, -1, 0)
        concentration = divide_or_zero(squares, information).sum(-1) / information.sum(-1)
        return np.asarray(1 / (1 - np.minimum(concentration, 0.9)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        by_type = zip(*(part.influential for part in parts), strict=True)
        influential = tuple(
            replace(tables[0], sums=np.concatenate([table.sums for table in tables], axis=-1))
            for tables in by_type
        )
        totals: dict[str, Any] = {
            name: sum(getattr(part, name) for part in parts)
            for name in cls.__dataclass_fields__.keys() - {"influential"}
        }
        return cls(**totals, influential=influential)


def stack_scores(tables: Sequence[ClusterScores], parameter_count: int) -> Array:
    """Return (..., parameters, clusters): the scores summed over event types."""
    *batch_shape, _, cluster_count = tables[0].sums.shape
    scores = np.zeros((*batch_shape, parameter_count, cluster_count))
    for table in tables:
        scores[..., table.parameter_indices, :] += table.scores
    return scores


def summarise_clusters(
    tables: Sequence[ClusterScores], information: Array, inverse_information: Array
) -> ClusterSummary:
    """Reduce whole clusters. The result grows with the parameters, and not with the clusters."""
    scores = stack_scores(tables, information.shape[-1])
    between, within = np.zeros(information.shape), np.zeros(information.shape[:-1])
    leverage, moments = np.zeros(tables[0].information.shape), []
    for table in tables:
        indices, factor = table.parameter_indices, table.compute_between_factor()
        between[..., indices[:, None], indices] += factor @ factor.mT
        within[..., indices] += table.compute_within_squares(factor).sum(axis=-1)
        weighted = inverse_information[..., indices[:, None], indices] @ factor
        shares = table.compute_square_shares(information)
        leverage = np.maximum(leverage, np.einsum("...kg,...kg->...g", weighted, factor))
        leverage = np.maximum(leverage, shares.max(axis=-2, initial=0))
        powers = table.residuals**2, table.information, table.information**2
        moments.append(np.stack([power.sum(axis=-1) for power in powers], axis=-1))
    mask: Array = leverage > MIN_LEVERAGE
    selected = np.flatnonzero(mask.any(axis=tuple(range(mask.ndim - 1))))
    return ClusterSummary(
        cluster_count=mask.shape[-1],
        meat=scores @ scores.mT,
        between_information=between,
        within_squares=within,
        moments=np.stack(moments, axis=-2),
        influential=tuple(
            replace(table, sums=table.sums[..., selected] * mask[..., None, selected])
            for table in tables
        ),
    )
