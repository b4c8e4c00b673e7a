"""The positions of times and events under the bases on a history's time column."""

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, iter_chunks
from polars_cyclic._data.event_blocks import EventBlock
from polars_cyclic._data.source import Dataset
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.knots import merge_key_sums
from polars_cyclic._design.positions import MAX_EXACT_ROWS
from polars_cyclic._time.axis import TimeAxis

# Above MAX_EXACT_ROWS events, positions are rounded to this many bins before knots are placed.
_POSITION_BINS = 2**17
_EVENT_CHUNK_SIZE = 1_000_000


def compute_positions(bases: tuple[Basis, ...], axis: TimeAxis, ticks: Array) -> Array:
    """Return each basis's position at the times that start at `ticks`, (bases, times)."""
    if not bases:
        return np.zeros((0, len(ticks)))
    expressions = {
        str(index): basis.compute_position(pl.first(), axis.dtype)
        for index, basis in enumerate(bases)
    }
    plan = axis.to_times(ticks).to_frame().lazy().select(**expressions)
    return np.array([series.to_numpy() for series in plan.collect(engine="in-memory")])


def tally_event_positions(dataset: Dataset, basis: Basis) -> tuple[Array, Array]:
    """Return the events' sorted distinct positions, and the number of events at each."""
    axis, summary = dataset.read_plan.axis, dataset.summary
    days = float(summary.last_tick - summary.first_tick) / axis.ticks_per_day
    is_rounded = summary.event_counts.sum() > MAX_EXACT_ROWS
    step = (1.0 if basis.cycle else days) / _POSITION_BINS if is_rounded else 0.0
    tally = np.zeros(0), np.zeros(0)
    for block_tally in dataset.blocks.map(_tally_block_positions, basis, axis, step):
        tally = merge_key_sums([tally, block_tally])
    return tally[0], tally[1].astype(np.int64)


def _tally_block_positions(
    block: EventBlock, basis: Basis, axis: TimeAxis, step: float
) -> tuple[Array, Array]:
    tally = np.zeros(0), np.zeros(0)
    for spells in block.event_types:
        for chunk in iter_chunks(len(spells.event_time), _EVENT_CHUNK_SIZE):
            ticks = spells.event_time[chunk] - int(axis.is_calendar)
            (positions,) = compute_positions((basis,), axis, ticks)
            positions = np.rint(positions / step) * step if step else positions
            tally = merge_key_sums([tally, (positions, spells.event_count[chunk])])
    return tally
