"""The shortcuts of the quadrature, against the plain mesh and closed forms."""

import tracemalloc
from datetime import datetime

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy
from polars_cyclic._models.intensity.intervals import TimeIntervals
from polars_cyclic._models.intensity.mesh import Mesh
from polars_cyclic._models.intensity.parametric_baseline import ParametricBaseline
from polars_cyclic._models.intensity.periodic_rule import PeriodicRule
from polars_cyclic._models.intensity.quadrature import QuadratureRule
from polars_cyclic._models.intensity.time_terms import TimeTerms
from polars_cyclic._time.axis import TimeAxis

DAY = 86_400_000_000


def create_terms(dtype, *bases):
    axis = TimeAxis.from_dtype(dtype, "time")
    return TimeTerms.from_bases(axis, tuple(basis.bind_time_axis(axis) for basis in bases))


def summarize_rule(rule, coefficients, multiplier):
    integrals = rule.integrate(coefficients)
    first_moments = integrals.sum_first_moments(multiplier)
    np.testing.assert_allclose(
        first_moments,
        (integrals.mean * (multiplier * integrals.integral)[:, None]).sum(axis=2),
        rtol=1e-8,
    )
    return (
        integrals.integral,
        integrals.mean,
        integrals.sum_second_moments(multiplier) / first_moments.max(),
    )


@pytest.mark.parametrize(
    ("dtype", "long_cycle", "short_cycle", "first", "span"),
    [
        (pl.Datetime("us", "Europe/Paris"), "1w", "1d", 19_700 * DAY, 400 * DAY),
        (pl.Date(), "2w", "1w", 19_700, 400),
        (pl.Float64(), 0.7, 0.35, -3.3, 20.0),
    ],
)
def test_periodic_rule_matches_full_mesh(dtype, long_cycle, short_cycle, first, span):
    terms = create_terms(dtype, cy.Steps("time", long_cycle, 7), cy.Cosinor("time", short_cycle))
    baseline, rng = ParametricBaseline.from_age_range("constant", 0, span), np.random.default_rng(0)
    start = first + (rng.random(60) * span / 2).astype(type(span))
    stop = start + (span / 2 * rng.random(60) ** 4).astype(type(span))
    intervals = TimeIntervals.from_ticks(start, stop)
    coefficients, multiplier = rng.normal(size=(2, terms.column_count)), rng.random((2, 60))
    mesh = Mesh.from_range(terms, baseline, first, first + span)
    full_mesh = Mesh.from_edges(terms, baseline, terms.compute_panel_edges(first, first + span))
    assert mesh.panel_count < full_mesh.panel_count / 16
    actual = summarize_rule(PeriodicRule.from_intervals(mesh, intervals), coefficients, multiplier)
    expected = summarize_rule(
        QuadratureRule.from_intervals(full_mesh, intervals), coefficients, multiplier
    )
    for actual_values, expected_values in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_values, expected_values, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("cycles", [("1w", "5d"), ("1y", "1d"), ("1mo",)])
def test_cycles_without_common_period_are_not_mapped(cycles):
    terms = create_terms(pl.Datetime("us"), *(cy.Cosinor("time", cycle) for cycle in cycles))
    assert terms.find_common_cycle() is None


def test_large_mesh_matches_closed_form_for_steps_under_power_law():
    terms = create_terms(pl.Float64(), cy.Steps("time", 1.0, 3))
    baseline, shape = ParametricBaseline.from_age_range("power_law", 0, 1000), 1.7
    mesh = Mesh.from_range(terms, baseline, 0.0, 1000.0)
    start, stop, origin = np.array([[0.0, 400.2], [1000.0, 871.9], [0.0, 123.4]])
    rule = QuadratureRule.from_intervals(mesh, TimeIntervals.from_ticks(start, stop, origin))
    ages = (np.arange(3001) / 3).clip(start[:, None], stop[:, None]) - origin[:, None]
    by_step = np.diff((ages / 1000) ** shape * 1000 / shape) * np.exp(np.tile([0, 0.5, -1], 1000))
    integral, mean, _ = summarize_rule(rule, np.array([[shape - 1, 0.5, -1]]), np.ones((1, 2)))
    np.testing.assert_allclose(integral[0], by_step.sum(axis=1), rtol=1e-8)
    np.testing.assert_allclose(mean[0, 1], by_step[:, 1::3].sum(axis=1) / integral[0], rtol=1e-8)


def test_hour_of_week_steps_fit_ten_years_in_bounded_memory():
    log = cy.simulate(10, cycle="1y", cycles=10, rate=20.0, start=datetime(2015, 1, 1))
    history = log.history()
    tracemalloc.start()
    try:
        fit = history.fit_intensity(cy.Steps("time", "1w", 168), baseline="constant")
        expected_count = fit.cycles()["expected"].sum()
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert expected_count == pytest.approx(log.events.height)
    assert peak_bytes < 100e6


@pytest.mark.parametrize("shape", [0.1, 0.6, 3.5])
def test_power_law_is_accurate_on_cells_close_to_age_zero(shape):
    terms = create_terms(pl.Float64(), cy.Steps("time", 1.0, 2))
    mesh = Mesh.from_range(terms, ParametricBaseline.from_age_range("power_law", 0, 64), 0.0, 64.0)
    origin = 32 - np.geomspace(0.01, 8, 30)
    intervals = TimeIntervals.from_ticks(np.full(30, 32.0), np.full(30, 64.0), origin)
    ages = np.arange(32, 64.1, 0.5) - origin[:, None]
    expected = np.diff((ages / 64) ** shape * 64 / shape) @ np.exp(np.tile([0, 3.0], 32))
    rule = QuadratureRule.from_intervals(mesh, intervals)
    np.testing.assert_allclose(
        rule.compute_integral(np.array([[shape - 1, 3.0]]))[0], expected, 1e-8
    )
