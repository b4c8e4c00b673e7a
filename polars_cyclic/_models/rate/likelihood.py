"""Su and Lin's estimating equation (7) as a partial likelihood, and its score residuals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.solver import Evaluation
from polars_cyclic._models.rate.risk_block import (
    RiskSetBlock,
    SpellRisks,
    sum_event_columns_by_spell,
)
from polars_cyclic._models.rate.risk_grid import GridIndices, RiskGrid, iter_grid_chunks
from polars_cyclic._models.rate.risk_sums import (
    RiskSums,
    accumulate_by_band,
    compute_risk_sums,
    sum_events_by_slot,
)
from polars_cyclic._models.rate.ties import SlotTerms, compute_slot_terms


@dataclass(frozen=True, eq=False, kw_only=True)
class CumulativeHazard:
    """One event type's baseline on its grid, with a row for each problem or each moment."""

    cumulative: Array
    """Shape (bands, rows, indices)."""
    tied_hazard: Array | None
    """For Efron's method, the increment that a tied spell is not exposed to: (rows, slots)."""

    def integrate(self, indices: GridIndices) -> Array:
        """Return each part's increment, with shape (rows, parts)."""
        integrals = indices.integrate(self.cumulative)
        if self.tied_hazard is not None:
            tied = self.tied_hazard.take(indices.tied_slot, axis=-1)
            integrals -= sum_by_index(indices.tied_part, tied, integrals.shape[-1])
        return integrals


@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualTerms:
    """The inputs of `compute_score_residuals`, by event type."""

    betas: list[Array]
    parameter_indices: Sequence[Array]
    hazards: list[CumulativeHazard]
    """Row 0 accumulates the hazard, and the other rows the hazard times z̄."""
    means: list[Array]
    """z̄, with shape (columns, slots)."""

    @property
    def parameter_count(self) -> int:
        return 1 + max(int(indices.max(initial=-1)) for indices in self.parameter_indices)


class PartialLikelihood:
    """The objective for one fit, or for a batch of fits that each exclude one cluster.

    `parameter_indices` gives, for each event type, the parameter of each of its free columns.
    """

    def __init__(
        self,
        blocks: Blocks[RiskSetBlock],
        grids: Sequence[RiskGrid],
        parameter_indices: Sequence[Array],
        excluded_clusters: Array | None = None,
    ) -> None:
        self._blocks, self._grids, self._parameter_indices = blocks, grids, parameter_indices
        self._use_efron, self._excluded_clusters = grids[0].has_tie_groups, excluded_clusters
        self._events = sum_events_by_slot(blocks, grids, excluded_clusters)
        self._event_sums = blocks.sum(_sum_event_columns, excluded_clusters)
        self._betas: list[Array] = []
        self._risk_sums: RiskSums | None = None
        self.gram_diagonal: Array = np.zeros((1, 0))
        """The diagonal of the last information matrix before the risk-set means are subtracted."""

    def __call__(self, beta: Array) -> Evaluation:
        spill, risk_sums = self._blocks.spill, self.update_risk_sums(beta)
        value, score = np.zeros(len(beta)), np.zeros(beta.shape)
        information: Array = np.zeros((*beta.shape, beta.shape[1]))
        hazards = []
        for event_type_index, indices in enumerate(self._parameter_indices):
            events, event_sums = self._events[event_type_index], self._event_sums[event_type_index]
            increments = spill.allocate_zeros((len(events), events.shape[1] + 1))
            tied_hazard = spill.allocate_zeros(events.shape) if self._use_efron else None
            value += np.vecdot(event_sums[:, 1:], self._betas[event_type_index]) + event_sums[:, 0]
            score[:, indices] += event_sums[:, 1:]
            for chunk, terms in self._iter_slot_terms(event_type_index):
                segments = self._grids[event_type_index].segments.select_rows(chunk)
                value -= terms.log_risk
                score[:, indices] -= segments.sum_products(terms.mean, events[:, None, chunk])[
                    ..., 0
                ]
                information[:, indices[:, None], indices] -= terms.outer
                increments[:, 1:][:, chunk] = terms.hazard
                if tied_hazard is not None and terms.tied is not None:
                    tied_hazard[:, chunk] = terms.tied.hazard
            s0 = risk_sums.sums[event_type_index][:, 0] if risk_sums.is_banded else None
            cumulative = accumulate_by_band(increments, s0, spill)
            hazards.append(CumulativeHazard(cumulative=cumulative, tied_hazard=tied_hazard))
        self.gram_diagonal = np.zeros(beta.shape)
        grams = self._blocks.sum(_sum_information, self._betas, hazards, self._excluded_clusters)
        for indices, gram in zip(self._parameter_indices, grams, strict=True):
            information[:, indices[:, None], indices] += gram
            self.gram_diagonal[:, indices] += gram.diagonal(axis1=1, axis2=2)
        return Evaluation(value=value, score=score, information=information)

    @property
    def event_totals(self) -> Array:
        """Each event type's weighted event count."""
        return np.array([events.sum() for events in self._events])

    def update_risk_sums(self, beta: Array) -> RiskSums:
        """Sum the risk sets at `beta`, of shape (batch, parameters), and keep the result."""
        self._betas = [beta[:, indices] for indices in self._parameter_indices]
        self._risk_sums = None  # Release the previous arrays before allocating new ones.
        self._risk_sums = compute_risk_sums(
            self._blocks,
            self._events,
            self._betas,
            self._excluded_clusters,
            use_efron=self._use_efron,
        )
        return self._risk_sums

    def compute_residual_terms(self) -> ResidualTerms:
        """Return the inputs of `compute_score_residuals` at the last evaluated coefficients."""
        assert self._risk_sums is not None
        spill, hazards, means = self._blocks.spill, [], []
        for event_type_index, sums in enumerate(self._risk_sums.sums):
            _, row_count, size = sums.shape
            increments = spill.allocate_zeros((row_count, size + 1))
            mean = spill.allocate_zeros((row_count - 1, size))
            tied_hazard = spill.allocate_zeros((row_count, size)) if self._use_efron else None
            for chunk, terms in self._iter_slot_terms(event_type_index):
                increments[0, 1:][chunk] = terms.hazard[0]
                increments[1:, 1:][:, chunk] = terms.hazard_mean[0]
                mean[:, chunk] = terms.mean[0]
                if tied_hazard is not None and terms.tied is not None:
                    tied_hazard[0, chunk] = terms.tied.hazard[0]
                    tied_hazard[1:, chunk] = terms.tied.hazard_mean[0]
            s0 = sums[0, 0] if self._risk_sums.is_banded else None
            cumulative = accumulate_by_band(increments, s0, spill)
            hazards.append(CumulativeHazard(cumulative=cumulative, tied_hazard=tied_hazard))
            means.append(mean)
        return ResidualTerms(
            betas=self._betas,
            parameter_indices=self._parameter_indices,
            hazards=hazards,
            means=means,
        )

    def _iter_slot_terms(self, event_type_index: int) -> Iterator[tuple[slice, SlotTerms]]:
        assert self._risk_sums is not None
        events, segments = self._events[event_type_index], self._grids[event_type_index].segments
        row_count = 1 + len(self._parameter_indices[event_type_index])
        for chunk in iter_grid_chunks(events.shape[1], row_count):
            yield (
                chunk,
                compute_slot_terms(events, self._risk_sums, event_type_index, chunk, segments),
            )


def _sum_event_columns(block: RiskSetBlock, excluded_clusters: Array | None) -> tuple[Array, ...]:
    """Return each type's weighted sums over events of the offset and the free columns."""
    sums = []
    for data, indices in zip(block.event_types, block.grid_indices, strict=True):
        offsets = data.offset * data.count_events_by_spell()
        columns = np.vstack([offsets, sum_event_columns_by_spell(data, indices)])
        weights = block.compute_weights(data, excluded_clusters)
        segments = block.groups.select_rows(data.subject)
        sums.append(segments.sum_products(weights[:, None], columns[None])[:, 0])
    return tuple(sums)


def _sum_information(
    block: RiskSetBlock,
    betas: Sequence[Array],
    hazards: Sequence[CumulativeHazard],
    excluded_clusters: Array | None,
) -> tuple[Array, ...]:
    """Return each type's sum of d S2 / S0 as a Gram matrix, so that S2 is never formed."""
    return tuple(
        risks.compute_gram(hazard.integrate(risks.indices))
        for risks, hazard in zip(block.iter_risks(betas, excluded_clusters), hazards, strict=True)
    )


def sum_centred_event_columns(risks: SpellRisks, means: Array) -> Array:
    """Return each spell's weighted sum of z - z̄ over its events."""
    data, indices = risks.data, risks.indices
    sums = sum_event_columns_by_spell(data, indices)
    for row, mean in zip(sums, means, strict=True):
        event_means = mean.take(indices.event_slot) * data.event_count
        row -= sum_by_index(data.event_spell, event_means, len(row))
    return np.asarray(sums * data.weight)


def compute_score_residuals(
    block: RiskSetBlock, terms: ResidualTerms, *, by_subject: bool = False
) -> Array:
    """Return Theorem 1's U_i, with shape (clusters or subjects, free coefficients)."""
    size = len(block.ids) if by_subject else block.cluster_count
    scores = np.zeros((terms.parameter_count, size))
    for event_type_index, risks in enumerate(block.iter_risks(terms.betas)):
        data, integrals = risks.data, terms.hazards[event_type_index].integrate(risks.indices)
        residuals = sum_centred_event_columns(risks, terms.means[event_type_index])
        residuals -= risks.compute_expected_columns(integrals[0])
        residuals += risks.compute_expected(integrals[1:])
        unit = data.subject if by_subject else data.cluster
        scores[terms.parameter_indices[event_type_index]] += sum_by_index(unit, residuals, size)
    return scores.T
