"""Spells split at the steps of the terms of time, without a row per spell and step.

The terms of time are constant within a cell. A spell consists of a partial first cell, a range of
whole cells and a partial last cell. The partial cells are private parts of the spell, and each
whole cell is one part that all spells share. There are at most 2 * spells + cells parts.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy import sparse

from polars_cyclic._arrays import Array, search_sorted, search_within_groups, sum_by_index
from polars_cyclic._time.folding import FoldTable


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeCells:
    """A step function of time for each key. A cell extends to the start of its key's next cell."""

    key_offsets: Array
    """The cells of key k are key_offsets[k]:key_offsets[k + 1], in order of time."""
    start: Array
    z: Array
    """Shape (columns, cells)."""
    weight: Array
    """0 for a cell in a level without events, whose rate is 0; otherwise 1."""

    def locate_cells(
        self, key: Array | None, times: Array, side: Literal["left", "right"]
    ) -> Array:
        """Return the cell that applies just before (`"left"`) or just after each time."""
        if key is None or len(self.key_offsets) == 2:
            return search_sorted(self.start[1:], times, side)
        return search_within_groups(self.start, self.key_offsets, key, times, side)

    def convert_to_positions(self, folding: FoldTable | None) -> TimeCells:
        """Return these cells with `start` converted from ticks to the positions of `folding`."""
        return self if folding is None else replace(self, start=folding.to_positions(self.start))


@dataclass(frozen=True, eq=False, kw_only=True)
class SpellParts:
    """Intervals (start, stop] within one cell each: the private parts, then the shared parts."""

    start: Array
    stop: Array
    cell: Array
    private_spell: Array
    """The spell of each private part."""
    first_shared: Array
    end_shared: Array
    """Spell i contains the shared parts first_shared[i]:end_shared[i], counted from the first."""

    @staticmethod
    def from_spells(cells: TimeCells, key: Array | None, start: Array, stop: Array) -> SpellParts:
        first_cell = cells.locate_cells(key, start, "right")
        last_cell = np.maximum(cells.locate_cells(key, stop, "left"), first_cell)
        crossing = np.flatnonzero(last_cell > first_cell)
        first_whole, end_whole = first_cell[crossing] + 1, last_cell[crossing]
        size = len(cells.start)
        changes = np.bincount(first_whole, minlength=size) - np.bincount(end_whole, minlength=size)
        whole_cells = np.flatnonzero(changes.cumsum())
        first_stop, shared_range = stop.copy(), np.zeros((2, len(start)), np.intp)
        first_stop[crossing] = cells.start[first_whole]
        shared_range[0, crossing] = search_sorted(whole_cells, first_whole, "left")
        shared_range[1, crossing] = search_sorted(whole_cells, end_whole, "left")
        return SpellParts(
            start=np.concatenate([start, cells.start[end_whole], cells.start[whole_cells]]),
            stop=np.concatenate([first_stop, stop[crossing], cells.start[whole_cells + 1]]),
            cell=np.concatenate([first_cell, end_whole, whole_cells]),
            private_spell=np.append(np.arange(len(start)), crossing),
            first_shared=shared_range[0],
            end_shared=shared_range[1],
        )

    @property
    def private_count(self) -> int:
        return len(self.private_spell)

    def prepend_instants(self, spell: Array, time: Array, cell: Array) -> SpellParts:
        """Return these parts preceded by private parts of length 0."""
        return replace(
            self,
            start=np.append(time, self.start),
            stop=np.append(time, self.stop),
            cell=np.append(cell, self.cell),
            private_spell=np.append(spell, self.private_spell),
        )

    def sum_by_part(self, values: Array) -> Array:
        """Sum the last axis of `values`, indexed by spell, over the spells of each part."""
        size = len(self.cell) - self.private_count + 1
        changes = sum_by_index(self.first_shared, values, size)
        changes -= sum_by_index(self.end_shared, values, size)
        private = values.take(self.private_spell, axis=-1)
        return np.concatenate([private, changes[..., :-1].cumsum(axis=-1)], axis=-1)

    def sum_by_spell(self, values: Array) -> Array:
        """Sum the last axis of `values`, indexed by part, over the parts of each spell."""
        private, shared = np.split(values, [self.private_count], axis=-1)
        cumulative = np.zeros((*shared.shape[:-1], shared.shape[-1] + 1))
        shared.cumsum(axis=-1, out=cumulative[..., 1:])
        sums = cumulative.take(self.end_shared, axis=-1)
        sums -= cumulative.take(self.first_shared, axis=-1)
        sums += sum_by_index(self.private_spell, private, len(self.first_shared))
        return sums

    def factorise_spell_sums(self) -> tuple[sparse.csr_array, sparse.csr_array]:
        """Return two sparse factors of the (spells, parts) matrix that `sum_by_spell` applies.

        The second sums aligned ranges of 1, 2, 4, ... shared parts. A spell consists of at most
        two ranges of each length, so neither factor has an entry for each spell and cell.
        """
        size, count = len(self.first_shared), self.private_count
        private, shared = np.arange(count), np.arange(len(self.cell) - count)
        spell_ranges = [_build_selection(self.private_spell, private, (size, count))]
        range_parts = [_build_selection(private, private, (count, len(self.cell)))]
        first, end, part_range = self.first_shared, self.end_shared, shared
        while (is_open := first < end).any():
            left, right = (np.flatnonzero(is_open & (bound % 2 == 1)) for bound in (first, end))
            spells, ranges = np.append(left, right), np.append(first[left], end[right] - 1)
            range_count = int(part_range[-1]) + 1
            spell_ranges.append(_build_selection(spells, ranges, (size, range_count)))
            range_parts.append(
                _build_selection(part_range, shared + count, (range_count, len(self.cell)))
            )
            first, end, part_range = (first + 1) // 2, end // 2, part_range // 2
        return sparse.hstack(spell_ranges, "csr"), sparse.vstack(range_parts, "csr")


def _build_selection(rows: Array, columns: Array, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape)
