"""The cycles in which a forecast looks for patterns, and the phase of each bin in them."""

import math
from dataclasses import dataclass

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._prediction.grid import TimeGrid
from polars_cyclic._time.cycle import MEAN_MONTH_DAYS
from polars_cyclic._time.months import split_days

_MAX_PHASES = 744
_MONTH_SLOTS = 31


@dataclass(frozen=True, kw_only=True)
class Period:
    """A cycle of `months` months or of `length` bins; with neither, the fit's listed renewals."""

    phase_count: int
    length: float = 0.0
    months: int = 0
    end_days: int = 0
    """How many of each month's last days are counted from its end."""

    def locate_bins(self, grid: TimeGrid, bins: Array) -> tuple[Array, Array]:
        """Return the cycle number and the phase index of each of the consecutive `bins`."""
        if self.months:
            days = bins // grid.bins_per_day
            cycles, fractions = self._locate_days(np.arange(days[0], days[-1] + 1))
            cycles, fractions = cycles[days - days[0]], fractions[days - days[0]]
        elif self.length:
            cycles, fractions = np.divmod((bins + 0.5) / self.length, 1)
        else:
            renewals = _get_listed_renewals(grid)
            cycles = (renewals.searchsorted(bins + 0.5) - 1).clip(0, len(renewals) - 2)
            fractions = (bins + 0.5 - renewals[cycles]) / np.diff(renewals).max()
        phases = (fractions * self.phase_count).astype(np.intp).clip(0, self.phase_count - 1)
        return cycles.astype(np.int64), phases

    def compute_mean_length(self, grid: TimeGrid) -> float:
        return self.months * MEAN_MONTH_DAYS * grid.bins_per_day or self.length or grid.cycle_bins

    def _locate_days(self, days: Array) -> tuple[Array, Array]:
        months, day_indices, lengths = split_days(days)
        slots = day_indices + (lengths - day_indices <= self.end_days) * (_MONTH_SLOTS - lengths)
        cycles, month_of_cycle = np.divmod(months, self.months)
        return cycles, (month_of_cycle + (slots + 0.5) / _MONTH_SLOTS) / self.months


def list_periods(grid: TimeGrid, bin_count: int) -> tuple[list[Period], Period | None]:
    """Return the candidate periods from short to long, and the one that is the fit's own cycle.

    On a calendar they are the day, the week, the month and the year, if the log repeats them.
    """
    day, own_period = grid.bins_per_day, _build_own_period(grid)
    natural: list[Period] = []
    if day > 1:
        natural.append(Period(length=day, phase_count=day))
    if day:
        natural.append(Period(length=7 * day, phase_count=7))
        natural += [Period(length=7 * day, phase_count=7 * day)] * (day > 1)
        natural += [Period(months=months, phase_count=_MONTH_SLOTS * months) for months in (1, 12)]
    periods = [p for p in natural if bin_count >= 1.99 * p.compute_mean_length(grid)]
    if own_period is not None and own_period not in periods:
        periods.append(own_period)
    return sorted(periods, key=lambda period: period.compute_mean_length(grid)), own_period


def _build_own_period(grid: TimeGrid) -> Period | None:
    cycle = grid.resolved_cycle
    if cycle is None or grid.cycle_bins < 2:
        return None
    if cycle.months:
        phase_count = _MONTH_SLOTS * cycle.months
        return Period(months=cycle.months, phase_count=min(phase_count, _MAX_PHASES))
    if cycle.listed_renewals is not None:
        longest = np.diff(_get_listed_renewals(grid)).max()
        return Period(phase_count=min(math.ceil(longest - 1e-6), _MAX_PHASES))
    length = round(grid.cycle_bins, 6)
    return Period(length=length, phase_count=min(int(length), _MAX_PHASES))


def _get_listed_renewals(grid: TimeGrid) -> Array:
    assert grid.resolved_cycle is not None
    assert grid.resolved_cycle.listed_renewals is not None
    return np.asarray((grid.resolved_cycle.listed_renewals - grid.origin) / grid.step)
