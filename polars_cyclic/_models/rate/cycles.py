"""Observed and expected events in each past cycle, in parts of cycles, and in each cluster."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from polars_cyclic._arrays import Array, sum_by_index
from polars_cyclic._data.binned_totals import count_between, integrate_between
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._inference.overdispersion import (
    CycleOverdispersion,
    estimate_frailty_variance,
    sum_cluster_moments,
)
from polars_cyclic._models.rate.baseline import RateBaseline
from polars_cyclic._models.rate.baseline_estimator import BaselineEstimator
from polars_cyclic._models.rate.risk_block import RiskSetBlock
from polars_cyclic._time.folding import FoldTable

_MAX_PARTS, _MAX_CELLS = 256, 1 << 16


def extend_over_cycles(
    folding: FoldTable | None, function: Callable[[Array], Array], positions: Array
) -> Array:
    """Equation (5): extend a cumulative `function` of the gap to positions in any cycle."""
    if folding is None:
        return function(positions)
    piece, gap = folding.locate_positions(positions)
    by_piece = folding.cumulative_cycle_counts @ function(folding.anchor_gaps)
    return np.asarray(function(gap) + by_piece.take(piece))


def estimate_overdispersions(estimator: BaselineEstimator) -> tuple[CycleOverdispersion, ...]:
    model, foldings = estimator.model, [time_scale.folding for time_scale in estimator.time_scales]
    edges = [
        None if folding is None else folding.split_cycles_evenly(_choose_part_count(folding))
        for folding in foldings
    ]
    tables = estimator.blocks.sum(
        _tabulate_cycles,
        estimator.time_scales,
        edges,
        estimator.baselines,
        model.split_coefficients(),
    )
    overdispersions = []
    for event_type_index, (folding, (observed, expected, sums)) in enumerate(
        zip(foldings, tables, strict=True)
    ):
        parameter_indices = model.get_parameter_indices(event_type_index)
        length, starts = 1.0, np.array([estimator.summary.first_tick])
        if folding is not None:
            length, starts = (
                folding.resolved_cycle.length,
                folding.to_ticks(folding.cycle_edges[:-1]),
            )
        observed, expected = observed.reshape(len(starts), -1), expected.reshape(len(starts), -1)
        overdispersion = CycleOverdispersion.from_counts(
            length,
            starts,
            observed,
            expected,
            estimate_frailty_variance(sums, 1 + len(parameter_indices)),
            free_shape=True,
        )
        overdispersions.append(overdispersion)
    return tuple(overdispersions)


def _choose_part_count(folding: FoldTable) -> int:
    max_parts = min(
        _MAX_PARTS, _MAX_CELLS // len(folding.renewals), int(np.diff(folding.renewals).min())
    )
    return 1 << (max(max_parts, 1).bit_length() - 1)


def _tabulate_cycles(
    block: RiskSetBlock,
    time_scales: Sequence[TimeScale],
    edges: Sequence[Array | None],
    baselines: Sequence[RateBaseline],
    betas: Sequence[Array],
) -> tuple[tuple[Array, Array, Array], ...]:
    """Return by event type: observed and expected between `edges`, and sums over clusters."""
    tables = []
    for risks, time_scale, type_edges, baseline in zip(
        block.iter_risks(betas), time_scales, edges, baselines, strict=True
    ):
        data, times = risks.data, risks.compute_positions(time_scale)
        cumulative = partial(extend_over_cycles, time_scale.folding, baseline.evaluate)
        first, last = cumulative(times.start), cumulative(times.stop)
        counts = data.compute_weighted_counts()
        spell_expected = risks.compute_expected(last - first)
        sums = sum_cluster_moments(
            sum_by_index(data.cluster.take(data.event_spell), counts, block.cluster_count),
            sum_by_index(data.cluster, spell_expected[0], block.cluster_count),
        )
        if type_edges is None:
            tables.append((np.zeros(1), np.zeros(1), sums))
            continue
        expected = integrate_between(
            type_edges,
            (times.start, times.stop),
            risks.compute_part_risks()[0],
            (first, last, cumulative(type_edges)),
        )
        tables.append((count_between(type_edges, times.event, counts), expected, sums))
    return tuple(tables)
