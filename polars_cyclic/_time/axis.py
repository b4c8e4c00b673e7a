"""The time axis: the kind of time in a column, and its conversion to and from ticks.

Ticks are Float64 for numbers. For dates, datetimes and durations they are Int64 counts of the
dtype's unit, in elapsed time. A date or datetime `v` denotes the interval (v, v + 1] of ticks.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import convert_midnights_to_dates
from polars_cyclic._time.text import parse_time_text

type TimeValue = float | date | datetime | timedelta
type TimeUnit = Literal["ms", "us", "ns"]

TICKS_PER_DAY = {"d": 1, "ms": 86_400_000, "us": 86_400_000_000, "ns": 86_400_000_000_000}
# Ticks saturate at this value, so that 9999-12-31 in nanoseconds does not overflow.
MAX_TICK = 2**63 - 2**50


@dataclass(frozen=True, kw_only=True)
class TimeAxis:
    """The kind, resolution and time zone that all time columns of a model share."""

    time_kind: Literal["number", "date", "datetime", "duration"]
    unit: TimeUnit = "us"
    time_zone: str | None = None

    @staticmethod
    def from_dtype(dtype: pl.DataType, name: str) -> TimeAxis:
        if isinstance(dtype, pl.Datetime):
            return TimeAxis(time_kind="datetime", unit=dtype.time_unit, time_zone=dtype.time_zone)
        if isinstance(dtype, pl.Duration):
            return TimeAxis(time_kind="duration", unit=dtype.time_unit)
        if dtype == pl.Date:
            return TimeAxis(time_kind="date")
        if dtype.is_numeric():
            return TimeAxis(time_kind="number")
        raise DataError(
            f"{name!r} is {dtype}, which is not a time",
            "use numbers, dates, datetimes or durations",
        )

    def merge_axis(self, other: TimeAxis, name: str) -> TimeAxis:
        """Return this axis with the finer of both units. Raise if `other` is incompatible."""
        if self.time_kind == "datetime" and other.time_kind == "date":
            return self
        if self.time_kind == "date" and other.time_kind == "datetime":
            raise DataError(
                f"{name!r} has times of day, but the other times are dates",
                f"convert it to a date: pl.col({name!r}).dt.date()",
            )
        if self.time_kind != other.time_kind:
            raise DataError(
                f"{name!r} is a {other.time_kind}, but the other times are {self.time_kind}s",
                "use one kind of time in all columns; convert spreadsheet day numbers with "
                "(pl.col(...) - 25_569).cast(pl.Date)",
            )
        if (self.time_zone is None) != (other.time_zone is None):
            raise DataError(
                f"naive and zoned times are mixed: {name!r} has time zone {other.time_zone}, "
                f"and the other times have {self.time_zone}",
                "set the time zone of the naive times: "
                f"pl.col(...).dt.replace_time_zone({self.time_zone or other.time_zone!r})",
            )
        return replace(self, unit=max(self.unit, other.unit, key=TICKS_PER_DAY.__getitem__))

    @property
    def is_calendar(self) -> bool:
        return self.time_kind in ("date", "datetime")

    @property
    def naive(self) -> TimeAxis:
        """The axis of this axis's wall-clock ticks."""
        return replace(self, time_zone=None)

    @property
    def ticks_per_day(self) -> int:
        """Ticks in the default unit of exposure: a day, or 1 for numbers."""
        return 1 if self.time_kind in ("number", "date") else TICKS_PER_DAY[self.unit]

    @property
    def dtype(self) -> pl.DataType:
        if self.time_kind == "datetime":
            return pl.Datetime(self.unit, self.time_zone)
        return pl.Date() if self.time_kind == "date" else self.gap_dtype

    @property
    def gap_dtype(self) -> pl.DataType:
        return pl.Float64() if self.time_kind == "number" else pl.Duration(self.unit)

    def to_ticks(self, times: pl.Expr, dtype: pl.DataType, *, after: bool = False) -> pl.Expr:
        """Return the start of each value's tick or, with `after` on a calendar, its end."""
        if self.time_kind == "number":
            # A direct cast would turn the Float32 0.3 into 0.30000001192.
            return (times.cast(pl.String) if dtype == pl.Float32 else times).cast(pl.Float64)
        ticks = times.to_physical().cast(pl.Int64)
        if after and dtype == pl.Date:
            ticks += 1
        source_ticks_per_day = TICKS_PER_DAY[getattr(dtype, "time_unit", "d")]
        if source_ticks_per_day > self.ticks_per_day:
            ticks //= source_ticks_per_day // self.ticks_per_day
        elif source_ticks_per_day < self.ticks_per_day:
            factor = self.ticks_per_day // source_ticks_per_day
            ticks = ticks.clip(-MAX_TICK // factor, MAX_TICK // factor) * factor
        if dtype == pl.Date:
            return self.from_wall_clock(ticks)
        return ticks.clip(upper_bound=MAX_TICK) + 1 if after and self.is_calendar else ticks

    def to_wall_clock(self, ticks: pl.Expr) -> pl.Expr:
        """Convert elapsed ticks to local wall-clock ticks."""
        if self.time_zone is None:
            return ticks
        return ticks.cast(self.dtype).dt.replace_time_zone(None).to_physical()

    def from_wall_clock(self, wall: pl.Expr) -> pl.Expr:
        """Return the first elapsed tick at which the wall clock is at or past `wall`."""
        if self.time_zone is None:
            return wall

        def localize_ticks(ticks: pl.Expr, ambiguous: Literal["earliest", "latest"]) -> pl.Expr:
            naive = ticks.cast(pl.Datetime(self.unit))
            zoned = naive.dt.replace_time_zone(
                self.time_zone, ambiguous=ambiguous, non_existent="null"
            )
            return zoned.to_physical()

        hour = self.ticks_per_day // 24
        return pl.coalesce(
            localize_ticks(wall, "earliest"),
            localize_ticks(wall - 1, "latest") + 1,
            localize_ticks(wall // hour * hour - 1, "latest") + 1,
            localize_ticks(wall + hour, "earliest") - hour,
        )

    def to_day_starts(self, days: Array, time_of_day: int = 0) -> Array:
        """Return the tick at which `time_of_day` occurs on each local day since 1970."""
        ticks: Array = days * self.ticks_per_day + time_of_day
        if self.time_zone is None:
            return ticks
        frame = pl.Series(ticks).to_frame()
        return frame.select(self.from_wall_clock(pl.first())).to_series().to_numpy()

    def list_day_starts(self, days: Array, first: int, last: int, time_of_day: int = 0) -> Array:
        """Return those `to_day_starts` that lie in the ticks [first, last]."""
        first_day, last_day = first // self.ticks_per_day - 2, last // self.ticks_per_day + 2
        ticks = self.to_day_starts(days[(days >= first_day) & (days <= last_day)], time_of_day)
        return np.asarray(ticks[(ticks >= first) & (ticks <= last)])

    def convert_literal(self, value: TimeValue | str, name: str, *, after: bool = False) -> Any:
        """Convert one value to ticks, as `to_ticks` does."""
        series = parse_time_literal(value, name, dates=self.time_kind == "date", last_day=after)
        self.merge_axis(TimeAxis.from_dtype(series.dtype, name), name)
        return series.to_frame().select(self.to_ticks(pl.first(), series.dtype, after=after)).item()

    def build_series(self, values: Iterable[TimeValue]) -> pl.Series:
        """Return `values` as a series. On an axis of dates, midnights become dates."""
        series = pl.Series("values", list(values))
        return convert_midnights_to_dates(series) if self.time_kind == "date" else series

    def to_times(self, ticks: Array) -> pl.Series:
        """Convert ticks to values of the axis's dtype."""
        return pl.Series(ticks).cast(self.dtype)

    def to_gaps(self, ticks: Array) -> pl.Series:
        """Convert lengths in ticks, which may be fractional, to floats or durations."""
        if self.time_kind == "number":
            return pl.Series(ticks, dtype=pl.Float64)
        scaled = pl.Series(
            ticks * (TICKS_PER_DAY[self.unit] // self.ticks_per_day), nan_to_null=True
        )
        return (scaled.round() if scaled.dtype.is_float() else scaled).cast(self.gap_dtype)


def parse_time_literal(
    value: object, name: str, *, dates: bool = False, last_day: bool = False
) -> pl.Series:
    """Return a time as a series of length 1.

    Text is parsed as ISO 8601; a week or a month gives its first day, or its `last_day`. With
    `dates`, a naive midnight becomes a date.
    """
    if isinstance(value, str):
        value = parse_time_text(value, name, last_day=last_day)
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = (
            value.item() if isinstance(value.item(), date | timedelta) else pl.Series([value])[0]
        )
    if isinstance(value, date | timedelta) and value == value:  # false for pandas' NaT
        series = pl.Series("value", [value])
        return convert_midnights_to_dates(series) if dates else series
    if (
        isinstance(value, Real | Decimal)
        and not isinstance(value, bool)
        and np.isfinite(float(value))
    ):
        return pl.Series("value", [float(value)])
    raise ArgumentError(f"`{name}` must be a finite number, date, datetime or timedelta: {value!r}")
