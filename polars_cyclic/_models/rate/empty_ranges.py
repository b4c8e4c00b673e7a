"""Ranges of the baseline in which no subject was at risk."""

from collections.abc import Iterator

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._time.folding import FoldTable


def classify_empty_ranges(
    points: Array, empty_slots: list[Array], folding: FoldTable | None
) -> tuple[Array, Array]:
    """Merge `empty_slots` into ranges; return those without an estimate, and the imputed ones.

    Gaps that the observed calendar did not contain, such as a leap day, are imputed: a row
    (start, stop, source) repeats the observed range of that length which starts at `source`.
    """
    infinity = np.inf if points.dtype.kind == "f" else 2**63 - 1
    if not len(points):
        return np.array([[-infinity, infinity]]), np.zeros((0, 3), points.dtype)
    before, after = np.array([[-infinity], points[:1]]), np.array([points[-1:], [infinity]])
    starts, stops = np.concatenate([before, *empty_slots, after], axis=1)
    is_range_start = np.append(True, starts[1:] > stops[:-1])
    empty_ranges = np.column_stack(
        [starts[is_range_start], stops[np.append(is_range_start[1:], True)]]
    )
    if folding is None or not folding.resolved_cycle.axis.is_calendar:
        return empty_ranges, np.zeros((0, 3), points.dtype)

    imputed_ranges, unobserved_ranges = [], empty_ranges
    for start, stop, source in _iter_imputable_ranges(folding, empty_ranges):
        if not len(_intersect_ranges(empty_ranges, source, source + stop - start)):
            imputed_ranges.append((start, stop, source))
            unobserved_ranges = np.concatenate(
                [
                    _intersect_ranges(unobserved_ranges, -infinity, start),
                    _intersect_ranges(unobserved_ranges, stop, infinity),
                ]
            )
    return unobserved_ranges, np.array(imputed_ranges, np.int64).reshape(-1, 3)


def _iter_imputable_ranges(
    folding: FoldTable, empty_ranges: Array
) -> Iterator[tuple[int, int, int]]:
    """Yield (start, stop, source) for the disjoint empty ranges that are due to the calendar."""
    cycle, day = folding.resolved_cycle, folding.resolved_cycle.axis.ticks_per_day
    optional_gaps = np.zeros((0, 3), np.int64)
    if cycle.alignment is not None:
        optional_gaps = cycle.alignment.list_optional_gaps()
    elif cycle.months:  # aligned by gap, the days beyond the longest observed cycle are missing
        lengths = np.diff(cycle.get_renewal(np.arange(48)))
        start, stop = int(empty_ranges[-1, 0]), int(lengths.max())
        if start in lengths and start < stop:
            yield start, stop, 2 * start - stop
    for slot_start, slot_stop, source in optional_gaps.tolist():
        for start, stop in _intersect_ranges(empty_ranges, slot_start, slot_stop).tolist():
            yield start, stop, source + start - slot_start
    # A change to daylight saving time skips an hour.
    jumps = set(zip(folding.stop_gaps[:-1].tolist(), folding.start_gaps[1:].tolist(), strict=True))
    for start, stop in empty_ranges[1:-1].tolist():
        is_optional = len(_intersect_ranges(optional_gaps[:, :2], start, stop)) > 0
        if (start, stop) in jumps and stop - start <= day and not is_optional:
            yield start, stop, 2 * start - stop


def _intersect_ranges(ranges: Array, start: float, stop: float) -> Array:
    clipped = ranges.clip(start, stop)
    return np.asarray(clipped[clipped[:, 0] < clipped[:, 1]])
