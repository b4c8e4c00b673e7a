"""A cycle resolved against a time axis: its renewals, and the gap and phase of a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import lru_cache, partial
from typing import Any, Literal

import polars as pl
lazy import numpy as np

from polars_cyclic._arrays import Array, search_sorted
from polars_cyclic._errors import DataError, build_row_error, require_choice
from polars_cyclic._time.alignment import DateAlignment, get_default_month_end_days
from polars_cyclic._time.axis import TICKS_PER_DAY, TimeAxis, TimeValue
from polars_cyclic._time.cycle import Cycle, convert_span_to_ticks, parse_period
from polars_cyclic._time.months import get_month_start_day, split_days

type FoldClosure = Literal["left", "right"] | None

RENEWALS_HINT = "list renewals from before the first time to after the last"
# Numeric gaps keep this many digits of the period, so that rounding errors do not split them.
_GAP_DIGITS = 9
_RENEWAL, _GAP, _LENGTH = pl.field("renewal"), pl.field("gap"), pl.field("length")
_WALL, _NUMBER = pl.field("wall"), pl.field("number")


@dataclass(frozen=True, eq=False, kw_only=True)
class ResolvedCycle:
    """A cycle in the wall-clock ticks of one axis.

    Methods that take `Any` use only operators, so that they accept arrays and expressions.
    """

    cycle: Cycle
    axis: TimeAxis
    length: Any
    """The period in ticks; the mean period where cycles differ in length."""
    origin: Any
    months: int = 0
    listed_renewals: Array | None = None
    alignment: DateAlignment | None = None
    """Set by `align_dates`."""

    @property
    def steps_per_tick(self) -> float:
        """The resolution of gaps: a power of 10 for numbers, and otherwise 1."""
        if self.axis.time_kind != "number":
            return 1
        return 10.0 ** (_GAP_DIGITS - math.floor(math.log10(self.length)))

    @property
    def steps_per_cycle(self) -> int:
        steps: int = round(self.length * self.steps_per_tick)
        return steps

    @property
    def gap_length(self) -> Any:
        """The gap that has phase 1, in ticks: the template's length if aligned by date."""
        return self.length if self.alignment is None else self.alignment.length

    def align_dates(self, month_end_days: int | None = None) -> ResolvedCycle:
        """Return this cycle with the alignment that its `Cycle` requests.

        Only a fold table applies the alignment; `fold_ticks` always gives elapsed gaps.
        """
        if self.cycle.align != "date":
            return self
        if month_end_days is None:
            month_end_days = get_default_month_end_days(self.months)
        alignment = DateAlignment(
            months=self.months,
            origin=self.origin,
            ticks_per_day=self.axis.ticks_per_day,
            month_end_days=month_end_days,
        )
        return replace(self, alignment=alignment)

    def get_renewal(self, cycle_number: Any) -> Any:
        """Return the start of each cycle. Cycle 0 starts at the origin."""
        if self.listed_renewals is not None:
            return self.listed_renewals[cycle_number]
        if not self.months:
            return self.origin + cycle_number * self.length
        month, offset = self._split_origin()
        month, ticks_per_day = month + cycle_number * self.months, self.axis.ticks_per_day
        start = get_month_start_day(month) * ticks_per_day + offset
        if offset < 28 * ticks_per_day:
            return start
        # An origin on 31 January renews on 28 February.
        overflow_days = start // ticks_per_day - get_month_start_day(month + 1) + 1
        return start - (overflow_days + abs(overflow_days)) // 2 * ticks_per_day

    def split_cycles(self, numbers: Any) -> tuple[Any, Any]:
        """Split numeric times into whole cycles from the origin and the remaining steps."""
        floor: Any = pl.Expr.floor if isinstance(numbers, pl.Expr) else np.floor
        elapsed = numbers - self.origin
        cycle_count = floor(elapsed / self.length)
        return cycle_count, floor((elapsed - cycle_count * self.length) * self.steps_per_tick + 0.5)

    def fold_ticks(self, ticks: pl.Expr, closed: FoldClosure = None) -> pl.Expr:
        """Return a struct of each time's `renewal`, `gap` and cycle `length`, in wall-clock ticks.

        Intermediate results are struct fields, so that Polars evaluates each only once.
        """
        require_choice("closed", closed, (None, "left", "right"))
        closed_right = closed == "right" or (closed is None and not self.axis.is_calendar)
        folded = pl.struct(wall=self.axis.to_wall_clock(ticks))
        for fields in self._iter_fold_stages(closed_right):
            folded = folded.struct.with_fields(**fields)
        return folded

    def compute_phase(self, ticks: pl.Expr) -> pl.Expr:
        return self.fold_ticks(ticks).struct.with_fields(phase=_GAP / _LENGTH).struct.field("phase")

    def build_fold_columns(self, ticks: pl.Expr, closed: FoldClosure) -> pl.Expr:
        """Return a struct whose fields include the public `cycle`, `gap` and `phase`."""
        axis = self.axis
        output_gap = _GAP * TICKS_PER_DAY[axis.unit] if axis.time_kind == "date" else _GAP
        return self.fold_ticks(ticks, closed).struct.with_fields(
            cycle=axis.from_wall_clock(_RENEWAL).cast(axis.dtype),
            gap=output_gap.cast(axis.gap_dtype),
            phase=_GAP / _LENGTH,
        )

    def _iter_fold_stages(self, closed_right: bool) -> Iterator[dict[str, pl.Expr]]:
        if self.listed_renewals is not None:
            yield from self._iter_listed_stages(closed_right)
        elif self.axis.time_kind == "number":
            yield from self._iter_numeric_stages(closed_right)
        elif self.months:
            yield from self._iter_month_stages(_WALL - int(closed_right))
        else:
            tick = _WALL - int(closed_right)
            yield {"renewal": tick - (tick - self.origin % self.length) % self.length}
            yield {"gap": _WALL - _RENEWAL, "length": pl.lit(self.length)}

    def _iter_listed_stages(self, closed_right: bool) -> Iterator[dict[str, pl.Expr]]:
        is_numeric, gap = self.axis.time_kind == "number", _WALL - _RENEWAL
        yield {
            name: _WALL.map_batches(
                partial(self._find_listed_renewal, closed_right, offset),
                pl.Float64 if is_numeric else pl.Int64,
                is_elementwise=True,
            )
            for offset, name in enumerate(("renewal", "end"))
        }
        if is_numeric:
            gap = self._round_gap(gap * self.steps_per_tick + 0.5)
        yield {"gap": gap, "length": pl.field("end") - _RENEWAL}

    def _iter_numeric_stages(self, closed_right: bool) -> Iterator[dict[str, pl.Expr]]:
        steps, steps_per_cycle = pl.field("steps"), self.steps_per_cycle
        yield dict(zip(("number", "steps"), self.split_cycles(_WALL), strict=True))
        carry = (steps - int(closed_right)) // steps_per_cycle
        yield {
            "renewal": self.get_renewal(_NUMBER + carry),
            "steps": steps - carry * steps_per_cycle,
        }
        gap = pl.when(steps == steps_per_cycle).then(self.length).otherwise(self._round_gap(steps))
        yield {"gap": gap, "length": pl.lit(self.length)}

    def _iter_month_stages(self, tick: pl.Expr) -> Iterator[dict[str, pl.Expr]]:
        origin_month, offset = self._split_origin()
        origin_may_overflow = offset >= 28 * self.axis.ticks_per_day
        day = (tick if origin_may_overflow else tick - offset) // self.axis.ticks_per_day
        yield {"number": (split_days(day)[0] - origin_month) // self.months}
        if origin_may_overflow:
            yield {"number": _NUMBER - (self.get_renewal(_NUMBER) > tick).cast(pl.Int64)}
        yield {"renewal": self.get_renewal(_NUMBER)}
        yield {"gap": _WALL - _RENEWAL, "length": self.get_renewal(_NUMBER + 1) - _RENEWAL}

    def _round_gap(self, steps: pl.Expr) -> pl.Expr:
        digits = round(math.log10(self.steps_per_tick))
        gap = steps // 1 / self.steps_per_tick
        return gap.round(digits) if 0 <= digits < 23 else gap

    def _split_origin(self) -> tuple[int, int]:
        """Return the origin's month since 1970, and its offset in that month in ticks."""
        day = date(1970, 1, 1) + timedelta(days=self.origin // self.axis.ticks_per_day)
        month = (day.year - 1970) * 12 + day.month - 1
        return month, self.origin - get_month_start_day(month) * self.axis.ticks_per_day

    def _find_listed_renewal(self, closed_right: bool, offset: int, wall: pl.Series) -> pl.Series:
        """Return the start of each time's cycle or, with `offset=1`, its end."""
        renewals = self.listed_renewals
        assert renewals is not None
        values = wall.fill_null(renewals[0].item()).to_numpy()
        tolerance = 0.5 / self.steps_per_tick if self.axis.time_kind == "number" else 0
        if closed_right:
            cycle_index = search_sorted(renewals, values - tolerance, "left") - 1
        else:
            cycle_index = search_sorted(renewals, values + tolerance, "right") - 1
        cycle_index[values == renewals[0]] = 0
        is_outside = (cycle_index < 0) | (cycle_index >= len(renewals) - 1)
        if is_outside.any():
            invalid_rows = self.axis.naive.to_times(values[is_outside]).to_frame("time")
            raise build_row_error(f"times lie outside {self.cycle}", invalid_rows, RENEWALS_HINT)
        return pl.Series(renewals[cycle_index + offset]).set(wall.is_null(), None)


@lru_cache(maxsize=64)
def resolve_cycle(cycle: Cycle, axis: TimeAxis) -> ResolvedCycle:
    def convert_to_wall_ticks(values: Iterable[TimeValue], name: str) -> Array:
        series = axis.build_series(values)
        value_axis = TimeAxis.from_dtype(series.dtype, name)
        # On a zoned axis, a naive renewal is a wall-clock time.
        target = axis if value_axis.time_zone else axis.naive
        target.merge_axis(value_axis, name)
        ticks = target.to_wall_clock(target.to_ticks(pl.first(), series.dtype))
        return series.to_frame().select(ticks).to_series().to_numpy()

    if cycle.period is None:
        listed = convert_to_wall_ticks(cycle.renewals, "renewals")
        mean = float(listed[-1] - listed[0]) / (len(listed) - 1)
        return ResolvedCycle(
            cycle=cycle, axis=axis, length=mean, origin=listed[0].item(), listed_renewals=listed
        )
    length = convert_span_to_ticks(cycle.period, axis, "cycle")
    origin = (
        None if cycle.origin is None else convert_to_wall_ticks([cycle.origin], "origin").item()
    )
    if not isinstance(cycle.period, str | timedelta):
        return ResolvedCycle(cycle=cycle, axis=axis, length=length, origin=origin or 0.0)
    months, nanoseconds = parse_period(cycle.period)
    if months and axis.time_kind == "duration":
        raise DataError("a duration has no months or years", 'use a fixed length such as "365d"')
    if months:
        return ResolvedCycle(
            cycle=cycle, axis=axis, length=length, origin=origin or 0, months=months
        )
    ticks, remainder = divmod(nanoseconds * axis.ticks_per_day, TICKS_PER_DAY["ns"])
    if remainder:
        raise DataError(
            f"{cycle} is finer than the resolution of these {axis.time_kind}s",
            "use a longer cycle, or datetimes with a finer unit",
        )
    starts_on_monday = axis.is_calendar and isinstance(cycle.period, str) and "w" in cycle.period
    return ResolvedCycle(
        cycle=cycle,
        axis=axis,
        length=ticks,
        origin=4 * axis.ticks_per_day * starts_on_monday if origin is None else origin,
    )
