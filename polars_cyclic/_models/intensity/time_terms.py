"""The terms that are functions of time: their scaled columns, and their quadrature panels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from polars_cyclic import _limits
from polars_cyclic._arrays import Array, iter_chunks, sort_unique
from polars_cyclic._data.event_positions import compute_positions
from polars_cyclic._data.time_covariates import TimeCovariates
from polars_cyclic._design.basis import Basis, Cosinor
from polars_cyclic._design.design import Design
from polars_cyclic._design.scaling import ColumnScaling, DesignMoments
from polars_cyclic._design.steps import Steps
from polars_cyclic._design.support import find_level_indices
from polars_cyclic._time.axis import TimeAxis
from polars_cyclic._time.folding import repeat_phases
from polars_cyclic._time.resolved_cycle import ResolvedCycle, resolve_cycle

_PANELS_HINT = "use a longer cycle, fewer knots or steps, or a shorter span; or use fit_rate"
_CHUNK_VALUES = 500_000
_SCALING_GRID = (np.arange(1680) + 0.5) / 1680


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeTerms:
    """Bases on the time column, followed by the time covariates.

    A basis has the columns of one group, whatever its `by`. Step columns (indicator bases and
    time covariates) are constant on each panel; the other columns are smooth on it.
    """

    axis: TimeAxis
    bases: tuple[Basis, ...]
    scaling: ColumnScaling
    refinement: int = 1
    """The factor by which the default number of panels is multiplied."""
    covariates: TimeCovariates | None = None

    @classmethod
    def from_bases(cls, axis: TimeAxis, bases: tuple[Basis, ...]) -> Self:
        scaling = ColumnScaling.concatenate([_fit_basis_scaling(basis) for basis in bases])
        return cls(axis=axis, bases=bases, scaling=scaling)

    def append_covariates(self, covariates: TimeCovariates, is_observed: Array) -> Self:
        """Add the time covariates' columns, scaled on the rows marked in `is_observed`."""
        design = covariates.design
        moments = DesignMoments.from_matrix(design, covariates.z[:, is_observed])
        scaling = ColumnScaling.from_moments(design, [moments])
        is_centred = [term.term_kind != "category" for term in design.column_terms]
        scaling = replace(scaling, centre=scaling.centre * is_centred)
        return replace(
            self, scaling=ColumnScaling.concatenate([self.scaling, scaling]), covariates=covariates
        )

    @property
    def column_count(self) -> int:
        return len(self.scaling.centre)

    @property
    def key_count(self) -> int:
        return 1 if self.covariates is None else len(self.covariates.keys)

    @cached_property
    def is_step(self) -> Array:
        """Which of `bases` are piecewise constant."""
        return np.array([basis.is_indicator for basis in self.bases], bool)

    @cached_property
    def basis_slices(self) -> list[slice]:
        """The columns of each basis, and then those of the time covariates."""
        ends = np.cumsum([0, *(len(basis.labels) for basis in self.bases)]).tolist()
        return list(map(slice, ends, [*ends[1:], self.column_count], strict=True))

    @cached_property
    def step_indices(self) -> Array:
        widths = [span.stop - span.start for span in self.basis_slices]
        return np.flatnonzero(np.append(self.is_step, True).repeat(widths))

    @cached_property
    def smooth_indices(self) -> Array:
        return np.delete(np.arange(self.column_count), self.step_indices)

    @cached_property
    def longest_cycle(self) -> ResolvedCycle | None:
        return max(self._cycles, key=lambda cycle: cycle.length, default=None)

    def find_common_cycle(self) -> ResolvedCycle | None:
        """Return the fixed-length cycle with which all columns repeat, if there is one."""
        longest = self.longest_cycle
        if longest is None or len(self._cycles) < len(self.bases) or self.covariates is not None:
            return None
        for cycle in self._cycles:
            ratio = longest.length / cycle.length
            is_fixed = not cycle.months and cycle.listed_renewals is None
            if not is_fixed or abs(ratio - round(ratio)) > 1e-14 * ratio:
                return None
        return longest

    def build_smooth_columns(self, positions: Array) -> Array:
        """Map positions (smooth bases, ...) to the scaled columns (smooth columns, ...)."""
        columns = [
            self._build_basis_columns(int(basis_index), position.ravel())
            for basis_index, position in zip(np.flatnonzero(~self.is_step), positions, strict=True)
        ]
        matrix = columns[0] if len(columns) == 1 else np.concatenate(columns or [np.zeros(0)])
        return matrix.reshape(len(self.smooth_indices), *positions.shape[1:])

    def tabulate_step_columns(
        self, positions: Array, point_index: Array, covariate_rows: Array | None
    ) -> tuple[Array, Array]:
        """Return the distinct values of the step columns, and each point's index among them.

        Point i has the positions `positions[:, point_index[i]]` and the row `covariate_rows[i]`.
        """
        factors = []
        for basis_index in np.flatnonzero(self.is_step).tolist():
            levels = _tabulate_level_indices(self.bases[basis_index], positions[basis_index])
            factors.append((self._level_columns[basis_index], levels[point_index]))
        if covariate_rows is not None:
            factors.append((self._covariate_columns, covariate_rows))
        index, first_points = np.zeros(len(point_index), np.int64), np.zeros(1, np.intp)
        for table, levels in factors:
            combined = index * table.shape[1] + levels
            _, first_points, index = np.unique(combined, return_index=True, return_inverse=True)
        _limits.STEP_VALUES.check_count(
            len(first_points) * len(self.step_indices),
            "use fewer steps, or aggregate the time covariates to longer periods",
        )
        columns = [table[:, levels[first_points]] for table, levels in factors]
        return np.concatenate([np.zeros((0, len(first_points))), *columns]), index

    def build_event_columns(
        self, ends: Array, time_key: Array, *, left_closed: bool = False
    ) -> Array:
        """Return all scaled columns for events whose ticks end at `ends`.

        With `left_closed`, a number on the edge of a step belongs to the step that it starts.
        """
        positions = compute_positions(self.bases, self.axis, ends - int(self.axis.is_calendar))
        if left_closed:
            positions[[isinstance(basis, Steps) for basis in self.bases]] += 2e-9
        columns = np.empty((self.column_count, len(ends)))
        for basis_index, (span, position) in enumerate(
            zip(self.basis_slices, positions, strict=False)
        ):
            columns[span] = self._build_basis_columns(basis_index, position)
        if self.covariates is not None:
            rows = self.covariates.locate_rows(time_key, ends, "left")
            columns[self.basis_slices[-1]] = self._covariate_columns.take(rows, axis=1)
        return columns

    def compute_log_factor(self, coefficients: Array, ends: Array, time_key: Array) -> Array:
        """Return `coefficients @ build_event_columns(ends, time_key)`, in bounded memory."""
        log_factor = np.empty(len(ends))
        for chunk in iter_chunks(len(ends), _CHUNK_VALUES // self.column_count):
            log_factor[chunk] = coefficients @ self.build_event_columns(
                ends[chunk], time_key[chunk]
            )
        return log_factor

    def compute_panel_edges(self, first: Any, last: Any) -> Array:
        """Return ticks from `first` to `last` between which each basis is smooth and slow."""
        if self.bases and self.axis.time_kind == "date":
            _limits.SEASON_PANELS.check_count(last - first, _PANELS_HINT)
            return np.arange(first, last + 1)
        edges = sort_unique(np.concatenate([[first, last], *self._iter_breakpoints(first, last)]))
        _limits.SEASON_PANELS.check_count(len(edges), _PANELS_HINT)
        return np.asarray(edges[(edges >= first) & (edges <= last)])

    def linearize_positions(self, edges: Array) -> tuple[Array, Array]:
        """Return, for bases by panels, the position at the panel's start and its slope per tick."""
        low, width = edges[:-1], np.diff(edges)
        if self.axis.time_kind == "number":
            near, far = width / 4, width * 0.75
        else:
            near, far = width // 4, width - 1 - width // 4
        probes = compute_positions(self.bases, self.axis, np.concatenate([low + near, low + far]))
        before, after = probes[:, : len(low)], probes[:, len(low) :]
        slope = (after - before) / np.where(far > near, far - near, np.inf)
        slope[self.is_step] = 0
        return before - slope * near, slope

    @cached_property
    def _cycles(self) -> list[ResolvedCycle]:
        return [resolve_cycle(basis.cycle, self.axis) for basis in self.bases if basis.cycle]

    @cached_property
    def _scalings(self) -> list[ColumnScaling]:
        """The part of `scaling` for each of `basis_slices`."""
        return [
            self.scaling.select_columns(np.arange(span.start, span.stop))
            for span in self.basis_slices
        ]

    @cached_property
    def _level_columns(self) -> dict[int, Array]:
        """For each step basis, its scaled columns by levels. Level 0 is the reference."""
        return {
            index: scaling.scale_columns(np.eye(len(scaling.centre), len(scaling.centre) + 1, 1))
            for index, scaling in enumerate(self._scalings[:-1])
            if self.is_step[index]
        }

    @cached_property
    def _covariate_columns(self) -> Array:
        """The scaled columns by rows of the time covariates; 0 in rows without values."""
        assert self.covariates is not None
        has_values = self.covariates.row_issue.is_null().to_numpy()
        return np.asarray(self._scalings[-1].scale_columns(self.covariates.z) * has_values)

    def _build_basis_columns(self, basis_index: int, position: Array) -> Array:
        scaling = self._scalings[basis_index]
        columns = np.array(self.bases[basis_index].build_columns(position))
        return scaling.scale_columns(columns.reshape(len(scaling.centre), len(position)))

    def _iter_breakpoints(self, first: Any, last: Any) -> Iterator[Array]:
        is_numeric = self.axis.time_kind == "number"
        for basis in self.bases:
            if (jumps := basis.list_jump_ticks(first, last)) is not None:
                yield jumps
            elif basis.cycle is None:
                grid = first + np.linspace(0, 1, 16 * self.refinement + 1) * float(last - first)
                ticks = np.append(grid, basis.breakpoints * self.axis.ticks_per_day)
                yield ticks if is_numeric else ticks.astype(np.int64)
            else:
                panel_count = 4 * basis.harmonics if isinstance(basis, Cosinor) else 6
                panel_count = 1 if basis.is_indicator else panel_count * self.refinement
                phases = np.append(np.linspace(0, 1, panel_count + 1), basis.breakpoints)
                yield _list_panel_edges(resolve_cycle(basis.cycle, self.axis), phases, first, last)


def _tabulate_level_indices(basis: Basis, positions: Array) -> Array:
    """Return `find_level_indices`, evaluated once per distinct position and in bounded memory."""
    distinct, inverse = np.unique(positions, return_inverse=True)
    chunks = iter_chunks(len(distinct), _CHUNK_VALUES // len(basis.labels))
    levels = np.concatenate([find_level_indices(basis, distinct[chunk]) for chunk in chunks])
    return np.asarray(levels[inverse])


def _list_panel_edges(cycle: ResolvedCycle, phases: Array, first: Any, last: Any) -> Array:
    """Return the ticks of these phases in each cycle that overlaps (first, last]."""
    cycle_count = math.ceil((last - first) / cycle.length)
    _limits.SEASON_PANELS.check_count(cycle_count * len(phases), _PANELS_HINT)
    return repeat_phases(cycle, phases, first, last)


def _fit_basis_scaling(basis: Basis) -> ColumnScaling:
    width = len(basis.labels)
    if basis.is_indicator:
        # Indicators stay as they are, so that one level's rate can be set to 0.
        return ColumnScaling(centre=np.zeros(width), scale=np.ones(width), whitening=())
    knots = basis.breakpoints
    positions = _SCALING_GRID if basis.cycle else knots[0] + _SCALING_GRID * np.ptp(knots)
    design = Design.from_covariates(basis.replace(by=None))
    moments = DesignMoments.from_matrix(design, design.build_matrix([positions], len(positions)))
    scaling = ColumnScaling.from_moments(design, [moments])
    # Centring a group's curve would shift that group's level, which may be a shared parameter.
    return scaling if basis.by is None else replace(scaling, centre=np.zeros(width))
