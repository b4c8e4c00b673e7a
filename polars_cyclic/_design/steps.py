"""Indicator columns for the parts of a cycle."""

from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import batched, pairwise
from numbers import Real
from typing import Any, ClassVar, Literal, Self

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Basis, require_count
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._time.alignment import DateAlignment
from polars_cyclic._time.cycle import Cycle, IntoCycle, to_cycle
from polars_cyclic._time.months import MONTH_NAMES
from polars_cyclic._time.phase_format import PhaseFormatter
from polars_cyclic._time.resolved_cycle import FoldClosure

_TOLERANCE = 1e-9
_HOURS_PER_DAY = 24


@dataclass(frozen=True, init=False)
class Steps(Basis):
    """A level for each of `steps` equal parts of the cycle, against the first part.

    Columns are named after their part: `Tue`, `06:00`, `Apr-Jun`, `14-26` or `[0.5,1)`. On a
    cycle that is aligned by date, a date is in the same step in every cycle, and the steps are
    whole months if `steps` divides the number of months.

    Parameters
    ----------
    column : str
        The time column.
    cycle : Cycle, str, float or timedelta
        The cycle, or its period.
    steps : int
        The number of parts, from 2 to 400.
    closed : {"left", "right"}, optional
        For numbers and durations: whether a value on an edge starts a step or ends one. For
        numbers the default is `"left"` if the cycle has a non-zero origin, if the data contain
        0, or if the period is 24 and the data contain no multiple of it. Otherwise it is
        `"right"`. So hours 0-23, weeks from `origin=1` and months 1-12 all start in the first
        step. Dates and datetimes are closed on the left. On the time column of an event history,
        the default is `"left"` for a non-zero origin, and otherwise the closure of the history.
    by : str, optional
        A column whose levels each get their own steps.
    name : str, optional
        The name of the term, and the prefix of its columns.

    Raises
    ------
    ArgumentError
        If `steps` is not an integer of 2 or more, or `closed="right"` is used on a calendar.

    Examples
    --------
    >>> import polars as pl
    >>> hours = pl.DataFrame({"hour": range(24)})
    >>> hours.cyclic.with_basis(Steps("hour", 24, 4, name="part")).columns
    ['hour', 'part_6-11', 'part_12-17', 'part_18-23']
    """

    steps: int
    closed: FoldClosure
    """None until the data decide it; the columns are then closed on the right."""
    is_integer: bool
    """Whether the column has an integer dtype, so that labels are ranges of integers."""
    is_numbered: bool
    """Whether the labels are 2, 3, ..., as in version 1 files."""
    reference: int
    """The index of the step that has no column."""

    is_indicator: ClassVar[bool] = True

    def __init__(
        self,
        column: str,
        cycle: IntoCycle,
        steps: int,
        *,
        closed: FoldClosure = None,
        by: str | None = None,
        name: str | None = None,
    ) -> None:
        require_choice("closed", closed, (None, "left", "right"))
        self._initialize_fields("steps", column, to_cycle(cycle), by, name)
        steps = require_count("steps", steps, 2)
        self._set_fields(
            steps=steps, closed=closed, is_integer=False, is_numbered=False, reference=0
        )

    @property
    def labels(self) -> list[str]:
        if self.axis is not None and not self.is_numbered:
            labels = self._format_numbers() if self._is_numeric else self._format_times()
            if len(set(labels)) == self.steps:
                return [labels[step] for step in self._column_steps]
        return [str(step + 1) for step in self._column_steps]

    @property
    def breakpoints(self) -> Array:
        alignment = self._alignment
        if alignment is None or alignment.months % self.steps:
            return np.arange(self.steps + 1) / self.steps
        slots = alignment.month_slots[:: alignment.months // self.steps]
        return np.append(slots / alignment.slot_count, 1)

    @property
    def needs_data(self) -> bool:
        return self.closed is None

    def bind_dtype(self, dtype: pl.DataType) -> Self:
        term = super().bind_dtype(dtype)
        assert term.axis is not None
        if term.axis.is_calendar:
            if self.closed == "right" and self.axis is None:
                raise ArgumentError(
                    f'closed="right" applies to numbers and durations; {self.column!r} is {dtype}'
                )
            return term.replace(closed="left")
        if self.axis is not None:
            return term
        if not term._is_numeric:
            return term.replace(closed=self.closed or "right")
        resolved_cycle = term.resolved_cycle
        has_origin = resolved_cycle.listed_renewals is None and resolved_cycle.origin != 0
        closed = self.closed or ("left" if has_origin else None)
        return term.replace(closed=closed, is_integer=self.is_integer or dtype.is_integer())

    def match_exposure_closure(self, closed: Literal["left", "right"], dtype: pl.DataType) -> Self:
        """Return these steps on the numeric or duration time column of an event history.

        An event must be in the same step as its exposure, so the steps take the exposure's
        closure. On integers the other closure is kept exactly, by moving the edges one unit.
        """
        cycle = self.cycle
        if cycle and isinstance(cycle.period, Real) and dtype.is_integer():
            origin = cycle.origin or 0.0
            requested = self.closed or ("left" if origin else closed)
            if requested != closed and isinstance(origin, float):
                cycle = Cycle(cycle.period, origin + (1 if closed == "left" else -1))
        return self.replace(cycle=cycle, closed=closed, is_integer=dtype.is_integer())

    def fit_position_counts(self, positions: Array, counts: Array) -> Self:
        is_left = len(positions) and self._infer_closed_left(positions[0], positions[-1])
        return self.replace(closed="left" if is_left else "right")

    def apply_default_closure(self, position: pl.Expr) -> pl.Expr:
        """Return positions for which `build_columns` gives the default closure without a fit."""
        if self.closed is not None:
            return position
        is_left: pl.Expr = self._infer_closed_left(position.min(), position.max())
        return position + is_left * (2 * _TOLERANCE)

    def _infer_closed_left(self, minimum: Any, maximum: Any) -> Any:
        """Apply the default for `closed` to the range of positions: numbers or expressions."""
        # Only the origin itself has position 0: every other renewal has position 1.
        is_hours = self.resolved_cycle.length == _HOURS_PER_DAY
        return (minimum < _TOLERANCE) | ((maximum < 1 - _TOLERANCE) & is_hours)

    def compute_position(self, times: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        if (alignment := self._alignment) is None:
            return super().compute_position(times, dtype)
        axis = self.resolved_cycle.axis
        wall_ticks = axis.to_wall_clock(axis.to_ticks(times, dtype))
        days = (wall_ticks - alignment.origin % axis.ticks_per_day) // axis.ticks_per_day
        slot = alignment.compute_slots(pl.field("day"))[0]
        phase = (slot - alignment.origin_slot) % alignment.slot_count / alignment.slot_count
        return pl.struct(day=days).struct.with_fields(phase=phase).struct.field("phase")

    def compute_step_indices(self, position: Any) -> Any:
        """Return the step of each position, from 0."""
        is_calendar = self.axis is not None and self.axis.is_calendar
        shift = 1e-12 if is_calendar else _TOLERANCE if self.closed == "left" else -_TOLERANCE
        if self._alignment is None or self._alignment.months % self.steps:
            return (position * self.steps + shift) // 1 % self.steps
        phase = (position + shift) % 1
        return sum((phase >= edge) * 1.0 for edge in self.breakpoints[1:-1].tolist())

    def move_reference(self, column_number: int) -> Self:
        """Return these steps with the step of a column (from 1) as the reference."""
        return self.replace(reference=self._column_steps[column_number - 1])

    def build_indicators(self, step_indices: Any) -> list[Any]:
        return [(step_indices == index) * 1.0 for index in self._column_steps]

    def build_columns(self, position: Any) -> list[Any]:
        return self.build_indicators(self.compute_step_indices(position))

    def list_jump_ticks(self, first: Any, last: Any) -> Array | None:
        if (alignment := self._alignment) is None:
            return None
        axis = self.resolved_cycle.axis
        days = np.arange(first // axis.ticks_per_day - 2, last // axis.ticks_per_day + 2)
        return axis.list_day_starts(days, first, last, alignment.origin % axis.ticks_per_day)

    @property
    def _column_steps(self) -> list[int]:
        return [step for step in range(self.steps) if step != self.reference]

    @property
    def _is_numeric(self) -> bool:
        return self.axis is not None and self.axis.time_kind == "number"

    @property
    def _alignment(self) -> DateAlignment | None:
        """The calendar alignment, unless the cycle has none or the steps are shorter than days."""
        alignment = None if self.axis is None else self.resolved_cycle.align_dates().alignment
        if alignment is None:
            return None
        if alignment.months % self.steps == 0:
            return replace(alignment, month_end_days=0)
        if alignment.months % 12 == 0 and self.steps == alignment.months // 12 * 366:
            return replace(alignment, has_leap_slot=True)
        return alignment if self.steps <= alignment.slot_count else None

    def _format_numbers(self) -> list[str]:
        resolved_cycle = self.resolved_cycle
        if resolved_cycle.listed_renewals is not None:
            return []
        edges = (resolved_cycle.origin + self.breakpoints * resolved_cycle.length).round(9)
        if self.is_integer and self.closed is not None:
            firsts = np.ceil(edges) if self.closed == "left" else np.floor(edges) + 1
            if (np.diff(firsts) > 0).all():
                ranges = pairwise(firsts.astype(np.int64).tolist())
                return [f"{a}" if a == b - 1 else f"{a}-{b - 1}" for a, b in ranges]
        template = {"left": "[{},{})", "right": "({},{}]", None: "{}..{}"}[self.closed]
        return [template.format(*pair) for pair in pairwise(f"{edge:.6g}" for edge in edges)]

    def _format_times(self) -> list[str]:
        resolved_cycle, phases = self.resolved_cycle, self.breakpoints[:-1]
        if (alignment := self._alignment) is None:
            if resolved_cycle.axis.time_kind == "date":  # the first date of each step
                phases = np.ceil(phases * resolved_cycle.length - 1e-6) / resolved_cycle.length
            labels = PhaseFormatter(resolved_cycle).format_phases(phases).to_list()
            days = [label.removesuffix(" 00:00") for label in labels]
            return labels if any(":" in day for day in days) else days
        slots = np.ceil(phases * alignment.slot_count - 1e-6).astype(int).tolist()
        if alignment.months == 12:
            january = date(2000 if alignment.has_leap_slot else 2001, 1, 1)
            starts = [
                january + timedelta((alignment.origin_slot + slot) % alignment.slot_count)
                for slot in slots
            ]
            if any(start.day != 1 for start in starts):
                return [f"{start.day} {MONTH_NAMES[start.month - 1]}" for start in starts]
            names = (MONTH_NAMES * 2)[starts[0].month - 1 :][:12]
            groups = batched(names, 12 // self.steps, strict=True)
            return ["-".join(dict.fromkeys((group[0], group[-1]))) for group in groups]
        if alignment.months % self.steps == 0:
            months = range(alignment.months)[:: alignment.months // self.steps]
            return [f"month {month + 1}" for month in months]
        if alignment.months == 1:
            return [f"day {(alignment.origin_slot + slot) % 31 + 1}" for slot in slots]
        return [f"day {slot + 1}" for slot in slots]
