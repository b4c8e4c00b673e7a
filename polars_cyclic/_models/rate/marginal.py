"""Ghosh and Lin's regression: the rate model on risk sets with censoring weights.

Estimating the weights adds to each subject's influence an integral against its censoring residual.
With A0(u) and A1(u) the sums of r / G(D−) and of z r / G(D−) over the terminal events up to u, the
integrand is ∫_u (A1 − z̄ A0) G dμ for the score, and A0 ∫_u^t G dμ / S0 for the baseline at t.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, search_sorted, sum_by_index
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._design.design import Design
from polars_cyclic._inference.cluster_covariance import ScoreReducer, ScoreSource
from polars_cyclic._models.rate.anchored_errors import AnchoredBaselineEstimator
from polars_cyclic._models.rate.censoring import CensoringCurve, add_censoring_weights
from polars_cyclic._models.rate.cluster_scores import tabulate_cluster_scores
from polars_cyclic._models.rate.likelihood import ResidualTerms
from polars_cyclic._models.rate.model import RateModel, RateSpec
from polars_cyclic._models.rate.risk_block import RiskSetBlock
from polars_cyclic._models.rate.risk_dataset import RiskSetDataset
from polars_cyclic._models.rate.risk_grid import RiskGrid
from polars_cyclic._models.rate.spell_parts import TimeCells

type Curves = Sequence[CensoringCurve]


@dataclass(frozen=True, eq=False, kw_only=True)
class CensoringInfluence:
    """The influence through one baseline's weights: `tabulate_integrals` of each curve."""

    baseline_index: int
    curves: Curves
    tables: Sequence[Array]

    def sum_by_cluster(self, block: RiskSetBlock) -> Array:
        """Return (rows, clusters), for a block that has the clusters of the sandwich."""
        data = block.event_types[self.baseline_index]
        assert data.is_terminal is not None
        sums = np.zeros((len(self.tables[0]), block.cluster_count))
        for stratum, (curve, table) in enumerate(zip(self.curves, self.tables, strict=True)):
            rows = np.flatnonzero(data.time_key == 2 * stratum)
            values = table.take(curve.locate_exits(data.stop[rows], data.is_terminal[rows]), axis=1)
            sums += sum_by_index(
                data.cluster[rows], values * data.weight[rows], block.cluster_count
            )
        return sums


class MarginalRiskSetDataset(RiskSetDataset):
    def __init__(self, spec: RateSpec, design: Design, dataset: Dataset) -> None:
        dataset, self.weights = add_censoring_weights(dataset)
        super().__init__(spec, design, dataset)

    def build_cells(self, event_type_index: int, time_scale: TimeScale) -> TimeCells:
        return self.weights[event_type_index].build_cells()

    def sum_terminal_risks(self, beta: Array) -> Sequence[Sequence[Array]]:
        """Return A0 and A1 at each censoring time, by baseline and censoring stratum."""
        betas = [beta[None, indices] for indices in self.spec.parameter_indices]
        curves = [weights.curves for weights in self.weights]
        return tuple(self.blocks.sum(_sum_terminal_risks, betas, curves))

    def compute_score_influences(
        self, terms: ResidualTerms, terminal_risks: Sequence[Sequence[Array]]
    ) -> list[CensoringInfluence]:
        influences = []
        for index, all_sums in enumerate(terminal_risks):
            curves, cumulative, tables = (
                self.weights[index].curves,
                terms.hazards[index].cumulative.sum(axis=0),
                [],
            )
            for curve, sums in zip(curves, all_sums, strict=True):
                tails = curve.sum_tails(cumulative[:, _locate_times(self.grids[index], curve)])
                tables.append(curve.tabulate_integrals(sums[1:] * tails[0] - sums[0] * tails[1:]))
            influences.append(
                CensoringInfluence(baseline_index=index, curves=curves, tables=tables)
            )
        return influences

    def build_score_source(self, beta: Array) -> ScoreSource:
        terms = self.compute_residual_terms(beta)
        influences = self.compute_score_influences(terms, self.sum_terminal_risks(beta))
        return partial(self.blocks.map, _reduce_scores, terms, influences)


class MarginalBaselineEstimator(AnchoredBaselineEstimator):
    def __init__(self, model: RateModel, risk_data: MarginalRiskSetDataset) -> None:
        self._sums, self._weights = risk_data.sum_terminal_risks(model.beta), risk_data.weights
        terms = risk_data.compute_residual_terms(model.beta)
        influences = risk_data.compute_score_influences(terms, self._sums)
        super().__init__(model, risk_data, influence=True)
        rows = [model.inverse_information[indices] for indices in model.spec.parameter_indices]
        self.blocks = self.blocks.transform(_add_coefficient_influence, influences, rows)

    @property
    def spell_count(self) -> int:
        """Each subject's spells have been merged."""
        return self.summary.subject_count

    def solve_anchors(self, anchors: Mapping[int, Array]) -> None:
        influences = []
        for index, values in anchors.items():
            terms, curves, tables = self.grid_terms[index], self._weights[index].curves, []
            limits = terms.poisson_variance[terms.value_indices[values], None]
            for curve, sums in zip(curves, self._sums[index], strict=True):
                g = terms.poisson_variance[_locate_times(self.grids[index], curve)]
                tables.append(
                    curve.tabulate_integrals(sums[0] * curve.sum_tails(np.minimum(g, limits)))
                )
            influences.append(
                CensoringInfluence(baseline_index=index, curves=curves, tables=tables)
            )
        self.blocks = self.blocks.transform(
            _store_anchor_influence, influences, len(self.model.beta)
        )


def _locate_times(grid: RiskGrid, curve: CensoringCurve) -> Array:
    return np.append(search_sorted(grid.points, curve.times, "right"), grid.size - 1)


def _sum_terminal_risks(
    block: RiskSetBlock, betas: Sequence[Array], curves: Sequence[Curves]
) -> tuple[tuple[Array, ...], ...]:
    results = []
    for risks, own_curves in zip(block.iter_risks(betas), curves, strict=True):
        data, sums = risks.data, []
        for stratum, curve in enumerate(own_curves):
            rows, size = np.flatnonzero(data.time_key == 2 * stratum + 1), len(curve.times)
            values = np.vstack([np.ones(len(rows)), data.z[:, rows]]) * risks.risk[:, rows]
            first = search_sorted(curve.times, data.start[rows], "left")
            sums.append(sum_by_index(first, values, size + 1)[:, :-1].cumsum(axis=1))
        results.append(tuple(sums))
    return tuple(results)


def _reduce_scores(
    block: RiskSetBlock,
    terms: ResidualTerms,
    influences: Sequence[CensoringInfluence],
    reduce: ScoreReducer,
) -> Any:
    block, keys = block.regroup_by_keys()
    tables = tabulate_cluster_scores(block, terms)
    for table, influence in zip(tables, influences, strict=True):
        table.scores[:-1] += influence.sum_by_cluster(block)
    return reduce(tables, keys)


def _add_coefficient_influence(
    block: RiskSetBlock, influences: Sequence[CensoringInfluence], inverse_rows: Sequence[Array]
) -> RiskSetBlock:
    regrouped, pairs = block.regroup_by_keys()[0], zip(influences, inverse_rows, strict=True)
    added = sum(influence.sum_by_cluster(regrouped).T @ rows for influence, rows in pairs)
    return replace(block, influence=np.asarray(block.influence) + added)


def _store_anchor_influence(
    block: RiskSetBlock, influences: Sequence[CensoringInfluence], coefficient_count: int
) -> RiskSetBlock:
    regrouped, own = block.regroup_by_keys()[0], np.asarray(block.influence)[:, :coefficient_count]
    anchors = [influence.sum_by_cluster(regrouped).T for influence in influences]
    return replace(block, influence=np.hstack([own, *anchors]))
