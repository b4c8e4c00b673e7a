"""The origins, horizons and periods of a backtest, in ticks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._time.axis import TimeValue
from polars_cyclic._time.cycle import Cycle
from polars_cyclic._time.folding import find_cycle_edges
from polars_cyclic._time.resolved_cycle import ResolvedCycle, resolve_cycle

type Span = str | float | timedelta
type Origins = TimeValue | str | Iterable[TimeValue | str]

# Relative to the cycle's length; it absorbs the rounding of numeric times.
_TOLERANCE = 1e-9
_ORIGINS = _limits.Limit("origins in a backtest", 10_000)


@dataclass(frozen=True, eq=False, kw_only=True)
class BacktestWindow:
    """The periods that are forecast from one origin."""

    edges: Array
    """Period i is (edges[i], edges[i + 1]]. The first edge is the origin."""
    period_starts: Array
    """As `edges[:-1]`, except that the first may precede the origin."""
    horizon_stops: Array
    """The end of each horizon."""


def select_default_period(cycle: ResolvedCycle) -> Span:
    days = cycle.length / cycle.axis.ticks_per_day
    if cycle.axis.time_kind == "number":
        return float(days / 12)
    if days >= 7 or cycle.axis.time_kind == "date":
        return "1mo" if cycle.months >= 6 else "1w" if days > 60 else "1d"
    return "1h" if days >= 1 else timedelta(milliseconds=max(round(days * 7_200_000), 1))


def select_origins(
    cycle: ResolvedCycle, first_tick: Any, last_tick: Any, last: int, origins: Origins | None
) -> Array:
    """Return the given `origins`, or else the `last` renewals that follow a whole cycle."""
    if origins is None:
        if isinstance(last, bool) or not isinstance(last, int) or last < 1:
            raise ArgumentError(f"`last` must be an integer of 1 or more, not {last!r}")
        renewals = find_cycle_edges(cycle, first_tick, last_tick)
        ticks = renewals[1 + int(renewals[0] < first_tick) : -1][-last:]
        if not len(ticks):
            raise DataError(
                "backtest needs a whole cycle to fit on, and part of another to forecast",
                "use a shorter `cycle`, or choose the forecast times with origins=",
            )
    else:
        is_single = isinstance(origins, str) or not isinstance(origins, Iterable)
        values: Any = [origins] if is_single else origins
        ticks = np.unique([cycle.axis.convert_literal(value, "origins") for value in values])
        if not len(ticks) or ticks[0] <= first_tick or ticks[-1] >= last_tick:
            first, end = cycle.axis.to_times(np.array([first_tick, last_tick]))
            raise ArgumentError(f"`origins` must be one or more times between {first} and {end}")
    _ORIGINS.check_count(len(ticks), "use fewer `origins`, or a smaller `last`")
    return ticks


def build_window(
    origin: Any,
    cycle: ResolvedCycle,
    period: ResolvedCycle,
    horizons: Sequence[Span],
    last_tick: Any,
) -> BacktestWindow:
    spans = [resolve_cycle(Cycle(horizon), cycle.axis) for horizon in horizons] or [cycle]
    stops = np.concatenate([shift_ticks(span, np.array([origin]), np.array([1])) for span in spans])
    stop = min(stops.max(), last_tick)
    renewals = find_cycle_edges(period, origin, stop)
    edges = np.concatenate([[origin], renewals[1:-1], [stop]])
    return BacktestWindow(
        edges=edges, period_starts=renewals[:-1], horizon_stops=stops - _get_tolerance(cycle)
    )


def find_last_cycle_periods(cycle: ResolvedCycle, edges: Array) -> tuple[Array, Array]:
    """Return the start and stop of each period's latest counterpart before the origin."""
    origin, starts, stops = edges[0], edges[:-1], edges[1:]
    lags = np.maximum((stops - origin) // cycle.length, 1).astype(np.int64)
    lags += shift_ticks(cycle, stops, -lags) > origin + _get_tolerance(cycle)
    past_starts, past_stops = shift_ticks(cycle, starts, -lags), shift_ticks(cycle, stops, -lags)
    # A shift by months maps both ends of 28 February in a leap year to the same day.
    past_stops = np.where(past_stops > past_starts, past_stops, past_starts + (stops - starts))
    tolerance = _get_tolerance(cycle)
    return np.minimum(past_starts + tolerance, origin), np.minimum(past_stops + tolerance, origin)


def shift_ticks(cycle: ResolvedCycle, ticks: Array, cycle_counts: Array) -> Array:
    """Move each tick by a number of cycles on the wall clock."""
    axis = cycle.axis
    wall = pl.Series(ticks).to_frame().select(axis.to_wall_clock(pl.first())).to_series()
    if (renewals := cycle.listed_renewals) is not None:
        numbers, elapsed = np.arange(len(renewals)), renewals - renewals[0]
        position = np.interp(wall.to_numpy() - renewals[0], elapsed, numbers) + cycle_counts
        offsets = np.interp(position, numbers, elapsed)
        is_numeric = axis.time_kind == "number"
        wall = pl.Series(
            renewals[0] + (offsets if is_numeric else offsets.round().astype(np.int64))
        )
    elif cycle.months:
        months = pl.Series(cycle_counts * cycle.months).cast(pl.String) + "mo"
        wall = wall.cast(axis.naive.dtype).dt.offset_by(months).to_physical().cast(pl.Int64)
    else:
        wall += pl.Series(cycle_counts * cycle.length)
    return wall.to_frame().select(axis.from_wall_clock(pl.first())).to_series().to_numpy()


def _get_tolerance(cycle: ResolvedCycle) -> Any:
    return _TOLERANCE * cycle.length if cycle.axis.time_kind == "number" else 0
