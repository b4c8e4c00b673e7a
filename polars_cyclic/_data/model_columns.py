"""The columns that a model reads from each row."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import polars as pl

from polars_cyclic._data.clustering import KEY_ROLES
from polars_cyclic._data.history_spec import TimeBound
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._design.design import Design
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import DataError
from polars_cyclic._time.axis import TimeAxis

type FamilyName = Literal["binomial", "poisson", "quasipoisson", "negative_binomial", "gaussian"]


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelColumns:
    """The design, and the columns with another role. A role's name is also its working column."""

    ROLES: ClassVar[tuple[str, ...]] = ("weights", "offset", "cluster", *KEY_ROLES)

    design: Design = field(default_factory=lambda: Design(terms=()))
    weights: Variable | None = None
    offset: Variable | None = None
    cluster: Variable | None = None
    first_key: Variable | None = None
    second_key: Variable | None = None
    radius: float | None = None
    """With a radius, the two keys are coordinates. Without one they are two-way clusters."""
    origin: TimeBound | None = None
    """The column or value from which ages are measured."""
    time_covariates: TimeCovariates | None = None
    """The table that each row's key must match, and that must cover the row's window."""
    time_column_count: int = 0
    """The columns of the terms of time, which are not in `design` but need memory per spell."""
    passthrough_columns: tuple[str, ...] | None = None
    """Columns to keep unchanged. Unless it is None, adjacent rows are not merged into spells."""
    fitted_axis: TimeAxis | None = None
    """For a new log that is read with a fit's terms: the fit's time axis."""
    fitted_types: tuple[Any, ...] | None = None
    """With `fitted_axis`, the fit's event types."""
    report_all_issues: bool = False
    """Keep every invalid row with its row index, instead of raising the first issue."""

    @property
    def role_variables(self) -> dict[str, Variable]:
        return {role: variable for role in self.ROLES if (variable := getattr(self, role))}

    @property
    def identifier_roles(self) -> tuple[str, ...]:
        """The roles whose values are labels of any dtype, and not numbers."""
        return ("cluster", "strata", *(KEY_ROLES if self.radius is None else ()))

    @property
    def variables(self) -> dict[str, Variable]:
        """The variable of each role and term, by working column."""
        terms = zip(self.design.keys, self.design.terms, strict=True)
        return self.role_variables | {key: term.variable for key, term in terms}

    def build_role_expressions(
        self,
        schema: pl.Schema,
        table: str = "the frame",
        *,
        roles: Iterable[str] | None = None,
        new: bool = False,
    ) -> dict[str, pl.Expr]:
        """Return the values of `roles` (default: all) in their own dtypes, which are validated.

        `new` is true for a frame other than the one that was fitted.
        """
        variables, expressions = self.role_variables, {}
        for role in variables if roles is None else filter(variables.__contains__, roles):
            variable = variables[role]
            values = variable.build_expression(schema, table, new=new)
            if role not in self.identifier_roles:
                variable.build_numeric_expression(schema, table, new=new)
            elif (dtype := variable.get_dtype(schema, values)) == pl.Object:
                raise DataError(
                    f"cluster={variable.name!r} holds Python objects", "use text or numbers"
                )
            elif dtype == pl.Categorical:  # its codes differ between processes
                values = values.cast(pl.String)
            expressions[role] = values
        return expressions


@dataclass(frozen=True, eq=False, kw_only=True)
class GLMColumns(ModelColumns):
    """The columns of a regression, with the family that determines the valid responses."""

    ROLES: ClassVar[tuple[str, ...]] = ("response", "trials", "strata", *ModelColumns.ROLES)

    family: FamilyName
    response: Variable
    trials: Variable | None = None
    penalty: Literal["firth"] | None = None
    strata: Variable | None = None

    @property
    def has_count_response(self) -> bool:
        """Whether the response is a count, and so can be overdispersed."""
        return self.family != "gaussian" and (self.family != "binomial" or self.trials is not None)
