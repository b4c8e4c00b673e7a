"""Linear combinations of coefficients, given by their names."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.design import Design
from polars_cyclic._errors import ArgumentError
from polars_cyclic._inference.estimates import CoefficientEstimates


def build_contrast_rows(
    weights: Mapping[str, float],
    design: Design,
    estimates: CoefficientEstimates,
    event_types: Sequence[Any] | None,
) -> tuple[list[int | None], Array]:
    """Return the event type of each contrast, and its row of weights over all coefficients.

    If a name belongs to a coefficient of each event type, each type has its own contrast.
    Otherwise there is one, whose type is None.
    """
    _validate_weights(weights)
    indices: dict[tuple[int | None, str], int] = {}
    for index, key in enumerate(zip(estimates.event_type_indices, estimates.names, strict=True)):
        indices[key] = index
        if event_types is not None and key[0] is not None:
            indices[None, f"{event_types[key[0]]}:{key[1]}"] = index
    names = {name for _, name in indices}
    categories = (term for term in design.terms if term.term_kind == "category")
    names |= {f"{term.name}[{level}]" for term in categories for level in term.levels}
    for name in weights:
        if name not in names:
            choices = ", ".join(map(repr, list(dict.fromkeys(estimates.names))[:20]))
            raise ArgumentError(f"the fit has no coefficient {name!r}", f"it has {choices}")

    typed = [index for index, name in indices if index is not None and name in weights]
    type_indices: list[int | None] = [*sorted(set(typed))] or [None]
    rows = np.zeros((len(type_indices), len(estimates.values)))
    for row, type_index in zip(rows, type_indices, strict=True):
        for name, weight in weights.items():
            # A reference level has no coefficient, and contributes 0.
            column = indices.get((type_index, name), indices.get((None, name)))
            if column is not None:
                row[column] += weight
    return type_indices, rows


def build_group_difference_rows(
    term_name: str, group_count: int, estimates: CoefficientEstimates
) -> Array:
    """Return contrasts that are zero if a basis has the same coefficients in all its groups."""
    identity, rows = np.eye(len(estimates.values)), []
    for indices in group_term_coefficients(term_name, estimates).values():
        for column_indices in np.reshape(indices, (group_count, -1)).T:
            estimable = column_indices[estimates.estimable[column_indices]]
            rows += (
                list(identity[estimable[1:]] - identity[estimable[:1]]) if len(estimable) else []
            )
    return np.reshape(rows, (-1, len(identity)))


def group_term_coefficients(
    term_name: str, estimates: CoefficientEstimates
) -> dict[int | None, list[int]]:
    """Return the indices of a term's coefficients, by event type."""
    indices_by_type: dict[int | None, list[int]] = {}
    for index, name in enumerate(estimates.terms):
        if name == term_name:
            indices_by_type.setdefault(estimates.event_type_indices[index], []).append(index)
    return indices_by_type


def _validate_weights(weights: Mapping[str, float]) -> None:
    if not isinstance(weights, Mapping) or not weights:
        raise ArgumentError(
            f"`weights` must map coefficient names to numbers, not {weights!r}",
            'for example {"site[b]": 1, "site[c]": -1}',
        )
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not math.isfinite(weight):
            raise ArgumentError(f"the weight of {name!r} must be a finite number, not {weight!r}")
