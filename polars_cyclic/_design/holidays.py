"""Indicator columns for holidays and the days around them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from functools import lru_cache
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, sort_unique
from polars_cyclic._design.basis import Basis, require_count
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._time.axis import parse_time_literal

_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_UNNAMED = "day"


@dataclass(frozen=True, init=False)
class Holidays(Basis):
    """An effect for holidays, and for each day before and after them, against other days.

    A day has one level: that of the nearest holiday, or of the earlier of two that are equally
    near. A level that a fit never observed has no coefficient, and is predicted as an ordinary
    day. With a time zone, a day runs from midnight to midnight on the local clock.

    Parameters
    ----------
    time : str
        The column of dates or datetimes.
    dates : iterable of date, or mapping from date to str
        The holidays, past and future, as dates or ISO 8601 text. Listed dates share one
        coefficient. With a mapping, such as `holidays.US(years=range(2020, 2030))`, each name
        has its own.
    before, after : int, default 0
        The number of days before and after each holiday that get their own coefficients.
    name : str, optional
        The name of the term, and the prefix of its columns. Defaults to `"{time}_holidays"`.

    Raises
    ------
    ArgumentError
        If `dates` is empty or holds a value that is not a date, or `before` or `after` is not a
        non-negative integer.
    LimitError
        If the term would have more than 400 columns.

    Examples
    --------
    >>> from datetime import date
    >>> import polars as pl
    >>> term = Holidays("day", {date(2025, 12, 25): "Christmas"}, before=1)
    >>> days = pl.DataFrame({"day": [date(2025, 12, 24)]})
    >>> days.cyclic.with_basis(term).drop("day").row(0, named=True)
    {'day_holidays_Christmas-1': 1.0, 'day_holidays_Christmas': 0.0}
    """

    dates: tuple[date, ...]
    """In ascending order."""
    names: tuple[str, ...]
    """The name of each date."""
    before: int
    after: int
    observed_codes: tuple[int, ...] | None
    """The codes of the levels that a fit observed; None before a fit."""

    is_indicator: ClassVar[bool] = True

    def __init__(
        self,
        time: str,
        dates: Iterable[date | str] | Mapping[Any, str],
        before: int = 0,
        after: int = 0,
        *,
        name: str | None = None,
    ) -> None:
        self._initialize_fields("holidays", time, None, None, name)
        if isinstance(dates, str) or not isinstance(dates, Iterable):
            raise ArgumentError(f"`dates` must be a list of dates or a mapping, not {dates!r}")
        pairs = dates.items() if isinstance(dates, Mapping) else ((d, _UNNAMED) for d in dates)
        names = dict(sorted((_parse_date(value), str(label)) for value, label in pairs))
        if not names:
            raise ArgumentError(
                "`dates` is empty",
                "the holidays package needs years=, as in holidays.US(years=range(2020, 2030))",
            )
        self._set_fields(
            dates=tuple(names),
            names=tuple(names.values()),
            before=require_count("before", before, 0),
            after=require_count("after", after, 0),
            observed_codes=None,
        )
        _limits.HOLIDAY_COLUMNS.check_count(
            len(set(self.names)) * (self.before + self.after + 1),
            "reduce `before` and `after`, or give the dates as a list",
        )

    @property
    def labels(self) -> list[str]:
        labels = [
            f"{name}{offset:+d}" if offset else name
            for name in sorted(set(self.names))
            for offset in range(-self.before, self.after + 1)
        ]
        return [labels[code - 1] for code in self._list_codes()]

    @property
    def needs_data(self) -> bool:
        return self.observed_codes is None

    def bind_dtype(self, dtype: pl.DataType) -> Self:
        term = super().bind_dtype(dtype)
        if term.axis is None or not term.axis.is_calendar:
            raise DataError(f"Holidays needs dates or datetimes, and {self.column!r} is {dtype}")
        return term

    def compute_position(self, times: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        """Return the level code of each time, which is 0 on an ordinary day."""
        assert self.axis is not None
        day = self.axis.to_wall_clock(self.axis.to_ticks(times, dtype)) // self.axis.ticks_per_day
        days, codes = _assign_codes(self.dates, self.names, self.before, self.after)
        code = day.replace_strict(pl.Series(days), pl.Series(codes), default=0)
        return pl.when(times.is_not_null()).then(code.cast(pl.Float64))

    def build_columns(self, position: Any) -> list[Any]:
        return [(position == code) * 1.0 for code in self._list_codes()]

    def keep_all_levels(self) -> Self:
        """Return this term with its current columns fixed, so that fitting drops none."""
        return self.replace(observed_codes=tuple(self._list_codes()))

    def fit_position_counts(self, positions: Array, counts: Array) -> Self:
        observed_codes = tuple(
            np.intersect1d(list(self._list_codes()), positions.round()).astype(int).tolist()
        )
        if not observed_codes:
            raise DataError(
                f"no observed day is a holiday of {self.name!r}, whose dates run from "
                f"{self.dates[0]} to {self.dates[-1]}",
                "list the holidays of the observed years too, or drop the term",
            )
        return self.replace(observed_codes=observed_codes)

    def list_jump_ticks(self, first: Any, last: Any) -> Array:
        assert self.axis is not None
        days, _ = _assign_codes(self.dates, self.names, self.before, self.after)
        return self.axis.list_day_starts(sort_unique(np.append(days, days + 1)), first, last)

    def _list_codes(self) -> Iterable[int]:
        if self.observed_codes is not None:
            return self.observed_codes
        _, codes = _assign_codes(self.dates, self.names, self.before, self.after)
        return map(int, sort_unique(codes))


def _parse_date(value: Any) -> date:
    if isinstance(value, str | np.datetime64):
        value = parse_time_literal(value, "dates").item()
    if not isinstance(value, date) or value != value:  # pandas' NaT is a datetime
        raise ArgumentError(f"`dates` must hold dates, not {value!r}")
    return value.date() if isinstance(value, datetime) else value


@lru_cache(maxsize=16)
def _assign_codes(
    dates: tuple[date, ...], names: tuple[str, ...], before: int, after: int
) -> tuple[Array, Array]:
    """Return the days that have a level, and the code of each, from 1."""
    offsets = np.arange(-before, after + 1)
    holidays = np.array([value.toordinal() for value in dates]) - _EPOCH_ORDINAL
    name_indices = np.unique(np.array(names, object), return_inverse=True)[1]
    priority = np.lexsort((-offsets, np.abs(offsets)))
    codes = (1 + priority[:, None] + name_indices * len(offsets)).ravel()
    days, first_indices = np.unique(offsets[priority, None] + holidays, return_index=True)
    return days, codes[first_indices]
