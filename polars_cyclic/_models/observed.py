"""Events and exposure in each bin of each cycle, for comparison with a fitted curve."""

from collections.abc import Callable

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.binned_totals import count_between, integrate_between
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._time.folding import build_fold_table
from polars_cyclic._time.resolved_cycle import ResolvedCycle

type ExposureSplitter = Callable[[EventTypeData, TimeScale, Array], tuple[Array, Array, Array]]
"""Converts spells and their risks to the starts, stops and risks of intervals of constant risk."""


def keep_spells(
    data: EventTypeData, time_scale: TimeScale, risk: Array
) -> tuple[Array, Array, Array]:
    times = time_scale.compute_positions(data)
    return times.start, times.stop, risk


def build_observed_table(
    dataset: Dataset,
    event_type_index: int,
    cycle: ResolvedCycle,
    beta: Array,
    bins: int,
    split_exposure: ExposureSplitter,
) -> pl.DataFrame:
    """Return a row per bin with exposure. `beta` has a coefficient for each design column."""
    axis, summary = cycle.axis, dataset.summary
    folding = build_fold_table(cycle, summary.first_tick, summary.last_tick)
    bins = min(bins, int(np.diff(folding.renewals).min()))
    _limits.OUTPUT_ROWS.check_count(10 * bins * len(folding.renewals), "use fewer bins")
    time_scale, edges = (
        TimeScale(folding=folding, shifts=dataset.read_plan.shifts.get_folding_shifts(axis)),
        folding.split_cycles_evenly(bins),
    )
    events, exposure = dataset.blocks.sum(
        _tabulate_bins, event_type_index, time_scale, edges, beta, split_exposure
    )
    starts = np.repeat(folding.cycle_edges[:-1], bins)
    bin_index = np.tile(np.arange(bins), len(folding.renewals) - 1)
    table = {
        "cycle": axis.to_times(folding.to_ticks(starts)),
        "phase_from": bin_index / bins,
        "phase_to": (bin_index + 1) / bins,
        "events": events,
        "exposure": exposure / (cycle.steps_per_tick * axis.ticks_per_day),
    }
    return pl.DataFrame(table).filter(exposure > 0)


def _tabulate_bins(
    block: EventBlock,
    event_type_index: int,
    time_scale: TimeScale,
    edges: Array,
    beta: Array,
    split_exposure: ExposureSplitter,
) -> tuple[Array, Array]:
    data = block.event_types[event_type_index]
    risk = data.weight * np.exp((beta @ data.z + data.offset).clip(-600, 600))
    start, stop, risk = split_exposure(data, time_scale, risk)
    counts = data.compute_weighted_counts()
    events = count_between(edges, time_scale.compute_positions(data).event, counts)
    return events, integrate_between(edges, (start, stop), risk, (start, stop, edges))
