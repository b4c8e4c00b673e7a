"""Parsing of ISO 8601 text: dates, datetimes, weeks and months. Other formats are refused."""

import re
from dataclasses import dataclass
from datetime import date, datetime

import polars as pl

from polars_cyclic._errors import ArgumentError, build_row_error
from polars_cyclic._frames import select_column, translate_polars_errors

_DATE = r"\d{4}-\d\d-\d\d"
_TIME_OF_DAY = r"[T ]\d\d:\d\d(:\d\d(\.\d+)?)?"
_UTC = r"(Z|[+-]00:?00)$"


@dataclass(frozen=True, kw_only=True)
class _DateFormat:
    pattern: str
    strptime_format: str
    first_day_suffix: str = ""
    """What completes a week or a month to its first day."""

    def parse_dates(self, text: pl.Expr) -> pl.Expr:
        full_text = text + self.first_day_suffix if self.first_day_suffix else text
        dates = full_text.str.to_date(self.strptime_format, strict=False)
        return pl.when(text.str.contains(self.pattern)).then(dates)


_DATE_FORMATS = (
    _DateFormat(pattern=f"^{_DATE}$", strptime_format="%Y-%m-%d"),
    _DateFormat(pattern=r"^\d{4}-W\d\d-\d$", strptime_format="%G-W%V-%u"),
    _DateFormat(pattern=r"^\d{4}-W\d\d$", strptime_format="%G-W%V-%u", first_day_suffix="-1"),
    _DateFormat(pattern=r"^\d{4}-\d\d$", strptime_format="%Y-%m-%d", first_day_suffix="-01"),
)


def read_time_column(
    frame: pl.DataFrame | pl.LazyFrame,
    name: str,
    dtype: pl.DataType,
    *,
    strict: bool = True,
) -> tuple[pl.Expr, pl.DataType]:
    """Return an expression for a time column, and its dtype. Only a text column is scanned.

    A week or a month gives its first day. Text that cannot be parsed raises a `DataError`,
    or becomes null if `strict` is false.
    """
    if dtype != pl.String:
        return select_column(name), dtype
    text = select_column(name).str.strip_chars()
    # The most frequent format is used, so that an error shows the exceptions.
    summary = frame.lazy().select(
        value_count=(text != "").sum(),
        date_count=text.str.contains(f"^{_DATE}").sum(),
        datetime_count=text.str.contains(f"^{_DATE}{_TIME_OF_DAY}").sum(),
        is_utc=text.str.contains(f"{_TIME_OF_DAY}{_UTC}").any(),
        has_nanoseconds=text.str.contains(r"\.\d{7}").any(),
    )
    with translate_polars_errors():
        value_count, date_count, datetime_count, is_utc, has_nanoseconds = summary.collect().row(0)
    if not value_count:
        return pl.lit(None), pl.Null()
    if 2 * datetime_count > date_count:
        dtype = pl.Datetime("ns" if has_nanoseconds else "us", "UTC" if is_utc else None)
        times = _parse_datetimes(text, dtype)
    else:
        date_format = _DATE_FORMATS[0]
        if 2 * date_count <= value_count:
            matches = (text.str.contains(f.pattern).sum().alias(f.pattern) for f in _DATE_FORMATS)
            counts = frame.lazy().select(matches).collect().row(0)
            date_format = _DATE_FORMATS[counts.index(max(counts))]
        dtype, times = pl.Date(), date_format.parse_dates(text)
    if strict:
        invalid_rows = (
            frame.lazy().select(select_column(name)).filter(times.is_null() & (text != ""))
        )
        count, examples = pl.collect_all([invalid_rows.select(pl.len()), invalid_rows.head()])
        if count.item():
            message = f"{name!r} is text that is not one kind of ISO date or time"
            hint = _build_parse_hint(name, examples.item(0, 0))
            raise build_row_error(message, examples, hint, count.item())
    return times, dtype


def compute_last_days(text: pl.Expr, first_days: pl.Expr) -> pl.Expr:
    """Return the last day of each ISO date, week or month, given the days parsed from `text`."""
    length = text.str.strip_chars().str.len_bytes()
    week_ends = first_days + pl.duration(days=6)
    last_days = pl.when(length == len("2020-03")).then(first_days.dt.month_end())
    return last_days.when(length == len("2020-W53")).then(week_ends).otherwise(first_days)


def parse_time_text(text: str, name: str, *, last_day: bool = False) -> date:
    """Parse one ISO 8601 date or datetime. A week or a month gives its first or `last_day`."""
    for date_format in _DATE_FORMATS[2:]:
        if re.match(date_format.pattern, text):
            days = date_format.parse_dates(pl.lit(text))
            day: date | None = pl.select(
                compute_last_days(pl.lit(text), days) if last_day else days
            ).item()
            if day is not None:
                return day
    try:
        return (date if len(text) == 10 else datetime).fromisoformat(text)
    except ValueError:
        raise ArgumentError(f"`{name}` is {text!r}, which is not an ISO date") from None


def _parse_datetimes(text: pl.Expr, dtype: pl.Datetime) -> pl.Expr:
    pattern = f"^{_DATE}{_TIME_OF_DAY}{_UTC if dtype.time_zone else '$'}"
    normalized = (
        text.str.replace(_UTC, "").str.replace("T", " ").str.replace(r"( \d\d:\d\d)$", "$1:00")
    )
    parsed = normalized.str.strptime(dtype, "%Y-%m-%d %H:%M:%S%.f", strict=False)
    return pl.when(text.str.contains(pattern)).then(parsed)


def _build_parse_hint(name: str, example: str) -> str:
    column = f"pl.col({name!r})"
    if example.strip().lstrip("-").replace(",", "").replace(".", "", 1).isdigit():
        return f'if these are numbers, use {column}.str.replace(",", ".").cast(pl.Float64)'
    if pl.Series([example]).str.contains(r":\d\d(\.\d+)? ?[+-]\d\d").item():
        return f'name the local zone, as in {column}.str.to_datetime(time_zone="Europe/Paris")'
    if pl.Series([example.strip()]).str.contains(f"^{_DATE}({_TIME_OF_DAY})?$").item():
        return f"correct these; if dates and datetimes are mixed, use {column}.str.slice(0, 10)"
    return (
        f'parse it with its own format, as in {column}.str.to_date("%d/%m/%Y"); '
        'read markers of missing values with pl.scan_csv(..., null_values="NA")'
    )
