"""The curve of an `RCS` term over the values of its column."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._design.basis import Basis
from polars_cyclic._design.design import Design
from polars_cyclic._design.splines import RCS
from polars_cyclic._design.term import Term
from polars_cyclic._errors import ArgumentError
from polars_cyclic._frames import make_unique_name
from polars_cyclic._inference.tables import compute_critical_value, compute_log_interval
from polars_cyclic._models.periodic_curves import (
    IntervalBuilder,
    PeriodicCurve,
    PeriodicCurves,
    SeasonTerm,
    require_single_curve,
)
from polars_cyclic._time.axis import TimeAxis, TimeValue, parse_time_literal
from polars_cyclic._time.phase_format import build_unit_grid

type RowBuilder = Callable[[PeriodicCurve, Array], Array]
"""Maps a curve and its basis columns (points, columns) to rows over all coefficients."""


def find_spline_term(design: Design, term: SeasonTerm) -> Term | None:
    """Return the `RCS` term that `term` names, or None if it should select a periodic term.

    A column name, or None, selects an `RCS` term only if it matches no periodic one.
    """
    name = term.name if isinstance(term, Basis) else term
    curves = [t for t in design.terms if isinstance(t.basis, RCS) or (t.basis and t.basis.cycle)]
    matches = [t for t in curves if name is None or t.name == str(name)]
    matches = matches or [t for t in curves if t.variable.name == str(name)]
    if not matches or not all(isinstance(match.basis, RCS) for match in matches):
        return None
    if len(matches) > 1:
        choices = ", ".join(repr(match.name) for match in matches)
        raise ArgumentError("the fit has several RCS terms: pass `term`", f"choose from {choices}")
    require_single_curve(design, matches[0])
    return matches[0]


def build_spline_table(
    curves: PeriodicCurves,
    term: Term,
    build_rows: RowBuilder,
    build_interval: IntervalBuilder,
    *,
    points: int,
    at: Iterable[TimeValue] | None,
    level: float,
) -> pl.DataFrame:
    """Return `type`, the `by` column, the term's column and the estimate columns."""
    assert term.basis is not None
    values = _build_grid(term.basis, points) if at is None else _parse_values(term.basis, at, "at")
    columns, tables = _evaluate_basis(term.basis, values), []
    for curve in curves.iter_curves(term):
        rows = build_rows(curve, columns)
        critical_value = compute_critical_value(level, curves.estimates.compute_df(rows))
        estimates = build_interval(*curves.evaluate_rows(rows), critical_value)
        name = make_unique_name(term.basis.column, ["type", *estimates])
        table = pl.DataFrame({name: values} | estimates)
        tables.append(curves.insert_label_columns(table, term, curve))
    return pl.concat(tables)


def build_term_curve(
    curves: PeriodicCurves,
    term: SeasonTerm,
    *,
    points: int,
    at: Iterable[Any] | None,
    reference: TimeValue | None,
    level: float,
) -> pl.DataFrame:
    """Return an event model's rate ratio along an `RCS` term, or over a periodic term's cycle."""
    spline = find_spline_term(curves.design, term)
    if spline is None:
        reject_reference(reference)
        return curves.build_curve_table(
            term, _compute_ratio_interval, points=points, at=at, level=level
        )
    basis = spline.basis
    assert basis is not None
    if reference is None:
        reference_value = _convert_positions(basis, np.array([np.median(basis.breakpoints)]))
    else:
        reference_value = _parse_values(basis, [reference], "reference")
    reference_columns = _evaluate_basis(basis, reference_value)

    def build_rows(curve: PeriodicCurve, columns: Array) -> Array:
        rows = np.zeros((len(columns), len(curves.estimates.values)))
        rows[:, curve.parameter_indices] = columns - reference_columns
        return rows

    return build_spline_table(
        curves, spline, build_rows, _compute_ratio_interval, points=points, at=at, level=level
    )


def _compute_ratio_interval(
    log_ratios: Array, std_errors: Array, critical_value: Array
) -> dict[str, pl.Series]:
    ratios = np.exp(log_ratios)
    return compute_log_interval(ratios, ratios * std_errors, critical_value)


def reject_reference(reference: TimeValue | None) -> None:
    if reference is not None:
        raise ArgumentError("`reference` applies only to the curve of an RCS term")


def _build_grid(basis: Basis, points: int) -> pl.Series:
    first, last = basis.breakpoints[[0, -1]]
    return _convert_positions(basis, first + (last - first) * build_unit_grid(points))


def _convert_positions(basis: Basis, positions: Array) -> pl.Series:
    assert basis.axis is not None
    if basis.axis.time_kind == "number":
        return pl.Series(positions)
    return basis.axis.to_times(np.rint(positions * basis.axis.ticks_per_day).astype(np.int64))


def _parse_values(basis: Basis, values: Any, name: str) -> pl.Series:
    """Return `values`, or a single value, in the dtype of the basis's axis."""
    axis = basis.axis
    assert axis is not None
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    series = axis.build_series(
        parse_time_literal(v, name).item() for v in (values if is_list else [values])
    )
    if series.is_empty():
        raise ArgumentError(f"`{name}` is empty")
    axis.merge_axis(TimeAxis.from_dtype(series.dtype, name), name)
    ticks = series.to_frame().select(axis.to_ticks(pl.first(), series.dtype))
    return ticks.to_series().cast(axis.dtype)


def _evaluate_basis(basis: Basis, values: pl.Series) -> Array:
    positions = values.to_frame().select(basis.compute_position(pl.first(), values.dtype))
    return np.array(basis.build_columns(positions.to_series().to_numpy())).T
