"""Spells by stratum: split at events, on another time scale, and separated or stacked."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polars_cyclic._arrays import (
    Array,
    argsort_by_group,
    cumsum_within_runs,
    mark_run_starts,
    search_sorted,
)
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._data.strata import Stratification

EVENT_NUMBER_BASE = 1 << 30
"""A stratum's code is its level times this, plus the number of earlier events."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ElapsedTime:
    """How ticks become the time since a subject's entry or last event."""

    entry_shift: int
    """1 for datetimes: an event at the instant of entry ends one tick after it."""
    factor: int
    digits: int | None
    """The decimals to which numbers are rounded, so that subtraction does not break ties."""

    @staticmethod
    def get_digits(magnitude: float) -> int:
        return 13 - math.floor(math.log10(magnitude))

    def subtract_origin(self, ticks: Array, origin: Array) -> Array:
        elapsed = (ticks - origin) * self.factor
        return np.asarray(elapsed if self.digits is None else elapsed.round(self.digits))


@dataclass(frozen=True, eq=False, kw_only=True)
class StackedAxis:
    """An integer axis on which the strata occupy consecutive ranges, so one grid serves all."""

    times: Array
    """All distinct times. A position is stratum × len(times) + the index of a time."""

    def stack_strata(self, data: EventTypeData, stratum: Array) -> EventTypeData:
        shift = stratum * len(self.times)
        return replace(
            data,
            start=search_sorted(self.times, data.start, "left") + shift,
            stop=search_sorted(self.times, data.stop, "left") + shift,
            event_time=search_sorted(self.times, data.event_time, "left") + shift[data.event_spell],
        )

    def restore_times(self, positions: Array) -> Array:
        return np.asarray(self.times.take(positions % len(self.times)))


def assign_strata(
    data: EventTypeData, stratification: Stratification, elapsed: ElapsedTime
) -> tuple[EventTypeData, Array]:
    """Return the spells on the model's time scale, and their codes.

    If there are stratum variables, row 0 of `data.z` holds their level, and is removed.
    """
    number, scale = stratification.event_number, stratification.time_scale
    counts = np.zeros(len(data.start))
    if number is not None or scale == "since_event":
        data = _split_at_events(data)
        counts = data.count_events_by_spell()
    codes, is_first = np.zeros(len(counts), np.int64), mark_run_starts(data.subject)
    if stratification.variables:
        codes, data = data.z[0].astype(np.int64) * EVENT_NUMBER_BASE, replace(data, z=data.z[1:])
    if number is not None:
        earlier = np.rint(cumsum_within_runs(counts, is_first) - counts).astype(np.int64)
        codes += np.minimum(earlier, (number.maximum or EVENT_NUMBER_BASE) - 1)
    if scale == "calendar":
        return data, codes
    is_reset = is_first | (np.roll(counts, 1) > 0) if scale == "since_event" else is_first
    origin = np.where(is_first, data.start + elapsed.entry_shift, np.roll(data.stop, 1))
    origin = origin[np.maximum.accumulate(np.where(is_reset, np.arange(len(counts)), 0))]
    start, stop = (
        elapsed.subtract_origin(data.start, origin),
        elapsed.subtract_origin(data.stop, origin),
    )
    event_time = elapsed.subtract_origin(data.event_time, origin[data.event_spell])
    if elapsed.digits is not None:  # Rounding must not move an event or a stop onto the start.
        earliest = np.nextafter(start, np.inf)
        stop, event_time = (
            np.maximum(stop, earliest),
            np.maximum(event_time, earliest[data.event_spell]),
        )
    return replace(data, start=start, stop=stop, event_time=event_time), codes


def separate_strata(data: EventTypeData, stratum: Array, count: int) -> list[EventTypeData]:
    """Return the spells and events of each of the strata 0 to `count` - 1."""
    spell_order, event_stratum = stratum.argsort(kind="stable"), stratum[data.event_spell]
    spell_groups = np.split(spell_order, np.bincount(stratum, minlength=count).cumsum()[:-1])
    event_ends = np.bincount(event_stratum, minlength=count).cumsum()[:-1]
    event_groups = np.split(event_stratum.argsort(kind="stable"), event_ends)
    new_index, parts = np.empty(len(stratum), np.intp), []
    for spells, events in zip(spell_groups, event_groups, strict=True):
        new_index[spells] = np.arange(len(spells))
        parts.append(
            replace(
                data,
                **take_spell_fields(data, spells),
                event_spell=new_index[data.event_spell[events]],
                event_time=data.event_time[events],
                event_count=data.event_count[events],
            )
        )
    return parts


def take_spell_fields(data: EventTypeData, spells: Array) -> dict[str, Any]:
    return {
        name: values.take(spells, axis=-1)
        for name, values in vars(data).items()
        if values is not None and not name.startswith("event_")
    }


def _split_at_events(data: EventTypeData) -> EventTypeData:
    """Return spells whose events are all at their stop."""
    order = argsort_by_group(data.event_spell, data.event_time)
    order = np.arange(len(data.event_spell)) if order is None else order
    spell, time = data.event_spell[order], data.event_time[order]
    is_last_at_time = mark_run_starts(spell[::-1], time[::-1])[::-1]
    is_cut = is_last_at_time & (time < data.stop[spell])
    piece = spell + is_cut.cumsum() - is_cut
    piece_counts = 1 + np.bincount(spell[is_cut], minlength=len(data.start))
    fields = take_spell_fields(data, np.arange(len(data.start)).repeat(piece_counts))
    fields["stop"][piece[is_cut]] = fields["start"][piece[is_cut] + 1] = time[is_cut]
    return replace(
        data, **fields, event_spell=piece, event_time=time, event_count=data.event_count[order]
    )
