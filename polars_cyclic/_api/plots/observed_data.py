"""Observed event counts of the subjects, groups and periods that a forecast chart shows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.binned_totals import tabulate_events
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.folding import find_cycle_edges
from polars_cyclic._time.resolved_cycle import ResolvedCycle


@dataclass(frozen=True, eq=False, kw_only=True)
class SubjectGroups:
    """The subjects of each panel."""

    keys: pl.DataFrame
    """One row per group, with no columns if there is only one."""
    ids: pl.Series | None
    """None if the forecast is for one subject, which is compared with the mean of all."""
    group_indices: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class ForecastWindow:
    """The span (first_tick, last_tick] of a forecast, and the periods that divide it."""

    axis: TimeAxis
    period: ResolvedCycle
    first_tick: Any
    last_tick: Any


def tabulate_observed(
    dataset: Dataset, groups: SubjectGroups, window: ForecastWindow, past_count: int
) -> pl.DataFrame:
    """Return the group keys, `type`, `time` and `observed` of each fully observed period.

    The periods are the forecast's, and the last `past_count` of the log before the forecast.
    """
    summary, types = dataset.summary, dataset.read_plan.types
    period, first, last = window.period, window.first_tick, window.last_tick
    tables = []
    past_stop = min(first, summary.last_tick)
    past_start = max(summary.first_tick, past_stop - int(past_count + 2) * period.length)
    spans = [(first, last, False)]
    if past_count and past_start < past_stop:
        spans.append((past_start, past_stop, True))
    for start, stop, is_past in spans:
        edges = find_cycle_edges(period, start, stop)
        if is_past:  # a partial period's total would not be comparable
            edges = edges[(edges >= start) & (edges <= stop)][-past_count - 1 :]
        starts, edges = edges[:-1], edges.clip(start, stop)
        is_covered = (edges[:-1] >= summary.first_tick) & (edges[1:] <= summary.last_tick)
        if not is_covered.any():
            continue
        events, exposure = dataset.blocks.sum(_sum_by_group, groups, edges)
        if groups.ids is None:
            with np.errstate(all="ignore"):
                events = events * np.diff(edges) / exposure
        type_indices, group_indices, bins = np.nonzero(is_covered & (exposure > 0))
        columns = groups.keys[group_indices].to_dict() if groups.keys.width else {}
        if types is not None:
            columns["type"] = pl.Series(types).gather(type_indices)
        columns["time"] = window.axis.to_times(starts[bins])
        columns["observed"] = pl.Series(events[type_indices, group_indices, bins], dtype=pl.Float64)
        tables.append(pl.DataFrame(columns))
    return pl.concat(tables) if tables else pl.DataFrame()


def _sum_by_group(block: EventBlock, groups: SubjectGroups, edges: Array) -> tuple[Array, Array]:
    """Return unweighted events and exposure, with shape (event types, groups, periods)."""
    if groups.ids is None:
        subject_groups = np.zeros(len(block.ids), np.intp)
    else:
        subject_groups = np.append(groups.group_indices, -1)[find_ids(groups.ids, block.ids)]
    totals = np.zeros((2, len(block.event_types), max(groups.keys.height, 1), len(edges) - 1))
    for type_index, group_index in np.ndindex(totals.shape[1:3]):
        type_data = block.event_types[type_index]
        is_member = subject_groups[type_data.subject] == group_index
        members = replace(type_data, weight=is_member.astype(float))
        totals[:, type_index, group_index] = tabulate_events(members, TimeScale(), edges)
    return totals[0], totals[1]
