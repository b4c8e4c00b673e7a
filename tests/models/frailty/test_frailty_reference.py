"""Gamma frailty against the reference values, which agree with R's survival and MASS."""

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import polars_cyclic  # noqa: F401


def build_history(rows):
    return rows.cyclic.intervals(id="id", event="event")


def assert_frailty_matches(fit, case):
    frailty = fit.frailty().row(0, named=True)
    assert frailty["estimate"] == pytest.approx(case["theta"], rel=1e-6, abs=0)
    assert frailty["statistic"] == pytest.approx(case["likelihood_ratio"], abs=1e-5)
    if case["theta"]:
        expected = stats.chi2.sf(case["likelihood_ratio"], 1) / 2
        assert frailty["p_value"] == pytest.approx(expected, rel=1e-5, abs=0)
    else:
        assert (frailty["std_error"], frailty["conf_low"], frailty["p_value"]) == (None, 0, 1)
        assert 0 < frailty["conf_high"] < 1
    assert_allclose(
        fit.subject_effects()["estimate"], case["posterior_mean"] if case["theta"] else 1, rtol=1e-6
    )
    return frailty


@pytest.mark.parametrize("name", ["frailty", "frailty_tied", "no_frailty"])
def test_rate_model_matches_reference(load_case, name):
    case, rows = load_case("gamma_frailty", name)
    fit = build_history(rows).fit_rate(case["names"], cycle=None, frailty="gamma", variance="model")
    frailty, baseline = assert_frailty_matches(fit, case), fit.baseline(case["baseline"]["times"])
    assert_allclose(fit.coefficients()["estimate"], case["estimate"], rtol=1e-6)
    assert_allclose(fit.coefficients()["std_error"], case["std_error"], rtol=1e-6)
    assert_allclose(baseline["estimate"], case["baseline"]["cumulative"], rtol=1e-6)
    assert_allclose(baseline["std_error"], case["baseline"]["std_error"], rtol=1e-6)
    log_likelihood = fit.statistics()["log_likelihood"].item()
    assert log_likelihood == pytest.approx(case["partial_scale_log_likelihood"], abs=1e-5)
    if case["theta"]:
        assert frailty["std_error"] == pytest.approx(case["theta_std_error"], rel=1e-6)
        bounds = frailty["conf_low"], frailty["conf_high"]
        assert_allclose(bounds, case["theta_profile_interval"], rtol=1e-6)
        covariance = fit.covariance().drop("term").to_numpy()
        assert_allclose(covariance, np.array(case["covariance"])[:-1, :-1], rtol=1e-6)


@pytest.mark.parametrize("variance", ["model", "robust"])
@pytest.mark.parametrize(
    "name", ["mixed_constant", "mixed_power_law", "frailty_power_law", "no_frailty_power_law"]
)
def test_intensity_model_matches_reference(load_case, name, variance):
    case, rows = load_case("mixed_poisson", name)
    covariates = [column for column in case["names"] if column in rows.columns]
    fit = build_history(rows).fit_intensity(
        covariates, baseline=case["baseline"], frailty="gamma", variance=variance
    )
    parameters = fit.parameters()
    parameters = parameters.sort(pl.col("role") == "shape")
    columns = "estimate", "std_error"
    tables = [parameters, fit.coefficients(), *[fit.frailty()] * bool(case["theta"])]
    table = pl.concat(part.select(columns) for part in tables)
    assert_allclose(table["estimate"], case["estimate"], rtol=1e-6)
    errors = case["std_error" if variance == "model" else "robust_std_error"]
    assert_allclose(table["std_error"], errors, rtol=1e-6)
    log_likelihood = fit.statistics()["log_likelihood"].item()
    assert log_likelihood == pytest.approx(case["log_likelihood"], abs=1e-5)
    if variance == "model":
        assert_frailty_matches(fit, case)


def test_posterior_gives_reference_forecast(load_case):
    case, rows = load_case("mixed_poisson", "mixed_power_law")
    fit, forecast = (
        build_history(rows).fit_intensity(["treated", "x"], frailty="gamma"),
        case["forecast"],
    )
    last_rows = rows.sort("id", "stop").unique("id", keep="last", maintain_order=True)
    future = last_rows.with_columns(start="stop", stop=pl.col("stop") + forecast["horizon"])
    effects = fit.subject_effects()
    mean = fit.predict(future, method="model")["estimate"] * effects["estimate"]
    assert_allclose(mean, forecast["mean"], rtol=1e-6)
    assert_allclose((effects["estimate"] / effects["std_error"]) ** 2, forecast["size"], rtol=1e-6)
    default = fit.predict(future)
    assert_allclose(default["subject_effect"], effects["estimate"])
    assert_allclose(default["estimate"], mean, rtol=0.15)
