"""The form of an intensity model, and the layout of its vector of scaled parameters.

The vector holds the free coefficients of `ParameterLayout`, and then the log level and θ of each
event type that has events. One type and curve group use it through their local columns: 1, the row
terms' columns (together the constant columns), u, and the time terms' columns.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from polars_cyclic._arrays import Array, iter_chunks
from polars_cyclic._data.source import Dataset
from polars_cyclic._data.time_covariate_table import (
    is_time_basis,
    select_row_terms,
    select_time_covariate_terms,
)
from polars_cyclic._data.time_design import TimeEncoding
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design, Term
from polars_cyclic._design.scaling import ColumnScaling
from polars_cyclic._design.support import COMPLETE_SUPPORT, LevelState, TermSupport
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.parametric_baseline import AgeIntervals, ParametricBaseline
from polars_cyclic._models.intensity.periodic_rule import PeriodicRule
from polars_cyclic._models.intensity.quadrature import QuadratureRule
from polars_cyclic._models.intensity.time_terms import TimeTerms
from polars_cyclic._models.parameters import ParameterLayout

type IntegrationRule = AgeIntervals | QuadratureRule | PeriodicRule

_CLOSED_FORM_BATCH_ROWS = 32_000
# With quadrature: the intervals times node columns in a batch that fits the processor's cache.
_QUADRATURE_BATCH_CELLS = 16_000
# Each batch evaluates the whole mesh, so a large mesh gets larger batches, up to these sizes.
_MAX_BATCH_ROWS, _MAX_BATCH_CELLS = 20_000, 1_000_000
# The quadrature keeps ten digits while the log season's range within each panel is below this.
_MAX_LOG_RANGE_PER_PANEL = 4.0
# The parameter indices of coefficients that are fixed at 0, and at the log of a rate of 0.
_FIXED_INDEX, _ZERO_RATE_INDEX = -1, -2
_LOG_ZERO = -1e4


@dataclass(frozen=True, eq=False, kw_only=True)
class IntensitySpec:
    design: Design
    time_column: str
    """The history's time column."""
    baseline: ParametricBaseline
    time_terms: TimeTerms
    scaling: ColumnScaling
    """The scaling of the row terms' columns."""
    parameters: ParameterLayout
    has_events: Array
    """One flag per event type."""
    supports: dict[str, tuple[tuple[TermSupport, ...], ...]] = field(default_factory=dict)
    """For the time terms with incomplete support, by name: that of each event type and group."""

    @classmethod
    def from_dataset(
        cls, encoding: TimeEncoding, baseline: ParametricBaseline, dataset: Dataset
    ) -> Self:
        design, summary = encoding.design, dataset.summary
        time_column = dataset.read_plan.event_schema.time
        is_row_column = ~_mark_time_columns(design, time_column)
        event_sums = np.zeros((len(summary.event_counts), len(is_row_column)))
        is_binary = np.zeros(len(is_row_column), bool)
        event_sums[:, is_row_column] = summary.event_column_sums
        is_binary[is_row_column] = summary.is_binary
        bases = _list_time_bases(design, time_column)
        time_terms = TimeTerms.from_bases(dataset.read_plan.axis, bases)
        if (covariates := encoding.encode_covariates()) is not None:
            time_terms = time_terms.append_covariates(covariates, encoding.is_row_observed)
        row_design = select_row_terms(design, time_column)
        # The summary has no event counts for time terms. `find_level_support` handles them.
        event_sums[:, ~is_row_column] = np.nan
        return cls(
            design=design,
            time_column=time_column,
            baseline=baseline,
            time_terms=time_terms,
            scaling=ColumnScaling.from_moments(row_design, summary.moments),
            parameters=ParameterLayout.from_event_counts(
                design, summary.event_counts, event_sums, is_binary
            ),
            has_events=summary.event_counts > 0,
        )

    @cached_property
    def row_design(self) -> Design:
        return select_row_terms(self.design, self.time_column)

    @cached_property
    def active_types(self) -> list[int]:
        """The indices of the event types that have events."""
        return [index for index, has_events in enumerate(self.has_events) if has_events]

    @cached_property
    def free_count(self) -> int:
        return int(self.parameters.free_mask.sum())

    @cached_property
    def parameter_count(self) -> int:
        return self.free_count + len(self.active_types) * (1 + self.baseline.slope_count)

    @cached_property
    def constant_column_count(self) -> int:
        """The number of local columns that are constant within a spell."""
        return 1 + len(self.row_design.column_names)

    @cached_property
    def curve_columns(self) -> list[Array]:
        """For each basis of `time_terms`: its groups by their design columns."""
        return [
            np.arange(span.start, span.stop).reshape(len(term.levels) or 1, -1)
            for term, span in zip(self.design.terms, self.design.column_slices, strict=True)
            if is_time_basis(term, self.time_column)
        ]

    @cached_property
    def covariate_columns(self) -> Array:
        """The design columns of the time covariates."""
        return np.flatnonzero([term.is_time_covariate for term in self.design.column_terms])

    @cached_property
    def coefficient_parameters(self) -> Array:
        """The parameter index of each coefficient; negative if the coefficient is fixed."""
        free_mask = self.parameters.free_mask
        indices = np.where(free_mask, free_mask.cumsum() - 1, _FIXED_INDEX)
        for name in self.supports:
            indices[self.find_zero_rate_coefficients(name)] = _ZERO_RATE_INDEX
        return indices

    @cached_property
    def unscaling(self) -> tuple[Array, Array]:
        """Linear maps from the parameters to the coefficients, and to each type's log level.

        The level is that at unscaled columns of 0 and u = 0.
        """
        column_count, row_columns = len(self._is_time_column), np.flatnonzero(~self._is_time_column)
        transform, centre = np.zeros((column_count, column_count)), np.zeros(column_count)
        transform[np.ix_(row_columns, row_columns)] = self.scaling.transform
        centre[row_columns] = self.scaling.centre
        time_scaling = self.time_terms.scaling
        time_transform, groups = time_scaling.transform, [*self.curve_columns]
        groups.append(self.covariate_columns[None])
        for columns, span in zip(groups, self.time_terms.basis_slices, strict=True):
            transform[columns[:, :, None], columns[:, None]] = time_transform[span, span]
            centre[columns] = time_scaling.centre[span]
        coefficients = np.zeros((len(self.parameters.free_mask), self.parameter_count))
        coefficients[:, : self.free_count] = self.parameters.build_unscaling_matrix(transform)
        levels = -centre @ coefficients[self.parameters.index]
        for event_type_index in self.active_types:
            levels[event_type_index, self.get_level_index(event_type_index)] = 1
        return coefficients, levels

    def get_level_index(self, event_type_index: int) -> int:
        """Return the index of an active type's log level. Its θ has the next index."""
        earlier_types = int(self.has_events[:event_type_index].sum())
        return self.free_count + earlier_types * (1 + self.baseline.slope_count)

    def get_parameter_indices(self, event_type_index: int, groups: Array) -> Array:
        """Return each local column's parameter index, which is negative for a fixed coefficient."""
        level_index = self.get_level_index(event_type_index)
        by_column = self.coefficient_parameters[self.parameters.index[event_type_index]]
        curves = zip(self.curve_columns, groups, strict=True)
        return np.concatenate(
            [
                [level_index],
                by_column[~self._is_time_column],
                level_index + 1 + np.arange(self.baseline.slope_count),
                *(by_column[columns[group]] for columns, group in curves),
                by_column[self.covariate_columns],
            ]
        )

    def get_term_columns(self, term: Term) -> Array:
        """Return the design columns of a time term with levels, as (groups, columns)."""
        span = self.design.column_slices[self.design.get_term_index(term.name)]
        return np.arange(span.start, span.stop).reshape((term.basis and len(term.levels)) or 1, -1)

    def get_support(
        self, name: str, event_type_index: int | None, group: int | None
    ) -> TermSupport:
        """Return the support of one curve. A shared term has the same one for all active types."""
        if name not in self.supports:
            return COMPLETE_SUPPORT
        return self.supports[name][event_type_index or 0][group or 0]

    def find_zero_rate_coefficients(self, name: str) -> Array:
        """Return the coefficients of a term's levels that have exposure but no events."""
        if name not in self.supports:
            return np.zeros(0, np.intp)
        states = np.array([[s.level_states[1:] for s in row] for row in self.supports[name]])
        if not states.size:
            return np.zeros(0, np.intp)
        columns = self.get_term_columns(self.design.terms[self.design.get_term_index(name)])
        return np.unique(self.parameters.index[:, columns][states == LevelState.ONLY_ZEROS])

    def replace_design(self, design: Design) -> Self:
        """Return the spec of a design that differs only in the reference levels of time terms."""
        covariates = self.time_terms.covariates
        if covariates is not None:
            covariates = replace(covariates, design=select_time_covariate_terms(design))
        bases = _list_time_bases(design, self.time_column)
        time_terms = replace(self.time_terms, bases=bases, covariates=covariates)
        return replace(self, design=design, time_terms=time_terms)

    def build_labels(self, types: tuple[Any, ...] | None) -> list[str]:
        """Return a name for each parameter, for error messages."""
        names = np.array(self.parameters.format_labels(self.design, types), str)
        return list(map(str, names[self.parameters.free_mask])) + [
            name + ("" if types is None else f" (type {types[event_type_index]!r})")
            for event_type_index in self.active_types
            for name in ("the baseline's level", "ageing")[: 1 + self.baseline.slope_count]
        ]

    def has_zero_rate(self, event_type_index: int, z: Array) -> Array:
        """Return which rows of the unscaled row columns `z` have a rate of 0."""
        if not self.parameters.zero_event_levels[event_type_index]:
            return np.full(z.shape[1], not self.has_events[event_type_index])
        all_columns = np.zeros((len(self._is_time_column), z.shape[1]))
        all_columns[~self._is_time_column] = z
        return self.parameters.mark_zero_event_rows(event_type_index, all_columns)

    def compute_curve_groups(self, z: Array) -> Array:
        """Return, for the bases of `time_terms` by rows, the level index of the basis's `by`."""
        groups = np.zeros((len(self.time_terms.bases), z.shape[1]), np.intp)
        for row, basis in zip(groups, self.time_terms.bases, strict=True):
            if basis.by:
                span = self.row_design.column_slices[self.row_design.get_term_index(basis.by)]
                row[:] = np.rint(np.arange(1, span.stop - span.start + 1) @ z[span])
        return groups

    def iter_batches(
        self, event_type_index: int, groups: Array, rows: Array, mesh: Mesh | None
    ) -> Iterator[tuple[Array, Array]]:
        """Yield batches of `rows` that share their curves, each with its parameter indices."""
        row_groups = [rows]
        if groups.any():
            rows = rows[np.lexsort(groups[:, rows])]
            row_groups = np.split(rows, np.flatnonzero(np.diff(groups[:, rows]).any(axis=0)) + 1)
        for group_rows in filter(len, row_groups):
            indices = self.get_parameter_indices(event_type_index, groups[:, group_rows[0]])
            for chunk in iter_chunks(len(group_rows), self._choose_batch_size(mesh)):
                yield group_rows[chunk], indices

    def build_constant_columns(self, z: Array) -> Array:
        """Return the scaled local columns that are constant within a spell."""
        return np.vstack([np.ones(z.shape[1]), self.scaling.scale_columns(z)])

    def build_mesh(self, first: Any, last: Any) -> Mesh | None:
        """Return the mesh for the ticks (first, last]; None if the integrals have closed forms."""
        if not self.time_terms.column_count:
            return None
        last = last if last > first else first + 1
        return Mesh.from_range(self.time_terms, self.baseline, first, last)

    def build_rule(self, mesh: Mesh | None, intervals: TimeIntervals) -> IntegrationRule:
        if mesh is None:
            return self.baseline.build_age_intervals(intervals.age, intervals.length)
        rule_class = QuadratureRule if mesh.cycle_map is None else PeriodicRule
        return rule_class.from_intervals(mesh, intervals)

    def is_too_coarse(self, mesh: Mesh | None, estimate: Array) -> bool:
        """Return whether some fitted curve varies too much within a panel of `mesh`."""
        if mesh is None or not len(self.time_terms.smooth_indices):
            return False
        # A very narrow panel has negligible weight, and its positions have few correct digits.
        width = mesh.high - mesh.low
        is_wide = width > 1e-6 * width.max()
        group_counts = np.array([len(columns) for columns in self.curve_columns])
        for event_type_index in self.active_types:
            for group in range(group_counts.max()):
                indices = self.get_parameter_indices(event_type_index, group % group_counts)
                coefficients = select_local_coefficients(estimate[None], indices)
                (log_season,) = mesh.compute_log_season(
                    coefficients[:, -self.time_terms.column_count :]
                )
                if np.ptp(log_season[is_wide], axis=1).max() > _MAX_LOG_RANGE_PER_PANEL:
                    return True
        return False

    def refine_mesh(self) -> Self:
        time_terms = replace(self.time_terms, refinement=2 * self.time_terms.refinement)
        return replace(self, time_terms=time_terms)

    @cached_property
    def _is_time_column(self) -> Array:
        return _mark_time_columns(self.design, self.time_column)

    def _choose_batch_size(self, mesh: Mesh | None) -> int:
        if mesh is None:
            return _CLOSED_FORM_BATCH_ROWS
        cached_rows = _QUADRATURE_BATCH_CELLS // (2 + len(self.time_terms.smooth_indices))
        rows = max(cached_rows, min(mesh.panel_count, _MAX_BATCH_ROWS))
        return min(rows, _MAX_BATCH_CELLS // (1 + self.time_terms.column_count))


def _list_time_bases(design: Design, time_column: str) -> tuple[Basis, ...]:
    return tuple(t.basis for t in design.terms if t.basis and is_time_basis(t, time_column))


def _mark_time_columns(design: Design, time_column: str) -> Array:
    return np.array([term.depends_on_time(time_column) for term in design.column_terms], bool)


def select_local_coefficients(estimate: Array, parameter_indices: Array) -> Array:
    """Return the local columns' coefficients, from parameters on the last axis of `estimate`."""
    fixed_values = (parameter_indices == _ZERO_RATE_INDEX) * _LOG_ZERO
    free_values = estimate.take(parameter_indices, axis=-1, mode="clip")
    return np.where(parameter_indices >= 0, free_values, fixed_values)
