"""The intensity model's residuals in calendar order, from which common shocks are estimated."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted, sum_by_index
from polars_cyclic._data.binned_totals import integrate_between
from polars_cyclic._data.cell_sums import integrate_rows_by_cell, list_window_limits
from polars_cyclic._data.event_blocks import EventBlock, EventTypeData
from polars_cyclic._data.source import Dataset
from polars_cyclic._inference.common_shocks import ResidualSeries
from polars_cyclic._inference.within_dispersion import (
    WindowSums,
    assign_windows,
    select_window_pairs,
)
from polars_cyclic._models.intensity.cluster_scores import list_type_parameters
from polars_cyclic._models.intensity.expected_counts import TimeBins, compute_spell_risk
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.model import IntensityModel
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.intensity.spell_batches import get_spell_intervals
from polars_cyclic._time.resolved_cycle import resolve_cycle

_MIN_CELLS, _MAX_CELLS = 64, 1 << 14
_MAX_VIRTUAL_AGE_CELLS = 128
_EVENTS_PER_CELL = 3
_CELLS_PER_CYCLE, _MAX_CYCLE_CELLS = 12, 1 << 17
"""The shortest cycle is resolved even beyond `_MAX_CELLS`."""
_MAX_LOADINGS = 1 << 22
_DIFFERENCE_STEP = 1e-4
_MAX_STEPS_PER_CELL = 100
_SAMPLE_SIZE = 64
_MANY_CLUSTERS = 5_000
_MIN_SHARING_SPELLS = 2_000
_MIN_SHARED_CELLS = 30


@dataclass(frozen=True, eq=False, kw_only=True)
class _SeriesGrid:
    bins: TimeBins
    window_pairs: Array
    is_interval_censored: bool
    min_shared_length: float
    """Spells longer than this treat the intensity as constant in their first and last cell."""
    midpoint_columns: Array
    """The time-varying columns at the cells' midpoints; 0 for `differenced_columns`."""
    differenced_columns: Array
    """The time-varying columns that differ between spells or within a cell."""


def tabulate_intensity_series(model: IntensityModel, dataset: Dataset) -> list[ResidualSeries]:
    """Return the series of each event type that has events."""
    spec, summary = model.spec, dataset.summary
    bases, axis = spec.time_terms.bases, spec.time_terms.axis
    periods = {resolve_cycle(basis.cycle, axis).length for basis in bases if basis.cycle}
    edges = _build_cell_edges(spec, dataset, min(periods, default=math.inf))
    cycle_lengths = tuple(period / float(np.median(np.diff(edges))) for period in sorted(periods))
    columns, differenced = _tabulate_midpoints(spec, edges)
    is_common = spec.time_terms.covariates is None and not spec.baseline.is_virtual
    is_large = is_common and summary.spell_count >= _MIN_SHARING_SPELLS
    window_pairs = select_window_pairs(len(edges) - 1, min(cycle_lengths, default=None))
    if summary.cluster_count >= _MANY_CLUSTERS and len(window_pairs) > 3:
        window_pairs = window_pairs[1::3]
    grid = _SeriesGrid(
        bins=TimeBins.from_edges(spec, edges, summary.first_tick, summary.last_tick),
        window_pairs=window_pairs,
        min_shared_length=_MIN_SHARED_CELLS * float(np.diff(edges).max()) if is_large else math.inf,
        is_interval_censored=dataset.read_plan.event_schema.input_format == "counts",
        midpoint_columns=columns,
        differenced_columns=differenced,
    )
    tables, all_series = dataset.blocks.sum(_tabulate_block, model, grid), []
    for event_type_index, (table, windows) in zip(spec.active_types, tables, strict=True):
        (observed, expected, approximate), loadings = table[:3], table[3:]
        indices = list_type_parameters(spec, event_type_index)
        constant = spec.get_parameter_indices(event_type_index, np.zeros(len(bases), np.intp))
        is_constant = np.isin(indices, constant[: spec.constant_column_count])
        loadings[is_constant] *= divide_or_zero(expected, approximate)
        is_exposed = expected > 1e-10 * expected.max()
        all_series.append(
            ResidualSeries(
                residuals=(observed - expected) * is_exposed,
                information=expected * is_exposed,
                parameter_indices=indices,
                loadings=loadings * is_exposed,
                cycle_lengths=cycle_lengths,
                noise_dispersion=windows.estimate_dispersion(summary.cluster_count),
                cluster_overlap=windows.estimate_overlap(summary.cluster_count),
            )
        )
    return all_series


def _build_cell_edges(spec: IntensitySpec, dataset: Dataset, shortest_period: float) -> Array:
    first, last = dataset.summary.first_tick, dataset.summary.last_tick
    span, event_count = float(last - first), dataset.summary.event_counts.max()
    # With virtual ages each event has its own spell, whose cost grows with the cells that it spans.
    max_cells = _MAX_VIRTUAL_AGE_CELLS if spec.baseline.is_virtual else _MAX_CELLS
    count = max(
        min(max(event_count / _EVENTS_PER_CELL, _MIN_CELLS), max_cells),
        min(_CELLS_PER_CYCLE * span / shortest_period, _MAX_CYCLE_CELLS, 32 * event_count),
    )
    count = math.ceil(min(count, max(_MAX_LOADINGS // spec.parameter_count, _MIN_CELLS)))
    is_number = spec.time_terms.axis.time_kind == "number"
    width = span / count if is_number else max(int(span // count), 1)
    step = _find_time_step(dataset, width)
    if is_number and not step:
        return np.linspace(first, last, count + 1)
    # Cells with different numbers of possible event times would look like shocks.
    width = step * max(int(width // step), 1) if step else width
    offsets = np.arange(width, last - first - width // 2, width)
    if step and dataset.summary.event_range and dataset.summary.event_range[1] < last:
        # An event time on an edge belongs to the next cell, if times were rounded down.
        edges = first + offsets - (step * 1e-6 if is_number else min(step - 1, 1))
    else:
        edges = last - offsets[::-1] if step else first + offsets
    return np.concatenate([[first], edges, [last]])


def _find_time_step(dataset: Dataset, cell_width: float) -> int:
    """Return the step to which event times are rounded, or 0 if it is negligible in a cell."""
    event_range = dataset.summary.event_range
    if event_range is None or dataset.read_plan.event_schema.input_format == "counts":
        return 0
    min_step = cell_width / _MAX_STEPS_PER_CELL
    steps = list(dataset.blocks.map(_compute_time_gcd, event_range[0], min_step))
    step = 0 if None in steps else math.gcd(*filter(None, steps))
    return step if step >= min_step else 0


def _compute_time_gcd(block: EventBlock, origin: Any, min_step: float) -> int | None:
    """Return the gcd of the event times minus `origin`; None if it is below `min_step`."""
    step = 0
    for data in block.event_types:
        for times in (data.event_time[:_SAMPLE_SIZE], data.event_time):
            if step == 1 and times.dtype.kind == "i":
                return step
            offsets = times - origin
            offsets = offsets[offsets % step != 0] if step else offsets
            if (offsets % 1).any() or np.abs(offsets).max(initial=0) >= 2.0**63:
                return None
            step = math.gcd(step, int(np.gcd.reduce(offsets.astype(np.int64))))
            if 0 < step < min_step:
                return None
    return step


def _tabulate_midpoints(spec: IntensitySpec, edges: Array) -> tuple[Array, Array]:
    terms, slope_count = spec.time_terms, spec.baseline.slope_count
    columns = np.zeros((slope_count + terms.column_count, len(edges) - 1))
    is_differenced = np.ones(len(columns), bool)
    if terms.bases:
        widths = np.diff(edges)
        middle = edges[1:] - (widths / 2 if terms.axis.time_kind == "number" else widths // 2)
        values = replace(terms, covariates=None).build_event_columns(middle, middle[:0])
        for basis, span in zip(terms.bases, terms.basis_slices, strict=False):
            if basis.cycle or not basis.is_indicator:
                rows = slice(slope_count + span.start, slope_count + span.stop)
                columns[rows], is_differenced[rows] = values[span], False
    return columns, np.flatnonzero(is_differenced)


def _tabulate_block(
    block: EventBlock, model: IntensityModel, grid: _SeriesGrid
) -> tuple[tuple[Array, WindowSums], ...]:
    return tuple(
        _tabulate_event_type(block.event_types[index], index, block.cluster_count, model, grid)
        for index in model.spec.active_types
    )


def _tabulate_event_type(
    spells: EventTypeData,
    event_type_index: int,
    cluster_count: int,
    model: IntensityModel,
    grid: _SeriesGrid,
) -> tuple[Array, WindowSums]:
    """Return by cell: observed, expected, the expected that constant columns use, and loadings."""
    spec, edges = model.spec, grid.bins.edges
    indices, intervals = list_type_parameters(spec, event_type_index), get_spell_intervals(spells)
    risk = compute_spell_risk(model, event_type_index, spells) * spells.weight
    table = np.zeros((3 + len(indices), len(edges) - 1))
    window_expected = np.zeros((2 * len(grid.window_pairs), cluster_count))
    tabulate = _tabulate_inspections if grid.is_interval_censored else _tabulate_exact_times
    groups = spec.compute_curve_groups(spells.z)
    for rows, local_indices in spec.iter_batches(
        event_type_index, groups, np.flatnonzero(risk), grid.bins.mesh
    ):
        expected, loadings, by_window = tabulate(
            spec,
            grid,
            intervals.select_rows(rows),
            model.split_coefficients(local_indices)[1],
            spec.build_constant_columns(spells.z.take(rows, axis=1)),
            risk[rows],
        )
        is_free = local_indices >= 0
        table[1:3] += expected, loadings[0]
        table[3 + indices.searchsorted(local_indices[is_free])] += loadings[is_free]
        cluster = spells.cluster.take(rows)
        first, end = cluster.min(), cluster.max() + 1
        window_expected[:, first:end] += sum_by_index(cluster - first, by_window, end - first)
    if grid.is_interval_censored:
        event_cell = _locate_midpoints(edges, intervals).take(spells.event_spell)
    else:
        event_cell = _locate_events(edges, spells.event_time)
    weights = spells.weight.take(spells.event_spell)
    table[0] = sum_by_index(event_cell, weights * spells.event_count, len(edges) - 1)
    return table, WindowSums.from_events(
        grid.window_pairs,
        event_cell=event_cell,
        event_cluster=spells.cluster.take(spells.event_spell),
        event_counts=spells.event_count,
        event_weights=weights,
        expected=window_expected,
    )


def _locate_events(edges: Array, times: Array) -> Array:
    """Return the cell (edges[i], edges[i + 1]] of each time. Inner cells have equal widths."""
    if len(edges) < 4:
        return search_sorted(edges[1:-1], times, "left")
    width = (edges[-2] - edges[1]) / (len(edges) - 3)
    cells = np.ceil((times - edges[1]) / width).astype(np.intp)
    return np.asarray(cells.clip(0, len(edges) - 2, out=cells))


def _locate_midpoints(edges: Array, intervals: TimeIntervals) -> Array:
    middle = intervals.stop - (intervals.length / 2).astype(edges.dtype)
    return search_sorted(edges[1:-1], middle, "left")


def _tabulate_inspections(
    spec: IntensitySpec,
    grid: _SeriesGrid,
    intervals: TimeIntervals,
    coefficients: Array,
    z: Array,
    risk: Array,
) -> tuple[Array, Array, Array]:
    """An inspection count cannot be divided, so its row lies in the cell of its midpoint."""
    integrals = spec.build_rule(grid.bins.mesh, intervals).integrate(coefficients[None])
    expected, cell = risk * integrals.integral[0], _locate_midpoints(grid.bins.edges, intervals)
    columns = np.vstack([z, integrals.mean[0]])
    loadings = sum_by_index(cell, columns * expected, len(grid.bins.edges) - 1)
    windows = np.arange(2 * len(grid.window_pairs))[:, None]
    return loadings[0], loadings, (assign_windows(grid.window_pairs, cell) == windows) * expected


def _sum_integrals(
    spec: IntensitySpec,
    grid: _SeriesGrid,
    intervals: TimeIntervals,
    coefficients: Array,
    risk: Array,
) -> tuple[Array, Array]:
    """Return `TimeBins.sum_integrals`. In a large log, long spells share each cell's integral."""
    edges, has_slope = grid.bins.edges, spec.baseline.slope_count > 0
    is_shared = intervals.length > grid.min_shared_length
    is_shared &= (intervals.origin == 0) | (not has_slope)
    if not is_shared.any():
        return grid.bins.sum_integrals(intervals, coefficients, risk)
    edges = edges.clip(0) if has_slope else edges
    whole_span = TimeIntervals.from_ticks(edges[:1], edges[-1:])
    integrals, _ = grid.bins.sum_integrals(whole_span, coefficients, np.ones(1))
    ends = intervals.start, intervals.stop
    starts, stops, offsets = ((ticks - edges[0]).astype(float) for ticks in (*ends, edges))
    exposure = integrate_between(edges, ends, risk * is_shared, (starts, stops, offsets))
    by_cell = integrals * divide_or_zero(exposure, np.diff(offsets))
    first, last = np.interp([starts, stops], offsets, np.append(0, integrals[0].cumsum()))
    by_spell = risk * (last - first)
    if len(rows := np.flatnonzero(~is_shared)):
        exact, by_spell[rows] = grid.bins.sum_integrals(
            intervals.select_rows(rows), coefficients, risk[rows]
        )
        by_cell += exact
    return by_cell, by_spell


def _tabulate_exact_times(
    spec: IntensitySpec,
    grid: _SeriesGrid,
    intervals: TimeIntervals,
    coefficients: Array,
    z: Array,
    risk: Array,
) -> tuple[Array, Array, Array]:
    """Return the cells' expected counts, their loadings by local column, and windows × spells."""
    edges, differenced = grid.bins.edges, grid.differenced_columns
    steps = np.vstack([np.zeros(len(coefficients)), np.eye(len(coefficients))[differenced]])
    by_cell, by_spell = _sum_integrals(
        spec, grid, intervals, coefficients + _DIFFERENCE_STEP * steps, risk
    )
    time_loadings = grid.midpoint_columns * by_cell[0]
    time_loadings[differenced] = (by_cell[1:] - by_cell[0]) / _DIFFERENCE_STEP
    # Elsewhere a spell's expected count is shared out by the seasons alone, which is cheaper.
    log_season = coefficients @ grid.midpoint_columns
    season = np.exp((log_season - log_season.max()).clip(-10)) * np.diff(edges)
    at_edges, offsets = np.append(0, season.cumsum()), (edges - edges[0]).astype(float)
    first, last = (
        np.interp(ticks - edges[0], offsets, at_edges)
        for ticks in (intervals.start, intervals.stop)
    )
    density = divide_or_zero(by_spell, last - first)
    ends, cumulative = (intervals.start, intervals.stop), (first, last, at_edges)
    constant_loadings = integrate_rows_by_cell(edges, ends, z * density, cumulative)
    by_window = [
        density * (last.clip(low, high) - first.clip(low, high))
        for low, high in list_window_limits(grid.window_pairs, at_edges)
    ]
    loadings = np.vstack([constant_loadings, time_loadings])
    return by_cell[0], loadings, np.reshape(by_window, (-1, len(risk)))
