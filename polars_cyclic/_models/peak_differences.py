"""Differences in peak time, trough time and amplitude between the groups of a periodic term.

Intervals combine the groups' own intervals by the method of variance estimates recovery (MOVER),
with the delta method's correlation. They so inherit the asymmetry of a weak peak's interval.
"""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import polars as pl

from polars_cyclic._arrays import Array
from polars_cyclic._errors import ArgumentError
from polars_cyclic._inference.peaks import PeakQuantity
from polars_cyclic._inference.tables import build_estimate_columns
from polars_cyclic._models.periodic_curves import (
    PeriodicCurve,
    PeriodicCurves,
    SeasonTerm,
    select_periodic_term,
)
from polars_cyclic._time.phase_format import PhaseFormatter

_DIFFERENCE_STEP = 1e-4


@dataclass(frozen=True, eq=False, kw_only=True)
class _GroupQuantity:
    quantity: PeakQuantity
    gradient: Array
    """Over all coefficients; NaN where the quantity is not differentiable."""

    @property
    def margins(self) -> tuple[float, float]:
        """The distances from the estimate to its lower and its upper bound."""
        quantity = self.quantity
        below, above = quantity.estimate - quantity.conf_low, quantity.conf_high - quantity.estimate
        if not quantity.is_time:
            return below, above
        if quantity.conf_high - quantity.conf_low == 1:
            return math.inf, math.inf
        return round(below, 9) % 1, round(above, 9) % 1


def build_peak_differences(curves: PeriodicCurves, term: SeasonTerm, level: float) -> pl.DataFrame:
    """Return each group's peak, trough and amplitude, less those of the first group."""
    selected_term = select_periodic_term(curves.design, term)
    if selected_term.basis is None or not selected_term.levels:
        raise ArgumentError(
            f"{selected_term.name} has one curve for all rows", 'give the term by="group"'
        )
    unit, length = PhaseFormatter(selected_term.basis.resolved_cycle).unit
    tables = []
    for _, type_curves in groupby(curves.iter_curves(selected_term), lambda c: c.event_type_index):
        first, *others = type_curves
        references = _estimate_quantities(curves, first, level)
        for curve in others:
            pairs = zip(_estimate_quantities(curves, curve, level), references, strict=True)
            rows = [_subtract_quantities(*pair, curves.estimates.covariance) for pair in pairs]
            table = pl.DataFrame(
                {
                    "reference": [selected_term.levels[0]] * 3,
                    "quantity": ["peak", "trough", "amplitude"],
                    **build_estimate_columns(*(np.array(rows).T * [length, length, 1])),
                    "unit": pl.Series([unit, unit, None], dtype=pl.String),
                }
            )
            tables.append(curves.insert_label_columns(table, selected_term, curve))
    return pl.concat(tables)


def _estimate_quantities(
    curves: PeriodicCurves, curve: PeriodicCurve, level: float
) -> list[_GroupQuantity]:
    quantities = curves.find_curve_peaks(curve, level)
    phases = np.array([quantity.estimate for quantity in quantities[:2]])
    before, columns, after = (
        np.array(curve.basis.build_columns((phases + shift) % 1)).T
        for shift in (-_DIFFERENCE_STEP, 0, _DIFFERENCE_STEP)
    )
    coefficients = curves.estimates.values[curve.parameter_indices]
    # The slope is 0 at an extreme, so by the implicit function theorem dt/dβ = -B'(t) / f''(t).
    curvatures = (before - 2 * columns + after) @ coefficients / _DIFFERENCE_STEP**2
    slopes = (after - before) / (2 * _DIFFERENCE_STEP)
    gradients = np.zeros((3, len(curves.estimates.values)))
    gradients[:2, curve.parameter_indices] = (
        -slopes / np.where(curvatures == 0, np.nan, curvatures)[:, None]
    )
    gradients[2, curve.parameter_indices] = (columns[0] - columns[1]) / 2
    return [
        _GroupQuantity(quantity=quantity, gradient=gradient)
        for quantity, gradient in zip(quantities, gradients, strict=True)
    ]


def _subtract_quantities(
    group: _GroupQuantity, reference: _GroupQuantity, covariance: Array
) -> tuple[float, float, float, float]:
    """Return the difference, its standard error and its bounds. Times are in cycles."""
    difference = group.quantity.estimate - reference.quantity.estimate
    if math.isnan(difference):
        return math.nan, math.nan, math.nan, math.nan
    gradients = np.array([group.gradient, reference.gradient])
    (variance, cross), (_, reference_variance) = gradients @ covariance @ gradients.T
    product = variance * reference_variance
    correlation = min(max(cross / math.sqrt(product), -1), 1) if product > 0 else 0.0
    std_error = float(np.sqrt(np.maximum(variance + reference_variance - 2 * cross, 0)))
    below, above = (
        math.inf if math.isinf(a + b) else math.sqrt(abs(a * a + b * b - 2 * correlation * a * b))
        for a, b in zip(group.margins, reference.margins[::-1], strict=True)
    )
    if group.quantity.is_time:
        difference = (difference + 0.5) % 1 - 0.5
        if below + above >= 1:
            return difference, std_error, -0.5, 0.5
    return difference, std_error, difference - below, difference + above
