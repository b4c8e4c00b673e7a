"""The base class of all bases, and the cosinor basis."""

import copy
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._design.positions import count_positions
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import FrameLike, convert_to_polars, get_schema, require_columns
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import Cycle, IntoCycle, to_cycle
from polars_cyclic._time.periods import compute_midpoint_phase
from polars_cyclic._time.resolved_cycle import ResolvedCycle, resolve_cycle
from polars_cyclic._time.text import read_time_column


@dataclass(frozen=True, init=False)
class Basis(ABC):
    """Columns that are functions of one position, which `compute_position` derives from a time."""

    column: str
    cycle: Cycle | None
    by: str | None
    name: str
    axis: TimeAxis | None
    """The time axis of the data that the basis is bound to."""
    row_period: Cycle | None
    """The period that each row stands for, whose midpoint is then the row's time."""

    is_indicator: ClassVar[bool] = False
    """Whether the columns are 0/1 indicators of mutually exclusive levels."""

    @property
    def is_penalised(self) -> bool:
        return False

    def _set_fields(self, **fields: Any) -> None:
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _initialize_fields(
        self,
        name_suffix: str,
        column: str,
        cycle: IntoCycle | None,
        by: str | None,
        name: str | None,
    ) -> None:
        if not isinstance(column, str):
            raise ArgumentError(f"a basis takes a column name, not {column!r}")
        cycle = None if cycle is None else to_cycle(cycle)
        period = cycle.period if cycle else None
        label = f"_{period}" if isinstance(period, str | int | float) else ""
        name = name or f"{column}_{name_suffix}{label}"
        self._set_fields(column=column, cycle=cycle, by=by, name=name, axis=None, row_period=None)

    def replace(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        changed._set_fields(**fields)
        return changed

    @property
    def resolved_cycle(self) -> ResolvedCycle:
        """The cycle of a periodic basis that is bound to an axis."""
        assert self.cycle is not None
        assert self.axis is not None
        return resolve_cycle(self.cycle, self.axis)

    @property
    @abstractmethod
    def labels(self) -> list[str]:
        """A suffix for each column's name."""

    @abstractmethod
    def build_columns(self, position: Any) -> list[Any]:
        """Return the columns at `position`, which is an array or an expression."""

    @property
    def breakpoints(self) -> Array:
        """The positions at which the columns are not smooth."""
        return np.zeros(0)

    @property
    def needs_data(self) -> bool:
        """Whether the columns depend on data that the basis has not been fitted to."""
        return False

    def fit_position_counts(self, positions: Array, counts: Array) -> Self:
        """Return this basis fitted to sorted distinct `positions`. Called if `needs_data`."""
        return self

    def fit_positions(self, frame: pl.DataFrame | pl.LazyFrame, position: pl.Expr) -> Self:
        """Return this basis fitted to the positions of a frame, unless it is fitted already."""
        if not self.needs_data:
            return self
        return self.fit_position_counts(*count_positions(frame, position))

    def build_penalty_root(self) -> Array | None:
        """Return R such that |R c|² is the penalty of the coefficients c; None without one."""
        return None

    def list_jump_ticks(self, first: Any, last: Any) -> Array | None:
        """Return ticks in [first, last] between which the position is constant.

        None means that the position is continuous, with `breakpoints` in every cycle.
        """
        return None

    def bind_time_axis(self, axis: TimeAxis) -> Self:
        """Return this basis as a term of time in an event model."""
        return self.replace(row_period=None).bind_dtype(axis.dtype)

    def learn(self, frame: FrameLike) -> Self:
        """Fit the term to a frame, so that it gives the same columns on any other data.

        This fixes the knots of a spline, the default `closed` of `Steps`, and the levels of
        `Holidays`.

        Parameters
        ----------
        frame : DataFrame, LazyFrame, pandas or PyArrow table
            Data with the term's column.

        Returns
        -------
        Self
            A fitted copy of the term.

        Raises
        ------
        DataError
            If the column is missing, is not a time, or has too few distinct values for the knots.

        Examples
        --------
        >>> import polars as pl
        >>> import polars_cyclic as cy
        >>> cy.RCS("dose", knots=3).learn(pl.DataFrame({"dose": range(101)})).knots
        (10.0, 50.0, 90.0)
        """
        data = convert_to_polars(frame)
        basis, position = self.bind_frame(data, get_schema(data))
        return basis.fit_positions(data, position)

    def bind_frame(
        self, frame: pl.DataFrame | pl.LazyFrame, schema: pl.Schema, table: str = "the frame"
    ) -> tuple[Self, pl.Expr]:
        """Return this basis bound to the frame's time axis, and an expression for its position."""
        require_columns(schema, [self.column], table)
        times, dtype = self.read_times(frame, schema)
        basis = self.bind_dtype(dtype)
        return basis, basis.compute_position(times, dtype)

    def read_times(
        self, frame: pl.DataFrame | pl.LazyFrame, schema: pl.Schema
    ) -> tuple[pl.Expr, pl.DataType]:
        """Return the time column and its dtype. A basis of dates takes a datetime's local date."""
        times, dtype = read_time_column(frame, self.column, schema[self.column])
        if dtype == pl.Datetime and self.axis is not None and self.axis.time_kind == "date":
            return times.dt.date(), pl.Date()
        return times, dtype

    def bind_dtype(self, dtype: pl.DataType) -> Self:
        """Return this basis bound to the axis of `dtype`, or check `dtype` if it is bound."""
        axis = TimeAxis.from_dtype(dtype, self.column)
        if self.axis is None:
            return self.replace(axis=axis)
        self.axis.merge_axis(axis, self.column)
        return self

    def compute_position(self, times: pl.Expr, dtype: pl.DataType) -> pl.Expr:
        """Return the phase of each time or, without a cycle, its value in days or numbers."""
        assert self.axis is not None
        ticks = self.axis.to_ticks(times, dtype)
        if self.cycle is None:
            return ticks / self.axis.ticks_per_day
        cycle = self.resolved_cycle
        if self.axis.time_kind == "number" and cycle.listed_renewals is None:
            # The origin has position 0, and every other renewal has position 1.
            cycle_count: pl.Expr = (ticks - cycle.origin) / cycle.length
            is_origin = (cycle_count.abs() <= 1e-12).cast(pl.Float64)
            return cycle_count - (cycle_count - 1e-12).ceil() + 1 - is_origin
        if self.row_period is not None:
            return compute_midpoint_phase(cycle, self.row_period, ticks)
        return cycle.compute_phase(ticks)


def require_count(name: str, count: object, minimum: int) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < minimum:
        raise ArgumentError(f"`{name}` must be an integer of {minimum} or more, not {count!r}")
    _limits.KNOTS.check_count(int(count), "a seasonal curve rarely needs more than a dozen")
    return int(count)


@dataclass(frozen=True, init=False)
class Cosinor(Basis):
    """Harmonics of a cycle: the columns cos(2πh·phase) and sin(2πh·phase) for each h.

    Parameters
    ----------
    column : str
        The time column.
    cycle : Cycle, str, float or timedelta
        The cycle, or its period.
    harmonics : int, default 1
        The number of harmonics. Harmonic h repeats h times in a cycle.
    by : str, optional
        A column whose levels each get their own curve.
    name : str, optional
        The name of the term, and the prefix of its columns.

    Raises
    ------
    ArgumentError
        If `harmonics` is not a positive integer, or `cycle` is not a valid period.

    Examples
    --------
    >>> import polars as pl
    >>> pl.DataFrame({"hour": [0, 6]}).cyclic.with_basis(Cosinor("hour", 24)).columns
    ['hour', 'hour_cosinor_24_cos1', 'hour_cosinor_24_sin1']
    """

    harmonics: int

    def __init__(
        self,
        column: str,
        cycle: IntoCycle,
        harmonics: int = 1,
        *,
        by: str | None = None,
        name: str | None = None,
    ) -> None:
        self._initialize_fields("cosinor", column, to_cycle(cycle), by, name)
        self._set_fields(harmonics=require_count("harmonics", harmonics, 1))

    @property
    def labels(self) -> list[str]:
        return [f"{wave}{h}" for h in range(1, self.harmonics + 1) for wave in ("cos", "sin")]

    def build_columns(self, position: Any) -> list[Any]:
        namespace: Any = pl.Expr if isinstance(position, pl.Expr) else np
        angles = [position * (2 * math.pi * h) for h in range(1, self.harmonics + 1)]
        return [wave(angle) for angle in angles for wave in (namespace.cos, namespace.sin)]
