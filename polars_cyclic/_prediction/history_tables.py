"""Observed and expected counts of a history, by bin, by subject, and by both."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, iter_chunks, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.subject_ids import find_ids
from polars_cyclic._prediction.exposure import ExposureGrid, GridWindows, split_intervals

_MAX_NODE_CELLS = 1 << 20


@dataclass(frozen=True, kw_only=True, eq=False)
class GridBlock:
    """One event type of a block of subjects, with times as positions on the grid."""

    ids: pl.Series
    subject: Array
    windows: GridWindows
    risk: Array
    weight: Array
    event_spell: Array
    event_bin: Array
    event_count: Array
    is_new_event: Array
    """Whether each event is later than the state that is being updated."""
    gradient_sum: Array
    """The sum over events of `BaseRate.build_log_gradient`."""

    def select_subjects(self, ids: pl.Series) -> tuple[Array, Array, Array]:
        """Return the index among `ids` of each spell's subject, and those spells and events."""
        indices = find_ids(ids, self.ids)[self.subject]
        return indices, np.flatnonzero(indices >= 0), np.flatnonzero(indices[self.event_spell] >= 0)


@dataclass(frozen=True, kw_only=True, eq=False)
class GridBlockSpec:
    exposure_grid: ExposureGrid
    event_type_index: int
    is_left_closed: bool
    is_interval_censored: bool
    known_until: Any = None
    """The last tick of the state that is being updated."""
    known_ids: pl.Series | None = None
    """Subjects whose history up to `known_until` is in that state, and is skipped."""


def build_grid_block(block: EventBlock, spec: GridBlockSpec) -> GridBlock:
    data, exposure_grid = block.event_types[spec.event_type_index], spec.exposure_grid
    base_rate, start = exposure_grid.base_rate, data.start
    event_spell, event_count = data.event_spell, data.event_count
    is_known = np.zeros(len(start), bool)
    if spec.known_ids is not None:
        is_known = (find_ids(spec.known_ids, block.ids) >= 0)[data.subject]
        start = np.where(is_known, np.clip(spec.known_until, start, data.stop), start)
    windows = GridWindows(
        start=exposure_grid.to_positions(start),
        stop=exposure_grid.to_positions(data.stop),
        profile_key=base_rate.build_profile_keys(data),
        origin=np.zeros_like(start) if data.origin is None else data.origin,
    )
    if spec.is_interval_censored:
        rows, event_bin, shares, is_new = _split_inspections(
            data.start[event_spell], data.stop[event_spell], spec
        )
        event_spell, event_count = event_spell[rows], event_count[rows] * shares
    else:
        is_new = np.ones(len(event_spell), bool)
        if spec.known_until is not None:
            is_new = data.event_time > spec.known_until
        event_bin = exposure_grid.grid.locate_events(
            data.event_time, is_left_closed=spec.is_left_closed
        )
        event_bin -= exposure_grid.first_bin
        if exposure_grid.first_bin > exposure_grid.grid.to_positions(start).min(initial=np.inf):
            event_count = event_count * (event_bin >= 0)  # older than the longest history
        # An event on the edge of its spell belongs to a bin that the spell covers.
        event_bin = np.minimum(event_bin, np.ceil(windows.stop).astype(np.intp)[event_spell] - 1)
        event_bin = np.maximum(event_bin, windows.start.astype(np.intp)[event_spell])
    if is_known.any():
        event_count = event_count * (is_new | ~is_known[event_spell])
    gradient = base_rate.build_log_gradient(data.z, *exposure_grid.compute_ages(windows))
    return GridBlock(
        ids=block.ids,
        subject=data.subject,
        windows=windows,
        risk=base_rate.compute_risk(data),
        weight=data.weight,
        event_spell=event_spell,
        event_bin=event_bin.clip(0, exposure_grid.bin_count - 1),
        event_count=event_count,
        is_new_event=is_new,
        gradient_sum=gradient @ (data.weight * sum_by_index(event_spell, event_count, len(start))),
    )


def _split_inspections(
    start: Array, stop: Array, spec: GridBlockSpec
) -> tuple[Array, Array, Array, Array]:
    """Cut inspection intervals at the edges of blocks and at `known_until`.

    Return each piece's interval, bin, share of the interval's length, and whether it is new.
    """
    exposure_grid = spec.exposure_grid
    blocks = exposure_grid.grid.compute_block_indices(exposure_grid.bins)
    edges = np.append(np.flatnonzero(np.diff(blocks, prepend=blocks[0] - 1)), len(blocks))
    known_end = 0.0
    if spec.known_until is not None:
        known_end = exposure_grid.to_positions(np.array([spec.known_until]))[0]
    lengths = exposure_grid.grid.to_positions(stop) - exposure_grid.grid.to_positions(start)
    rows, _, start, stop = split_intervals(
        exposure_grid.to_positions(start),
        exposure_grid.to_positions(stop),
        np.union1d(edges, [known_end]),
    )
    bins = ((start + stop) / 2).astype(np.intp)
    return rows, bins, divide_or_zero(stop - start, lengths[rows]), start >= known_end


def sum_observed(block: GridBlock, bin_count: int) -> tuple[Array, Array, Array]:
    """Return weighted new events by bin, `gradient_sum`, and the sums of weights and squares."""
    counts = block.event_count * block.is_new_event * block.weight[block.event_spell]
    weight_sums = np.array([block.weight.sum(), block.weight @ block.weight])
    return sum_by_index(block.event_bin, counts, bin_count), block.gradient_sum, weight_sums


def sum_exposure(
    block: GridBlock,
    exposure_grid: ExposureGrid,
    since: float,
    ids: pl.Series | None,
    multipliers: Array,
) -> Array:
    """Return the exposure by bin after the position `since`, with each subject's multiplier."""
    weights = block.risk * block.weight
    if ids is not None:
        weights = weights * np.append(multipliers, 1)[find_ids(ids, block.ids)][block.subject]
    windows = block.windows
    windows = replace(windows, start=np.clip(since, windows.start, windows.stop))
    sums = exposure_grid.sum_by_bin(windows, weights, np.zeros(len(weights), np.intp), 1)
    return np.asarray(sums[0])


def tabulate_subjects(block: GridBlock, exposure_grid: ExposureGrid, rates: Array) -> pl.DataFrame:
    """Return each subject's `id`, `observed` and `expected` events at the common `rates`."""
    expected = block.risk * exposure_grid.integrate_windows(block.windows, rates[None])
    size = len(block.ids)
    table = {
        "id": block.ids,
        "observed": sum_by_index(block.subject[block.event_spell], block.event_count, size),
        "expected": sum_by_index(block.subject, expected, size),
    }
    return pl.DataFrame(table).filter(np.bincount(block.subject, minlength=size) > 0)


def sum_panel(block: GridBlock, exposure_grid: ExposureGrid, ids: pl.Series) -> tuple[Array, Array]:
    """Return the events and the exposure of the subjects `ids`, with shape (subjects, bins)."""
    indices, spells, events = block.select_subjects(ids)
    cells = indices[block.event_spell[events]] * exposure_grid.bin_count + block.event_bin[events]
    observed = sum_by_index(cells, block.event_count[events], len(ids) * exposure_grid.bin_count)
    exposure = exposure_grid.sum_by_bin(
        block.windows.select_rows(spells), block.risk[spells], indices[spells], len(ids)
    )
    return observed.reshape(exposure.shape), exposure


def sum_nodes(
    block: GridBlock, exposure_grid: ExposureGrid, rates: Array, edges: Array, ids: pl.Series
) -> tuple[Array, Array]:
    """Return observed and expected events of `ids` between `edges`, as (nodes, subjects)."""
    indices, spells, events = block.select_subjects(ids)
    size = (len(edges) - 1) * len(ids)
    event_nodes = edges[1:-1].searchsorted(np.arange(exposure_grid.bin_count) + 0.5)[
        block.event_bin[events]
    ]
    cells = event_nodes * len(ids) + indices[block.event_spell[events]]
    observed, expected = sum_by_index(cells, block.event_count[events], size), np.zeros(size)
    for chunk in iter_chunks(len(spells), _MAX_NODE_CELLS // len(edges)):
        windows = block.windows.select_rows(spells[chunk])
        rows, nodes, start, stop = split_intervals(windows.start, windows.stop, edges)
        pieces, rows = (
            replace(windows.select_rows(rows), start=start, stop=stop),
            spells[chunk][rows],
        )
        integrals = block.risk[rows] * exposure_grid.integrate_windows(pieces, rates[None])
        expected += sum_by_index(nodes * len(ids) + indices[rows], integrals, size)
    return observed.reshape(-1, len(ids)), expected.reshape(-1, len(ids))
