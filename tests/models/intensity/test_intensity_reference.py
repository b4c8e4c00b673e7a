import json

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy
from tests.models.intensity.helpers import (
    predict_model,
)

EXACT_TIME_DATASETS = ["fleet", "failure_truncated", "delayed_entry", "gapped", "valve_seat", "cgd"]
BASELINES = ["constant", "power_law", "log_linear"]
for_each_dataset = pytest.mark.parametrize("name", [*EXACT_TIME_DATASETS, "inspection"])
for_each_baseline = pytest.mark.parametrize("baseline", BASELINES)


@pytest.fixture(scope="module")
def load_dataset(reference):
    directory = reference / "intensity"
    datasets = json.loads((directory / "fits.json").read_text())["datasets"]

    def load_dataset(name, time_scale=1.0, covariate_scale=1.0):
        covariates = datasets[name]["covariates"]
        *events, rows = (pl.read_csv(directory / file) for file in datasets[name]["files"])
        scaled = [
            pl.col("start", "stop") * time_scale,
            *(pl.col(c) * covariate_scale for c in covariates),
        ]
        rows = rows.with_columns(scaled)
        if not events:
            return rows.cyclic.counts(id="id", count="count"), datasets[name]
        log = events[0].with_columns(pl.col("time") * time_scale)
        return log.cyclic.events(id="id", time="time", exposure=rows), datasets[name]

    return load_dataset


def build_windows(dataset, expected, time_scale=1.0, covariate_scale=1.0):
    return pl.DataFrame(
        {"start": row["start"] * time_scale, "stop": row["stop"] * time_scale}
        | {
            name: z * covariate_scale
            for name, z in zip(dataset["covariates"], row["z"], strict=True)
        }
        for row in expected
    )


@for_each_dataset
@for_each_baseline
@pytest.mark.parametrize(("variance", "prefix"), [("model", ""), ("robust", "robust_")])
def test_estimates_and_predictions_match_reference(load_dataset, name, baseline, variance, prefix):
    history, dataset = load_dataset(name)
    expected = dataset["fits"][baseline]
    fit = history.fit_intensity(dataset["covariates"], baseline=baseline, variance=variance)
    for form, values in expected["parameterisations"].items():
        table = pl.concat([fit.parameters(form), fit.coefficients()], how="diagonal")
        assert table["term"].to_list() == values["names"]
        np.testing.assert_allclose(table["estimate"], values["estimate"], rtol=1e-6)
        np.testing.assert_allclose(table["std_error"], values[f"{prefix}se"], rtol=1e-6)
        covariance = fit.covariance(form=form).drop("term").to_numpy()
        np.testing.assert_allclose(covariance, values[f"{prefix}covariance"], rtol=1e-6)
    for key in ("log_likelihood", "aic", "bic"):
        assert fit.statistics()[key].item() == pytest.approx(expected[key], abs=1e-6)
    forecast = predict_model(fit, build_windows(dataset, expected["expected"]))
    keys = {"std_error": "se", "conf_low": "lower", "conf_high": "upper"}
    for column, reference_key in {
        "estimate": "mean",
        **{k: prefix + v for k, v in keys.items()},
    }.items():
        values = [row[reference_key] for row in expected["expected"]]
        np.testing.assert_allclose(forecast[column], values, rtol=1e-6)
    np.testing.assert_allclose(fit.residuals()["residual"], expected["martingale"], atol=1e-6)


@for_each_dataset
@for_each_baseline
@pytest.mark.parametrize(("time_scale", "covariate_scale"), [(1e6, 1e-6), (1e-6, 1e6)])
def test_results_are_invariant_to_units(load_dataset, name, baseline, time_scale, covariate_scale):
    history, dataset = load_dataset(name, time_scale, covariate_scale)
    expected, covariates = dataset["fits"][baseline], dataset["covariates"]
    fit = history.fit_intensity(covariates, baseline=baseline, unit=time_scale, variance="robust")
    values = next(iter(expected["parameterisations"].values()))
    for column, reference_key in (("estimate", "estimate"), ("std_error", "robust_se")):
        actual = [*fit.parameters()[column], *fit.coefficients()[column] * covariate_scale]
        np.testing.assert_allclose(actual, values[reference_key], rtol=1e-6)
    forecast = predict_model(
        fit, build_windows(dataset, expected["expected"], time_scale, covariate_scale)
    )
    np.testing.assert_allclose(
        forecast["estimate"], [r["mean"] for r in expected["expected"]], 1e-6
    )


@pytest.mark.parametrize("name", EXACT_TIME_DATASETS)
@for_each_baseline
def test_diagnostics_match_reference(load_dataset, name, baseline):
    history, dataset = load_dataset(name)
    expected = dataset["fits"][baseline]
    fit = history.fit_intensity(dataset["covariates"], baseline=baseline, variance="model")
    rescaled = fit.residuals("rescaled")
    assert rescaled.height == expected["rescaled"]["n"]
    assert rescaled["id"].head(20).to_list() == expected["rescaled"]["first_ids"]
    assert rescaled["residual"].sum() == pytest.approx(expected["rescaled"]["sum"], abs=1e-6)
    np.testing.assert_allclose(
        rescaled["residual"].head(20), expected["rescaled"]["first"], atol=1e-6
    )

    test, p_value = fit.goodness_of_fit(399), expected["cvm"]["bootstrap_p"]
    assert test["statistic"].item() == pytest.approx(expected["cvm"]["statistic"], rel=1e-6)
    error = np.sqrt(p_value * (1 - p_value) * (1 / 399 + 1 / 1999))
    assert test["p_value"].item() == pytest.approx(p_value, abs=3.5 * error + 1 / 400)
    if all_events := expected.get("cvm_all_events"):
        test = fit.goodness_of_fit(1, failure_truncated=False)
        assert test["statistic"].item() == pytest.approx(all_events["statistic"], rel=1e-6)


def test_compare_ranks_by_aic(load_dataset):
    history, dataset = load_dataset("fleet")
    fits = {b: history.fit_intensity(dataset["covariates"], baseline=b) for b in BASELINES}
    table, aic = cy.compare(**fits), {b: dataset["fits"][b]["aic"] for b in BASELINES}
    assert table["model"].to_list() == sorted(aic, key=aic.get)
    np.testing.assert_allclose(table["delta_aic"], np.sort([*aic.values()]) - min(aic.values()))
    with pytest.raises(cy.CyclicError, match="different data"):
        cy.compare(fits["constant"], load_dataset("delayed_entry")[0].fit_intensity())
    with pytest.raises(cy.CyclicError, match="cannot be compared"):
        cy.compare(fits["constant"], history.fit_rate(dataset["covariates"], cycle=None))
