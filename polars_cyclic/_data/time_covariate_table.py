"""The arguments of `with_time_covariates`, and which terms read the table. Nothing reads data."""

from dataclasses import dataclass, replace
from datetime import timedelta

import polars as pl

from polars_cyclic._design.design import Design, Term
from polars_cyclic._errors import ArgumentError, DataError
from polars_cyclic._frames import get_schema, require_columns

TIME_COVARIATE_TABLE = "the time covariates"


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeCovariateTable:
    frame: pl.DataFrame | pl.LazyFrame
    time: str
    on: tuple[str, ...]
    max_gap: str | float | timedelta | None

    def mark_terms(self, design: Design, exposure_schema: pl.Schema, time_column: str) -> Design:
        """Return `design` with `is_time_covariate` set on each term that reads this table."""
        table_schema, on = get_schema(self.frame), self.on
        require_columns(table_schema, [self.time, *on], TIME_COVARIATE_TABLE)
        value_columns = set(table_schema) - set(on)
        names = {
            term.name
            for term in design.terms
            if value_columns.intersection(term.variable.input_columns)
            and not is_time_basis(term, time_column)
        }
        names |= {t.basis.by for t in design.terms if t.name in names and t.basis and t.basis.by}
        for term in design.terms:
            if term.name in names:
                self._validate_term(term, table_schema, exposure_schema, time_column)
            elif term.basis and term.basis.by in names:
                raise ArgumentError(
                    f"{term.name} has by={term.basis.by!r}, which is read from the time covariates",
                    "use a column of the exposure for `by`, under a name that the table lacks",
                )
        return Design(
            terms=tuple(replace(t, is_time_covariate=t.name in names) for t in design.terms)
        )

    def _validate_term(
        self, term: Term, table_schema: pl.Schema, exposure_schema: pl.Schema, time_column: str
    ) -> None:
        for name in term.variable.input_columns:
            if name in exposure_schema and name not in table_schema:
                raise ArgumentError(
                    f"{term.name} combines the time covariates with the exposure column {name!r}",
                    f"cross-join the table with the values of {name!r}, and add {name!r} to `on`",
                )
            if name in exposure_schema and name not in (*self.on, time_column):
                raise DataError(
                    f"{name!r} is a column of both the exposure and the time covariates",
                    "rename or drop one of them, or add it to `on` if it is a join key",
                )


def is_time_basis(term: Term, time_column: str) -> bool:
    """Return whether `term` is a basis on the history's time column."""
    return term.basis is not None and term.basis.column == time_column


def select_row_terms(design: Design, time_column: str) -> Design:
    """Return the terms that are read from exposure rows."""
    return Design(
        terms=tuple(term for term in design.terms if not term.depends_on_time(time_column))
    )


def select_time_covariate_terms(design: Design) -> Design:
    return Design(terms=tuple(term for term in design.terms if term.is_time_covariate))
