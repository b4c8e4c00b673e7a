"""The rate model's likelihood with a gamma frailty.

ψ is the coefficients, followed by the log hazard of each slot with events. Its information is that
of known frailties less one outer product for each subject. It is never formed: conjugate gradients
multiply by it in one pass over the spells, preconditioned by the information of known frailties.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._inference.conjugate_gradient import solve_conjugate_gradient
from polars_cyclic._inference.gamma_frailty import SubjectTotals
from polars_cyclic._models.frailty.likelihood import (
    SOLVE_TOLERANCE,
    FrailtyLikelihood,
    concatenate_totals,
)
from polars_cyclic._models.rate.frailty_block import BaselineRows, RateFrailtyBlock
from polars_cyclic._models.rate.risk_block import RiskSetBlock, sum_event_columns_by_spell
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset
from polars_cyclic._models.rate.risk_grid import SignedSums, accumulate_in_place
from polars_cyclic._models.rate.risk_sums import compute_risk_sums, sum_events_by_slot

type BlockGradients = Iterable[list[tuple[Array, SignedSums]]]


class RateFrailtyLikelihood(FrailtyLikelihood):
    """Consumes the blocks of `risk_data`."""

    def __init__(self, risk_data: RiskSetDataset, type_indices: Array) -> None:
        self._indices, self._grids = risk_data.spec.parameter_indices, risk_data.grids
        self.coefficient_count = size = int(risk_data.spec.parameters.free_mask.sum())
        self._events = sum_events_by_slot(risk_data.blocks, self._grids, None)
        self.slots = [np.flatnonzero(events[0]) for events in self._events]
        edges = size + np.cumsum([0, *map(len, self.slots)])
        self.spans = [slice(*pair) for pair in pairwise(edges.tolist())]
        """Each baseline's log hazards in ψ."""
        self._event_sums = np.zeros(edges[-1])
        for index, column_sums in enumerate(risk_data.blocks.sum(_sum_event_columns)):
            self._event_sums[self._indices[index]] += column_sums
            self._event_sums[self.spans[index]] = self._events[index][0, self.slots[index]]
        self.blocks = risk_data.blocks.transform(RateFrailtyBlock.from_block, type_indices)
        self._hazards = np.zeros(0)

    def build_start(self, beta: Array) -> Array:
        """Return ψ without a frailty: `beta` and Breslow's increments."""
        betas = [beta[None, indices] for indices in self._indices]
        sums = compute_risk_sums(self.blocks, self._events, betas, with_s1=False).sums
        s0 = np.concatenate([s[0, 0, slots] for s, slots in zip(sums, self.slots, strict=True)])
        return np.append(beta, np.log(self._event_sums[len(beta) :] / s0))

    def evaluate(self, parameters: Array) -> tuple[float, list[SubjectTotals]]:
        parts = self.blocks.map(RateFrailtyBlock.compute_totals, self._expand_point(parameters))
        return float(self._event_sums @ parameters), concatenate_totals(list(parts))

    def linearise(self, parameters: Array, variances: Array) -> Array:
        size, points = self.coefficient_count, self._expand_point(parameters)
        self.blocks = self.blocks.transform(
            RateFrailtyBlock.linearise, points, variances, self._indices
        )
        self._hazards = np.exp(parameters[size:])
        self._gram, moments = np.zeros((size, size)), np.zeros((1 + size, len(parameters)))
        sums = self._sum_on_grids(self.blocks.map(RateFrailtyBlock.sum_moments))
        for (gram, slot_sums), indices, span in zip(sums, self._indices, self.spans, strict=True):
            self._gram[np.ix_(indices, indices)] += gram
            moments[np.append(0, 1 + indices), span] = slot_sums
        moments = moments[:, size:] * self._hazards
        # The information of known frailties is [[gram, loadings], [loadings', diag(expected)]].
        self._expected, self._loadings = moments[0], moments[1:]
        self._means = self._loadings / self._expected
        self.complete_information = self._gram - self._means @ self._loadings.T
        self._inverse = np.linalg.inv(self.complete_information)
        return np.asarray(self._event_sums - np.append(self._loadings.sum(axis=1), self._expected))

    def solve(self, targets: Array, tolerance: float = SOLVE_TOLERANCE) -> Array:
        return solve_conjugate_gradient(
            self._multiply_information, self._apply_preconditioner, targets, tolerance
        )

    def compute_cross_information(self) -> Array:
        return self.collect_gradients(self.blocks.map(RateFrailtyBlock.sum_cross_information))

    def sum_level_information(self) -> Array:
        return np.asarray(self.blocks.sum(RateFrailtyBlock.sum_level_information))

    def expand_directions(self, directions: Array) -> list[BaselineRows]:
        size, by_baseline = self.coefficient_count, []
        for index, rows in enumerate(
            self._expand_vectors(directions, directions[:, size:] * self._hazards)
        ):
            log_hazard = np.zeros(rows.cumulative.shape)
            log_hazard[:, self.slots[index]] = directions[:, self.spans[index]]
            by_baseline.append(
                BaselineRows(beta=rows.beta, cumulative=rows.cumulative, log_hazard=log_hazard)
            )
        return by_baseline

    def collect_gradients(self, results: BlockGradients) -> Array:
        """Return the blocks' results of `sum_gradients` as rows over ψ."""
        sums = self._sum_on_grids(results)
        rows = np.zeros((len(sums[0][0]), len(self._event_sums)))
        for (own, slot_sums), indices, span in zip(sums, self._indices, self.spans, strict=True):
            rows[:, indices] += own
            rows[:, span] = slot_sums
        rows[:, self.coefficient_count :] *= self._hazards
        return rows

    def _multiply_information(self, directions: Array) -> Array:
        beta, log_hazard = np.hsplit(directions, [self.coefficient_count])
        rows = self._expand_vectors(directions, log_hazard * self._hazards)
        products = -self.collect_gradients(
            self.blocks.map(RateFrailtyBlock.multiply_missing_information, rows)
        )
        products[:, : beta.shape[1]] += beta @ self._gram + log_hazard @ self._loadings.T
        products[:, beta.shape[1] :] += beta @ self._loadings + log_hazard * self._expected
        return products

    def _apply_preconditioner(self, targets: Array) -> Array:
        own, by_slot = np.hsplit(targets, [self.coefficient_count])
        beta = (own - by_slot @ self._means.T) @ self._inverse
        return np.hstack([beta, by_slot / self._expected - beta @ self._means])

    def _expand_point(self, parameters: Array) -> list[BaselineRows]:
        return self._expand_vectors(
            parameters[None], np.exp(parameters[None, self.coefficient_count :])
        )

    def _expand_vectors(self, vectors: Array, increments: Array) -> list[BaselineRows]:
        by_baseline, size = [], self.coefficient_count
        for indices, grid, slots, span in zip(
            self._indices, self._grids, self.slots, self.spans, strict=True
        ):
            changes = np.zeros((len(vectors), grid.size + 1))
            changes[:, slots + 1] = increments[:, span.start - size : span.stop - size]
            by_baseline.append(
                BaselineRows(beta=vectors[:, indices], cumulative=accumulate_in_place(changes))
            )
        return by_baseline

    def _sum_on_grids(self, results: BlockGradients) -> list[tuple[Array, Array]]:
        """Return each baseline's total of the arrays, and its sums at the slots with events."""
        totals: list[tuple[Array, Array]] = []
        for block_results in results:
            totals = totals or [
                (np.zeros(own.shape), np.zeros((len(changes[0][0].values), grid.size)))
                for (own, changes), grid in zip(block_results, self._grids, strict=True)
            ]
            for (own, changes), (own_total, slot_changes) in zip(
                block_results, totals, strict=True
            ):
                own_total += own
                for binned, sign in changes:
                    binned.add_to(slot_changes, sign)
        return [
            (own, accumulate_in_place(changes).take(slots, axis=1))
            for (own, changes), slots in zip(totals, self.slots, strict=True)
        ]


def _sum_event_columns(block: RiskSetBlock) -> Sequence[Array]:
    pairs = zip(block.event_types, block.grid_indices, strict=True)
    return tuple(sum_event_columns_by_spell(data, indices) @ data.weight for data, indices in pairs)
