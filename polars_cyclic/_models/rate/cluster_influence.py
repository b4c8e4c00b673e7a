"""Theorem 2: each cluster's influence on the baseline at fixed coefficients.

The influence at gap u is A(u) + R(u) G(u), where G is the cumulative sum of d / S0². A and R
change only at the cluster's own events and at the folded ends of its parts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import (
    Array,
    argsort_by_group,
    cumsum_within_runs,
    iter_chunks,
    mark_run_starts,
    sort_unique,
    sum_by_index,
)
from polars_cyclic._models.rate.risk_block import RiskSetBlock, SpellRisks

MAX_DENSE_CELLS = 1 << 20
# A term of a sparse product costs about as much as this many terms of a dense one.
_SPARSE_TERM_COST = 100
_MIN_SPARSE_CLUSTERS = 1_000
_MAX_ROUNDING_ERROR = 1e-11


@dataclass(frozen=True, eq=False, kw_only=True)
class InfluenceRequest:
    """One event type's sums on the baseline grid, and where the influence is evaluated."""

    event_type_index: int
    beta: Array
    hazard_per_event: Array
    """1 / S0 by slot."""
    poisson_variance: Array
    """G by grid index."""
    tied_variance: Array | None
    """For Efron's method, the increment of G that a tied spell is not exposed to, by slot."""
    value_indices: Array
    """The sorted grid indices at which to evaluate."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Increments:
    """Increments of A and R, sorted by owner and by the first requested value that they affect."""

    owner: Array
    column: Array
    a: Array
    r: Array

    def select_owners(self, first: int, end: int) -> slice:
        return slice(*self.owner.searchsorted([first, end]))

    def evaluate(self, rows: slice, row_index: Array, row_count: int, g: Array) -> Array:
        """Sum `rows` by `row_index`, and return A + R G with shape (row_count, values)."""
        size = len(g) + 1
        cell = row_index * size + self.column[rows]
        a, r = (
            sum_by_index(cell, values[rows], row_count * size).reshape(row_count, size)[:, :-1]
            for values in (self.a, self.r)
        )
        return np.asarray(a.cumsum(axis=1) + r.cumsum(axis=1) * g)


def _collect_increments(
    risks: SpellRisks, request: InfluenceRequest, *, shared: bool = False
) -> _Increments:
    """Return the increments of events and private parts by cluster.

    With `shared`, return instead those of each shared part for a unit relative risk.
    """
    data, indices, time_terms = risks.data, risks.indices, risks.indices.time_terms
    private_count = len(data.start) if time_terms is None else time_terms.parts.private_count
    parts = slice(private_count, None) if shared else slice(private_count)
    if shared:
        risk = risks.multiplier[0, parts]
        owner = np.arange(len(risk))
    else:
        risk = risks.compute_part_risks()[0, parts]
        owner = data.cluster if time_terms is None else data.cluster[time_terms.parts.private_spell]
    owners, grid_indices = [owner, owner], [indices.exit[parts], indices.entry[parts]]
    changes = [risk, -risk]
    if (fold := indices.fold) is not None:
        first, last = fold.first_piece[parts], fold.last_piece[parts]
        for anchor, counts in zip(fold.anchors, fold.cumulative_cycle_counts.T, strict=True):
            whole_piece_risk = np.bincount(owner, risk * (counts.take(last) - counts.take(first)))
            nonzero = np.flatnonzero(whole_piece_risk)
            owners.append(nonzero)
            grid_indices.append(np.full(len(nonzero), anchor))
            changes.append(whole_piece_risk.take(nonzero))
    r = np.concatenate(changes)
    jumps = [-r * request.poisson_variance.take(np.concatenate(grid_indices))]
    if not shared:
        owners.append(data.cluster.take(data.event_spell))
        grid_indices.append(indices.event_slot + 1)
        counts = data.compute_weighted_counts()
        jumps.append(counts * request.hazard_per_event.take(indices.event_slot))
        if request.tied_variance is not None:
            owners.append(owner.take(indices.tied_part))
            grid_indices.append(indices.tied_slot + 1)
            jumps.append(risk[indices.tied_part] * request.tied_variance[indices.tied_slot])
    owner, a = np.concatenate(owners), np.concatenate(jumps)
    r = np.append(r, np.zeros(len(a) - len(r)))
    value_counts = np.bincount(
        request.value_indices + 1, minlength=len(request.poisson_variance) + 1
    )
    column = value_counts.cumsum().take(np.concatenate(grid_indices))
    if (order := argsort_by_group(owner, column)) is not None:
        owner, column, a, r = (array.take(order) for array in (owner, column, a, r))
    return _Increments(owner=owner, column=column, a=a, r=r)


def sum_influence_moments(
    block: RiskSetBlock, request: InfluenceRequest, parameter_indices: Array
) -> Array:
    """Return the increments, by value, of the sums over clusters of A², AR, R², Ab and Rb.

    b is the influence on the coefficients. The model must have no terms of time.
    """
    assert block.influence is not None
    risks = block.compute_risks(request.event_type_index, request.beta)
    increments, size = _collect_increments(risks, request), len(request.value_indices) + 1
    column, da, dr = increments.column, increments.a, increments.r
    is_first = mark_run_starts(increments.owner)
    a, r = cumsum_within_runs(da, is_first), cumsum_within_runs(dr, is_first)
    sums = np.empty((3 + 2 * len(parameter_indices), size))
    sums[0] = sum_by_index(column, da * (2 * a - da), size)
    sums[1] = sum_by_index(column, da * r + dr * (a - da), size)
    sums[2] = sum_by_index(column, dr * (2 * r - dr), size)
    for row, parameter_index in enumerate(parameter_indices, 3):
        b = block.influence[:, parameter_index].take(increments.owner)
        sums[row] = sum_by_index(column, da * b, size)
        sums[row + len(parameter_indices)] = sum_by_index(column, dr * b, size)
    return sums


def sum_sparse_covariance(
    block: RiskSetBlock, request: InfluenceRequest, parameter_indices: Array
) -> Array | None:
    """Return the cross-products of `iter_influence_rows`; None if that is faster or more exact.

    From value k - 1 to k the influence changes by E[k] + R[k - 1] (G[k] - G[k - 1]). E and the
    increments of R are sparse, so their products need no table of clusters by values.
    """
    assert block.influence is not None
    cluster_count, size = block.cluster_count, len(request.value_indices)
    indices = block.grid_indices[request.event_type_index]
    if indices.time_terms is not None or cluster_count < _MIN_SPARSE_CLUSTERS:
        return None
    nonzero_count = min((2 * len(indices.entry) + len(indices.event_slot)) / cluster_count, size)
    if _SPARSE_TERM_COST * nonzero_count**2 > size**2:
        return None
    increments = _collect_increments(
        block.compute_risks(request.event_type_index, request.beta), request
    )
    g = request.poisson_variance.take(request.value_indices)
    owner, column, g_steps = increments.owner, increments.column, np.diff(g, prepend=0)

    def build_matrix(values: Array) -> sparse.csr_array:
        rows = np.flatnonzero((values != 0) & (column < size))
        pointers = np.append(0, np.bincount(owner[rows], minlength=cluster_count).cumsum())
        return sparse.csr_array((values[rows], column[rows], pointers), (cluster_count, size))

    def accumulate_risk(products: Array) -> Array:
        """Convert rows for the increments of R to rows for R[k - 1] (G[k] - G[k - 1])."""
        sums = np.zeros(products.shape)
        np.cumsum(products[:-1], axis=0, out=sums[1:])
        return np.asarray(sums * g_steps[:, None])

    e = build_matrix(increments.a + increments.r * g.take(column, mode="clip"))
    r, b = build_matrix(increments.r), block.influence[:, parameter_indices]
    risk_products, mixed = (r.T @ r).toarray(), accumulate_risk((r.T @ e).toarray())
    steps = (e.T @ e).toarray() + mixed + mixed.T
    steps += accumulate_risk(accumulate_risk(risk_products).T)
    covariance = steps.cumsum(axis=0).cumsum(axis=1)
    # Risks that have entered and left cancel, which loses digits where few remain at risk.
    errors = np.finfo(float).eps * (risk_products.diagonal().cumsum() * g_steps**2).cumsum()
    if (errors > _MAX_ROUNDING_ERROR * covariance.diagonal()).any():
        return None
    cross = (e.T @ b + accumulate_risk(r.T @ b)).cumsum(axis=0)
    return np.block([[b.T @ b, cross.T], [cross, covariance]])


class _TypeInfluence:
    """Evaluates one event type's influence for a range of clusters at a time."""

    def __init__(self, block: RiskSetBlock, request: InfluenceRequest) -> None:
        self._risks = block.compute_risks(request.event_type_index, request.beta)
        self._g = request.poisson_variance.take(request.value_indices)
        self._private = _collect_increments(self._risks, request)
        if (time_terms := self._risks.indices.time_terms) is not None:
            self._shared = _collect_increments(self._risks, request, shared=True)
            spells = np.flatnonzero(time_terms.parts.end_shared > time_terms.parts.first_shared)
            self._spells = spells[self._risks.data.cluster[spells].argsort(kind="stable")]
            self._spell_clusters = self._risks.data.cluster[self._spells]

    def evaluate(self, clusters: slice) -> Array:
        """Return A + R G with shape (clusters, values)."""
        rows = self._private.select_owners(clusters.start, clusters.stop)
        row_index, count = (
            self._private.owner[rows] - clusters.start,
            clusters.stop - clusters.start,
        )
        influence = self._private.evaluate(rows, row_index, count, self._g)
        if (time_terms := self._risks.indices.time_terms) is None:
            return influence
        first, end = self._spell_clusters.searchsorted([clusters.start, clusters.stop])
        for chunk in iter_chunks(end - first, MAX_DENSE_CELLS // len(self._g)):
            spells = self._spells[first:end][chunk]
            ends = np.append(
                time_terms.parts.end_shared[spells], time_terms.parts.first_shared[spells]
            )
            # A spell's shared parts are a difference of two cumulative sums over the parts.
            boundaries = sort_unique(ends)
            rows = self._shared.select_owners(boundaries[0], boundaries[-1])
            segment = boundaries.searchsorted(self._shared.owner[rows], "right")
            cumulative = self._shared.evaluate(rows, segment, len(boundaries), self._g).cumsum(
                axis=0
            )
            risk = self._risks.risk[0, spells]
            cluster = np.tile(self._risks.data.cluster[spells] - clusters.start, 2)
            entries = np.append(risk, -risk), (cluster, boundaries.searchsorted(ends))
            influence += sparse.csr_array(entries, (count, len(boundaries))) @ cumulative
        return influence


def iter_influence_rows(
    block: RiskSetBlock, requests: Sequence[InfluenceRequest], parameter_indices: Array
) -> Iterator[Array]:
    """Yield, for a few clusters at a time, b and then A + R G at each requested value."""
    assert block.influence is not None
    influences = [_TypeInfluence(block, request) for request in requests]
    width = len(parameter_indices) + sum(len(request.value_indices) for request in requests)
    yield np.zeros((0, width))
    for clusters in iter_chunks(block.cluster_count, MAX_DENSE_CELLS // max(width, 1)):
        values = [influence.evaluate(clusters) for influence in influences]
        yield np.concatenate([block.influence[clusters][:, parameter_indices], *values], axis=1)
