"""A block of the rate model with a frailty: sums over its spells at the posterior means û."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._models.frailty.units import FrailtyUnits, UnitSpells
from polars_cyclic._models.rate.cluster_scores import build_spell_table
from polars_cyclic._models.rate.risk_block import (
    RiskSetBlock,
    SpellRisks,
    sum_event_columns_by_spell,
)
from polars_cyclic._models.rate.risk_grid import SignedSums


@dataclass(frozen=True, eq=False, kw_only=True)
class BaselineRows:
    """One baseline's part of some parameter vectors, or of some directions, one in each row."""

    beta: Array
    cumulative: Array
    """The cumulative hazard, or its change, by grid index."""
    log_hazard: Array | None = None
    """The change of the log hazard, by slot."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ConditionalSpells:
    """One baseline's spells, whose risks and expected counts include weights and û."""

    event_type_index: int
    parameter_indices: Array
    risks: SpellRisks
    integrals: Array
    columns: Array
    """The derivative of each spell's expected count in the coefficients."""

    def differentiate_expected(self, rows: BaselineRows) -> Array:
        """Return the derivative of each spell's expected count along each direction."""
        integrals = self.risks.indices.integrate(rows.cumulative[None])
        return np.asarray(self.risks.compute_expected(integrals) + rows.beta @ self.columns)

    def sum_event_terms(self, rows: BaselineRows) -> Array:
        """Return the derivative of each spell's weighted sum of log intensities."""
        assert rows.log_hazard is not None
        data, indices = self.risks.data, self.risks.indices
        slot_terms = rows.log_hazard.take(indices.event_slot, axis=1) * data.event_count
        sums = sum_by_index(data.event_spell, slot_terms, len(data.start))
        return np.asarray(
            (sums + rows.beta @ sum_event_columns_by_spell(data, indices)) * data.weight
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class RateFrailtyBlock(RiskSetBlock):
    """The offsets of `event_types` include log û, so the rate model's sums are conditional on û."""

    unconditional: RiskSetBlock
    """The block as it was read, on the grids of the likelihood."""
    type_indices: Array
    """The event type of each baseline. Strata are baselines that share their frailties."""
    units: FrailtyUnits
    spells: tuple[ConditionalSpells, ...] = ()

    @staticmethod
    def from_block(block: RiskSetBlock, type_indices: Array) -> RateFrailtyBlock:
        regrouped, keys = block.regroup_by_keys()
        parts = [
            UnitSpells(
                event_type_index=index,
                subject=data.subject,
                cluster=data.cluster,
                weight=data.weight,
                event_count=data.count_events_by_spell(),
            )
            for index, data in zip(type_indices, regrouped.event_types, strict=True)
        ]
        units = FrailtyUnits.from_spells(
            parts, type_indices.max() + 1, block.ids, regrouped.cluster_count, keys
        )
        return RateFrailtyBlock(
            **vars(block), unconditional=block, type_indices=type_indices, units=units
        )

    def compute_totals(self, points: Sequence[BaselineRows]) -> Array:
        """Return the units' weights, observed counts and expected counts."""
        units, expected = self.units, self._sum_expected(list(self._iter_integrals(points)))
        return np.array([units.weight, units.observed, divide_or_zero(expected, units.weight)])

    def linearise(
        self, points: Sequence[BaselineRows], variances: Array, parameter_indices: Sequence[Array]
    ) -> RateFrailtyBlock:
        pairs, spells, event_types = list(self._iter_integrals(points)), [], []
        units = self.units.update_posteriors(self._sum_expected(pairs), variances)
        for (risks, integrals), index, indices in zip(
            pairs, self.type_indices, parameter_indices, strict=True
        ):
            data, multiplier = risks.data, units.multiplier[index].take(risks.data.subject)
            risks = replace(risks, risk=risks.risk * multiplier)
            event_types.append(replace(data, offset=data.offset + np.log(multiplier)))
            spells.append(
                ConditionalSpells(
                    event_type_index=index,
                    parameter_indices=indices,
                    risks=risks,
                    integrals=integrals,
                    columns=risks.compute_expected_columns(integrals[0]),
                )
            )
        return replace(self, event_types=tuple(event_types), units=units, spells=tuple(spells))

    def sum_moments(self) -> list[tuple[Array, SignedSums]]:
        """Return each baseline's Gram matrix, and the changes of S0 and S1."""
        return [
            (
                s.risks.compute_gram(s.integrals)[0],
                s.risks.indices.compute_changes(s.risks.compute_part_moments()[0]),
            )
            for s in self.spells
        ]

    def sum_gradients(self, multipliers: Array) -> list[tuple[Array, SignedSums]]:
        """Return the sum over units of `multipliers` (rows, event types, subjects) times ∇E.

        For each baseline, that is the part in the coefficients, and the changes of the slots' sums.
        """
        results = []
        for spells in self.spells:
            risks = spells.risks
            by_spell = multipliers[:, spells.event_type_index].take(risks.data.subject, axis=1)
            by_part = risks.sum_by_part(by_spell * risks.risk) * risks.multiplier
            results.append((by_spell @ spells.columns.T, risks.indices.compute_changes(by_part)))
        return results

    def multiply_missing_information(
        self, directions: Sequence[BaselineRows]
    ) -> list[tuple[Array, SignedSums]]:
        changes = np.zeros((len(directions[0].beta), *self.units.weight.shape))
        for spells, rows in zip(self.spells, directions, strict=True):
            changes[:, spells.event_type_index] += sum_by_index(
                spells.risks.data.subject, spells.differentiate_expected(rows), len(self.ids)
            )
        return self.sum_gradients(changes * self.units.coupling)

    def sum_cross_information(self) -> list[tuple[Array, SignedSums]]:
        sensitivity = self.units.sensitivity
        return self.sum_gradients(np.eye(len(sensitivity))[..., None] * sensitivity)

    def sum_level_information(self) -> Array:
        return np.array(
            [
                s.risks.compute_expected(s.integrals)[0]
                @ self.units.retained_fraction[s.event_type_index].take(s.risks.data.subject)
                for s in self.spells
            ]
        )

    def sum_scores(self, directions: Sequence[BaselineRows]) -> Array:
        scores = np.zeros((len(directions[0].beta), self.units.cluster_count))
        for spells, rows in zip(self.spells, directions, strict=True):
            cluster = self.units.cluster[spells.event_type_index].take(spells.risks.data.subject)
            by_spell = spells.sum_event_terms(rows) - spells.differentiate_expected(rows)
            scores += sum_by_index(cluster, by_spell, self.units.cluster_count)
        return scores

    def tabulate_scores(
        self, directions: Sequence[BaselineRows], variance_rows: Array
    ) -> list[ClusterScores]:
        tables = []
        for index, (spells, rows) in enumerate(zip(self.spells, directions, strict=True)):
            risks, indices = spells.risks, spells.parameter_indices
            rows = BaselineRows(**{name: values[indices] for name, values in vars(rows).items()})
            expected = risks.compute_expected(spells.integrals)
            loadings = np.vstack([spells.differentiate_expected(rows), expected])
            counts = risks.data.weight * risks.data.count_events_by_spell()
            tables.append(
                build_spell_table(
                    risks,
                    spells.integrals[0],
                    np.vstack([spells.sum_event_terms(rows), counts]),
                    loadings,
                    parameter_indices=np.append(indices, len(variance_rows) + index),
                    cluster=risks.data.subject,
                    cluster_count=len(self.ids),
                )
            )
        variance_rows = np.pad(variance_rows, ((0, len(tables)), (0, 0)))
        return self.units.merge_subjects(tables, self.type_indices, variance_rows)

    def _iter_integrals(self, points: Sequence[BaselineRows]) -> Iterator[tuple[SpellRisks, Array]]:
        for index, point in enumerate(points):
            risks = self.unconditional.compute_risks(index, point.beta)
            yield risks, risks.indices.integrate(point.cumulative[None])

    def _sum_expected(self, pairs: Sequence[tuple[SpellRisks, Array]]) -> Array:
        expected = np.zeros(self.units.weight.shape)
        for (risks, integrals), index in zip(pairs, self.type_indices, strict=True):
            by_spell = risks.compute_expected(integrals)[0]
            expected[index] += sum_by_index(risks.data.subject, by_spell, len(self.ids))
        return expected
