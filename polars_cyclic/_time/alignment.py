"""Alignment of month-based cycles by calendar date.

Each day maps to a slot of a template cycle, so that equal dates have equal gaps. The template
has 365 slots a year if the period is a whole number of years, and otherwise 31 slots a month.
The last `month_end_days` days of a month take its last slots, so a short month skips the slots
before those. A leap day has a slot after the template, which leaves common years at their
elapsed gaps.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._time.months import get_month_start_day, split_days

_FIRST_LEAP_YEAR_MONTH = 24  # January 1972


@dataclass(frozen=True, kw_only=True)
class DateAlignment:
    """The map from wall-clock ticks to gaps in the template cycle."""

    months: int
    """The period."""
    origin: int
    """A renewal, in wall-clock ticks."""
    ticks_per_day: int
    month_end_days: int
    """How many days of each month are counted from its end."""
    has_leap_slot: bool = False
    """Whether a template year has 366 slots, with 29 February in calendar order."""

    @cached_property
    def slot_count(self) -> int:
        return int(self._get_first_slot(self.months))

    @property
    def length(self) -> int:
        """The length of the template in ticks."""
        return self.slot_count * self.ticks_per_day

    @cached_property
    def origin_slot(self) -> int:
        return int(self._get_origin_slots(np.zeros(1, np.int64))[0])

    @property
    def month_slots(self) -> Array:
        """The slot at which each month of the cycle starts, counted from the origin's slot."""
        slots = self._get_origin_slots(np.arange(self.months)) - self.origin_slot
        return np.asarray(slots % self.slot_count)

    def compute_slots(self, days: Any) -> tuple[Any, Any]:
        """Return the slot of each day, and whether it is a leap day without a slot of its own.

        Such a day gets the slot of the day before. `days` is an array or an expression.
        """
        month, day_index, month_length = split_days(days)
        month = month % self.months
        first_slot = self._get_first_slot(month)
        missing_days = self._get_first_slot(month + 1) - first_slot - month_length
        days_to_end = month_length - day_index
        is_leap_day = (missing_days < 0) & (days_to_end == self.month_end_days + 1)
        is_shifted = is_leap_day | (days_to_end <= self.month_end_days)
        return first_slot + day_index + missing_days * is_shifted, is_leap_day

    def compute_gaps(self, wall_ticks: Array) -> Array:
        """Return the gap at which each wall-clock tick starts."""
        days, time_of_day = np.divmod(wall_ticks, self.ticks_per_day)
        slots, is_leap_day = self.compute_slots(days)
        leap_gaps = self.length + slots // 365 * self.ticks_per_day
        gaps = self._to_gaps(slots, time_of_day)
        return np.where(is_leap_day, leap_gaps + time_of_day, gaps)

    def list_breakpoints(self, first: int, last: int) -> Array:
        """Return wall-clock ticks in (first, last) that include every jump of the gap."""
        first_month, last_month = split_days(np.array([first, last]) // self.ticks_per_day)[0]
        starts = get_month_start_day(np.arange(first_month, last_month + 2))
        month_end = starts[1:] - self.month_end_days
        days = np.concatenate([starts, month_end, month_end - 1])
        # The gap returns to 0 in the origin's slot, which a short month reaches up to 3 days early.
        origin_index = split_days(self.origin // self.ticks_per_day)[1]
        origin_days = (starts[:, None] + origin_index + np.arange(-3, 2)).ravel()
        origins = origin_days * self.ticks_per_day + self.origin % self.ticks_per_day
        ticks = np.concatenate([days * self.ticks_per_day, origins])
        return np.asarray(ticks[(ticks > first) & (ticks < last)])

    def list_optional_gaps(self) -> Array:
        """Return a row (start, stop, source) for each slot that only some cycles have.

        `source` is the gap at which the nearest earlier slot of all cycles starts.
        """
        day = self.ticks_per_day
        if self.months % 12:
            month_starts = 31 * np.arange(self.months)
            last_common = np.repeat(month_starts + 27 - self.month_end_days, 3)
            starts = self._to_gaps(last_common + np.tile([1, 2, 3], self.months), 0)
        else:
            years = np.arange(self.months // 12)
            last_common, starts = 365 * years + 58 - self.month_end_days, self.length + years * day
        return np.column_stack([starts, starts + day, self._to_gaps(last_common, 0)])

    def _to_gaps(self, slots: Array, time_of_day: Array | int) -> Array:
        ticks = (slots - self.origin_slot) * self.ticks_per_day + time_of_day
        return np.asarray((ticks - self.origin % self.ticks_per_day) % self.length)

    def _get_first_slot(self, month: Any) -> Any:
        if self.months % 12:
            return 31 * month
        january = _FIRST_LEAP_YEAR_MONTH * self.has_leap_slot
        day_of_year = get_month_start_day(month % 12 + january) - get_month_start_day(january)
        return month // 12 * (365 + self.has_leap_slot) + day_of_year

    def _get_origin_slots(self, month_offsets: Array) -> Array:
        """Return the slot of the origin's day of the month, `month_offsets` months later."""
        month, day_index, _ = split_days(self.origin // self.ticks_per_day)
        months = (month + month_offsets) % self.months
        last_slots = self._get_first_slot(months + 1) - 1
        return np.asarray(np.minimum(self._get_first_slot(months) + day_index, last_slots))


def get_default_month_end_days(months: int) -> int:
    """Return the `month_end_days` for data that support no other value.

    With 3, days 1 to 25 are counted from the start of every month, including February.
    """
    return 3 if months % 12 else 0
