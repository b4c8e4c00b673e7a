"""Gregorian month arithmetic. Days and months are counted from 1 January 1970."""

from typing import Any

import numpy as np
import polars as pl

# Not from strftime, whose output depends on the locale.
MONTH_NAMES = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")


def get_month_start_day(month: Any) -> Any:
    """Return the first day of `month`: an integer, an array or an expression."""
    # In years that start in March, the leap day is last and does not move any month.
    year, month_from_march = (month - 2) // 12 + 1970, (month - 2) % 12
    leap_days = year // 4 - year // 100 + year // 400
    return 365 * year + leap_days + (153 * month_from_march + 2) // 5 - 719_468


def split_days(days: Any) -> tuple[Any, Any, Any]:
    """Return the month of each day, its index in that month from 0, and the month's length."""
    if isinstance(days, pl.Expr):
        dates = days.cast(pl.Date).dt
        months = (dates.year().cast(pl.Int64) - 1970) * 12 + dates.month() - 1
        return months, dates.day().cast(pl.Int64) - 1, dates.days_in_month().cast(pl.Int64)
    month = np.asarray(days).astype("datetime64[D]").astype("datetime64[M]").astype(np.int64)
    start = get_month_start_day(month)
    return month, days - start, get_month_start_day(month + 1) - start
