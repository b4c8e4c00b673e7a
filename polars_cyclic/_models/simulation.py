"""Exact sampling of seasonal Poisson processes, by inversion and thinning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._data.windows import shift_ticks
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import FrameLike, convert_to_polars, require_columns
from polars_cyclic._time.axis import TimeAxis, parse_time_literal
from polars_cyclic._time.cycle import Cycle
from polars_cyclic._time.folding import FoldTable
from polars_cyclic._time.resolved_cycle import resolve_cycle

type SeasonFunction = Callable[[Array], Any]

# 5040 is divisible by 7, 10, 12 and 24, so common step functions are averaged exactly.
_PHASES = (np.arange(5040) + 0.5) / 5040


@dataclass(frozen=True, kw_only=True)
class EventProcess:
    """The process of one event type. Subjects' times are in ticks from `first`."""

    fold_table: FoldTable
    first: Any
    last: Any
    shape: float
    season: SeasonFunction | None
    shocks: Array | None

    def draw_events(
        self,
        level: Array,
        age_origin: Array,
        entry_time: Array,
        exit_time: Array,
        rng: np.random.Generator,
    ) -> tuple[Array, Array]:
        """Return each event's subject index, and the end of its tick."""
        span, axis = self.last - self.first, self.fold_table.resolved_cycle.axis
        low, high = (((edge - age_origin) / span) ** self.shape for edge in (entry_time, exit_time))
        grid = self._evaluate_season(_PHASES)
        if not grid.any():
            raise ArgumentError("`season` is 0 throughout the cycle")
        season_bound = grid.max() * (1 if self.season is None else 1.01)
        max_shock = 1.0 if self.shocks is None else self.shocks.max()
        while True:
            means = level * (high - low) * (season_bound * max_shock / grid.mean())
            _limits.OUTPUT_ROWS.check_count(
                means.sum(), "lower the rate, the effects or the subjects"
            )
            subject = np.repeat(np.arange(len(level)), rng.poisson(means))
            quantile = high[subject] - (high - low)[subject] * rng.random(len(subject))
            age = span * quantile ** (1 / self.shape)
            age = age if axis.time_kind == "number" else np.ceil(age).astype(np.int64)
            begin, end = (
                shift_ticks(self.first + entry_time, 1)[subject],
                (self.first + exit_time)[subject],
            )
            tick = np.clip(self.first + age_origin[subject] + age, begin, end)
            if self.season is None and self.shocks is None:
                return subject, tick
            piece, gap = self.fold_table.locate_positions(self.fold_table.to_positions(tick))
            cycle = self.fold_table.cycle_indices[piece]
            multiplier = self._evaluate_season(
                (gap - axis.is_calendar) / np.diff(self.fold_table.renewals)[cycle]
            )
            if multiplier.max(initial=0) <= season_bound:
                multiplier = multiplier if self.shocks is None else multiplier * self.shocks[cycle]
                keep_mask = rng.random(len(tick)) * (season_bound * max_shock) < multiplier
                return subject[keep_mask], tick[keep_mask]
            # The grid missed a spike, and thinning is exact only under a true upper bound.
            season_bound = 2 * multiplier.max()

    def _evaluate_season(self, phase: Array) -> Array:
        if self.season is None:
            return np.ones(len(phase))
        if not callable(self.season):
            raise ArgumentError(f"`season` must be a function of the phase, not {self.season!r}")
        multiplier = np.broadcast_to(np.asarray(self.season(phase), float), phase.shape)
        if not (np.isfinite(multiplier) & (multiplier >= 0)).all():
            raise ArgumentError(
                "`season` gave a negative or non-finite value",
                "it multiplies the rate: use np.exp(...) for an effect on the log scale",
            )
        return multiplier


def draw_covariates(
    subjects: int | FrameLike, names: list[str], rng: np.random.Generator
) -> tuple[pl.DataFrame, Array]:
    """Return the subjects' frame, and the columns `names` as an array."""
    if isinstance(subjects, Real):
        if not isinstance(subjects, Integral) or int(subjects) < 1:
            raise ArgumentError(f"`subjects` must be a frame or a positive count: {subjects!r}")
        _limits.OUTPUT_ROWS.check_count(size := int(subjects), "simulate fewer subjects")
        frame = pl.DataFrame(
            {
                name: rng.standard_normal(size) if index % 2 else rng.integers(0, 2, size) * 1.0
                for index, name in enumerate(names)
            }
        )
    else:
        frame = convert_to_polars(subjects).lazy().collect()
        size = frame.height
    require_columns(frame.schema, names, "`subjects`")
    if {"start", "stop", "type"} & set(frame.columns) or "id" in names:
        raise ArgumentError("a covariate must not be named id, start, stop or type", "rename it")
    if "id" in frame.columns and frame["id"].drop_nulls().n_unique() < size:
        raise DataError("`subjects` has null or repeated ids", "give one row for each subject")
    z = np.empty((len(names), size))
    for row, name in zip(z, names, strict=True):
        is_numeric = frame[name].dtype.is_numeric() or frame[name].dtype == pl.Boolean
        row[:] = frame[name].cast(pl.Float64).to_numpy() if is_numeric else np.nan
        if not np.isfinite(row).all():
            raise DataError(f"{name!r} must hold finite numbers", "code a category as 0/1 columns")
    return frame, z


def compute_time_range(
    cycle: Cycle, cycles: float, start: date | float | None
) -> tuple[TimeAxis, Any, Any]:
    """Return the axis, and the ticks at which the log starts and stops."""
    candidates = (start, cycle.origin, *cycle.renewals[:1], 0.0)
    begin = parse_time_literal(next(value for value in candidates if value is not None), "start")
    axis = TimeAxis.from_dtype(begin.dtype, "start")
    if axis.time_kind == "number" and not isinstance(cycle.period, Real | None):
        raise ArgumentError(f"{cycle} needs `start`", "give one, such as start=date(2020, 1, 1)")
    shifted_cycle = cycle if cycle.renewals else Cycle(cycle.period, origin=begin.item())
    if cycle.renewals and cycles >= len(cycle.renewals):
        raise ArgumentError(f"{cycle} lists fewer than {cycles} cycles", "lower `cycles`")
    low, high = resolve_cycle(shifted_cycle, axis).get_renewal(
        np.array([math.floor(cycles), math.ceil(cycles)])
    )
    remainder = (high - low) * (cycles % 1)
    wall = pl.lit(
        pl.Series([low + (remainder if axis.time_kind == "number" else math.ceil(remainder))])
    )
    first, last = (
        axis.convert_literal(begin.item(), "start"),
        pl.select(axis.from_wall_clock(wall)).item(),
    )
    if last <= first:
        raise ArgumentError(f"`start` ({start}) leaves no time to simulate", "start earlier")
    return axis, first, last


def draw_windows(
    axis: TimeAxis, span: Any, size: int, entry: float, censoring: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    entry_draw, exit_draw, entry_share, exit_share = rng.random((4, size))
    ends = (
        np.where(entry_draw < entry, entry_share, 0),
        np.where(exit_draw < censoring, 1 - exit_share, 1),
    )
    entry_time, exit_time = np.minimum(*ends) * span, np.maximum(*ends) * span
    if axis.time_kind == "number":
        return entry_time, exit_time
    return entry_time.astype(np.int64), np.minimum(np.ceil(exit_time).astype(np.int64), span)


def draw_gamma_multipliers(variance: float, size: int, rng: np.random.Generator) -> Array:
    return rng.gamma(1 / variance, variance, size) if variance > 1e-30 else np.ones(size)
