"""Detect regression rows that stand for a week, month or quarter, and are dated on its edge."""

from dataclasses import replace

import polars as pl

from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design
from polars_cyclic._execution.session import collect_query
from polars_cyclic._frames import require_columns
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle
from polars_cyclic._time.periods import detect_row_period, may_label_periods
from polars_cyclic._time.resolved_cycle import resolve_cycle

# Most tables are ruled out by their first rows, without a pass over the column.
_SAMPLE_ROWS = 100


def fit_row_periods(
    design: Design, frame: pl.DataFrame | pl.LazyFrame, schema: pl.Schema, *, weekly: bool
) -> Design:
    """Return the design with `row_period` set on each smooth basis of a date-aligned cycle.

    Weeks are detected only if `weekly`.
    """
    terms = []
    for term in design.terms:
        basis = term.basis
        if basis and basis.cycle and basis.cycle.align == "date" and not basis.is_indicator:
            row_period = _find_row_period(basis, frame, schema, weekly)
            term = replace(term, basis=basis.replace(row_period=row_period))
        terms.append(term)
    return replace(design, terms=tuple(terms))


def _find_row_period(
    basis: Basis, frame: pl.DataFrame | pl.LazyFrame, schema: pl.Schema, weekly: bool
) -> Cycle | None:
    require_columns(schema, [basis.column])
    times, dtype = basis.read_times(frame, schema)
    axis = TimeAxis.from_dtype(dtype, basis.column)
    if not axis.is_calendar:
        return None
    wall_ticks = frame.lazy().select(axis.to_wall_clock(axis.to_ticks(times, dtype))).drop_nulls()
    for plan in (wall_ticks.head(_SAMPLE_ROWS), wall_ticks.unique()):
        ticks = collect_query(plan, frame).to_series().sort().to_numpy()
        days, time_of_day = divmod(ticks, axis.ticks_per_day)
        if time_of_day.any() or not may_label_periods(days):
            return None
    row_period = detect_row_period(days, weekly=weekly)
    if row_period is None:
        return None
    cycle_length = basis.bind_dtype(dtype).resolved_cycle.length
    return row_period if resolve_cycle(row_period, axis).length < cycle_length else None
