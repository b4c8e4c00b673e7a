"""The intensity model's likelihood with a gamma frailty: Lawless's mixed Poisson process.

Its score is the Poisson process's with the offsets log û. Its information is that process's, less
one outer product for each subject.
"""

from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, sum_by_index
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._inference.cluster_scores import ClusterScores
from polars_cyclic._inference.gamma_frailty import SubjectTotals
from polars_cyclic._inference.matrices import map_eigenvalues
from polars_cyclic._inference.solver import Evaluation
from polars_cyclic._models.frailty.likelihood import (
    SOLVE_TOLERANCE,
    FrailtyLikelihood,
    concatenate_totals,
)
from polars_cyclic._models.frailty.units import FrailtyUnits, UnitSpells
from polars_cyclic._models.intensity.cluster_scores import reduce_cluster_scores
from polars_cyclic._models.intensity.likelihood import evaluate_log_likelihood
from polars_cyclic._models.intensity.spec import select_local_coefficients
from polars_cyclic._models.intensity.spell_batches import IntensityBlock


@dataclass(frozen=True, eq=False, kw_only=True)
class IntensityFrailtyBlock:
    unconditional: IntensityBlock
    units: FrailtyUnits
    estimate: Array
    gradients: Array
    """Each unit's weighted H and its gradient: (event types, 1 + parameters, subjects)."""

    @staticmethod
    def from_block(block: IntensityBlock) -> IntensityFrailtyBlock:
        parts = [
            UnitSpells(
                event_type_index=batch.event_type_index,
                subject=batch.subject,
                cluster=batch.cluster,
                weight=batch.weighted_events.weight[0],
                event_count=batch.events.counts,
            )
            for batch in block.batches
        ]
        type_count = len(block.context.spec.has_events)
        units = FrailtyUnits.from_spells(
            parts, type_count, block.ids, block.cluster_count, block.cluster_keys
        )
        empty = np.zeros(0)
        return IntensityFrailtyBlock(
            unconditional=block, units=units, estimate=empty, gradients=empty
        )

    def move_to(self, estimate: Array) -> IntensityFrailtyBlock:
        block, size = self.unconditional, len(self.units.ids)
        sums = np.zeros((len(self.units.weight), 1 + len(estimate), size))
        for batch in block.batches:
            coefficients = select_local_coefficients(estimate[None], batch.parameter_indices)
            constant, time_coefficients = np.hsplit(coefficients, [len(batch.z)])
            with np.errstate(all="ignore"):
                integrals = block.context.get_rule(batch).integrate(time_coefficients)
                risk = batch.weighted_events.weight * np.exp(constant @ batch.z + batch.offset)
                expected, is_free = risk * integrals.integral, batch.parameter_indices >= 0
                columns = np.vstack([batch.z, integrals.mean[0]])[is_free] * expected
            first, end = batch.subject.min(), batch.subject.max() + 1
            rows = np.append(0, 1 + batch.parameter_indices[is_free])
            sums[batch.event_type_index, rows, first:end] += sum_by_index(
                batch.subject - first, np.vstack([expected, columns]), end - first
            )
        return replace(self, estimate=estimate, gradients=sums)

    def set_variances(self, variances: Array) -> IntensityFrailtyBlock:
        return replace(self, units=self.units.update_posteriors(self.gradients[:, 0], variances))

    def compute_totals(self) -> tuple[float, Array]:
        """Return the events' sum of log intensities, and the units' weights and counts."""
        units, expected = self.units, self.gradients[:, 0]
        value = evaluate_log_likelihood(self.unconditional, self.estimate[None]).value[0]
        totals = np.array([units.weight, units.observed, divide_or_zero(expected, units.weight)])
        return value + expected.sum(), totals

    def sum_derivatives(self) -> tuple[Evaluation, Array, Array]:
        """Return the evaluation at known frailties, the missing and the cross information."""
        gradients = self.gradients[:, 1:] * self.units.multiplier[:, None]
        return (
            evaluate_log_likelihood(self._condition_on_frailties(), self.estimate[None]),
            ((gradients * self.units.coupling[:, None]) @ gradients.mT).sum(axis=0),
            np.vecdot(gradients, self.units.sensitivity[:, None]),
        )

    def sum_scores(self, directions: tuple[Array, Array]) -> Array:
        rows, _ = directions
        tables = self.tabulate_scores(directions, np.zeros((rows.shape[1], len(self.gradients))))
        return np.asarray(sum(rows[:, table.parameter_indices] @ table.scores for table in tables))

    def tabulate_scores(
        self, directions: tuple[Array, Array], variance_rows: Array
    ) -> list[ClusterScores]:
        """All parameters are coefficients, so only the shares of θ in `directions` matter."""
        block = self._condition_on_frailties()
        tables = reduce_cluster_scores(
            block, self.estimate, directions[1], lambda tables, _: tables
        )
        return self.units.merge_subjects(tables, block.context.spec.active_types, variance_rows)

    def _condition_on_frailties(self) -> IntensityBlock:
        """Return the block with the offsets log û, and with each subject as a cluster."""
        offsets = np.log(self.units.multiplier)
        batches = [
            replace(b, cluster=b.subject, offset=b.offset + offsets[b.event_type_index][b.subject])
            for b in self.unconditional.batches
        ]
        return replace(self.unconditional, batches=batches, cluster_count=len(self.units.ids))


class IntensityFrailtyLikelihood(FrailtyLikelihood):
    def __init__(self, blocks: Blocks[IntensityBlock], parameter_count: int) -> None:
        self.blocks = blocks.transform(IntensityFrailtyBlock.from_block, keep=True)
        self.coefficient_count, self._parameters = parameter_count, np.zeros(0)

    def evaluate(self, parameters: Array) -> tuple[float, list[SubjectTotals]]:
        self._move_to(parameters)
        values, parts = zip(*self.blocks.map(IntensityFrailtyBlock.compute_totals), strict=True)
        totals = concatenate_totals(list(parts))
        self._event_total = sum(total.weight @ total.observed for total in totals)
        return float(sum(values)), totals

    def linearise(self, parameters: Array, variances: Array) -> Array:
        self._move_to(parameters)
        self.blocks = self.blocks.transform(IntensityFrailtyBlock.set_variances, variances)
        complete, missing, self._cross = self.blocks.sum(IntensityFrailtyBlock.sum_derivatives)
        self.complete_information = complete.information[0]
        self._information = self.complete_information - missing
        return np.asarray(complete.score[0])

    def solve(self, targets: Array, tolerance: float = SOLVE_TOLERANCE) -> Array:
        scale = np.abs(self._information.diagonal()) ** -0.5
        # Absolute eigenvalues keep a step uphill where the likelihood of counts is not concave.
        inverse = map_eigenvalues(
            self._information * np.outer(scale, scale), lambda x: 1 / np.abs(x)
        )
        return np.asarray((targets * scale) @ inverse * scale)

    def compute_cross_information(self) -> Array:
        return np.asarray(self._cross)

    def expand_directions(self, directions: Array) -> tuple[Array, Array]:
        """Add the `column_variances` of `reduce_cluster_scores`."""
        return directions, self._information.diagonal() / self._event_total

    def _move_to(self, parameters: Array) -> None:
        if not np.array_equal(parameters, self._parameters):
            self.blocks = self.blocks.transform(IntensityFrailtyBlock.move_to, parameters)
            self._parameters = parameters
