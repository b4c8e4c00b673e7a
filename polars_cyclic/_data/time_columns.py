"""A history's time columns, and the axis that they share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import polars as pl

from polars_cyclic._data.history_spec import LOG_TABLE, EventHistorySpec, TimeBound
from polars_cyclic._data.windows import TimeColumn
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import diagnose_separators, get_schema
from polars_cyclic._time.axis import TimeAxis, parse_time_literal

# With so many days, events that are all at midnight are dates, whatever the other times are.
_MIN_CONCLUSIVE_DAY_COUNT = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class HistoryTimeColumns:
    axis: TimeAxis
    time: TimeColumn
    start: TimeColumn
    stop: TimeColumn
    origin: TimeColumn | None
    since: TimeColumn | None
    until: TimeColumn | None


def read_time_columns(
    history_spec: EventHistorySpec,
    origin: TimeBound | None = None,
    *,
    strict: bool = True,
    fitted_axis: TimeAxis | None = None,
) -> HistoryTimeColumns:
    """A log without times, such as a header-only CSV file, takes the dtype of `fitted_axis`."""
    event_schema, rows = history_spec.event_schema, history_spec.exposure_rows
    schema, table = get_schema(rows), event_schema.exposure_table_name

    def read_bound(bound: TimeBound | None, role: str) -> TimeColumn:
        if bound is None:
            raise ArgumentError(
                f"the observation window has no `{role}`",
                "pass start= and stop= as values, or since= and until=, or an exposure frame",
            )
        return TimeColumn.from_bound(bound, role, rows, schema, table, strict=strict)

    if event_schema.input_format == "events":
        time = TimeColumn.from_bound(
            event_schema.time,
            "time",
            history_spec.events,
            get_schema(history_spec.events),
            LOG_TABLE,
            strict=strict,
        )
        if fitted_axis is not None:
            time = time.cast_if_empty(replace(time, dtype=fitted_axis.dtype))
        numeric = event_schema.start is None and time.dtype.is_numeric()
        start = read_bound(0 if numeric else event_schema.start, "start")
        stop = read_bound(event_schema.stop, "stop")
    else:
        time = stop = read_bound(event_schema.stop, "stop")
        start = read_bound(event_schema.start, "start")
    start, stop = start.cast_if_empty(time), stop.cast_if_empty(start.cast_if_empty(time))
    if time.dtype == pl.Null:
        raise DataError(
            f"the log has no events: {time.name!r} holds no times",
            diagnose_separators(get_schema(history_spec.events)),
            code="no_events",
        )
    bounds = {"start": start, "stop": stop}
    for role, value in (("since", history_spec.since), ("until", history_spec.until)):
        if value is not None:
            parse_time_literal(value, role)  # a column name is not accepted
            bounds[role] = TimeColumn.from_bound(value, role, rows, pl.Schema(), table)
    has_midnights = time.dtype == pl.Datetime and (
        _are_dates(time, bounds.values())
        if history_spec.has_dates is None
        else history_spec.has_dates
    )
    if origin is not None:
        bounds["origin"] = read_bound(origin, "origin")
    time = time.convert_to_dates() if has_midnights else time
    axis = TimeAxis.from_dtype(time.dtype, time.name)
    for role, column in bounds.items():
        if time.dtype == pl.Date:
            bounds[role] = column = column.convert_midnights()
        if not (has_midnights and column.dtype == pl.Datetime):
            merged = axis.merge_axis(TimeAxis.from_dtype(column.dtype, column.name), column.name)
            axis = axis if role in ("since", "until") else merged
    return HistoryTimeColumns(
        axis=axis,
        time=time,
        start=bounds["start"],
        stop=bounds["stop"],
        origin=bounds.get("origin"),
        since=bounds.get("since"),
        until=bounds.get("until"),
    )


def _are_dates(time: TimeColumn, bounds: Iterable[TimeColumn]) -> bool:
    day_count = time.count_midnights()
    return bool(day_count) and (
        (day_count or 0) >= _MIN_CONCLUSIVE_DAY_COUNT
        or all(bound.convert_midnights().dtype == pl.Date for bound in bounds)
    )


def resolve_dates(history_spec: EventHistorySpec) -> EventHistorySpec:
    """Return the history with `has_dates` set, so that all its subsets get the same time axis."""
    name = history_spec.event_schema.time
    if get_schema(history_spec.events).get(name) not in (pl.Datetime, pl.String):
        return history_spec
    axis = read_time_columns(history_spec, strict=False).axis
    return replace(history_spec, has_dates=axis.time_kind == "date")
