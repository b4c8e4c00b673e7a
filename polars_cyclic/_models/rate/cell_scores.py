"""Observed less expected events in cells of calendar time and gap, summed for the shape tests."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from polars_cyclic._arrays import Array, search_sorted, sum_by_index
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._inference.cluster_layout import ClusterLayout, KeyedSums, compute_gram_matrix
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.risk_block import RiskSetBlock, compute_event_columns


@dataclass(frozen=True, eq=False, kw_only=True)
class CellRequest:
    event_type_index: int
    time_scale: TimeScale
    times: Array
    gaps: Array
    """The cells' edges, as positions and as gaps."""
    cumulative_baseline: Callable[[Array], Array]
    """The cumulative baseline under the null hypothesis."""
    frailty: float
    """The variance of the clusters' levels. Each cluster's expected counts are multiplied by its
    posterior mean level, which is valid also when an event ends its follow-up."""
    contrasts: Array | None = None
    """Combinations z of the free columns, one for each test. Without them there is one test."""


@dataclass(frozen=True, eq=False, kw_only=True)
class CellScores:
    """Sums over clusters. The features are the cells, and then with a contrast the cells × z."""

    score: Array
    information: Array
    meat: Array
    """The meat of the features and, in the last row, of each cluster's expected count."""
    expected_total: float


def sum_cell_scores(estimator: BaselineEstimator, request: CellRequest) -> list[CellScores]:
    beta, layout = estimator.model.split_coefficients()[request.event_type_index], estimator.layout
    sums: list[list[Array]] = []
    meat_parts: list[list[list[Array | KeyedSums]]] = []
    for block_results in estimator.blocks.map(_sum_block_scores, beta, request, layout):
        sums = sums or [[np.zeros(1), np.zeros(1)] for _ in block_results]
        meat_parts = meat_parts or [[] for _ in block_results]
        for index, (totals, information, reduced) in enumerate(block_results):
            sums[index] = [sums[index][0] + totals, sums[index][1] + information]
            meat_parts[index].append(reduced)
    return [
        CellScores(
            score=totals[:-1],
            information=information,
            meat=layout.sum_meat(parts),
            expected_total=float(totals[-1]),
        )
        for (totals, information), parts in zip(sums, meat_parts, strict=True)
    ]


def _sum_block_scores(
    block: RiskSetBlock, beta: Array, request: CellRequest, layout: ClusterLayout
) -> list[tuple[Array, Array, list[Array | KeyedSums]]]:
    """Return for each test the total scores, their information, and the reduced meat."""
    block, keys = block.regroup_by_keys()
    observed, expected = _tabulate_clusters(block, beta, request)
    precision = 1 + request.frailty * observed[0].sum(axis=0)
    expected *= precision / (1 + request.frailty * expected[0].sum(axis=0))
    moments, contrast_count = [np.diag(power.sum(axis=1)) for power in expected], len(observed) - 1
    results = []
    for k in range(1, 1 + contrast_count) if request.contrasts is not None else [0]:
        powers, second_moments = [0], moments[0]
        if k:
            powers = [0, k]
            second_moments = np.block(
                [[moments[0], moments[k]], [moments[k], moments[k + contrast_count]]]
            )
        means = np.concatenate(expected[powers])
        rows = np.vstack([np.concatenate(observed[powers]) - means, expected[0].sum(axis=0)])
        information = second_moments - (means * (request.frailty / precision)) @ means.T
        reduced = layout.reduce_block(rows, keys, compute_gram_matrix)
        results.append((rows.sum(axis=1), information, reduced))
    return results


def _tabulate_clusters(
    block: RiskSetBlock, beta: Array, request: CellRequest
) -> tuple[Array, Array]:
    """Return (powers, cells, clusters): observed sums of 1 and z; expected of 1, z and z²."""
    risks, folding = block.compute_risks(request.event_type_index, beta), request.time_scale.folding
    assert folding is not None
    data, times = risks.data, risks.compute_positions(request.time_scale)
    contrasts = np.zeros((0, beta.shape[1])) if request.contrasts is None else request.contrasts
    bin_count, cluster_count = len(request.gaps) - 1, block.cluster_count
    shape = bin_count * (len(request.times) - 1), cluster_count
    event_bin = search_sorted(request.gaps[1:-1], folding.locate_positions(times.event)[1], "left")
    cell = search_sorted(request.times[1:-1], times.event, "left") * bin_count + event_bin
    counts = data.compute_weighted_counts()
    weights = np.vstack([counts, compute_event_columns(data, risks.indices, contrasts) * counts])
    index = cell * cluster_count + data.cluster.take(data.event_spell)
    observed = sum_by_index(index, weights, shape[0] * cluster_count).reshape(len(weights), *shape)
    expected = np.zeros((1 + 2 * len(contrasts), *shape))
    for cell_index, integrals in _iter_cell_integrals(request, times.start, times.stop):
        sums = [risks.compute_expected(integrals)]
        if len(contrasts):
            sums += [risks.compute_expected_columns(integrals, contrasts, k) for k in (1, 2)]
        expected[:, cell_index] = sum_by_index(data.cluster, np.vstack(sums), cluster_count)
    return observed, expected


def _iter_cell_integrals(
    request: CellRequest, start: Array, stop: Array
) -> Iterator[tuple[int, Array]]:
    """Yield each cell's index, and the null baseline's increment in it over each part."""
    folding, bin_count = request.time_scale.folding, len(request.gaps) - 1
    assert folding is not None
    # The baseline increases with the gap, so clipping its values clips the gaps to a bin.
    cumulative = request.cumulative_baseline
    located = [folding.locate_positions(positions) for positions in (start, stop, request.times)]
    located = [(piece, cumulative(gap)) for piece, gap in located]
    at_anchors, at_edges = cumulative(folding.anchor_gaps), cumulative(request.gaps)
    for gap_bin, (floor, ceiling) in enumerate(pairwise(at_edges)):
        by_piece = folding.cumulative_cycle_counts @ (at_anchors.clip(floor, ceiling) - floor)
        first, last, edges = (
            values.clip(floor, ceiling) - floor + by_piece.take(piece) for piece, values in located
        )
        for group, (low, high) in enumerate(pairwise(edges)):
            yield group * bin_count + gap_bin, last.clip(low, high) - first.clip(low, high)
