"""Split a history into one sample of spells and events for each event type and group."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, mark_run_starts, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.history_spec import EventHistorySpec, TimeBound
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.near_ties import snap_to_decimals
from polars_cyclic._data.source import open_history, require_events
from polars_cyclic._data.spell_groups import collect_groups, encode_groups
from polars_cyclic._errors import DataError
from polars_cyclic._execution.blocks import Blocks


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """The spells, sorted by subject, and the events of one event type and group in one block."""

    subject: Array
    start: Array
    stop: Array
    is_terminal: Array
    event_subject: Array
    event_time: Array
    event_count: Array

    @property
    def subject_count(self) -> int:
        return int(mark_run_starts(self.subject).sum())

    def locate_spells(self, times: Array) -> tuple[Array, Array]:
        """Return the range [first, end) of indices into `times` at which each spell is at risk."""
        return times.searchsorted(self.start, "right"), times.searchsorted(self.stop, "right")

    def count_risk_sets(self, times: Array) -> Array:
        """Return the subjects at risk, the events and the terminal events, of shape (3, times)."""
        (first, end), size = self.locate_spells(times), len(times)
        changes = np.bincount(first, minlength=size + 1) - np.bincount(end, minlength=size + 1)
        events = sum_by_index(times.searchsorted(self.event_time), self.event_count, size)
        deaths = np.bincount(end[self.is_terminal] - 1, minlength=size)
        return np.array([changes.cumsum()[:-1], events, deaths], float)


type SampleBlock = list[list[Sample]]
"""By event type, then by group."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupedSamples:
    read_plan: EventReadPlan
    groups: pl.DataFrame
    """The sorted values of the `by` columns; no columns for a single group."""
    blocks: Blocks[SampleBlock]

    @property
    def group_count(self) -> int:
        return max(self.groups.height, 1)

    @property
    def type_count(self) -> int:
        return len(self.read_plan.types or (None,))


@contextmanager
def open_samples(
    history_spec: EventHistorySpec, by: Sequence[str], origin: TimeBound | None, label: str
) -> Iterator[GroupedSamples]:
    if history_spec.event_schema.input_format == "counts":
        raise DataError(
            f"{label}() needs event times, and the history has only counts", "use fit_intensity"
        )
    columns = ModelColumns(origin=origin, passthrough_columns=tuple(by) or None)
    with open_history(history_spec, columns, label) as dataset:
        require_events(dataset.summary)
        groups = collect_groups(dataset)
        blocks = dataset.blocks.transform(_split_block, groups)
        yield GroupedSamples(read_plan=dataset.read_plan, groups=groups, blocks=blocks)


def _split_block(block: EventBlock, groups: pl.DataFrame) -> SampleBlock:
    samples = []
    for data in block.event_types:
        spell_group = encode_groups(block, data, groups)
        event_group = spell_group.take(data.event_spell)
        samples.append(
            [
                _select_sample(data, spell_group == group, event_group == group)
                for group in range(max(groups.height, 1))
            ]
        )
    return samples


def _select_sample(data: EventTypeData, spell_mask: Array, event_mask: Array) -> Sample:
    spells, event_spells = np.flatnonzero(spell_mask), data.event_spell[event_mask]

    def subtract_origin(ticks: Array, spell_indices: Array) -> Array:
        if data.origin is None:
            return ticks
        ages: Array = ticks - data.origin.take(spell_indices)
        return snap_to_decimals(ages) if ages.dtype.kind == "f" else ages

    is_terminal = np.zeros(len(data.start), bool) if data.is_terminal is None else data.is_terminal
    return Sample(
        subject=data.subject.take(spells),
        start=subtract_origin(data.start.take(spells), spells),
        stop=subtract_origin(data.stop.take(spells), spells),
        is_terminal=is_terminal.take(spells),
        event_subject=data.subject.take(event_spells),
        event_time=subtract_origin(data.event_time[event_mask], event_spells),
        event_count=data.event_count[event_mask],
    )
