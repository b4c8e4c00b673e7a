"""The arguments `strata` and `time_scale`, and the stratum of each exposure row."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from polars_cyclic._design.basis import require_count
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError, require_choice
from polars_cyclic._execution.session import collect_query
from polars_cyclic._frames import IntoColumn, get_schema

EVENT_NUMBER_COLUMN = "event_number"
_KEY_SEPARATOR = "\x1f"

type TimeScaleName = Literal["calendar", "since_entry", "since_event"]


@dataclass(frozen=True)
class EventNumber:
    """Strata by the number of the event for which a subject is at risk.

    The number is 1 plus the subject's earlier observed events of the same type. With it,
    `fit_rate` fits the models of Prentice, Williams and Peterson.

    Parameters
    ----------
    maximum : int, optional
        Later events share the stratum of this number.

    Raises
    ------
    ArgumentError
        If `maximum` is not a positive integer.

    Examples
    --------
    >>> import polars_cyclic as cy
    >>> history = cy.simulate(50, effects={"x": 0.5}).history()
    >>> fit = history.fit_rate("x", cycle=None, strata=cy.EventNumber(maximum=3))
    >>> fit.baseline(2)["event_number"].to_list()
    [1, 2, 3]
    """

    maximum: int | None = None

    def __post_init__(self) -> None:
        if self.maximum is not None:
            object.__setattr__(self, "maximum", require_count("maximum", self.maximum, 1))


type IntoStrata = IntoColumn | EventNumber | Sequence[IntoColumn | EventNumber] | None


@dataclass(frozen=True, kw_only=True)
class Stratification:
    variables: tuple[Variable, ...]
    event_number: EventNumber | None
    time_scale: TimeScaleName

    @staticmethod
    def from_arguments(strata: IntoStrata, time_scale: TimeScaleName) -> Stratification | None:
        """Return None for a model without strata in calendar time."""
        require_choice("time_scale", time_scale, ("calendar", "since_entry", "since_event"))
        is_list = isinstance(strata, Sequence) and not isinstance(strata, str)
        items: list[Any] = list(strata) if is_list else [] if strata is None else [strata]  # type: ignore[arg-type]
        numbers = [item for item in items if isinstance(item, EventNumber)]
        variables = [Variable.from_source(i) for i in items if not isinstance(i, EventNumber)]
        names = [variable.name for variable in variables] + [EVENT_NUMBER_COLUMN] * len(numbers)
        if len(set(names)) < len(names):
            raise ArgumentError(f"`strata` has two entries with one name: {names}")
        if not items and time_scale == "calendar":
            return None
        return Stratification(
            variables=tuple(variables),
            event_number=next(iter(numbers), None),
            time_scale=time_scale,
        )

    @property
    def names(self) -> list[str]:
        names = [variable.name for variable in self.variables]
        return [*names, EVENT_NUMBER_COLUMN] if self.event_number else names

    def build_values(self, schema: pl.Schema, table: str, *, new: bool = False) -> list[pl.Expr]:
        return [v.build_expression(schema, table, new=new).alias(v.name) for v in self.variables]

    def collect_levels(self, rows: pl.DataFrame | pl.LazyFrame, table: str) -> pl.DataFrame:
        """Return the sorted distinct values of the variables, without nulls and NaN."""
        values = rows.lazy().select(self.build_values(get_schema(rows), table))
        return collect_query(values.unique().fill_nan(None).drop_nulls().sort(pl.all()), rows)


def encode_strata(values: Sequence[pl.Expr], levels: pl.DataFrame) -> pl.Expr:
    """Return the index in `levels` of each row's `values`, or null."""
    if len(values) == 1:
        keys, key = levels.to_series(), values[0]
        if not keys.dtype.is_numeric():
            keys, key = keys.cast(pl.String), key.cast(pl.String)
    else:
        keys = levels.select(pl.concat_str(pl.all(), separator=_KEY_SEPARATOR)).to_series()
        key = pl.concat_str(values, separator=_KEY_SEPARATOR)
    indices = pl.int_range(len(keys), dtype=pl.UInt32, eager=True)
    return key.replace_strict(keys, indices, default=None)
