"""Sum events and exposure by calendar bin, without expanding spells by bins."""

import numpy as np

from polars_cyclic._arrays import Array, search_sorted, sum_by_index
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.time_scale import TimeScale


def tabulate_events(
    type_data: EventTypeData, time_scale: TimeScale, edges: Array, risk: Array | float = 1.0
) -> tuple[Array, Array]:
    """Return weighted events and exposure × `risk` by bin; `edges` are `time_scale` positions."""
    times = time_scale.compute_positions(type_data)
    start, stop = times.start, times.stop
    counts = type_data.compute_weighted_counts()
    exposure = integrate_between(
        edges, (start, stop), type_data.weight * risk, (start, stop, edges)
    )
    return count_between(edges, times.event, counts), exposure


def tabulate_types(
    block: EventBlock, time_scale: TimeScale, edges: Array
) -> tuple[tuple[Array, Array], ...]:
    return tuple(tabulate_events(type_data, time_scale, edges) for type_data in block.event_types)


def count_between(edges: Array, times: Array, counts: Array) -> Array:
    """The total count in each bin (edges[i], edges[i + 1]]."""
    return sum_by_index(search_sorted(edges, times, "left"), counts, len(edges) + 1)[1:-1]


def integrate_between(
    edges: Array, ends: tuple[Array, Array], risk: Array, antiderivative: tuple[Array, Array, Array]
) -> Array:
    """In each bin, the sum over spells of `risk` times the increase of a function.

    `ends` are the spells' starts and stops, and `antiderivative` is the function at the starts,
    the stops and the edges.
    """
    size, at_edges = len(edges) + 1, antiderivative[2]
    before = np.append(at_edges[:1], at_edges)
    open_risk, partial, overlapping_counts = np.zeros(size), np.zeros(size), np.zeros(size + 1)
    for sign, side, times, values in zip(
        (1, -1), ("right", "left"), ends, antiderivative, strict=False
    ):
        bins = search_sorted(edges, times, "right" if side == "right" else "left")
        open_risk += sign * sum_by_index(bins, risk, size)
        partial -= sign * sum_by_index(bins, risk * (values - before.take(bins)), size)
        overlapping_counts += sign * sum_by_index(bins + (sign < 0), risk > 0, size + 1)
    totals = open_risk.cumsum()[1:-1] * np.diff(at_edges) + partial[1:-1]
    # A bin that no spell overlaps must be exactly 0, despite rounding error.
    return np.asarray(np.where(overlapping_counts.cumsum()[1:-2] > 0.5, np.maximum(totals, 0), 0))
