"""Find partitions of a log that were loaded more than once.

Equal rows are valid events, so only a whole period or subject in which every row has a multiple
of two (or three) copies is reported, and only if that is unlikely to be chance.
"""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, mark_run_starts, search_sorted
from polars_cyclic._data.empty_stretches import build_bin_edges, format_period
from polars_cyclic._data.event_plan import ROW_HASH
from polars_cyclic._execution.blocks import Blocks
from polars_cyclic._time.axis import TimeAxis

_COPY_COUNTS = {2: "twice", 3: "three times"}
# The chance of a false report in one log is about exp(-14), or 1e-6.
_LOG_THRESHOLD = 14


def find_repeated_partitions(
    tables: Blocks[tuple[pl.DataFrame, ...]], axis: TimeAxis, has_ids: bool
) -> Iterator[tuple[str | None, str]]:
    """Yield the subject id (or None for a period) and the description of each repetition."""
    ranges = pl.concat(tables.map(_get_time_range))
    first, last = ranges["first"].min(), ranges["last"].max()
    if first is None:
        return
    edges = build_bin_edges(axis, first, last)
    bin_parts, subject_parts = zip(*tables.map(_count_copies, edges), strict=True)
    bins = pl.concat(bin_parts).group_by("bin").sum().sort("bin")
    subjects = pl.concat(subject_parts)
    for copy_count, adverb in _COPY_COUNTS.items():
        row_counts, repeated = bins["rows"].to_numpy(), bins[f"copies{copy_count}"].to_numpy()
        is_repeated = repeated == row_counts
        run_starts = np.flatnonzero(mark_run_starts(is_repeated))
        run_stops = np.append(run_starts[1:], len(row_counts))
        run_rows = np.add.reduceat(row_counts, run_starts)
        is_reported = is_repeated[run_starts] & _is_unlikely(
            run_rows, row_counts, repeated, len(row_counts)
        )
        for start, stop, rows in zip(
            run_starts[is_reported], run_stops[is_reported], run_rows[is_reported], strict=True
        ):
            ends = edges[[bins["bin"][int(start)] - 1, bins["bin"][int(stop) - 1]]]
            period = format_period(axis, *ends)
            yield None, f"all {rows:,} distinct rows {period} occur {adverb}"
        if has_ids and not is_reported.any():
            subject_rows = subjects["rows"].to_numpy()
            is_reported = subjects[f"copies{copy_count}"].to_numpy() == subject_rows
            is_reported &= _is_unlikely(subject_rows, row_counts, repeated, subjects.height)
            for subject, rows in subjects.filter(is_reported).select("id", "rows").iter_rows():
                yield str(subject), f"all {rows:,} distinct rows of the subject occur {adverb}"


def _is_unlikely(sizes: Array, row_counts: Array, repeated: Array, test_count: int) -> Array:
    """Whether `sizes` rows would all be repeated by chance, given the share among the others.

    A busy period has more repeated rows, so the share is at least 10%. It cannot exceed 50%.
    """
    share = (repeated.sum() - sizes + 1) / (row_counts.sum() - sizes + 2)
    return np.asarray(-sizes * np.log(share.clip(0.1, 0.5)) > _LOG_THRESHOLD + math.log(test_count))


def _select_timed_events(tables: tuple[pl.DataFrame, ...]) -> pl.DataFrame:
    return tables[-1].filter(pl.col("time").is_finite())


def _get_time_range(tables: tuple[pl.DataFrame, ...]) -> pl.DataFrame:
    time = pl.col("time")
    return _select_timed_events(tables).select(first=time.min(), last=time.max())


def _count_copies(
    tables: tuple[pl.DataFrame, ...], edges: Array
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Count the distinct rows, and the repeated ones, by time bin and by subject."""
    rows = _select_timed_events(tables).group_by(ROW_HASH, "id", "time").len()
    rows = rows.with_columns(bin=search_sorted(edges, rows["time"].to_numpy(), "left"))
    counts = {"rows": pl.len().cast(pl.Int64)} | {
        f"copies{count}": (pl.col("len") % count == 0).sum().cast(pl.Int64)
        for count in _COPY_COUNTS
    }
    return rows.group_by("bin").agg(**counts), rows.group_by("id").agg(**counts)
