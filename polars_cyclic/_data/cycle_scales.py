"""The time scale of each event type's cycle, aligned as the type's daily counts suggest."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from polars_cyclic._arrays import Array, search_sorted, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle
from polars_cyclic._time.folding import build_fold_table
from polars_cyclic._time.month_end import select_month_end_days
from polars_cyclic._time.resolved_cycle import resolve_cycle


def validate_cycles(dataset: Dataset, cycles: Sequence[Cycle | None]) -> None:
    """Raise if a cycle does not suit the time dtype, or does not cover the observed times."""
    axis, summary = dataset.read_plan.axis, dataset.summary
    for cycle in filter(None, dict.fromkeys(cycles)):
        build_fold_table(resolve_cycle(cycle, axis), summary.first_tick, summary.last_tick)


def build_cycle_scales(dataset: Dataset, cycles: Sequence[Cycle | None]) -> list[TimeScale]:
    """Return a time scale for each event type. Types with equal scales share one object."""
    axis, first, last = (
        dataset.read_plan.axis,
        dataset.summary.first_tick,
        dataset.summary.last_tick,
    )
    shifts = dataset.read_plan.shifts.get_folding_shifts(axis)

    @cache
    def count_daily_events() -> tuple[int, Array]:
        days = np.arange(first // axis.ticks_per_day - 1, last // axis.ticks_per_day + 2)
        edges = axis.to_day_starts(days)
        # Only whole days count: a partly observed month would bias the day-of-month profile.
        is_inside = (edges >= first) & (edges <= last)
        if is_inside.sum() < 2:
            return 0, np.zeros((len(cycles), 1))
        return int(days[is_inside][0]), dataset.blocks.sum(_count_by_day, axis, edges[is_inside])

    @cache
    def build_scale(cycle: Cycle | None, month_end_days: int | None) -> TimeScale:
        if cycle is None:
            return TimeScale()
        aligned_cycle = resolve_cycle(cycle, axis).align_dates(month_end_days)
        return TimeScale(folding=build_fold_table(aligned_cycle, first, last), shifts=shifts)

    scales = []
    for event_type_index, cycle in enumerate(cycles):
        month_end_days = None
        if cycle is not None and cycle.align == "date":
            months = resolve_cycle(cycle, axis).months
            first_day, counts = count_daily_events()
            month_end_days = select_month_end_days(months, first_day, counts[event_type_index])
        scales.append(build_scale(cycle, month_end_days))
    return scales


def _count_by_day(block: EventBlock, axis: TimeAxis, edges: Array) -> Array:
    """Return event types by days: the weighted events in (edges[i], edges[i + 1]]."""
    counts = []
    for data in block.event_types:
        if axis.time_zone is None:  # days have equal lengths, and division is faster than search
            bins = ((data.event_time - (edges[0] + 1)) // axis.ticks_per_day + 1).clip(
                0, len(edges)
            )
        else:
            bins = search_sorted(edges, data.event_time, "left")
        weights = data.compute_weighted_counts()
        counts.append(sum_by_index(bins, weights, len(edges) + 1)[1:-1])
    return np.array(counts)
