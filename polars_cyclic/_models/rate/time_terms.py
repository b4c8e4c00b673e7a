"""The terms of time of a rate model, as one step function of time for each key.

A key is a key of the time covariates and a level of each `by` of the bases on the time column.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from polars_cyclic import _limits
from polars_cyclic._arrays import (
    Array,
    argsort_by_group,
    mark_run_starts,
    search_sorted,
    sort_unique,
)
from polars_cyclic._data.event_positions import compute_positions
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_covariate_table import select_row_terms, select_time_covariate_terms
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design, Term
from polars_cyclic._models.rate.spell_parts import TimeCells
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.folding import repeat_phases

# Except on dates, a smooth basis takes its value at the centre of each of these steps: per cycle
# and per 8 columns, or without a cycle between its outer knots. 168 steps are whole hours of a
# week, and reduce the amplitude of the fourth harmonic by less than 0.1%.
STEPS_PER_CYCLE = 168
TREND_STEPS = 512

_SIZE_HINT = "use fewer keys or terms of time, longer cycles in them, or a shorter span"


@dataclass(frozen=True, eq=False, kw_only=True)
class RateTimeTerms:
    design: Design
    """All terms of the model, with their levels and knots."""
    time_column: str
    axis: TimeAxis
    covariates: TimeCovariates | None

    @staticmethod
    def from_dataset(design: Design, dataset: Dataset) -> RateTimeTerms | None:
        """Return the terms of time of a fitted design on the dataset's table, if it has any."""
        read_plan = dataset.read_plan
        time_column, covariates = (
            read_plan.event_schema.time,
            read_plan.model_columns.time_covariates,
        )
        if not any(term.depends_on_time(time_column) for term in design.terms):
            return None
        return RateTimeTerms(
            design=design, time_column=time_column, axis=read_plan.axis, covariates=covariates
        )

    @cached_property
    def encoded_covariates(self) -> TimeCovariates | None:
        """The table with the fitted levels and knots."""
        design = select_time_covariate_terms(self.design)
        if self.covariates is None or self.covariates.design.terms == design.terms:
            return self.covariates
        return self.covariates.encode_terms(design)

    @cached_property
    def time_design(self) -> Design:
        return Design(
            terms=tuple(t for t in self.design.terms if t.depends_on_time(self.time_column))
        )

    def compute_keys(self, time_key: Array | None, z: Array) -> Array:
        """Return each row's key, from its key in the time covariates and its row columns."""
        key = np.zeros(z.shape[1], np.intp) if time_key is None else time_key.astype(np.intp)
        for term, columns in self._group_terms:
            column_index = np.arange(1, len(term.levels)) @ z[columns]
            level = term.column_index_by_level.argsort().take(np.rint(column_index).astype(np.intp))
            key = key * len(term.levels) + level
        return key

    def build_cells(self, first: Any, last: Any) -> TimeCells:
        """Return the unscaled columns of time, in cells that cover the ticks (first, last]."""
        steps = {
            term.name: _discretize_basis(term.basis, self.axis, first, last)
            for term in self.time_design.terms
            if term.basis is not None and not term.is_time_covariate
        }
        edges = np.concatenate([[first], *(starts for starts, _ in steps.values())])
        edges = sort_unique(edges[(edges == first) | ((edges > first) & (edges < last))])
        key, start = self._merge_edges(edges, first, last)
        shape = [1 if self.covariates is None else len(self.covariates.keys)]
        shape += [len(term.levels) for term, _ in self._group_terms]
        table_key, *levels = np.unravel_index(key, shape)
        level_by_name = {t.name: v for (t, _), v in zip(self._group_terms, levels, strict=True)}
        z = np.empty((len(self.time_design.column_names), len(key)))
        for term, columns in zip(
            self.time_design.terms, self.time_design.column_slices, strict=True
        ):
            if term.basis is not None and not term.is_time_covariate:
                starts, positions = steps[term.name]
                positions = positions.take(search_sorted(starts[1:], start, "right"))
                z[columns] = term.build_columns(positions, level_by_name.get(term.basis.by or ""))
        if (covariates := self.encoded_covariates) is not None:
            rows = _find_usable_rows(covariates)[covariates.locate_rows(table_key, start, "right")]
            z[[t.is_time_covariate for t in self.time_design.column_terms]] = covariates.z[:, rows]
        key_offsets = np.append(np.flatnonzero(mark_run_starts(key)), len(key))
        return TimeCells(key_offsets=key_offsets, start=start, z=z, weight=np.ones(len(key)))

    @cached_property
    def _group_terms(self) -> list[tuple[Term, slice]]:
        """The categories that bases on the time column are grouped by, and their row columns."""
        rows = select_row_terms(self.design, self.time_column)
        names = {term.basis.by for term in self.time_design.terms if term.basis}
        return [
            pair
            for pair in zip(rows.terms, rows.column_slices, strict=True)
            if pair[0].name in names
        ]

    def _merge_edges(self, edges: Array, first: Any, last: Any) -> tuple[Array, Array]:
        """Return the sorted key and start of each cell: `edges`, and the rows of the table."""
        group_count = math.prod(len(term.levels) for term, _ in self._group_terms)
        key_count, row_key, row_start = group_count, np.zeros(0, np.intp), edges[:0]
        if (covariates := self.covariates) is not None:
            key_count *= len(covariates.keys)
            is_inside = (covariates.start > first) & (covariates.start < last)
            row_key, row_start = covariates.row_key[is_inside], covariates.start[is_inside]
        _check_size(
            key_count * len(edges) + group_count * len(row_key), len(self.time_design.column_names)
        )
        row_key = (row_key * group_count + np.arange(group_count)[:, None]).ravel()
        key = np.append(np.arange(key_count).repeat(len(edges)), row_key)
        start = np.append(np.tile(edges, key_count), np.tile(row_start, group_count))
        if (order := argsort_by_group(key, start)) is not None:
            key, start = key.take(order), start.take(order)
        is_distinct = mark_run_starts(key, start)
        return key[is_distinct], start[is_distinct]


def _check_size(cell_count: float, column_count: int) -> None:
    _limits.TIME_TERM_VALUES.check_count(cell_count * (column_count + 4), _SIZE_HINT)


def _find_usable_rows(covariates: TimeCovariates) -> Array:
    """Return for each row of the table the nearest earlier one that has values, or itself."""
    is_usable = covariates.row_issue.is_null().to_numpy()
    rows = np.where(is_usable, np.arange(len(is_usable)), is_usable.argmax())
    return np.asarray(np.maximum.accumulate(rows))


def _discretize_basis(basis: Basis, axis: TimeAxis, first: Any, last: Any) -> tuple[Array, Array]:
    """Return the starts of steps that cover (first, last], and the position of each step.

    The steps do not depend on `first` and `last`, so fits and predictions use the same function.
    """
    last = last if last > first else first + 1
    if (jumps := basis.list_jump_ticks(first, last)) is not None:
        edges = np.append(jumps, [first, last])
    elif axis.time_kind == "date":
        _check_size(last - first, len(basis.labels))
        edges = np.arange(first, last + 1)
    elif basis.cycle is None:
        knots = basis.breakpoints * axis.ticks_per_day
        width = np.ptp(knots) / TREND_STEPS
        _check_size((last - first) / width, len(basis.labels))
        low, high = ((tick - knots[0]) / width for tick in (first, last))
        edges = knots[0] + width * np.arange(math.floor(low) - 1, math.ceil(high) + 2)
    else:
        step_count = STEPS_PER_CYCLE * math.ceil(len(basis.labels) / 8)
        phases = basis.breakpoints if basis.is_indicator else np.linspace(0, 1, step_count + 1)
        _check_size((last - first) / basis.resolved_cycle.length * len(phases), len(basis.labels))
        edges = repeat_phases(basis.resolved_cycle, phases, first, last)
    if axis.time_kind == "number":
        # An event at 0.3 must be on the edge 3 * 0.1, and not a rounding error away from it.
        digits = 13 - math.floor(math.log10(max(abs(first), abs(last))))
        edges = sort_unique(np.round(edges.astype(float), digits))
        centres = edges[:-1] + np.diff(edges) / 2
    else:
        edges = sort_unique(edges.astype(np.int64))
        centres = edges[:-1] + np.diff(edges) // 2
    is_needed = (edges[1:] >= first) & (edges[:-1] <= last)
    return edges[:-1][is_needed], compute_positions((basis,), axis, centres[is_needed])[0]
