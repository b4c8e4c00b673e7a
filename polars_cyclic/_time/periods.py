"""Periods that split a forecast, and periods that the dates of a table label."""

from collections.abc import Iterable
from datetime import date, timedelta

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle, IntoCycle, convert_span_to_ticks, to_cycle
from polars_cyclic._time.months import split_days
from polars_cyclic._time.resolved_cycle import ResolvedCycle, resolve_cycle

_EPOCH = date(1970, 1, 1)
_MIN_MONTHS, _MIN_WEEKS = 3, 8
# By ISO weekday of the label: the days from the start of the week. A Monday starts an ISO week and
# a Sunday ends one; a Saturday ends an epidemiological (MMWR) week.
_WEEK_LABEL_OFFSETS = {1: 0, 7: 6, 6: 6}


def resolve_period(
    every: IntoCycle, axis: TimeAxis, fit_cycles: Iterable[Cycle | None] = ()
) -> ResolvedCycle:
    """Return the cycle whose renewals are the period edges for `every=`.

    A `Cycle` is used as given. A period takes the origin of the first of `fit_cycles` that has
    the same length.
    """
    if not isinstance(every, Cycle):
        convert_span_to_ticks(every, axis, "every")  # raises an error that names the argument
    period = resolve_cycle(to_cycle(every), axis)
    if not isinstance(every, Cycle):
        for cycle in fit_cycles:
            if cycle is not None and cycle.period is not None:
                fitted = resolve_cycle(cycle, axis)
                if (fitted.length, fitted.months) == (period.length, period.months):
                    return fitted
    return period


def may_label_periods(days: Array) -> bool:
    """Return whether a table with these days, among others, can have a `detect_row_period`."""
    return _are_month_bounds(days) or _get_week_offset(days) is not None


def detect_row_period(days: Array, *, weekly: bool) -> Cycle | None:
    """Return the period of which the sorted distinct `days` are all the first or all the last."""
    if len(days) >= _MIN_MONTHS and _are_month_bounds(days):
        months, day_index, _ = split_days(days)
        length = int(np.gcd.reduce(np.diff(months)))
        if length not in (1, 2, 3, 4, 6):
            return None
        start = _EPOCH + timedelta(int(days[0]) + bool(day_index[0]))
        return Cycle(f"{length}mo", date(1970, (start.month - 1) % length + 1, 1))
    if weekly and len(days) >= _MIN_WEEKS and np.diff(days).min() == 7:
        offset = _get_week_offset(days)
        if offset is not None:
            return Cycle("1w", _EPOCH + timedelta(int(days[0] - offset) % 7))
    return None


def compute_midpoint_phase(cycle: ResolvedCycle, row_period: Cycle, ticks: pl.Expr) -> pl.Expr:
    """Return the phase in `cycle` of the midpoint of the `row_period` that contains each time."""
    axis = cycle.axis
    # A date has the phase of its start, so the last date of a period is one tick before its end.
    span = pl.field("length") - int(axis.time_kind == "date")
    period = resolve_cycle(row_period, axis).fold_ticks(ticks)
    period = period.struct.with_fields(midpoint=pl.field("renewal") + span // 2, half=span % 2 / 2)
    folded = resolve_cycle(cycle.cycle, axis.naive).fold_ticks(period.struct.field("midpoint"))
    gap = folded.struct.field("gap") + period.struct.field("half")
    return gap / folded.struct.field("length")


def _are_month_bounds(days: Array) -> bool:
    _, day_index, month_length = split_days(days)
    return not day_index.any() or bool((day_index == month_length - 1).all())


def _get_week_offset(days: Array) -> int | None:
    weekdays = set(((days + 3) % 7 + 1).tolist())
    return _WEEK_LABEL_OFFSETS.get(weekdays.pop()) if len(weekdays) == 1 else None
