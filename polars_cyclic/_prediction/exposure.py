"""Integrals of a model's base rate over windows on a time grid, with no windows × bins table."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np

from polars_cyclic._arrays import Array, expand_counts, iter_chunks, sort_unique, sum_by_index
from polars_cyclic._models.base_rate import BaseRate
from polars_cyclic._prediction.grid import TimeGrid

_MAX_TABLE_CELLS = 1 << 22
# Ageing is constant on pieces of a window: single bins while that makes few enough pieces.
_MAX_PIECES, _MIN_PIECES_PER_WINDOW = 1 << 20, 8


@dataclass(frozen=True, kw_only=True, eq=False)
class GridWindows:
    """Windows as positions from the first bin of an `ExposureGrid`."""

    start: Array
    stop: Array
    profile_key: Array
    origin: Array
    """The tick from which age is measured."""

    def select_rows(self, rows: Array | slice) -> Self:
        return type(self)(**{f.name: getattr(self, f.name)[rows] for f in fields(self)})


def split_intervals(start: Array, stop: Array, edges: Array) -> tuple[Array, Array, Array, Array]:
    """Cut intervals at `edges`, and return each piece's row, segment, start and stop."""
    first = edges[1:-1].searchsorted(start, "right")
    last = np.maximum(edges[1:-1].searchsorted(stop, "left"), first)
    rows, copies = expand_counts(last - first + 1)
    segments = first[rows] + copies
    piece_start = np.where(copies == 0, start[rows], edges[segments])
    piece_stop = np.where(segments == last[rows], stop[rows], edges[segments + 1])
    return rows, segments, piece_start, piece_stop


@dataclass(frozen=True, kw_only=True, eq=False)
class ExposureGrid:
    base_rate: BaseRate
    grid: TimeGrid
    first_bin: int
    bin_count: int

    @cached_property
    def edges(self) -> Array:
        return self.grid.build_edges(self.first_bin, self.bin_count)

    @property
    def bins(self) -> Array:
        return np.arange(self.first_bin, self.first_bin + self.bin_count)

    def to_positions(self, ticks: Array) -> Array:
        return (self.grid.to_positions(ticks) - self.first_bin).clip(0, self.bin_count)

    def sum_by_bin(self, windows: GridWindows, weights: Array, series: Array, count: int) -> Array:
        """Return the weighted exposure of `count` series of windows, with shape (series, bins)."""
        totals, width = np.zeros((count, self.bin_count)), self.bin_count + 2
        for rows, pieces, ageing, profiles in self._iter_pieces(windows, series):
            size, piece_weights = len(profiles.values) * width, weights[rows] * ageing
            steps, overlaps = np.zeros(size), np.zeros(size)
            for sign, ends, round_end in ((1, pieces.start, np.floor), (-1, pieces.stop, np.ceil)):
                cells = profiles.row_indices * width + (whole := ends.astype(np.intp))
                late_weights = piece_weights * (ends - whole)
                steps += sign * sum_by_index(cells, piece_weights - late_weights, size)
                steps += sign * sum_by_index(cells + 1, late_weights, size)
                cells = profiles.row_indices * width + round_end(ends).astype(np.intp)
                overlaps += sign * sum_by_index(
                    cells, piece_weights * (pieces.stop > pieces.start) > 0, size
                )
            at_risk, overlap_counts = (
                v.reshape(-1, width).cumsum(axis=1)[:, :-2] for v in (steps, overlaps)
            )
            # Rounding must leave no trace of exposure where there was none.
            exposure = np.where(overlap_counts > 0.5, at_risk.clip(0), 0) * profiles.values
            starts = np.flatnonzero(np.diff(profiles.series, prepend=-1))
            totals[profiles.series[starts]] += np.add.reduceat(exposure, starts)
        return totals

    def integrate_windows(
        self, windows: GridWindows, multipliers: Array, series: Array | None = None
    ) -> Array:
        """Return each window's integral of the unit-risk rate times its row of `multipliers`."""
        totals = np.zeros(len(windows.start))
        for rows, pieces, ageing, profiles in self._iter_pieces(windows, series):
            increments = np.zeros((len(profiles.values), self.bin_count + 1))
            increments[:, :-1] = profiles.values * multipliers[profiles.series]
            before = np.zeros_like(increments)
            increments[:, :-1].cumsum(axis=1, out=before[:, 1:])
            integrals: Array = np.zeros(len(rows))
            cells = []
            for sign, ends in ((-1, pieces.start), (1, pieces.stop)):
                whole = ends.astype(np.intp)
                cells.append(profiles.row_indices * (self.bin_count + 1) + whole)
                integrals += sign * increments.take(cells[-1]) * (ends - whole)
            integrals += before.take(cells[1]) - before.take(cells[0])
            totals += sum_by_index(rows, integrals.clip(0) * ageing, len(totals))
        return totals

    def compute_ages(self, windows: GridWindows) -> tuple[Array, Array]:
        """Return the ages at both ends of each window, in ticks."""
        elapsed, nodes = (self.edges - self.edges[0]).astype(float), np.arange(self.bin_count + 1)
        start, stop = (
            (np.interp(ends, nodes, elapsed) + (self.edges[0] - windows.origin)).clip(0)
            for ends in (windows.start, windows.stop)
        )
        return start, stop

    def _iter_pieces(
        self, windows: GridWindows, series: Array | None
    ) -> Iterator[tuple[Array, GridWindows, Array | float, _Profiles]]:
        """Yield pieces with their windows' rows and ageing, for few enough profiles at a time."""
        if not len(windows.start):
            return
        key_count = int(windows.profile_key.max()) + 1
        pairs = windows.profile_key if series is None else series * key_count + windows.profile_key
        distinct = pairs[:1] if (pairs == pairs[0]).all() else sort_unique(pairs)
        for chunk in iter_chunks(len(distinct), _MAX_TABLE_CELLS // self.bin_count):
            chunk_pairs = distinct[chunk]
            rows = np.flatnonzero((pairs >= chunk_pairs[0]) & (pairs <= chunk_pairs[-1]))
            keys, key_indices = np.unique(chunk_pairs % key_count, return_inverse=True)
            values = self.base_rate.integrate_profiles(keys, self.edges)[key_indices]
            for piece_rows, pieces, ageing in self._iter_ageing_pieces(windows, rows):
                row_indices = chunk_pairs.searchsorted(pairs[piece_rows])
                profiles = _Profiles(
                    values=values, series=chunk_pairs // key_count, row_indices=row_indices
                )
                yield piece_rows, pieces, ageing, profiles

    def _iter_ageing_pieces(
        self, windows: GridWindows, rows: Array
    ) -> Iterator[tuple[Array, GridWindows, Array | float]]:
        if not self.base_rate.has_ageing:
            yield (
                rows,
                windows if len(rows) == len(windows.start) else windows.select_rows(rows),
                1.0,
            )
            return
        total_length = float((windows.stop[rows] - windows.start[rows]).sum())
        stride = max(
            math.ceil(total_length / max(_MAX_PIECES, _MIN_PIECES_PER_WINDOW * len(rows))), 1
        )
        edges = np.append(np.arange(0, self.bin_count, stride), self.bin_count)
        for chunk in iter_chunks(len(rows), _MAX_PIECES // _MIN_PIECES_PER_WINDOW):
            part = windows.select_rows(rows[chunk])
            piece_rows, _, start, stop = split_intervals(part.start, part.stop, edges)
            pieces = GridWindows(
                start=start,
                stop=stop,
                profile_key=part.profile_key[piece_rows],
                origin=part.origin[piece_rows],
            )
            yield (
                rows[chunk][piece_rows],
                pieces,
                self.base_rate.average_ageing(*self.compute_ages(pieces)),
            )


@dataclass(frozen=True, kw_only=True, eq=False)
class _Profiles:
    """The profile of each pair of a series and a key, and the pair of each piece."""

    values: Array
    series: Array
    row_indices: Array
