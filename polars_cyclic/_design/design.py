"""The terms of a model, and their conversion to a design matrix.

`bind_frame` gives an expression for each term, `fit_encoding` fixes levels and knots from their
values, and `extract_values` and `build_matrix` convert a block of those values to arrays.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._design.covariates import Covariate as Covariate
from polars_cyclic._design.covariates import Covariates as Covariates
from polars_cyclic._design.covariates import Interaction, list_covariates
from polars_cyclic._design.levels import CategoryRole
from polars_cyclic._design.splines import Spline
from polars_cyclic._design.term import Term as Term
from polars_cyclic._design.term import expand_interaction
from polars_cyclic._errors import ArgumentError, build_row_error


@dataclass(frozen=True, eq=False, kw_only=True)
class Design:
    terms: tuple[Term, ...]

    def __post_init__(self) -> None:
        # The columns of an interaction follow the current levels and knots of its components.
        if any(term.components for term in self.terms):
            object.__setattr__(self, "terms", tuple(map(self._name_products, self.terms)))

    @staticmethod
    def from_covariates(covariates: Covariates, shared: Covariates = ()) -> Design:
        """Return the listed terms, then those that they imply, with interactions last."""
        listed = [
            (item, is_shared)
            for group, is_shared in ((covariates, False), (shared, True))
            for item in list_covariates(group)
        ]
        terms: dict[object, Term] = {}
        for item, is_shared in listed:
            term = Term.from_covariate(item, shared=is_shared)
            if terms.setdefault(term.identity, term) is not term:
                raise ArgumentError(
                    f"two terms are named {term.name!r}: a term given twice is collinear with "
                    "itself",
                    'list it once, or rename one with .alias("...") or a basis\'s name=',
                )
        for item, is_shared in listed:
            for term in (
                expand_interaction(item, is_shared) if isinstance(item, Interaction) else ()
            ):
                terms[term.identity] = terms.get(term.identity, term).merge_definition(term)
        # A curve for each group needs an intercept for each group.
        for term in list(terms.values()):
            if term.basis and (by := term.basis.by):
                group = terms.get(by) or Term.from_covariate(by, shared=term.shared)
                terms[by] = replace(group, term_kind="category")
        return Design(terms=tuple(sorted(terms.values(), key=lambda term: len(term.components))))

    def bind_frame(
        self,
        frame: pl.DataFrame | pl.LazyFrame,
        schema: pl.Schema,
        table: str = "the frame",
        *,
        new: bool = False,
    ) -> tuple[Design, dict[str, pl.Expr]]:
        """Return the design with each `term_kind` resolved, and an expression for each of `keys`.

        With `new`, the design is a fitted one, and the frame's dtypes must match it.
        """
        terms, inputs = [], {}
        for key, term in zip(self.keys, self.terms, strict=True):
            if term.basis is not None:
                basis, inputs[key] = term.basis.bind_frame(frame, schema, table)
                terms.append(replace(term, basis=basis))
                continue
            values = term.variable.build_expression(schema, table, new=new)
            dtype = term.variable.get_dtype(schema, values)
            if term.term_kind == "category" or (not new and term.is_category(dtype)):
                inputs[key] = values
                terms.append(replace(term, term_kind="category"))
            else:
                inputs[key] = term.variable.build_numeric_expression(schema, table, new=new)
                terms.append(term)
        return Design(terms=tuple(terms)), inputs

    def fit_encoding(
        self, frame: pl.DataFrame | pl.LazyFrame, validation_role: CategoryRole | None = "covariate"
    ) -> Design:
        """Return the design with levels and knots fitted to a frame with the columns `keys`."""
        terms = self.fit_levels(lambda _: frame, validation_role).terms
        pairs = zip(self.keys, terms, strict=True)
        design = Design(terms=tuple(term.fit_encoding(frame, key) for key, term in pairs))
        _limits.COEFFICIENTS.check_count(
            len(design.column_names), "use fewer terms, levels or knots"
        )
        return design

    def fit_levels(
        self,
        get_frame: Callable[[str], pl.DataFrame | pl.LazyFrame],
        validation_role: CategoryRole | None = "covariate",
    ) -> Design:
        """Return the design with levels fitted, each to the column `key` of `get_frame(key)`."""
        terms = list(self.terms)
        for index, (key, term) in enumerate(zip(self.keys, self.terms, strict=True)):
            if term.term_kind == "category" and not term.levels:
                terms[index] = term.fit_levels(get_frame(key), key, validation_role)
        for index, term in enumerate(self.terms):
            if term.basis and term.basis.by:
                terms[index] = replace(
                    term, levels=terms[self.get_term_index(term.basis.by)].levels
                )
        return Design(terms=tuple(terms))

    def extract_values(self, frame: pl.DataFrame, unused: Array | None = None) -> list[Array]:
        """Return each term's numbers, positions or level codes as Float64, with NaN for null.

        Rows in the mask `unused` took no part in fitting the levels, and get the first level.
        """
        arrays = []
        for key, term in zip(self.keys, self.terms, strict=True):
            series = frame.get_column(key)
            if term.term_kind == "category":
                if unused is not None and term.levels:
                    series = series.cast(pl.String).set(pl.Series(unused), term.levels[0])
                series = encode_levels(series, term.levels, term.name).cast(pl.Float64)
            arrays.append(series.to_numpy())
        return arrays

    def build_matrix(self, values: Sequence[Array], row_count: int) -> Array:
        """Return the design matrix, columns by rows, for the arrays of `extract_values`."""
        matrix = np.empty((len(self.column_names), row_count))
        columns: Iterable[Array]
        for term, array, column_slice in zip(self.terms, values, self.column_slices, strict=True):
            if term.components:
                slices = (self.column_slices[self.get_term_index(name)] for name in term.components)
                factors = product(*(matrix[component] for component in slices))
                columns = (reduce(np.multiply, rows) for rows in factors)
            else:
                by = term.basis.by if term.basis else None
                columns = term.build_columns(array, values[self.get_term_index(by)] if by else None)
            for row, column in zip(matrix[column_slice], columns, strict=True):
                row[:] = column
        return matrix

    def list_interactions(self, name: str) -> list[Term]:
        """Return the interactions that have the term `name` as a component."""
        return [term for term in self.terms if name in term.components]

    def _name_products(self, term: Term) -> Term:
        components = [self.terms[self.get_term_index(name)] for name in term.components]
        if not components or any(
            isinstance(component.basis, Spline) and component.basis.needs_data
            for component in components
        ):
            return term
        names = [component.column_names for component in components]
        _limits.COEFFICIENTS.check_count(math.prod(map(len, names)), f"merge levels in {term.name}")
        return replace(term, product_names=tuple(map(":".join, product(*names))))

    def get_term_index(self, name: str) -> int:
        return [term.name for term in self.terms].index(name)

    @cached_property
    def keys(self) -> list[str]:
        return [f"x{index}" for index in range(len(self.terms))]

    @cached_property
    def column_names(self) -> list[str]:
        return [name for term in self.terms for name in term.column_names]

    @cached_property
    def column_slices(self) -> list[slice]:
        """The indices of each term's columns."""
        ends = np.cumsum([0, *(len(term.column_names) for term in self.terms)]).tolist()
        return list(map(slice, ends[:-1], ends[1:], strict=True))

    @cached_property
    def column_terms(self) -> list[Term]:
        return [term for term in self.terms for _ in term.column_names]


def encode_levels(values: pl.Series, levels: Sequence[object], name: str) -> pl.Series:
    """Return the index of each value in `levels`. Raise if a value is not among them."""
    text = [str(level).lower() if isinstance(level, bool) else str(level) for level in levels]
    codes = values.cast(pl.String).cast(pl.Enum(text), strict=False).to_physical()
    if codes.null_count() > values.null_count():
        unseen = values.filter(codes.is_null() & values.is_not_null()).to_frame(name)
        fitted_levels = ", ".join(map(repr, levels[:10]))
        raise build_row_error(
            f"{name!r} has a level unseen in the fit",
            unseen,
            f"the fitted levels are {fitted_levels}",
        )
    return codes
