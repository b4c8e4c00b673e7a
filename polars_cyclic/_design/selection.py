"""Selection of knot counts by AIC, for any model with a likelihood."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design, Term
from polars_cyclic._design.splines import PeriodicRCS, Spline
from polars_cyclic._errors import DataError, FitError

FIXED_KNOTS = 5
"""The knot count for tests after selection by AIC, since the selected count over-rejects."""
_MAX_KNOTS = 10


@dataclass(frozen=True, kw_only=True)
class KnotCandidate:
    term: str
    knots: int
    parameters: int
    """The number of columns of the term."""
    aic: float | None
    """None if the fit failed."""
    chosen: bool = False


class KnotSelection(NamedTuple):
    design: Design
    candidates: tuple[KnotCandidate, ...]


def find_aic_terms(design: Design) -> list[int]:
    """Return the indices of the terms with `knots="aic"`."""
    bases = (term.basis for term in design.terms)
    return [
        i for i, basis in enumerate(bases) if isinstance(basis, Spline) and basis.knots == "aic"
    ]


def replace_basis(design: Design, term_index: int, basis: Basis | None) -> Design:
    terms = list(design.terms)
    terms[term_index] = replace(terms[term_index], basis=basis)
    return replace(design, terms=tuple(terms))


def set_knot_count(
    design: Design, term_index: int, count: int, positions: tuple[Array, Array] | None = None
) -> Design:
    """Return the design with `count` knots in one term, placed if `positions` are given."""
    basis = design.terms[term_index].basis
    assert isinstance(basis, Spline)
    basis = basis.replace(knots=count, knot_positions=())
    basis = basis.fit_position_counts(*positions) if positions else basis
    return replace_basis(design, term_index, basis)


def set_fixed_knot_counts(design: Design) -> Design:
    """Return the design with `FIXED_KNOTS` unplaced knots for every `"aic"`."""
    for term_index in find_aic_terms(design):
        design = set_knot_count(design, term_index, FIXED_KNOTS)
    return design


def list_knot_counts(term: Term) -> range:
    """Return Lusa and Ahlin's candidate counts, which give at least two columns."""
    return range(5 if isinstance(term.basis, PeriodicRCS) else 3, _MAX_KNOTS + 1)


def select_knots(
    design: Design, positions: Mapping[int, tuple[Array, Array]], aic: Callable[[Design], float]
) -> KnotSelection:
    """Select the knot count of each term in `positions`, one term at a time.

    `design` is fitted, with any knots in those terms. `aic` may raise a `FitError`.
    """
    candidates: list[KnotCandidate] = []
    for term_index, counts in positions.items():
        term, term_candidates, designs, failure = design.terms[term_index], [], {}, None
        for count in list_knot_counts(term):
            try:
                designs[count] = set_knot_count(design, term_index, count, counts)
                value = float(aic(designs[count]))
            except (FitError, DataError) as error:
                failure, value = failure or error, None
            if count in designs:
                size = len(designs[count].terms[term_index].column_names)
                term_candidates.append(
                    KnotCandidate(term=term.name, knots=count, parameters=size, aic=value)
                )
        fitted = [(row.aic, row.knots) for row in term_candidates if row.aic is not None]
        if failure and not fitted:
            raise failure
        min_aic = min(fitted)[0]
        best = next(count for value, count in fitted if value <= min_aic + 1e-6)
        candidates += [replace(row, chosen=row.knots == best) for row in term_candidates]
        design = designs[best]
    return KnotSelection(design, tuple(candidates))


def build_candidate_frame(candidates: tuple[KnotCandidate, ...]) -> pl.DataFrame:
    schema = {"term": pl.String, "knots": pl.Int64, "parameters": pl.Int64, "aic": pl.Float64}
    rows = [(row.term, row.knots, row.parameters, row.aic, row.chosen) for row in candidates]
    return pl.DataFrame(rows, {**schema, "chosen": pl.Boolean}, orient="row")
