"""The time column by which the rows of a regression are split into periods."""

from dataclasses import dataclass
from typing import Self

import polars as pl

from polars_cyclic._design.design import Design
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import get_schema, require_columns
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.cycle import IntoCycle
from polars_cyclic._time.periods import resolve_period
from polars_cyclic._time.resolved_cycle import FoldClosure
from polars_cyclic._time.text import read_time_column


@dataclass(frozen=True, eq=False, kw_only=True)
class RowTimes:
    name: str
    axis: TimeAxis
    ticks: pl.Expr

    @classmethod
    def from_frame(
        cls, frame: pl.DataFrame | pl.LazyFrame, design: Design, name: str | None
    ) -> Self:
        """Read the column `name`; by default, the one that the periodic terms share."""
        bases = [term.basis for term in design.terms if term.basis]
        if name is None:
            names = list(dict.fromkeys(basis.column for basis in bases if basis.cycle))
            if len(names) != 1:
                raise ArgumentError(
                    f"the periodic terms are built on {len(names)} columns, not on one: {names}",
                    "name the time column with time=",
                )
            (name,) = names
        schema = get_schema(frame)
        require_columns(schema, [name])
        basis = next((basis for basis in bases if basis.column == name), None)
        times, dtype = (
            basis.read_times(frame, schema)
            if basis
            else read_time_column(frame, name, schema[name])
        )
        axis = (basis and basis.axis) or TimeAxis.from_dtype(dtype, name)
        axis.merge_axis(TimeAxis.from_dtype(dtype, name), name)
        return cls(name=name, axis=axis, ticks=axis.to_ticks(times, dtype))

    @property
    def end_ticks(self) -> pl.Expr:
        """The tick b such that the row lies in every window (a, b]."""
        return self.ticks + int(self.axis.is_calendar)

    def require_valid(self, values: pl.Series) -> None:
        """Raise if these values, which derive from the times, are null or not finite."""
        if values.null_count() or (values.dtype.is_float() and not values.is_finite().all()):
            raise DataError(
                f"the time column {self.name!r} is null, NaN or infinite in some rows",
                "correct these rows, or filter them out",
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class RowPeriods:
    times: RowTimes
    starts: pl.Expr
    """The start of each row's period."""

    @classmethod
    def from_times(
        cls, times: RowTimes, design: Design, every: IntoCycle, closed: FoldClosure
    ) -> Self:
        bases = (term.basis for term in design.terms if term.basis)
        cycles = [basis.cycle for basis in bases if basis.column == times.name]
        folded = resolve_period(every, times.axis, cycles).build_fold_columns(times.ticks, closed)
        return cls(times=times, starts=folded.struct.field("cycle"))
