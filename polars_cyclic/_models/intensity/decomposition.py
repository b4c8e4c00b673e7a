"""Decomposition of time intervals into whole mesh cells and pieces with their own nodes.

The pieces are an interval's two ends, and any part so close to age 0 that a polynomial does not
approximate a power law.
"""

from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import CACHED_ARRAY_LENGTH, Array, expand_counts, iter_chunks
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import NODES, ORDER, WEIGHTS, Mesh

# Under a power law, the ratio of a piece's last age to its first is at most this.
_MAX_AGE_RATIO = 4.0
# From age 0: the trapezoid rule in t, where log(age / end) = -exp(t - exp(-t)). These nodes are
# accurate for every shape above 0.04, and are stored as three pieces.
_STEP = 0.27
_T = (np.arange(3 * ORDER) * _STEP - 3.05).reshape(3, ORDER).T
_LOG_DEPTH = np.exp(_T - np.exp(-_T))
_LOG_WEIGHT = np.log(_STEP * _LOG_DEPTH * (1 + np.exp(-_T))) - _LOG_DEPTH


@dataclass(frozen=True, eq=False, kw_only=True)
class CellPattern:
    """The CSR pattern of intervals by cell nodes, with the scaled age u at each entry."""

    u: Array
    node: Array
    pointer: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class PanelPieces:
    """Parts of intervals that each lie within one panel."""

    interval: Array
    panel: Array
    features: Array
    """(columns, nodes, pieces): u if the baseline has a slope, and then the smooth columns."""
    log_weight: Array
    """(nodes, pieces)."""


def decompose_intervals(mesh: Mesh, intervals: TimeIntervals) -> tuple[CellPattern, PanelPieces]:
    """Cover each interval, in ticks from `mesh.first_tick`, with the largest admissible cells."""
    start, stop, origin = intervals.start, intervals.stop, intervals.origin
    offsets, covering_cells = mesh.level_offsets, []
    interval = np.flatnonzero(stop > start)
    first_panel, last_panel = np.zeros((2, len(start)), np.intp)
    first_panel[interval] = mesh.locate_panels(
        intervals.time_key[interval], start[interval], "right"
    )
    last_panel[interval] = mesh.locate_panels(intervals.time_key[interval], stop[interval], "left")
    cell = np.zeros(len(interval), np.intp)
    for depth in reversed(range(len(offsets) - 1)):
        cell_first = cell << depth
        cell_last = np.minimum(cell_first + (1 << depth), mesh.panel_count) - 1
        low, high = mesh.low.take(cell_first, mode="clip"), mesh.high.take(cell_last)
        first, last = first_panel.take(interval), last_panel.take(interval)
        age = low - origin.take(interval)
        overlaps = (cell_last >= first) & (cell_first <= last)
        is_covered = overlaps & (cell_first >= first) & (cell_last <= last)
        is_covered &= (low >= start.take(interval)) & (high <= stop.take(interval))
        is_covered &= high - low <= mesh.baseline.compute_max_cell_width(age)
        covered, remaining = np.flatnonzero(is_covered), np.flatnonzero(overlaps & ~is_covered)
        fields = (interval, cell + offsets[depth], age, high - low)
        covering_cells.append([field.take(covered) for field in fields])
        interval, cell = interval.take(remaining), cell.take(remaining)
        if depth:
            interval, cell = interval.repeat(2), (2 * cell).repeat(2)
            cell[1::2] += 1
    cell_interval, *cell_fields = map(np.concatenate, zip(*covering_cells, strict=True))
    order, node_count = cell_interval.argsort(kind="stable"), mesh.cell_order
    cell_index, age, width = (array.take(order)[:, None] for array in cell_fields)
    node = (
        cell_index.astype(np.int32) * node_count + np.arange(node_count, dtype=np.int32)
    ).ravel()
    u = np.zeros((len(age), node_count))
    if mesh.baseline.slope_count:
        for chunk in iter_chunks(len(age), CACHED_ARRAY_LENGTH // node_count):
            u[chunk] = mesh.baseline.scale_age(age[chunk] + width[chunk] * NODES)
    pointer = np.append(0, np.bincount(cell_interval, minlength=len(start)).cumsum() * node_count)
    cells = CellPattern(u=u.ravel(), node=node, pointer=pointer.astype(np.int32))
    return cells, _build_pieces(mesh, intervals, interval, cell)


def _build_pieces(
    mesh: Mesh, intervals: TimeIntervals, interval: Array, panel: Array
) -> PanelPieces:
    """Place nodes on the intersection of each `interval` with its `panel`."""
    baseline, low = mesh.baseline, np.maximum(mesh.low[panel], intervals.start[interval])
    age = low - intervals.origin[interval]
    length = np.minimum(mesh.high[panel], intervals.stop[interval]) - low
    if baseline.baseline_kind == "power_law":
        rows, node_offsets, u, log_weight = _grade_nodes(mesh, age, length)
    else:
        nodes, weights = (NODES, WEIGHTS) if mesh.panel_order > 1 else (0.5, 1.0)
        node_offsets, log_weight = np.outer(nodes, length), np.log(np.outer(weights, length))
        u, rows = baseline.scale_age(age + node_offsets), np.arange(len(age))
    interval, panel = interval[rows], panel[rows]
    node_offsets += low[rows] - mesh.low[panel]
    positions = mesh.position[:, None, panel] + mesh.slope[:, None, panel] * node_offsets
    columns = mesh.time_terms.build_smooth_columns(positions)
    features = np.concatenate([u[None][: baseline.slope_count], columns])
    return PanelPieces(interval=interval, panel=panel, features=features, log_weight=log_weight)


def _grade_nodes(mesh: Mesh, age: Array, length: Array) -> tuple[Array, Array, Array, Array]:
    """Subdivide parts that start at `age` geometrically towards age 0.

    Returns each piece's part, and its nodes' offsets from the part's start, u and log weights.
    """
    baseline = mesh.baseline
    from_origin, later = np.flatnonzero(age <= 0), np.flatnonzero(age > 0)
    log_ratio = np.log1p(length[later] / np.maximum(age[later], 1e-290 * length[later]))
    counts = np.maximum(np.ceil(log_ratio / np.log(_MAX_AGE_RATIO)), 1).astype(np.intp)
    source, copy = expand_counts(counts)
    rows, log_step = later[source], (log_ratio / counts)[source]
    piece_start = age[rows] * np.expm1(log_step * copy)
    width = np.minimum((age[rows] + piece_start) * np.expm1(log_step), length[rows])
    offsets = piece_start + np.outer(NODES, width)
    u, log_weight = (
        baseline.scale_age(age[rows] + offsets),
        np.log(WEIGHTS)[:, None] + np.log(width),
    )
    ends, depth = length[from_origin].repeat(3), np.tile(_LOG_DEPTH, len(from_origin))
    return (
        np.append(rows, from_origin.repeat(3)),
        np.hstack([offsets, ends * np.tile(np.exp(-_LOG_DEPTH), len(from_origin))]),
        np.hstack([u, baseline.scale_age(ends) - depth / baseline.scale]),
        np.hstack([log_weight, np.log(ends) + np.tile(_LOG_WEIGHT, len(from_origin))]),
    )
