"""Time panels with Gauss-Legendre nodes, merged pairwise into a binary tree of cells.

Subjects with the same key share the time terms, and away from age 0 the baseline is close to a
polynomial. A cell therefore stores the time terms' integral against the Lagrange polynomials of
its own nodes, and a subject needs the baseline only at those nodes. An interval of n panels costs
O(log n). With time covariates, the panels of all keys are concatenated in one tree.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.polynomial import legendre

from polars_cyclic import _limits
from polars_cyclic._arrays import (
    Array,
    divide_or_zero,
    expand_counts,
    iter_chunks,
    search_sorted,
    search_within_groups,
)
from polars_cyclic._models.intensity.cycle_map import CycleMap
from polars_cyclic._models.intensity.parametric_baseline import ParametricBaseline
from polars_cyclic._models.intensity.time_terms import TimeTerms

ORDER = 12
_ROOTS, _GAUSS_WEIGHTS = legendre.leggauss(ORDER)
NODES, WEIGHTS = (_ROOTS + 1) / 2, _GAUSS_WEIGHTS / 2
_TO_LAGRANGE = np.linalg.inv(legendre.legvander(_ROOTS, ORDER - 1))
# Tree levels with more cells than this store only their distinct transfer matrices.
_MAX_STORED_TRANSFERS = 128
# Children whose extents differ from halves by less than this, through rounding, are halves.
_HALF_TOLERANCE = 1e-10
_TRANSFER_CHUNK = 2_048
# Panels that no interval overlaps may have any covariates, and must still have a finite integral.
_MAX_LOG_STEP = 500.0
# With fewer cycles, a mesh of all of them is as fast as a mesh of one.
_MIN_MAPPED_CYCLES = 16


@dataclass(frozen=True, eq=False, kw_only=True)
class _LevelTransfer:
    """Each parent cell's Lagrange polynomials at the nodes of its children, for one tree level."""

    matrices: Array
    """(matrices, parent nodes, child nodes)."""
    matrix_index: Array | None
    """The matrix of each child; None if child i has matrix i. 0 and 1 are for the halves."""

    @classmethod
    def from_cells(cls, low: Array, high: Array, parent_low: Array, parent_high: Array) -> Self:
        parent = np.arange(len(low)) // 2
        extents = np.array([low - parent_low[parent], high - low])
        # A cell that spans two keys has no meaningful extent, and no interval uses it.
        offset, width = divide_or_zero(extents, (parent_high - parent_low)[parent]).clip(0, 1)
        matrix_index = None
        if len(low) > _MAX_STORED_TRANSFERS:
            half_offset = np.arange(len(low)) % 2 / 2
            is_half = abs(offset - half_offset) + abs(width - 0.5) < _HALF_TOLERANCE
            shapes, inverse = np.unique((offset + 1j * width)[~is_half], return_inverse=True)
            matrix_index = np.arange(len(low)) % 2
            matrix_index[~is_half] = 2 + inverse
            offset, width = np.append([0, 0.5], shapes.real), np.append([0.5, 0.5], shapes.imag)
        fractions = (offset[:, None] + np.outer(width, NODES)).clip(0, 1)
        values = legendre.legvander(2 * fractions - 1, ORDER - 1) @ _TO_LAGRANGE
        return cls(matrices=np.ascontiguousarray(values.mT), matrix_index=matrix_index)

    def multiply_children(self, values: Array, *, transpose: bool = False) -> Array:
        """Multiply `values` (B, children, nodes, m) by each child's matrix."""
        matrices = self.matrices.mT if transpose else self.matrices
        if self.matrix_index is None:
            return np.asarray(matrices @ values)
        product = np.empty(values.shape)
        for half in (0, 1):
            product[:, half::2] = np.tensordot(values[:, half::2], matrices[half], (2, 1)).mT
        others = np.flatnonzero(self.matrix_index > 1)
        for chunk in iter_chunks(len(others), _TRANSFER_CHUNK):
            children = others[chunk]
            product[:, children] = matrices[self.matrix_index[children]] @ values[:, children]
        return product


@dataclass(frozen=True, eq=False, kw_only=True)
class Mesh:
    time_terms: TimeTerms
    baseline: ParametricBaseline
    first_tick: Any
    low: Array
    high: Array
    """Panel i is (low[i], high[i]], in ticks from `first_tick`."""
    key_offsets: Array
    """The panels of key k are key_offsets[k]:key_offsets[k + 1], in time order."""
    edge_index: Array
    """For each panel, the last of the edges given to `from_edges` that is not after its start."""
    position: Array
    slope: Array
    """Smooth bases by panels: the position at `low`, and its increase per tick."""
    step_columns: Array
    """The distinct values of the piecewise-constant columns: (columns, distinct values)."""
    step_index: Array
    """Each panel's index on the second axis of `step_columns`."""
    cycle_map: CycleMap | None = None
    """Set if the panels cover only the reference cycle of a periodic intensity."""

    @classmethod
    def from_range(
        cls, time_terms: TimeTerms, baseline: ParametricBaseline, first: Any, last: Any
    ) -> Self:
        """Build the mesh for intervals within the ticks (first, last]."""
        cycle_map = None
        if time_terms.longest_cycle and cls.is_periodic(time_terms, baseline, first, last):
            cycle_map = CycleMap.from_range(time_terms.longest_cycle, first, last)
        if cycle_map is not None:
            first, last = cycle_map.reference
        mesh = cls.from_edges(time_terms, baseline, time_terms.compute_panel_edges(first, last))
        return replace(mesh, cycle_map=cycle_map)

    @staticmethod
    def is_periodic(
        time_terms: TimeTerms, baseline: ParametricBaseline, first: Any, last: Any
    ) -> bool:
        """Return whether the integrand repeats often enough for a mesh of one cycle."""
        cycle = None if baseline.slope_count else time_terms.find_common_cycle()
        return cycle is not None and bool(last - first > _MIN_MAPPED_CYCLES * cycle.length)

    @classmethod
    def from_edges(cls, time_terms: TimeTerms, baseline: ParametricBaseline, edges: Array) -> Self:
        """Build the mesh with these edges in ticks, split further at the time covariates' rows."""
        position, slope = time_terms.linearize_positions(edges)
        low, high, edge_index = edges[:-1], edges[1:], np.arange(len(edges) - 1)
        key_offsets, rows = np.array([0, len(low)]), None
        if (covariates := time_terms.covariates) is not None:
            rows, row_low, row_high = covariates.clip_rows(edges[0], edges[-1])
            first_index = search_sorted(edges, row_low, "right") - 1
            counts = search_sorted(edges, row_high, "left") - first_index
            _limits.TIME_COVARIATE_PANELS.check_count(
                counts.sum(), "aggregate the time covariates to longer periods or fewer keys"
            )
            source, copy = expand_counts(counts)
            rows, edge_index = rows[source], first_index[source] + copy
            low = np.maximum(low[edge_index], row_low[source])
            high = np.minimum(high[edge_index], row_high[source])
            key_offsets = rows.searchsorted(covariates.key_offsets)
        step_columns, step_index = time_terms.tabulate_step_columns(position, edge_index, rows)
        position, slope = (array[~time_terms.is_step][:, edge_index] for array in (position, slope))
        return cls(
            time_terms=time_terms,
            baseline=baseline,
            first_tick=edges[0],
            low=(low - edges[0]).astype(float),
            high=(high - edges[0]).astype(float),
            key_offsets=key_offsets,
            edge_index=edge_index,
            position=position + slope * (low - edges[edge_index]),
            slope=slope,
            step_columns=step_columns,
            step_index=step_index,
        )

    @property
    def panel_count(self) -> int:
        return len(self.low)

    @property
    def panel_order(self) -> int:
        """The nodes per panel. One suffices if the integrand is constant on each panel."""
        return ORDER if self.baseline.slope_count or len(self.position) else 1

    @property
    def cell_order(self) -> int:
        """The nodes per cell. One suffices for a constant baseline."""
        return ORDER if self.baseline.slope_count else 1

    @cached_property
    def level_offsets(self) -> Array:
        """The index of each tree level's first cell, from the panels up, and the cell count."""
        depth = (self.panel_count - 1).bit_length()
        return np.cumsum([0, *(-(-self.panel_count >> level) for level in range(depth + 1))])

    @cached_property
    def smooth_columns(self) -> Array:
        """(smooth columns, panels, nodes)."""
        offsets = (self.high - self.low)[:, None] * NODES[: self.panel_order]
        positions = self.position[:, :, None] + self.slope[:, :, None] * offsets
        return self.time_terms.build_smooth_columns(positions)

    @cached_property
    def _transfers(self) -> list[_LevelTransfer]:
        transfers, low, high = [], self.low, self.high
        while len(low) > 1:
            parent_low, parent_high = low[::2], np.append(high[1:-1:2], high[-1])
            transfers.append(_LevelTransfer.from_cells(low, high, parent_low, parent_high))
            low, high = parent_low, parent_high
        return transfers

    def locate_panels(self, key: Array, ticks: Array, side: Literal["left", "right"]) -> Array:
        """Return the panel just before (`"left"`) or just after each offset from `first_tick`."""
        if len(self.key_offsets) == 2:
            return search_sorted(self.low[1:], ticks, side)
        return search_within_groups(self.low, self.key_offsets, key, ticks, side)

    def compute_log_steps(self, coefficients: Array) -> Array:
        """Return the step columns' part of the log rate, (B, distinct values).

        Here and below, `coefficients` (B, columns) are those of all the time terms.
        """
        log_steps = coefficients[:, self.time_terms.step_indices] @ self.step_columns
        return np.asarray(np.minimum(log_steps, _MAX_LOG_STEP))

    def compute_log_season(self, coefficients: Array) -> Array:
        """Return the time terms' part of the log rate, (B, panels, nodes)."""
        smooth = coefficients[:, self.time_terms.smooth_indices]
        nodes = self.smooth_columns.reshape(smooth.shape[1], self.panel_count * self.panel_order)
        log_season = (smooth @ nodes).reshape(len(smooth), self.panel_count, self.panel_order)
        if len(self.step_columns):
            log_season += self.compute_log_steps(coefficients)[:, self.step_index, None]
        return np.asarray(log_season)

    def compute_weighted_season(self, coefficients: Array) -> Array:
        """Return the time terms' factor times the quadrature weight, (B, panels, nodes)."""
        weights = np.outer(self.high - self.low, WEIGHTS if self.panel_order > 1 else 1.0)
        return np.asarray(np.exp(self.compute_log_season(coefficients)) * weights)

    def aggregate_to_cells(self, values: Array) -> Array:
        """Map weighted values (B, panels, nodes, m) to the weights (B x cell nodes, m)."""
        has_slope = self.baseline.slope_count
        levels = [values if has_slope else values.sum(axis=2, keepdims=True)]
        for depth in range(len(self.level_offsets) - 2):
            children = (
                self._transfers[depth].multiply_children(levels[-1]) if has_slope else levels[-1]
            )
            parents = children[:, ::2].copy()
            parents[:, : children.shape[1] // 2] += children[:, 1::2]
            levels.append(parents)
        return np.concatenate(levels, axis=1).reshape(-1, values.shape[-1])

    def distribute_to_panels(self, multipliers: Array) -> Array:
        """Apply the transpose of `aggregate_to_cells`, to give (B, panels, `cell_order`)."""
        offsets = self.level_offsets
        cells = multipliers.reshape(-1, offsets[-1], self.cell_order, 1)
        level = cells[:, -1:]
        for depth in reversed(range(len(offsets) - 2)):
            inherited = level.repeat(2, axis=1)[:, : offsets[depth + 1] - offsets[depth]]
            if self.baseline.slope_count:
                inherited = self._transfers[depth].multiply_children(inherited, transpose=True)
            level = cells[:, offsets[depth] : offsets[depth + 1]] + inherited
        return level[..., 0]
