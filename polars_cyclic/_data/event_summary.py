"""Counts, ranges and moments of a history, computed by block and then merged."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.validation import ValidationReport
from polars_cyclic._design.scaling import DesignMoments
from polars_cyclic._execution.blocks import sum_results

_MAX_COUNT_ROW_DAYS = 100 * 365


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """Counts, ranges and moments of a history."""

    subject_count: int
    cluster_count: int
    spell_count: int
    dropped_event_count: int
    event_counts: Array
    """Shape (event types,)."""
    event_column_sums: Array
    """Shape (event types, design columns): the sum of each column over the events."""
    is_binary: Array
    """Which design columns hold only 0 and 1."""
    first_tick: Any
    last_tick: Any
    """The earliest start and the latest stop; None without exposure."""
    event_range: tuple[Any, Any] | None
    """The ticks of the first and the last event; None without events."""
    moments: list[DesignMoments]
    cluster_offsets: dict[int, int]
    """By block fingerprint, the global index of the block's first cluster."""
    fingerprint: int


def summarize_block(
    block: EventBlock, read_plan: EventReadPlan
) -> tuple[ValidationReport, DatasetSummary]:
    event_types, design = block.event_types, read_plan.model_columns.design
    spell_events = [data.count_events_by_spell() for data in event_types]
    exposures = [data for data in block.distinct_exposures if len(data.start)]
    moments = [DesignMoments.from_matrix(design, data.z) for data in exposures]
    is_binary = np.ones(len(design.column_names), bool)
    for data, part in zip(exposures, moments, strict=True):
        is_binary &= ((part.minimum == 0) | (part.minimum == 1)) & (
            (part.maximum == 0) | (part.maximum == 1)
        )
        if is_binary.any():
            is_binary[is_binary] = (data.z[is_binary] == (data.z[is_binary] > 0)).all(axis=1)
    return block.report, DatasetSummary(
        subject_count=block.subject_count,
        cluster_count=block.cluster_count,
        spell_count=sum(len(data.start) for data in event_types),
        dropped_event_count=block.dropped_event_count,
        event_counts=np.array([counts.sum() for counts in spell_events]),
        event_column_sums=np.array(
            [data.z @ counts for data, counts in zip(event_types, spell_events, strict=True)]
        ),
        is_binary=is_binary,
        first_tick=min((data.start.min() for data in exposures), default=None),
        last_tick=max((data.stop.max() for data in exposures), default=None),
        event_range=_merge_ranges(
            (
                _find_earliest_event_ticks(data, read_plan).min(),
                data.event_time.max(),
            )
            for data in event_types
            if len(data.event_time)
        ),
        moments=moments,
        cluster_offsets={block.fingerprint: 0},
        fingerprint=block.fingerprint,
    )


_SUMMED_FIELDS = (
    "subject_count",
    "cluster_count",
    "spell_count",
    "dropped_event_count",
    "event_counts",
    "event_column_sums",
)


def merge_summaries(parts: Sequence[DatasetSummary]) -> DatasetSummary:
    if len(parts) == 1:
        return parts[0]
    offsets = accumulate((part.cluster_count for part in parts), initial=0)
    return DatasetSummary(
        **{name: sum_results(getattr(part, name) for part in parts) for name in _SUMMED_FIELDS},
        is_binary=np.all([part.is_binary for part in parts], axis=0),
        first_tick=min((part.first_tick for part in parts if part.spell_count), default=None),
        last_tick=max((part.last_tick for part in parts if part.spell_count), default=None),
        event_range=_merge_ranges(part.event_range for part in parts if part.event_range),
        moments=[moments for part in parts for moments in part.moments],
        cluster_offsets=dict(zip((part.fingerprint for part in parts), offsets, strict=False)),
        fingerprint=sum(part.fingerprint for part in parts) % 2**64,
    )


def _find_earliest_event_ticks(data: EventTypeData, read_plan: EventReadPlan) -> Array:
    """A count's events may be as early as its row's start, unless that is a placeholder."""
    if read_plan.event_schema.input_format != "counts":
        return data.event_time
    start, axis = data.start.take(data.event_spell), read_plan.axis
    is_placeholder = axis.is_calendar & (
        data.event_time / axis.ticks_per_day - start / axis.ticks_per_day > _MAX_COUNT_ROW_DAYS
    )
    return np.asarray(np.where(is_placeholder, data.event_time, start))


def _merge_ranges(ranges: Iterable[tuple[Any, Any]]) -> tuple[Any, Any] | None:
    ends = list(zip(*ranges, strict=True))
    return (min(ends[0]), max(ends[1])) if ends else None
