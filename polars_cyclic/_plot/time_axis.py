"""Time as a chart axis, and the names of periods and units."""

import math
from dataclasses import dataclass
from datetime import timedelta

import polars as pl

from polars_cyclic._data.period_totals import Period
from polars_cyclic._plot.canvas import alt, escape_label
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle, convert_span_to_ticks

_PERIOD_NAMES = {"1s": "second", "1m": "minute", "1h": "hour", "1d": "day", "1w": "week"}
_PERIOD_NAMES |= {"1mo": "month", "1q": "quarter", "1y": "year"}
_UNITS_PER_DAY = {"day": 1, "hour": 24, "minute": 1_440, "second": 86_400}

# A tick shows its finest non-zero component, with a 24-hour clock and months with their years.
_CALENDAR_LABEL = (
    "utcFormat(datum.value, utcmilliseconds(datum.value) ? '%S.%L'"
    " : utcseconds(datum.value) ? '%H:%M:%S'"
    " : utchours(datum.value) || utcminutes(datum.value) ? '%H:%M'"
    " : utcdate(datum.value) > 1 ? '%-d %b' : '%b %Y')"
)


@dataclass(frozen=True, kw_only=True)
class RateUnit:
    """The unit of time in which a chart shows rates. Results hold them per day."""

    name: str
    units_per_day: float = 1

    @property
    def title(self) -> str:
        return f"events per subject per {self.name}"


def choose_rate_unit(time_kind: str, bin_days: float) -> RateUnit:
    """Return the shortest unit, up to a day, that covers a bin of `bin_days` days."""
    if time_kind in ("number", "date"):
        return RateUnit(name="unit" if time_kind == "number" else "day")
    units = reversed(_UNITS_PER_DAY.items())
    name = next((name for name, per_day in units if bin_days * per_day <= 1 + 1e-9), "day")
    return RateUnit(name=name, units_per_day=_UNITS_PER_DAY[name])


def format_period(period: Period | Cycle) -> str:
    """Name a period, to follow the word "per"."""
    if isinstance(period, Cycle):
        return "period" if period.period is None else format_period(period.period)
    if isinstance(period, str | timedelta):
        return _PERIOD_NAMES.get(str(period), str(period))
    return "unit of time" if period == 1 else f"{period:.6g} units of time"


def format_age_unit(axis: TimeAxis, unit_ticks: float) -> str:
    """Name a unit of age in parentheses, to follow an axis title."""
    if axis.time_kind == "number":
        return "" if unit_ticks == 1 else f" (units of {unit_ticks:.6g})"
    for period, name in _PERIOD_NAMES.items():
        if math.isclose(convert_span_to_ticks(period, axis, "unit"), unit_ticks):
            return f" ({name}s)"
    return f" (units of {unit_ticks / axis.ticks_per_day:.6g} days)"


def convert_times_to_numbers(times: pl.Series) -> pl.Series:
    """Convert calendar times to wall-clock epoch milliseconds, and durations to days."""
    if times.dtype == pl.Duration:
        return times.dt.total_days(fractional=True)
    if times.dtype == pl.Datetime:
        times = times.dt.replace_time_zone(None)
    return times.dt.epoch("us") / 1000 if times.dtype.is_temporal() else times.cast(pl.Float64)


def format_times(times: pl.Series) -> pl.Series:
    if times.dtype == pl.Duration:
        return times.dt.to_string("polars")
    if times.dtype == pl.Datetime:
        return times.dt.to_string("%Y-%m-%d %H:%M:%S").str.replace(r"( 00:00)?:00$", "")
    labels = [f"{time:.10g}" if isinstance(time, float) else str(time) for time in times]
    return pl.Series(labels, dtype=pl.String)


def build_time_fields(times: pl.Series) -> dict[str, pl.Series]:
    """Return the `time` field that `build_time_axis` encodes, and the `when` tooltip."""
    return {"time": convert_times_to_numbers(times), "when": format_times(times)}


def build_time_axis(
    dtype: pl.DataType, name: str, *, padding: int = 0, tick_count: int = 7
) -> alt.X:
    """Encode the `time` field. A UTC scale keeps the viewer's time zone from shifting it."""
    if dtype in (pl.Date, pl.Datetime):
        axis = alt.Axis(
            title=None, labelExpr=_CALENDAR_LABEL, tickCount=tick_count, labelSeparation=8
        )
        return alt.X("time:T", axis=axis, scale=alt.Scale(type="utc", padding=padding))
    title = escape_label(name) + " (days)" * (dtype == pl.Duration)
    scale = alt.Scale(zero=False, nice=False, padding=padding)
    return alt.X("time:Q", axis=alt.Axis(title=title, tickCount=tick_count), scale=scale)
