"""The parameter of each event type's design columns, and which parameters the events determine."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from polars_cyclic._arrays import Array
from polars_cyclic._design.design import Design, Term

type Level = tuple[int, int, int]
"""(first, end, total): the rows whose design columns first:end sum to `total`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ParameterLayout:
    """The parameters: each event type's own, in order of type, and then the shared ones.

    A level without events has a rate of 0, which no finite coefficient gives. Its rows are
    excluded from the fit, and its coefficient is fixed at 0 and reported as null.
    """

    index: Array
    """The parameter of each column, with shape (event types, design columns)."""
    event_type_indices: tuple[int | None, ...]
    columns: tuple[int, ...]
    """The design column of each parameter."""
    free_mask: Array
    estimable: Array
    zero_event_levels: tuple[tuple[Level, ...], ...]
    """By event type."""
    substitute_references: tuple[int, ...] = ()
    """The parameters of levels that replace a reference level without events. They are fixed at
    0, and are reported as null under the name of the replaced level."""

    @staticmethod
    def from_event_counts(
        design: Design, events: Array, level_events: Array, binary_mask: Array
    ) -> ParameterLayout:
        """Build the layout from the event counts by type, and their sums of each design column."""
        type_count, terms = len(events), design.column_terms
        own = [column for column, term in enumerate(terms) if not term.shared]
        shared = [column for column, term in enumerate(terms) if term.shared]
        index = np.empty((type_count, len(terms)), np.intp)
        index[:, own] = np.arange(type_count * len(own)).reshape(type_count, len(own))
        index[:, shared] = type_count * len(own) + np.arange(len(shared))
        free_mask = np.ones(type_count * len(own) + len(shared), bool)
        free_mask[index[events == 0][:, own]] = False
        zero_event_levels: list[list[Level]] = [[] for _ in range(type_count)]
        substitutes: set[int] = set()
        for term, span in zip(design.terms, design.column_slices, strict=True):
            is_empty = _mark_empty_levels(term, events, level_events[:, span], binary_mask[span])
            if is_empty is None:
                continue
            for type_index in np.flatnonzero(is_empty.any(axis=1)):
                parameters, is_column_empty = index[type_index, span], is_empty[type_index, 1:]
                free_mask[parameters[is_column_empty]] = False
                empty_columns = (span.start + np.flatnonzero(is_column_empty)).tolist()
                zero_event_levels[type_index] += [(c, c + 1, 1) for c in empty_columns]
                if is_empty[type_index, 0]:
                    zero_event_levels[type_index].append((span.start, span.stop, 0))
                    substitute = int(parameters[is_column_empty.argmin()])
                    free_mask[substitute] = False
                    if term.term_kind != "number":
                        substitutes.add(substitute)
                for other, columns in zip(design.terms, design.column_slices, strict=True):
                    if other.basis and other.basis.by == term.name and not other.shared:
                        curves = index[type_index, columns].reshape(len(term.levels), -1)
                        free_mask[curves[_order_by_level(term, is_empty[type_index])]] = False
        return ParameterLayout(
            index=index,
            event_type_indices=(
                *(i for i in range(type_count) for _ in own),
                *[None] * len(shared),
            ),
            columns=(*own * type_count, *shared),
            free_mask=free_mask,
            estimable=free_mask,
            zero_event_levels=tuple(map(tuple, zero_event_levels)),
            substitute_references=tuple(sorted(substitutes)),
        )

    def select_types(self, type_indices: Array) -> ParameterLayout:
        """Return a layout with these rows of `index`. Rows of one event type share parameters."""
        levels = tuple(self.zero_event_levels[index] for index in type_indices)
        return replace(self, index=self.index[type_indices], zero_event_levels=levels)

    def fix_parameters(self, mask: Array) -> ParameterLayout:
        """Return a layout in which the parameters in `mask` are also fixed at 0, and null."""
        return replace(self, free_mask=self.free_mask & ~mask, estimable=self.estimable & ~mask)

    def list_names(self, design: Design) -> tuple[str, ...]:
        """Return the name under which each parameter is reported."""
        names = [design.column_names[column] for column in self.columns]
        for parameter in self.substitute_references:
            names[parameter] = design.column_terms[self.columns[parameter]].reference_name
        return tuple(names)

    def format_labels(self, design: Design, types: tuple[Any, ...] | None) -> list[str]:
        """Return each parameter's name and event type, for error messages."""
        return [
            name if type_index is None or types is None else f"{name} (type {types[type_index]!r})"
            for type_index, name in zip(
                self.event_type_indices, self.list_names(design), strict=True
            )
        ]

    def build_reference_row(self, event_type_index: int) -> Array:
        """Return the design columns, with shape (columns, 1), of 0 and the reference levels."""
        return np.isin(self.index[event_type_index], self.substitute_references)[:, None] * 1.0

    def mark_zero_event_rows(self, event_type_index: int, z: Array) -> Array:
        """Return which rows of the unscaled columns `z` are in a level without events."""
        return mark_level_rows(self.zero_event_levels[event_type_index], z)

    def build_unscaling_matrix(self, transform: Array) -> Array:
        """Return the matrix that maps the free scaled coefficients to all reported ones."""
        types = np.array([-1 if index is None else index for index in self.event_type_indices])
        columns = np.array(self.columns, np.intp)
        matrix = transform.T[columns][:, columns] * (types[:, None] == types)
        return np.asarray(matrix[:, self.free_mask])

    @cached_property
    def selections(self) -> list[tuple[Array, Array]]:
        """For each event type, its free design columns and their indices among free parameters."""
        free_indices = self.free_mask.cumsum() - 1
        return [
            (np.flatnonzero(self.free_mask[row]), free_indices[row[self.free_mask[row]]])
            for row in self.index
        ]


def mark_level_rows(levels: tuple[Level, ...], z: Array) -> Array:
    """Return which rows of `z`, with shape (columns, rows), are in any of `levels`."""
    mask = np.zeros(z.shape[1], bool)
    for first, end, total in levels:
        mask |= z[first:end].sum(axis=0) == total
    return mask


def _mark_empty_levels(
    term: Term, events: Array, column_events: Array, is_binary: Array
) -> Array | None:
    """Return which levels have no events, as (event types, 1 + columns); None without levels."""
    is_indicator = term.basis is None or term.basis.is_indicator
    if term.term_kind != "category" and not (is_indicator and is_binary.all()):
        return None
    counts = np.column_stack([events - column_events.sum(axis=1), column_events])
    # A 0/1 number that no event type can estimate has an infinite coefficient, which is an error.
    if term.term_kind == "number" and not counts.sum(axis=0).all():
        return None
    is_empty = ((counts.sum(axis=0) if term.shared else counts) == 0) & (events[:, None] > 0)
    if term.basis is not None and term.basis.by:
        is_empty[:, 0] = False  # Each group has its own reference, which no `Level` can select.
    return np.asarray(is_empty)


def _order_by_level(term: Term, values: Array) -> Array:
    """Reorder `values` from a category's reference and columns to its levels."""
    return np.asarray(values[term.column_index_by_level])
