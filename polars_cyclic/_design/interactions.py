"""Interactions whose form depends on the data: curves by group, and terms of time."""

from collections import Counter
from dataclasses import replace

import polars as pl

from polars_cyclic._design.design import Design
from polars_cyclic._design.term import Term
from polars_cyclic._errors import ArgumentError


def convert_to_group_curves(design: Design, schema: pl.Schema) -> Design:
    """Replace each interaction of a basis and a category by a curve for each level.

    The model is the same, and `curve`, `peaks` and `test_groups` then apply. A basis that has
    `by` or another interaction is left as it is. Interactions are last, so no other term moves.
    """
    terms = {term.name: term for term in design.terms}
    use_counts = Counter(name for term in design.terms for name in term.components)
    for interaction in design.terms:
        if len(interaction.components) != 2:
            continue
        components = (terms[name] for name in interaction.components)
        curve, group = sorted(components, key=lambda term: term.basis is None)
        if (
            curve.basis is not None
            and curve.basis.by is None
            and use_counts[curve.name] == 1
            and curve.shared == interaction.shared
            and _is_category(group, schema)
        ):
            terms[curve.name] = replace(curve, basis=curve.basis.replace(by=group.name))
            terms[group.name] = replace(group, term_kind="category")
            del terms[interaction.name]
    return replace(design, terms=tuple(terms.values()))


def mark_time_interactions(design: Design, time_column: str) -> Design:
    """Mark the interactions of time covariates as such, and reject other products with time."""
    terms = {term.name: term for term in design.terms}
    for term in design.terms:
        components = [terms[name] for name in term.components]
        if not any(component.depends_on_time(time_column) for component in components):
            continue
        if not all(component.is_time_covariate for component in components):
            raise ArgumentError(
                f"the interaction {term.name} involves a term of time. In an event model, time "
                "covariates can interact with each other, and a basis of time with one category",
                "bin a number into a category, or add the product to the time covariates",
            )
        terms[term.name] = replace(term, is_time_covariate=True)
    return replace(design, terms=tuple(terms.values()))


def _is_category(term: Term, schema: pl.Schema) -> bool:
    if term.basis is not None or any(name not in schema for name in term.variable.input_columns):
        return False
    return term.is_category(term.variable.get_dtype(schema, term.variable.build_expression(schema)))
