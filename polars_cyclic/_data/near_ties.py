"""Make float times equal where they differ by rounding error only, as 0.1 + 0.2 and 0.3 do."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from polars_cyclic._arrays import CACHED_ARRAY_LENGTH, Array, iter_chunks, search_sorted

RELATIVE_TOLERANCE = 1e-12
# Keeps the microseconds of epoch seconds distinct.
MAX_ABSOLUTE_TOLERANCE = 1e-9
_DECIMALS = 6
_TIME_KEYS = ("start", "stop", "time", "origin")


def snap_to_decimals(times: Array) -> Array:
    """Replace each time that is within tolerance of a number with six decimals by that number."""
    snapped = times
    for chunk in iter_chunks(len(times), CACHED_ARRAY_LENGTH):
        part = times[chunk]
        with np.errstate(invalid="ignore", over="ignore"):
            rounded = part.round(_DECIMALS)
            errors = abs(part - rounded)
        candidates = np.flatnonzero((errors <= MAX_ABSOLUTE_TOLERANCE) & (errors > 0))
        changed = candidates[_are_near(part[candidates], rounded[candidates])]
        if len(changed):
            snapped = times.copy() if snapped is times else snapped
            snapped[chunk][changed] = rounded[changed]
    return snapped


def merge_near_ties(tables: Sequence[pl.DataFrame]) -> tuple[pl.DataFrame, ...]:
    """Return `tables` with the same value for all times that are within tolerance.

    Snapping to decimals gives the same value in every block and in prediction rows. The near
    ties that remain, such as 1/3 and 1 - 2/3, take the smallest of their values in `tables`.
    """
    originals = {
        (table_index, key): table.get_column(key).to_numpy()
        for table_index, table in enumerate(tables)
        for key in _TIME_KEYS
        if key in table.columns
    }
    snapped = {location: snap_to_decimals(times) for location, times in originals.items()}
    duplicates, replacements = _find_near_ties(np.concatenate(list(snapped.values())))
    for location, times in snapped.items() if len(duplicates) else ():
        indices = np.minimum(search_sorted(duplicates, times, "left"), len(duplicates) - 1)
        snapped[location] = np.where(duplicates[indices] == times, replacements[indices], times)
    if all(times is originals[location] for location, times in snapped.items()):
        return tuple(tables)
    if len(tables) > 1:
        snapped[1, "time"] = _restore_first_events(tables, snapped, originals[1, "time"])
    merged = [table.clone() for table in tables]
    for (table_index, key), times in snapped.items():
        if times is not originals[table_index, key]:
            table = merged[table_index]
            series = pl.Series(key, times, nan_to_null=True)
            table.replace_column(table.get_column_index(key), series)
    is_reversed = pl.Series("is_reversed", snapped[0, "stop"] < snapped[0, "start"])
    merged[0].replace_column(merged[0].get_column_index("is_reversed"), is_reversed)
    return tuple(merged)


def _restore_first_events(
    tables: Sequence[pl.DataFrame], snapped: dict[tuple[int, str], Array], original_times: Array
) -> Array:
    """Return the event times, less the changes that moved one onto its subject's start.

    Such an event would lie outside (start, stop]. A falling power law gives real ones.
    """
    times, start, stop = snapped[1, "time"], snapped[0, "start"], snapped[0, "stop"]
    lowered = np.flatnonzero(times < original_times)
    lowered = lowered[np.isin(times[lowered], start)]
    if not len(lowered):
        return times
    exposure_ids, event_ids = (table.get_column("id") for table in tables)
    events = pl.DataFrame({"index": lowered, "id": event_ids[lowered], "time": times[lowered]})
    starts, stops = (pl.DataFrame({"id": exposure_ids, "time": ends}) for ends in (start, stop))
    on_start = events.join(starts, ["id", "time"], "semi").join(stops, ["id", "time"], "anti")
    indices = on_start["index"].to_numpy()
    times[indices] = original_times[indices]
    return times


def _find_near_ties(times: Array) -> tuple[Array, Array]:
    """Return the values that nearly tie with a smaller one, and the smallest of each chain."""
    times.sort()
    chunk_candidates = [np.zeros(0, np.intp)]
    for chunk in iter_chunks(len(times) - 1, CACHED_ARRAY_LENGTH):
        with np.errstate(invalid="ignore"):
            steps = times[1:][chunk] - times[chunk]
        is_close = (steps > 0) & (steps <= MAX_ABSOLUTE_TOLERANCE)
        chunk_candidates.append(chunk.start + np.flatnonzero(is_close))
    candidates = np.concatenate(chunk_candidates)
    candidates = candidates[_are_near(times[candidates], times[candidates + 1])]
    smaller, larger = times[candidates], times[candidates + 1]
    starts_chain = np.append(True, smaller[1:] != larger[:-1])[: len(smaller)]
    return larger, smaller[starts_chain][starts_chain.cumsum() - 1]


def _are_near(first: Array, second: Array) -> Array:
    return np.asarray(abs(first - second) <= RELATIVE_TOLERANCE * abs(second))
