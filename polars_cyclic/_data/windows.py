"""Convert windows under any closure to half-open intervals (start, stop] of ticks."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.history_spec import Closed, TimeBound
from polars_cyclic._frames import require_columns, select_column
from polars_cyclic._time.axis import MAX_TICK, TimeAxis, parse_time_literal
from polars_cyclic._time.midnights import count_midnights, is_midnight
from polars_cyclic._time.text import compute_last_days, read_time_column

_YEAR_100, _END_OF_2099 = -683_003, 47_480  # days from 1970
_YEAR_2262 = 106_651  # the last year of nanosecond datetimes, whose maximum is a placeholder
_MIN_PLACEHOLDER_DAYS = 50 * 365


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeColumn:
    """A column of times, or one value for every row."""

    name: str
    values: pl.Expr
    dtype: pl.DataType
    is_missing: pl.Expr
    """True for null or blank input, and false for text that could not be parsed."""
    last_days: pl.Expr | None = None
    """For dates given as text: the last day of a week or month, whose first is in `values`."""
    frame: pl.DataFrame | pl.LazyFrame | None = None
    """The frame that `values` reads; None for one value."""

    @staticmethod
    def from_bound(
        bound: TimeBound,
        role: str,
        frame: pl.DataFrame | pl.LazyFrame,
        schema: pl.Schema,
        table: str,
        *,
        strict: bool = True,
    ) -> TimeColumn:
        if not isinstance(bound, str) or (bound not in schema and bound[:4].isdigit()):
            series = parse_time_literal(bound, role)
            last_day = parse_time_literal(bound, role, last_day=True).item()
            return TimeColumn(
                name=role,
                values=pl.lit(series.item(), series.dtype),
                dtype=series.dtype,
                is_missing=pl.lit(False),
                last_days=None if last_day == series.item() else pl.lit(last_day),
            )
        hint = f"pass {role}= a column name, or one value for all rows"
        hint += ", such as start=0" * (role == "start")
        require_columns(schema, [bound], table, None if role == "time" else hint)
        values, dtype = read_time_column(frame, bound, schema[bound], strict=strict)
        raw = select_column(bound)
        if dtype.is_float() and isinstance(frame, pl.DataFrame) and _is_empty(frame[bound]):
            values, dtype = pl.lit(None), pl.Null()
        if schema[bound] == pl.String:
            blank = raw.str.strip_chars().fill_null("") == ""
            last_days = compute_last_days(raw, values) if dtype == pl.Date else None
            return TimeColumn(
                name=bound,
                values=values,
                dtype=dtype,
                is_missing=blank,
                last_days=last_days,
                frame=frame,
            )
        return TimeColumn(
            name=bound, values=values, dtype=dtype, is_missing=raw.is_null(), frame=frame
        )

    def to_ticks(self, axis: TimeAxis, *, after: bool = False) -> pl.Expr:
        """Return the start of each value in ticks or, with `after`, its end."""
        if axis.time_kind == "date" and isinstance(self.dtype, pl.Datetime):
            # A window between times of day holds the days whose midnights it contains.
            day = self.values.dt.date().to_physical().cast(pl.Int64)
            return day + (1 if after else (~is_midnight(self.values, self.dtype)).cast(pl.Int64))
        values = self.last_days if after and self.last_days is not None else self.values
        return axis.to_ticks(values, self.dtype, after=after)

    def count_midnights(self) -> int | None:
        frame = pl.DataFrame() if self.frame is None else self.frame
        return count_midnights(frame, self.values, self.dtype)

    def convert_to_dates(self) -> TimeColumn:
        return replace(self, values=self.values.dt.date(), dtype=pl.Date())

    def convert_midnights(self) -> TimeColumn:
        """Return this column as dates if it holds only midnights, and otherwise unchanged."""
        return self if self.count_midnights() is None else self.convert_to_dates()

    def cast_if_empty(self, other: TimeColumn) -> TimeColumn:
        """Return this column, cast to the dtype of `other` if it holds only nulls."""
        if self.dtype == pl.Null:
            return replace(self, values=self.values.cast(other.dtype), dtype=other.dtype)
        return self


def _is_empty(values: pl.Series) -> bool:
    """Whether every value is null; pandas gives such a column a float dtype."""
    return values.null_count() == len(values) > 0


def excludes_start(closed: Closed | None, dtype: pl.DataType) -> bool:
    """Whether a window excludes its `start` value."""
    return dtype not in (pl.Date, pl.Datetime) if closed is None else closed in ("right", "none")


def includes_stop(closed: Closed | None, dtype: pl.DataType) -> bool:
    """Whether a window includes its `stop` value."""
    return dtype != pl.Datetime if closed is None else closed in ("right", "both")


def build_window_columns(
    axis: TimeAxis,
    start: TimeColumn,
    stop: TimeColumn,
    closed: Closed | None,
    open_ends: tuple[bool, bool],
) -> dict[str, pl.Expr]:
    """Return `start` and `stop` in ticks, and `is_reversed`.

    `open_ends` says whether a null start, and a null stop, is unbounded instead of invalid.
    """
    unbounded = np.inf if axis.time_kind == "number" else MAX_TICK
    first = start.to_ticks(axis, after=excludes_start(closed, start.dtype))
    last = stop.to_ticks(axis, after=includes_stop(closed, stop.dtype))
    latest = stop.to_ticks(axis, after=True)
    has_time_of_day = axis.time_kind == "date" and start.dtype == pl.Datetime
    earliest = (start.convert_to_dates() if has_time_of_day else start).to_ticks(axis)
    is_reversed = latest <= earliest if axis.is_calendar else latest < earliest
    return {
        "start": pl.when(start.is_missing).then(-unbounded).otherwise(first)
        if open_ends[0]
        else first,
        "stop": pl.when(stop.is_missing).then(unbounded).otherwise(last) if open_ends[1] else last,
        "is_reversed": is_reversed.fill_null(False),
    }


class TickShifts(NamedTuple):
    """The shifts, in units in the last place, that make numeric windows (start, stop].

    Calendar windows are shifted by whole ticks in `build_window_columns` instead.
    """

    start: int = 0
    stop: int = 0
    event: int = 0

    @staticmethod
    def from_closure(
        axis: TimeAxis, closed: Closed | None, events_closed: Closed | None
    ) -> TickShifts:
        if axis.is_calendar:
            return TickShifts()
        event = int(not excludes_start(events_closed, axis.dtype))
        start, stop = excludes_start(closed, axis.dtype), includes_stop(closed, axis.dtype)
        return TickShifts(start=event - (not start), stop=event - (not stop), event=event)

    def get_folding_shifts(self, axis: TimeAxis) -> TickShifts:
        """Return the shifts to apply again after folding, whose rounding removes them."""
        return self if axis.time_kind == "number" else TickShifts()


def shift_ticks(ticks: Any, steps: int) -> Any:
    if not steps:
        return ticks
    if np.asarray(ticks).dtype.kind == "f":
        return np.nextafter(ticks, steps * np.inf)
    return ticks + steps


def convert_ticks(ticks: pl.Series) -> tuple[Array, Array]:
    """Return the ticks as an array, and a mask of those that are null or NaN."""
    if ticks.dtype.is_float():
        values = ticks.to_numpy()
        return values, np.isnan(values)
    if not ticks.null_count():
        return ticks.to_numpy(), np.zeros(len(ticks), bool)
    return ticks.fill_null(0).to_numpy(), ticks.is_null().to_numpy()


def find_placeholder_windows(
    axis: TimeAxis, start: Array, stop: Array, *, is_literal_stop: bool = False
) -> Array:
    """Return a mask of the windows with an end such as 9999-12-31 or the largest Int64.

    A far end is real if the other end is near it, as in epoch nanoseconds or a window in 2099.
    A date before 2262 is also real if the caller passed it as a value (`is_literal_stop`).
    """
    if axis.time_kind == "number":
        is_far_start = (start <= -(2.0**53)) & (start / 4 <= stop)
        is_far_stop = (stop >= 2.0**53) & (stop / 4 >= start)
        return np.asarray(is_far_start | is_far_stop | (start <= -MAX_TICK) | (stop >= MAX_TICK))
    if axis.time_kind == "duration":
        return np.asarray((start <= -MAX_TICK // 2) | (stop >= MAX_TICK // 2))
    day = axis.ticks_per_day
    is_far_start = start <= max(_YEAR_100 * day, -MAX_TICK + 2**49)
    is_far_stop = (stop >= _END_OF_2099 * day) & (start < stop - _MIN_PLACEHOLDER_DAYS * day)
    is_far_stop &= not is_literal_stop
    return np.asarray(is_far_start | is_far_stop | (stop >= _YEAR_2262 * day))
