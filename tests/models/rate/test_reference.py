import json
from datetime import date, timedelta

import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy


def scan_fires(data_directory):
    return pl.scan_csv(data_directory / "blenheim_fires.csv", try_parse_dates=True).filter(
        pl.col("area").is_not_null(), pl.col("type") != "other"
    )


def build_history(name, data_directory):
    if name == "blenheim_intervals":
        rows = pl.scan_csv(data_directory / "blenheim_intervals.csv")
        return rows.cyclic.intervals(
            id="area", start="start", stop="stop", event="event", type="type"
        )
    if name == "blenheim_log":
        log = scan_fires(data_directory).with_columns(
            day=(pl.col("date") - date(2003, 12, 31)).dt.total_days()
        )
        areas = pl.scan_csv(data_directory / "blenheim_areas.csv")
        return log.cyclic.events(
            id="area", time="day", type="type", exposure=areas, start=0, stop=1461
        )
    exposure = pl.scan_csv(data_directory / "fleet_exposure.csv")
    return pl.scan_csv(data_directory / "fleet_events.csv").cyclic.events(
        id="id", time="time", type="type", exposure=exposure
    )


def assert_matches(table, expected, columns=("estimate", "std_error")):
    expected = pl.DataFrame(expected)
    assert table["type"].to_list() == expected["type"].to_list()
    for name in columns:
        assert_allclose(table[name], expected[name], rtol=1e-6)


@pytest.fixture(params=[None, 30_000], ids=["memory", "blocks"])
def data_directory(reference, request):
    with cy.Config(memory=request.param):
        yield reference / "rate"


@pytest.mark.parametrize("name", ["blenheim_intervals", "blenheim_log", "fleet", "fleet_pooled"])
def test_fit_matches_reference_values(name, data_directory):
    expected = json.loads((data_directory / "fits.json").read_text())[name]

    def fit_model(cycle, variance):
        options = {
            "shared": expected["shared"],
            "risk_sets": expected["risk_sets"],
            "variance": variance,
        }
        return build_history(name, data_directory).fit_rate(
            expected["covariates"], cycle=cycle, **options
        )

    fit = fit_model(cy.Cycle.at(expected["renewals"]), "robust")
    assert_matches(fit.coefficients(), expected["coefficients"])
    model = fit_model(cy.Cycle.at(expected["renewals"]), "model").coefficients()
    assert_allclose(
        model["std_error"], [row["model_std_error"] for row in expected["coefficients"]], rtol=1e-6
    )
    gaps = [row["gap"] for row in expected["baseline"][:3]]
    assert_matches(fit.baseline(gaps), expected["baseline"], ("gap", "estimate", "std_error"))
    jumps = fit.baseline().sort("gap")
    at_gaps = (
        fit.baseline(gaps)
        .select("type", "gap")
        .sort("gap")
        .join_asof(jumps, on="gap", by="type", check_sortedness=False)
    )
    assert_matches(at_gaps.sort("type", "gap"), expected["baseline"])
    pair = expected["baseline_covariance"]
    covariance = fit.baseline_covariance(pair["gaps"]).filter(
        type=pair["types"][0],
        other_type=pair["types"][1],
        gap=pair["gaps"][0],
        other_gap=pair["gaps"][1],
    )
    assert covariance["covariance"].item() == pytest.approx(pair["value"], rel=1e-6)
    path = pl.DataFrame(expected["path"], infer_schema_length=None)
    assert_matches(
        fit.predict(path, by=[], start="start", stop="stop", method="model"), expected["path_total"]
    )
    if "baseline_without_cycle" in expected:
        times = [row["time"] for row in expected["baseline_without_cycle"][:3]]
        assert_matches(
            fit_model(None, "robust").baseline(times), expected["baseline_without_cycle"]
        )


def test_fit_on_dates_matches_fit_on_day_numbers(data_directory):
    expected = json.loads((data_directory / "fits.json").read_text())["blenheim_log"]
    areas = pl.scan_csv(data_directory / "blenheim_areas.csv")
    log = scan_fires(data_directory).cyclic.events(
        id="area", time="date", type="type", exposure=areas
    )
    fit = log.fit_rate(["urban"], cycle="1y", variance="robust")
    assert_matches(fit.coefficients(), expected["coefficients"])
    assert_matches(
        fit.baseline([timedelta(row["gap"]) for row in expected["baseline"][:3]]),
        expected["baseline"],
    )
    year = fit.predict(
        pl.LazyFrame({"urban": [1]}),
        start=date(2008, 1, 1),
        stop=date(2008, 12, 31),
        method="model",
    )
    assert_matches(year.collect(), expected["path_total"])


def test_efron_ties_match_coxph(data_directory):
    expected = json.loads((data_directory / "blenheim_efron.json").read_text())
    terms = ["urban", "alarm", "hot", "cigarette", "outdoor"]
    for variance, column in (("robust", "std_error"), ("model", "model_std_error")):
        fit = build_history("blenheim_intervals", data_directory).fit_rate(
            terms, cycle=None, ties="efron", variance=variance
        )
        assert_matches(fit.coefficients(), expected, ["estimate"])
        assert_allclose(
            fit.coefficients()["std_error"], [row[column] for row in expected], rtol=1e-6
        )


def test_rate_table_matches_su_lin_table_4(data_directory):
    history = build_history("blenheim_intervals", data_directory)
    table = history.rate_table("urban", per=365, variance="model")
    assert table["events"].to_list() == [19, 111, 76, 83]
    assert table["exposure"].to_list() == [6181, 24454, 12960, 20675]
    assert table["rate"].round(2).to_list() == [1.12, 1.66, 2.14, 1.47]
    assert table["p_value"].round(3).to_list() == [None, 0.116, None, 0.017]
