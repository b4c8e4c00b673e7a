"""The `.cyclic` namespace of expressions."""

from collections.abc import Iterable
from typing import Literal

import polars as pl

lazy from polars_cyclic._design.basis import Cosinor
lazy from polars_cyclic._design.expressions import build_basis_struct, build_fold_struct
lazy from polars_cyclic._design.splines import RCS, PeriodicCS, PeriodicRCS
lazy from polars_cyclic._design.steps import Steps
lazy from polars_cyclic._time.axis import TimeValue
lazy from polars_cyclic._time.cycle import IntoCycle


class CyclicExpr:
    """The `.cyclic` namespace of an expression. Type checkers need `cy.CyclicExpr(expr)`.

    Every method returns a struct, which `.struct.unnest()` converts to columns. A null, NaN or
    infinite time gives null fields.

    Parameters
    ----------
    times : Expr
        One column of numbers, dates, datetimes or durations.
    """

    def __init__(self, times: pl.Expr) -> None:
        self._times = times

    def fold(self, cycle: IntoCycle, *, closed: Literal["left", "right"] | None = None) -> pl.Expr:
        """Fold the times onto a cycle, as `Cyclic.fold` does.

        Parameters
        ----------
        cycle : Cycle, str, float or timedelta
            The cycle, or its period.
        closed : {"left", "right"}, optional
            Whether a time on a renewal starts a cycle or ends one. Defaults to `"left"` for
            dates and datetimes, and `"right"` otherwise.

        Returns
        -------
        Expr
            A struct of `cycle` (the renewal), `gap` (Duration, or Float64 for numbers) and
            `phase` (Float64).

        Raises
        ------
        ArgumentError
            If `cycle` is not a valid period.

        Examples
        --------
        >>> frame = pl.DataFrame({"hour": [0, 9, 30]})
        >>> frame.select(pl.col("hour").cyclic.fold(24).struct.unnest()).columns
        ['cycle', 'gap', 'phase']
        """
        return build_fold_struct(self._times, cycle, closed)

    def periodic_rcs(
        self, cycle: IntoCycle, knots: Iterable[TimeValue], *, name: str | None = None
    ) -> pl.Expr:
        """Compute the columns of `PeriodicRCS`.

        Parameters
        ----------
        cycle : Cycle, str, float or timedelta
            The cycle, or its period.
        knots : iterable
            The knots, in the column's own values.
        name : str, optional
            The prefix of the field names.

        Returns
        -------
        Expr
            A struct of Float64 fields.

        Raises
        ------
        ArgumentError
            If `knots` is a count, or has too few or coinciding values.

        Examples
        --------
        >>> frame = pl.DataFrame({"hour": [0, 9, 30]})
        >>> basis = pl.col("hour").cyclic.periodic_rcs(24, [1, 6, 12, 20], name="s")
        >>> frame.select(basis.struct.unnest()).columns
        ['s_1']
        """
        return build_basis_struct(
            self._times, lambda column: PeriodicRCS(column, cycle, knots, name=name)
        )

    def periodic_cs(
        self, cycle: IntoCycle, knots: Iterable[TimeValue], *, name: str | None = None
    ) -> pl.Expr:
        """Compute the columns of `PeriodicCS`.

        Parameters
        ----------
        cycle : Cycle, str, float or timedelta
            The cycle, or its period.
        knots : iterable
            The knots, in the column's own values.
        name : str, optional
            The prefix of the field names.

        Returns
        -------
        Expr
            A struct of Float64 fields.

        Raises
        ------
        ArgumentError
            If `knots` is a count, or has too few or coinciding values.

        Examples
        --------
        >>> frame = pl.DataFrame({"hour": [0, 9, 30]})
        >>> basis = pl.col("hour").cyclic.periodic_cs(24, [6, 12, 20], name="s")
        >>> frame.select(basis.struct.unnest()).columns
        ['s_1', 's_2', 's_3']
        """
        return build_basis_struct(
            self._times, lambda column: PeriodicCS(column, cycle, knots, name=name)
        )

    def rcs(self, knots: Iterable[TimeValue], *, name: str | None = None) -> pl.Expr:
        """Compute the columns of `RCS`.

        Parameters
        ----------
        knots : iterable
            The knots, in the column's own values.
        name : str, optional
            The prefix of the field names.

        Returns
        -------
        Expr
            A struct of Float64 fields.

        Raises
        ------
        ArgumentError
            If `knots` is a count, or has too few or coinciding values.

        Examples
        --------
        >>> frame = pl.DataFrame({"hour": [0, 9, 30]})
        >>> frame.select(pl.col("hour").cyclic.rcs([0, 10, 30]).struct.unnest()).columns
        ['hour_rcs_1', 'hour_rcs_2']
        """
        return build_basis_struct(self._times, lambda column: RCS(column, knots, name=name))

    def cosinor(self, cycle: IntoCycle, harmonics: int = 1, *, name: str | None = None) -> pl.Expr:
        """Compute the columns of `Cosinor`.

        Parameters
        ----------
        cycle : Cycle, str, float or timedelta
            The cycle, or its period.
        harmonics : int, default 1
            The number of harmonics.
        name : str, optional
            The prefix of the field names.

        Returns
        -------
        Expr
            A struct of Float64 fields.

        Raises
        ------
        ArgumentError
            If `harmonics` is not a positive integer.

        Examples
        --------
        >>> frame = pl.DataFrame({"hour": [0, 9, 30]})
        >>> frame.select(pl.col("hour").cyclic.cosinor(24).struct.unnest()).columns
        ['hour_cosinor_24_cos1', 'hour_cosinor_24_sin1']
        """
        return build_basis_struct(
            self._times, lambda column: Cosinor(column, cycle, harmonics, name=name)
        )

    def steps(
        self,
        cycle: IntoCycle,
        steps: int,
        *,
        closed: Literal["left", "right"] | None = None,
        name: str | None = None,
    ) -> pl.Expr:
        """Compute the columns of `Steps`.

        Parameters
        ----------
        cycle : Cycle, str, float or timedelta
            The cycle, or its period.
        steps : int
            The number of parts of the cycle.
        closed : {"left", "right"}, optional
            As for `Steps`. Where its default depends on the data, the expression reads the range
            of the whole column, and the fields are named after their edges, as in `6..12`.
        name : str, optional
            The prefix of the field names.

        Returns
        -------
        Expr
            A struct of Float64 fields.

        Raises
        ------
        ArgumentError
            If `steps` is not an integer of 2 or more.

        Examples
        --------
        >>> frame = pl.DataFrame({"hour": [0, 9, 30]})
        >>> basis = pl.col("hour").cyclic.steps(24, 2, closed="left")
        >>> frame.select(basis.struct.unnest()).columns
        ['hour_steps_24_12-23']
        """
        return build_basis_struct(
            self._times, lambda column: Steps(column, cycle, steps, closed=closed, name=name)
        )


pl.api.register_expr_namespace("cyclic")(CyclicExpr)
