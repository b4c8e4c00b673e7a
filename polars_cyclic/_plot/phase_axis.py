"""One cycle as a chart axis, labelled in months, weekdays or clock times."""

import json
import math
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.period_totals import round_step
from polars_cyclic._plot.canvas import alt
from polars_cyclic._plot.time_axis import RateUnit, choose_rate_unit
from polars_cyclic._time.phase_format import PhaseFormatter
from polars_cyclic._time.resolved_cycle import ResolvedCycle

_MAX_TICKS = 10
_SECONDS_PER_DAY = 86_400
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600)


@dataclass(frozen=True)
class PhaseAxis:
    """The axis of the `phase` field, which runs from 0 to 1 over `cycle`."""

    cycle: ResolvedCycle

    @property
    def time_kind(self) -> str:
        return self.cycle.axis.time_kind

    @property
    def length(self) -> float:
        """The cycle's length in days, or in the unit of numeric times."""
        return float(self.cycle.length / self.cycle.axis.ticks_per_day)

    @property
    def rate_unit(self) -> RateUnit:
        return choose_rate_unit(self.time_kind, self.length / 24)

    @property
    def resolution(self) -> float:
        """The fraction of the cycle that one time value covers: a day for dates, otherwise 0."""
        return (self.time_kind == "date") / self.length

    @property
    def max_phase(self) -> float:
        """The end of the axis. A cycle of fewer than ten dates ends on its last date."""
        return 1 - self.resolution if 0.1 < self.resolution < 1 else 1

    @property
    def default_bin_count(self) -> int:
        """A number of bins that does not alias with whole days or integer times."""
        whole_length = round(self.length)
        if self.time_kind in ("date", "number"):
            is_discrete = self.length == whole_length and (
                self.time_kind == "date" or whole_length >= 6
            )
            return whole_length if is_discrete and whole_length <= 64 else 24
        return 8 * whole_length if 2 <= whole_length <= 14 else 24

    def format_phases(self, phases: Array) -> pl.Series:
        return PhaseFormatter(self.cycle).format_phases(phases)

    def compute_ticks(self) -> tuple[Array, list[str]]:
        """Return round phases in [0, 1) and their labels."""
        if self.cycle.months == 12:
            return self._compute_month_ticks()
        length = self.length
        offset, step = 0.0, round_step(length / _MAX_TICKS)
        if self.time_kind == "number":
            offset = -self.cycle.origin % step if self.cycle.listed_renewals is None else 0
            if length % 12 == 0 and length <= 96:  # hours or months
                offset, step = 0, length / (12 if length == 12 else 6)
        elif length > 2 or self.time_kind == "date":
            step = 7 * math.ceil(length / 70) if 10 < length < 100 else max(step, 1)
        elif (seconds := length * _SECONDS_PER_DAY) > _MAX_TICKS:
            step = next(s for s in _ROUND_SECONDS if s * _MAX_TICKS >= seconds) / _SECONDS_PER_DAY
        phases = np.arange(offset, length - step / 8, step) / length
        return phases, [label.removesuffix(" 00:00") for label in self.format_phases(phases)]

    def build_encoding(self, max_phase: float = 1) -> alt.X:
        phases, labels = self.compute_ticks()
        values = (np.floor(phases * 1e6) / 1e6).tolist()  # rounded down to stay in the domain
        # The labels contain no user text, so they are safe in an expression.
        lookup = f"{json.dumps(labels)}[indexof({json.dumps(values)}, datum.value)]"
        title = "time in the cycle" if self.time_kind == "number" else None
        axis = alt.Axis(values=values, labelExpr=lookup, title=title, labelOverlap=True)
        if self.cycle.months == 12 or (self.time_kind == "datetime" and self.length == 7):
            axis["labelAlign"] = "left"  # a month or weekday extends to the right of its tick
        return alt.X("phase:Q", axis=axis, scale=alt.Scale(domain=[0, max_phase], nice=False))

    def _compute_month_ticks(self) -> tuple[Array, list[str]]:
        origin_day = self.cycle.origin // self.cycle.axis.ticks_per_day
        origin = date(1970, 1, 1) + timedelta(days=origin_day)
        start = date(2001, origin.month, 1) + timedelta(days=origin.day - 1)
        offsets = np.array([(date(2001, month, 1) - start).days for month in range(1, 13)])
        phases = np.sort(offsets % 365) / 365
        return phases, [label[-3:] for label in self.format_phases(phases + 1e-9)]
