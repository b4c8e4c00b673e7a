"""Forecasts for histories with terminal events, against closed forms for constant hazards."""

from datetime import date

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from polars.testing import assert_frame_equal
from scipy import stats

import polars_cyclic as cy

RATE, HAZARDS, END = 4.0, np.array([0.1, 0.4]), 4.0


def simulate_fleet(size=3_000):
    generator, group = np.random.default_rng(0), np.arange(size) % 2
    lifetime = generator.exponential(1 / HAZARDS[group])
    stop = np.minimum(lifetime, END)
    ids = np.arange(size).repeat(generator.poisson(RATE * stop))
    events = pl.DataFrame({"id": ids, "time": generator.uniform(0, stop[ids])})
    columns = {
        "id": range(size),
        "start": 0.0,
        "stop": stop,
        "old": group,
        "retired": lifetime < END,
    }
    return events, pl.DataFrame(columns)


def build_history(events, exposure, terminal="retired", **options):
    return events.cyclic.events(
        id="id", time="time", exposure=exposure, terminal=terminal, **options
    )


@pytest.fixture(scope="module")
def fleet():
    return simulate_fleet()


@pytest.fixture(scope="module", params=["rate", "intensity"])
def fit(request, fleet):
    history = build_history(*fleet)
    if request.param == "rate":
        return history.fit_rate(["old"], cycle=1.0)
    return history.fit_intensity(["old"], baseline="constant")


def test_new_subject_has_the_mean_and_quantile_of_its_lifetime(fit):
    rows, window = pl.DataFrame({"id": -1, "old": [0, 1]}), {"start": END, "stop": END + 5}
    forecast = fit.predict(rows, **window)
    assert_allclose(forecast["estimate"], RATE * -np.expm1(-5 * HAZARDS) / HAZARDS, rtol=0.05)
    generator = np.random.default_rng(1)
    counts = generator.poisson(
        RATE * np.minimum(generator.exponential(1 / HAZARDS, (20_000, 2)), 5)
    )
    mean, variance = counts.mean(axis=0), counts.var(axis=0)
    assert_allclose(
        forecast["pred_high"],
        stats.nbinom.ppf(0.975, mean**2 / (variance - mean), mean / variance),
        atol=1,
    )
    assert ((counts <= forecast["pred_high"].to_numpy()).mean(axis=0) > 0.975).all()
    assert_allclose(
        fit.predict(rows, assume_survival=True, **window)["estimate"], 5 * RATE, rtol=0.05
    )


def test_known_subjects_survive_from_their_last_stop(fit, fleet):
    exposure, window = fleet[1], {"start": END + 1, "stop": END + 2}
    table = fit.predict(exposure, **window)
    assert (
        table.filter("retired")["estimate"].max() == table.filter("retired")["pred_high"].max() == 0
    )
    counts = (
        exposure.filter(~pl.col("retired"))["old"].value_counts().sort("old")["count"].to_numpy()
    )
    expected = counts * RATE * (np.exp(-HAZARDS) - np.exp(-2 * HAZARDS)) / HAZARDS
    totals = fit.predict(exposure, by="old", **window)
    assert (totals["conf_low"].to_numpy() < expected).all()
    assert (expected < totals["conf_high"].to_numpy()).all()
    assert totals["estimate"].sum() == pytest.approx(table["estimate"].sum())
    periods = fit.predict(exposure, by=[], every=0.25, **window)
    assert periods["estimate"].sum() == pytest.approx(table["estimate"].sum(), rel=1e-3)
    assert periods["estimate"].is_sorted(descending=True)


def test_observed_exposure_is_not_discounted(fit, fleet):
    assert_frame_equal(fit.predict(fleet[1]), fit.predict(fleet[1], assume_survival=True))


def test_backtest_uses_the_exposure_that_occurred(fleet):
    options = {"covariates": ["old"], "cycle": 1.0, "last": 1}
    assert_frame_equal(
        build_history(*fleet).backtest(**options), build_history(*fleet, None).backtest(**options)
    )


def test_newer_history_and_saved_model_know_who_has_retired(tmp_path):
    events, exposure = simulate_fleet(200)
    fit = build_history(events, exposure, until=3.0, outside="drop").fit_rate(cycle=1.0)
    window = {"start": END, "stop": END + 1}
    fit.save(tmp_path / "model.json", include_subjects=True)
    loaded = cy.load(tmp_path / "model.json")
    assert_frame_equal(loaded.predict(exposure, **window), fit.predict(exposure, **window))
    assert (fit.predict(exposure, **window)["estimate"] == 0).equals(exposure["stop"] <= 3)
    updated = loaded.predict(exposure, history=build_history(events, exposure), **window)
    assert (updated["estimate"] == 0).equals(exposure["retired"])


def test_dates_give_the_forecast_of_day_numbers():
    def convert_to_date(name):
        return pl.lit(date(2020, 1, 1)) + pl.duration(days=(pl.col(name) * 365).floor().cast(int))

    events, exposure = simulate_fleet(1_000)
    events, exposure = (
        events.with_columns(time=convert_to_date("time")),
        exposure.with_columns(start=convert_to_date("start"), stop=convert_to_date("stop")),
    )
    fit = build_history(events, exposure, closed="both").fit_rate(cycle="1y")
    window = {"start": date(2024, 1, 1), "stop": date(2025, 12, 30)}
    ratio = (
        fit.predict(**window)["estimate"] / fit.predict(assume_survival=True, **window)["estimate"]
    )
    x = (
        730
        * exposure["retired"].sum()
        / ((exposure["stop"] - exposure["start"]).dt.total_days() + 1).sum()
    )
    assert ratio.item() == pytest.approx(-np.expm1(-x) / x, rel=2e-3)
    assert fit.predict(exposure.filter("retired"), by=[], **window)["estimate"].item() == 0


def test_repair_model_needs_survival_to_be_assumed():
    fit = build_history(*simulate_fleet(20)).fit_intensity(repair="kijima1")
    with pytest.raises(cy.ArgumentError, match="assume_survival=True"):
        fit.predict(start=0, stop=1)
    assert fit.predict(start=0, stop=1, assume_survival=True)["estimate"].item() == pytest.approx(
        RATE, rel=0.3
    )
