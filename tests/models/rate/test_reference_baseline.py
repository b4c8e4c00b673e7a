"""Curves, bounds without events, binned baselines and statistics, on exactly known data."""

import math
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy
from polars_cyclic._models.rate.smooth import KernelSmoother, RateBins

ZERO_EVENT_BOUND = -math.log(0.025)


def fit_times(times, stop, start=0, **options):
    history = cy.Cyclic(pl.DataFrame({"time": times})).events(time="time", start=start, stop=stop)
    return history.fit_rate(variance="model", **options)


def test_smoother_removes_most_of_the_kernel_bias():
    phases = (np.arange(96) + 0.5) / 96
    rates = 1 + 0.2 * np.cos(2 * np.pi * phases)
    smoother = KernelSmoother(
        RateBins(phases=phases, rates=rates, exposure=np.ones(96)), np.eye(96), 0.06
    )
    # One pass would lower the amplitude by 7%, or 0.014.
    assert_allclose(smoother(phases)[0], rates, atol=0.002)


def test_smoother_gradient_matches_finite_differences():
    rng, phases = np.random.default_rng(0), (np.arange(12) + 0.5) / 12
    rates, exposure, influence = (
        rng.gamma(5, size=12),
        rng.gamma(2, size=12),
        rng.normal(size=(12, 1)),
    )

    def smooth(change):
        bins = RateBins(phases=phases, rates=rates + change * influence[:, 0], exposure=exposure)
        return KernelSmoother(bins, influence, 0.1)(np.array([0.1, 0.62]))

    derivative = (smooth(1e-6)[0] - smooth(-1e-6)[0]) / 2e-6
    assert_allclose(np.abs(smooth(0)[1][:, 0]), np.abs(derivative), rtol=1e-6)


def test_wide_kernel_weights_bins_by_exposure():
    bins = RateBins(
        phases=np.array([0.25, 0.75]), rates=np.array([1.0, 5.0]), exposure=np.array([3.0, 1.0])
    )
    assert KernelSmoother(bins, np.eye(2), 1e3)(np.zeros(1))[0][0] == pytest.approx(2)


def test_curve_uses_the_observed_width_of_a_partly_observed_bin():
    # The 192 bins have width 1, and the exposure ends a quarter into one of them.
    fit = fit_times(np.arange(1, 402) / 4, 100.25, cycle=192)
    assert fit.curve(at=[100.2], bandwidth=0.002)["estimate"].item() == pytest.approx(4)


def test_peak_on_dates_is_at_the_start_of_its_day():
    days = [date(2024, 1, 1) + timedelta(day) for day in range(28)]
    times = [day for day in days for _ in range([1, 3, 9, 3, 1, 1, 1][day.weekday()])]
    peak = fit_times(times, days[-1], days[0], cycle="1w").peaks(bandwidth=0.1).row(0, named=True)
    assert peak["gap"] / timedelta(1) == pytest.approx(2, abs=0.01)


def test_bound_without_events_is_the_poisson_bound():
    fit = fit_times([0.9, 1.9, 2.9, 3.9], 4, cycle=1)
    row = fit.baseline(0.5).row(0, named=True)
    assert (row["estimate"], row["conf_high"]) == pytest.approx((0, ZERO_EVENT_BOUND / 4))


def test_bound_for_a_type_without_events_grows_with_the_window():
    events = pl.DataFrame(
        {"time": [0.5, 1.5], "type": "seen"}, schema_overrides={"type": pl.String}
    )
    exposure = pl.DataFrame({"type": ["seen", "unseen"], "start": 0, "stop": 4})
    fit = cy.Cyclic(events).events(time="time", type="type", exposure=exposure).fit_rate(cycle=1)
    bound = fit.predict(start=4, stop=12, method="model").filter(type="unseen")["conf_high"]
    assert bound.item() == pytest.approx(2 * ZERO_EVENT_BOUND)


def test_bound_without_events_follows_the_terms_of_time():
    times = [0.9, 1.7, 1.8, 1.9, 2.9, 3.7, 3.8, 3.9]
    fit = fit_times(times, 4, covariates=cy.Steps("time", 2, 2), cycle=1)
    windows = pl.DataFrame({"from": [4.0, 5.0], "to": [4.5, 5.5]})
    bounds = fit.predict(windows, start="from", stop="to", method="model")["conf_high"]
    assert_allclose(bounds, ZERO_EVENT_BOUND * np.array([1, 3]) / 8)


def test_binned_baseline_is_linear_within_a_bin():
    fit = fit_times([0.1, 0.2, 0.3, 0.4, 0.9], 1, cycle=1, resolution=0.5)
    assert_allclose(fit.baseline([0.125, 0.5, 0.9])["estimate"], [1, 4, 4.8])


def test_profile_without_a_cycle_follows_the_baseline():
    fit = fit_times([0.5, 2.2, 2.4, 2.6], 3, cycle=None)
    profile = fit._model.build_base_rate(0, None).integrate_profiles(
        np.zeros(1, int), np.arange(4.0)
    )
    assert_allclose(profile, [[1, 0, 3]])


def test_events_on_decimal_step_edges_belong_to_the_step_that_they_end():
    times = [index / 10 for index in range(1, 61) for _ in range(1 + (index - 1) % 3)]
    fit = fit_times(times, 6, covariates=cy.Steps("time", 0.3, 3), cycle=0.1)
    assert_allclose(fit.coefficients()["ratio"], [2, 3])
    sparse = fit_times(
        [index * 3 / 10 for index in range(1, 21)],
        6,
        covariates=cy.Steps("time", 0.3, 3),
        cycle=0.1,
    )
    assert sparse.coefficients()["estimate"].null_count() == 2


def test_information_criteria_count_events():
    row = (
        cy.simulate(30, effects={"x": 0.5})
        .history()
        .fit_rate("x", cycle=1)
        .statistics()
        .row(0, named=True)
    )
    assert row["aic"] == pytest.approx(2 - 2 * row["log_likelihood"])
    assert row["bic"] == pytest.approx(math.log(row["events"]) - 2 * row["log_likelihood"])
