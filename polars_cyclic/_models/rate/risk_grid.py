"""A grid of times between which the risk set is constant, and the indices of spells on it.

Slot k is (points[k - 1], points[k]], and index j stands for the first j slots. The points are
calendar times, or gaps if the time scale has a cycle.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from polars_cyclic._arrays import (
    Array,
    argsort_by_group,
    iter_chunks,
    mark_run_starts,
    search_sorted,
    sort_unique,
    sum_by_index,
)
from polars_cyclic._data.event_blocks import EventTypeData
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._execution.blocks import BinnedSums
from polars_cyclic._execution.spill import SpillDirectory
from polars_cyclic._models.rate.segments import UNGROUPED, GroupSegments
from polars_cyclic._models.rate.spell_parts import SpellParts, TimeCells

CHUNK_SIZE = 1 << 17

type SignedSums = list[tuple[BinnedSums, int]]


@dataclass(frozen=True, eq=False, kw_only=True)
class RiskGrid:
    time_scale: TimeScale
    points: Array
    has_tie_groups: bool = False
    """Whether every event time is a point, and tied events are indexed for Efron's method."""
    time_cells: TimeCells | None = None
    """The scaled free columns of the terms of time; `start` is in positions of `time_scale`."""
    segments: GroupSegments = UNGROUPED

    @property
    def size(self) -> int:
        """The number of indices."""
        return len(self.points) + 1


@dataclass(frozen=True, eq=False, kw_only=True)
class FoldIndices:
    """The pieces of a `FoldTable` in which each part starts and stops."""

    first_piece: Array
    last_piece: Array
    cumulative_cycle_counts: Array
    anchors: Array
    """The grid index of each of `FoldTable.anchor_gaps`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PartColumns:
    """The spells' parts, and the terms of time on them."""

    parts: SpellParts
    z: Array
    """Shape (columns, parts)."""
    weight: Array
    event_part: Array
    """For each event, a part that lies in the event's cell."""


@dataclass(frozen=True, eq=False, kw_only=True)
class GridIndices:
    """One event type's parts and events on a grid. Without terms of time, a part is a spell.

    A part is at risk in the slots `entry:exit`, and in the whole pieces that `fold` counts.
    """

    entry: Array
    exit: Array
    event_slot: Array
    size: int
    fold: FoldIndices | None
    time_terms: PartColumns | None
    tied_part: Array
    tied_slot: Array
    """The part and slot of each distinct (spell, event time); empty without tie groups."""

    @staticmethod
    def from_event_type(data: EventTypeData, grid: RiskGrid) -> GridIndices:
        times, points = grid.time_scale.compute_positions(data), grid.points
        start, stop, event = times.start, times.stop, times.event
        tied_events = _find_distinct_events(data, event) if grid.has_tie_groups else np.arange(0)
        tied_part, time_terms, fold = data.event_spell.take(tied_events), None, None
        if grid.time_cells is not None:
            time_terms = _split_spells(data, grid.time_cells, start, stop, event, tied_events)
            start, stop = time_terms.parts.start, time_terms.parts.stop
            tied_part = np.arange(len(tied_events))
        if (folding := grid.time_scale.folding) is not None:
            (first_piece, start), (last_piece, stop), (_, event) = map(
                folding.locate_positions, (start, stop, event)
            )
            fold = FoldIndices(
                first_piece=first_piece,
                last_piece=last_piece,
                cumulative_cycle_counts=folding.cumulative_cycle_counts,
                anchors=search_sorted(points, folding.anchor_gaps, "right"),
            )
        event_slot = search_sorted(points, event, "left")
        return GridIndices(
            entry=search_sorted(points, start, "right"),
            exit=search_sorted(points, stop, "right"),
            event_slot=event_slot,
            size=grid.size,
            fold=fold,
            time_terms=time_terms,
            tied_part=tied_part,
            tied_slot=event_slot.take(tied_events),
        )

    def compute_changes(self, values: Array) -> SignedSums:
        """Return signed sums whose cumulative sum is the total of `values` at risk in each slot."""
        changes = [
            (BinnedSums.from_values(self.entry, values, self.size), 1),
            (BinnedSums.from_values(self.exit, values, self.size), -1),
        ]
        if (fold := self.fold) is not None:
            piece_count = len(fold.cumulative_cycle_counts)
            by_piece = sum_by_index(fold.first_piece, values, piece_count)
            by_piece -= sum_by_index(fold.last_piece, values, piece_count)
            by_anchor = by_piece @ fold.cumulative_cycle_counts
            changes.append((BinnedSums(values=by_anchor, bins=fold.anchors), 1))
        return changes

    def integrate(self, cumulative: Array) -> Array:
        """Return each part's increment of `cumulative`, which has shape (bands, ..., indices)."""
        bands = cumulative.take(self.exit, axis=-1) - cumulative.take(self.entry, axis=-1)
        if (fold := self.fold) is not None:
            by_piece = cumulative.take(fold.anchors, axis=-1) @ fold.cumulative_cycle_counts.T
            last, first = (by_piece.take(p, axis=-1) for p in (fold.last_piece, fold.first_piece))
            bands += last - first
        return np.asarray(bands[0] if len(bands) == 1 else bands.sum(axis=0))


def _find_distinct_events(data: EventTypeData, times: Array) -> Array:
    """Return the index of one event for each distinct pair of spell and time."""
    order = argsort_by_group(data.event_spell, times)
    if order is None:
        return np.flatnonzero(mark_run_starts(data.event_spell, times))
    return np.asarray(order[mark_run_starts(data.event_spell.take(order), times.take(order))])


def _split_spells(
    data: EventTypeData,
    cells: TimeCells,
    start: Array,
    stop: Array,
    event: Array,
    tied_events: Array,
) -> PartColumns:
    key = data.time_key
    event_key = None if key is None else key.take(data.event_spell)
    event_cell = cells.locate_cells(event_key, event, "left")
    # Efron's correction applies to one subject, so it needs a private part even in a whole cell.
    parts = SpellParts.from_spells(cells, key, start, stop).prepend_instants(
        data.event_spell[tied_events], event[tied_events], event_cell[tied_events]
    )
    part_of_cell = np.zeros(len(cells.start), np.intp)
    part_of_cell[parts.cell] = np.arange(len(parts.cell))
    return PartColumns(
        parts=parts,
        z=cells.z.take(parts.cell, axis=1),
        weight=cells.weight.take(parts.cell),
        event_part=part_of_cell.take(event_cell),
    )


def iter_grid_chunks(length: int, row_count: int = 1) -> Iterator[slice]:
    """Split a grid into chunks for which temporary arrays of `row_count` rows stay small."""
    return iter_chunks(length, CHUNK_SIZE // min(row_count, 32))


def find_event_points(
    event_types: Sequence[EventTypeData], time_scales: Sequence[TimeScale]
) -> list[Array]:
    """Return each event type's distinct event times on its time scale."""
    return [
        sort_unique(fold_positions(time_scale, time_scale.compute_positions(data).event))
        for data, time_scale in zip(event_types, time_scales, strict=True)
    ]


def find_spell_points(
    event_types: Sequence[EventTypeData], time_scales: Sequence[TimeScale]
) -> list[Array]:
    """Return the distinct points at which each event type's spells enter or leave the risk set."""
    points: list[Array] = []
    for index, (data, time_scale) in enumerate(zip(event_types, time_scales, strict=True)):
        folding = time_scale.folding
        has_same_spells = index > 0 and data.start is event_types[index - 1].start
        if has_same_spells and folding is time_scales[index - 1].folding:
            points.append(points[-1])
            continue
        spells = replace(data, event_time=data.event_time[:0], event_spell=data.event_spell[:0])
        times = time_scale.compute_positions(spells)
        edges = [fold_positions(time_scale, ends) for ends in (times.start, times.stop)]
        anchors = [] if folding is None else [folding.anchor_gaps]
        points.append(sort_unique(np.concatenate(edges + anchors)))
    return points


def fold_positions(time_scale: TimeScale, positions: Array) -> Array:
    folding = time_scale.folding
    return positions if folding is None else folding.locate_positions(positions)[1]


def merge_grid_points(parts: Iterable[list[Array]], spill: SpillDirectory) -> list[Array]:
    """Return each event type's distinct points over all `parts`, spilling the arrays to disk."""
    iterator = iter(parts)
    parts_by_type = [[points] for points in next(iterator)]
    for part in iterator:
        for type_parts, points in zip(parts_by_type, part, strict=True):
            type_parts.append(spill.store_array(points))
    return [_merge_distinct(type_parts, spill) for type_parts in parts_by_type]


def _merge_distinct(parts: list[Array], spill: SpillDirectory) -> Array:
    if len(parts) == 1:
        return parts[0]
    points = spill.allocate_zeros((sum(map(len, parts)),), parts[0].dtype)
    np.concatenate(parts, out=points)
    points.sort()
    size = 0
    for chunk in iter_grid_chunks(len(points)):
        distinct = points[chunk][mark_run_starts(points[chunk])]
        if size and distinct[0] == points[size - 1]:
            distinct = distinct[1:]
        points[size : size + len(distinct)] = distinct
        size += len(distinct)
    return points[:size]


def accumulate_in_place(changes: Array) -> Array:
    """Replace `changes` by its cumulative sums along the last axis, and return it."""
    if changes.shape[-1] <= CHUNK_SIZE:
        return changes.cumsum(axis=-1, out=changes)
    for chunk in iter_grid_chunks(changes.shape[-1]):
        if chunk.start:
            changes[..., chunk.start] += changes[..., chunk.start - 1]
        changes[..., chunk].cumsum(axis=-1, out=changes[..., chunk])
    return changes
