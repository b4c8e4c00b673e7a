"""Sums over spells in time cells and in windows of cells, with no spells × cells table."""

import numpy as np

from polars_cyclic._arrays import Array, search_sorted, sum_by_index


def integrate_rows_by_cell(
    edges: Array, ends: tuple[Array, Array], values: Array, cumulative: tuple[Array, Array, Array]
) -> Array:
    """Return (rows, cells): the sum over spells of `values` times a function's increment.

    `values` has shape (rows, spells), and either sign. `ends` are the spells' starts and stops,
    within `edges`, and `cumulative` is the function at the starts, at the stops and at `edges`.
    """
    cell_count, at_edges = len(edges) - 1, cumulative[2]
    open_values, partial = np.zeros((2, len(values), cell_count))
    for sign, times, at_times in zip((1, -1), ends, cumulative, strict=False):
        cell = search_sorted(edges[1:-1], times, "right")
        open_values += sign * sum_by_index(cell, values, cell_count)
        partial -= sign * sum_by_index(cell, values * (at_times - at_edges.take(cell)), cell_count)
    return np.asarray(open_values.cumsum(axis=1) * np.diff(at_edges) + partial)


def list_window_limits(pairs: Array, at_edges: Array) -> list[tuple[float, float]]:
    """Return a cumulative function at the start and stop of each window of `pairs`."""
    limits = at_edges[pairs]
    return list(zip(limits[:, :2].flat, limits[:, 1:].flat, strict=True))
