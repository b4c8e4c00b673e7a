"""One term of a model, and its columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, Literal

import numpy as np
import polars as pl

from polars_cyclic import _limits
from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.covariates import Covariate, Factor, Interaction
from polars_cyclic._design.levels import CategoryRole, collect_levels
from polars_cyclic._design.steps import Steps
from polars_cyclic._design.variable import Variable, is_text_dtype
from polars_cyclic._errors import ArgumentError, DataError, FitError
from polars_cyclic._frames import get_schema


@dataclass(frozen=True, eq=False, kw_only=True)
class Term:
    """One covariate of a model: a number, a category, a basis or an interaction."""

    variable: Variable
    shared: bool
    """Whether all event types have the same coefficients."""
    term_kind: Literal["number", "category", "basis", "interaction"] = "number"
    levels: tuple[str, ...] = ()
    """The levels of a category, or of a basis's `by`."""
    basis: Basis | None = None
    is_time_covariate: bool = False
    """Whether the term is read from the table of time covariates."""
    reference: int = 0
    """The index of a category's reference level, which has no column."""
    is_factor: bool = False
    """Whether the term was given as a `Factor`."""
    factor_reference: Any = None
    """The `reference` of a `Factor`, which `fit_levels` puts first."""
    components: tuple[str, ...] = ()
    """The names of the terms that an interaction multiplies."""
    product_names: tuple[str, ...] = ()
    """The column names of an interaction, which its `Design` sets."""

    @staticmethod
    def from_covariate(covariate: Covariate, *, shared: bool) -> Term:
        match covariate:
            case Basis(column=column):
                variable = Variable.from_source(column)
                return Term(variable=variable, shared=shared, term_kind="basis", basis=covariate)
            case Factor(column=column, reference=reference):
                return Term(
                    variable=Variable.from_source(column),
                    shared=shared,
                    term_kind="category",
                    is_factor=True,
                    factor_reference=reference,
                )
            case Interaction(name=name, term_names=names):
                variable = Variable(name=name, input_columns=())
                return Term(
                    variable=variable, shared=shared, term_kind="interaction", components=names
                )
        return Term(variable=Variable.from_source(covariate), shared=shared)

    @property
    def identity(self) -> object:
        """Equal for two terms with the same columns: a:b is b:a."""
        return frozenset(self.components) or self.name

    def merge_definition(self, other: Term) -> Term:
        """Combine this term with its occurrence `other` in an interaction."""
        if self.components or (
            other.basis is None and other.variable.text is None and not other.is_factor
        ):
            return self  # a bare name refers to the listed term
        if (self.variable.digest, self.basis) == (other.variable.digest, other.basis):
            if not self.is_factor:
                return replace(other, shared=self.shared)
            if other.factor_reference in (None, self.factor_reference):
                return self
        raise ArgumentError(
            f"the term {self.name!r} is defined differently in an interaction",
            "use the same definition in both, or give the interaction the term's name",
        )

    def is_category(self, dtype: pl.DataType) -> bool:
        """Return whether the term is a category when its values have this dtype."""
        return self.term_kind == "category" or is_text_dtype(dtype) or dtype == pl.Boolean

    @property
    def name(self) -> str:
        return self.basis.name if self.basis else self.variable.name

    @cached_property
    def column_names(self) -> list[str]:
        if self.components:
            return list(self.product_names)
        if self.basis is None:
            indicators = [f"{self.name}[{self.levels[code]}]" for code in self._column_codes]
            return indicators if self.term_kind == "category" else [self.name]
        names = [f"{self.name}_{label}" for label in self.basis.labels]
        grouped = [f"{name}:{self.basis.by}[{level}]" for level in self.levels for name in names]
        return grouped if self.basis.by else names

    @property
    def _column_codes(self) -> list[int]:
        return [code for code in range(len(self.levels)) if code != self.reference]

    @property
    def column_index_by_level(self) -> Array:
        """For each level of a category, its column counted from 1, or 0 for the reference."""
        return np.argsort([self.reference, *self._column_codes])

    @property
    def reference_name(self) -> str:
        """The name that the column of the reference level would have."""
        names = (
            name for name in self.move_reference(1).column_names if name not in self.column_names
        )
        return next(names, f"{self.name}_reference")

    def move_reference(self, column_number: int) -> Term:
        """Return this category or `Steps` with the level of a column (from 1) as its reference."""
        if self.basis is None:
            return replace(self, reference=self._column_codes[column_number - 1])
        if not isinstance(self.basis, Steps):
            return self
        return replace(self, basis=self.basis.move_reference(column_number))

    def build_penalty(self) -> Array | None:
        """Return R such that |R c|² is the penalty of one curve's coefficients c, or None."""
        return self.basis.build_penalty_root() if self.basis else None

    def depends_on_time(self, time_column: str | None) -> bool:
        """Return whether the term changes within a spell of a history with this time column."""
        is_time_basis = self.basis is not None and self.basis.column == time_column
        return is_time_basis or self.is_time_covariate

    def fit_levels(
        self, frame: pl.DataFrame | pl.LazyFrame, key: str, validation_role: CategoryRole | None
    ) -> Term:
        """Return this category with the levels of the column `key`."""
        if self.is_factor and get_schema(frame)[key] == pl.String:
            # As a Categorical, text that spells numbers is accepted.
            frame = frame.select(pl.col(key).cast(pl.Categorical))
        levels = collect_levels(frame, key, self.name, _limits.LEVELS, validation_role)
        if len(levels) == 1:
            raise FitError(f"collinear terms: {self.name} is constant", "drop it")
        labels = levels.cast(pl.String).to_list()
        if self.factor_reference is not None and labels:
            labels.insert(0, labels.pop(self._find_reference(levels.to_list(), labels)))
        return replace(self, levels=tuple(labels))

    def _find_reference(self, values: list[Any], labels: list[str]) -> int:
        for index, (value, label) in enumerate(zip(values, labels, strict=True)):
            if value == self.factor_reference or label == str(self.factor_reference):
                return index
        raise DataError(
            f"reference={self.factor_reference!r} is not a level of {self.name!r}",
            f"its levels are {', '.join(map(repr, values[:10]))}",
        )

    def fit_encoding(self, frame: pl.DataFrame | pl.LazyFrame, key: str) -> Term:
        """Return this term with its basis fitted to the positions in the column `key`."""
        if self.basis is None:
            return self
        return replace(self, basis=self.basis.fit_positions(frame, pl.col(key)))

    def build_columns(self, values: Array, group_codes: Array | None = None) -> Sequence[Array]:
        """Return the columns for numbers, level codes or positions, and the codes of `by`."""
        if self.term_kind == "category":
            return [values == code for code in self._column_codes]
        if self.basis is None:
            return [values]
        columns = self.basis.build_columns(values)
        if group_codes is None:
            return columns
        masks = (group_codes == code for code in range(len(self.levels)))
        return [column * mask for mask in masks for column in columns]


def expand_interaction(interaction: Interaction, shared: bool) -> Iterator[Term]:
    """Yield the main effects and the lower-order interactions that `interaction` implies."""
    for covariate in interaction.terms:
        yield Term.from_covariate(covariate, shared=shared)
    for order in range(2, len(interaction.terms)):
        for covariates in combinations(interaction.terms, order):
            yield Term.from_covariate(Interaction(*covariates), shared=shared)
