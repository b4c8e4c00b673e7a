"""The regular grid of time bins on which forecasts are estimated."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array, divide_or_zero, search_sorted
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import MEAN_MONTH_DAYS, Cycle
from polars_cyclic._time.months import split_days
from polars_cyclic._time.resolved_cycle import ResolvedCycle, resolve_cycle

MAX_HISTORY_BINS = 1 << 19
_BLOCKS_PER_CYCLE = 12
# A numeric time this close to an edge, in bins, lies on it.
_EDGE_TOLERANCE = 1e-7


@dataclass(frozen=True, kw_only=True)
class TimeGrid:
    """Bin j covers the wall-clock ticks from `origin + j * step` to the next edge."""

    axis: TimeAxis
    cycle: Cycle | None
    origin: float
    step: float
    cycle_bins: float
    """Bins in a mean cycle; without a cycle, in an eighth of the fitted span."""

    @staticmethod
    def from_span(
        axis: TimeAxis, resolved_cycle: ResolvedCycle | None, first_tick: Any, last_tick: Any
    ) -> TimeGrid:
        span = float(last_tick - first_tick)
        length = span / 8 if resolved_cycle is None else float(resolved_cycle.length)
        step = _choose_step(axis, length, span)
        if resolved_cycle is None and not axis.is_calendar:
            # Whole numbers of the time unit, where time covariates change, must be edges.
            step = (
                type(step)(
                    axis.ticks_per_day * 2.0 ** math.floor(math.log2(step / axis.ticks_per_day))
                )
                or 1
            )
            step = min(step, axis.ticks_per_day) if span < 20_000 * axis.ticks_per_day else step
        origin = 0 if axis.is_calendar or resolved_cycle is None else resolved_cycle.origin
        return TimeGrid(
            axis=axis,
            cycle=None if resolved_cycle is None else resolved_cycle.cycle,
            origin=origin,
            step=step,
            cycle_bins=max(length / step, 1),
        )

    @property
    def resolved_cycle(self) -> ResolvedCycle | None:
        return None if self.cycle is None else resolve_cycle(self.cycle, self.axis)

    @property
    def bins_per_day(self) -> int:
        """0 if the axis has no calendar, or the bins do not divide its days."""
        count, remainder = divmod(self.axis.ticks_per_day, self.step)
        return int(count) if self.axis.is_calendar and not remainder else 0

    @property
    def block_bins(self) -> float:
        """The mean length of a block, the unit of time in which the level is constant."""
        if self._has_monthly_blocks:
            return MEAN_MONTH_DAYS * self.bins_per_day
        unit = self.bins_per_day if 0 < 2 * self.bins_per_day < self.cycle_bins else 1
        return max(round(self.cycle_bins / _BLOCKS_PER_CYCLE / unit), 1) * unit

    @property
    def _has_monthly_blocks(self) -> bool:
        return 0 < 300 * self.bins_per_day < self.cycle_bins

    def compute_block_indices(self, bins: Array) -> Array:
        if self._has_monthly_blocks:
            return np.asarray(split_days(bins // self.bins_per_day)[0])
        return bins // int(self.block_bins)

    def build_edges(self, first_bin: int, bin_count: int) -> Array:
        """Return the `bin_count + 1` edges in ticks. A skipped clock hour is an empty bin."""
        edges: Array = self.origin + np.arange(first_bin, first_bin + bin_count + 1) * self.step
        if self.axis.time_zone is None:
            return edges
        return pl.DataFrame(edges).select(self.axis.from_wall_clock(pl.first())).to_numpy()[:, 0]

    def to_positions(self, ticks: Array) -> Array:
        """Return times as fractional bin numbers."""
        positions = (ticks - self.origin) / self.step
        if self.axis.time_kind == "number":
            nearest = np.rint(positions)
            positions = np.where(np.abs(positions - nearest) < _EDGE_TOLERANCE, nearest, positions)
        if self.axis.time_zone is None or not len(ticks):
            return np.asarray(positions)
        first, last = self._to_wall_clock(np.array([ticks.min(), ticks.max()])) - self.origin
        first_bin, last_bin = int(min(first, last) // self.step), int(last // self.step) + 1
        # The edge after a time in a repeated clock hour is the one at the end of that hour.
        while self.build_edges(last_bin, 0)[0] <= ticks.max():
            last_bin += math.ceil(self.axis.ticks_per_day / 24 / self.step)
        edges = self.build_edges(first_bin, last_bin - first_bin)
        index = search_sorted(edges, ticks, "right") - 1
        fraction = divide_or_zero(ticks - edges.take(index), np.diff(edges).take(index))
        return np.asarray(first_bin + index + fraction)

    def locate_events(self, times: Array, *, is_left_closed: bool) -> Array:
        """Return the bin of each event, from the tick at which it ends."""
        if self.axis.time_kind == "number":
            positions = self.to_positions(times)
            bins = np.floor(positions) if is_left_closed else np.ceil(positions) - 1
            return np.asarray(bins, np.int64)
        if self.axis.time_zone is not None:
            times = self._to_wall_clock(times - 1) + 1
        return np.asarray((times - 1 - self.origin) // self.step, np.int64)

    def _to_wall_clock(self, ticks: Array) -> Array:
        wall = pl.Series(ticks).to_frame().select(self.axis.to_wall_clock(pl.first()))
        return wall.to_series().to_numpy()


def _choose_step(axis: TimeAxis, cycle_length: float, span: float) -> Any:
    day = axis.ticks_per_day
    if axis.time_kind == "date":
        return 1
    if axis.is_calendar and cycle_length >= day / 4:
        is_fine = cycle_length < 7 * day and span * 96 / day <= MAX_HISTORY_BINS
        return day // (96 if is_fine else 24)
    units = cycle_length / day
    if units == round(units) and 1 < units <= 400:
        # Times that count weeks, months or hours must fall on edges.
        step = day / math.ceil(48 / units)
    else:
        step = cycle_length / (120 if span * 120 / cycle_length <= MAX_HISTORY_BINS else 12)
    return step if axis.time_kind == "number" else max(round(step), 1)
