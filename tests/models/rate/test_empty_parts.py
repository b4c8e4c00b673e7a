"""Levels without events, gaps without exposure, and likelihoods that cannot be compared."""

import math
from datetime import datetime, time, timedelta

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polars_cyclic as cy

SUBJECTS = pl.DataFrame({"id": range(6), "site": list("aabbcc"), "start": 0.0, "stop": 4.0})


def build_history(counts_by_type, subjects=SUBJECTS):
    rows = [
        (subject, 4 * (index + 0.5) / count, event_type)
        for event_type, counts in counts_by_type.items()
        for subject, count in enumerate(counts)
        for index in range(count)
    ]
    events = pl.DataFrame(rows, ["id", "time", "type"], orient="row")
    return cy.Cyclic(events).events(id="id", time="time", type="type", exposure=subjects)


def fit_sites(history, model):
    if model == "rate":
        return history.fit_rate("site", cycle=4, variance="model")
    return history.fit_intensity("site", baseline="constant", variance="model")


@pytest.mark.parametrize("model", ["rate", "intensity"])
def test_first_level_without_events_has_rate_zero(model, tmp_path):
    fit = fit_sites(build_history({"p": [0, 0, 2, 4, 5, 7], "q": [1, 1, 2, 2, 4, 4]}), model)
    fit.save(tmp_path / "fit.json")
    for candidate in (fit, cy.load(tmp_path / "fit.json")):
        table = candidate.coefficients()
        assert table["term"].to_list() == ["site[a]", "site[c]", "site[b]", "site[c]"]
        assert table["ratio"].to_list() == pytest.approx([None, 2, 2, 4])
        assert table["std_error"][1] == pytest.approx(math.sqrt(1 / 6 + 1 / 12))
        means = candidate.predict(SUBJECTS.drop("id"), by="site", method="model").filter(type="p")
        assert_allclose(means["estimate"], [0, 6, 12], atol=1e-9)
        if model == "rate":
            assert_allclose(candidate.baseline(4)["estimate"], [3, 1])
        else:
            assert_allclose(candidate.parameters()["estimate"], [3 / 4, 1 / 4])
    assert fit.test("site")["df"].item() == 3


@pytest.mark.parametrize("model", ["rate", "intensity"])
@pytest.mark.parametrize(("counts", "name"), [([0, 0, 2, 4], "site[a]"), ([2, 4, 0, 0], "site[b]")])
def test_one_of_two_levels_without_events_has_rate_zero(model, counts, name):
    fit = fit_sites(build_history({"p": counts}, SUBJECTS.head(4)), model)
    assert fit.coefficients().select("term", "estimate").rows() == [(name, None)]
    means = fit.predict(SUBJECTS.head(4), by="site", method="model")["estimate"]
    assert_allclose(means, np.reshape(counts, (2, 2)).sum(axis=1), atol=1e-9)


def test_observed_omits_the_exposure_of_a_level_without_events():
    fit = fit_sites(build_history({"p": [0, 0, 2, 4, 5, 7]}), "rate")
    assert fit.observed(1).select("events", "exposure").row(0) == pytest.approx((18, 4 * (2 + 4)))


def test_curve_is_null_where_nobody_was_at_risk():
    days = [datetime(2024, 1, 1) + timedelta(day) for day in range(20)]
    exposure = pl.DataFrame({"day": days}).select(
        start=pl.col("day") + timedelta(hours=9), stop=pl.col("day") + timedelta(hours=17)
    )
    hours = np.random.default_rng(0).triangular(9, 12.5, 17, 4_000)
    times = [days[index % 20] + timedelta(hours=hour) for index, hour in enumerate(hours)]
    fit = (
        cy.Cyclic(pl.DataFrame({"time": times}))
        .events(time="time", exposure=exposure)
        .fit_rate(cycle="1d")
    )
    curve = fit.curve(at=[timedelta(hours=hour) for hour in range(25)])
    for column in ("estimate", "std_error", "conf_low", "conf_high"):
        assert curve[column].is_not_null().arg_true().to_list() == list(range(9, 17))
    peak, trough, _ = fit.peaks().to_dicts()
    assert time(12) < (datetime.min + peak["gap"]).time() < time(13)
    assert trough["estimate"] is None


def test_numeric_curve_includes_both_ends_of_an_observed_range():
    events = pl.DataFrame({"time": np.linspace(2.1, 6, 40)})
    fit = cy.Cyclic(events).events(time="time", start=2, stop=6).fit_rate(cycle=10)
    estimates = fit.curve(at=[0, 1.9, 2, 4, 6, 6.1, 10], bandwidth=0.2)["estimate"]
    assert estimates.is_not_null().arg_true().to_list() == [2, 3, 4]
    assert_allclose(estimates.drop_nulls(), 10, rtol=0.1)


def test_prediction_past_a_calendar_baseline_does_not_suggest_a_cycle():
    fit = build_history({"p": [1, 2, 3, 4, 5, 6]}).fit_rate(cycle=None)
    with pytest.raises(
        cy.DataError, match="keep to the observed times, or use fit_intensity"
    ) as error:
        fit.predict(start=3, stop=5)
    assert "cycle" not in str(error.value)


def test_compare_refuses_different_risk_sets():
    log = cy.simulate(60, rate=2.0, effects={"x": 0.5, "y": 0.0})

    def fit_strata(stratum, covariates="x"):
        events, exposure = (
            frame.with_columns(stratum=stratum) for frame in (log.events, log.exposure)
        )
        history = cy.Cyclic(events).events(id="id", time="time", type="stratum", exposure=exposure)
        return history.fit_rate(shared=covariates, cycle=1)

    halves, plain = fit_strata(pl.col("id") % 2), log.history().fit_rate("x", cycle=1)
    for other in (plain, fit_strata(pl.col("id") // 30)):
        with pytest.raises(cy.ArgumentError, match="partial likelihoods with different risk sets"):
            cy.compare(halves, other)
    relabelled = fit_strata(1 - pl.col("id") % 2, ["x", "y"])
    assert sorted(cy.compare(halves, relabelled)["parameters"]) == [1, 2]
    with pytest.raises(cy.ArgumentError, match="the same `ties` and `risk_sets`"):
        cy.compare(plain, log.history().fit_rate("x", cycle=1, risk_sets="pooled"))
