"""The power law's shape: exact intervals for one system, and their agreement with the test."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

import polars_cyclic as cy

TIMES = np.array([11.0, 35.0, 48.0, 71.0, 80.0, 93.0])


def fit_system(times, stop, start=0.0, **options):
    history = pl.DataFrame({"time": times}).cyclic.events(time="time", start=start, stop=stop)
    return history.fit_intensity(**options)


def get_shape(fit, **options):
    return fit.parameters(**options).filter(role="shape").row(0, named=True)


@pytest.mark.parametrize(("stop", "df"), [(100.0, 12), (93.0, 10)])
def test_shape_interval_is_crows_for_one_system(stop, df):
    fit, log_sum = fit_system(TIMES, stop), np.log(stop / TIMES).sum()
    shape = get_shape(fit, level=0.9)
    expected = stats.chi2.ppf([0.05, 0.95], df) / (2 * log_sum)
    np.testing.assert_allclose([shape["conf_low"], shape["conf_high"]], expected, rtol=1e-6)
    tail = stats.chi2.cdf(2 * log_sum, df)
    assert fit.test_ageing()["p_value"].item() == pytest.approx(2 * min(tail, 1 - tail), rel=1e-6)


def test_shape_interval_is_near_exact_under_delayed_entry():
    times = 100 + TIMES
    uniforms = np.random.default_rng(0).random((40_000, len(times)))

    def find_shape(tail):
        def compute_excess(shape):
            log_times = np.log1p(uniforms * np.expm1(shape * np.log(2))) / shape
            return np.mean(log_times.sum(axis=1) > np.log(times / 100).sum()) - tail

        return optimize.brentq(compute_excess, 0.01, 30, xtol=1e-3)

    shape = get_shape(fit_system(times, 200.0, 100.0), level=0.5)
    np.testing.assert_allclose(
        [shape["conf_low"], shape["conf_high"]], [find_shape(0.25), find_shape(0.75)], atol=0.1
    )


@given(subjects=st.sampled_from([1, 3, 60]), shape=st.floats(0.6, 2), seed=st.integers(0, 99))
def test_shape_interval_agrees_with_ageing_test(subjects, shape, seed):
    fit = (
        cy.simulate(subjects, rate=5.0, shape=shape, entry=0.3 * (subjects > 1), seed=seed)
        .history()
        .fit_intensity()
    )
    p_value = fit.test_ageing()["p_value"].item()
    bounds = get_shape(fit, level=1 - max(p_value, 1e-6))
    distance = min(abs(bounds["conf_low"] - 1), abs(bounds["conf_high"] - 1))
    assert distance < 1e-4 if p_value > 1e-6 else not bounds["conf_low"] < 1 < bounds["conf_high"]


def test_ageing_statistic_is_the_likelihood_ratio_where_the_tail_underflows():
    times = np.linspace(0, 1, 5001)[1:-1] ** (1 / 3)
    shape = -1 / np.log(times).mean()
    expected = 2 * len(times) * (np.log(shape) - 1 + 1 / shape)
    assert fit_system(times, 1.0).test_ageing()["statistic"].item() == pytest.approx(expected, 1e-5)


def test_explicit_variance_keeps_wald_inference():
    fit = fit_system(TIMES, 100.0, variance="model")
    shape = get_shape(fit)
    statistic = ((shape["estimate"] - 1) / shape["std_error"]) ** 2
    assert fit.test_ageing()["statistic"].item() == pytest.approx(statistic)


@pytest.mark.parametrize("variance", ["auto", "model"])
def test_mtbf_bounds_of_failure_truncated_system_match_simulated_pivot(variance):
    row = fit_system(TIMES, 93.0, variance=variance, unit=2).mtbf(level=0.9).row(0, named=True)
    assert (row["age"], row["estimate"]) == pytest.approx(
        (93 / 2, 93 * np.log(93 / TIMES).sum() / 72)
    )
    times = np.random.default_rng(0).exponential(size=(400_000, 6)).cumsum(axis=1)  # true MTBF 1
    ratios = times[:, -1] * np.log(times[:, -1:] / times).sum(axis=1) / 36
    bounds = row["estimate"] / np.quantile(ratios, [0.95, 0.05])
    np.testing.assert_allclose([row["conf_low"], row["conf_high"]], bounds, rtol=0.01)


def test_mtbf_bounds_of_time_truncated_system_solve_the_bessel_equations():
    row, j = fit_system(TIMES, 100.0).mtbf(level=0.9).row(0, named=True), np.arange(1, 7)
    for name, count, probability in (("conf_low", 6, 0.05), ("conf_high", 5, 0.95)):
        x = 12 * np.sqrt(row["estimate"] / row[name])
        terms = (x / 2) ** (2 * j - 1) / (special.factorial(j - 1) * special.factorial(j))
        assert terms[:count].sum() / special.i1(x) == pytest.approx(probability)


def test_mtbf_needs_one_system_observed_from_new():
    for fit in (
        fit_system(TIMES, 100.0, 5.0),
        cy.simulate(3).history().fit_intensity(),
        fit_system(TIMES, 100.0, baseline="constant"),
    ):
        with pytest.raises(cy.ArgumentError, match="one system"):
            fit.mtbf()
