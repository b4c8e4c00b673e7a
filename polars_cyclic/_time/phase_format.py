"""Formatting of phases as gaps, times of day, weekdays and dates."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._errors import ArgumentError
from polars_cyclic._time.axis import TimeAxis, parse_time_literal
from polars_cyclic._time.months import MONTH_NAMES
from polars_cyclic._time.resolved_cycle import ResolvedCycle

_EPOCH = datetime(1970, 1, 1)
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclass(frozen=True)
class PhaseFormatter:
    """Labels for the phases of a cycle, whose length is `gap_length` where cycles differ."""

    resolved_cycle: ResolvedCycle

    @property
    def unit(self) -> tuple[str | None, float]:
        """The unit of reported times (None for numbers), and the cycle's length in that unit."""
        axis = self.resolved_cycle.axis
        days = self.resolved_cycle.gap_length / axis.ticks_per_day
        if axis.time_kind == "number":
            return None, days
        return ("days", days) if days > 1 or axis.time_kind == "date" else ("hours", days * 24)

    def to_gaps(self, phases: Array) -> pl.Series:
        gaps = self.resolved_cycle.axis.to_gaps(phases * float(self.resolved_cycle.gap_length))
        return gaps.fill_nan(None) if gaps.dtype.is_float() else gaps

    def format_phases(self, phases: Array) -> pl.Series:
        texts = [
            None if math.isnan(phase) else self._format_phase(phase) for phase in phases.tolist()
        ]
        return pl.Series(texts, dtype=pl.String)

    def build_phase_grid(self, points: int, at: Iterable[float | timedelta] | None = None) -> Array:
        """Return the phases of the gaps `at`, or else `points` evenly spaced phases in [0, 1]."""
        if at is None:
            return build_unit_grid(points)
        axis = self.resolved_cycle.axis
        gaps = [parse_time_literal(gap, "at") for gap in (at if isinstance(at, Iterable) else [at])]
        expected_kind = "number" if axis.time_kind == "number" else "duration"
        if any(TimeAxis.from_dtype(gap.dtype, "at").time_kind != expected_kind for gap in gaps):
            raise ArgumentError(f"`at` takes gaps since the cycle began, as {expected_kind}s")
        day = 1 if axis.time_kind == "number" else timedelta(days=1)
        phases = (
            np.array([gap.item() / day for gap in gaps])
            * axis.ticks_per_day
            / self.resolved_cycle.gap_length
        )
        return np.asarray(np.where((phases < 0) | (phases > 1), phases % 1, phases))

    def build_phase_columns(self, phases: Array) -> dict[str, pl.Series]:
        """Return the `gap`, `phase` and `when` columns of a curve."""
        return {
            "gap": self.to_gaps(phases),
            "phase": pl.Series(phases),
            "when": self.format_phases(phases),
        }

    def _format_phase(self, phase: float) -> str:
        cycle = self.resolved_cycle
        if cycle.axis.time_kind == "number":
            origin = cycle.origin if cycle.listed_renewals is None else 0
            digits = max(3 - math.floor(math.log10(cycle.length)), 0)
            return f"{round(origin + phase * cycle.length, digits):.15g}"
        if cycle.months == 12:
            return self._format_date(phase)
        return self._format_time_in_cycle(phase)

    def _format_date(self, phase: float) -> str:
        """Format a phase as a date of a common year. On dates, the nearest day start is used."""
        axis = self.resolved_cycle.axis
        origin = _EPOCH + timedelta(days=self.resolved_cycle.origin / axis.ticks_per_day)
        offset = origin.day - 1 + phase * 365 + 0.5 * (axis.time_kind == "date")
        day = origin.replace(year=2001, day=1) + timedelta(days=offset)
        return f"{day.day} {MONTH_NAMES[day.month - 1]}"

    def _format_time_in_cycle(self, phase: float) -> str:
        cycle, axis = self.resolved_cycle, self.resolved_cycle.axis
        days = cycle.gap_length / axis.ticks_per_day
        if days < 1 / 1440:
            return f"{phase * days * 86_400:.4g} s"
        is_fixed = axis.is_calendar and cycle.listed_renewals is None and not cycle.months
        start = cycle.origin % cycle.length / axis.ticks_per_day if is_fixed else 0
        resolution = 86_400 if axis.time_kind == "date" else 60 if days > 1 / 12 else 1
        seconds = ((start if days == 7 else start % 1) + phase * days) * 86_400
        moment = _EPOCH + timedelta(seconds=round(seconds / resolution) * resolution)
        time = moment.strftime({86_400: "", 60: " %H:%M", 1: " %H:%M:%S"}[resolution])
        if days == 7 and is_fixed:
            return _WEEKDAYS[moment.weekday()] + time
        if days <= 1 and time:
            return time.strip()
        day_index = (moment - _EPOCH).days
        if cycle.alignment is not None:
            day_index %= cycle.alignment.slot_count
        return f"day {day_index + 1}{time if days < 28 else ''}"


def build_unit_grid(points: int) -> Array:
    """Return `points` evenly spaced values from 0 to 1."""
    if isinstance(points, bool) or not isinstance(points, int) or points < 2:
        raise ArgumentError(f"`points` must be an integer of 2 or more: {points!r}")
    _limits.CURVE_POINTS.check_count(points, "a few hundred points suffice for a smooth curve")
    return np.linspace(0, 1, points)
