"""The periodic terms of a fit: their curves, peaks and contrasts, by event type and by group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._data.glm_plan import resolve_term_cycle
from polars_cyclic._design.basis import Basis, Cosinor
from polars_cyclic._design.design import Design, Term
from polars_cyclic._design.steps import Steps
from polars_cyclic._design.support import (
    COMPLETE_SUPPORT,
    LIMITS,
    LevelState,
    TermSupport,
    compute_cycle_mean,
)
from polars_cyclic._errors import ArgumentError, FitError
from polars_cyclic._frames import make_unique_name
from polars_cyclic._inference.estimates import CoefficientEstimates
from polars_cyclic._inference.matrices import compute_quadratic_forms
from polars_cyclic._inference.peaks import (
    UNKNOWN_PEAKS,
    PeakQuantity,
    build_peaks_frame,
    find_peaks,
)
from polars_cyclic._inference.tables import compute_critical_value
from polars_cyclic._models.contrasts import build_group_difference_rows, group_term_coefficients
from polars_cyclic._time.phase_format import PhaseFormatter

type SeasonTerm = str | Basis | None
"""A periodic term, its name or its time column. None selects the only one."""
type IntervalBuilder = Callable[[Array, Array, Array], dict[str, pl.Series]]
"""Maps link-scale values, their standard errors and a critical value to the estimate columns."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicCurve:
    """One curve: a periodic term, for one event type and one level of its `by`."""

    basis: Basis
    event_type_index: int | None
    group_index: int | None
    parameter_indices: Array
    """Its coefficients, among all of the fit's."""


def select_periodic_terms(design: Design, terms: Sequence[SeasonTerm] = ()) -> list[Term]:
    """Return the requested periodic terms; by default all."""
    periodic = [term for term in design.terms if term.basis and term.basis.cycle]
    if not periodic:
        raise ArgumentError(
            "the fit has no periodic term", "add one, such as cy.Cosinor or cy.PeriodicCS"
        )
    selected_terms: list[Term] = []
    for requested in terms:
        name = requested.name if isinstance(requested, Basis) else requested
        matches = [term for term in periodic if name is None or term.name == str(name)]
        matches = matches or [term for term in periodic if term.variable.name == str(name)]
        if not matches:
            raise ArgumentError(
                f"the fit has no periodic term {name!r}", _format_term_choices(periodic)
            )
        selected_terms += [term for term in matches if term not in selected_terms]
    return selected_terms or periodic


def select_periodic_term(design: Design, term: SeasonTerm) -> Term:
    matches = select_periodic_terms(design, [term])
    if len(matches) > 1:
        raise ArgumentError(
            "the fit has several periodic terms: say which", _format_term_choices(matches)
        )
    require_single_curve(design, matches[0])
    return matches[0]


def require_single_curve(design: Design, term: Term) -> None:
    if interactions := design.list_interactions(term.name):
        raise FitError(
            f"{term.name} has no single curve, because of the interaction {interactions[0].name}",
            "use predict() on a grid of the values to compare",
        )


def _format_term_choices(terms: Sequence[Term]) -> str:
    return f"choose from {', '.join(repr(term.name) for term in terms)}"


def shift_phases(phases: Array, origin_phase: float) -> Array:
    """Return the phases in a cycle that starts at `origin_phase`."""
    return (phases - origin_phase).round(12) % 1 if origin_phase else phases


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicCurves:
    design: Design
    estimates: CoefficientEstimates
    build_type_column: Callable[[Sequence[int | None]], dict[str, pl.Series]]
    build_mean_row: Callable[[PeriodicCurve], Array] | None = None
    """Gives the row over all coefficients of a curve's mean over the cycle, on the link scale.
    Without it, curves have mean 0 and a cosinor has no MESOR."""
    get_support: Callable[[PeriodicCurve], TermSupport] = field(default=lambda _: COMPLETE_SUPPORT)

    def iter_curves(self, term: Term) -> Iterator[PeriodicCurve]:
        assert term.basis is not None
        for event_type_index, indices in group_term_coefficients(term.name, self.estimates).items():
            groups = np.reshape(indices, (len(term.levels) or 1, -1))
            for group_index, parameter_indices in enumerate(groups):
                yield PeriodicCurve(
                    basis=term.basis,
                    event_type_index=event_type_index,
                    group_index=group_index if term.levels else None,
                    parameter_indices=parameter_indices,
                )

    def build_curve_table(
        self,
        term: SeasonTerm,
        build_interval: IntervalBuilder,
        *,
        points: int,
        at: Iterable[float | timedelta] | None,
        level: float,
        origin_phase: float = 0.0,
    ) -> pl.DataFrame:
        """Return `type`, the `by` column, `gap`, `phase`, `when` and the estimate columns.

        The term counts its positions from `origin_phase`.
        """
        selected_term = select_periodic_term(self.design, term)
        formatter = PhaseFormatter(resolve_term_cycle(selected_term))
        phases = formatter.build_phase_grid(points, at)
        grid, positions = formatter.build_phase_columns(phases), shift_phases(phases, origin_phase)
        tables = []
        for curve in self.iter_curves(selected_term):
            rows = self.build_curve_rows(curve, positions)
            values, std_errors = self.evaluate_rows(rows)
            critical_value = compute_critical_value(level, self.estimates.compute_df(rows))
            limits = LIMITS[self.get_support(curve).get_states(curve.basis, positions)]
            values = np.where(limits == 0, values, limits)
            columns = build_interval(
                values, np.where(limits == 0, std_errors, np.nan), critical_value
            )
            for name, limit in (("conf_low", -np.inf), ("conf_high", np.inf)):
                if (is_bound := limits == limit).any():
                    columns[name] = columns["estimate"].zip_with(pl.Series(is_bound), columns[name])
            table = pl.DataFrame(grid | columns)
            tables.append(self.insert_label_columns(table, selected_term, curve))
        return pl.concat(tables)

    def build_curve_rows(self, curve: PeriodicCurve, phases: Array) -> Array:
        """Return the rows over all coefficients that give the curve on the link scale."""
        rows = np.zeros((len(phases), len(self.estimates.values)))
        means = compute_cycle_mean(curve.basis, self.get_support(curve))
        rows[:, curve.parameter_indices] = np.array(curve.basis.build_columns(phases)).T - means
        return rows if self.build_mean_row is None else rows + self.build_mean_row(curve)

    def build_peaks_table(self, term: SeasonTerm, *, level: float) -> pl.DataFrame:
        """Return `type`, the `by` column and `build_peaks_frame`'s columns, on the link scale."""
        selected_term, tables = select_periodic_term(self.design, term), []
        for curve in self.iter_curves(selected_term):
            quantities = self.find_curve_peaks(curve, level)
            if isinstance(curve.basis, Cosinor):
                parameters = list(self._iter_cosinor_parameters(curve, quantities, level))
                if not self.get_support(curve).is_complete:  # they describe the whole cycle
                    parameters = [
                        PeakQuantity(name=quantity.name, is_time=quantity.is_time)
                        for quantity in parameters
                    ]
                quantities += parameters
            table = build_peaks_frame(quantities, resolve_term_cycle(selected_term))
            tables.append(self.insert_label_columns(table, selected_term, curve))
        return pl.concat(tables)

    def build_flat_contrasts(self, terms: Sequence[SeasonTerm] = ()) -> Array:
        """Return contrasts that are zero if these periodic terms (default: all) are flat."""
        names = [term.name for term in select_periodic_terms(self.design, terms)]
        names += [product.name for name in names for product in self.design.list_interactions(name)]
        tested_mask = np.isin(np.array(self.estimates.terms, str), names) & self.estimates.estimable
        return np.asarray(np.eye(len(tested_mask))[tested_mask])

    def build_group_contrasts(self, term: SeasonTerm = None) -> Array:
        """Return contrasts that are zero if the groups' curves are parallel where estimated."""
        grouped = [term for term in select_periodic_terms(self.design, [term]) if term.levels]
        if not grouped:
            raise ArgumentError(
                "no selected term has a curve per group", 'give the term by="group"'
            )
        parts = [
            build_group_difference_rows(t.name, len(t.levels), self.estimates) for t in grouped
        ]
        return np.concatenate(parts)

    def insert_label_columns(
        self, table: pl.DataFrame, term: Term, curve: PeriodicCurve
    ) -> pl.DataFrame:
        """Return the table with the curve's type and group in its first columns."""
        labels = self.build_type_column([curve.event_type_index] * table.height)
        if curve.basis.by and curve.group_index is not None:
            name = make_unique_name(curve.basis.by, [*labels, *table.columns])
            level = term.levels[curve.group_index]
            labels[name] = pl.Series([level] * table.height, dtype=pl.String)
        return pl.DataFrame(labels | table.to_dict())

    def evaluate_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return values and standard errors; NaN where a coefficient is not estimable."""
        estimates = self.estimates
        std_errors = np.sqrt(compute_quadratic_forms(rows, estimates.covariance))
        nan_mask = np.where(rows[:, ~estimates.estimable].any(axis=1), np.nan, 0)
        return rows @ estimates.values + nan_mask, std_errors + nan_mask

    def _iter_cosinor_parameters(
        self, curve: PeriodicCurve, peaks: Sequence[PeakQuantity], level: float
    ) -> Iterator[PeakQuantity]:
        if self.build_mean_row is not None:
            row = self.build_mean_row(curve)[None]
            (mesor,), (std_error,) = self.evaluate_rows(row)
            df = self.estimates.compute_df(row).item()
            half_width = float(compute_critical_value(level, df)) * std_error
            yield PeakQuantity(
                name="mesor",
                is_time=False,
                estimate=mesor,
                std_error=std_error,
                conf_low=mesor - half_width,
                conf_high=mesor + half_width,
            )
        pairs = curve.parameter_indices.reshape(-1, 2)
        for harmonic, indices in enumerate(pairs, 1):
            if len(pairs) > 1:  # harmonic h is the first one of a cycle that is h times shorter
                basis = curve.basis.replace(harmonics=1)
                single = replace(curve, basis=basis, parameter_indices=indices)
                peaks = self.find_curve_peaks(single, level)
            time, _, amplitude = peaks
            yield replace(amplitude, name=f"amplitude_{harmonic}")
            yield PeakQuantity.from_phases(f"acrophase_{harmonic}", time.get_values() / harmonic)

    def find_curve_peaks(self, curve: PeriodicCurve, level: float) -> list[PeakQuantity]:
        estimates, indices, basis = self.estimates, curve.parameter_indices, curve.basis
        support = self.get_support(curve)
        is_expected = np.array(support.level_states[1:] or [0]) == LevelState.ESTIMATED
        if support.level_states[0] or (is_expected & ~estimates.estimable[indices]).any():
            return list(UNKNOWN_PEAKS)
        df = estimates.compute_df(np.eye(len(estimates.values))[indices]).clip(1, 1e18)
        return find_peaks(
            partial(_evaluate_basis, basis, estimates.values[indices]),
            estimates.covariance[np.ix_(indices, indices)],
            estimates.df if estimates.uncertainty is None else float(1 / np.mean(1 / df)),
            level,
            steps=basis.steps if isinstance(basis, Steps) else None,
            get_limits=lambda phases: LIMITS[support.get_states(basis, phases, extrapolate=False)],
        )


def _evaluate_basis(basis: Basis, coefficients: Array, phases: Array) -> tuple[Array, Array]:
    columns = np.array(basis.build_columns(phases)).T
    return columns @ coefficients, columns
