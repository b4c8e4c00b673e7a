"""A time range split into pieces, on each of which the gap increases at the rate of time.

A piece ends at each renewal, each change of the UTC offset, and each jump of a date alignment.
Positions are integers: ticks or, for numbers, the decimal steps of `ResolvedCycle`.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, expand_counts, mark_run_starts, search_sorted, sort_unique
from polars_cyclic._errors import DataError
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.resolved_cycle import RENEWALS_HINT, ResolvedCycle


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldTable:
    resolved_cycle: ResolvedCycle
    first_cycle_number: int
    """The number of this table's first cycle, counted from the origin."""
    renewals: Array
    """Wall-clock positions of the renewals."""
    edges: Array
    """Piece i is (edges[i], edges[i + 1]]."""
    start_gaps: Array
    """The gap at which each piece begins."""
    cycle_indices: Array
    """The cycle of each piece."""

    def to_positions(self, ticks: Array) -> Array:
        return _convert_to_positions(self.resolved_cycle, self.first_cycle_number, ticks)

    def to_ticks(self, position: Array) -> Array:
        """Invert `to_positions`."""
        cycle = self.resolved_cycle
        if cycle.axis.time_kind != "number":
            return position
        if cycle.listed_renewals is not None:
            return np.asarray(cycle.origin + position / cycle.steps_per_tick)
        cycle_count, steps = np.divmod(position, cycle.steps_per_cycle)
        renewal = cycle.get_renewal(cycle_count + self.first_cycle_number)
        return np.asarray(renewal + steps / cycle.steps_per_tick)

    def locate_positions(self, position: Array) -> tuple[Array, Array]:
        """Return the piece and the gap of each position. An edge belongs to the earlier piece."""
        piece = search_sorted(self.edges[1:-1], position, "left")
        return piece, position + (self.start_gaps - self.edges[:-1]).take(piece)

    @cached_property
    def stop_gaps(self) -> Array:
        """The gap at which each piece ends."""
        return np.asarray(self.start_gaps + np.diff(self.edges))

    @cached_property
    def anchor_gaps(self) -> Array:
        """The distinct gaps at which pieces begin or end."""
        return sort_unique(np.concatenate([self.start_gaps, self.stop_gaps]))

    @cached_property
    def cumulative_cycle_counts(self) -> Array:
        """A matrix C of pieces by anchors, which sums a cumulative function over earlier pieces.

        If F accumulates over the gap, its total from the start of the table to a position is
        `F(gap) + C[piece] @ F(anchor_gaps)`. A spell therefore needs no row for each cycle.
        """
        pieces = np.arange(len(self.start_gaps))
        _limits.CYCLE_SHAPES.check_count(len(pieces) * len(self.anchor_gaps), "round the renewals")
        counts = np.zeros((len(pieces), len(self.anchor_gaps)))
        counts[pieces, self.anchor_gaps.searchsorted(self.start_gaps)] -= 1
        counts[pieces[1:], self.anchor_gaps.searchsorted(self.stop_gaps[:-1])] += 1
        return counts.cumsum(axis=0)

    @cached_property
    def cycle_edges(self) -> Array:
        """The position at which each cycle first begins, and the end of the last."""
        running_maximum = np.maximum.accumulate(self.cycle_indices)
        return np.asarray(self.edges[running_maximum.searchsorted(np.arange(len(self.renewals)))])

    def split_cycles_evenly(self, count: int) -> Array:
        """Return the edges that split every cycle into `count` equal parts of elapsed time."""
        edges = self.cycle_edges
        offsets = np.rint(np.diff(edges)[:, None] * (np.arange(count) / count)).astype(np.int64)
        return np.append(edges[:-1, None] + offsets, edges[-1])


def build_fold_table(resolved_cycle: ResolvedCycle, start: Any, stop: Any) -> FoldTable:
    """Return the pieces of the whole cycles that cover the ticks (start, stop]."""
    axis, cycle_numbers = resolved_cycle.axis, _list_cycle_numbers(resolved_cycle, start, stop)
    first_number = int(cycle_numbers[0])
    renewals = _convert_to_positions(
        resolved_cycle, first_number, resolved_cycle.get_renewal(cycle_numbers)
    )
    wall_edges, wall_gaps = _list_wall_pieces(resolved_cycle, renewals)
    edges, wall_starts, start_gaps = wall_edges, wall_edges[:-1], wall_gaps
    if axis.time_zone is not None:
        edges, wall_starts = _find_zoned_edges(axis, wall_edges)
        piece = wall_edges.searchsorted(wall_starts, "right") - 1
        start_gaps = wall_gaps[piece] + wall_starts - wall_edges[piece]
    fold_table = FoldTable(
        resolved_cycle=resolved_cycle,
        first_cycle_number=first_number,
        renewals=renewals,
        edges=edges,
        start_gaps=start_gaps,
        cycle_indices=renewals.searchsorted(wall_starts, "right") - 1,
    )
    low, high = fold_table.to_positions(np.array([start, stop]))
    if low < edges[0] or high > edges[-1]:
        bounds = axis.to_times(np.array([start, stop]))
        raise DataError(
            f"the times from {bounds[0]} to {bounds[1]} go beyond {resolved_cycle.cycle}",
            RENEWALS_HINT,
        )
    return fold_table


def _list_cycle_numbers(resolved_cycle: ResolvedCycle, start: Any, stop: Any) -> Array:
    """Return the numbers of consecutive renewals from before `start` to after `stop`."""
    if resolved_cycle.listed_renewals is not None:
        return np.arange(len(resolved_cycle.listed_renewals))
    cycle, axis, length = resolved_cycle.cycle, resolved_cycle.axis, resolved_cycle.length
    _limits.CYCLES.check_count(
        (float(stop) - float(start)) / length,
        f"check that {cycle} is in the data's unit, and that no time is a placeholder",
    )
    margin = length + (axis.ticks_per_day if axis.time_zone else 0)
    first = math.floor((float(start) - resolved_cycle.origin - margin) / length)
    if abs(first) > 2**52:
        raise DataError(f"the times are too large to be folded by {cycle}")
    return np.arange(first, math.ceil((float(stop) - resolved_cycle.origin + margin) / length) + 1)


def _list_wall_pieces(resolved_cycle: ResolvedCycle, renewals: Array) -> tuple[Array, Array]:
    """Return the edges of the pieces on the wall clock, and the gap at the start of each."""
    alignment = resolved_cycle.alignment
    if alignment is None:
        return renewals, np.zeros(len(renewals) - 1, renewals.dtype)
    breakpoints = alignment.list_breakpoints(renewals[0], renewals[-1])
    starts = sort_unique(np.append(renewals[:-1], breakpoints))
    gaps = alignment.compute_gaps(starts)
    keep_mask = mark_run_starts(gaps - starts, renewals.searchsorted(starts, "right"))
    return np.append(starts[keep_mask], renewals[-1]), gaps[keep_mask]


def _convert_to_positions(cycle: ResolvedCycle, first_number: int, ticks: Array) -> Array:
    if cycle.axis.time_kind != "number":
        return ticks
    if cycle.listed_renewals is not None:
        steps = np.rint((ticks - cycle.origin) * cycle.steps_per_tick)
        return np.asarray(steps.clip(-4e18, 4e18), np.int64)
    cycle_count, steps = cycle.split_cycles(ticks)
    cycle_index = (cycle_count - first_number).astype(np.int64)
    return np.asarray(cycle_index * cycle.steps_per_cycle + steps.astype(np.int64))


def _find_zoned_edges(axis: TimeAxis, wall_edges: Array) -> tuple[Array, Array]:
    """Return the edges of the pieces in elapsed time, and the wall clock at the start of each."""
    first, last = wall_edges[[0, -1]].tolist()
    changes, offsets = _find_offset_changes(
        axis, first // axis.ticks_per_day - 2, last // axis.ticks_per_day + 2
    )
    # A wall-clock edge occurs once for each UTC offset under which the clock shows it.
    low = wall_edges.searchsorted(changes[:-1] + offsets)
    offset_index, rank = expand_counts(wall_edges.searchsorted(changes[1:] + offsets) - low)
    occurrences = wall_edges[low[offset_index] + rank] - offsets[offset_index]
    edges = sort_unique(np.concatenate([occurrences, changes]))
    wall_starts = edges[:-1] + offsets[changes.searchsorted(edges[:-1], "right") - 1]
    begin, end = np.flatnonzero((wall_starts >= first) & (wall_starts < last))[[0, -1]]
    return edges[begin : end + 2], wall_starts[begin : end + 1].clip(first, last - 1)


@lru_cache(maxsize=16)
def _find_offset_changes(axis: TimeAxis, first_day: int, last_day: int) -> tuple[Array, Array]:
    """Return the ticks that bound the intervals of constant UTC offset, and those offsets."""

    def get_utc_offset(ticks: Array) -> Array:
        wall = pl.DataFrame({"ticks": ticks}).select(axis.to_wall_clock(pl.col("ticks")))
        return np.asarray(wall.to_series().to_numpy() - ticks)

    days = np.arange(first_day, last_day + 1) * axis.ticks_per_day
    daily = get_utc_offset(days)
    changed = np.flatnonzero(np.diff(daily))
    second = axis.ticks_per_day // 86_400
    low, high = days[changed] // second, days[changed + 1] // second
    while (high - low > 1).any():
        middle = (low + high) // 2
        before = get_utc_offset(middle * second) == daily[changed]
        low, high = np.where(before, middle, low), np.where(before, high, middle)
    return np.concatenate([days[:1], high * second, days[-1:]]), daily[np.append(0, changed + 1)]


def find_cycle_edges(resolved_cycle: ResolvedCycle, first: Any, last: Any) -> Array:
    """Return the renewals, in ticks, that bound the cycles overlapping (first, last]."""
    fold_table = build_fold_table(resolved_cycle, first, last)
    edges, (low, high) = fold_table.cycle_edges, fold_table.to_positions(np.array([first, last]))
    begin = min(edges.searchsorted(low, "right") - 1, len(edges) - 2)
    return fold_table.to_ticks(edges[begin : max(edges.searchsorted(high), begin + 1) + 1])


def repeat_phases(cycle: ResolvedCycle, phases: Array, first: Any, last: Any) -> Array:
    """Return the ticks of these phases in each cycle that overlaps (first, last]."""
    table = build_fold_table(cycle, first, last)
    gaps = np.outer(np.diff(table.renewals)[table.cycle_indices], phases)
    if cycle.axis.time_kind != "number":
        gaps = np.ceil(gaps - 1e-3).astype(np.int64)
    gaps = gaps.clip(table.start_gaps[:, None], table.stop_gaps[:, None])
    return table.to_ticks((gaps + (table.edges[:-1] - table.start_gaps)[:, None]).ravel())
