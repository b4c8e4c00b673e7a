"""Sum the events and exposure of a history by period, and choose a default period."""

import math
from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.binned_totals import tabulate_types
from polars_cyclic._data.history_spec import EventHistorySpec
from polars_cyclic._data.model_columns import ModelColumns
from polars_cyclic._data.source import open_history
from polars_cyclic._data.time_scale import TimeScale
from polars_cyclic._data.type_column import insert_type_column
from polars_cyclic._errors import DataError
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import convert_span_to_ticks
from polars_cyclic._time.folding import find_cycle_edges
from polars_cyclic._time.periods import resolve_period

type Period = str | float | timedelta

_FIXED_PERIODS = ("1ms", "10ms", "100ms", "1s", "10s", "1m", "5m", "15m", "1h", "6h", "1d", "1w")
_LONG_PERIODS = {True: ("1mo", "1q", "1y", "10y"), False: ("30d", "100d", "365d", "3650d")}


def round_step(minimum: float) -> float:
    """Return the smallest 1, 2 or 5 times a power of ten that is at least `minimum`."""
    power = math.floor(math.log10(minimum))
    steps = (float(f"{digit}e{power}") for digit in (1, 2, 5, 10))
    return next(step for step in steps if step >= minimum * (1 - 1e-9))


def choose_period(axis: TimeAxis, span: float, max_periods: int) -> Period:
    """Return the shortest standard period that divides `span` ticks into `max_periods`."""
    if axis.time_kind == "number":
        return round_step(span / max_periods) if span > 0 else 1.0
    choices = (*_FIXED_PERIODS, *_LONG_PERIODS[axis.is_calendar])
    min_length = max(span / max_periods, 1)
    return next(
        (
            period
            for period in choices
            if convert_span_to_ticks(period, axis, "every") >= min_length
        ),
        choices[-1],
    )


def compute_period_edges(axis: TimeAxis, every: Period, first: float, last: float) -> Array:
    """The edges, in ticks, of the periods that (first, last] touches."""
    _limits.CHART_PERIODS.check_count(
        (last - first) / resolve_period(every, axis).length, "use a longer `every`"
    )
    return find_cycle_edges(resolve_period(every, axis), first, last)


def tabulate_periods(
    history_spec: EventHistorySpec, every: Period | None, max_periods: int
) -> tuple[pl.DataFrame, Period]:
    """`type`, `start`, `stop`, `events`, `exposure` and the mean `at_risk`; and the period.

    The first and last periods are clipped to the observed span.
    """
    history_spec = replace(history_spec, allows_empty_ends=True)  # the chart shows them
    with open_history(history_spec, ModelColumns(), "plot") as dataset:
        axis, summary = dataset.read_plan.axis, dataset.summary
        if summary.first_tick is None:
            raise DataError("the history has no exposure", "check the filters, since and until")
        if every is None:
            every = choose_period(axis, summary.last_tick - summary.first_tick, max_periods)
        inner = compute_period_edges(axis, every, summary.first_tick, summary.last_tick)[1:-1]
        edges = np.concatenate([[summary.first_tick], inner, [summary.last_tick]])
        totals = dataset.blocks.sum(tabulate_types, TimeScale(), edges)
    ends = {"start": axis.to_times(edges[:-1]), "stop": axis.to_times(edges[1:])}
    tables = (
        pl.DataFrame(ends).with_columns(
            events=events, exposure=exposure / axis.ticks_per_day, at_risk=exposure / np.diff(edges)
        )
        for events, exposure in totals
    )
    types = dataset.read_plan.types
    return pl.concat(
        insert_type_column(table, types, event_type_index)
        for event_type_index, table in enumerate(tables)
    ), every
