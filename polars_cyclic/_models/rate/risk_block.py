"""A block of spells indexed on the risk-set grids, and its relative risks at given coefficients.

An event type's free columns are its row columns followed by its columns of time. `SpellRisks`
hides the difference: it converts between sums over parts and sums over spells.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._data.time_scale import ScaledTimes, TimeScale
from polars_cyclic._models.cluster_keys import regroup_spells
from polars_cyclic._models.rate.risk_grid import GridIndices, RiskGrid
from polars_cyclic._models.rate.segments import UNGROUPED, GroupSegments


@dataclass(frozen=True, eq=False, kw_only=True)
class RiskSetBlock:
    """Spells with scaled free columns. Spells in a level without events have weight 0."""

    event_types: tuple[EventTypeData, ...]
    grid_indices: tuple[GridIndices, ...] = ()
    ids: pl.Series
    cluster_count: int
    first_cluster: int
    """The global index of this block's cluster 0."""
    influence: Array | None = None
    """Each cluster's influence on the free coefficients, with shape (clusters, coefficients)."""
    groups: GroupSegments = UNGROUPED
    """Indexed by subject."""

    def index_on(self, grids: Sequence[RiskGrid]) -> RiskSetBlock:
        indices = map(GridIndices.from_event_type, self.event_types, grids, strict=True)
        return replace(self, grid_indices=tuple(indices))

    def regroup_by_keys(self) -> tuple[RiskSetBlock, Array | None]:
        """Return the block with the clusters of the sandwich, and their keys if they have any."""
        event_types, keys = regroup_spells(self.event_types)
        if keys is None:
            return self, None
        return replace(self, event_types=event_types, cluster_count=keys.shape[1]), keys

    def compute_weights(self, data: EventTypeData, excluded_clusters: Array | None) -> Array:
        """Return weights of shape (batch, spells), with 0 for each problem's excluded cluster."""
        if excluded_clusters is None:
            return data.weight[None]
        is_included = data.cluster != excluded_clusters[:, None] - self.first_cluster
        return np.asarray(data.weight * is_included)

    def compute_risks(
        self, event_type_index: int, beta: Array, excluded_clusters: Array | None = None
    ) -> SpellRisks:
        """Evaluate one event type at `beta`, of shape (batch, free columns)."""
        data, indices = self.event_types[event_type_index], self.grid_indices[event_type_index]
        segments, row_column_count = self.groups.select_rows(data.subject), len(data.z)
        risk = segments.compute_linear_predictor(beta[:, :row_column_count], data.z)
        risk += data.offset
        np.exp(risk, out=risk)
        risk *= self.compute_weights(data, excluded_clusters)
        multiplier = np.ones((1, 1))
        if (time_terms := indices.time_terms) is not None:
            multiplier = np.exp(beta[:, row_column_count:] @ time_terms.z) * time_terms.weight
        return SpellRisks(
            data=data, indices=indices, segments=segments, risk=risk, multiplier=multiplier
        )

    def iter_risks(
        self, betas: Sequence[Array], excluded_clusters: Array | None = None
    ) -> Iterator[SpellRisks]:
        for event_type_index, beta in enumerate(betas):
            yield self.compute_risks(event_type_index, beta, excluded_clusters)


@dataclass(frozen=True, eq=False, kw_only=True)
class SpellRisks:
    """One event type's relative risks. `integrals` are increments of a baseline over the parts."""

    data: EventTypeData
    indices: GridIndices
    segments: GroupSegments
    risk: Array
    """w exp(β'z + offset) for the row columns, with shape (batch, spells)."""
    multiplier: Array
    """exp(γ'x) for the columns of time, with shape (batch, parts)."""

    def sum_by_part(self, values: Array) -> Array:
        time_terms = self.indices.time_terms
        return values if time_terms is None else time_terms.parts.sum_by_part(values)

    def compute_positions(self, time_scale: TimeScale) -> ScaledTimes:
        """Return the unfolded positions of the parts and events; `time_scale` is the grid's."""
        times, time_terms = time_scale.compute_positions(self.data), self.indices.time_terms
        if time_terms is None:
            return times
        parts = time_terms.parts
        return ScaledTimes(start=parts.start, stop=parts.stop, event=times.event)

    def compute_part_risks(self) -> Array:
        """Return the total relative risk in each part, with shape (batch, parts)."""
        if self.indices.time_terms is None:
            return self.risk
        return np.asarray(np.maximum(self.sum_by_part(self.risk), 0) * self.multiplier)

    def compute_part_moments(self) -> Array:
        """Return each part's terms of S0 and S1, with shape (batch, 1 + free columns, parts)."""
        values = np.empty((len(self.risk), 1 + len(self.data.z), self.risk.shape[1]))
        values[:, 0] = self.risk
        np.multiply(self.risk[:, None], self.data.z, out=values[:, 1:])
        if (time_terms := self.indices.time_terms) is None:
            return values
        values = self.sum_by_part(values) * self.multiplier[:, None]
        return np.concatenate([values, values[:, :1] * time_terms.z], axis=1)

    def compute_expected(self, integrals: Array) -> Array:
        """Return each spell's expected count: (batch or rows, parts) to (batch or rows, spells)."""
        if (time_terms := self.indices.time_terms) is not None:
            integrals = time_terms.parts.sum_by_spell(self.multiplier * integrals)
        return np.asarray(self.risk * integrals)

    def compute_expected_columns(
        self, integrals: Array, contrasts: Array | None = None, power: int = 1
    ) -> Array:
        """Return each spell's sum of column ** `power` times expected count, for a batch of one.

        The columns are the free columns, or `contrasts @` them; no contrast may combine row
        columns with columns of time. The result has shape (columns, spells).
        """
        z, time_terms = self.data.z, self.indices.time_terms
        row_columns = z if contrasts is None else contrasts[:, : len(z)] @ z
        sums = row_columns**power * self.compute_expected(integrals)
        if time_terms is None:
            return np.asarray(sums)
        time_columns = time_terms.z if contrasts is None else contrasts[:, len(z) :] @ time_terms.z
        time_sums = self.compute_expected(time_columns**power * integrals)
        return np.concatenate([sums, time_sums]) if contrasts is None else sums + time_sums

    def compute_gram(self, integrals: Array) -> Array:
        """Return Z' diag(expected counts) Z, with shape (batch, free columns, free columns)."""
        z, time_terms = self.data.z, self.indices.time_terms
        gram = self.segments.sum_weighted_products(z[None], self.compute_expected(integrals))
        if time_terms is None:
            return gram
        time_rows = time_terms.z @ (self.compute_part_moments()[:, 1:] * integrals[:, None]).mT
        return np.block([[gram, time_rows[..., : len(z)].mT], [time_rows]])


def sum_event_columns_by_spell(data: EventTypeData, indices: GridIndices) -> Array:
    """Return the unweighted sums of the free columns over each spell's events."""
    sums = data.z * data.count_events_by_spell()
    if (time_terms := indices.time_terms) is None:
        return np.asarray(sums)
    event_values = (column.take(time_terms.event_part) for column in time_terms.z)
    time_sums = (
        sum_by_index(data.event_spell, values * data.event_count, len(data.start))
        for values in event_values
    )
    return np.vstack([sums, *time_sums])


def compute_event_columns(data: EventTypeData, indices: GridIndices, contrasts: Array) -> Array:
    """Return `contrasts @` the free columns at each event."""
    columns = (contrasts[:, : len(data.z)] @ data.z).take(data.event_spell, axis=1)
    if (time_terms := indices.time_terms) is not None:
        columns += (contrasts[:, len(data.z) :] @ time_terms.z).take(time_terms.event_part, axis=1)
    return np.asarray(columns)
