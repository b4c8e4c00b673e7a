"""Refusing predictions at phases and levels that the fitted data do not determine."""

from dataclasses import replace

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, search_sorted, sort_unique
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Term
from polars_cyclic._design.support import LevelState, TermSupport
from polars_cyclic._errors import build_row_error
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.spec import IntensitySpec
from polars_cyclic._models.intensity.time_terms import TimeTerms
from polars_cyclic._time.folding import repeat_phases

# Overlaps below this fraction of a window are rounding error in the edges of steps.
_OVERLAP_TOLERANCE = 1e-7


def require_observed_intervals(
    spec: IntensitySpec, event_type_index: int, intervals: TimeIntervals, z: Array, rows: Array
) -> None:
    """Raise a `DataError` if one of these `rows` overlaps an unobserved part of a time term."""
    for name, supports in spec.supports.items():
        term, groups = spec.design.terms[spec.design.get_term_index(name)], np.zeros(len(rows))
        if term.basis is not None and term.basis.cycle is None:
            continue  # an unobserved holiday is predicted as an ordinary day
        if term.basis is not None:
            groups = spec.compute_curve_groups(z[:, rows])[spec.time_terms.bases.index(term.basis)]
        for group, support in enumerate(supports[event_type_index]):
            selected = intervals.select_rows(rows[groups == group])
            has_gaps = support.unobserved_arcs or LevelState.UNOBSERVED in support.level_states
            if not (has_gaps and len(selected.start)):
                continue
            if term.basis is None:
                is_unobserved = _mark_unobserved_levels(spec, term, support, selected)
            else:
                is_unobserved = _mark_unobserved_phases(term.basis, support, selected)
            if is_unobserved.any():
                ends = {
                    "start": selected.start[is_unobserved],
                    "stop": selected.stop[is_unobserved],
                }
                raise build_row_error(
                    f"windows include a phase or level of {name} at which nobody was at risk",
                    pl.DataFrame({n: spec.time_terms.axis.to_times(t) for n, t in ends.items()}),
                    "predict for the observed part of each cycle, with one row for each period; "
                    "curve() is null at the phases that were not observed",
                )


def require_observed_times(
    spec: IntensitySpec, event_type_index: int, intervals: TimeIntervals, z: Array, rows: Array
) -> None:
    """Apply `require_observed_intervals` to the instant that ends at each `intervals.stop`."""
    if spec.supports:
        cycle, length = spec.time_terms.longest_cycle, 1.0
        if intervals.stop.dtype.kind == "f":
            length = 1e-6 * (cycle.length if cycle else 1)
        instants = replace(
            intervals, start=(intervals.stop - np.array(length, intervals.stop.dtype))
        )
        require_observed_intervals(spec, event_type_index, instants, z, rows)


def _mark_unobserved_phases(basis: Basis, support: TermSupport, intervals: TimeIntervals) -> Array:
    axis = basis.resolved_cycle.axis
    terms, first, last = (
        TimeTerms.from_bases(axis, (basis,)),
        intervals.start.min(),
        intervals.stop.max(),
    )
    edges = terms.compute_panel_edges(first, last)
    if support.unobserved_arcs and axis.time_kind != "date":
        margin = support.get_margin(basis)
        phases = (np.cumsum(support.unobserved_arcs, axis=1) + np.array([margin, -margin])) % 1
        ends = repeat_phases(basis.resolved_cycle, phases.ravel(), first, last)
        edges = sort_unique(np.append(edges, ends.clip(first, last)))
    (position,), (slope,) = terms.linearize_positions(edges)
    is_gap = (
        support.get_states(basis, position + slope * np.diff(edges) / 2) == LevelState.UNOBSERVED
    )
    cumulative = np.append(0, (np.diff(edges) * is_gap).cumsum())

    def integrate_gaps(ticks: Array) -> Array:
        panel = search_sorted(edges[1:-1], ticks, "left")
        return np.asarray(cumulative[panel] + (ticks - edges[panel]) * is_gap[panel])

    overlap = integrate_gaps(intervals.stop) - integrate_gaps(intervals.start)
    return np.asarray(overlap > _OVERLAP_TOLERANCE * intervals.length)


def _mark_unobserved_levels(
    spec: IntensitySpec, term: Term, support: TermSupport, intervals: TimeIntervals
) -> Array:
    covariates = spec.time_terms.covariates
    assert covariates is not None
    columns = covariates.z[
        covariates.design.column_slices[covariates.design.get_term_index(term.name)]
    ]
    levels = (np.arange(1, len(columns) + 1) @ columns).astype(np.intp)
    counts = np.append(
        0, (np.array(support.level_states)[levels] == LevelState.UNOBSERVED).cumsum()
    )
    first = covariates.locate_rows(intervals.time_key, intervals.start, "right")
    last = covariates.locate_rows(intervals.time_key, intervals.stop, "left")
    return np.asarray(counts[last + 1] > counts[first])
