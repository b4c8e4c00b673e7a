"""The public `Cycle`, and the parsing of periods."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import pairwise
from numbers import Real
from typing import Literal

from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._time.axis import TICKS_PER_DAY, TimeAxis, TimeValue, parse_time_literal

_NANOSECONDS_PER_DAY = TICKS_PER_DAY["ns"]
_MONTHS_PER_UNIT = {"y": 12, "q": 3, "mo": 1}
_NANOSECONDS_PER_UNIT = {
    "w": 7 * _NANOSECONDS_PER_DAY,
    "d": _NANOSECONDS_PER_DAY,
    "h": _NANOSECONDS_PER_DAY // 24,
    "m": 60 * 10**9,
}
_NANOSECONDS_PER_UNIT |= {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_PERIOD_PATTERN = re.compile(r"(\d{1,9})(y|q|mo|w|d|h|ms|m|s|us|ns)")
MEAN_MONTH_DAYS = 365.2425 / 12


@dataclass(frozen=True, repr=False)
class Cycle:
    """A repeating interval of time. Each cycle starts at a renewal.

    Parameters
    ----------
    period : str, float or timedelta
        A calendar period (`"1y"`, `"1q"`, `"1mo"`, `"1w"`, `"1d"`, `"8h"`, a timedelta), or a
        number for numeric time.
    origin : float, date, datetime or timedelta, optional
        Any one renewal. Defaults to 0, or to 1 January, Monday or midnight on the local clock.
    align : {"date", "gap"}, default "date"
        Which times of different cycles correspond, for periods of whole months. `"date"` matches
        calendar dates in years, and days of the month in other periods, where the last days are
        counted from the end of the month. `"gap"` matches the time elapsed since the renewal.
        For any other period the two are the same, and the attribute is `"gap"`.

    Raises
    ------
    ArgumentError
        If `period` is not a positive number or a period of at most 200 years, or mixes months
        with fixed units.

    Examples
    --------
    >>> from datetime import date
    >>> Cycle("1y", origin=date(2020, 7, 1))
    Cycle('1y', origin=2020-07-01)
    >>> Cycle("1mo", align="gap")
    Cycle('1mo', align='gap')
    """

    period: str | float | timedelta | None
    origin: TimeValue | None = None
    renewals: tuple[TimeValue, ...] = ()
    align: Literal["date", "gap"] = field(default="date", kw_only=True)

    def __post_init__(self) -> None:
        require_choice("align", self.align, ("date", "gap"))
        if not self._is_month_based():  # both alignments are the same, so the cycles are equal
            object.__setattr__(self, "align", "gap")
        if not (self.renewals or isinstance(self.period, str | timedelta)) and (
            isinstance(self.period, bool)
            or not isinstance(self.period, Real)
            or not 1e-290 < float(self.period) < 1e290
        ):
            raise ArgumentError(
                f"a period must be a positive number or a calendar period, not {self.period!r}",
                'for example 24, "1y", "1w" or "1d"; list unequal renewals with Cycle.at([...])',
            )
        if self.origin is not None:
            object.__setattr__(self, "origin", parse_time_literal(self.origin, "origin").item())

    @classmethod
    def at(cls, renewals: Iterable[TimeValue]) -> Cycle:
        """Create cycles of unequal lengths from a list of renewals.

        Parameters
        ----------
        renewals : iterable of float, date, datetime or timedelta
            The start of each cycle in ascending order, and then the end of the last cycle.

        Returns
        -------
        Cycle
            A cycle whose `period` is None, aligned by gap.

        Raises
        ------
        ArgumentError
            If there are fewer than two renewals, or they are unsorted or of different types.

        Examples
        --------
        >>> Cycle.at([0, 366, 731])
        Cycle.at([0.0, ..., 731.0])
        """
        values = tuple(parse_time_literal(value, "renewals").item() for value in renewals)
        if (
            len(values) < 2
            or len({(type(value), getattr(value, "tzinfo", None) is None) for value in values}) > 1
            or any(earlier >= later for earlier, later in pairwise(values))
        ):
            raise ArgumentError(
                "`renewals` must be two or more times of one kind, in ascending order"
            )
        return cls(None, None, values)

    def __repr__(self) -> str:
        if self.renewals:
            return f"Cycle.at([{self.renewals[0]}, ..., {self.renewals[-1]}])"
        origin = "" if self.origin is None else f", origin={self.origin}"
        align = ", align='gap'" if self.align == "gap" and self._is_month_based() else ""
        return f"Cycle({self.period!r}{origin}{align})"

    def _is_month_based(self) -> bool:
        return isinstance(self.period, str | timedelta) and parse_period(self.period)[0] > 0


type IntoCycle = Cycle | str | float | timedelta


def to_cycle(cycle: IntoCycle) -> Cycle:
    return cycle if isinstance(cycle, Cycle) else Cycle(cycle)


def parse_period(period: str | timedelta) -> tuple[int, int]:
    """Return a calendar period as (months, nanoseconds), of which one is zero."""
    if isinstance(period, timedelta):
        months, nanoseconds = 0, period // timedelta(microseconds=1) * 1000
    else:
        parts = [] if _PERIOD_PATTERN.sub("", period) else _PERIOD_PATTERN.findall(period)
        months = sum(int(count) * _MONTHS_PER_UNIT.get(unit, 0) for count, unit in parts)
        nanoseconds = sum(int(count) * _NANOSECONDS_PER_UNIT.get(unit, 0) for count, unit in parts)
    if (months > 0) == (nanoseconds > 0) or months > 2400 or nanoseconds > 2**62:
        raise ArgumentError(
            f"{period!r} is not a period",
            'use months ("1y", "1q", "6mo") or a fixed length ("2w", "1d", "8h") up to 200 years',
        )
    return months, nanoseconds


def convert_span_to_ticks(span: str | float | timedelta, axis: TimeAxis, name: str) -> float:
    """Convert a length of time to ticks. A year is 365.2425 days, and a month 1/12 year."""
    if isinstance(span, str | timedelta) == (axis.time_kind == "number"):
        expected = "a number" if axis.time_kind == "number" else 'a period such as "1d"'
        raise ArgumentError(
            f"the times are {axis.time_kind}s, so `{name}` must be {expected}: {span!r}"
        )
    if isinstance(span, str | timedelta):
        months, nanoseconds = parse_period(span)
        return (
            months * MEAN_MONTH_DAYS * axis.ticks_per_day
            + nanoseconds * axis.ticks_per_day / _NANOSECONDS_PER_DAY
        )
    if not isinstance(span, Real) or not 0 < float(span) < math.inf:
        raise ArgumentError(f"`{name}` must be a positive number, not {span!r}")
    return float(span)
