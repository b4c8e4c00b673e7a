import json
import runpy
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polars_cyclic as cy

YEAR = cy.Cycle(52, origin=1)
VIRUSES = ["RSV", "AdV", "hMPV", "hPIV1", "hPIV2", "hPIV3", "INF"]


@pytest.fixture(scope="module")
def expected(reference):
    return json.loads((reference / "periodic" / "virus_fits.json").read_text())


def read_patients(reference, virus):
    scan = pl.scan_csv(reference / "periodic" / "viruses.csv", infer_schema_length=None)
    return scan.select("week", virus).drop_nulls().collect()


def build_term(name, knots):
    if name.startswith("cosinor"):
        return cy.Cosinor("week", YEAR, 2 if name == "cosinor_2h" else 1)
    if name == "rcs":
        return cy.RCS("week", knots)
    return (cy.PeriodicRCS if name == "periodic_rcs" else cy.PeriodicCS)("week", YEAR, knots)


@pytest.mark.parametrize("virus", VIRUSES)
def test_table_one_models_match_reference(reference, expected, virus):
    frame, weeks = read_patients(reference, virus), pl.DataFrame({"week": expected["weeks"]})
    for name, model in expected["viruses"][virus]["models"].items():
        knots = model["knots"] if name.endswith("quantiles") else model.get("k")
        fit = frame.cyclic.fit_glm(virus, [build_term(name, knots)])
        actual = fit.statistics().select("log_likelihood", "aic").row(0)
        assert actual == pytest.approx((model["loglik"], model["aic"]), rel=1e-9)
        for method, key in [("score", "score_test"), ("lrt", "lrt")]:
            test = (fit.test if name == "rcs" else fit.test_seasonality)(method=method)
            expected_values = model[key]["statistic"], model[key]["df"]
            assert test.select("statistic", "df").row(0) == pytest.approx(expected_values, rel=1e-6)
        probability, error = fit.predict(weeks).select("estimate", "std_error").to_numpy().T
        np.testing.assert_allclose(probability, model["probability"], rtol=1e-6)
        np.testing.assert_allclose(
            error / probability / (1 - probability), model["link_se"], rtol=1e-6
        )
        if name != "rcs":
            np.testing.assert_allclose(fit.curve(points=53)["estimate"], probability, rtol=1e-9)
        expected_values = model["apparent_brier"], model["apparent_c_index"]
        assert fit.score(frame).select("brier", "c_index").row(0) == pytest.approx(
            expected_values, rel=1e-6
        )


@pytest.mark.parametrize("virus", VIRUSES)
def test_aic_knot_selection_matches_reference(reference, expected, virus):
    frame = read_patients(reference, virus)
    for name in ("rcs", "periodic_rcs", "periodic_cs"):
        model = expected["viruses"][virus]["models"][name]
        table = frame.cyclic.fit_glm(virus, [build_term(name, "aic")]).candidates()
        by_count = {row["k"]: row["aic"] for row in model["aic_by_k"]}
        assert table["aic"].to_list() == pytest.approx([by_count[k] for k in table["knots"]])
        assert table.filter("chosen")["knots"].item() == model["selected_k_stated_range"]


@pytest.mark.parametrize("virus", VIRUSES)
@pytest.mark.parametrize("name", ["cosinor", "cosinor_2h"])
def test_cosinor_peaks_match_reference(reference, expected, virus, name):
    model = expected["viruses"][virus]["models"][name]
    fit = read_patients(reference, virus).cyclic.fit_glm(virus, [build_term(name, None)])
    actual = {row[0]: row[1:3] for row in fit.peaks().iter_rows()}
    expected_values = {
        "peak": (model["curve_peak"]["week"] - 1, model["curve_peak"]["se"]),
        "mesor": (model["coefficients"][0], model["coefficient_se"][0]),
    }
    for wave in model["by_harmonic"]:
        expected_values[f"amplitude_{wave['harmonic']}"] = wave["amplitude"], wave["amplitude_se"]
        expected_values[f"acrophase_{wave['harmonic']}"] = (
            wave["peak_week"] - 1,
            wave["peak_week_se"],
        )
    for quantity, values in expected_values.items():
        assert actual[quantity] == pytest.approx(values, rel=1e-6)


@pytest.mark.parametrize("virus", ["RSV", "hMPV", "INF"])
def test_cross_validation_matches_reference(reference, expected, virus):
    model = expected["viruses"][virus]["models"]["periodic_rcs"]
    fit = read_patients(reference, virus).cyclic.fit_glm(
        virus, [build_term("periodic_rcs", model["k"])]
    )
    actual = fit.cross_validate(repeats=20).row(0, named=True)
    for name, value in model["cv_mean"].items():
        noise = 1.3 * model["cv_sd_between_repeats"][name] + 1e-4  # four errors, and the rounding
        assert actual[name.removesuffix("_offset")] == pytest.approx(value, abs=noise)


def test_example_reproduces_table_one(reference, expected):
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "viruses.py"))
    table = example["build_table_one"](reference / "periodic" / "viruses.csv", repeats=2)
    names = ["rcs", "periodic_rcs", "periodic_cs", "cosinor", "cosinor_2h"]
    printed = [expected["viruses"][v]["models"][n]["paper_table1"] for v in VIRUSES for n in names]
    np.testing.assert_allclose(table["brier"], [row["brier"] for row in printed], atol=0.0011)
