"""The public specifications of categories and interactions."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import date

import polars as pl

from polars_cyclic._design.basis import Basis
from polars_cyclic._design.variable import Variable
from polars_cyclic._errors import ArgumentError

MAX_INTERACTION_ORDER = 4

type MainEffect = str | pl.Expr | Basis | Factor
type Covariate = MainEffect | Interaction
type Covariates = Covariate | Iterable[Covariate]


@dataclass(frozen=True, eq=False)
class Factor:
    """A column of any dtype as a category, with a chosen reference level.

    Parameters
    ----------
    column : str or Expr
        The values. Each distinct one is a level, in an Enum's order or else sorted.
    reference : str, float, bool or date, optional
        The level that the others are compared with. Defaults to the first.

    Raises
    ------
    ArgumentError
        If `column` is not a column name or an expression with one output.

    Examples
    --------
    >>> import polars_cyclic as cy
    >>> frame = pl.DataFrame({"dose": [10, 20, 70], "count": [2, 4, 12]})
    >>> fit = frame.cyclic.fit_glm("count", cy.Factor("dose", reference=20), family="poisson")
    >>> fit.coefficients().select("term", pl.col("ratio").round(2)).rows()[1:]
    [('dose[10]', 0.5), ('dose[70]', 3.0)]
    """

    column: str | pl.Expr
    reference: str | float | bool | date | None = None
    name: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", Variable.from_source(self.column).name)


@dataclass(frozen=True, eq=False, init=False)
class Interaction:
    """The products of the columns of two or more terms, as `a * b` in R.

    A fit adds each of the terms, and each lower-order interaction, that is not listed already.
    The interaction of one basis with one category is fitted as a curve for each level, as `by=`
    of the basis is.

    Parameters
    ----------
    *terms : str, Expr, Factor or basis
        Two to four different categories, numbers or bases.

    Raises
    ------
    ArgumentError
        If there are fewer than two terms or more than four, or a term is repeated or is itself
        an interaction.

    Examples
    --------
    >>> import polars_cyclic as cy
    >>> frame = pl.DataFrame({"site": [*"aabb"], "load": [0, 1, 0, 1], "count": [2, 4, 3, 18]})
    >>> fit = frame.cyclic.fit_glm("count", cy.Interaction("site", "load"), family="poisson")
    >>> fit.coefficients().select("term", pl.col("ratio").round(2)).rows()[1:]
    [('site[b]', 1.5), ('load', 2.0), ('site[b]:load', 3.0)]
    """

    terms: tuple[MainEffect, ...]
    term_names: tuple[str, ...]

    def __init__(self, *terms: MainEffect) -> None:
        if any(isinstance(term, Interaction) for term in terms):
            raise ArgumentError("interactions cannot be nested", "list all terms in one")
        names = tuple(map(get_covariate_name, terms))
        if len(set(names)) < len(names) or not 2 <= len(names) <= MAX_INTERACTION_ORDER:
            raise ArgumentError(
                f"Interaction takes 2 to {MAX_INTERACTION_ORDER} different terms, not {list(names)}"
            )
        object.__setattr__(self, "terms", terms)
        object.__setattr__(self, "term_names", names)

    @property
    def name(self) -> str:
        """The names of the terms, joined by colons."""
        return ":".join(self.term_names)


def get_covariate_name(covariate: Covariate) -> str:
    if isinstance(covariate, Basis | Factor | Interaction):
        return covariate.name
    return Variable.from_source(covariate).name


def list_covariates(covariates: Covariates) -> list[Covariate]:
    if isinstance(covariates, str | pl.Expr) or not isinstance(covariates, Iterable):
        return [covariates]
    return list(covariates)
