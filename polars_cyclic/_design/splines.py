"""Restricted and periodic cubic splines, after Lusa and Ahlin (2020)."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Number
from typing import Any, ClassVar, Literal, Self

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Basis, require_count
from polars_cyclic._design.knots import compute_default_knots
from polars_cyclic._errors import ArgumentError, DataError, require_choice
from polars_cyclic._time.axis import TimeValue, parse_time_literal
from polars_cyclic._time.cycle import IntoCycle, to_cycle

type Knots = int | Iterable[TimeValue] | Literal["aic"]
type Penalty = Literal["reml"] | None


@dataclass(frozen=True, init=False)
class Spline(Basis):
    knots: int | tuple[TimeValue, ...] | Literal["aic"]
    """The argument as given. Fitting replaces a count by the knots (phases, on a calendar)."""
    knot_positions: tuple[float, ...]
    """The knots as positions, once they are known."""
    penalty: Penalty

    min_knots: ClassVar[int] = 3

    def _initialize_knots(self, knots: Knots, penalty: Penalty) -> None:
        require_choice("penalty", penalty, (None, "reml"))
        if penalty and isinstance(knots, str):
            raise ArgumentError('penalty="reml" replaces knots="aic"', "give a number of knots")
        if isinstance(knots, Number) or (isinstance(knots, str) and knots != "aic"):
            knots = require_count("knots", knots, self.min_knots)
        elif not isinstance(knots, str | int):
            values = list(knots)
            require_count("the number of knots", len(values), self.min_knots)
            knots = tuple(parse_time_literal(value, "knots").item() for value in values)
        if not isinstance(knots, str):
            count = knots if isinstance(knots, int) else len(knots)
            _limits.SPLINE_KNOTS.check_count(count, "use cy.Cosinor or cy.Steps for finer detail")
        self._set_fields(knots=knots, knot_positions=(), penalty=penalty)

    @property
    def is_penalised(self) -> bool:
        return self.penalty is not None

    def build_penalty_root(self) -> Array | None:
        """The penalty is ∫ f''², for which two Gauss nodes between knots are exact."""
        if self.penalty is None:
            return None
        edges = np.unique(np.append(self.knot_positions, [0, 1] if self.cycle else []).round(11))
        half_widths = np.diff(edges) / 2
        nodes = (edges[:-1] + half_widths * (1 + np.array([[-1], [1]]) / np.sqrt(3))).ravel()
        weights = np.tile(half_widths, 2)
        # A second difference is exact for a cubic, and these steps stay between the knots.
        steps = 0.4 * weights
        below, at, above = (np.array(self.build_columns(nodes + k * steps)) for k in (-1, 0, 1))
        second_derivatives = (below - 2 * at + above) / steps**2
        if self.cycle is None:
            second_derivatives[0] = 0  # the linear column, which has only rounding error
        return np.asarray((second_derivatives * np.sqrt(weights)).T)

    @property
    def needs_data(self) -> bool:
        return not self.knot_positions

    @property
    def breakpoints(self) -> Array:
        return np.array(self.knot_positions)

    @property
    def labels(self) -> list[str]:
        return [str(index + 1) for index in range(self._count_columns())]

    @abstractmethod
    def _count_columns(self) -> int: ...

    @property
    def _bounds(self) -> tuple[float, float]:
        """The origin and length that convert positions to a numeric column's values."""
        assert self.axis is not None
        if self.cycle is None or self.cycle.renewals or self.axis.time_kind != "number":
            return 0.0, 1.0
        return self.resolved_cycle.origin, self.resolved_cycle.length

    def bind_dtype(self, dtype: pl.DataType) -> Self:
        spline = super().bind_dtype(dtype)
        if spline.knot_positions or not isinstance(spline.knots, tuple):
            return spline
        assert spline.axis is not None
        positions = spline._compute_knot_positions(spline.axis.build_series(spline.knots))
        if len(np.unique(positions.round(11))) < len(positions):
            raise ArgumentError(f"two knots of {self.name} coincide: {list(spline.knots)}")
        return spline.replace(knot_positions=tuple(np.sort(positions).tolist()))

    def _compute_knot_positions(self, knots: pl.Series) -> Array:
        Basis.bind_dtype(self, knots.dtype)
        position = self.replace(row_period=None).compute_position(pl.first(), knots.dtype)
        return knots.to_frame().select(position).to_series().to_numpy()

    def fit_position_counts(self, positions: Array, counts: Array) -> Self:
        """Return this spline with default knots for sorted distinct positions and their counts."""
        if not isinstance(self.knots, int):
            raise ArgumentError(
                'knots="aic" needs a likelihood',
                "use it in fit_glm or fit_intensity, or give a number of knots",
            )
        if self.penalty and isinstance(self, PeriodicCS):
            knot_positions = np.linspace(0, 1, self.knots)
        else:
            knot_positions = compute_default_knots(positions, counts, self.knots, self.column)
        if len(knot_positions) < self.min_knots:
            raise DataError(
                f"{self.column!r} has too few distinct values for the {self.min_knots} knots that "
                f"{self.name} needs",
                "list the knots, or use cy.Cosinor or cy.Steps",
            )
        origin, length = self._bounds
        knots = tuple((origin + knot_positions * length).tolist())
        return self.replace(knots=knots, knot_positions=tuple(knot_positions.tolist()))


def _compute_truncated_cube(values: Any) -> Any:
    """Return max(values, 0)³."""
    positive = values.clip(0, None)
    return positive * positive * positive


def _build_restricted_cubics(values: Any, knots: list[float]) -> list[Any]:
    """Return the columns C_j, which are cubic between the outer knots and linear outside."""
    *inner, before, last = knots
    tail, end = _compute_truncated_cube(values - before), _compute_truncated_cube(values - last)
    return [
        _compute_truncated_cube(values - knot)
        - tail * ((last - knot) / (last - before))
        + end * ((before - knot) / (last - before))
        for knot in inner
    ]


@dataclass(frozen=True, init=False)
class RCS(Spline):
    """A restricted cubic spline with k - 1 columns, for a trend or a dose response.

    It is not periodic. Dates, datetimes and durations are measured in days.

    Parameters
    ----------
    column : str
        The column of numbers or times.
    knots : int, iterable or "aic", default 4
        A count k from 3 to 60, placed at quantiles of the values; a list of knots in the column's
        own values; or `"aic"`, for the fit to select the count.
    by : str, optional
        A column whose levels each get their own curve.
    name : str, optional
        The name of the term, and the prefix of its columns.
    penalty : {"reml"}, optional
        Penalise the integral of the squared second derivative, with a weight that `fit_glm`
        selects by restricted maximum likelihood.

    Raises
    ------
    ArgumentError
        If there are fewer than 3 knots.
    LimitError
        If there are more than 60.

    Examples
    --------
    >>> import polars as pl
    >>> pl.DataFrame({"dose": [1.0]}).cyclic.with_basis(RCS("dose", [0, 2, 5])).columns
    ['dose', 'dose_rcs_1', 'dose_rcs_2']
    """

    def __init__(
        self,
        column: str,
        knots: Knots = 4,
        *,
        by: str | None = None,
        name: str | None = None,
        penalty: Penalty = None,
    ) -> None:
        self._initialize_fields("rcs", column, None, by, name)
        self._initialize_knots(knots, penalty)

    def _count_columns(self) -> int:
        return len(self.knot_positions) - 1

    def build_columns(self, position: Any) -> list[Any]:
        knots = list(self.knot_positions)
        scale = (knots[-1] - knots[0]) ** 2
        return [position, *(cubic / scale for cubic in _build_restricted_cubics(position, knots))]


@dataclass(frozen=True, init=False)
class PeriodicSpline(Spline):
    name_suffix: ClassVar[str]

    def __init__(
        self,
        column: str,
        cycle: IntoCycle,
        knots: Knots = 5,
        *,
        by: str | None = None,
        name: str | None = None,
        penalty: Penalty = None,
    ) -> None:
        self._initialize_fields(self.name_suffix, column, to_cycle(cycle), by, name)
        self._initialize_knots(knots, penalty)


@dataclass(frozen=True, init=False)
class PeriodicRCS(PeriodicSpline):
    """A periodic restricted cubic spline with k - 3 columns, linear across the renewal.

    Parameters
    ----------
    column : str
        The time column.
    cycle : Cycle, str, float or timedelta
        The cycle, or its period.
    knots : int, iterable or "aic", default 5
        A count k from 4 to 60, placed at quantiles of the phases; a list of knots in the column's
        own values; or `"aic"`, for the fit to select the count.
    by : str, optional
        A column whose levels each get their own curve.
    name : str, optional
        The name of the term, and the prefix of its columns.
    penalty : {"reml"}, optional
        Penalise the integral of the squared second derivative, with a weight that `fit_glm`
        selects by restricted maximum likelihood.

    Raises
    ------
    ArgumentError
        If there are fewer than 4 knots.
    LimitError
        If there are more than 60.

    Examples
    --------
    >>> import polars as pl
    >>> term = PeriodicRCS("week", 52, knots=[3, 15, 26, 38, 50])
    >>> pl.DataFrame({"week": [1]}).cyclic.with_basis(term).columns
    ['week', 'week_prcs_52_1', 'week_prcs_52_2']
    """

    name_suffix: ClassVar[str] = "prcs"
    min_knots: ClassVar[int] = 4

    def _count_columns(self) -> int:
        return len(self.knot_positions) - 3

    def build_columns(self, position: Any) -> list[Any]:
        knots, (origin, length) = np.array(self.knot_positions), self._bounds
        # The change in value and in slope over one cycle, of the linear column and of each C_j.
        slope = 3 * (knots[-1] - knots[:-2]) * (knots[-2] - knots[:-2])
        value = slope * (1 - (knots[:-2] + knots[-2] + knots[-1]) / 3)
        discontinuities = np.array([np.append(1, value), np.append(0, slope)])
        # Multiples of the last two columns cancel those changes in each of the others.
        corrections = np.linalg.solve(discontinuities[:, -2:], discontinuities[:, :-2]).T.tolist()
        *columns, first, second = position, *_build_restricted_cubics(position, knots.tolist())
        linear, *cubics = (
            column - first * first_weight - second * second_weight
            for column, (first_weight, second_weight) in zip(columns, corrections, strict=True)
        )
        return [linear * length + origin, *(cubic * length**3 for cubic in cubics)]


@dataclass(frozen=True, init=False)
class PeriodicCS(PeriodicSpline):
    """A periodic cubic spline with k columns, less one for each knot on the renewal.

    Parameters
    ----------
    column : str
        The time column.
    cycle : Cycle, str, float or timedelta
        The cycle, or its period.
    knots : int, iterable or "aic", default 5
        A count k from 3 to 60, placed at quantiles of the phases; a list of knots in the column's
        own values; or `"aic"`, for the fit to select the count.
    by : str, optional
        A column whose levels each get their own curve.
    name : str, optional
        The name of the term, and the prefix of its columns.
    penalty : {"reml"}, optional
        Penalise the integral of the squared second derivative, with a weight that `fit_glm`
        selects by restricted maximum likelihood. A count of knots is then spaced evenly, with one
        on each end of the cycle.

    Raises
    ------
    ArgumentError
        If there are fewer than 3 knots.
    LimitError
        If there are more than 60.

    Examples
    --------
    >>> import polars as pl
    >>> term = PeriodicCS("week", 52, knots=[10, 26, 40])
    >>> pl.DataFrame({"week": [1]}).cyclic.with_basis(term).columns
    ['week', 'week_pcs_52_1', 'week_pcs_52_2', 'week_pcs_52_3']
    """

    name_suffix: ClassVar[str] = "pcs"

    @property
    def _inner_knots(self) -> list[float]:
        return [knot for knot in self.knot_positions if 1e-9 < knot < 1 - 1e-9]

    def _count_columns(self) -> int:
        return len(self._inner_knots)

    def build_columns(self, position: Any) -> list[Any]:
        scale = self._bounds[1] ** 3

        def build_column(knot: float) -> Any:
            rest = 1 - knot
            cubic = ((position * -1 + 1.5 * knot) * position - knot * (1 - 2 * rest) / 2) * position
            return (_compute_truncated_cube(position - knot) + cubic * rest) * scale

        return [build_column(knot) for knot in self._inner_knots]
