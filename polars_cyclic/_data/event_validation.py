"""Validate the exposure rows and the events of a history, and format the invalid ones."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.event_plan import EventReadPlan
from polars_cyclic._data.history_spec import LOG_TABLE
from polars_cyclic._data.validation import NULL_HINT, RowValidator, ValidationReport
from polars_cyclic._data.windows import (
    excludes_start,
    find_placeholder_windows,
    includes_stop,
    shift_ticks,
)
from polars_cyclic._time.axis import MAX_TICK, TimeAxis

_LABEL_HINT = (
    "with type=, each row is at risk of one type; if the column labels the event, pass it as event="
)
# The days from 1970 to the years 1 and 10000, between which Python can print a date.
_PRINTABLE_DAYS = (-719_162, 2_932_897)


@dataclass(frozen=True, kw_only=True)
class ExposureRows:
    """A block's exposure rows as arrays, in their input order."""

    is_valid: Array
    """False for invalid rows, and for rows wholly outside `since` and `until`."""
    is_clipped: Array
    """True for otherwise valid rows that are wholly outside `since` and `until`."""
    start: Array
    stop: Array
    values: list[Array]
    """The values of each term."""
    roles: dict[str, Array]
    """`weights`, `offset`, `origin` and `time_key`, where the model reads them."""


def validate_exposure_rows(
    frame: pl.DataFrame, read_plan: EventReadPlan, report: ValidationReport
) -> ExposureRows:
    event_schema, model_columns = read_plan.event_schema, read_plan.model_columns
    is_event_log = event_schema.input_format == "events"
    validator = RowValidator(frame, event_schema.exposure_table_name, report)
    validator.reject_nulls("id", f"null id ({event_schema.id!r})")
    validator.reject_nulls("type", "null event type", NULL_HINT if is_event_log else _LABEL_HINT)
    start, stop = validator.read_windows(
        f"{NULL_HINT}; since= replaces null starts",
        "for subjects that are still observed, pass until=, the end of the log",
    )
    is_clipped = np.zeros(frame.height, bool)
    if read_plan.since is not None:
        is_clipped |= stop <= read_plan.since
        start = np.maximum(start, read_plan.since)
    if read_plan.until is not None:
        is_clipped |= start >= read_plan.until
        stop = np.minimum(stop, read_plan.until)
    validator.reject_rows(
        find_placeholder_windows(read_plan.axis, start, stop),
        "placeholder, non-finite or huge start or stop",
        "pass until= (or since=), the time at which the log ends (or begins); "
        "read epoch numbers with pl.from_epoch",
    )
    start = shift_ticks(start, read_plan.shifts.start)
    stop = shift_ticks(stop, read_plan.shifts.stop)
    _validate_counts(validator, read_plan.flag_name)

    # An interval of zero length has no exposure, but may hold an event.
    validator.is_exempt = is_clipped | (stop <= start if is_event_log else stop < start)
    validator.validate_variables(model_columns.variables)
    roles: dict[str, Array] = {
        key: frame[key].to_numpy() for key in ("weights", "offset") if key in frame.columns
    }
    if model_columns.origin is not None:
        roles["origin"] = validator.read_ticks("origin", "origin")
    if (covariates := model_columns.time_covariates) is not None:
        is_used = validator.is_valid & ~validator.is_exempt
        roles["time_key"] = covariates.validate_intervals(
            frame["time_key"], start, stop, is_used, validator.reject_rows
        )
    return ExposureRows(
        is_valid=validator.is_valid & ~validator.is_exempt,
        is_clipped=validator.is_valid & is_clipped,
        start=start,
        stop=stop,
        values=model_columns.design.extract_values(frame, is_clipped if is_clipped.any() else None),
        roles=roles,
    )


def validate_events(
    frame: pl.DataFrame, read_plan: EventReadPlan, report: ValidationReport
) -> tuple[Array, Array]:
    """Return a mask of the valid events up to the cutoff, and the tick of every event."""
    validator = RowValidator(frame, LOG_TABLE, report)
    validator.reject_nulls("id", f"null id ({read_plan.event_schema.id!r})")
    validator.reject_nulls("type", "null event type")
    time = shift_ticks(validator.read_ticks("time", "event time"), read_plan.shifts.event)
    _validate_counts(validator, read_plan.flag_name)
    if read_plan.cutoff is not None:
        validator.is_valid &= time <= read_plan.cutoff
    return validator.is_valid, time


def _validate_counts(validator: RowValidator, flag_name: str | None) -> None:
    if "count" in validator.frame.columns:
        counts = validator.frame.get_column("count").to_numpy()
        validator.reject_rows(
            ~((counts >= 0) & (counts == np.floor(counts)) & (counts < 2.0**53)),
            "null, negative or fractional event count",
            "an event flag or count is a non-negative integer",
        )
        if flag_name is not None:
            validator.reject_rows(
                counts > 1,
                f"event={flag_name!r} is above 1",
                f"`event` is a 0/1 flag or a text label. For numbers of events, pass "
                f"count={flag_name!r} instead; for status codes, compare with the code of the "
                f"event, as in event=pl.col({flag_name!r}) == 2",
            )


def restore_user_columns(rows: pl.DataFrame, read_plan: EventReadPlan) -> pl.DataFrame:
    """Return working rows with the user's column names, and ticks converted back to times."""
    event_schema, axis = read_plan.event_schema, read_plan.axis
    is_tick_end = {
        "start": excludes_start(event_schema.closed, axis.dtype),
        "stop": includes_stop(event_schema.closed, axis.dtype),
        "time": True,
    }
    names: dict[str, object] = {"start": event_schema.start, "stop": event_schema.stop}
    names |= {"time": event_schema.time, "count": read_plan.flag_name or "count"}
    if event_schema.id is not None:
        names["id"] = event_schema.id
    design = read_plan.model_columns.design
    # A basis's working column holds positions, which the user would not recognize.
    basis_keys = [key for key, term in zip(design.keys, design.terms, strict=True) if term.basis]
    for key, variable in read_plan.model_columns.variables.items():
        if key not in basis_keys:
            names[key] = variable.name
    display_columns: dict[str, pl.Series] = {}
    for series in rows.iter_columns():
        key = series.name
        if key in is_tick_end and axis.time_kind != "number":
            series = _convert_printable(series - int(is_tick_end[key] and axis.is_calendar), axis)
        elif key in ("type", "label") and read_plan.types:
            series = pl.Series(read_plan.types).gather(series)
        elif key not in names:
            continue
        name = names.get(key)
        display_columns.setdefault(name if isinstance(name, str) else key, series)
    return pl.DataFrame(display_columns)


def _convert_printable(ticks: pl.Series, axis: TimeAxis) -> pl.Series:
    """Convert ticks to times. Open ends and years that Python cannot print become null."""
    low, high = (day * axis.ticks_per_day for day in _PRINTABLE_DAYS)
    is_printable = ticks.is_between(max(low, 2**49 - MAX_TICK), min(high, MAX_TICK - 2**49) - 1)
    return pl.select(pl.when(is_printable).then(ticks)).to_series().cast(axis.dtype)
